"""`demo`: mounts, wrecks and restores a scratch project, with the commands that a user would type."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from cowfs.cli.decorator import command
from cowfs.cli.invocation import Invocation
from cowfs.errors import CowfsError

_PROJECT = {
    ".env": "API_KEY=example\n",
    "data/orders.csv": "id,total\n1,20\n2,35\n",
    "notes.txt": "Call the supplier.\n",
    "src/cart.py": "def total(prices):\n    return sum(prices)\n",
}
_WRECK = "rm -rf src data .env; echo oops > notes.txt"


@command("demo", "", "wreck and restore a scratch project")
def demo(call: Invocation) -> int:
    """It takes a few seconds, touches none of your files or settings, and leaves nothing behind."""
    with tempfile.TemporaryDirectory(prefix="cowfs-demo-") as scratch:
        project = Path(os.path.realpath(scratch), "project")
        for name, text in _PROJECT.items():
            (project / name).parent.mkdir(parents=True, exist_ok=True)
            (project / name).write_text(text)
        _say(call, f"A scratch project has {', '.join(_PROJECT)}. A careless agent sets to work in it.")
        _cowfs(call, project, "run", "--label", "tidy up", "--", "sh", "-c", _WRECK)
        _say(call, f"All that is left is {', '.join(_files(project))}.")
        _cowfs(call, project, "show")
        _cowfs(call, project, "undo")
        if _files(project) != _PROJECT:
            raise CowfsError("unavailable", "the undo did not bring the project back", "run `cowfs doctor`")
    if call.json:
        call.print_json({"restored": sorted(_PROJECT)})
    _say(call, f"All {len(_PROJECT)} files are back, byte for byte. The scratch project is now removed.")
    _say(call, "To protect your own agents in every repository, run `cowfs install`.")
    return 0


def _say(call: Invocation, text: str) -> None:
    if not call.json:
        call.out.line((text, "cyan"))
        call.out.flush()


def _files(project: Path) -> dict[str, str]:
    return {str(path.relative_to(project)): path.read_text() for path in project.rglob("*") if path.is_file()}


def _cowfs(call: Invocation, project: Path, *words: str) -> None:
    """Runs a command with a store and settings of its own, so that the user's have no part in it."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("COWFS_")}
    variables |= {"COWFS_HOME": f"{project.parent}/state", "XDG_CONFIG_HOME": f"{project.parent}/settings"}
    line = [sys.executable, "-P", "-m", "cowfs", "-C", str(project), *words]
    done = subprocess.run(
        line, cwd="/", env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )
    lines = done.stdout.splitlines()
    if done.returncode != 0:
        cause = next((each for each in lines if each.startswith("error: ")), "").removeprefix("error: ")
        message = f"the demo's `cowfs {words[0]}` failed: {cause or f'exit status {done.returncode}'}"
        raise CowfsError("mount_failed", message, "`cowfs doctor` says what this machine lacks")
    if not call.json:
        call.out.line()
        call.out.line((f"$ cowfs {shlex.join(words)}", "bold"))
        # Hints name the scratch project, which is gone by the time that anyone could follow them.
        for each in lines:
            if not each.startswith("hint: "):
                call.out.line(each)
        call.out.flush()
