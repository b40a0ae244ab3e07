"""Sample English prose that every installation has: Python's own language reference."""

from collections.abc import Iterator
from io import StringIO
from itertools import cycle

from tightfit.text import text_splitter

_FIRST_TOPICS = ("objects", "execmodel", "types")


def pieces() -> Iterator[str]:
    """Yields the text in pieces, without end. It repeats after about 100,000 tokens.

    Each piece begins with a space, and each run of white space in it is collapsed to one space.
    """
    from pydoc_data.topics import topics

    other_topics = sorted(topics.keys() - set(_FIRST_TOPICS))
    for topic in cycle([*_FIRST_TOPICS, *other_topics]):
        for piece in text_splitter.read_pieces(StringIO(topics[topic])):
            yield " " + " ".join(piece.split())
