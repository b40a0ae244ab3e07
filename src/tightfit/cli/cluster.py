"""`tightfit cluster`."""

import os
from typing import Annotated

import typer
from typer import Argument, Option

from tightfit.cli.options import NODE_DISK_HELP, Flags, Json, Port, expand_flags
from tightfit.cli.progress import logger
from tightfit.cli.tables import table
from tightfit.config import EngineConfig
from tightfit.errors import TightfitError, check_integer
from tightfit.sizes import format_size, parse_size

cluster = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Split models over several machines.")

Address = Annotated[str, Argument(metavar="ADDRESS", help="The head's, such as tls://10.0.0.1:8786.")]


@cluster.callback()
def _any() -> None:
    from tightfit.cluster.connect import require_dask

    require_dask()


_WORKER_FLAGS = Flags(only=("memory", "disk", "threads"), help={"disk": NODE_DISK_HELP}, model="absent")


@cluster.command()
def init() -> None:
    """Write the secret that every member of the cluster needs."""
    from tightfit.cluster import secret

    secret.write(path := secret.default_path())
    print(f"Wrote {path}. Copy it to the same place on every worker and client: whoever has it can run code on them.")


@cluster.command()
def head(
    host: Annotated[str, Option(metavar="ADDRESS", help="This machine's, as the others reach it.")] = "127.0.0.1",
    port: Port = 8786,
) -> None:
    """Start the head, through which workers and clients find each other."""
    import asyncio

    from tightfit.cluster import daemons, secret

    security, log = secret.security(secret.default_path()), logger()

    async def serve() -> None:
        async with daemons.head(host, check_integer("--port", port, 0, 65535), security) as scheduler:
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
    name: Annotated[str | None, Option(metavar="TEXT", help="[default: the host's name and the process]")] = None,
    host: Annotated[
        str | None, Option(metavar="ADDRESS", help="Where to listen.  [default: the address that faces the head]")
    ] = None,
    port: Port = 0,
    advertise: Annotated[
        str | None,
        Option(metavar="HOST[:PORT]", help="Where clients reach it, if it is behind NAT.  [default: where it listens]"),
    ] = None,
    until_input_ends: Annotated[bool, Option(hidden=True)] = False,
) -> None:
    """Add this machine to a cluster, as a worker."""
    import asyncio
    import threading

    from tightfit.cluster import daemons, secret
    from tightfit.cluster.client import DASK_BYTES
    from tightfit.cluster.node import Node
    from tightfit.cluster.workers import Endpoint, head_address
    from tightfit.memory.budget import Budget

    if until_input_ends:
        threading.Thread(target=lambda: os._exit(len(os.read(0, 1))), daemon=True).start()
    address, budget, log = head_address(address), Budget(config.memory, whole_process=True), logger()
    advertised = None if advertise is None else Endpoint.parse(advertise)
    if advertise is not None and advertised is None:
        raise TightfitError(f"--advertise takes HOST or HOST:PORT, such as 203.0.113.7:9000, not {advertise!r:.80}.")
    security, cap = secret.security(secret.default_path()), None if config.disk is None else parse_size(config.disk)
    node = Node(name or f"{os.uname().nodename}-{os.getpid()}", budget, cap, config.threads, DASK_BYTES)
    if not until_input_ends:  # `local:N` knows the model, and so has a better figure to refuse with
        node.check_budget()
    node.measure()

    def announce(own: str) -> None:
        log.info("%s has joined %s from %s, with %s.", node.name, address, own, format_size(budget.bytes))

    port = check_integer("--port", port, 0, 65535)
    asyncio.run(daemons.work(node, address, host, port, advertised, security, announce))


@cluster.command()
def status(address: Address, json: Json = False) -> None:
    """Show each worker's layers, memory and load. ADDRESS may also be a relay's URL."""
    from json import dumps

    from tightfit.cluster.connect import connect
    from tightfit.cluster.messages import Offer
    from tightfit.cluster.placement import spelled

    with connect(EngineConfig(cluster=address)) as cluster_client:
        assert cluster_client
        found = cluster_client.run(cluster_client.survey(None)).result().values()
    offers = sorted((each for each in found if isinstance(each, Offer)), key=lambda each: each.layers or (1 << 30,))
    errors = [str(each) for each in found if isinstance(each, TightfitError)]
    shown = {"name", "address", "model", "budget_bytes", "memory_bytes", "peak_memory_bytes", "load", "sequences"}
    workers = [
        {"layers": each.layers and spelled(range(*each.layers))}
        | each.model_dump(include=shown | {"threads", "instruction_set"})
        | {"bytes_read": each.work.bytes_read, "bytes_fetched": each.work.bytes_fetched}
        for each in offers
    ]
    if json:
        print(dumps({"workers": workers, "errors": errors}))
        return
    rows = [
        [
            each.name,
            spelled(range(*each.layers)) if each.layers else "-",
            *map(format_size, (each.memory_bytes, each.peak_memory_bytes, each.budget_bytes)),
            *(f"{each.load:.0%}", each.sequences, each.instruction_set or "-", each.model or "-"),
        ]
        for each in offers
    ]
    heading = ["Worker", "Layers", "Memory", "Peak", "Budget", "Load", "Sequences", "Kernels", "Model"]
    print(table(heading, rows) if rows else "No worker has joined.", *errors, sep="\n")
