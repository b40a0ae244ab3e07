"""`tightfit serve`: starts the OpenAI-compatible server, and logs what it has loaded."""

import os
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tightfit.cli.options import Flags, Host, NoApiKey, Port
from tightfit.cli.progress import configure_logging, progress_bar
from tightfit.config import EngineConfig, SamplingParams
from tightfit.errors import TightfitError
from tightfit.sizes import format_size

if TYPE_CHECKING:
    from tightfit.engine.async_engine import AsyncEngine

_CHAT_DEFAULTS_HELP = {
    "reasoning_effort": "How long a reasoning model thinks, unless a request says.  [default: the model's]",
    "reasoning_budget": "End the reasoning after this many tokens, unless a request has a budget of its own.",
    "chat_template_kwargs": 'Defaults for the chat template\'s variables, such as {"enable_thinking": false}.',
}


def serve(
    config: Annotated[EngineConfig, Flags()],
    chat_defaults: Annotated[SamplingParams, Flags(only=tuple(_CHAT_DEFAULTS_HELP), help=_CHAT_DEFAULTS_HELP)],
    host: Host = "127.0.0.1",
    port: Port = 8000,
    api_key: Annotated[
        list[str] | None,
        Option(
            metavar="KEY",
            envvar="TIGHTFIT_API_KEY",
            help="Require this key of clients. Repeat the flag for several keys, which share no cached prompts.",
        ),
    ] = None,
    no_api_key: NoApiKey = False,
    allow_origin: Annotated[
        list[str] | None,
        Option(metavar="URL", help="Let pages from this origin call the API. Repeat the flag for several."),
    ] = None,
    ui: Annotated[bool, Option("--ui", help="Serve a web console too.")] = False,
    name: Annotated[
        str | None, Option(metavar="TEXT", help="Give the model this name in the API.  [default: MODEL]")
    ] = None,
    embedding_model: Annotated[
        str | None, Option(metavar="MODEL", help="Answer /v1/embeddings with this model, inside the same budget.")
    ] = None,
    embedding_context: Annotated[
        int | None, Option(metavar="TOKENS", help="The most tokens in a text for it.  [default: its own limit]")
    ] = None,
    parallel: Annotated[int, Option(metavar="N", help="Run at most this many sequences in one batch.")] = 16,
    queue: Annotated[
        int, Option(metavar="N", help="Let this many more sequences wait. Further requests get a 429.")
    ] = 64,
) -> None:
    """Serve the OpenAI API, to many clients at once."""
    from tightfit.engine.loader import create_planner, open_embedding_model, open_hardware
    from tightfit.server.access import AccessPolicy
    from tightfit.server.limits import ServerLimits

    if not api_key and os.environ.get("TIGHTFIT_API_KEY", "").isspace():  # which would be read as a list of none
        raise TightfitError("TIGHTFIT_API_KEY has only spaces. Set it to a key, or unset it.")
    access = AccessPolicy(host, port, api_keys=api_key or [], allow_no_key=no_api_key, origins=allow_origin or [])
    limits = ServerLimits(parallel=parallel, queue=queue, ui=ui)
    log = configure_logging()

    def announce(engine: "AsyncEngine", url: str) -> None:
        for line in _describe_engine(engine):
            log.info("%s", line)
        if ui:
            login = " (any user name, with a key as its password)" if access.api_keys else ""
            log.info("The console is at %s%s", url, login)
        if engine.planner.spec.computes_logits:
            log.info("The Anthropic API is at %s", url)
        log.info("The OpenAI API is at %s/v1", url)

    with open_hardware(config, whole_process=True) as hardware:
        guest = open_embedding_model(
            embedding_model, hardware.budget, context=embedding_context, threads=config.threads
        )
        planner = create_planner(config, hardware, progress=progress_bar, guest=guest)
        from tightfit.server import startup  # only now, so that asyncio counts among the server's libraries

        startup.serve(
            name or str(config.model),
            planner,
            access=access,
            limits=limits,
            on_ready=announce,
            embedding_name=embedding_model,
            chat_defaults=chat_defaults,
        )


def _describe_engine(engine: "AsyncEngine") -> list[str]:
    """Returns the lines that tell what a server has loaded."""
    from tightfit.memory.cost_model import read_bytes_per_token
    from tightfit.ops import PAGE_TOKENS

    planner = engine.planner
    plan = engine.plan
    concurrency = f"Answers at once: up to {plan.capacity.running}"
    if not planner.kv.limit:
        concurrency += f", which share {plan.capacity.pages * PAGE_TOKENS:,} tokens of KV cache"
    lines = [f"{engine.name} in {format_size(planner.budget.bytes)}, with a context of {plan.context:,} tokens."]
    if not planner.spec.decoder.is_encoder:
        lines.append(f"{concurrency}.")
    read_bytes = 0 if planner.membership else read_bytes_per_token(planner.spec.weight_map, plan)
    if read_bytes:
        lines.append(f"The weights do not all fit: a step reads about {format_size(read_bytes)} from disk.")
    if embedder := engine.embedding_engine.planner.embedder:
        share = f", in {format_size(planner.guest.budget.bytes)} of the budget" if planner.guest else ""
        shape = f"{embedder.pooler.width:,} dimensions for texts of up to {embedder.max_tokens:,} tokens"
        lines.append(f"Embeddings: {engine.embedding_name} gives {shape}{share}.")
    return lines
