"""Decisions by a checkpoint's own joint-schema head, as Clef has one. All of a record's questions share one pass.

wording.py    the sentences that the head was trained on
encoding.py   a record as tokens, with the spans of its questions and options
shape.py      the head's config, the tensors that it implies, and the memory that it takes
weights.py    those tensors, read as they are used
layers.py     torch's attention and transformer layers
forward.py    the forward pass
"""

from collections.abc import Sequence

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.engine.prompt_encoder import PromptEncoder
from tightfit.engine.task import HeadRows
from tightfit.jobs.decide.case import DecisionCase, Floats, PromptPath
from tightfit.jobs.decide.joint.encoding import Encoder, Schema, option_order
from tightfit.jobs.decide.joint.forward import option_logits
from tightfit.jobs.decide.joint.shape import Shape
from tightfit.jobs.decide.joint.weights import HeadFile
from tightfit.jobs.decide.joint.wording import Wording
from tightfit.jobs.decide.questions import Decision, Question, Record
from tightfit.runtime.model_loader import DECISION_HEAD_CONFIG


class Joint:
    """A `Decider`."""

    wants_every_token = True

    def __init__(self, checkpoint: Checkpoint, prompts: PromptEncoder, width: int) -> None:
        """Checks all three of the head's files, and reads no weight."""
        shape = Shape.of(checkpoint.optional_config(DECISION_HEAD_CONFIG), width)
        self.own_bytes, self.token_bytes = shape.own_bytes, shape.token_bytes
        self._file = HeadFile(checkpoint.source, shape)
        self._encoder = Encoder(prompts, Wording.read(checkpoint))

    def case(self, record: Record, context: int) -> DecisionCase:
        return _Case(self._file, record.questions, self._encoder.encode(record, context))


class _Case:
    def __init__(self, file: HeadFile, questions: Sequence[Question], schema: Schema) -> None:
        self.paths = [PromptPath((schema.ids,), wanted=len(schema.ids))]
        self._file, self._questions, self._schema = file, questions, schema
        self._logits: list[Floats] = []

    def take(self, path: int, states: Floats, head: HeadRows) -> None:
        with self._file.opened() as weights:
            logits = option_logits(states, self._schema, head, weights)
        for question, field in zip(self._questions, self._schema.fields, strict=True):
            places = {name: place for place, name in enumerate(option_order(question), field.options.start)}
            self._logits.append(logits[[places[name] for name in question.options]])

    def decision(self) -> Decision:
        return Decision(self._questions, self._logits, len(self._schema.ids), top_is_confidence=True)
