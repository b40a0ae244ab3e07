"""A model's answer, read as it comes."""

from typing import NamedTuple

from tightfit.text.transcript import Transcript


class Call(NamedTuple):
    id: str
    name: str
    arguments: str


class Delta(NamedTuple):
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()


class Reader:
    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self.called = False
        self.reasoning_tokens = 0

    @property
    def stopped(self) -> bool:
        return self._transcript.stopped

    def add(self, id: int) -> Delta:
        return Delta(self._transcript.add(id))

    def finish(self) -> Delta:
        return Delta(self._transcript.finish())
