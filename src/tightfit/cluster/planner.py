"""The client's memory planners for a model that runs on a cluster.

`ClusterPlanner` takes the place of `ArenaPlanner`, and `ClusterOfflinePlanner` that of `LocalOfflinePlanner`. Each
chooses a `SessionConfig`, from which `Placement` then plans every node.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from tightfit.cluster.membership import Membership
from tightfit.cluster.messages import FLOAT_BYTES, SessionConfig
from tightfit.cluster.pipeline_runner import PipelineRunner
from tightfit.cluster.placement import Placement, StageAssignment
from tightfit.errors import BudgetError
from tightfit.kv.cache_shape import CacheShape
from tightfit.kv.options import EXACT_KV, KVOptions
from tightfit.kv.paged_cache import KVCapacity
from tightfit.memory.plan import MemoryPlan
from tightfit.memory.planner import ArenaPlanner
from tightfit.memory.weight_map import WeightMap
from tightfit.memory.workload import SINGLE_USER, Reserve, Workload
from tightfit.platform.arena import ALIGNMENT
from tightfit.sizes import MB, MIB, round_up

_DENSE_CHUNK_TOKENS = 256
_MAX_CHUNK_TOKENS = 2048
_MAX_OFFLINE_BATCH_TOKENS = 2 * _MAX_CHUNK_TOKENS
_LOGITS_BYTES = 2 * MIB  # in a response, unless the running requests need more
_MIN_PIPELINE_DEPTH = 3  # that memory is planned for, since more machines may join
_HISTORY_BYTES_PER_TOKEN = 4  # in the client's `TokenHistory`


def _chunk_tokens(weight_map: WeightMap) -> int:
    """Returns the most tokens in a batch. A sparse MoE gets more, so that they share each expert that is read."""
    return min(_MAX_CHUNK_TOKENS, _DENSE_CHUNK_TOKENS * max(1, weight_map.sparsity // 4))


def _logit_rows(weight_map: WeightMap, vocab_size: int, workload: Workload) -> int:
    """Returns the most rows of logits in a response."""
    if not weight_map.has_head:
        return 0
    return max(workload.running, _LOGITS_BYTES // (FLOAT_BYTES * vocab_size))


def _config_from_plan(
    plan: MemoryPlan, *, chunk_tokens: int, logit_rows: int, positions: int | None, depth: int, kv: KVOptions
) -> SessionConfig:
    chunk_tokens = min(plan.context, chunk_tokens)
    return SessionConfig(
        context=plan.context,
        positions=positions,
        pages=plan.kv.pages,
        sequences=plan.sequences,
        chunk_tokens=chunk_tokens,
        max_logits=min(chunk_tokens, logit_rows),
        pipeline_depth=depth,
        stateless=False,
        kv=kv.arguments(),
    )


def min_client_config(weight_map: WeightMap, *, vocab_size: int, max_context: int) -> SessionConfig:
    """Returns what a client with default settings asks of nodes that have no memory to spare."""
    planner = ArenaPlanner(weight_map, EXACT_KV, overhead_bytes=0, vocab_size=vocab_size)
    return _config_from_plan(
        planner.plan(planner.minimum(max_context), max_context),
        chunk_tokens=_chunk_tokens(weight_map),
        logit_rows=_logit_rows(weight_map, vocab_size, SINGLE_USER),
        positions=None,
        depth=_MIN_PIPELINE_DEPTH,
        kv=EXACT_KV,
    )


@dataclass(frozen=True)
class ClusterModel:
    """A model, together with the nodes that will run it. It creates the planners and the runner."""

    membership: Membership
    weight_map: WeightMap
    vocab_size: int
    positions: int | None
    """The context that the user asked for, which some rotary embeddings depend on."""
    kv: KVOptions
    sticky_experts: float | None = None

    def planner(self, overhead: int, workload: Workload) -> "ClusterPlanner":
        """Returns the planner for generation. `overhead` is the client's bytes outside any arena."""
        return ClusterPlanner(self, overhead, workload)

    def offline_planner(self, floats_per_token: int, *, longest_sequence: int = 0) -> "ClusterOfflinePlanner":
        """Returns the planner for batches that keep no state. See `ClusterOfflinePlanner` for the arguments."""
        return ClusterOfflinePlanner(self, floats_per_token, longest_sequence=longest_sequence)

    @property
    def pipeline_depth(self) -> int:
        """The most batches that are in flight at once."""
        machines = {node.machine for node in self.membership.nodes}
        return max(_MIN_PIPELINE_DEPTH, len(machines))

    def single_sequence_config(
        self, *, context: int, pages: int, chunk_tokens: int, max_logits: int, stateless: bool
    ) -> SessionConfig:
        return SessionConfig(
            context=context,
            positions=self.positions,
            pages=pages,
            sequences=1,
            chunk_tokens=chunk_tokens,
            max_logits=max_logits,
            pipeline_depth=self.pipeline_depth,
            stateless=stateless,
            kv=self.kv.arguments(),
            sticky_experts=self.sticky_experts,
        )

    def assign_stages(self, config: SessionConfig) -> list[StageAssignment]:
        """Places the layers on the present nodes, without loading them."""
        return self._placement(config).assign(
            self.membership.nodes, fixed=self.membership.cluster_client.is_relay_chain
        )

    def load_runner(
        self, config: SessionConfig, capacity: KVCapacity, on_progress: Callable[[int], None] = lambda tokens: None
    ) -> PipelineRunner:
        """Has the nodes load the model, and returns a runner over them."""
        self.membership.refresh()
        for node in self.membership.nodes:
            minimum = round_up(node.opening_bytes, MB)
            if node.budget_bytes < minimum:
                self.assign_stages(config)  # if the others are too small as well, this names a budget for them all
                raise BudgetError(f"{node.name} needs --memory {minimum // MB}MB even to open the model.", minimum)
        return PipelineRunner(self.membership, self._placement(config), capacity=capacity, on_progress=on_progress)

    def in_flight_bytes(self, config: SessionConfig) -> int:
        """Returns the memory for messages in flight, in a process that handles the logits too."""
        return config.in_flight_bytes(self.weight_map.needs.state_width, self.vocab_size)

    def _placement(self, config: SessionConfig) -> Placement:
        return Placement(self.weight_map, self.vocab_size, config)


