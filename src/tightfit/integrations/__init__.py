"""For people who use torch and transformers: see docs/integrations.md. Importing this package imports neither."""

from importlib import import_module
from typing import TYPE_CHECKING

from tightfit.extras import needs_extra

if TYPE_CHECKING:
    from tightfit.integrations.cache import TightfitCache
    from tightfit.integrations.phase import PhaseAttention

__all__ = ["PhaseAttention", "TightfitCache"]

IMPORT_BYTES = 240_000_000
"""What importing and using torch for `phase_profile` adds to the resident size: 228 MB with its CPU build."""
_MODULES = {"PhaseAttention": "phase", "TightfitCache": "cache"}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_extra(name):
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
