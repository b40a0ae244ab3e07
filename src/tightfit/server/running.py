"""uvicorn, made to finish the answers that it has taken on before it stops."""

import asyncio
import logging
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from tightfit.api.service import Service

_LAST_SECONDS = 2  # for connections that carry no answer, such as a console's

_log = logging.getLogger("tightfit")


def run(app: ASGIApp, bound: socket.socket, service: Service, on_ready: Callable[[], None]) -> None:
    _Server(configuration(app), service, on_ready).run([bound])


def configuration(app: ASGIApp) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http="h11",
        ws="none",
        loop="asyncio",
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
        timeout_keep_alive=75,  # longer than clients and proxies keep theirs, so that none finds it closed
        timeout_graceful_shutdown=_LAST_SECONDS,
    )


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service, on_ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._service, self._on_ready = service, on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own would raise the signal again at the end, and so turn a clean stop into a failure."""
        self._impatient, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.closing = True
        for listener in self.servers:
            listener.close()
        if taken := self._service.taken:
            _log.info("Finishing %d answers. A second signal cuts them off.", taken)
        while self._service.tasks and not self._impatient:
            await asyncio.sleep(0.05)
        for connection in list(self.server_state.connections) if self._impatient else ():
            connection.transport.abort()
        await super().shutdown(sockets)
