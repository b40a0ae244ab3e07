"""The errors that users see. Each message names the cause and, where there is one, the remedy."""

from numbers import Integral


class TightfitError(Exception):
    """The base class of every error that the user can correct."""


class CheckpointError(TightfitError):
    """A checkpoint is missing, damaged or of a kind that is not supported."""


class BudgetError(TightfitError):
    """A job does not fit its memory budget. `minimum_bytes` is the smallest budget that it does fit."""

    def __init__(self, message: str, minimum_bytes: int) -> None:
        super().__init__(message, minimum_bytes)  # both are in `args`, so that the error survives pickling
        self.minimum_bytes = minimum_bytes

    def __str__(self) -> str:
        return str(self.args[0])


def check_integer(name: str, value: object, least: int, most: int | None = None) -> int:
    """Returns `value` as an int, or raises unless it is an integer from `least` to `most` inclusive."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TightfitError(f"{name} must be a whole number, not {value!r:.80}.")
    number = int(value)
    if number < least or (most is not None and number > most):
        bounds = f"at least {least}" if most is None else f"from {least} to {most}"
        raise TightfitError(f"{name} must be {bounds}, not {number}.")
    return number
