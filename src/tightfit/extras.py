"""The messages for optional dependencies that are missing."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from tightfit.errors import TightfitError


def install_command(extra: str) -> str:
    """Returns the command that installs an extra's own packages. It works wherever tightfit itself came from."""
    from importlib.metadata import requires

    lines = (line.partition(";") for line in requires("tightfit") or ())
    packages = [package.strip() for package, _, marker in lines if marker.strip() == f'extra == "{extra}"']
    return f"pip install {shlex.join(packages)}"


@contextmanager
def needs_extra(what: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        # A name that transformers lacks means another version of it, which the same line puts right.
        if (package := (error.name or "").partition(".")[0]) not in ("torch", "transformers"):
            raise
        raise TightfitError(f"{what} needs {package}: {install_command('torch')}") from error
