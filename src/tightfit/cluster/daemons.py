"""The long-running processes of a Dask cluster: the head, which is Dask's scheduler, and the worker.

Every feature of Dask that tightfit does not use is switched off.
"""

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

from tightfit.cluster.dask_transport import Endpoint, connection_pool, list_workers
from tightfit.cluster.node import Node
from tightfit.cluster.node_connection import NodeLostError, heartbeat_timeout
from tightfit.errors import TightfitError
from tightfit.platform.folders import temporary_directory

_NO_DASHBOARD: dict[str, Any] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}  # Dask listens even so
_DASK_SETTINGS = {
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
_RETRY_SECONDS = 1
_CLOSE_TIMEOUT_SECONDS = 2
_REJOIN_TIMEOUTS = 6  # how many heartbeat timeouts a worker waits for its head to come back
_WORKER_TTL_TIMEOUTS = 3  # how many of them the head waits before it drops a silent worker
_MIN_WORKER_TTL_SECONDS = 30

_log = logging.getLogger("tightfit")


def _configure_dask() -> None:
    dask.config.set({f"distributed.{key}": value for key, value in _DASK_SETTINGS.items()})
    for name in ("distributed", "tornado"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    # Dask looks for an IPv4 route even to an IPv6 head, for a default that is never used here.
    warnings.filterwarnings("ignore", "Couldn't detect a suitable IP address", RuntimeWarning)


class _NameTakenError(TightfitError):
    """The head has a worker of this name: another one, or this one before the head has noticed that it left."""


@asynccontextmanager
async def _running(server: Any, where: str) -> AsyncIterator[Any]:
    """Starts a Dask server, and closes it on exit. `where` names its address in an error."""
    try:
        await server
    except RuntimeError as error:
        if "name taken" in str(error.__cause__):
            raise _NameTakenError(
                f"The cluster has a worker called {server.name} already. Give another --name."
            ) from error
        raise TightfitError(f"Cannot start on {where}: {error.__cause__ or error}.") from error
    try:
        yield server
    finally:
        with suppress(TimeoutError):
            await asyncio.wait_for(server.close(), _CLOSE_TIMEOUT_SECONDS)


def run_head(host: str, port: int, security: Any) -> Any:
    """Returns an asynchronous context manager that runs the head, and yields Dask's `Scheduler`."""
    _configure_dask()
    ttl = max(_MIN_WORKER_TTL_SECONDS, _WORKER_TTL_TIMEOUTS * heartbeat_timeout())
    host = _bracketed(host)
    scheduler = Scheduler(host=host, port=port, protocol="tls", security=security, worker_ttl=ttl, **_NO_DASHBOARD)
    return _running(scheduler, f"{host}, port {port}")


async def run_worker(
    node: Node,
    address: str,
    host: str | None,
    port: int,
    advertised: Endpoint | None,
    security: Any,
    on_ready: Callable[[str], None],
) -> None:
    """Runs a worker: joins the head at `address`, and joins it again whenever they have lost each other.

    The node keeps its weights meanwhile. It listens on `host` and `port`, and tells the head that clients reach it at
    `advertised`, if that is given.
    """
    _configure_dask()
    pool = await connection_pool(security)
    deadline = 0.0  # the first attempt to join is not retried
    while True:
        try:
            await list_workers(pool, address)  # names the cause if the head is unreachable or has another secret
            addresses = _worker_addresses(address, host=host, port=port, advertised=advertised)
            async with _running_worker(node, address, security=security, **addresses) as worker:
                on_ready(worker.address)
                await worker.finished()
        except (NodeLostError, _NameTakenError):
            if time.monotonic() > deadline:
                raise
            await asyncio.sleep(_RETRY_SECONDS)
        else:
            _log.warning("The head at %s is gone, or has dropped this worker. Joining again.", address)
            deadline = time.monotonic() + _REJOIN_TIMEOUTS * heartbeat_timeout()


def _worker_addresses(head: str, *, host: str | None, port: int, advertised: Endpoint | None) -> dict[str, Any]:
    """Returns Dask's arguments for where a worker listens, and for where it is reached."""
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
    """Returns this machine's address on the route to the head. Connecting a UDP socket finds it, and sends nothing."""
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
    """Returns a host's address family and socket address. It prefers IPv4, as Dask does."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    ipv4 = [entry for entry in found if entry[0] == socket.AF_INET]
    family, *_, address = (ipv4 or found)[0]
    return family, address


def _bracketed(host: str) -> str:
    """Puts an IPv6 address in brackets, without which Dask does not take it."""
    host = host.strip().strip("[]")
    return f"[{host}]" if ":" in host else host


@asynccontextmanager
async def _running_worker(node: Node, head: str, **network: Any) -> AsyncIterator[Any]:
    """Runs a Dask worker that passes tightfit's requests to `node`. `network` is its addresses and its security."""

    async def handle_request(data: bytes) -> bytes:
        return await node.handle_request(data)

    with temporary_directory() as folder:
        worker: Any = Worker(
            head,
            name=node.name,
            protocol="tls",
            nthreads=1,
            memory_limit=0,
            local_directory=folder,
            death_timeout=heartbeat_timeout(),
            **network,
            **_NO_DASHBOARD,
        )
        worker.handlers["tightfit"] = handle_request
        async with _running(worker, f"{network['host']}, port {network['port']}"):
            yield worker
