"""A seeded month of work on a real Node project, and how much of what matters can still be had at its end.

The project is RxJS, from its published sources. Agents edit it, build it with esbuild, upgrade and reinstall
its dependencies with npm, and now and then delete a person's files. The person edits too, and a server
rotates its log. The days run back to back, with the quota scaled down to match the project.
"""

import json
import os
import random
import shutil
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

from bench import inputs
from cowfs import Client, CowfsError

_PROJECT = "rxjs@7.8.2"
_UPGRADES = [
    [f"typescript@{typescript}", f"esbuild@{esbuild}", "tslib@2.8.1", "lodash@4.17.21"]
    for typescript, esbuild in (
        *(("5.3.3", "0.20.2"), ("5.4.5", "0.21.5"), ("5.5.4", "0.22.0")),
        *(("5.6.3", "0.23.1"), ("5.7.3", "0.24.2"), ("5.8.3", "0.25.5")),
    )
]
_BUILD = (
    "node_modules/.bin/esbuild src/index.ts --bundle --sourcemap --outfile=dist/rxjs.js"
    " --tsconfig-raw={} --log-level=error"
)


def _prepare(into: Path) -> None:
    """The sources, a manifest and a lock file for each upgrade, and an npm cache with all that they name."""
    cache = f"--cache={into / 'cache'}"
    archive = inputs.run("npm", "pack", "--silent", cache, _PROJECT, cwd=into).decode().strip()
    with tarfile.open(into / archive) as packed:
        packed.extractall(into, filter="data")
    for number, packages in enumerate(_UPGRADES):
        (manifests := into / f"upgrade{number}").mkdir()
        (manifests / "package.json").write_text('{"name": "rxjs"}')
        flags = ["--ignore-scripts", "--omit-lockfile-registry-resolved=false", cache]
        inputs.run("npm", "install", *flags, *packages, cwd=manifests)
        shutil.rmtree(manifests / "node_modules")


class Month:
    """Plays the month in a project, and remembers the versions that must still be readable at its end."""

    def __init__(self, project: Path, seed: int) -> None:
        self._project = project
        self._random = random.Random(seed)
        self._inputs = inputs.cached("month", _prepare)
        self.client = Client(project)
        # For each version, a function that reads it from the history, and the expected contents.
        self.sources: list[tuple[Callable[[], bytes], bytes]] = []
        self.originals: list[tuple[Callable[[], bytes], bytes]] = []
        self._agents_files: set[Path] = set()
        self._upgrade = 0
        shutil.copytree(self._inputs / "package/src", project / "src")
        (project / ".gitignore").write_text("node_modules\ndist\ndata\nnotes\n*.log*\n")
        self._install()
        self._sh("git init -qb main; git add -A; git commit -qm start")
        self._files = sorted(project.glob("src/**/*.ts"))

    def _sh(self, script: str) -> None:
        inputs.run("sh", "-ec", script, cwd=self._project)

    def _install(self) -> None:
        for name in ("package.json", "package-lock.json"):
            shutil.copy(self._inputs / f"upgrade{self._upgrade}" / name, self._project)
        flags = ["--offline", "--ignore-scripts", "--no-audit", f"--cache={self._inputs / 'cache'}"]
        inputs.run("npm", "ci", *flags, cwd=self._project)

    def _expect(self, turn: int, file: Path, is_source: bool) -> None:
        """Call just before the turn destroys the file's contents."""
        version = partial(self.client.cat, turn, str(file)), file.read_bytes()
        if is_source:
            self.sources.append(version)
        if file not in self._agents_files:
            self.originals.append(version)

    def _edit(self, file: Path) -> None:
        lines = file.read_text().splitlines(keepends=True)
        lines.insert(0, f"// {self._random.randbytes(40).hex()}\n")
        file.write_text("".join(lines))

    def _persons_work(self, day: int) -> None:
        for file in self._random.sample(self._files, 2):
            self._edit(file)
            self._agents_files.discard(file)
        (self._project / "notes").mkdir(exist_ok=True)
        (self._project / f"notes/day{day}.md").write_text(self._random.randbytes(2000).hex())
        if day % 7 == 1:
            (self._project / "data").mkdir(exist_ok=True)
            (self._project / f"data/survey{day}.bin").write_bytes(self._random.randbytes(2 << 20))
        with (self._project / "server.log").open("a") as log:
            log.write(self._random.randbytes(1 << 20).hex())
        self._sh("mv server.log server.log.1; git add -A; git commit -qm work")

    def _agents_turn(self, reinstalls: bool, cleans: bool) -> tuple[int, Path]:
        with self.client.turn(pid=os.getpid()) as turn:
            for file in (edited := self._random.sample(self._files, self._random.randint(1, 6))):
                self._expect(turn["id"], file, is_source=True)
                self._edit(file)
                self._agents_files.add(file)
            if cleans:
                for file in [*self._project.glob("notes/*"), *self._project.glob("data/*")]:
                    self._expect(turn["id"], file, is_source=False)
                self._sh("git clean -qfdx")
            if reinstalls or cleans:
                self._install()
            self._sh(_BUILD)
        return turn["id"], edited[0]

    def _forced_undo(self, turn: int, file: Path) -> None:
        """The person's edit ends up in the quarantine."""
        self._edit(file)
        edit = file.read_bytes()
        report = self.client.undo(turn, [str(file)], force=True)
        (entry,) = (each for each in self.client.quarantine()["entries"] if each["restore"] == report["ref"])
        self.originals.append((partial(self.client.quarantine_cat, entry["id"]), edit))

    def live(self, days: int, turns_a_day: int) -> None:
        for day in range(1, days + 1):
            self._persons_work(day)
            upgrade = (day - 1) * len(_UPGRADES) // days
            is_upgraded, self._upgrade = upgrade != self._upgrade, upgrade
            cleaning_turn = self._random.randrange(turns_a_day) if day % 5 == 3 else None
            for number in range(turns_a_day):
                turn, file = self._agents_turn(is_upgraded and number == 0, number == cleaning_turn)
            if day % 4 == 0:
                self._forced_undo(turn, file)
            print(f"day {day}: {self.client.status()['store_size'] >> 20} MiB", file=sys.stderr)


