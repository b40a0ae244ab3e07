"""Finds marks in text that comes in pieces, at the same place however it is cut."""

from collections.abc import Sequence

_FIRST_SURROGATE = 0xD800  # decoded text never holds one


def partition(text: str, marks: Sequence[str], final: bool = False) -> tuple[str, str | None, str]:
    """Around the mark that ends first. Without one, the third part is what could still become a mark."""
    if found := [(at + len(mark), at) for mark in marks if (at := text.find(mark)) >= 0]:
        end, start = min(found)
        return text[:start], text[start:end], text[end:]
    doubtful = () if final else range(max(0, len(text) - max(map(len, marks), default=0) + 1), len(text))
    split = next((at for at in doubtful if any(mark.startswith(text[at:]) for mark in marks)), len(text))
    return text[:split], None, text[split:]


class StopMatcher:
    """Lets text through up to a stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._with_stand_ins: Sequence[str] = stops
        """The same, with one character in place of each hidden token that has been met."""
        self._stand_ins: dict[str, str] = {}
        self.met = False
        self.held = ""

    def add(self, text: str, final: bool = False) -> str:
        if self.met:
            return ""
        stops = [*self._stops, *self._with_stand_ins] if self._stand_ins else self._stops
        text, stop, rest = partition(self.held + text, stops, final)
        self.met, self.held = stop is not None, rest if stop is None else ""
        for stand_in in self._stand_ins.values():
            text = text.replace(stand_in, "")
        return text

    def mentions(self, token: str) -> bool:
        return any(token in stop for stop in self._stops)

    def add_hidden(self, token: str) -> str:
        """Adds a special token, which is never shown. It matches only where a stop string spells all of it."""
        if not self.mentions(token):
            return ""
        if token not in self._stand_ins:
            self._stand_ins[token] = stand_in = chr(_FIRST_SURROGATE + len(self._stand_ins))
            self._with_stand_ins = [stop.replace(token, stand_in) for stop in self._with_stand_ins]
        return self.add(self._stand_ins[token])
