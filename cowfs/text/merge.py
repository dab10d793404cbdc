"""Three-way merge of text, by the diff3 program."""

import subprocess
from contextlib import ExitStack

from cowfs.errors import CowfsError
from cowfs.linux import libc

MAX_MERGE_SIZE = 8 << 20
_SECONDS = 10


def merge(base: bytes, ours: bytes, theirs: bytes, *, prefer_theirs: bool = False) -> bytes | None:
    """`base` with the changes of both sides.

    Returns None if the changes overlap or are adjacent, or if a version is binary or too large. With
    `prefer_theirs`, lines in which the changes overlap are taken from `theirs` instead.
    """
    versions = (ours, base, theirs)
    if any(len(version) > MAX_MERGE_SIZE or b"\0" in version for version in versions):
        return None
    if base in (ours, theirs) or ours == theirs:
        return theirs if ours == base else ours
    with ExitStack() as stack:
        # The contents may be secret, so diff3 gets them in memory files and not on disk.
        files = [stack.enter_context(open(libc.memfd_create(b"merge"), "wb")) for _ in versions]
        for file, version in zip(files, versions, strict=True):
            file.write(version)
            file.flush()
        descriptors = [file.fileno() for file in files]
        # Without -E or -e, a change that both sides made alike counts as a conflict.
        way = "-e" if prefer_theirs else "-E"
        command = ["diff3", "-m", way, "-a", *(f"/proc/self/fd/{number}" for number in descriptors)]
        try:
            # With a working directory inside the mount, the daemon would deadlock on its own request.
            done = subprocess.run(
                command,
                cwd="/",
                stdin=subprocess.DEVNULL,
                capture_output=True,
                pass_fds=descriptors,
                timeout=_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return None
        except OSError as error:
            message = f"merging needs the program diff3: {error.strerror}"
            raise CowfsError("unavailable", message, "install the package diffutils") from None
    if done.returncode not in (0, 1):
        message = f"diff3 failed: {done.stderr.decode(errors='replace').strip()}"
        raise CowfsError("unavailable", message, "use --skip-conflicts or --force instead of --merge")
    return done.stdout if done.returncode == 0 else None