class _ClientPlan(MemoryPlan):
    """A client's plan. Its KV cache is that of all nodes together, but its memory is the client's alone."""

    @property
    def arena_bytes(self) -> int:
        return 0


class ClusterPlanner:
    """Plans generation on a cluster. It chooses the KV cache as if the nodes' memory were pooled."""

    def __init__(self, model: ClusterModel, overhead_bytes: int, workload: Workload) -> None:
        self._model = model
        self._draft_bytes = workload.draft_bytes
        history = Reserve(per_cached_token=_HISTORY_BYTES_PER_TOKEN)
        workload = workload._replace(set_aside=workload.set_aside.plus(history))
        self._pooled_planner = ArenaPlanner(
            model.weight_map, model.kv, overhead_bytes=overhead_bytes, vocab_size=model.vocab_size, workload=workload
        )
        self._chunk_tokens = max(_chunk_tokens(model.weight_map), workload.longest_unsplit)
        self._logit_rows = _logit_rows(model.weight_map, model.vocab_size, workload)
        self._pooled_budget = overhead_bytes + self._pooled_free_bytes()

    def minimum(self, context: int) -> int:
        """Returns the client's smallest budget."""
        return self.plan(budget=0, context=context).peak_bytes

    def plan(self, budget: int, context: int) -> MemoryPlan:
        """Returns the client's plan. It holds no weights, so its `budget` matters only to a draft model's KV cache."""
        pooled_budget = max(self._pooled_budget, self._pooled_planner.minimum(context))
        pooled = self._pooled_planner.plan(pooled_budget, context)
        loanable_bytes = pooled.loanable_bytes - pooled.draft_loan_bytes
        overhead_bytes = pooled.overhead_bytes + self._model.in_flight_bytes(self._session_config(pooled))
        draft_loan_bytes = 0
        if self._draft_bytes:
            draft = self._draft_bytes(pooled.kv.pages, pooled.sequences)
            free_bytes = (budget - overhead_bytes - loanable_bytes) // ALIGNMENT * ALIGNMENT
            draft_loan_bytes = max(draft.min_loan, min(draft.max_loan, free_bytes))
        loanable_bytes += draft_loan_bytes
        return _ClientPlan(
            context=context,
            chunk_tokens=min(context, self._chunk_tokens),
            overhead_bytes=overhead_bytes + loanable_bytes,
            kv=pooled.kv,
            heap_bytes=pooled.heap_bytes,
            max_heap_bytes=pooled.max_heap_bytes,
            recurrent_state_bytes=pooled.recurrent_state_bytes,
            is_elastic=False,
            idle_pages=pooled.idle_pages,
            running=pooled.running,
            loanable_bytes=loanable_bytes,
            task_loan_bytes=pooled.task_loan_bytes,
            draft_loan_bytes=draft_loan_bytes,
            scratch_bytes=0,
            staging_bytes=0,
            vector_bytes=0,
            repack_bytes=0,
        )

    def assign_stages(self, plan: MemoryPlan) -> list[StageAssignment]:
        """Places the layers for a plan, without loading them."""
        return self._model.assign_stages(self._session_config(plan))

    def load_runner(self, plan: MemoryPlan) -> PipelineRunner:
        """Has the nodes load the model as `plan` says, and returns a runner over them."""
        return self._model.load_runner(self._session_config(plan), plan.capacity)

    def _pooled_free_bytes(self) -> int:
        """Returns the memory for weights and KV cache that one machine would need to match all the nodes."""
        model = self._model
        weight_map = model.weight_map
        nodes = model.membership.nodes
        layer_count = len(weight_map.needs.layers)

        # The size of a message does not depend on the context or the cache.
        config = model.single_sequence_config(
            context=1, pages=1, chunk_tokens=self._chunk_tokens, max_logits=self._logit_rows, stateless=False
        )
        buffer_bytes = model.in_flight_bytes(config) + weight_map.scratch_bytes(self._chunk_tokens)
        free_bytes = [max(0, node.budget_bytes - node.overhead_bytes - buffer_bytes) for node in nodes]

        if model.membership.cluster_client.is_relay_chain:
            # A relay's layers cannot move, so the one with the least memory for each layer sets the limit.
            limits = []
            for node, free in zip(nodes, free_bytes, strict=True):
                start, stop = node.layers or (0, 0)
                limits.append(free * layer_count // max(1, stop - start))
            return min(limits)
        # A layer cannot be divided, so each boundary between nodes wastes up to one layer's bytes.
        wasted_bytes = (len(nodes) - 1) * (weight_map.dense_bytes + weight_map.expert_bytes) // layer_count
        return max(0, sum(free_bytes) - wasted_bytes)

    def _session_config(self, plan: MemoryPlan) -> SessionConfig:
        return _config_from_plan(
            plan,
            chunk_tokens=self._chunk_tokens,
            logit_rows=self._logit_rows,
            positions=self._model.positions,
            depth=self._model.pipeline_depth,
            kv=self._model.kv,
        )._replace(sticky_experts=self._model.sticky_experts)


class ClusterOfflinePlanner:
    """An `OfflinePlanner` that runs all of a model's layers on a cluster.

    In its methods, `budget` is the bytes that the client has for the job, and `tokens` is the size of a batch.
    """

    def __init__(self, model: ClusterModel, floats_per_token: int, *, longest_sequence: int) -> None:
        """The caller holds `floats_per_token` for each token of a batch.

        A sequence with a mask may have `longest_sequence` tokens, even if a batch has fewer.
        """
        self._model = model
        self._longest_sequence = longest_sequence
        self._caller_bytes_per_token = FLOAT_BYTES * floats_per_token
        self.sparsity = model.weight_map.sparsity

    def minimum(self, tokens: int) -> int:
        """Returns the client's smallest budget."""
        config = self._session_config(tokens)
        return self._model.in_flight_bytes(config) + config.pipeline_depth * tokens * self._caller_bytes_per_token

    def is_resident(self, budget: int, tokens: int) -> bool:
        """Returns whether every node keeps all its weights in memory."""
        return all(stage.plan.is_resident(stage.weight_map) for stage in self._assign_stages(tokens))

    def best_batch_size(self, budget: int, sizes: range) -> int:
        """Returns the smallest of `sizes` if the weights are then resident, and otherwise the largest that fits."""
        return sizes[0] if self.is_resident(budget, sizes[0]) else self.max_batch_size(budget, sizes)

    def max_batch_size(self, budget: int, sizes: range) -> int:
        """Returns the largest of `sizes` that keeps the weights resident.

        If they are streamed even with the smallest, a batch takes at most half of the nodes' spare memory.
        """
        can_be_resident = self.is_resident(budget, sizes[0])

        def is_too_large(tokens: int) -> bool:
            try:
                if self.minimum(tokens) > budget:
                    return True
                if can_be_resident:
                    return not self.is_resident(budget, tokens)
                self._assign_stages(2 * tokens)  # raises unless twice the batch would fit
                return False
            except BudgetError:
                return True

        allowed_count = bisect_left(sizes, _MAX_OFFLINE_BATCH_TOKENS + 1)
        sizes = sizes[: max(1, allowed_count)]
        fitting_count = bisect_left(sizes, True, key=is_too_large)
        return sizes[max(0, fitting_count - 1)]

    @contextmanager
    def load_runner(
        self, budget: int, tokens: int, advance: Callable[[int], None] = lambda tokens: None
    ) -> Iterator[PipelineRunner]:
        """Has the nodes load the model, and yields a runner. `advance` is told of the tokens that pass each layer."""
        config = self._session_config(tokens)
        capacity = self._model.assign_stages(config)[0].plan.capacity
        with closing(self._model.load_runner(config, capacity, on_progress=advance)) as runner:
            yield runner

    def _assign_stages(self, tokens: int) -> list[StageAssignment]:
        return self._model.assign_stages(self._session_config(tokens))

    def _session_config(self, tokens: int) -> SessionConfig:
        context = max(tokens, self._longest_sequence)
        pages = CacheShape(self._model.weight_map.needs.attention_specs, self._model.kv).min_pages(context, 1)
        return self._model.single_sequence_config(
            context=context, pages=pages, chunk_tokens=tokens, max_logits=0, stateless=True
        )
