"""Accepts connections, no more at once than the memory budget and the limit on open files allow.

A client passes three stages. It waits in the kernel's backlog, at no cost to this process. It is then accepted as a
bare socket, which costs a descriptor. Once it has sent something and a connection is free, it becomes an HTTP
connection, which has buffers. When a stage is full, the client that has kept the server waiting longest is dropped.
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
from tightfit.server.limits import GRACE_SECONDS, MIN_BYTES_PER_SECOND
from tightfit.sizes import KIB

_BACKLOG = 65535  # the kernel lowers it to its own limit
_MAX_BARE_SOCKETS = 2048
_MAX_HEADERS = 100
_READ_BYTES = 16 * KIB
_CROWDED_FRACTION = 3 / 4  # of the most connections
_POLL_SECONDS = 0.01

_log = logging.getLogger("tightfit")


class _LimitedHeaderParser(h11.Connection):
    """An HTTP parser that refuses too many headers, since a parsed header takes a hundred times its shortest text."""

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
        self.conn = _LimitedHeaderParser(h11.SERVER)
        self.idle_since = time.monotonic()
        self._is_held_up = False

    @property
    def waits_for_client(self) -> bool:
        """Whether the server is waiting for a request, or for the rest of one."""
        self._excuse_hold_up()
        return self.conn.their_state in (h11.IDLE, h11.SEND_BODY) and not self._is_held_up

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        """Parses what was read. Each byte takes a little off the idle time, so only a slow sender falls behind."""
        self._excuse_hold_up()
        now = time.monotonic()
        begins_request = self.conn.their_state is h11.IDLE and not self.conn.trailing_data[0]
        if begins_request:
            self.idle_since = now
        else:
            self.idle_since = min(now, self.idle_since + nbytes / MIN_BYTES_PER_SECOND)
        self.data_received(bytes(self._buffer[:nbytes]))
        self._excuse_hold_up()

    def on_response_complete(self) -> None:
        self.idle_since = time.monotonic()
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        _log.info("refused: 400 from %s | malformed HTTP", self.client[0] if self.client else "?")
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            super().send_400_response(msg)
        else:  # a response has begun
            self.transport.close()

    def _excuse_hold_up(self) -> None:
        """Does not count it against a client that the server has stopped reading, as it does until it has a loan."""
        if self._is_held_up:
            self.idle_since = time.monotonic()
        self._is_held_up = not self.transport.is_reading() or self.conn.they_are_waiting_for_100_continue


class Listener:
    """Hands the clients of a bound socket to HTTP connections, at most `max_connections` at once, in their order."""

    def __init__(self, server_socket: socket.socket, max_connections: int) -> None:
        self._server_socket = server_socket
        max_sockets = max(2, process.free_descriptors() // 2)  # the other half is for the model and temporary files
        self._max_connections = min(max_connections, max_sockets * 3 // 4)
        self._max_bare_sockets = min(_MAX_BARE_SOCKETS, max_sockets - self._max_connections)
        if self._max_connections < max_connections:
            _log.info("The limit on open files (ulimit -n) allows %d connections at once.", self._max_connections)
        self.funded_connections = self._max_connections
        """How many connections have their memory now. Further clients wait for it, and nobody is dropped for them."""
        self._connections: set[Any] = set()
        self._silent_sockets: dict[
            socket.socket, float
        ] = {}  # those that have sent nothing, with when each was accepted
        self._ready_sockets: asyncio.Queue[socket.socket] = asyncio.Queue()  # those that have sent something

    def is_crowded(self) -> bool:
        """Returns whether connections should be closed after their response, and not kept for another request."""
        return len(self._connections) >= _CROWDED_FRACTION * self._max_connections

    def start(self, new_connection: Callable[[], HttpConnection], connections: set[Any]) -> None:
        """Begins to listen. `connections` is the set in which uvicorn keeps the open ones."""
        self._loop = asyncio.get_running_loop()
        self._connections = connections
        self._server_socket.setblocking(False)
        self._server_socket.listen(_BACKLOG)
        self._admission_task = asyncio.create_task(self._admit(new_connection))
        self._resume_accepting()

    def close(self) -> None:
        """Closes the port, and drops the clients that have no HTTP connection yet."""
        self._admission_task.cancel()
        for open_socket in (self._server_socket, *self._silent_sockets):
            self._loop.remove_reader(open_socket)
            open_socket.close()
        while not self._ready_sockets.empty():
            self._ready_sockets.get_nowait().close()

    def drop_uploads(self) -> None:
        """Closes the connections on which a request's body is still arriving."""
        for connection in list(self._connections):
            if connection.conn.their_state is h11.SEND_BODY:
                connection.transport.abort()

    def _accept(self) -> None:
        """Accepts one client as a bare socket, or leaves it in the backlog if there are too many of those."""
        bare_sockets = len(self._silent_sockets) + self._ready_sockets.qsize()
        if bare_sockets >= self._max_bare_sockets and not self._drop_silent_socket():
            self._pause_accepting()
            return
        try:
            client, _ = self._server_socket.accept()
        except OSError:  # the client has left, or the system has no descriptor to spare just now
            self._pause_accepting()
            return
        self._silent_sockets[client] = time.monotonic()
        self._loop.add_reader(client, self._on_first_bytes, client)

    def _pause_accepting(self) -> None:
        self._loop.remove_reader(self._server_socket)
        self._loop.call_later(_POLL_SECONDS, self._resume_accepting)

    def _resume_accepting(self) -> None:
        if self._server_socket.fileno() >= 0:
            self._loop.add_reader(self._server_socket, self._accept)

    def _drop_silent_socket(self) -> bool:
        """Closes the oldest socket that has sent nothing, if its time is up. Returns whether it did."""
        oldest = next(iter(self._silent_sockets), None)
        if oldest is None or time.monotonic() - self._silent_sockets[oldest] < GRACE_SECONDS:
            return False
        self._loop.remove_reader(oldest)
        del self._silent_sockets[oldest]
        oldest.close()
        return True

    def _on_first_bytes(self, client: socket.socket) -> None:
        self._loop.remove_reader(client)
        del self._silent_sockets[client]
        self._ready_sockets.put_nowait(client)

    async def _admit(self, new_connection: Callable[[], HttpConnection]) -> None:
        """Turns each ready socket into an HTTP connection, as soon as one is free."""
        while True:
            client = await self._ready_sockets.get()
            try:
                while len(self._connections) >= min(self._max_connections, self.funded_connections):
                    if len(self._connections) >= self._max_connections:
                        self._drop_idle_connection()
                    await asyncio.sleep(_POLL_SECONDS)
                await self._loop.connect_accepted_socket(new_connection, client)
            except OSError:  # the client has left
                client.close()
            except asyncio.CancelledError:
                client.close()
                raise

    def _drop_idle_connection(self) -> None:
        """Closes the connection whose client has kept the server waiting longest, if its time is up."""
        idle = [connection for connection in self._connections if connection.waits_for_client]
        slowest = min(idle, key=lambda connection: connection.idle_since, default=None)
        if slowest and time.monotonic() - slowest.idle_since >= GRACE_SECONDS:
            slowest.transport.abort()
