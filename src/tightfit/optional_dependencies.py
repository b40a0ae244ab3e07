"""Error messages that say how to install a missing optional dependency."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from tightfit.errors import TightfitError


def install_command(extra: str) -> str:
    """Returns the command that installs an extra's own packages. It works wherever tightfit itself came from."""
    from importlib.metadata import requires

    packages = []
    for requirement in requires("tightfit") or ():
        package, _, marker = requirement.partition(";")
        if marker.strip() == f'extra == "{extra}"':
            packages.append(package.strip())
    return f"pip install {shlex.join(packages)}"


@contextmanager
def needs_extra(feature: str) -> Iterator[None]:
    """Turns a failed import of torch or transformers into an error that names `feature` and the install command."""
    try:
        yield
    except ImportError as error:
        # A name that transformers lacks means another version of it, which the same command corrects.
        package = (error.name or "").partition(".")[0]
        if package not in ("torch", "transformers"):
            raise
        raise TightfitError(f"{feature} needs {package}: {install_command('torch')}") from error
