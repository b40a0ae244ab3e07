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
    mirrored: int = 0
    """How many scales of the other sign."""
    shifts: int = 1
    shift_step: float = 0
    refinements: int = 0
    """How many times 8 more trials are made around the best, each time with shorter steps."""
    block_shares: tuple[float, ...] = (1,)
    minimum_share: float = 1
    """A block's minimum is tried at this times each of `block_shares`."""
    neighbors: int = 0
    rms_share: float = 0

    def native(self) -> EncodingSearch:
        trials = [
            Trial(origin, share, scale_steps, self.scale_step, shift_steps, self.shift_step)
            for origin, share, count in (
                (Origin.covering, self.share, self.scales),
                (Origin.mirrored, self.share, self.mirrored),
            )
            for scale_steps, shift_steps in product(_centered(count), _centered(self.shifts))
        ]
        if self.shifts > 1:
            around = [steps for steps in product((-1, 0, 1), repeat=2) if any(steps)]
            shrinkage = 2
        else:
            around = [(steps, 0) for steps in range(-4, 5) if steps]
            shrinkage = 5
        for refinement in range(1, self.refinements + 1):
            fraction = shrinkage**-refinement
            trials += [
                Trial(Origin.best, 1, scale_steps, fraction * self.scale_step, shift_steps, fraction * self.shift_step)
                for scale_steps, shift_steps in around
            ]
        block_trials = [BlockTrial(share, share * self.minimum_share) for share in self.block_shares]
        return EncodingSearch(trials, block_trials, neighbors=self.neighbors, rms_share=self.rms_share)


def _centered(count: int) -> list[float]:
    return [index - (count - 1) / 2 for index in range(count)]


THOROUGH = {
    "Q8_0": Search(share=1.025, scales=16, scale_step=0.004),
    "Q4_0": Search(share=0.98, scales=16, scale_step=0.02, mirrored=8, refinements=1),
    "Q4_1": Search(share=0.96, scales=8, scale_step=0.025, shifts=6, shift_step=0.17, refinements=2),
    "Q5_0": Search(share=1.02, scales=16, scale_step=0.012, mirrored=8, refinements=1),
    "Q5_1": Search(share=1, scales=8, scale_step=0.015, shifts=6, shift_step=0.17, refinements=2),
    "Q2_K": Search(
        share=0.8, scales=6, scale_step=0.08, shifts=4, shift_step=0.15, refinements=1, block_shares=(0.8, 0.9)
    ),
    "Q3_K": Search(share=0.95, scales=12, scale_step=0.04, mirrored=12, block_shares=(0.95, 1.05)),
    "Q4_K": Search(share=0.97, scales=8, scale_step=0.025, shifts=6, shift_step=0.17, refinements=1),
    "Q5_K": Search(share=1, scales=8, scale_step=0.015, shifts=6, shift_step=0.17, refinements=1),
    "Q6_K": Search(share=1.06, scales=16, scale_step=0.01, mirrored=16, block_shares=(1.05,)),
    "IQ4_NL": Search(share=1.02, scales=12, scale_step=0.025, mirrored=12, refinements=1),
    "IQ4_XS": Search(share=1.02, scales=8, scale_step=0.03, mirrored=8, block_shares=(1, 1.06, 1.12)),
    "IQ3_S": Search(share=1, scales=5, scale_step=0.06, block_shares=(1, 1.1), neighbors=8, rms_share=0.15),
    "IQ3_XXS": Search(share=1, scales=5, scale_step=0.06, block_shares=(1, 1.1), neighbors=8, rms_share=0.036),
    "IQ2_S": Search(share=0.9, scales=4, scale_step=0.08, block_shares=(0.9,), neighbors=16, rms_share=0.05),
    "IQ2_XS": Search(share=0.9, scales=4, scale_step=0.08, block_shares=(0.9,), neighbors=16, rms_share=0.05),
    "IQ2_XXS": Search(share=0.9, scales=4, scale_step=0.08, block_shares=(0.9,), neighbors=16, rms_share=0.05),
}
QUICK = {
    type: search._replace(
        scales=2 if search.neighbors else 4,
        scale_step=search.scale_step * 2,
        mirrored=4 if search.mirrored else 0,
        shifts=min(2, search.shifts),
        shift_step=search.shift_step * 2,
        refinements=0,
        block_shares=search.block_shares[:1],
        neighbors=min(8, search.neighbors),
    )
    for type, search in THOROUGH.items()
}
