"""Sizes in bytes, as people write them."""

import re
from decimal import Decimal

from tightfit.errors import TightfitError, check_integer

KIB, MIB = 1 << 10, 1 << 20
MB = 10**6

_SIZE = re.compile(r"([0-9]{1,19}(?:\.[0-9]{0,19})?|\.[0-9]{1,19})\s*(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


def parse_size(size: float | str) -> int:
    """Bytes in a size such as `600MB` (powers of 1000), `1.5GiB` (powers of 1024) or a plain number."""
    if not isinstance(size, str):
        return check_integer("A size in bytes", int(size) if isinstance(size, float) and size.is_integer() else size, 0)
    match = _SIZE.fullmatch(size.strip())
    if not match:
        raise TightfitError(f"{size!r} is not a size. Write it like 600MB, 1.5GB or 2GiB.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def format_size(size: float) -> str:
    """Three significant digits, in a form that `parse_size` reads."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g}{unit}"
        size /= 1000
    return f"{size:.2f}TB"


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
