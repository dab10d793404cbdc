"""Keeps a desktop's trash out of git.

Move to Trash cannot rename a file across the mount, so it makes `.Trash-UID` at the top of the mount, as the
freedesktop.org specification says. The patterns that ignored a file do not match it there, and `git add -A`
would stage it.
"""

import contextlib
import re
from stat import S_IFREG

from cowfs.capture.deferred import Deferred
from cowfs.capture.editor import Editor
from cowfs.capture.turns.open_turns import OpenStep
from cowfs.tree.nodes import Node, Tree

NAMES = rb"\.Trash-\d+"
_TRASH = re.compile(NAMES)
_GITIGNORE = b"# Made by cowfs, so that git does not pick up what is moved to the trash.\n*\n"


def is_trash(tree: Tree, parent: Node, name: bytes) -> bool:
    return (parent is tree.root or parent in tree.attached) and _TRASH.fullmatch(name) is not None


def add_gitignore(editor: Editor, step: OpenStep, trash: Node, owner: tuple[int, int] | None) -> None:
    """Errors are ignored: the directory has already been made, so its mkdir must succeed."""
    with contextlib.suppress(OSError, Deferred):
        node, _ = editor.make(step, trash, b".gitignore", S_IFREG | 0o600, owner=owner)
        editor.write(step, node, 0, _GITIGNORE)
