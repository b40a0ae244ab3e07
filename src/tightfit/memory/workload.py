"""What a plan must provide for, beside the model: how many requests, and what they take outside the arena."""

from collections.abc import Callable
from typing import NamedTuple

TEXT_BYTES_PER_TOKEN = 12
"""The most text, for each token of the context, that a plan has the memory to tokenize. Prose has about 4."""

MAX_LIMITED_CONTEXT = 1 << 22
"""The longest context with `--kv-limit`, in tokens."""


class Reserve(NamedTuple):
    """Memory outside the arena: a fixed size, and more for each token of the context and of the KV cache's capacity."""

    size: int = 0
    per_context_token: int = 0
    per_cached_token: int = 0
    by_context: tuple[Callable[[int], int], ...] = ()
    """Further parts that are not linear in the context. Each is a function from it to bytes."""

    def plus(self, other: "Reserve") -> "Reserve":
        return Reserve(
            size=self.size + other.size,
            per_context_token=self.per_context_token + other.per_context_token,
            per_cached_token=self.per_cached_token + other.per_cached_token,
            by_context=self.by_context + other.by_context,
        )

    def bytes(self, *, context: int, cached_tokens: int) -> int:
        linear_bytes = self.size + context * self.per_context_token + cached_tokens * self.per_cached_token
        return linear_bytes + sum(part(context) for part in self.by_context)


class FixedAllocation(NamedTuple):
    """Sizes that a plan must have exactly, whatever its budget, such as those that all stages of a pipeline share."""

    pages: int
    sequences: int
    chunk_tokens: int


class DraftBytes(NamedTuple):
    """What speculative decoding takes from the model's budget."""

    fixed: int = 0
    min_loan: int = 0
    """For a draft model's scratch, and the least KV cache that works."""
    max_loan: int = 0
    """The same, with none of its KV cache spilled."""


class Workload(NamedTuple):
    """How many requests a plan is for, and what they and their server take outside the arena."""

    running: int = 4
    """The most requests in one batch."""
    sequences: int = 4
    """The most sequences to keep, counting cached prefixes."""
    serving: bool = False
    """Whether the KV cache should hold more than one context. Requests share reads only if they fit in it together."""
    is_bulk: bool = False
    """Whether only the throughput of all requests counts. Their KV pages may then displace all the weights, so the
    caller must admit no more of them than pays."""
    longest_unsplit: int = 0
    """For an encoder: the length of its longest prompt, which one batch must hold."""
    reserves_own_text: bool = False
    """Whether the caller has memory of its own for its prompts' texts. A server always has."""
    set_aside: Reserve = Reserve()
    """What the arena never gets."""
    loanable: Reserve = Reserve()
    """What the arena gives back while it is borrowed from `MemoryLoans`."""
    for_tasks: Reserve = Reserve()
    """What the engine may borrow for its tasks, on top of that."""
    allocation: FixedAllocation | None = None
    """For a runner whose requests are scheduled elsewhere, such as a stage of a pipeline."""
    draft_bytes: Callable[[int, int], DraftBytes] | None = None
    """Returns what a draft takes, given the pages and the sequences of this model's KV cache."""
    longest_masked: int = 0
    """For a stateless plan: the most tokens in a sequence with a mask, which may be more than a batch has."""


SINGLE_USER = Workload()
