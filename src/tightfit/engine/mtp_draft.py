"""Opens a checkpoint's multi-token-prediction head for `--draft mtp`, and says how much memory it takes."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from typing import cast

from tightfit.engine.draft import UNLIMITED_BYTES, DraftSpec, with_unlimited_gpu
from tightfit.kv.eviction import pages_for
from tightfit.kv.options import EXACT_KV
from tightfit.memory.gpu_planner import planner_for
from tightfit.memory.loans import MemoryLoans
from tightfit.memory.plan import MemoryPlan
from tightfit.memory.weight_map import WeightMap
from tightfit.memory.workload import DraftBytes, FixedAllocation, Workload
from tightfit.runtime.batch import Runner
from tightfit.runtime.model_loader import ModelSpec
from tightfit.runtime.model_runner import ModelRunner
from tightfit.runtime.speculation import mtp_proposer
from tightfit.runtime.speculation.speculator import MAX_PROPOSED_NODES, Speculator
from tightfit.sizes import MB

_MAX_REQUESTS = MAX_PROPOSED_NODES
_RESIDENT_MARGIN_BYTES = 500 * MB  # for all that a process takes beside its weights
_LOGITS_COPIES = 2  # the head's logits, and the sampler's


class MtpDraftSpec(DraftSpec):
    """Speculative decoding by the checkpoint's own head, which is one more layer, in a runner of its own.

    The weights that each of its tokens uses are resident. So are its experts, if the `budget` holds the whole model,
    and otherwise they stream. It borrows the model's language-model head, unless that is on a cluster.
    """

    def __init__(self, target: ModelSpec, *, budget: int, on_cluster: bool) -> None:
        super().__init__(target)
        target.require_generation()
        self._decoder, weights = target.mtp_head()
        self._device = target.device
        self._has_own_head = on_cluster
        needs = self._decoder.needs(range(1), logits=on_cluster)
        self._weight_map = weight_map = WeightMap(needs, weights, is_part=True)

        held_maps = [weight_map] if on_cluster else [weight_map, target.weight_map]
        all_bytes = sum(each.dense_bytes + each.expert_bytes for each in held_maps)
        self._holds_experts = budget >= all_bytes + _RESIDENT_MARGIN_BYTES
        self.weight_bytes = weight_map.dense_bytes + (weight_map.expert_bytes if self._holds_experts else 0)
        self.thread_bytes = weight_map.thread_bytes
        self._plan = cache(self._make_plan)
        if host := self._plan(_MAX_REQUESTS).host:
            self.host_bytes += host.peak_bytes + self._proposer_bytes(_MAX_REQUESTS)

    def arena_bytes(self, pages: int, sequences: int) -> DraftBytes:
        requests = min(sequences, _MAX_REQUESTS)
        plan = self._plan(requests)
        if plan.host:
            return DraftBytes(fixed=self._logits_bytes + plan.arena_bytes)
        return DraftBytes(fixed=self._logits_bytes + plan.peak_bytes + self._proposer_bytes(requests))

    @contextmanager
    def load(self, target: Runner, target_plan: MemoryPlan, loans: MemoryLoans) -> Iterator[Speculator]:
        plan = self._plan(min(target_plan.sequences, _MAX_REQUESTS))
        runner = ModelRunner.load(self._decoder, range(1), weight_map=self._weight_map, plan=plan, device=self._device)
        with closing(runner):
            has_head = runner if self._has_own_head else cast(ModelRunner, target)
            proposer = mtp_proposer.MtpProposer(
                runner, hidden_size=self._decoder.hidden_size, head_logits=has_head.head_logits
            )
            yield Speculator(proposer, logit_rows=self.logit_rows, can_branch=False, watch=proposer.watch)

    def _proposer_bytes(self, requests: int) -> int:
        logits_bytes = 4 * self._decoder.vocab_size * (requests + _LOGITS_COPIES)
        return mtp_proposer.host_bytes(self._decoder.hidden_size, requests) + logits_bytes

    def _make_plan(self, requests: int) -> MemoryPlan:
        """Plans a runner that has all its memory from the start. Its KV cache is small, and never spills."""
        weight_map = self._weight_map
        context = mtp_proposer.WINDOW_TOKENS
        allocation = FixedAllocation(requests * pages_for(context), requests, mtp_proposer.CHUNK_TOKENS)
        planner = planner_for(
            with_unlimited_gpu(self._device),
            weight_map,
            EXACT_KV,
            overhead_bytes=0,
            vocab_size=0,
            remote=weight_map.formats.checkpoint.is_remote,
            workload=Workload(requests, allocation=allocation),
        )
        minimum = planner.minimum(context)
        if self._device.gpu:
            return planner.plan(minimum, context)
        unlimited = planner.plan(UNLIMITED_BYTES, context)
        budget = unlimited.peak_bytes - unlimited.embedding_bytes  # a token reads only its row of the embedding
        if not self._holds_experts and weight_map.experts:
            working_bytes = max(weight_map.slot_bytes.values()) * weight_map.experts_per_token
            budget = min(budget, budget - unlimited.slots.bytes + 2 * working_bytes)
        return planner.plan(max(minimum, budget), context)
