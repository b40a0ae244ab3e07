"""A request as the scheduler sees it: one sequence of tokens to compute and continue."""

from array import array
from collections.abc import Callable, Sequence, Set
from dataclasses import InitVar, dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.kv.paged_cache import KVUsage
from tightfit.ops import PAGE_TOKENS
from tightfit.runtime.batch import IOCounters
from tightfit.runtime.masked_prompt import MaskedPrompt
from tightfit.runtime.page_hashes import hash_pages
from tightfit.runtime.sampler import Sampler

TokenSelector = Callable[[NDArray[np.float32], Sequence[int], int], int]
"""Takes the logits, the tokens so far and the prompt's length, and returns the next token."""
TokenScorer = Callable[[NDArray[np.float32], int], None]
"""Takes the logits that predict a token of the prompt, and that token."""


class CacheOwner(NamedTuple):
    """Who made a request, which decides how much of another request's prompt it may reuse."""

    cache_scope: bytes = b""
    """Requests in different scopes share nothing."""
    group: object = None
    """Requests of one group, such as those of one call to a server, share any common start. Across groups only whole
    pages and whole prompts are shared, or else a client could find another's prompt by guessing a token at a time."""

    @classmethod
    def new_group(cls, cache_scope: bytes) -> "CacheOwner":
        return cls(cache_scope, group=object())


SOLE_OWNER = CacheOwner()
"""For a process that has one user."""


@dataclass
class RequestMetrics:
    """What the steps of one request cost. A step that several requests share counts in full for each."""

    prefill_seconds: float = 0.0
    """Up to its first token."""
    decode_seconds: float = 0.0
    decoded_tokens: int = 0
    """The tokens that were sampled in `decode_seconds`, the end token among them."""
    io: IOCounters = field(default_factory=IOCounters)


@dataclass(eq=False)
class Request:
    """A prompt, the tokens that have been sampled after it, and how far the model has computed them."""

    prompt: InitVar[Sequence[int]]
    max_tokens: int = 0
    select_token: TokenSelector | None = None
    """It is called once for each token. Without it, the request ends when its prompt is computed."""
    stop_ids: Set[int] = frozenset()
    sampler: Sampler | None = None
    """What `select_token` does to logits, without its side effects. Only a request that has one gets draft tokens."""
    logits_out: NDArray[np.float32] | None = None
    """If given, it is filled with the prompt's logits [tokens, vocabulary]."""
    score_token: TokenScorer | None = None
    """It is called once for each token of the prompt but the first, in order. Only a few rows of logits are held."""
    states_out: NDArray[np.float32] | None = None
    """If given, it is filled with the final hidden states [tokens, width] of the prompt's last tokens."""
    masked_prompt: MaskedPrompt | None = None
    """The same prompt, if it is not causal. It then runs in one batch, and fills `states_out` from its output rows."""
    use_prefix_cache: bool = False
    """Whether to start from a cached prefix, and to leave the prompt in the cache for later requests."""
    snapshot_lengths: set[int] = field(default_factory=set)
    """Prefix lengths that later requests will probably share. State that cannot be truncated is copied there."""
    system_tokens: int = 0
    """The length of the system prompt, which a KV cache with a limit never evicts."""
    owner: CacheOwner = SOLE_OWNER
    paused: bool = False
    """Set from outside, while nobody takes its tokens."""

    finish_reason: str | None = None
    """`stop`, `length` or `cancelled`. Setting it from outside ends the request."""
    error: Exception | None = None
    """What ended it, if it failed. Its `finish_reason` is then `cancelled`."""
    isolated: bool = False
    """Whether it was in a batch that failed, and so runs alone until it has its next token."""
    sequence: int = -1
    """Its number in the runner, once it has been admitted."""
    cached_tokens: int = 0
    computed_tokens: int = 0
    scheduled_tokens: int = 0
    """The tokens that are computed, or are in a batch that is in flight."""
    scored_tokens: int = 0
    """How often `score_token` has been called."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    kv_usage: KVUsage = field(default_factory=KVUsage)
    metrics: RequestMetrics = field(default_factory=RequestMetrics)

    def __post_init__(self, prompt: Sequence[int]) -> None:
        self.prompt_tokens = len(prompt)
        self.tokens = array("i", prompt)
        """The prompt, followed by each token that is sampled."""
        self.decode_start = len(prompt)
        """The first position that the decode kernels compute."""

    def cancel(self) -> None:
        """Ends the request, unless it has ended already."""
        self.finish_reason = self.finish_reason or "cancelled"

    def fail(self, error: Exception) -> None:
        self.error = error
        self.finish_reason = "cancelled"

    @cached_property
    def page_hashes(self) -> list[bytes]:
        """The hash of the prompt's first 0, 1, 2, ... whole pages. The `owner` must be set before this is used."""
        pages = self.prompt_tokens // PAGE_TOKENS
        return hash_pages(self.tokens, pages, cache_scope=self.owner.cache_scope, system_tokens=self.system_tokens)

    @property
    def generated_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def reusable_tokens(self) -> int:
        """The most tokens that may come from the prefix cache. The last ones must run, since their outputs are used."""
        if self.score_token:
            return self.scored_tokens
        return self.prompt_tokens - (1 if self.states_out is None else len(self.states_out))

    def positions_to_score(self, start: int, end: int) -> range:
        """Returns the positions from `start` to `end` whose logits `score_token` has still to be given."""
        if not self.score_token:
            return range(0)
        return range(max(start, self.scored_tokens), min(end, self.prompt_tokens - 1))

    @property
    def remaining_tokens(self) -> int:
        """The tokens to compute before the next one can be sampled."""
        return len(self.tokens) - self.computed_tokens
