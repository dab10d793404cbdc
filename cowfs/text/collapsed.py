"""The directories, such as `.git` and `node_modules`, that a summary collapses into one line."""

# Only names that hold nothing but a tool's files: `build`, `vendor` and `target` are often a project's own.
_COLLAPSED = frozenset(
    b"""
    .git
    node_modules bower_components .pnpm-store .next .nuxt .svelte-kit .turbo .parcel-cache
    .venv venv site-packages dist-packages __pycache__ __pypackages__ .eggs .tox .nox
    .mypy_cache .pytest_cache .ruff_cache .hypothesis
    .gradle .terraform .dart_tool .stack-work .zig-cache
    """.split()
)


def collapsed_root(path: bytes) -> bytes | None:
    """The outermost `.git` or dependency tree that is or holds `path`."""
    names = path.split(b"/")
    if not _COLLAPSED.isdisjoint(names):
        for depth, name in enumerate(names, 1):
            if name in _COLLAPSED:
                return b"/".join(names[:depth])
    return None
