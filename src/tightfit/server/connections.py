"""Accepts connections, no more at once than the memory budget and the limit on open files allow.

A client passes three stages. It waits in the kernel's backlog, at no cost to this process. It is then accepted as a
bare socket, which costs a descriptor. Once it has sent something and there is room, it becomes an HTTP connection,
which has buffers. When a stage is full, the client that has kept the server waiting longest makes room.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from tightfit.platform import process
from tightfit.sizes import KIB

_BACKLOG = 65535  # the kernel lowers it to its own limit
_MAX_BARE_SOCKETS = 2048
_MAX_HEADERS = 100
_READ_BYTES = 16 * KIB
_CROWDED_SHARE = 3 / 4  # of the connections
_POLL_SECONDS = 0.01
# When others wait for its room, a client is dropped if it is this far behind in sending a request at this rate.
_GRACE_SECONDS, _MIN_BYTES_PER_SECOND = 2, 16 * KIB

_log = logging.getLogger("tightfit")


class _Parser(h11.Connection):
    """Refuses a request with too many headers, since a parsed header takes a hundred times its shortest text."""

    def next_event(self) -> h11.Event | type[h11.NEED_DATA] | type[h11.PAUSED]:
        event = super().next_event()
        if isinstance(event, h11.Request) and len(event.headers) > _MAX_HEADERS:
            raise h11.RemoteProtocolError("too many headers")
        return event


class HttpConnection(H11Protocol, asyncio.BufferedProtocol):
    """uvicorn's HTTP/1.1 connection, with small reads and a record of how long its client has been idle."""

    _buffer = memoryview(bytearray(_READ_BYTES))  # shared, since each read is copied out at once

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.conn = _Parser(h11.SERVER)
        self.idle_since = time.monotonic()

    @property
    def waits_for_client(self) -> bool:
        """Whether the server is waiting for a request, or for the rest of one."""
        return self.conn.their_state in (h11.IDLE, h11.SEND_BODY) and self.transport.is_reading()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        now = time.monotonic()
        if self.conn.their_state is h11.IDLE and not self.conn.trailing_data[0]:  # a request begins
            self.idle_since = now
        else:
            self.idle_since = min(now, self.idle_since + nbytes / _MIN_BYTES_PER_SECOND)
        self.data_received(bytes(self._buffer[:nbytes]))

    def on_response_complete(self) -> None:
        self.idle_since = time.monotonic()
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        _log.info("refused: 400 from %s | malformed HTTP", self.client[0] if self.client else "?")
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            super().send_400_response(msg)
        else:  # a response has begun
            self.transport.close()


class Listener:
    """Hands the clients of a bound socket to HTTP connections, at most `max_connections` at once, in their order."""

    def __init__(self, bound: socket.socket, max_connections: int) -> None:
        self._bound = bound
        sockets = max(2, process.free_descriptors() // 2)  # the other half is for the model and temporary files
        self._max_connections = min(max_connections, sockets * 3 // 4)
        self._max_bare = min(_MAX_BARE_SOCKETS, sockets - self._max_connections)
        if self._max_connections < max_connections:
            _log.info("The limit on open files (ulimit -n) allows %d connections at once.", self._max_connections)
        self._connections: set[Any] = set()
        self._silent: dict[socket.socket, float] = {}  # with the time when each was accepted
        self._ready: asyncio.Queue[socket.socket] = asyncio.Queue()

    @property
    def crowded(self) -> bool:
        """Whether connections should be closed after their response, and not kept for another request."""
        return len(self._connections) >= _CROWDED_SHARE * self._max_connections

    def start(self, new_connection: Callable[[], HttpConnection], connections: set[Any]) -> None:
        """Begins to listen. `connections` is the set in which uvicorn keeps the open ones."""
        self._loop, self._connections = asyncio.get_running_loop(), connections
        self._bound.setblocking(False)
        self._bound.listen(_BACKLOG)
        self._admitting = asyncio.create_task(self._admit(new_connection))
        self._resume()

    def close(self) -> None:
        """Closes the port, and drops the clients that have no HTTP connection yet."""
        self._admitting.cancel()
        for each in (self._bound, *self._silent):
            self._loop.remove_reader(each)
            each.close()
        while not self._ready.empty():
            self._ready.get_nowait().close()

    def drop_uploads(self) -> None:
        """Closes the connections on which a request's body is still arriving."""
        for each in list(self._connections):
            if each.conn.their_state is h11.SEND_BODY:
                each.transport.abort()

    def _accept(self) -> None:
        if len(self._silent) + self._ready.qsize() >= self._max_bare and not self._drop_silent():
            self._pause()
            return
        try:
            client, _ = self._bound.accept()
        except OSError:  # the client has left, or the system has no descriptor to spare just now
            self._pause()
            return
        self._silent[client] = time.monotonic()
        self._loop.add_reader(client, self._on_first_bytes, client)

    def _pause(self) -> None:
        self._loop.remove_reader(self._bound)
        self._loop.call_later(_POLL_SECONDS, self._resume)

    def _resume(self) -> None:
        if self._bound.fileno() >= 0:
            self._loop.add_reader(self._bound, self._accept)

    def _drop_silent(self) -> bool:
        """Closes the oldest socket that has sent nothing, if its time is up. Returns whether it did."""
        oldest = next(iter(self._silent), None)
        if oldest is None or time.monotonic() - self._silent[oldest] < _GRACE_SECONDS:
            return False
        self._loop.remove_reader(oldest)
        del self._silent[oldest]
        oldest.close()
        return True

    def _on_first_bytes(self, client: socket.socket) -> None:
        self._loop.remove_reader(client)
        del self._silent[client]
        self._ready.put_nowait(client)

    async def _admit(self, new_connection: Callable[[], HttpConnection]) -> None:
        while True:
            client = await self._ready.get()
            try:
                while len(self._connections) >= self._max_connections:
                    self._drop_idle()
                    await asyncio.sleep(_POLL_SECONDS)
                await self._loop.connect_accepted_socket(new_connection, client)
            except OSError:  # the client has left
                client.close()
            except asyncio.CancelledError:
                client.close()
                raise

    def _drop_idle(self) -> None:
        """Closes the connection whose client has kept the server waiting longest, if its time is up."""
        idle = [each for each in self._connections if each.waits_for_client]
        slowest = min(idle, key=lambda each: each.idle_since, default=None)
        if slowest and time.monotonic() - slowest.idle_since >= _GRACE_SECONDS:
            slowest.transport.abort()
