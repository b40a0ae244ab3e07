"""Formats text tables for the terminal."""

from collections.abc import Iterable, Sequence


def format_table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Returns a table with its first column aligned left, and the others right."""
    lines = [[_printable(cell) for cell in row] for row in (heading, *rows)]
    first_width, *other_widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    formatted = []
    for first_cell, *other_cells in lines:
        cells = [first_cell.ljust(first_width), *map(str.rjust, other_cells, other_widths)]
        formatted.append("  ".join(cells))
    return "\n".join(formatted)


def _printable(cell: object) -> str:
    """Returns a cell's text, escaped if it has a character that could control the terminal."""
    text = str(cell)
    return text if text.isprintable() else repr(text)
