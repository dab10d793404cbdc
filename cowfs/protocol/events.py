"""The stream of a mounted workspace's events."""

from contextlib import suppress
from typing import Self, cast

from cowfs.errors import CowfsError
from cowfs.protocol import api
from cowfs.protocol.connection import Connection, connect


class Events:
    """Subscribes at once, and yields until it is closed or the workspace is unmounted."""

    def __init__(self, directory: str, timeout: float | None) -> None:
        self._directory, self._timeout, self._has_ended = directory, timeout, False
        self._connection = self._subscribe()

    def _subscribe(self) -> Connection:
        connection = connect(self._directory, self._timeout)
        try:
            connection.call("events", {})
        except CowfsError:
            connection.close()
            raise
        return connection

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> api.Event:
        while not self._has_ended:
            with suppress(CowfsError):
                return cast(api.Event, self._connection.receive()["params"])
            if self._has_ended or not self._connection.was_hung_up_on:
                break
            self._connection.close()
            try:
                self._connection = self._subscribe()  # A new daemon may have taken over.
            except CowfsError:
                break
        self.close()
        raise StopIteration

    def close(self) -> None:
        """Ends the stream, even while another thread is waiting for an event."""
        self._has_ended = True
        self._connection.shut_down()

    def __del__(self) -> None:
        if connection := getattr(self, "_connection", None):
            connection.close()
