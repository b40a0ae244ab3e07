"""Collects an answer in a bounded amount of memory, however long it is."""

import struct
from collections.abc import Iterator

from tightfit.engine.output_processor import RequestOutput
from tightfit.engine.spool import ByteSpool, TextSpool
from tightfit.text.output_parser import ToolCall

LogprobPairs = list[tuple[int, float]]
"""The token ids and logprobs at one position: first the sampled token, and then the likeliest ones."""

_PAIR = struct.Struct("if")


class AnswerBuffer:
    """One answer's text, reasoning, tool calls and logprobs."""

    def __init__(self, *, max_bytes_in_memory: int) -> None:
        """The text, the reasoning and the logprobs each move to a temporary file past `max_bytes_in_memory`."""
        self.content = TextSpool(max_bytes_in_memory)
        self.reasoning = TextSpool(max_bytes_in_memory)
        self.tool_calls: list[ToolCall] = []
        """The calls that are complete. The text of any other is in `content`."""
        self.finish_reason: str | None = None
        self._logprobs = ByteSpool(max_bytes_in_memory)
        self._bytes_per_token = 0

    @property
    def has_logprobs(self) -> bool:
        return self._logprobs.size > 0

    def add(self, output: RequestOutput) -> None:
        self.content.write(output.delta.content)
        self.reasoning.write(output.delta.reasoning)
        self.tool_calls += output.delta.calls
        self.finish_reason = output.finish_reason
        if output.logprobs:
            packed = b"".join(_PAIR.pack(*pair) for pair in output.logprobs.pairs())
            self._logprobs.write(packed)
            self._bytes_per_token = len(packed)

    def read_logprobs(self) -> Iterator[LogprobPairs]:
        """Yields each token's logprobs, from the first token on."""
        for packed in self._logprobs.read_blocks(self._bytes_per_token):
            yield list(_PAIR.iter_unpack(packed))

    def close(self) -> None:
        for spool in (self.content, self.reasoning, self._logprobs):
            spool.close()
