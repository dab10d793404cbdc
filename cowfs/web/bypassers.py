"""Which of the processes underneath a mount are worth a warning."""

from pathlib import Path

_OWN_COMMANDS = ("cowfs", "cowfs-keeper")


def only_waits_for_cowfs(pid: int) -> bool:
    """The shell in which `cowfs run` or `cowfs ui` was typed stands underneath, but only waits."""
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
