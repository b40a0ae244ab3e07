"""The kinds of state that a layer can keep for a sequence. Each layer declares one, and the cache follows it."""

from dataclasses import dataclass

from tightfit.kv.eviction import pages_for
from tightfit.ops import Heads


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
class RecurrentSpec:
    """A state whose size does not grow with the sequence."""

    bytes: int


AttentionSpec = FullAttentionSpec | SlidingWindowSpec
StateSpec = AttentionSpec | RecurrentSpec


def attention_spec(heads: Heads) -> AttentionSpec:
    return SlidingWindowSpec(heads) if heads.window else FullAttentionSpec(heads)
