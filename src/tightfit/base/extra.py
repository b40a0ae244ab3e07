"""The message for a missing `torch` extra."""

from collections.abc import Iterator
from contextlib import contextmanager

from tightfit.base.errors import TightfitError


@contextmanager
def needs_extra(what: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        # A name that transformers lacks means another version of it, which the same line puts right.
        if (package := (error.name or "").partition(".")[0]) not in ("torch", "transformers"):
            raise
        raise TightfitError(f"{what} needs {package}: pip install 'tightfit[torch]'") from error
