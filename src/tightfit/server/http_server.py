"""uvicorn, with a limit on its connections, and made to finish the answers that it has taken on before it stops."""

import asyncio
import logging
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from tightfit.engine.async_engine import AsyncEngine
from tightfit.server.connections import HttpConnection, Listener
from tightfit.server.middleware import closing_connections

_LAST_SECONDS = 2  # for connections that carry no answer, such as a console's

_log = logging.getLogger("tightfit")


class HttpServer(uvicorn.Server):
    """Serves `app` on a bound socket, over at most `max_connections` at once. Further clients wait their turn."""

    def __init__(self, app: ASGIApp, bound: socket.socket, max_connections: int, on_ready: Callable[[], None]) -> None:
        self._listener, self._on_ready = Listener(bound, max_connections), on_ready
        config = uvicorn.Config(
            closing_connections(app, crowded=lambda: self._listener.crowded),
            http=HttpConnection,
            ws="none",
            loop="asyncio",
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            timeout_keep_alive=75,  # longer than clients and proxies keep theirs, so that none finds it closed
            timeout_graceful_shutdown=_LAST_SECONDS,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        def new_connection() -> HttpConnection:
            return HttpConnection(config=self.config, server_state=self.server_state, app_state=self.lifespan.state)

        await super().startup(sockets=[])  # uvicorn would accept every client that comes
        self._listener.start(new_connection, self.server_state.connections)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._listener.close()
        await self._finish_work()
        self._listener.drop_uploads()
        await super().shutdown()

    async def _finish_work(self) -> None:
        """Runs once the port is closed, and before the connections are."""


class ApiServer(HttpServer):
    """The first signal stops it once the engine's answers have ended. A second cuts them off."""

    def __init__(
        self,
        app: ASGIApp,
        bound: socket.socket,
        max_connections: int,
        on_ready: Callable[[], None],
        engine: AsyncEngine,
    ) -> None:
        super().__init__(app, bound, max_connections, on_ready)
        self._engine = engine

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own would raise the signal again at the end, and so turn a clean stop into a failure."""
        self._impatient, self.should_exit = self.should_exit, True

    async def _finish_work(self) -> None:
        self._engine.is_closing = True
        if taken := self._engine.used_slots:
            _log.info("Finishing %d answers. A second signal cuts them off.", taken)
        while self._engine.tasks and not self._impatient:
            await asyncio.sleep(0.05)
        for connection in list(self.server_state.connections) if self._impatient else ():
            connection.transport.abort()
