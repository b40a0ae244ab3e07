"""A KV cache and an attention layer for torch and transformers. See docs/integrations.md.

Importing this package imports neither library. Each public name is imported on its first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tightfit.optional_dependencies import needs_extra

if TYPE_CHECKING:
    from tightfit.integrations.cache import TightfitCache
    from tightfit.integrations.phase_attention import PhaseAttention

__all__ = ["PhaseAttention", "TightfitCache"]

IMPORT_BYTES = 240_000_000
"""What torch adds to the resident size in the phase attention benchmark. Its CPU build measured 228 MB."""
_MODULE_BY_NAME = {"PhaseAttention": "phase_attention", "TightfitCache": "cache"}


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_extra(name):
        module = import_module(f"{__name__}.{_MODULE_BY_NAME[name]}")
        return getattr(module, name)
