"""Records docs/undo.svg from a real run in a scratch project: `.venv/bin/python scripts/record.py`.

Only the typing and the pauses between commands are made up. The output and its timing are the run's own.
"""

import os
import pty
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from html import escape
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

PROJECT = """
mkdir src data; echo 'print("hello")' > src/app.py; echo 'TOKEN=example' > .env; echo 1,2 > data/orders.csv
printf '.env\\ndata/\\n' > .gitignore; git init -qb main; git add .; git commit -qm 'Start the shop'
echo 'not committed yet' > notes.md
"""
COMMANDS = [
    "ls -A",
    "cowfs run -- rm -rf .env .git data notes.md src",
    "ls -A",
    "cowfs undo",
    "git log --oneline && cat notes.md",
]
COLUMNS = 92
CELL_WIDTH, LINE_HEIGHT, MARGIN = 8.4, 20, 18
KEY_SECONDS, PAUSE_SECONDS, FINAL_SECONDS = 0.04, 0.9, 6
BACKGROUND, FOREGROUND, PROMPT = "#1c2124", "#dfe5e6", "#5cc4b3"


def run(command: str, project: Path, env: dict[str, str]) -> Iterator[tuple[float, str]]:
    """Each line that the command prints on a terminal, with the seconds since it started."""
    ours, theirs = pty.openpty()
    started = time.monotonic()
    with subprocess.Popen(
        ["bash", "-c", command], cwd=project, env=env, stdout=theirs, stderr=theirs
    ) as shell:
        os.close(theirs)
        # A terminal that nobody holds any more ends with EIO.
        with open(ours, encoding="utf-8") as screen, suppress(OSError):
            for line in screen:
                print(line, end="")
                yield time.monotonic() - started, line.rstrip("\n")
    if shell.returncode:
        sys.exit(f"`{command}` exited with {shell.returncode}")


def coloured(line: Text) -> str:
    spans = []
    for text, style, _ in line.render(Console()):
        looks = ""
        if style and style.color:
            looks += f' fill="{style.color.get_truecolor(MONOKAI).hex}"'
        if style and style.bold:
            looks += ' font-weight="bold"'
        if style and style.dim:
            looks += ' fill-opacity=".6"'
        spans.append(f"<tspan{looks}>{escape(text)}</tspan>")
    return "".join(spans)


def record(project: Path, env: dict[str, str]) -> list[list[tuple[float, str]]]:
    """For each row of the screen, its pieces of markup with the times at which they appear."""
    rows, now = [], 0.0
    for command in COMMANDS:
        typed = [(now + PAUSE_SECONDS + n * KEY_SECONDS, escape(key)) for n, key in enumerate(command)]
        rows.append([(now, f'<tspan fill="{PROMPT}">~/shop $ </tspan>'), *typed])
        now = entered = typed[-1][0] + PAUSE_SECONDS / 2
        for seconds, line in run(command, project, env):
            now = entered + seconds
            rows += [[(now, coloured(part))] for part in Text.from_ansi(line).wrap(Console(), COLUMNS)]
    return rows


def animation(rows: list[list[tuple[float, str]]]) -> str:
    """Returns the animated SVG.

    A viewer that does not animate, or prefers reduced motion, shows the last frame.
    """
    times = sorted({at for row in rows for at, _ in row})
    total = times[-1] + FINAL_SECONDS
    rules = "\n".join(
        f"@keyframes t{n}{{0%{{visibility:hidden}}{at / total:.2%}{{visibility:visible}}}}"
        f".t{n}{{animation:t{n} {total:.1f}s step-end infinite}}"
        for n, at in enumerate(times)
    )
    lines = "\n".join(
        f'<text x="{MARGIN}" y="{MARGIN + 14 + number * LINE_HEIGHT}" xml:space="preserve">'
        + "".join(f'<tspan class="t{times.index(at)}">{markup}</tspan>' for at, markup in row)
        + "</text>"
        for number, row in enumerate(rows)
    )
    width, height = round(COLUMNS * CELL_WIDTH) + 2 * MARGIN, len(rows) * LINE_HEIGHT + 2 * MARGIN
    return f"""<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" role="img">
<title>rm -rf, then cowfs undo</title>
<style>
text{{font:14px ui-monospace,Menlo,Consolas,"DejaVu Sans Mono",monospace;fill:{FOREGROUND};white-space:pre}}
@media (prefers-reduced-motion:no-preference){{
{rules}
}}
</style>
<rect width="100%" height="100%" rx="10" fill="{BACKGROUND}"/>
{lines}
</svg>
"""


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="cowfs-") as home:
        project = Path(home, "shop")
        project.mkdir()
        identity = {"NAME": "demo", "EMAIL": "demo@example.com"}
        env = {
            "HOME": home,
            "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
            "TERM": "xterm-256color",
            "LANG": "C.UTF-8",
            "COLUMNS": str(COLUMNS),
            "GIT_PAGER": "",
            **{f"GIT_{role}_{k}": v for role in ("AUTHOR", "COMMITTER") for k, v in identity.items()},
        }
        subprocess.run(["bash", "-ec", PROJECT], cwd=project, env=env, check=True)
        rows = record(project, env)
    (Path(__file__).parents[1] / "docs/undo.svg").write_text(animation(rows), encoding="utf-8")


if __name__ == "__main__":
    main()
