"""Which scales and offsets each type's encoder tries. `Trial` in csrc/encoder_kernels.h says how they are reached."""

from itertools import product
from typing import NamedTuple

from tightfit.ops._native import BlockTrial, EncodingSearch, Origin, Trial


class Search(NamedTuple):
    """A lattice of trials around each group's covering scale, then finer ones around the best, for each block scale."""

    share: float
    """Of the covering scale, at the lattice's center."""
    scales: int
    scale_step: float
    both_signs: bool = False
    shifts: int = 1
    shift_step: float = 0
    refinements: int = 0
    """How many times 8 more trials are made around the best, each time with shorter steps."""
    block_shares: tuple[float, ...] = (1,)
    """Of the block's covering scale. The whole block is encoded once for each."""
    minimum_share: float = 1
    """A block's minimum is tried at this times each of `block_shares`."""
    neighbors: int = 0
    """How many of a grid's entries are compared for each vector."""

    def quick(self) -> "Search":
        """Returns a coarser search of only as many trials as the kernels make at once: 8, or 2 on a grid."""
        shifts = min(2, self.shifts)
        signs = 2 if self.both_signs else 1
        return self._replace(
            scales=2 if self.neighbors else 8 // (shifts * signs),
            scale_step=2 * self.scale_step,
            shifts=shifts,
            shift_step=2 * self.shift_step,
            refinements=0,
            block_shares=self.block_shares[:1],
        )

    def native(self) -> EncodingSearch:
        origins = (Origin.covering, Origin.mirrored) if self.both_signs else (Origin.covering,)
        trials = [
            Trial(origin, self.share, scale_steps, self.scale_step, shift_steps, self.shift_step)
            for origin, scale_steps, shift_steps in product(origins, _centered(self.scales), _centered(self.shifts))
        ]
        if self.shifts > 1:
            around = [(scale, shift) for scale, shift in product((-1, 0, 1), repeat=2) if scale or shift]
            shrinkage = 2
        else:
            around = [(scale, 0) for scale in range(-4, 5) if scale]
            shrinkage = 5
        for refinement in range(1, self.refinements + 1):
            fraction = shrinkage**-refinement
            trials += [
                Trial(Origin.best, 1, scale_steps, fraction * self.scale_step, shift_steps, fraction * self.shift_step)
                for scale_steps, shift_steps in around
            ]
        block_trials = [BlockTrial(share, share * self.minimum_share) for share in self.block_shares]
        return EncodingSearch(trials, block_trials, neighbors=self.neighbors)


def _centered(count: int) -> list[float]:
    return [index - (count - 1) / 2 for index in range(count)]


# These were tuned for GPTQ's loss on matrices of granite-3.1-1b-a400m. Several times as many trials gain 1 to 2%.
_Q4_1 = Search(share=1, scales=8, scale_step=0.025, shifts=6, shift_step=0.17, refinements=2)
_Q5_1 = _Q4_1._replace(scale_step=0.017)
_IQ3 = Search(share=0.95, scales=7, scale_step=0.06, block_shares=(1, 1.08), neighbors=8)
_IQ2 = Search(share=0.82, scales=7, scale_step=0.08, block_shares=(0.9, 1), neighbors=8)
SEARCHES = {
    "Q8_0": Search(share=1.035, scales=32, scale_step=0.0025),
    "Q4_0": Search(share=0.98, scales=16, scale_step=0.02, both_signs=True, refinements=1),
    "Q4_1": _Q4_1,
    "Q5_0": Search(share=1.02, scales=16, scale_step=0.012, both_signs=True, refinements=1),
    "Q5_1": _Q5_1,
    "Q2_K": Search(
        share=0.8,
        scales=6,
        scale_step=0.1,
        shifts=4,
        shift_step=0.15,
        refinements=1,
        block_shares=(0.8, 0.9),
        minimum_share=1.1,
    ),
    "Q3_K": Search(share=0.92, scales=16, scale_step=0.03, both_signs=True, block_shares=(0.95, 1.05)),
    "Q4_K": _Q4_1._replace(share=0.97, shift_step=0.14, refinements=1, block_shares=(1, 1.04), minimum_share=1.03),
    "Q5_K": _Q5_1._replace(scale_step=0.015, refinements=1, block_shares=(1.04,), minimum_share=1.08),
    "Q6_K": Search(share=1.06, scales=16, scale_step=0.01, both_signs=True, block_shares=(1.13,)),
    "IQ4_NL": Search(share=1.02, scales=12, scale_step=0.025, both_signs=True, refinements=1),
    "IQ4_XS": Search(share=1.02, scales=12, scale_step=0.025, both_signs=True, block_shares=(1.03, 1.1)),
    "IQ3_S": _IQ3,
    "IQ3_XXS": _IQ3,
    "IQ2_S": _IQ2,
    "IQ2_XS": _IQ2,
    "IQ2_XXS": _IQ2,
}
