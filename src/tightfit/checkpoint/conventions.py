"""`Conventions`, the ways in which a checkpoint's tensors may differ from transformers' and still be the same model."""

from typing import NamedTuple

from tightfit.checkpoint.config import Config

CONVENTIONS_KEY = "tensor_conventions"
"""The section of a config that holds them. A container's reader adds it, and no config.json has it."""


class Conventions(NamedTuple):
    """How a converter rearranged a model's tensors. The defaults are transformers' conventions.

    Matrices are used where they lie, so the layers follow the order in which they are stored.
    """

    adjacent_rope_pairs: bool = False
    """Within each query and key head, the rows of a rotated pair are neighbours, instead of one in each half."""
    tiled_value_heads: bool = False
    """Gated DeltaNet's value heads cycle through the key heads, instead of being grouped by them."""
    norms_include_one: bool = False
    """A norm that scales by 1 + w is stored as that sum."""
    exponentiated_decay: bool = False
    """A recurrent layer's `A_log` is stored as -exp(A_log)."""
    split_projections: bool = False
    """A projection that the publisher fuses from several is stored as those, each with its rows in their own order."""
    residual_queries_include_norms: bool = False
    """The query of an attention residual has been multiplied by its norm's weight, which is not stored."""

    @classmethod
    def of(cls, config: Config) -> "Conventions":
        section = config.section(CONVENTIONS_KEY)
        return cls(**{name: section.flag(name) for name in cls._fields})
