"""Plain tables."""

from collections.abc import Iterable, Sequence


def table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """The first column is set left, and the others right. No cell can control the terminal."""
    lines = [[text if (text := str(cell)).isprintable() else repr(text) for cell in row] for row in (heading, *rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines)
