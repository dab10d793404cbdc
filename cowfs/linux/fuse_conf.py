"""What /etc/fuse.conf lets a user other than root ask of fusermount3."""

import contextlib

PATH = "/etc/fuse.conf"


def allows_others() -> bool:
    """As fusermount3 reads it: `#` starts a comment, and a last line with no newline does not count."""
    with contextlib.suppress(OSError), open(PATH, "rb") as file:
        lines = file.read().split(b"\n")[:-1]
        return any(line.partition(b"#")[0].strip() == b"user_allow_other" for line in lines)
    return False
