"""The OpenAI API over HTTP. Its libraries are imported only once the budget is known to hold them."""

from collections.abc import Callable
from contextlib import closing
from importlib import import_module
from importlib.util import find_spec

from tightfit.api.blueprint import Blueprint
from tightfit.api.service import Service
from tightfit.base import process
from tightfit.base.errors import TightfitError
from tightfit.base.extra import install_command
from tightfit.decide.choice import refuse_prism
from tightfit.server.access import Access
from tightfit.server.limits import Limits

__all__ = ["Access", "Limits", "serve"]


def serve(
    name: str, model: Blueprint, access: Access, limits: Limits, on_ready: Callable[[Service, str], None]
) -> None:
    """Until SIGTERM or Ctrl-C. `on_ready` is given the address."""
    if not model.joint:
        refuse_prism(model.catalog)
        model.require_head()
    model.prompts.require_tokenizer()
    if limits.ui and not find_spec("gradio"):
        raise TightfitError(f"--ui needs gradio: {install_command('ui')}")
    blueprint, _ = limits.applied_to(model)
    blueprint.plan(blueprint.context())
    with access.bind() as socket:
        before = process.resident_bytes()
        for module in ("server.app", "server.running", *["ui"] * limits.ui):
            import_module(f"tightfit.{module}")
        from tightfit.server import app, running

        blueprint, guides = limits.applied_to(model, imported=process.resident_bytes() - before)
        with closing(Service(name, blueprint, blueprint.plan(blueprint.context()), limits.places, guides)) as service:
            url = access.url(socket)
            routes = app.build(service, access, limits)
            running.ApiServer(routes, socket, limits.connections, lambda: on_ready(service, url), service).run()
