"""What /etc/fuse.conf lets a user other than root ask of fusermount3."""

import contextlib

PATH = "/etc/fuse.conf"


def allows_others() -> bool:
    """Whether `user_allow_other` is set. As in fusermount3, a last line with no newline is ignored."""
    with contextlib.suppress(OSError), open(PATH, "rb") as file:
        lines = file.read().split(b"\n")[:-1]
        return any(line.partition(b"#")[0].strip() == b"user_allow_other" for line in lines)
    return False
