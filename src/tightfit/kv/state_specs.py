"""The kinds of state that a layer can keep for a sequence. A layer declares its own, and the cache follows them."""

from dataclasses import dataclass

from tightfit.kv.eviction import pages_for
from tightfit.ops import Entries, Heads


@dataclass(frozen=True)
class FullAttentionSpec:
    """The keys and values of every token."""

    heads: Heads


@dataclass(frozen=True)
class SlidingWindowSpec:
    """The keys and values of the last `heads.window` tokens."""

    heads: Heads

    @property
    def pages(self) -> int:
        """The pages that the tokens of one page see, which are all that a sequence has to keep."""
        return 1 + pages_for(self.heads.window - 1)


@dataclass(frozen=True)
class SharedAttentionSpec:
    """The keys and values of every token, which are the same in all the layers that have this `key`.

    Each of those layers supplies them, and the first to run a batch stores them. So any range of layers can run alone.
    They stay exact, since a later layer must find the pages as the first one saw them.
    """

    heads: Heads
    key: str


@dataclass(frozen=True)
class EntriesSpec:
    """One exact vector for each `entries.ratio` tokens: an indexer's keys, or compressed keys and values.

    A page covers 64 tokens, like any other, and has the entries of the groups that end in it.
    """

    entries: Entries

    @property
    def heads(self) -> Heads:
        """A single head with no values, which is what its pages are to the cache."""
        dim = self.entries.dim
        return Heads(queries=1, kv=1, dim=dim, scale=1.0, window=0, frequencies=[], amplitude=1.0, latent=dim)


@dataclass(frozen=True)
class RecurrentSpec:
    """A state whose size does not grow with the sequence."""

    bytes: int


EncodableSpec = FullAttentionSpec | SlidingWindowSpec
"""The state that `--kv` and `--kv-limit` apply to."""
AttentionSpec = EncodableSpec | SharedAttentionSpec | EntriesSpec
"""The state that is kept in pages."""
StateSpec = AttentionSpec | RecurrentSpec


def attention_spec(heads: Heads, *, shared_as: str | None = None) -> AttentionSpec:
    """Returns the state of an attention layer. Layers that are `shared_as` one key have the same keys and values.

    A sliding layer keeps its own few pages even then, because it frees them before the next layer runs.
    """
    if heads.window:
        return SlidingWindowSpec(heads)
    return SharedAttentionSpec(heads, shared_as) if shared_as else FullAttentionSpec(heads)
