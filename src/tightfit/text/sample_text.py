"""English prose that every installation has: Python's own language reference."""

from collections.abc import Iterator
from io import StringIO
from itertools import cycle

from tightfit.text import corpus


def pieces() -> Iterator[str]:
    """Without end. It begins again after about 100,000 tokens."""
    from pydoc_data.topics import topics

    names = dict.fromkeys(["objects", "execmodel", "types", *sorted(topics)])
    return (f" {' '.join(piece.split())}" for name in cycle(names) for piece in corpus.pieces(StringIO(topics[name])))
