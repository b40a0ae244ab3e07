"""Run the model you want in the memory you have."""

from importlib import import_module
from typing import TYPE_CHECKING

from tightfit.errors import BudgetError, CheckpointError, TightfitError

if TYPE_CHECKING:
    from tightfit.api import Completion, Logprob, Model, Stats, Stream, Token, load

__all__ = [
    "BudgetError",
    "CheckpointError",
    "Completion",
    "Logprob",
    "Model",
    "Stats",
    "Stream",
    "TightfitError",
    "Token",
    "load",
]


def __getattr__(name: str) -> object:
    # The engine is imported on first use, so that `tightfit --help` does not wait for it.
    if name in __all__:
        return getattr(import_module("tightfit.api"), name)
    if name in ("integrations", "kv"):
        return import_module(f"tightfit.{name}")
    raise AttributeError(f"module 'tightfit' has no attribute {name!r}")
