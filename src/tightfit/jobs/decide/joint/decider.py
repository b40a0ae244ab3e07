"""The `Decider` for a checkpoint with a joint-schema head. All of a record's questions share one forward pass."""

from collections.abc import Sequence
from functools import partial

from tightfit.engine.prompt_encoder import PromptEncoder
from tightfit.engine.task import HeadRows
from tightfit.jobs.decide.interfaces import DecisionCase, Floats, PromptPath
from tightfit.jobs.decide.joint.config import JointHeadConfig
from tightfit.jobs.decide.joint.encoding import EncodedRecord, RecordEncoder, option_order
from tightfit.jobs.decide.joint.forward import option_logits
from tightfit.jobs.decide.joint.prompt_text import JointPromptText
from tightfit.jobs.decide.joint.weights import joint_head_runner
from tightfit.jobs.decide.questions import Decision, DecisionRecord, Question
from tightfit.runtime.model_loader import JOINT_HEAD_CONFIG, ModelSpec


class JointHeadDecider:
    """Decides with a joint-schema head. Creating it checks all three of the head's files, and reads no weight."""

    def __init__(self, spec: ModelSpec, prompts: PromptEncoder) -> None:
        checkpoint = spec.checkpoint
        self._config = JointHeadConfig.parse(
            checkpoint.optional_config(JOINT_HEAD_CONFIG), backbone_hidden_size=spec.decoder.hidden_size
        )
        self.head_runner = joint_head_runner(spec, self._config)
        self.fixed_bytes = self.head_runner.streaming_bytes + self._config.fixed_bytes
        self.bytes_per_token = self._config.bytes_per_token
        self._encoder = RecordEncoder(prompts, JointPromptText.read(checkpoint))

    def build_case(self, record: DecisionRecord, context: int) -> DecisionCase:
        encoded = self._encoder.encode(record, context)
        working_bytes = self.fixed_bytes + len(encoded.ids) * self.bytes_per_token
        return _JointHeadCase(self, record.questions, encoded, working_bytes=working_bytes)

    def logits(self, record: EncodedRecord, states: Floats, head_rows: HeadRows) -> Floats:
        """Returns the logits of all of a record's options, from its final states [tokens, hidden_size]."""
        return self.head_runner.run(
            partial(option_logits, config=self._config, states=states, record=record, head_rows=head_rows)
        )


class _JointHeadCase:
    """The `DecisionCase` of a `JointHeadDecider`. It has one prompt, and needs the states of all its tokens."""

    def __init__(
        self, decider: JointHeadDecider, questions: Sequence[Question], encoded: EncodedRecord, *, working_bytes: int
    ) -> None:
        self.working_bytes = working_bytes
        self.paths = [PromptPath((encoded.ids,), output_tokens=len(encoded.ids))]
        self._decider = decider
        self._questions = questions
        self._encoded = encoded
        self._logits: list[Floats] = []

    def add_states(self, path_index: int, states: Floats, head_rows: HeadRows) -> None:
        logits = self._decider.logits(self._encoded, states, head_rows)
        # The prompt has the options in the head's order, and a decision has them in the question's.
        for question, field in zip(self._questions, self._encoded.fields, strict=True):
            indices = {name: index for index, name in enumerate(option_order(question), start=field.options.start)}
            self._logits.append(logits[[indices[name] for name in question.options]])

    def decision(self) -> Decision:
        return Decision(self._questions, self._logits, input_tokens=len(self._encoded.ids), top_is_confidence=True)
