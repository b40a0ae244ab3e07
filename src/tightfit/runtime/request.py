"""One text to compute and continue, as the scheduler sees it."""

from array import array
from collections.abc import Callable, Sequence, Set
from dataclasses import InitVar, dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.kv.paged_cache import KVUsage

Choose = Callable[[NDArray[np.float32], Sequence[int], int], int]
"""From the logits, the tokens so far and the prompt's length to the next token. It is called once for each token."""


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


@dataclass(eq=False)
class Request:
    prompt: InitVar[Sequence[int]]
    max_tokens: int = 0
    choose: Choose | None = None
    stop_ids: Set[int] = frozenset()
    logits_out: NDArray[np.float32] | None = None
    """If given, it is filled with the prompt's logits [tokens, vocabulary], and nothing is sampled."""
    states_out: NDArray[np.float32] | None = None
    """Likewise, with the final hidden states [tokens, width] of as many of its last tokens."""
    use_prefix_cache: bool = False
    """Whether to start from what other such requests have computed, and to leave the prompt's state for later ones."""
    snapshot_lengths: set[int] = field(default_factory=set)
    """Where in the prompt later requests may part from it. State that cannot be rewound is copied there."""
    system_tokens: int = 0
    """The tokens of the system prompt."""
    owner: CacheOwner = SOLE_OWNER

    sampler: Choose | None = None
    """What `choose` does to logits, with no other effect. Only with it may tokens be guessed."""
    finish_reason: str | None = None
    """`stop`, `length` or `cancelled`. Setting it from outside ends the request."""
    error: Exception | None = None
    """What ended it, if it failed. Its `finish_reason` is then `cancelled`."""
    isolated: bool = False
    """Whether it was in a batch that failed, and so runs alone until it has its next token."""
    paused: bool = False
    """Set from outside, while nobody takes its tokens."""
    cached_tokens: int = 0
    computed_tokens: int = 0
    scheduled_tokens: int = 0
    """The tokens that are computed, or in a batch that is under way."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    """Tokens that were guessed and checked, and those of them that were right."""
    sequence: int = -1
    kv_usage: KVUsage = field(default_factory=KVUsage)

    def __post_init__(self, prompt: Sequence[int]) -> None:
        self.prompt_tokens, self.tokens = len(prompt), array("i", prompt)
        """The prompt, which grows by each token that is chosen."""
        self.decode_start = len(prompt)
        """Where the decode phase begins."""

    def fail(self, error: Exception) -> None:
        self.error, self.finish_reason = error, "cancelled"

    @property
    def reusable_tokens(self) -> int:
        """The length of the prompt, but for the tokens at its end whose outputs are needed."""
        return self.prompt_tokens - (1 if self.states_out is None else len(self.states_out))

    @property
    def remaining_tokens(self) -> int:
        """The tokens to compute before the next can be chosen."""
        return len(self.tokens) - self.computed_tokens
