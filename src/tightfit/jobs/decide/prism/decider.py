"""The `Decider` for Sarvam Prism. Each question is a prompt of its own, in which even the state sees the question."""

from collections.abc import Sequence

from tightfit.engine.prompt_encoder import PromptEncoder
from tightfit.engine.task import HeadRows
from tightfit.errors import CheckpointError
from tightfit.jobs.decide.interfaces import DecisionCase, Floats, PathMask, PromptPath
from tightfit.jobs.decide.prism.encoding import EncodedQuestion, QuestionEncoder, option_order
from tightfit.jobs.decide.prism.head import MAX_ROWS, PrismHead
from tightfit.jobs.decide.questions import Decision, DecisionRecord, Question
from tightfit.runtime.model_loader import PRISM_HEAD_WEIGHTS, ModelSpec

_BACKBONES = ("sarvam_mla", "deepseek_v3")
_FLOAT_BYTES = 4


class PrismDecider:
    """Decides with Prism's head. Creating it checks the head's file, and reads no weight."""

    bytes_per_token = 160  # its id, segment and phase, in the requests that are scheduled and in their batch

    def __init__(self, spec: ModelSpec, prompts: PromptEncoder) -> None:
        config = spec.checkpoint.config
        if config.text("model_type") not in _BACKBONES:
            raise CheckpointError(
                f"{spec.name} has Sarvam Prism's {PRISM_HEAD_WEIGHTS}, but its model_type is "
                f"{config.text('model_type')}, and Prism's is {_BACKBONES[0]}."
            )
        self._head = PrismHead(spec)
        self._encoder = QuestionEncoder(prompts)
        self.head_runner = self._head.runner
        input_bytes = _FLOAT_BYTES * MAX_ROWS * spec.decoder.hidden_size
        self.fixed_bytes = self.head_runner.streaming_bytes + input_bytes

    def build_case(self, record: DecisionRecord, context: int) -> DecisionCase:
        encoded = self._encoder.encode(record, context)
        longest = max(sum(map(len, question.parts)) for question in encoded)
        working_bytes = self.fixed_bytes + longest * self.bytes_per_token
        return _PrismCase(self._head, record.questions, encoded, working_bytes=working_bytes)


class _PrismCase:
    """The `DecisionCase` of a `PrismDecider`. It has one prompt for each question."""

    def __init__(
        self, head: PrismHead, questions: Sequence[Question], encoded: Sequence[EncodedQuestion], *, working_bytes: int
    ) -> None:
        self.working_bytes = working_bytes
        self.paths = [
            PromptPath(
                each.parts,
                output_tokens=len(each.output_rows),
                mask=PathMask(each.mask, piece_embeddings=head.segment_embeddings, output_rows=each.output_rows),
            )
            for each in encoded
        ]
        self._head = head
        self._questions = questions
        self._logits: dict[int, Floats] = {}

    def add_states(self, path_index: int, states: Floats, head_rows: HeadRows) -> None:
        question = self._questions[path_index]
        logits = self._head.logits(question.type, states)
        indices = {name: index for index, name in enumerate(option_order(question))}
        self._logits[path_index] = logits[[indices[name] for name in question.options]]

    def decision(self) -> Decision:
        """Returns the decision. Its `input_tokens` count the state once, as Sarvam's hosted API does."""
        state_tokens = len(self.paths[0].pieces[0])
        input_tokens = state_tokens + sum(path.tokens - state_tokens for path in self.paths)
        logits = [self._logits[index] for index in range(len(self.paths))]
        return Decision(self._questions, logits, input_tokens=input_tokens)
