"""LoRA for MLA's up-projection, where a checkpoint stores that as a key half and a value half.

The key half is transposed, so a term cannot be attached to it. Each term's A and B are weights of their own instead,
which follow each half in the order of their use.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tightfit import ops
from tightfit.formats.resolver import WeightResolver
from tightfit.formats.weight import Weight
from tightfit.memory.layer_needs import BlockNeeds, MatrixSpec
from tightfit.memory.row_reader import split_adapters


class LatentTerm(NamedTuple):
    """One adapter's term, scale * B A, for the whole up-projection."""

    a: Weight
    b: Weight
    scale: float


def is_halved(formats: WeightResolver, matrix: MatrixSpec) -> bool:
    """Returns whether the checkpoint stores this matrix as its two halves."""
    return len(matrix.fallback) == 2 and not formats.has(matrix.module)


def find_terms(formats: WeightResolver, block: BlockNeeds) -> list[LatentTerm]:
    """Returns the adapters' terms for a block's halved matrix, if it has one."""
    terms = []
    for linear in block.linears.values():
        matrix = linear[0]
        if not (formats.checkpoint.adapters and is_halved(formats, matrix)):
            continue
        adapted = formats.with_adapters(Weight(matrix.rows, matrix.columns, tables={}), matrix.module)
        _, *factors = (factor._replace(unsplittable=True) for factor in split_adapters(adapted))
        for (_, scale), a, b in zip(adapted.adapters, factors[::2], factors[1::2], strict=True):
            terms.append(LatentTerm(a=a, b=b, scale=scale))
    return terms


def in_order_of_use(halves: Sequence[Weight], terms: Sequence[LatentTerm]) -> list[Weight]:
    """Returns the halves with the terms' factors. Queries go through B and then A, and values through A and then B."""
    key_half, value_half = halves
    for_keys = [factor for term in terms for factor in (term.b, term.a)]
    for_values = [factor for term in terms for factor in (term.a, term.b)]
    return [key_half, *for_keys, value_half, *for_values]


def scratch_bytes(block: BlockNeeds, term: LatentTerm, tokens: int) -> int:
    """Returns the most that applying a term adds to the activations: each head's product with each factor."""
    assert block.heads
    rank = term.a.rows
    low_rank_bytes = ops.activation_bytes(tokens, block.heads.queries * rank)
    return low_rank_bytes + ops.matmul_bytes(tokens, rank, max(term.b.rows, term.a.columns))
