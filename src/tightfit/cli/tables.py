"""Formats text tables for the terminal."""

from collections.abc import Iterable, Sequence
from datetime import datetime


def format_table(heading: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: int = 1) -> str:
    """Returns a table with its first `text_columns` aligned left, and the others right."""
    lines = [[_printable(cell) for cell in row] for row in (heading, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    formatted = []
    for cells in lines:
        left = map(str.ljust, cells[:text_columns], widths)
        right = map(str.rjust, cells[text_columns:], widths[text_columns:])
        formatted.append("  ".join([*left, *right]))
    return "\n".join(formatted)


def format_time(unix_seconds: float) -> str:
    return f"{datetime.fromtimestamp(unix_seconds):%F %R}"


def _printable(cell: object) -> str:
    """Returns a cell's text, escaped if it has a character that could control the terminal."""
    text = str(cell)
    return text if text.isprintable() else repr(text)
