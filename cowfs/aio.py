"""`AsyncClient` and `mount` for asyncio. Each call runs the method of `Client` on a thread of its own."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
    closing,
)
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from cowfs.client import Client
from cowfs.daemon import mounted
from cowfs.protocol import api

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


async def _in_a_thread(function: Callable[[], Result]) -> Result:
    """The loop's own pool has only a few threads, which would limit how many commands can run at once."""
    pool = ThreadPoolExecutor(1)
    try:
        return await asyncio.get_running_loop().run_in_executor(pool, function)
    finally:
        pool.shutdown(wait=False)


@asynccontextmanager
async def _entered(manager: AbstractContextManager[Result]) -> AsyncIterator[Result]:
    """Enters and leaves `manager` on one thread, so it is left even if entering it was cancelled."""
    pool, stack = ThreadPoolExecutor(1), ExitStack()
    try:
        yield await asyncio.wrap_future(pool.submit(stack.enter_context, manager))
    finally:
        leaving = pool.submit(stack.close)
        pool.shutdown(wait=False)
        await asyncio.shield(asyncio.wrap_future(leaving))


async def _each(iterator: Iterator[Result]) -> AsyncIterator[Result]:
    while (item := await _in_a_thread(lambda: next(iterator, None))) is not None:
        yield item


def _iterated(
    method: Callable[Concatenate[Client, Arguments], Iterator[Result]],
) -> Callable[Concatenate["AsyncClient", Arguments], AsyncIterator[Result]]:
    def call(
        self: "AsyncClient", /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> AsyncIterator[Result]:
        return _each(method(self.sync, *args, **kwargs))

    wraps(method)(call)
    return call


def _awaitable(
    method: Callable[Concatenate[Client, Arguments], Result],
) -> Callable[Concatenate["AsyncClient", Arguments], Coroutine[Any, Any, Result]]:
    async def call(self: "AsyncClient", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return await _in_a_thread(partial(method, self.sync, *args, **kwargs))

    wraps(method)(call)
    return call


def _block(
    method: Callable[Concatenate[Client, Arguments], AbstractContextManager[Result]],
) -> Callable[Concatenate["AsyncClient", Arguments], AbstractAsyncContextManager[Result]]:
    def call(
        self: "AsyncClient", /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> AbstractAsyncContextManager[Result]:
        return _entered(method(self.sync, *args, **kwargs))

    wraps(method)(call)
    return call


class AsyncClient:
    """The methods of a `Client`, as coroutines. Cancelling one does not stop the work that it has begun."""

    def __init__(self, client: Client) -> None:
        self.sync = client

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.sync.close()

    @asynccontextmanager
    async def events(self) -> AsyncIterator[AsyncIterator[api.Event]]:
        """Subscribes as the block is entered. Leaving it ends the thread that waits for the next event."""
        with closing(await _in_a_thread(self.sync.events)) as events:
            yield _each(events)

    stream = _iterated(Client.stream)
    diff_pages = _iterated(Client.diff_pages)
    turn = _block(Client.turn)
    step = _block(Client.step)
    call = _awaitable(Client.call)
    begin = _awaitable(Client.begin)
    begin_step = _awaitable(Client.begin_step)
    end = _awaitable(Client.end)
    run = _awaitable(Client.run)
    checkpoint = _awaitable(Client.checkpoint)
    status = _awaitable(Client.status)
    usage = _awaitable(Client.usage)
    log = _awaitable(Client.log)
    show = _awaitable(Client.show)
    diff = _awaitable(Client.diff)
    blame = _awaitable(Client.blame)
    versions = _awaitable(Client.versions)
    cat = _awaitable(Client.cat)
    undo = _awaitable(Client.undo)
    restore = _awaitable(Client.restore)
    redo = _awaitable(Client.redo)
    adopt = _awaitable(Client.adopt)
    checkout = _awaitable(Client.checkout)
    exec = _awaitable(Client.exec)
    fork = _awaitable(Client.fork)
    forks = _awaitable(Client.forks)
    discard = _awaitable(Client.discard)
    run_in_fork = _awaitable(Client.run_in_fork)
    bisect = _awaitable(Client.bisect)
    commit = _awaitable(Client.commit)
    quarantine = _awaitable(Client.quarantine)
    quarantine_cat = _awaitable(Client.quarantine_cat)
    quarantine_restore = _awaitable(Client.quarantine_restore)
    erase = _awaitable(Client.erase)
    purge = _awaitable(Client.purge)
    check = _awaitable(Client.check)
    gc = _awaitable(Client.gc)


@asynccontextmanager
async def mount(directory: str | os.PathLike[str] = ".", **options: Any) -> AsyncIterator[AsyncClient]:
    """`cowfs.mount`, for `async with`."""
    async with _entered(mounted.mount(directory, **options)) as client:
        yield AsyncClient(client)
