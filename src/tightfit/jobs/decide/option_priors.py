"""Cancels a chat model's liking for some options, by asking each question about a placeholder too.

What the model answers without a state is its prior, and the probabilities are divided by that. This is known as
contextual calibration. A noul is left alone, because "false" is the right answer to most of them about a placeholder.
"""

import json
from hashlib import sha256

import numpy as np

from tightfit.engine.task import HeadRows
from tightfit.jobs.decide.interfaces import DecisionCase, Floats
from tightfit.jobs.decide.label_decider import LabelDecider
from tightfit.jobs.decide.questions import Decision, DecisionRecord, Question, log_softmax
from tightfit.jobs.decide.wording import word_question

PLACEHOLDER_STATE = "[text]"

# A strong model may be sure that a placeholder is "other" or "neutral". Mixing a uniform share into the prior bounds
# the correction, so that such an option can still win.
UNIFORM_SHARE = 0.1
_MAX_KEPT_PRIORS = 512


class PriorCancellingDecider:
    """The `Decider` for chat models: a `LabelDecider` whose choices and scores are divided by their priors."""

    fixed_bytes = 0
    bytes_per_token = 0
    head_runner = None

    def __init__(self, label_decider: LabelDecider, *, keeps_priors: bool) -> None:
        """`keeps_priors` saves asking again for later records. In a server it would reveal what other users ask."""
        self.label_decider = label_decider
        self._kept_log_priors: dict[bytes, Floats] | None = {} if keeps_priors else None

    def build_case(self, record: DecisionRecord, context: int) -> DecisionCase:
        case = self.label_decider.build_case(record, context)
        kept = self._kept_log_priors or {}
        log_priors = {}
        unknown = []
        for question in record.questions:
            if question.type == "noul" or len(question.options) == 1:
                continue
            log_prior = kept.get(_digest(question))
            if log_prior is None:
                unknown.append(question)
            else:
                log_priors[question.id] = log_prior
        placeholder_case = None
        if unknown:
            placeholder_case = self.label_decider.build_case(DecisionRecord(PLACEHOLDER_STATE, unknown), context)
        return _PriorCancellingCase(self, case, placeholder_case=placeholder_case, log_priors=log_priors)

    def learn_log_priors(self, placeholder_decision: Decision) -> dict[str, Floats]:
        """Returns each question's log prior by its id, and keeps it for later records if that was asked for."""
        log_priors = {}
        for question, logits in zip(placeholder_decision.questions, placeholder_decision.logits, strict=True):
            prior = (1 - UNIFORM_SHARE) * np.exp(log_softmax(logits)) + UNIFORM_SHARE / len(logits)
            log_priors[question.id] = np.log(prior).astype(np.float32)
            if self._kept_log_priors is not None:
                if len(self._kept_log_priors) == _MAX_KEPT_PRIORS:
                    self._kept_log_priors.clear()
                self._kept_log_priors[_digest(question)] = log_priors[question.id]
        return log_priors


class _PriorCancellingCase:
    """A record's own paths, followed by those of the placeholder for the questions whose priors are not known."""

    working_bytes = 0

    def __init__(
        self,
        decider: PriorCancellingDecider,
        case: DecisionCase,
        *,
        placeholder_case: DecisionCase | None,
        log_priors: dict[str, Floats],
    ) -> None:
        self.paths = [*case.paths, *(placeholder_case.paths if placeholder_case else ())]
        self._decider = decider
        self._case = case
        self._placeholder_case = placeholder_case
        self._log_priors = log_priors

    def add_states(self, path_index: int, states: Floats, head_rows: HeadRows) -> None:
        own_paths = len(self._case.paths)
        if path_index < own_paths:
            self._case.add_states(path_index, states, head_rows)
        else:
            assert self._placeholder_case
            self._placeholder_case.add_states(path_index - own_paths, states, head_rows)

    def decision(self) -> Decision:
        """Its `input_tokens` leave the placeholder out, so that they do not depend on the records before this one."""
        if self._placeholder_case:
            self._log_priors |= self._decider.learn_log_priors(self._placeholder_case.decision())
        decision = self._case.decision()
        corrected = [
            logits - self._log_priors[question.id] if question.id in self._log_priors else logits
            for question, logits in zip(decision.questions, decision.logits, strict=True)
        ]
        return decision._replace(logits=corrected)


def _digest(question: Question) -> bytes:
    return sha256(json.dumps(word_question(question)).encode()).digest()
