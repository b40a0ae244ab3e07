"""Checks and writes the file of `--plot`. Drawing needs matplotlib, from the `plot` extra."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from tightfit.errors import TightfitError
from tightfit.optional_dependencies import install_command
from tightfit.platform import process
from tightfit.sizes import MB

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DRAWING_BYTES = 64 * MB
"""The memory that it takes to import matplotlib and draw."""


def check_path(path: Path, future_folder: Path | None = None) -> None:
    """Refuses now a plot that would fail after a long job. `future_folder` is one that the job will create."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or path.is_dir():
        raise TightfitError(f"--plot takes a file whose name ends in .png, .svg or .pdf, not {path}.")
    folder = path.resolve().parent
    will_be_created = future_folder is not None and folder == future_folder.resolve()
    if not os.access(folder, os.W_OK | os.X_OK) and not will_be_created:
        raise TightfitError(f"Cannot write {path}: its folder is missing or read-only.")
    if not find_spec("matplotlib"):
        raise TightfitError(f"--plot needs matplotlib: {install_command('plot')}")


@contextmanager
def drawing(path: Path, panels: int = 1) -> Iterator[list["Axes"]]:
    """Yields the axes of each panel to draw on, and then writes the figure to `path` atomically."""
    process.return_freed_memory()
    from matplotlib.figure import Figure

    rows, columns = (2, 2) if panels == 4 else (1, panels)
    figure = Figure(figsize=(6 + 2 * columns, 1.5 + 3 * rows), layout="constrained")
    for number in range(panels):
        figure.add_subplot(rows, columns, number + 1).grid(alpha=0.3)
    yield figure.axes
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower(), dpi=120)
    partial_path = path.with_name(f".{path.name}.partial")
    try:
        partial_path.write_bytes(image.getvalue())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)
