"""One model under evaluation. Its layers and its head run apart, with the hidden states waiting on disk between."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tightfit.config import EngineConfig
from tightfit.engine.loader import Hardware, open_model_on
from tightfit.kv.options import EXACT_KV, KVOptions
from tightfit.memory.weight_map import WeightMap
from tightfit.models.registry import other_task
from tightfit.runtime.batch import Batch, Runner, Segment, run_pipelined
from tightfit.runtime.model_runner import ModelRunner
from tightfit.runtime.offline_runner import OfflinePlanner, OfflineRunner

if TYPE_CHECKING:
    from tightfit.cluster.client import ClusterClient


class EvaluatedModel:
    def __init__(
        self, config: EngineConfig, hardware: Hardware, *, chunk_tokens: int, kv: KVOptions = EXACT_KV
    ) -> None:
        self._kv = kv
        self.positions = min(chunk_tokens, kv.limit.tokens) if kv.limit else chunk_tokens
        self.spec = spec = open_model_on(config, hardware, positions=self.positions)
        self.name, self.decoder, self.checkpoint = spec.name, spec.decoder, spec.checkpoint
        self._formats, self._device, self._layers = spec.resolver, spec.device, spec.layers
        self.has_head = spec.weight_map.has_head and not other_task(spec.checkpoint.config)

    def body(self, normed: bool, cluster_client: "ClusterClient | None") -> OfflinePlanner:
        decoder = self.decoder
        if cluster_client is None:
            return self._part(self._layers, normed, decoder.hidden_size, 0)
        from tightfit.cluster.membership import Membership
        from tightfit.cluster.planner import ClusterModel

        weight_map = WeightMap(decoder.needs(self._layers, logits=False), self._formats)
        return ClusterModel(
            Membership(cluster_client, self.spec.base_checkpoint),
            weight_map,
            decoder.vocab_size,
            self.positions,
            self._kv,
        ).part(decoder.hidden_size)

    def head(self, beside: int = 0) -> OfflineRunner:
        """`beside` is what another takes of the card meanwhile."""
        end = len(self._layers)
        return self._part(range(end, end), True, self.decoder.hidden_size + self.decoder.vocab_size, beside)

    def _part(self, layers: range, with_head: bool, output_width: int, beside: int) -> OfflineRunner:
        needs = self.decoder.needs(layers)
        weight_map = WeightMap(needs if with_head else replace(needs, head=None), self._formats)
        return OfflineRunner(
            self.decoder,
            layers,
            weight_map,
            self._device.beside(beside),
            output_width,
            kv=self._kv if layers else EXACT_KV,
        )


def write_states(
    runner: Runner, width: int, groups: Iterable[NDArray[np.int32]], scored: slice, normed: bool, out: BinaryIO
) -> None:
    """Runs each group of chunks as one batch, and appends the hidden states of their scored tokens."""

    def job(chunks: NDArray[np.int32]) -> tuple[Batch, Batch]:
        segments, ids = [Segment(None, 0, chunks.shape[1])] * len(chunks), chunks.ravel().tolist()
        finals = [(0, np.empty((chunks.size, width), np.float32))] if normed else []
        batch = Batch(segments, [False] * chunks.size, ids, want_hidden=not normed, final_states=finals)
        return batch, batch

    for batch, result in run_pipelined(runner, map(job, groups)):
        states = batch.final_states[0][1] if normed else result.hidden
        assert states is not None
        out.writelines(chunk[scored].data for chunk in states.reshape(len(batch.segments), -1, width))
        del batch, result, states  # before the next are made


def read_outputs(head: ModelRunner | None, states: BinaryIO, tokens: int, width: int) -> NDArray[np.float32]:
    """The next tokens' hidden states or, through a head, their logits."""
    hidden = np.frombuffer(states.read(4 * tokens * width), np.float32).reshape(tokens, width)
    return head.logits(hidden) if head else hidden
