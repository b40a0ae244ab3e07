"""The uvicorn servers, which limit their connections and finish the accepted requests before they stop."""

import asyncio
import logging
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from tightfit.engine.async_engine import AsyncEngine
from tightfit.engine.loan_pools import LoanPool, PoolLoan
from tightfit.server.connections import HttpConnection, Listener
from tightfit.server.limits import STANDING_CONNECTIONS, borrowed_connection_bytes
from tightfit.server.middleware import ConnectionCloseMiddleware

_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep an idle connection, so that none finds it closed
_SHUTDOWN_SECONDS = 2  # for the connections that carry no task, such as the console's
_POLL_SECONDS = 0.05
_BORROWING_CONNECTIONS = STANDING_CONNECTIONS * 3 // 4
_REPAYING_CONNECTIONS = STANDING_CONNECTIONS // 2

_log = logging.getLogger("tightfit")


class HttpServer(uvicorn.Server):
    """Serves `app` on a bound socket, over at most `max_connections` at once. Further clients wait in order."""

    def __init__(
        self, app: ASGIApp, server_socket: socket.socket, *, max_connections: int, on_ready: Callable[[], None]
    ) -> None:
        self._listener = Listener(server_socket, max_connections)
        self._on_ready = on_ready
        config = uvicorn.Config(
            ConnectionCloseMiddleware(app, is_crowded=self._listener.is_crowded),
            http=HttpConnection,
            ws="none",
            loop="asyncio",
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        def new_connection() -> HttpConnection:
            return HttpConnection(config=self.config, server_state=self.server_state, app_state=self.lifespan.state)

        await super().startup(sockets=[])  # given the socket, uvicorn would accept every client that comes
        self._listener.start(new_connection, self.server_state.connections)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._listener.close()
        await self._finish_requests()
        self._listener.drop_uploads()
        await super().shutdown()

    async def _finish_requests(self) -> None:
        """Lets a subclass wait for its requests, after the port is closed and before the connections are."""


class ApiServer(HttpServer):
    """The server of the OpenAI API. A first signal stops it once the engine's tasks end, and a second aborts them."""

    def __init__(
        self,
        app: ASGIApp,
        server_socket: socket.socket,
        engine: AsyncEngine,
        *,
        max_connections: int,
        on_ready: Callable[[], None],
    ) -> None:
        super().__init__(app, server_socket, max_connections=max_connections, on_ready=on_ready)
        self._engine = engine
        self._should_abort = False
        self._max_connections = max_connections
        self._listener.funded_connections = STANDING_CONNECTIONS
        self._connection_pool = LoanPool(engine.loans, borrowed_connection_bytes(max_connections))
        self._connection_loan: asyncio.Task[PoolLoan] | None = None

    async def on_tick(self, counter: int) -> bool:
        """Borrows for all further connections before the standing ones are used up, and repays when few are left."""
        connections = len(self.server_state.connections)
        loan = self._connection_loan
        if loan is None:
            if connections >= _BORROWING_CONNECTIONS:
                self._connection_loan = asyncio.create_task(self._borrow_for_connections())
        elif loan.done() and loan.exception():
            self._connection_loan = None
        elif loan.done() and connections <= _REPAYING_CONNECTIONS:
            self._listener.funded_connections = STANDING_CONNECTIONS
            self._connection_loan = None
            loan.result().release()
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Notes a signal. uvicorn's handler would raise it again at the end, and so make a clean stop a failure."""
        if self.should_exit:
            self._should_abort = True
        self.should_exit = True

    async def _borrow_for_connections(self) -> PoolLoan:
        loan = await self._connection_pool.borrow(self._connection_pool.capacity)
        self._listener.funded_connections = self._max_connections
        return loan

    async def _finish_requests(self) -> None:
        self._engine.is_closing = True
        if used_slots := self._engine.used_slots:
            _log.info("Finishing %d answers. A second signal cuts them off.", used_slots)
        while self._engine.tasks and not self._should_abort:
            await asyncio.sleep(_POLL_SECONDS)
        if self._should_abort:
            for connection in list(self.server_state.connections):
                connection.transport.abort()
