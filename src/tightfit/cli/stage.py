"""`tightfit stage`."""

from typing import Annotated

from typer import Option

from tightfit.cli.options import NODE_DISK_HELP, Flags, Host, NoApiKey, Port
from tightfit.cli.progress import logger
from tightfit.config import EngineConfig
from tightfit.sizes import parse_size

_ENGINE_FLAGS = Flags(
    only=("revision", "subfolder", "adapter", "memory", "context", "disk", "threads"),
    help={"context": "The most tokens in a JSON request.  [default: chosen from the budget]", "disk": NODE_DISK_HELP},
)


def stage(
    config: Annotated[EngineConfig, _ENGINE_FLAGS],
    layers: Annotated[str, Option(metavar="FIRST-LAST", help="This node's, counted from 0, such as 31-45.")],
    next_url: Annotated[str | None, Option("--next", metavar="URL", help="The node that has the next layer.")] = None,
    host: Host = "127.0.0.1",
    port: Port = 7860,
    id: Annotated[
        str | None, Option("--id", metavar="TEXT", envvar="SPACE_ID", help="Its name.  [default: its layers]")
    ] = None,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="TIGHTFIT_API_KEY", help="What clients must send.")
    ] = None,
    no_api_key: NoApiKey = False,
) -> None:
    """Serve some of a model's layers over HTTP, as a node in a chain."""
    from tightfit.cluster.identity import ModelName
    from tightfit.cluster.node import Node
    from tightfit.cluster.placement import parse_layers, spelled
    from tightfit.cluster.relays import HttpLink
    from tightfit.memory.budget import Budget
    from tightfit.server import relay
    from tightfit.server.access import Access

    access = Access(host, port, keys=[] if api_key is None else [api_key], keyless=no_api_key, origins=[])
    own, log = parse_layers(layers), logger()
    following = None if next_url is None else HttpLink(next_url, access.keys[0] if access.keys else None)
    budget = Budget(config.memory, whole_process=True)
    disk_bytes = None if config.disk is None else parse_size(config.disk)
    node = Node(id or f"layers-{spelled(own)}", budget, disk_bytes, config.threads, relay.LIBRARY_BYTES)
    with access.bind() as socket:
        served = relay.Relay(node, ModelName.from_config(config), own, following, config.context)
        log.info("A JSON request may have %s tokens.", f"{served.context:,}")
        served.run(access, socket, lambda: log.info("%s is at %s", node.name, access.url(socket)))
