"""The weights that have memory of their own in an arena. They give it up when it is lent, and are read back later."""

from collections.abc import Sequence

from tightfit.memory.expert_cache import ExpertCache, ExpertSource
from tightfit.memory.layer_weights import StoredWeights
from tightfit.memory.weight_streamer import WeightStreamer


class ResidentWeights:
    """Keeps the embedding, the experts and the dense weights above one address, and knows when all are in memory."""

    def __init__(
        self,
        *,
        start: int,
        embedding: WeightStreamer,
        experts: ExpertSource,
        dense: WeightStreamer,
        blocks: Sequence[StoredWeights],
        experts_need_host: bool,
        loads_all_experts: bool,
    ) -> None:
        """`start` is the lowest address of a weight, and `blocks` are the handles that use them.

        `experts_need_host` is False if there are none, or if a GPU fetches those that it misses by itself. With
        `loads_all_experts`, they are all read whenever none of their slots is lent.
        """
        self.start = start
        self.lent_below = 0
        self.version = 0
        """It rises whenever a graph that was recorded over these weights must no longer be replayed."""
        self.dense_needs_host = True
        """Whether a decode step may have to wait for the host to fetch a dense weight."""
        self.experts_need_host = experts_need_host
        """The same for an expert."""
        self._embedding = embedding
        self._experts = experts
        self._dense = dense
        self._blocks = blocks
        self._expert_cache = experts if loads_all_experts and isinstance(experts, ExpertCache) else None
        """The cache, if it can hold every expert."""
        self._is_loaded = False
        """Whether `load` has finished since the weights last lent or took back memory."""

    def lend(self, limit: int) -> None:
        """Gives up the arena below the address `limit`, and takes back what is above it."""
        limit = max(limit, self.start)
        if limit != self.lent_below:
            self.lent_below = limit
            self._apply_limit()

    def load(self) -> None:
        """Reads the embedding's resident rows, and the dense weights and the experts if they now all have memory.

        While dense weights stream, a batch reads the resident ones as it comes to them.
        """
        if self._is_loaded:
            return
        self._embedding.load_resident()
        if self.dense_needs_host and not self._dense.streams:
            self._dense.load_resident()
            self.dense_needs_host = False
        if self.experts_need_host and self._expert_cache and not self._expert_cache.lends_slots:
            self._expert_cache.load_all()
            self._forget_experts()
            self.experts_need_host = False
        self._is_loaded = True

    def begin_batch(self, tokens: int) -> None:
        if self._dense.failed:
            self._dense.reset()
        self._experts.begin_batch(tokens)

    def recover(self) -> None:
        """Puts right whatever a batch or a loan left half done, when it failed or was interrupted."""
        self._dense.reset()
        self._embedding.reset()
        self._experts.reset()
        self._apply_limit()

    def _apply_limit(self) -> None:
        self._is_loaded = False
        self._embedding.lend(self.lent_below)
        self._dense.lend(self.lent_below)
        self._experts.lend(self.lent_below)
        if not self.dense_needs_host and self._dense.streams:
            self.version += 1
            self.dense_needs_host = True
        if not self.experts_need_host and self._expert_cache and not self._expert_cache.holds_all:
            self._forget_experts()
            self.experts_need_host = True

    def _forget_experts(self) -> None:
        self.version += 1
        for block in self._blocks:
            block.forget_experts()
