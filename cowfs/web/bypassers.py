"""Decides which of the processes that bypass a mount are worth a warning on the page."""

from pathlib import Path

_OWN_COMMANDS = ("cowfs", "cowfs-keeper")


def only_waits_for_cowfs(pid: int) -> bool:
    """Whether a process is cowfs or only waits for it, like the shell in which `cowfs ui` was typed."""
    process = Path(f"/proc/{pid}")
    try:
        if (process / "comm").read_text(errors="replace").strip() in _OWN_COMMANDS:
            return True
        threads = list((process / "task").iterdir())
        children = (process / f"task/{pid}/children").read_text().split()
    except OSError:
        return not process.exists()
    return (
        len(threads) == 1 and bool(children) and all(only_waits_for_cowfs(int(child)) for child in children)
    )
