"""The OpenAI API over HTTP. Its libraries are imported only once the budget is known to hold them."""

from collections.abc import Callable
from contextlib import closing
from importlib import import_module
from importlib.util import find_spec

from tightfit.engine.async_engine import AsyncEngine
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.errors import TightfitError
from tightfit.extras import install_command
from tightfit.jobs.decide.choice import refuse_prism, reserve_for_decision_head
from tightfit.platform import process
from tightfit.server.access import Access
from tightfit.server.limits import ServerLimits
from tightfit.ui.environment import isolate_gradio


def serve(
    name: str,
    planner: MemoryPlanner,
    *,
    access: Access,
    limits: ServerLimits,
    on_ready: Callable[[AsyncEngine, str], None],
) -> None:
    """Serves until SIGTERM or Ctrl-C. `on_ready` is called with the engine and the server's URL."""
    if not planner.spec.has_decision_head:
        refuse_prism(planner.spec)
        planner.spec.require_generation()
    planner = reserve_for_decision_head(planner)
    planner.prompts.require_tokenizer()
    if limits.ui and not find_spec("gradio"):
        raise TightfitError(f"--ui needs gradio: {install_command('ui')}")
    limits.applied_to(planner).plan()  # refuses a budget that the libraries alone would pass

    with access.bind() as socket:
        before = process.resident_bytes()
        from tightfit.server import app, http_server

        if limits.ui:
            isolate_gradio()
            import_module("tightfit.ui.console")
        planner = limits.applied_to(planner, imported=process.resident_bytes() - before)

        with closing(AsyncEngine(name, planner, planner.plan(), queue_slots=limits.places)) as engine:
            url = access.url(socket)
            routes = app.build(engine, access, limits)
            http_server.ApiServer(routes, socket, limits.connections, lambda: on_ready(engine, url), engine).run()
