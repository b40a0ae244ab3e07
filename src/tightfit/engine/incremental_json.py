"""Writes JSON in fragments, so that a long answer is never in memory all at once."""

from collections.abc import Iterator
from json import JSONEncoder

from tightfit.engine.spool import SpooledText, TextSpool


def encode_incrementally(value: object, encoder: JSONEncoder) -> Iterator[str]:
    """Yields the JSON of `value` in fragments. An iterator becomes an array, and a spool's text a string."""
    try:
        yield encoder.encode(value)
    except TypeError:  # it is an iterator or a spool, or holds one
        if isinstance(value, dict):
            yield "{"
            for index, (key, item) in enumerate(value.items()):
                separator = encoder.item_separator if index else ""
                yield separator + encoder.encode(key) + encoder.key_separator
                yield from encode_incrementally(item, encoder)
            yield "}"
        elif isinstance(value, SpooledText) and value.is_json:
            yield from value.read_pieces()
        elif isinstance(value, TextSpool | SpooledText):
            yield '"'
            for piece in value.read_pieces():
                yield encoder.encode(piece)[1:-1]
            yield '"'
        elif isinstance(value, Iterator | list):
            yield "["
            for index, item in enumerate(value):
                if index:
                    yield encoder.item_separator
                yield from encode_incrementally(item, encoder)
            yield "]"
        else:
            raise
