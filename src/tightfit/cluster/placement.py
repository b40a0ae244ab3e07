"""Decides which node runs which layers: a pure function of the model, the workload, and the nodes' memory and speed."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from math import inf
from typing import NamedTuple

from tightfit.cluster.messages import NodeInfo, SessionConfig
from tightfit.errors import BudgetError, TightfitError
from tightfit.kv.options import KVOptions
from tightfit.memory.cost_model import Bandwidth, token_seconds
from tightfit.memory.plan import MemoryPlan
from tightfit.memory.planner import ArenaPlanner
from tightfit.memory.weight_map import WeightMap
from tightfit.memory.workload import FixedAllocation, Workload
from tightfit.sizes import MB, format_size, round_up

_BISECTION_STEPS = 16
_MAX_BUDGET_MB = 1 << 24  # where the search for a budget that works ends


def format_layers(layers: range) -> str:
    """Formats a range of layers as `--layers` takes it: the first and the last, as in 31-45."""
    return f"{layers.start}-{layers.stop - 1}"


def parse_layers(text: str) -> range:
    """Parses the value of `--layers`: one layer, or the first and the last."""
    match = re.fullmatch(r"\s*([0-9]{1,6})\s*(?:[-\u2013]\s*([0-9]{1,6})\s*)?", text)
    if match:
        first = int(match[1])
        last = int(match[2] or match[1])
        if first <= last:
            return range(first, last + 1)
    raise TightfitError(f"--layers takes the first and the last, as in 31-45, and not {text!r:.40}.")


class StageAssignment(NamedTuple):
    """One stage of the pipeline: a node, its layers, and the plan for its memory."""

    node: NodeInfo
    layers: range
    weight_map: WeightMap
    """The weights of these layers alone."""
    plan: MemoryPlan

    @property
    def seconds_per_token(self) -> float:
        """The estimated time that this stage takes to decode one token."""
        return token_seconds(self.weight_map, self.plan, Bandwidth(*self.node.bandwidth))


class _StageCost(NamedTuple):
    """What it costs one node to run one range of layers."""

    seconds_per_token: float
    """Infinite if the layers do not fit its budget."""
    is_resident: bool


class Placement:
    """Divides one model's layers among nodes, and plans each node's memory."""

    def __init__(self, weight_map: WeightMap, vocab_size: int, config: SessionConfig) -> None:
        """`weight_map` is that of the whole model."""
        self.config = config
        self.layer_count = len(weight_map.needs.layers)
        self.max_response_bytes = config.max_message_bytes(weight_map.needs.state_width, vocab_size)
        self._weight_map = weight_map
        self._weights_for = cache(weight_map.for_layers)
        self._vocab_size = vocab_size
        self._kv = KVOptions.parse(*config.kv)

    def assign(self, nodes: Sequence[NodeInfo], *, fixed: bool) -> list[StageAssignment]:
        """Returns the pipeline's stages, in order. If `fixed`, the nodes are relays, and keep their own layers."""
        return self._assign_fixed(nodes) if fixed else self._assign_balanced(nodes)

    def plan_stage(self, node: NodeInfo, layers: range) -> StageAssignment:
        """Plans a node's memory for these layers, or refuses its budget with one that works."""
        planner = self._arena_planner(node, layers)
        minimum = self._min_budget(node, planner)
        if node.budget_bytes < minimum:
            minimum += node.tolerance_bytes
            flags = f"--memory {minimum // MB}MB"
            if node.json_tokens:
                # A relay's default context grows with its budget, so the figure holds only for its present context.
                flags += f" --context {node.json_tokens}"
            raise BudgetError(
                f"A budget of {format_size(node.budget_bytes)} is too small for layers {format_layers(layers)}, with a "
                f"context of {self.config.context:,} tokens. The smallest that works is {flags}.",
                minimum,
            )
        plan = planner.plan(node.budget_bytes, self.config.context)
        return StageAssignment(node, layers, weight_map=self._weights_for(layers), plan=plan)

    def min_budget(self, node: NodeInfo, layers: range) -> int:
        """Returns the smallest budget in which this node runs these layers."""
        return self._min_budget(node, self._arena_planner(node, layers))

    def _assign_fixed(self, nodes: Sequence[NodeInfo]) -> list[StageAssignment]:
        """Checks that a chain of relays runs each layer once. One error names every budget that is too small."""
        stages = []
        refusals = []
        next_layer = 0
        previous_name = None
        for node in nodes:
            layers = range(*node.layers) if node.layers else range(0)
            if layers.start != next_layer:
                fault = "a gap" if layers.start > next_layer else "an overlap"
                before = f"{previous_name} ends with layer {next_layer - 1}" if previous_name else "it is the first"
                raise TightfitError(
                    f"The chain has {fault}: {node.name} has layers {format_layers(layers)}, and {before}."
                )
            try:
                stages.append(self.plan_stage(node, layers))
            except BudgetError as error:
                refusals.append(BudgetError(f"{node.name}: {error}", error.minimum_bytes))
            next_layer = layers.stop
            previous_name = node.name
        if next_layer < self.layer_count:
            missing = format_layers(range(next_layer, self.layer_count))
            raise TightfitError(
                f"The chain has a gap: no node has layers {missing}, since {previous_name} has no --next."
            )
        if refusals:
            raise BudgetError(" ".join(map(str, refusals)), max(refusal.minimum_bytes for refusal in refusals))
        return stages

    def _assign_balanced(self, nodes: Sequence[NodeInfo]) -> list[StageAssignment]:
        """Makes the slowest stage as quick as it can be, with all weights resident if any partition allows that.

        The largest budget comes last, since the last node has the language-model head too.
        """
        nodes = sorted(nodes, key=lambda node: (node.budget_bytes, node.name))
        nodes = nodes[-self.layer_count :]  # at most one node for each layer

        @cache
        def cost_of(node_index: int, layers: range) -> _StageCost:
            try:
                stage = self.plan_stage(nodes[node_index], layers)
            except BudgetError:
                return _StageCost(inf, is_resident=False)
            return _StageCost(stage.seconds_per_token, is_resident=stage.plan.is_resident(stage.weight_map))

        def partition_within(max_seconds: float, *, must_be_resident: bool) -> list[range] | None:
            def accepts(node_index: int, layers: range) -> bool:
                cost = cost_of(node_index, layers)
                return cost.seconds_per_token < max_seconds and (cost.is_resident or not must_be_resident)

            return self._partition(len(nodes), accepts)

        can_be_resident = partition_within(inf, must_be_resident=True) is not None
        best = partition_within(inf, must_be_resident=can_be_resident)
        if not best:
            raise self._too_small_error(nodes)

        # Bisect on the time of the slowest stage.
        low = 0.0
        high = max(cost_of(index, layers).seconds_per_token for index, layers in enumerate(best) if layers)
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            quicker = partition_within(middle, must_be_resident=can_be_resident)
            if quicker:
                best = quicker
                high = middle
            else:
                low = middle
        return [self.plan_stage(node, layers) for node, layers in zip(nodes, best, strict=True) if layers]

    def _partition(self, node_count: int, accepts: Callable[[int, range], bool]) -> list[range] | None:
        """Returns each node's layers, or None if some are left over.

        From the last node back, each takes as many layers as it `accepts`. At first each leaves one layer for every
        node before it, so that all are used. If that fails, nodes may be left with none.
        """
        for reserved_per_node in (1, 0):
            ranges = []
            stop = self.layer_count
            for node_index in reversed(range(node_count)):
                lowest_start = min(stop, reserved_per_node * node_index)
                layers = _longest_suffix(range(lowest_start, stop), partial(accepts, node_index))
                ranges.append(layers)
                stop = layers.start
            if stop == 0:
                return ranges[::-1]
        return None

    def _too_small_error(self, nodes: Sequence[NodeInfo]) -> BudgetError:
        """Returns the refusal that names the smallest budget that works if every node has it."""

        def is_enough(megabytes: int) -> bool:
            def accepts(node_index: int, layers: range) -> bool:
                node = nodes[node_index]
                return self.min_budget(node, layers) + node.tolerance_bytes <= megabytes * MB

            return self._partition(len(nodes), accepts) is not None

        min_megabytes = bisect_left(range(_MAX_BUDGET_MB), True, key=is_enough)
        budgets = []
        for size, count in Counter(node.budget_bytes for node in nodes).items():
            budgets.append(f"{count} x {format_size(size)}" if count > 1 else format_size(size))
        return BudgetError(
            f"The workers' budgets ({', '.join(budgets)}) are too small, with a context of {self.config.context:,} "
            f"tokens. The smallest that works for each is --memory {min_megabytes}MB.",
            min_megabytes * MB,
        )

    def _min_budget(self, node: NodeInfo, planner: ArenaPlanner) -> int:
        return round_up(max(node.opening_bytes, planner.minimum(self.config.context)), MB)

    def _arena_planner(self, node: NodeInfo, layers: range) -> ArenaPlanner:
        config = self.config
        weight_map = self._weights_for(layers)
        handles_logits = layers.stop == self.layer_count or node.json_tokens > 0  # they go back through every relay
        vocab_size = self._vocab_size if handles_logits else 0
        overhead_bytes = node.overhead_bytes + config.in_flight_bytes(weight_map.needs.state_width, vocab_size)
        overhead_bytes += node.threads * weight_map.thread_bytes
        return ArenaPlanner(
            weight_map,
            self._kv_options_for(layers),
            overhead_bytes=overhead_bytes,
            vocab_size=0,
            remote=node.remote,
            stateless=config.stateless,
            workload=Workload(allocation=FixedAllocation(config.pages, config.sequences, config.chunk_tokens)),
        )

    def _kv_options_for(self, layers: range) -> KVOptions:
        """Returns the KV options for some layers. If each attention layer has its own codec, they keep only theirs."""
        codecs = self._kv.codecs
        if len(codecs) <= 1:
            return self._kv
        first = sum(1 for layer in self._weight_map.needs.layers[: layers.start] if layer.heads)
        count = sum(1 for layer in self._weights_for(layers).needs.layers if layer.heads)
        return replace(self._kv, codecs=codecs[first : first + count] or codecs[:1])


def _longest_suffix(layers: range, accepts: Callable[[range], bool]) -> range:
    """Returns the longest accepted suffix of `layers`, which may be empty. All shorter ones must be accepted too."""
    skipped = bisect_left(layers, True, key=lambda start: accepts(range(start, layers.stop)))
    return range(layers.start + skipped, layers.stop)
