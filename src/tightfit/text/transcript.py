"""Text from tokens as they come, never showing half a character or the start of a stop string."""

from collections.abc import Callable, Sequence

from tightfit.text.stops import Stops

_INCOMPLETE = "\ufffd"
_MOST_PENDING = 8  # a character has at most four bytes; past this, the bytes are simply invalid


class Transcript:
    def __init__(
        self, decode: Callable[[Sequence[int]], str], stops: Sequence[str], before: Sequence[int] = ()
    ) -> None:
        """`before` is the end of the prompt, since a token's leading space can depend on what it follows."""
        self._decode = decode
        self._stops = Stops(stops)
        self._settled = list(before)
        self._pending: list[int] = []

    @property
    def stopped(self) -> bool:
        return self._stops.met

    @property
    def holding(self) -> bool:
        return bool(self._pending or self._stops.held)

    def add(self, id: int) -> str:
        """The text that is now certain."""
        self._pending.append(id)
        text = self._pending_text()
        if text.endswith(_INCOMPLETE) and len(self._pending) < _MOST_PENDING:
            return ""
        self._settled, self._pending = self._pending if text else self._settled, []
        return self._stops.add(text)

    def finish(self) -> str:
        """What was held back, now that no token will follow."""
        text, self._pending = self._pending_text(), []
        return self._stops.add(text, final=True)

    def _pending_text(self) -> str:
        return self._decode(self._settled + self._pending)[len(self._decode(self._settled)) :]
