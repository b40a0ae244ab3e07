"""`tightfit cluster`: creates a cluster's secret, starts its head and its workers, and shows their status."""

import os
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from tightfit.cli.options import NODE_DISK_HELP, Flags, Json, Port, expand_flags
from tightfit.cli.progress import configure_logging
from tightfit.cli.tables import format_table
from tightfit.config import EngineConfig
from tightfit.errors import TightfitError, check_integer
from tightfit.sizes import format_size, parse_size

if TYPE_CHECKING:
    from tightfit.cluster.messages import NodeInfo

_MAX_PORT = 65535
_WORKER_FLAGS = Flags(only=("memory", "disk", "threads"), help={"disk": NODE_DISK_HELP}, model="absent")
_STATUS_HEADING = ("Worker", "Layers", "Memory", "Peak", "Budget", "Load", "Sequences", "Kernels", "Model")
_STATUS_JSON_FIELDS = {
    "name",
    "address",
    "model",
    "budget_bytes",
    "memory_bytes",
    "peak_memory_bytes",
    "load",
    "sequences",
    "threads",
    "instruction_set",
}

cluster = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Split models over several machines.")

Address = Annotated[
    str, Argument(metavar="ADDRESS", help="Reach the head at this address, such as tls://10.0.0.1:8786.")
]


@cluster.callback()
def _before_any_command() -> None:
    from tightfit.cluster.connect import require_dask

    require_dask()


@cluster.command()
def init() -> None:
    """Write the secret that every member of the cluster needs."""
    from tightfit.cluster import secret

    path = secret.default_path()
    secret.write(path)
    print(f"Wrote {path}. Copy it to the same place on every worker and client: whoever has it can run code on them.")


@cluster.command()
def head(
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Listen on this address, which the other machines must be able to reach.")
    ] = "127.0.0.1",
    port: Port = 8786,
) -> None:
    """Start the head, through which workers and clients find each other."""
    import asyncio

    from tightfit.cluster import daemons, secret

    security = secret.security(secret.default_path())
    log = configure_logging()

    async def serve() -> None:
        async with daemons.run_head(host, check_integer("--port", port, 0, _MAX_PORT), security) as scheduler:
            log.info("The head is at %s", scheduler.address)
            if host.strip("[]") in ("127.0.0.1", "::1", "localhost"):
                log.info("Only this machine can reach it. For others, give its address as --host.")
            await scheduler.finished()

    asyncio.run(serve())


@cluster.command()
@expand_flags
def join(
    config: Annotated[EngineConfig, _WORKER_FLAGS],
    address: Address,
    name: Annotated[
        str | None,
        Option(metavar="TEXT", help="Give the worker this name.  [default: the host's name and the process id]"),
    ] = None,
    host: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Listen on this address.  [default: the address that faces the head]"),
    ] = None,
    port: Port = 0,
    advertise: Annotated[
        str | None,
        Option(
            metavar="HOST[:PORT]",
            help="Tell clients to reach the worker here, if it is behind NAT.  [default: where it listens]",
        ),
    ] = None,
    until_input_ends: Annotated[bool, Option(hidden=True)] = False,
) -> None:
    """Add this machine to a cluster, as a worker."""
    import asyncio
    import threading

    from tightfit.cluster import daemons, secret
    from tightfit.cluster.client import DASK_BYTES
    from tightfit.cluster.dask_transport import Endpoint, head_address
    from tightfit.cluster.node import Node
    from tightfit.memory.budget import Budget

    if until_input_ends:
        threading.Thread(target=_exit_when_input_ends, daemon=True).start()
    address = head_address(address)
    budget = Budget(config.memory, whole_process=True)
    log = configure_logging()
    advertised = None if advertise is None else Endpoint.parse(advertise)
    if advertise is not None and advertised is None:
        raise TightfitError(f"--advertise takes HOST or HOST:PORT, such as 203.0.113.7:9000, not {advertise!r:.80}.")
    security = secret.security(secret.default_path())
    disk_bytes = None if config.disk is None else parse_size(config.disk)
    name = name or f"{os.uname().nodename}-{os.getpid()}"
    node = Node(name, budget, disk_bytes, config.threads, DASK_BYTES)
    if not until_input_ends:  # `local:N` knows the model, and so has a better figure to refuse with
        node.check_budget()
    node.measure_bandwidth()

    def announce(worker_address: str) -> None:
        log.info("%s has joined %s from %s, with %s.", node.name, address, worker_address, format_size(budget.bytes))

    port = check_integer("--port", port, 0, _MAX_PORT)
    asyncio.run(daemons.run_worker(node, address, host, port, advertised, security, announce))


@cluster.command()
def status(address: Address, json: Json = False) -> None:
    """Show each worker's layers, memory and load. ADDRESS may also be a relay's URL."""
    from json import dumps

    from tightfit.cluster.connect import connect
    from tightfit.cluster.messages import NodeInfo

    with connect(EngineConfig(cluster=address)) as cluster_client:
        assert cluster_client
        replies = cluster_client.run(cluster_client.discover(None)).result().values()
    workers = [reply for reply in replies if isinstance(reply, NodeInfo)]
    workers.sort(key=lambda worker: (not worker.layers, worker.layers or ()))  # those without layers come last
    errors = [str(reply) for reply in replies if isinstance(reply, TightfitError)]
    if json:
        print(dumps({"workers": [_status_json(worker) for worker in workers], "errors": errors}))
        return
    if workers:
        print(format_table(_STATUS_HEADING, [_status_row(worker) for worker in workers]))
    else:
        print("No worker has joined.")
    for error in errors:
        print(error)


def _exit_when_input_ends() -> None:
    """Ends a worker that `local:N` started, once its parent has gone and so has closed standard input."""
    received = os.read(0, 1)
    os._exit(1 if received else 0)


def _format_layers(worker: "NodeInfo") -> str | None:
    from tightfit.cluster.placement import format_layers

    return format_layers(range(*worker.layers)) if worker.layers else None


def _status_json(worker: "NodeInfo") -> dict[str, Any]:
    return {
        "layers": _format_layers(worker),
        **worker.model_dump(include=_STATUS_JSON_FIELDS),
        "bytes_read": worker.io_counters.bytes_read,
        "bytes_fetched": worker.io_counters.bytes_fetched,
    }


def _status_row(worker: "NodeInfo") -> list[object]:
    return [
        worker.name,
        _format_layers(worker) or "-",
        format_size(worker.memory_bytes),
        format_size(worker.peak_memory_bytes),
        format_size(worker.budget_bytes),
        f"{worker.load:.0%}",
        worker.sequences,
        worker.instruction_set or "-",
        worker.model or "-",
    ]
