"""Argument parsing for `install`, `uninstall` and `mcp`."""

import argparse
from typing import NoReturn

from cowfs.errors import CowfsError


class Parser(argparse.ArgumentParser):
    """Raises on bad usage, so that it is reported like any other error, also with `--json`."""

    def error(self, message: str) -> NoReturn:
        raise CowfsError("usage", message, f"`{self.prog} --help` lists the options")
