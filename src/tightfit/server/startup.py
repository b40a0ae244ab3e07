"""Starts the API server. The HTTP libraries are imported only once the budget is known to hold them."""

import gc
from collections.abc import Callable
from contextlib import closing
from importlib import import_module
from importlib.util import find_spec

from tightfit.config import SamplingParams
from tightfit.engine.async_engine import AsyncEngine
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.errors import TightfitError
from tightfit.jobs.decide.decider_factory import reserve_for_decision_head
from tightfit.optional_dependencies import install_command
from tightfit.platform import process
from tightfit.server.access import AccessPolicy
from tightfit.server.limits import ServerLimits
from tightfit.ui.gradio_environment import isolate_gradio

_SAMPLE_CHAT = [{"role": "user", "content": "Hello"}]


def serve(
    name: str,
    planner: MemoryPlanner,
    *,
    access: AccessPolicy,
    limits: ServerLimits,
    on_ready: Callable[[AsyncEngine, str], None],
    embedding_name: str | None = None,
    chat_defaults: SamplingParams | None = None,
) -> None:
    """Serves until SIGTERM or Ctrl-C. `on_ready` is called with the engine and the server's URL.

    `embedding_name` is the name of the planner's guest, if it has one. `chat_defaults` is as `AsyncEngine` takes it.
    """
    planner = reserve_for_decision_head(planner)
    _check_models(planner, has_console=limits.ui)
    if chat_defaults and chat_defaults.template_variables:  # those that the template refuses would fail every chat
        planner.prompts.render(_SAMPLE_CHAT, planner.max_context, variables=chat_defaults.template_variables)
    if planner.guest and embedding_name == name:
        raise TightfitError(f"The model and the embedding model are both called {name}. Give the first another --name.")
    if limits.ui and not find_spec("gradio"):
        raise TightfitError(f"--ui needs gradio: {install_command('ui')}")
    limits.applied_to(planner).plan()  # refuses a budget that the libraries alone would exceed

    process.keep_heap_returnable()
    with access.bind() as server_socket:
        from tightfit.server.app import build_app
        from tightfit.server.http_server import ApiServer

        if limits.ui:
            isolate_gradio()
            import_module("tightfit.ui.console")
        planner = limits.applied_to(planner, imported_bytes=process.resident_bytes() - planner.budget.accounted_bytes)
        gc.freeze()  # so that the collection before a loan is repaid need not visit the libraries

        plan = planner.enlarge(planner.plan(), library_bytes=limits.library_bytes)
        engine = AsyncEngine(name, planner, plan, embedding_name=embedding_name, chat_defaults=chat_defaults)
        with closing(engine):
            url = access.url(server_socket)
            server = ApiServer(
                build_app(engine, access, limits),
                server_socket,
                engine,
                max_connections=limits.max_connections,
                on_ready=lambda: on_ready(engine, url),
            )
            server.run()


def _check_models(planner: MemoryPlanner, *, has_console: bool) -> None:
    """Refuses a model that would answer no route. One that only embeds has no console, and no second model."""
    spec = planner.spec
    if spec.decoder.is_encoder:
        planner.require_embedder()
        if has_console or planner.guest:
            flag = "--ui" if has_console else "--embedding-model"
            raise TightfitError(f"{flag} goes with a model that generates text, and {spec.name} is an encoder.")
    if not spec.has_decision_head and (has_console or planner.guest or not planner.embedder):
        spec.require_generation()
    planner.prompts.require_tokenizer()
