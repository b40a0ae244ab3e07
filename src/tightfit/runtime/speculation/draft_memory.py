"""The memory of a draft model's weights, which goes to the model's streamed weights while the draft stands aside.

Taking it back means loading the draft again, and nobody knows for how long the draft will be of use. So the memory
changes hands once waiting has cost as much as the change will, which is never much worse than the best choice.
"""

import time

from tightfit.memory.weight_store import WeightStore
from tightfit.platform import process


class DraftMemory:
    """Moves `shared_bytes` between a draft model's store and its target's. The draft has them first."""

    def __init__(
        self, *, draft: WeightStore, target: WeightStore, shared_bytes: int, slowdown: float, load_seconds: float
    ) -> None:
        """`slowdown` is the share of a step's time that the target loses without that memory."""
        self._draft = draft
        self._target = target
        self._shared_bytes = shared_bytes
        self._slowdown = slowdown
        self._load_seconds = load_seconds
        self._draft_has_memory = True
        self._lost_seconds = 0.0
        """What it has cost so far that the wrong one of the two has the memory."""

    def claim(self, *, gain_seconds: float) -> bool:
        """Returns whether the draft can run in this step, in which it is expected to save `gain_seconds`."""
        if not self._draft_has_memory:
            self._lost_seconds += gain_seconds
            if self._lost_seconds < self._load_seconds:
                return False
            self._give_to_draft()
        self._lost_seconds = 0.0
        return True

    def record_idle(self, *, step_seconds: float, reliability: float) -> None:
        """Notes a step that has no use for the draft. One that is seldom right will seldom be loaded again."""
        if self._draft_has_memory:
            self._lost_seconds += self._slowdown * step_seconds
            if self._lost_seconds > min(1, reliability) * self._load_seconds:
                self._give_to_target()

    # Each store lets go before the other takes, and the draft counts as having its memory only if it surely has. So a
    # move that is cut short breaks no budget, and the next one puts it right.

    def _give_to_target(self) -> None:
        self._draft_has_memory = False
        self._lost_seconds = 0.0
        self._draft.withhold(self._shared_bytes)
        self._target.withhold(0)

    def _give_to_draft(self) -> None:
        began = time.perf_counter()
        self._target.withhold(self._shared_bytes)
        self._draft.withhold(0)
        process.return_freed_memory()  # that of rounding, which the logits now need
        self._load_seconds = time.perf_counter() - began
        self._draft_has_memory = True
