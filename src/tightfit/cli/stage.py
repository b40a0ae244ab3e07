"""`tightfit stage`: serves a range of a model's layers over HTTP, as one node of a chain."""

from typing import Annotated

from typer import Option

from tightfit.cli.options import NODE_DISK_HELP, Flags, Host, NoApiKey, Port
from tightfit.cli.progress import configure_logging
from tightfit.config import EngineConfig
from tightfit.sizes import parse_size

_ENGINE_FLAGS = Flags(
    only=("revision", "subfolder", "adapter", "memory", "context", "disk", "threads"),
    help={
        "context": "Allow this many tokens in a JSON request.  [default: chosen from the budget]",
        "disk": NODE_DISK_HELP,
    },
)


def stage(
    config: Annotated[EngineConfig, _ENGINE_FLAGS],
    layers: Annotated[str, Option(metavar="FIRST-LAST", help="Run these layers, counted from 0, such as 31-45.")],
    next_url: Annotated[
        str | None,
        Option("--next", metavar="URL", help="Pass the hidden states on to this node, which has the next layer."),
    ] = None,
    host: Host = "127.0.0.1",
    port: Port = 7860,
    id: Annotated[
        str | None,
        Option("--id", metavar="TEXT", envvar="SPACE_ID", help="Give the node this name.  [default: its layers]"),
    ] = None,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="TIGHTFIT_API_KEY", help="Require this key of clients.")
    ] = None,
    no_api_key: NoApiKey = False,
) -> None:
    """Serve some of a model's layers over HTTP, as a node in a chain."""
    from tightfit.cluster.fingerprints import ModelName
    from tightfit.cluster.http_transport import HttpTransport
    from tightfit.cluster.node import Node
    from tightfit.cluster.placement import format_layers, parse_layers
    from tightfit.memory.budget import Budget
    from tightfit.server import stage_server
    from tightfit.server.access import AccessPolicy

    api_keys = [] if api_key is None else [api_key]
    access = AccessPolicy(host, port, api_keys=api_keys, allow_no_key=no_api_key, origins=[])
    layer_range = parse_layers(layers)
    log = configure_logging()
    next_link = None
    if next_url is not None:
        next_link = HttpTransport(next_url, access.api_keys[0] if access.api_keys else None)
    budget = Budget(config.memory, whole_process=True)
    disk_bytes = None if config.disk is None else parse_size(config.disk)
    name = id or f"layers-{format_layers(layer_range)}"
    node = Node(name, budget, disk_bytes, config.threads, stage_server.LIBRARY_BYTES)
    with access.bind() as server_socket:
        model = ModelName.from_config(config)
        server = stage_server.RelayServer(node, model, layers=layer_range, next_link=next_link, context=config.context)
        log.info("A JSON request may have %s tokens.", f"{server.context:,}")
        url = access.url(server_socket)
        server.run(access, server_socket, on_ready=lambda: log.info("%s is at %s", node.name, url))
