"""Decides with any chat model, by comparing the logits of the answers that it could begin to write.

`wording.py` says what the model is asked, and `answer_tree.py` how answers of several tokens are compared.
"""

import math
from array import array
from collections.abc import Callable, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np

from tightfit.engine.prompt_encoder import ContextLengthError, PromptEncoder
from tightfit.engine.task import HeadRows
from tightfit.errors import TightfitError
from tightfit.jobs.decide.answer_tree import END, AnswerTree
from tightfit.jobs.decide.interfaces import DecisionCase, Floats, PromptPath
from tightfit.jobs.decide.questions import MAX_CONTEXTS_PER_RECORD, Decision, DecisionRecord, Question, to_text
from tightfit.jobs.decide.wording import Wording, word_question, word_question_with_letters
from tightfit.runtime.block_manager import common_prefix_length
from tightfit.sizes import MIB

MAX_FORKS_PER_RECORD = 4096

_MAX_TEMPLATE_TOKENS = 4096
_ANSWER_PREFIX = "Answer:"
_ANSWER_ENDINGS = ("\n", ".", ",", ":")  # what follows a whole answer, unless the model's turn ends
_NO_THINKING = {"enable_thinking": False, "thinking": False}
_MAX_CACHED_ROW_BYTES = MIB
_ROWS_PER_READ = 32


class _Prompt(NamedTuple):
    """The prompt of one wording, stored as its difference from the record's first prompt."""

    question_index: int
    start: int
    """The number of leading tokens that it shares with the first prompt."""
    tail: "array[int]"
    answers: AnswerTree


class LabelDecider:
    """A `Decider` that builds a prompt for each wording of each question. The prompts share the state."""

    fixed_bytes = 0
    bytes_per_token = 0
    head_runner = None

    def __init__(self, prompts: PromptEncoder, logit_scale: float, logit_cap: float) -> None:
        self._prompts = prompts
        self._template = prompts.chat_renderer().template
        self._tokenizer = prompts.require_tokenizer()
        self._logit_scale = np.float32(logit_scale)
        self._logit_cap = np.float32(logit_cap)
        self._word_question: Callable[[Question], list[Wording]] = word_question
        self._cached_head_rows: dict[int, Floats] = {}

        ending_ids = {token for text in _ANSWER_ENDINGS for token in self._tokenizer.encode_continuation(text)[:1]}
        self._ending_ids = sorted(token for token in ending_ids | prompts.stop_ids if token < prompts.vocab_size)

        # What two different requests have in common is the chat template's opening, which all records share.
        one = self._encode_request("A", _MAX_TEMPLATE_TOKENS)
        other = self._encode_request("B", _MAX_TEMPLATE_TOKENS)
        self._template_opening = one[: common_prefix_length(one, other)]

    def with_letters(self) -> "LabelDecider":
        """Returns a decider that asks each question once, with lettered options in their given order."""
        decider = copy(self)
        decider._word_question = word_question_with_letters
        return decider

    def build_case(self, record: DecisionRecord, context: int) -> DecisionCase:
        """Builds the record's prefix tree: the template's opening, the state, each wording, and its answers' forks."""
        first_prompt, prompts = self._encode_prompts(record, context)

        # Each branch needs a token of its own, so a prompt with an empty tail leaves the trunk one token early.
        trunk_tokens = min(prompt.start if prompt.tail else prompt.start - 1 for prompt in prompts)
        opening_tokens = min(trunk_tokens, common_prefix_length(first_prompt, self._template_opening))
        trunk_pieces = (first_prompt[:opening_tokens], first_prompt[opening_tokens:trunk_tokens])
        trunk = tuple(piece for piece in trunk_pieces if piece)

        case = _LabelCase(self, record.questions, trunk_tokens=trunk_tokens)
        for prompt in prompts:
            branch = first_prompt[trunk_tokens : prompt.start] + prompt.tail
            case.add_prompt(prompt.question_index, pieces=(*trunk, branch), answers=prompt.answers)
        return case

    def branch_logits(self, state: Floats, branches: Sequence[int], head_rows: HeadRows) -> Floats:
        """Returns the logits of a fork's branches. That of `END` stands for all the tokens that end an answer."""
        if branches[0] != END:
            return self._logits(state, branches, head_rows)
        endings = self._logits(state, [token for token in self._ending_ids if token not in branches], head_rows)
        return np.insert(self._logits(state, branches[1:], head_rows), 0, np.logaddexp.reduce(endings))

    def _logits(self, state: Floats, token_ids: Sequence[int], head_rows: HeadRows) -> Floats:
        """Returns some tokens' logits. Each is computed alone, so that none depends on how many there are."""
        cached = self._cached_head_rows
        products = {token_id: (cached[token_id] * state).sum() for token_id in token_ids if token_id in cached}
        missing = [token_id for token_id in token_ids if token_id not in products]
        for start in range(0, len(missing), _ROWS_PER_READ):
            some_ids = missing[start : start + _ROWS_PER_READ]
            for token_id, row in zip(some_ids, head_rows(some_ids), strict=True):
                products[token_id] = (row * state).sum()
                if len(cached) * row.nbytes < _MAX_CACHED_ROW_BYTES:
                    cached[token_id] = row.copy()
        logits = np.array([products[token_id] for token_id in token_ids], np.float32) * self._logit_scale
        if self._logit_cap:
            logits[:] = [self._logit_cap * math.tanh(logit / self._logit_cap) for logit in logits]
        return logits

    def _encode_prompts(self, record: DecisionRecord, context: int) -> tuple["array[int]", list[_Prompt]]:
        """Returns the first prompt whole and every prompt's tail, so that the state is stored only once."""
        state = to_text(record.state)
        max_total_tokens = MAX_CONTEXTS_PER_RECORD * context
        first_prompt = array("i")
        prompts = []
        branch_tokens = 0
        fork_count = 0
        for question_index, question in enumerate(record.questions):
            answers = None
            for wording in self._word_question(question):
                # The request holds the answers, so this refuses them too if they are too long to encode.
                request_ids = self._encode_request(f"{state}\n\n{wording.text}", context)
                answers = answers or self._encode_answers(wording.answers)
                ids = array("i", request_ids) + answers.stem
                lead_lengths = [len(fork.lead) for fork in answers.forks]
                _check_context(len(ids) + max(lead_lengths), context)

                first_prompt = first_prompt or ids
                shared = common_prefix_length(first_prompt, ids)
                prompts.append(_Prompt(question_index, start=shared, tail=ids[shared:], answers=answers))
                branch_tokens += len(ids) - shared + sum(lead_lengths)
                fork_count += len(answers.forks)
                if len(first_prompt) + branch_tokens > max_total_tokens:
                    raise TightfitError(f"The questions have more than {max_total_tokens:,} tokens. Ask fewer at once.")
                if fork_count > MAX_FORKS_PER_RECORD:
                    raise TightfitError(
                        f"The options begin so much alike that they need more than {MAX_FORKS_PER_RECORD:,} prompts. "
                        "Ask fewer questions at once."
                    )
        return first_prompt, prompts

    def _encode_request(self, request: str, max_tokens: int) -> list[int]:
        """Returns the tokens of a chat that asks `request`, up to the end of the answer's prefix.

        The prefix is rendered as a finished answer, because a template closes any reasoning block before one.
        """
        turns = [{"role": "user", "content": request}, {"role": "assistant", "content": _ANSWER_PREFIX}]
        messages = self._prompts.with_model_messages(turns)
        text = self._template.render_escaped(self._template.escape(messages), variables=_NO_THINKING, finished=True)
        if _ANSWER_PREFIX not in text:
            raise TightfitError("This model's chat template does not write an answer as it is given.")
        end = text.rindex(_ANSWER_PREFIX) + len(_ANSWER_PREFIX)
        return self._prompts.encode(text[:end], max_tokens, rendered=True)

    def _encode_answers(self, answers: Sequence[str]) -> AnswerTree:
        """Tokenizes the answers as they appear behind the answer's prefix."""
        prefix = self._tokenizer.encode_ordinary(_ANSWER_PREFIX)
        encoded = []
        answer_by_ids: dict[bytes, str] = {}
        for answer in answers:
            ids = self._tokenizer.encode_ordinary(f"{_ANSWER_PREFIX} {answer}")
            if ids[: len(prefix)] != prefix:
                raise TightfitError(f"This model's tokenizer joins {answer!r:.60} to the text before it.")
            encoded.append(self._prompts.check_ids(ids[len(prefix) :]))
            other = answer_by_ids.setdefault(encoded[-1].tobytes(), answer)
            if other != answer:
                raise TightfitError(f"This model's tokenizer does not tell {other!r:.60} from {answer!r:.60}.")
        return AnswerTree(encoded)


