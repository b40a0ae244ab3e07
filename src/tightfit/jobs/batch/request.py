"""What one record asks of the model, and the answer that is collected for it."""

from collections.abc import Sequence
from typing import NamedTuple

from tightfit.config import SamplingParams
from tightfit.engine.answer_buffer import AnswerBuffer
from tightfit.engine.generation import GenerationTask
from tightfit.engine.input_processor import Chat
from tightfit.engine.prompt_encoder import Prompt
from tightfit.errors import TightfitError
from tightfit.sizes import KIB

_MAX_BUFFERED_BYTES = 16 * KIB


class BatchRequest(NamedTuple):
    """One record's prompts, each of which gets `n` answers. Only OpenAI's lines can ask for more than one."""

    prompts: Sequence[Prompt | Chat]
    params: SamplingParams
    n: int = 1

    @property
    def answers(self) -> int:
        return self.n * len(self.prompts)


class RecordError(NamedTuple):
    """Why one record has no answer. It keeps no traceback, which would keep the record's text in memory."""

    message: str
    error_type: type[TightfitError] = TightfitError

    @classmethod
    def from_exception(cls, error: TightfitError) -> "RecordError":
        return cls(str(error), type(error))


class BufferedAnswer:
    """Collects a request's answers in a bounded amount of memory. It keeps nothing of the prompts' texts."""

    def __init__(self, request: BatchRequest, task: GenerationTask) -> None:
        self.task = task
        self.is_chat = isinstance(request.prompts[0], Chat)
        self.has_schema = request.params.schema is not None
        self.has_logprobs = request.params.top_logprobs is not None
        self.buffers = [AnswerBuffer(max_bytes_in_memory=_MAX_BUFFERED_BYTES) for _ in task.answers]

    def collect(self) -> None:
        for output in self.task.take_outputs():
            self.buffers[output.choice].add(output)

    def close(self) -> None:
        for buffer in self.buffers:
            buffer.close()
