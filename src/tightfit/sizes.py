"""Parses and formats sizes in bytes, such as `600MB` and `1.5GiB`."""

import re
from decimal import Decimal

from tightfit.errors import TightfitError, check_integer

KIB = 1 << 10
MIB = 1 << 20
MB = 10**6

_SIZE = re.compile(
    r"(?P<number>[0-9]{1,19}(?:\.[0-9]{0,19})?|\.[0-9]{1,19})\s*(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?",
    re.IGNORECASE | re.ASCII,
)


def parse_size(size: float | str) -> int:
    """Returns the bytes in a size such as `600MB` (powers of 1000), `1.5GiB` (powers of 1024) or a bare number."""
    if isinstance(size, float) and size.is_integer():
        size = int(size)
    if not isinstance(size, str):
        return check_integer("A size in bytes", size, least=0)
    match = _SIZE.fullmatch(size.strip())
    if not match:
        raise TightfitError(f"{size!r} is not a size. Write it like 600MB, 1.5GB or 2GiB.")
    base = 1024 if match["binary"] else 1000
    power = "kmgt".index(match["prefix"].lower()) + 1 if match["prefix"] else 0
    return int(Decimal(match["number"]) * base**power)


def format_size(size: float) -> str:
    """Formats bytes to three significant digits, in a form that `parse_size` reads."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:  # anything larger would round to four digits
            return f"{size:.3g}{unit}"
        size /= 1000
    return f"{size:.2f}TB"


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
