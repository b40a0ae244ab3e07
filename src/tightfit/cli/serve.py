"""`tightfit serve`."""

import os
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tightfit.cli.options import Flags, Host, NoApiKey, Port
from tightfit.cli.progress import logger, progress_bar
from tightfit.config import EngineConfig
from tightfit.errors import TightfitError
from tightfit.sizes import format_size

if TYPE_CHECKING:
    from tightfit.engine.async_engine import AsyncEngine


def serve(
    config: Annotated[EngineConfig, Flags()],
    host: Host = "127.0.0.1",
    port: Port = 8000,
    api_key: Annotated[
        list[str] | None,
        Option(
            metavar="KEY",
            envvar="TIGHTFIT_API_KEY",
            help="What clients must send. May be repeated: clients with different keys share no cached prompt.",
        ),
    ] = None,
    no_api_key: NoApiKey = False,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="Let pages from this origin call the API. May be repeated.")
    ] = None,
    ui: Annotated[bool, Option("--ui", help="Serve a web console too.")] = False,
    name: Annotated[str | None, Option(metavar="TEXT", help="The model's name in the API.  [default: MODEL]")] = None,
    parallel: Annotated[int, Option(metavar="N", help="The most answers in one batch.")] = 16,
    queue: Annotated[int, Option(metavar="N", help="How many more may wait. The next gets a 429.")] = 64,
) -> None:
    """Serve the OpenAI API, to many clients at once."""
    from tightfit.engine.loader import create_planner, open_hardware
    from tightfit.server import startup
    from tightfit.server.access import Access
    from tightfit.server.limits import ServerLimits

    if not api_key and os.environ.get("TIGHTFIT_API_KEY", "").isspace():  # which would be read as a list of none
        raise TightfitError("TIGHTFIT_API_KEY has only spaces. Set it to a key, or unset it.")
    access = Access(host, port, keys=api_key or [], keyless=no_api_key, origins=allow_origin or [])
    limits = ServerLimits(parallel=parallel, queue=queue, ui=ui)
    log = logger()

    def announce(engine: "AsyncEngine", url: str) -> None:
        for line in _describe(engine):
            log.info("%s", line)
        if ui:
            login = " (any user name, with a key as its password)" if access.keys else ""
            log.info("The console is at %s%s", url, login)
        log.info("The OpenAI API is at %s/v1", url)

    with open_hardware(config, whole_process=True) as hardware:
        planner = create_planner(config, hardware, progress=progress_bar)
        startup.serve(name or str(config.model), planner, access=access, limits=limits, on_ready=announce)


def _describe(engine: "AsyncEngine") -> list[str]:
    """Returns the lines that tell what a server has loaded."""
    from tightfit.memory.cost_model import read_bytes_per_token
    from tightfit.ops import PAGE_TOKENS

    planner, plan = engine.planner, engine.plan
    shared = "" if planner.kv.limit else f", which share {plan.capacity.pages * PAGE_TOKENS:,} tokens of KV cache"
    lines = [
        f"{engine.name} in {format_size(planner.budget.bytes)}, with a context of {plan.context:,} tokens.",
        f"Answers at once: up to {plan.capacity.running}{shared}.",
    ]
    if not planner.membership and (read_bytes := read_bytes_per_token(planner.spec.weight_map, plan)):
        lines.append(f"The weights do not all fit: a step reads about {format_size(read_bytes)} from disk.")
    return lines
