"""Finds stop strings and other markers in streamed text. The result does not depend on how the text is chunked."""

from collections.abc import Sequence

_FIRST_SURROGATE = 0xD800  # decoded text never holds a surrogate, so these are free to use as placeholders


def partition_at_marker(text: str, markers: Sequence[str], final: bool = False) -> tuple[str, str | None, str]:
    """Splits `text` around the marker that ends first, and returns (before, marker, after).

    If no marker occurs, it returns (before, None, tail), where the tail could still grow into a marker.
    `final` says that no more text will come, so the tail is empty.
    """
    matches = []
    for marker in markers:
        start = text.find(marker)
        if start >= 0:
            matches.append((start + len(marker), start))
    if matches:
        end, start = min(matches)
        return text[:start], text[start:end], text[end:]

    if not final:
        longest = max(map(len, markers), default=0)
        for start in range(max(0, len(text) - longest + 1), len(text)):
            tail = text[start:]
            if any(marker.startswith(tail) for marker in markers):
                return text[:start], None, tail
    return text, None, ""


class StopMatcher:
    """A streaming filter that passes text up to the first stop string, and holds back what may be the start of one.

    A stop string may spell out a special token, although such tokens never appear in the output. To match it, the
    token is replaced by a one-character placeholder, both in the stream and in a copy of the stop strings.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._stops_with_placeholders: Sequence[str] = stops
        self._placeholders: dict[str, str] = {}
        """The placeholder of each hidden token that has been seen."""
        self.stop_string: str | None = None
        """The stop string that has matched."""
        self.pending = ""
        """Text that is held back because it may be the start of a stop string."""

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def add(self, text: str, final: bool = False) -> str:
        """Consumes `text`, and returns the text that is now safe to emit. `final` flushes the pending text."""
        if self.stopped:
            return ""
        stops = [*self._stops, *self._stops_with_placeholders] if self._placeholders else self._stops
        text, stop, rest = partition_at_marker(self.pending + text, stops, final)
        if stop is not None:
            self.stop_string = self._stops[stops.index(stop) % len(self._stops)]  # as given, without placeholders
        self.pending = "" if self.stopped else rest
        for placeholder in self._placeholders.values():
            text = text.replace(placeholder, "")
        return text

    def occurs_in_stops(self, token: str) -> bool:
        return any(token in stop for stop in self._stops)

    def add_hidden_token(self, token: str) -> str:
        """Consumes a special token that is never shown. It matches only where a stop string spells all of it."""
        if not self.occurs_in_stops(token):
            return ""
        if token not in self._placeholders:
            placeholder = chr(_FIRST_SURROGATE + len(self._placeholders))
            self._placeholders[token] = placeholder
            self._stops_with_placeholders = [stop.replace(token, placeholder) for stop in self._stops_with_placeholders]
        return self.add(self._placeholders[token])
