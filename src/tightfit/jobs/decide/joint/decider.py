"""The `Decider` for a checkpoint with a joint-schema head. All of a record's questions share one forward pass."""

from collections.abc import Sequence

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.engine.prompt_encoder import PromptEncoder
from tightfit.engine.task import HeadRows
from tightfit.jobs.decide.case import DecisionCase, Floats, PromptPath
from tightfit.jobs.decide.joint.encoding import RecordEncoder, Schema, option_order
from tightfit.jobs.decide.joint.forward import option_logits
from tightfit.jobs.decide.joint.prompt_text import JointPromptText
from tightfit.jobs.decide.joint.shape import Shape
from tightfit.jobs.decide.joint.weights import HeadFile
from tightfit.jobs.decide.questions import Decision, Question, Record
from tightfit.runtime.model_loader import DECISION_HEAD_CONFIG


class JointHeadDecider:
    """Decides with a joint-schema head. Creating it checks all three of the head's files, and reads no weight."""

    def __init__(self, checkpoint: Checkpoint, prompts: PromptEncoder, hidden_size: int) -> None:
        config = Shape.parse(checkpoint.optional_config(DECISION_HEAD_CONFIG), backbone_hidden_size=hidden_size)
        self.own_bytes = config.own_bytes
        self.token_bytes = config.token_bytes
        self._head_file = HeadFile(checkpoint.source, config)
        self._encoder = RecordEncoder(prompts, JointPromptText.read(checkpoint))

    def case(self, record: Record, context: int) -> DecisionCase:
        return _JointHeadCase(self._head_file, record.questions, self._encoder.encode(record, context))


class _JointHeadCase:
    """The `DecisionCase` of a `JointHeadDecider`. It has one prompt, and needs the states of all its tokens."""

    def __init__(self, head_file: HeadFile, questions: Sequence[Question], encoded: Schema) -> None:
        self.paths = [PromptPath((encoded.ids,), wanted=len(encoded.ids))]
        self._head_file = head_file
        self._questions = questions
        self._encoded = encoded
        self._logits: list[Floats] = []

    def add_states(self, path_index: int, states: Floats, head_rows: HeadRows) -> None:
        with self._head_file.opened() as weights:
            logits = option_logits(states, self._encoded, head_rows, weights)
        # The prompt has the options in the head's order, and a decision has them in the question's.
        for question, field in zip(self._questions, self._encoded.fields, strict=True):
            indices = {name: index for index, name in enumerate(option_order(question), start=field.options.start)}
            self._logits.append(logits[[indices[name] for name in question.options]])

    def decision(self) -> Decision:
        return Decision(self._questions, self._logits, input_tokens=len(self._encoded.ids), top_is_confidence=True)