class _LabelCase:
    """The `DecisionCase` of a `LabelDecider`. Each path ends at a fork of the answers, whose logits it collects."""

    working_bytes = 0

    def __init__(self, decider: LabelDecider, questions: Sequence[Question], *, trunk_tokens: int) -> None:
        self.paths: list[PromptPath] = []
        self._decider = decider
        self._questions = questions
        self._input_tokens = trunk_tokens
        self._trees: list[list[AnswerTree]] = [[] for _ in questions]  # by question, one for each wording
        self._branches: list[Sequence[int]] = []  # by path
        self._logits: dict[int, Floats] = {}  # by path

    def add_prompt(self, question_index: int, *, pieces: tuple[Sequence[int], ...], answers: AnswerTree) -> None:
        """Adds a path for each fork of one wording's answers. Prompts must be added in the order of the questions."""
        self._trees[question_index].append(answers)
        for fork in answers.forks:
            path = PromptPath((*pieces, fork.lead) if fork.lead else pieces)
            self.paths.append(path)
            self._branches.append(fork.branches)
            self._input_tokens += len(path.pieces[-1])

    def add_states(self, path_index: int, states: Floats, head_rows: HeadRows) -> None:
        self._logits[path_index] = self._decider.branch_logits(states[0], self._branches[path_index], head_rows)

    def decision(self) -> Decision:
        path_logits = (self._logits[index] for index in range(len(self.paths)))
        question_logits = []
        for trees in self._trees:
            by_wording = [tree.answer_logits([next(path_logits) for _ in tree.forks]) for tree in trees]
            question_logits.append(np.mean(by_wording, axis=0))
        return Decision(self._questions, question_logits, input_tokens=self._input_tokens)


def _check_context(tokens: int, context: int) -> None:
    if tokens > context:
        raise ContextLengthError(
            f"The prompt has {tokens:,} tokens with the start of its answer, and the context holds {context:,}. "
            "Shorten the prompt, or use a larger --context if the model allows one."
        )
