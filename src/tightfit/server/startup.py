"""Starts the API server. The HTTP libraries are imported only once the budget is known to hold them."""

import gc
from collections.abc import Callable
from contextlib import closing
from importlib import import_module
from importlib.util import find_spec

from tightfit.engine.async_engine import AsyncEngine
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.errors import TightfitError
from tightfit.jobs.decide.decider_factory import reserve_for_decision_head
from tightfit.optional_dependencies import install_command
from tightfit.platform import process
from tightfit.server.access import AccessPolicy
from tightfit.server.limits import ServerLimits
from tightfit.ui.gradio_environment import isolate_gradio


def serve(
    name: str,
    planner: MemoryPlanner,
    *,
    access: AccessPolicy,
    limits: ServerLimits,
    on_ready: Callable[[AsyncEngine, str], None],
) -> None:
    """Serves until SIGTERM or Ctrl-C. `on_ready` is called with the engine and the server's URL."""
    if not planner.spec.has_decision_head:
        planner.spec.require_generation()
    planner = reserve_for_decision_head(planner)
    planner.prompts.require_tokenizer()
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

        with closing(AsyncEngine(name, planner, planner.plan())) as engine:
            url = access.url(server_socket)
            server = ApiServer(
                build_app(engine, access, limits),
                server_socket,
                engine,
                max_connections=limits.max_connections,
                on_ready=lambda: on_ready(engine, url),
            )
            server.run()
