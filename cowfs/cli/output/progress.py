"""A progress bar, on a terminal and once the wait is long enough to notice."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from cowfs.cli.output.terminal import Stream
from cowfs.client import OnProgress

_SECONDS_BEFORE_A_BAR = 0.3


@contextmanager
def progress_bar(stream: Stream, title: str) -> Iterator[OnProgress | None]:
    """Yields the progress callback, or None if `stream` is no terminal. A total of 0 means unknown."""
    if not stream.is_terminal:
        yield None
        return
    started = time.monotonic()
    bar: OnProgress | None = None

    def draw_bar() -> OnProgress:
        from rich.console import Console
        from rich.progress import Progress

        progress = stack.enter_context(Progress(console=Console(file=stream.file), transient=True))
        task = progress.add_task(title, total=None)
        return lambda done, total: progress.update(
            task, completed=done, total=total or None, description=title if total else f"{title}: {done:,}"
        )

    def on_progress(done: int, total: int) -> None:
        nonlocal bar
        if not bar and done != total and time.monotonic() - started > _SECONDS_BEFORE_A_BAR:
            bar = draw_bar()
        if bar:
            bar(done, total)

    with ExitStack() as stack:
        yield on_progress
