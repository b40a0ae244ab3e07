"""The head and the worker: Dask's own, with nothing switched on that tightfit does not use."""

import asyncio
import logging
import socket
import time
import warnings
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import dask
from distributed import Scheduler, Worker

from tightfit.cluster.link import Lost, patience
from tightfit.cluster.node import Node
from tightfit.cluster.workers import Endpoint, connection_pool, members
from tightfit.errors import TightfitError
from tightfit.platform.folders import temporary_directory

_NO_DASHBOARD: dict[str, Any] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}  # Dask listens even so
_SETTINGS = {
    "scheduler.http.routes": [],
    "worker.http.routes": [],
    "scheduler.work-stealing": False,
    "scheduler.active-memory-manager.start": False,
    "worker.profile.enabled": False,
    "admin.tick.interval": "2s",
    "admin.system-monitor.interval": "2s",
    "admin.system-monitor.log-length": 2,
    "admin.system-monitor.disk": False,
    "admin.system-monitor.gil.enabled": False,
}
_RETRYING_SECONDS = 1
_REJOINING = 6  # times the patience, for which a worker waits for its head to come back

_log = logging.getLogger("tightfit")


def _configure() -> None:
    dask.config.set({f"distributed.{key}": value for key, value in _SETTINGS.items()})
    for name in ("distributed", "tornado"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    # Dask looks for an IPv4 route even to an IPv6 head, for a default that is never used here.
    warnings.filterwarnings("ignore", "Couldn't detect a suitable IP address", RuntimeWarning)


class _NameTaken(TightfitError):
    """By another worker, or by this one until the head has seen that it lost it."""


@asynccontextmanager
async def _running(server: Any, where: str) -> AsyncIterator[Any]:
    try:
        await server
    except RuntimeError as error:
        if "name taken" in str(error.__cause__):
            raise _NameTaken(f"The cluster has a worker called {server.name} already. Give another --name.") from error
        raise TightfitError(f"Cannot start on {where}: {error.__cause__ or error}.") from error
    try:
        yield server
    finally:
        with suppress(TimeoutError):
            await asyncio.wait_for(server.close(), 2)


def head(host: str, port: int, security: Any) -> Any:
    """An asynchronous context, which gives the scheduler."""
    _configure()
    ttl = max(30, 3 * patience())
    host = _bracketed(host)
    scheduler = Scheduler(host=host, port=port, protocol="tls", security=security, worker_ttl=ttl, **_NO_DASHBOARD)
    return _running(scheduler, f"{host}, port {port}")


async def work(
    node: Node,
    address: str,
    host: str | None,
    port: int,
    advertised: Endpoint | None,
    security: Any,
    on_ready: Callable[[str], None],
) -> None:
    """Joins a head, and joins it again whenever they have lost each other. The node keeps its weights meanwhile.

    It listens on `host` and `port`, and tells the head that clients reach it at `advertised`, if that is given.
    """
    _configure()
    pool, deadline = await connection_pool(security), 0.0
    while True:
        try:
            await members(pool, address)
            addresses = _worker_addresses(address, host, port, advertised)
            async with _worker(node, address, security=security, **addresses) as worker:
                on_ready(worker.address)
                await worker.finished()
        except (Lost, _NameTaken):
            if time.monotonic() > deadline:
                raise
            await asyncio.sleep(_RETRYING_SECONDS)
        else:
            _log.warning("The head at %s is gone, or has dropped this worker. Joining again.", address)
            deadline = time.monotonic() + _REJOINING * patience()


def _worker_addresses(head: str, host: str | None, port: int, advertised: Endpoint | None) -> dict[str, Any]:
    """Dask's arguments for where a worker listens, and for where it is reached."""
    try:
        host = (host or _host_facing(head)).strip().strip("[]")  # without one, Dask would listen on every interface
        if advertised is None and host in ("0.0.0.0", "::"):
            advertised = Endpoint(_host_facing(head), port)
        if advertised is None:
            return {"host": _bracketed(host), "port": port}
        port = port or advertised.port or _free_port(host)
    except OSError as error:
        raise TightfitError(f"Cannot listen on {host or 'the address that faces the head'}: {error}.") from error
    contact = advertised._replace(port=advertised.port or port)
    return {"host": _bracketed(host), "port": port, "contact_address": contact.url}


def _host_facing(head: str) -> str:
    """This machine's address on the route to the head. Connecting a UDP socket finds it, and sends nothing."""
    url = urlsplit(head)
    family, address = _resolve(str(url.hostname), url.port or 0)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def _free_port(host: str) -> int:
    family, address = _resolve(host, 0)
    with socket.socket(family) as probe:
        probe.bind(address)
        return int(probe.getsockname()[1])


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    """Prefers IPv4, as Dask does."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    return family, address


def _bracketed(host: str) -> str:
    """Dask takes an IPv6 address only in brackets."""
    host = host.strip().strip("[]")
    return f"[{host}]" if ":" in host else host


@asynccontextmanager
async def _worker(node: Node, head: str, **listening: Any) -> AsyncIterator[Any]:
    async def tightfit(data: bytes) -> bytes:
        return await node.answer(data)

    with temporary_directory() as folder:
        own: dict[str, Any] = {"name": node.name, "local_directory": folder, "death_timeout": patience()}
        worker: Any = Worker(head, protocol="tls", nthreads=1, memory_limit=0, **own, **listening, **_NO_DASHBOARD)
        worker.handlers["tightfit"] = tightfit
        async with _running(worker, f"{listening['host']}, port {listening['port']}"):
            yield worker
