"""The OpenAI API over HTTP. Its libraries are imported only once the budget is known to hold them."""

from collections.abc import Callable
from contextlib import closing
from importlib import import_module
from importlib.util import find_spec

from tightfit.api.blueprint import Blueprint
from tightfit.api.service import Service
from tightfit.errors import TightfitError
from tightfit.extras import install_command
from tightfit.jobs.decide.choice import refuse_prism
from tightfit.platform import process
from tightfit.server.access import Access
from tightfit.server.limits import ServerLimits

__all__ = ["Access", "ServerLimits", "serve"]


def serve(
    name: str, model: Blueprint, access: Access, limits: ServerLimits, on_ready: Callable[[Service, str], None]
) -> None:
    """Until SIGTERM or Ctrl-C. `on_ready` is given the address."""
    if not model.joint:
        refuse_prism(model.weight_map)
        model.require_head()
    model.prompts.require_tokenizer()
    if limits.ui and not find_spec("gradio"):
        raise TightfitError(f"--ui needs gradio: {install_command('ui')}")
    blueprint, _ = limits.applied_to(model)
    blueprint.plan(blueprint.context())
    with access.bind() as socket:
        before = process.resident_bytes()
        for module in ("server.app", "server.http_server", *["ui"] * limits.ui):
            import_module(f"tightfit.{module}")
        from tightfit.server import app, http_server

        blueprint, guides = limits.applied_to(model, imported=process.resident_bytes() - before)
        with closing(Service(name, blueprint, blueprint.plan(blueprint.context()), limits.places, guides)) as service:
            url = access.url(socket)
            routes = app.build(service, access, limits)
            http_server.ApiServer(routes, socket, limits.connections, lambda: on_ready(service, url), service).run()
