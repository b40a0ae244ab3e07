"""One model under evaluation.

Its backbone (the layers) and its language-model head run separately, and the hidden states wait on disk in between.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from tightfit.config import EngineConfig
from tightfit.engine.loader import Hardware, join_cluster, open_model_on
from tightfit.kv.options import EXACT_KV, KVOptions
from tightfit.memory.weight_map import WeightMap
from tightfit.models.registry import non_generative_architecture
from tightfit.runtime.batch import Batch, Runner, Segment, run_pipelined
from tightfit.runtime.offline_batch_planner import LocalOfflinePlanner, OfflinePlanner

FLOAT_BYTES = 4


class EvaluatedModel:
    """A model that is opened for evaluation, and can plan its backbone and its head separately."""

    def __init__(
        self, config: EngineConfig, hardware: Hardware, *, chunk_tokens: int, kv: KVOptions = EXACT_KV
    ) -> None:
        # With a KV limit, positions count within the cache.
        positions = min(chunk_tokens, kv.limit.tokens) if kv.limit else chunk_tokens
        self.spec = open_model_on(config, hardware, positions=positions)
        self.has_head = self.spec.weight_map.has_head and not non_generative_architecture(self.spec.checkpoint.config)
        self._kv = kv

    def plan_backbone(self, hardware: Hardware, *, with_final_norm: bool) -> OfflinePlanner:
        """Returns the planner for all the layers, which run on the hardware's cluster if it has one."""
        spec = self.spec
        state_width = spec.decoder.state_width
        membership = join_cluster(spec, hardware)
        if membership is None:
            return self._plan_locally(spec.layers, with_head=with_final_norm, floats_per_token=state_width)
        from tightfit.cluster.planner import ClusterModel

        weight_map = WeightMap(spec.decoder.needs(spec.layers, logits=False), spec.resolver)
        cluster_model = ClusterModel(
            membership, weight_map, spec.decoder.vocab_size, spec.positions, self._kv, spec.sticky_experts
        )
        return cluster_model.offline_planner(state_width)

    def plan_head(self, *, reserved_gpu_bytes: int = 0) -> LocalOfflinePlanner:
        """Returns the planner for the final norm and the head. Another head may take `reserved_gpu_bytes` meanwhile."""
        decoder = self.spec.decoder
        end = len(decoder.layers)
        return self._plan_locally(
            range(end, end),
            with_head=True,
            floats_per_token=decoder.hidden_size + decoder.state_width + decoder.vocab_size,
            reserved_gpu_bytes=reserved_gpu_bytes,
        )

    def _plan_locally(
        self, layers: range, *, with_head: bool, floats_per_token: int, reserved_gpu_bytes: int = 0
    ) -> LocalOfflinePlanner:
        """Returns the planner for some layers in this process. The caller holds `floats_per_token` outside it."""
        spec = self.spec
        needs = spec.decoder.needs(layers)
        if not with_head:
            needs = replace(needs, head=None)
        weight_map = WeightMap(needs, spec.resolver)
        device = spec.device.with_reserved(reserved_gpu_bytes)
        kv = self._kv if layers else EXACT_KV
        return LocalOfflinePlanner(spec.decoder, layers, weight_map, device, floats_per_token, kv=kv)


def write_states(
    runner: Runner,
    chunk_groups: Iterable[NDArray[np.int32]],
    out: BinaryIO,
    *,
    hidden_size: int,
    scored: slice,
    with_final_norm: bool,
    decode: bool,
) -> None:
    """Runs each group of chunks as one batch, and appends the hidden states of each chunk's `scored` tokens.

    Any columns that the model carries between its layers are left out, since the head does not read them.
    With `decode`, the tokens are computed as an answer's are, and otherwise as a prompt's.
    """

    def keyed_batch(chunks: NDArray[np.int32]) -> tuple[Batch, Batch]:
        """Returns the batch as its own key, so that `run_pipelined` hands it back with its result."""
        chunk_count, chunk_tokens = chunks.shape
        final_states = [(0, np.empty((chunks.size, hidden_size), np.float32))] if with_final_norm else []
        batch = Batch(
            [Segment(sequence=None, position=0, tokens=chunk_tokens)] * chunk_count,
            decode=[decode] * chunks.size,
            token_ids=chunks.ravel().tolist(),
            want_hidden=not with_final_norm,
            final_states=final_states,
        )
        return batch, batch

    for batch, result in run_pipelined(runner, map(keyed_batch, chunk_groups)):
        states = batch.final_states[0][1] if with_final_norm else result.hidden
        assert states is not None
        by_chunk = states.reshape(len(batch.segments), -1, states.shape[1])
        out.writelines(np.ascontiguousarray(chunk[scored, :hidden_size]).data for chunk in by_chunk)
        del batch, result, states, by_chunk  # free them before the next batch's are allocated


def read_states(file: BinaryIO, *, tokens: int, hidden_size: int) -> NDArray[np.float32]:
    """Reads the next hidden states [tokens, hidden_size] that `write_states` wrote."""
    data = file.read(FLOAT_BYTES * tokens * hidden_size)
    return np.frombuffer(data, np.float32).reshape(tokens, hidden_size)
