"""Plots, which need the `plot` extra."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from tightfit.errors import TightfitError
from tightfit.extras import install_command
from tightfit.platform import process
from tightfit.sizes import MB

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BYTES = 64 * MB
"""What importing matplotlib and drawing take."""


def check(path: Path, made_later: Path | None = None) -> None:
    """Refuses now what would otherwise fail after a long job."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or path.is_dir():
        raise TightfitError(f"--plot takes a file whose name ends in .png, .svg or .pdf, not {path}.")
    folder = path.resolve().parent
    if not os.access(folder, os.W_OK | os.X_OK) and folder != (made_later and made_later.resolve()):
        raise TightfitError(f"Cannot write {path}: its folder is missing or read-only.")
    if not find_spec("matplotlib"):
        raise TightfitError(f"--plot needs matplotlib: {install_command('plot')}")


@contextmanager
def drawing(path: Path, panels: int = 1) -> Iterator[list["Axes"]]:
    process.return_freed_memory()
    from matplotlib.figure import Figure

    rows, columns = (2, 2) if panels == 4 else (1, panels)
    figure, picture = Figure((6 + 2 * columns, 1.5 + 3 * rows), layout="constrained"), io.BytesIO()
    for number in range(panels):
        figure.add_subplot(rows, columns, number + 1).grid(alpha=0.3)
    yield figure.axes
    figure.savefig(picture, format=path.suffix[1:].lower(), dpi=120)
    fresh = path.with_name(f".{path.name}.partial")
    try:
        fresh.write_bytes(picture.getvalue())
        fresh.replace(path)
    finally:
        fresh.unlink(missing_ok=True)