def _share(versions: list[tuple[Callable[[], bytes], bytes]]) -> dict[str, float]:
    def is_kept(read: Callable[[], bytes], expected: bytes) -> bool:
        try:
            return read() == expected
        except CowfsError:
            return False

    kept = sum(is_kept(*version) for version in versions)
    return {"kept": kept, "of": len(versions), "percent": round(100 * kept / len(versions), 1)}


@click.command(help=__doc__)
@click.option("--seed", default=1)
@click.option("--days", type=click.IntRange(1, 30), default=30)
@click.option("--turns-a-day", type=click.IntRange(1), default=4, show_default=True)
@click.option("--quota", default="48M", show_default=True)
def main(seed: int, days: int, turns_a_day: int, quota: str) -> None:
    cowfs, started = [sys.executable, "-m", "cowfs"], time.monotonic()
    with tempfile.TemporaryDirectory(prefix="cowfs-month-", dir="/var/tmp") as scratch:
        for name in [name for name in os.environ if name.startswith(("COWFS_", "GIT_"))]:
            del os.environ[name]
        os.environ.update(inputs.GIT_ENVIRONMENT)
        os.environ.update(COWFS_HOME=scratch, XDG_RUNTIME_DIR=scratch, XDG_CONFIG_HOME=scratch)
        project = Path(scratch, "project")
        month = Month(project, seed)
        inputs.run(*cowfs, "mount", project, "--max-store-size", quota, cwd=Path("/"))
        try:
            month.live(days, turns_a_day)
            month.client.gc()
            status, usage = month.client.status(), month.client.usage()
            shares = {
                "source_versions": _share(month.sources),
                "destroyed_originals": _share(month.originals),
            }
        finally:
            inputs.run(*cowfs, "unmount", "--force", project, cwd=Path("/"))
    sizes = {"store_size": status["store_size"], "quota": status["max_store_size"], "bytes": usage["bytes"]}
    print(json.dumps({"seed": seed, **shares, **sizes, "seconds": round(time.monotonic() - started)}))
    sys.exit(any(share["kept"] < share["of"] for share in shares.values()))


if __name__ == "__main__":
    main()
