"""Finds marks in text that comes in pieces, at the same place however it is cut."""

from collections.abc import Sequence


def partition(text: str, marks: Sequence[str], final: bool = False) -> tuple[str, str | None, str]:
    """Around the mark that ends first. Without one, the third part is what could still become a mark."""
    if found := [(at + len(mark), at) for mark in marks if (at := text.find(mark)) >= 0]:
        end, start = min(found)
        return text[:start], text[start:end], text[end:]
    doubtful = () if final else range(max(0, len(text) - max(map(len, marks), default=0) + 1), len(text))
    split = next((at for at in doubtful if any(mark.startswith(text[at:]) for mark in marks)), len(text))
    return text[:split], None, text[split:]


class Stops:
    """Lets text through up to a stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.met = False
        self.held = ""

    def add(self, text: str, final: bool = False) -> str:
        if self.met:
            return ""
        text, stop, rest = partition(self.held + text, self._stops, final)
        self.met, self.held = stop is not None, rest if stop is None else ""
        return text
