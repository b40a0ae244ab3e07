"""Writes values as CSV that is safe to open in a spreadsheet."""

import csv
import io
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")
# Matches each position where a spreadsheet could see a formula begin. If it is set to split at semicolons, one of its
# cells can begin in the middle of one of ours.
_FORMULA_START = re.compile(r"""^(?=[\t\r\n])|(?:^|(?<=[;\t\r\n]))(?=[ "]*[-=+@\uff0d\uff1d\uff0b\uff20])""")


def is_csv_output(path: Path) -> bool:
    """Returns whether an output of this name is CSV. Any other is JSONL."""
    return path.suffix.lower() == ".csv"


def to_csv_cell(value: Any) -> str:
    """Returns a value as a CSV cell. Apostrophes are inserted where a spreadsheet would run text as a formula."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if _NUMBER.fullmatch(text) else _FORMULA_START.sub("'", text)


def to_csv_line(values: Iterable[Any]) -> str:
    """Returns a row of CSV, in which None is an empty cell. Half of a surrogate pair is written as its escape."""
    buffer = io.StringIO()
    csv.writer(buffer).writerow("" if value is None else to_csv_cell(value) for value in values)
    return buffer.getvalue().encode(errors="backslashreplace").decode()
