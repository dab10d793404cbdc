"""Random file operations, drawn as numbers and aimed at whatever the tree then holds."""

import ctypes
import mmap
import os
import random
import stat

from hypothesis import strategies as st

NAMES = ["a", "b", "c", "d e", "\udcff"]
SIZES = [0, 1, 9, 30, 4096, 70_000, 200_000]
RENAME_EXCHANGE = 2
_libc = ctypes.CDLL(None, use_errno=True)


def data(size, seed):
    rng = random.Random(seed)
    return rng.randbytes(size) if size > 100 else bytes(rng.choices(b"abc\n", k=size))


def write(path, size, seed):
    path.write_bytes(data(size, seed))


def overwrite(path, offset, size, seed):
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), data(size, seed), offset)


def append(path, size, seed):
    with open(path, "ab") as file:
        file.write(data(size, seed))


def write_mapped(path, seed):
    with open(path, "r+b") as file:
        if size := os.fstat(file.fileno()).st_size:
            with mmap.mmap(file.fileno(), 0) as view:
                view[seed * 7919 % size] ^= 1


def save(path, size, seed):
    write(path.with_name("temporary"), size, seed)
    path.with_name("temporary").rename(path)


def exchange(one, other):
    if _libc.renameat2(-100, bytes(one), -100, bytes(other), RENAME_EXCHANGE):
        raise OSError(ctypes.get_errno(), "renameat2")


def remove(path):
    if stat.S_ISDIR(path.lstat().st_mode):
        for name in os.listdir(path):
            remove(path / name)
        path.rmdir()
    else:
        path.unlink()


def change_type(path, seed):
    remove(path)
    [os.mkdir, lambda path: write(path, 9, seed), lambda path: symlink(path, seed)][seed % 3](path)


def link_over(path, other):
    link(path, other.with_name("temporary"))
    other.with_name("temporary").rename(other)


def symlink(path, seed):
    path.symlink_to(f"nowhere{seed % 3}")


def link(path, new):
    os.link(path, new, follow_symlinks=False)


def chown(path, seed):
    os.lchown(path, seed % 3 if os.getuid() == 0 else -1, -1)


def set_xattr(path, seed):
    if seed % 3:
        os.setxattr(path, "user.k", b"%d" % seed)
    else:
        os.removexattr(path, "user.k")


def chmod(path, seed):
    path.chmod([0o755, 0o700, 0o750][seed % 3] if path.is_dir() else [0o644, 0o755, 0o600][seed % 3])


_SHAPES = [
    *[(write, "new size seed")] * 3,
    *[(os.mkdir, "new")] * 3,
    *[(os.rename, "any new")] * 3,
    *[(remove, "any")] * 2,
    (remove, "directory"),
    (write, "file size seed"),
    (overwrite, "file size size seed"),
    (append, "file size seed"),
    (write_mapped, "file seed"),
    (save, "file size seed"),
    (os.truncate, "file size"),
    (os.rename, "any any"),
    (exchange, "any any"),
    *[(link, "file new")] * 3,
    (link_over, "file file"),
    (change_type, "any seed"),
    (symlink, "new seed"),
    (os.mkfifo, "new"),
    (chown, "any seed"),
    (chmod, "plain seed"),
    (set_xattr, "plain seed"),
]

# One number is a whole operation: Hypothesis favours small numbers, which would aim all at one file.
operations = st.lists(st.integers(0, 1 << 20), min_size=1, max_size=5)


def aim(number, snapshot):
    """A function and its arguments, in which strings are paths; or None if the tree has nothing to suit."""
    rng = random.Random(f"{number} {len(snapshot.names)}")
    function, shape = rng.choice(_SHAPES)
    modes = {path: snapshot.nodes[node].mode for path, node in snapshot.paths().items()}
    files = [path for path, mode in modes.items() if stat.S_ISREG(mode)]
    directories = [path for path, mode in modes.items() if stat.S_ISDIR(mode)]
    names = [os.path.join(directory, name) for directory in ["", *directories] for name in NAMES]
    choices = {
        "new": [path for path in names if path not in modes],
        "any": list(modes),
        "file": files,
        "directory": directories,
        "plain": files + directories,
        "size": SIZES,
        "seed": range(100),
    }
    if not all(choices[word] for word in shape.split()):
        return None
    return function, [rng.choice(choices[word]) for word in shape.split()]


def perform(function, arguments, directory):
    """The errno, or 0."""
    try:
        function(*[directory / each if isinstance(each, str) else each for each in arguments])
    except OSError as error:
        return error.errno
    return 0
