"""The cost model: how many bytes a plan reads for each decoded token, and about how long the token takes."""

import math
from collections import Counter
from typing import NamedTuple

from tightfit.memory.plan import MemoryPlan
from tightfit.memory.weight_map import WeightMap


class Bandwidth(NamedTuple):
    """How fast a machine gets through weights, in bytes a second."""

    memory_bytes_per_s: float
    """In one token's matmul with resident weights."""
    disk_bytes_per_s: float


ASSUMED_BANDWIDTH = Bandwidth(memory_bytes_per_s=20e9, disk_bytes_per_s=2e9)
"""Stands in for a machine or a disk that is not measured."""


class Overheads(NamedTuple):
    """What a machine loses while weights stream, beyond the time of the arithmetic and that of the reads."""

    operation_seconds: float = 0
    """For Python to issue one operation, as it must whenever a step cannot be replayed from a decode graph."""
    compute_share: float = 1
    """The share of its speed that arithmetic keeps while the disk reads."""
    disk_share: float = 1
    """The share of its speed that the disk keeps during arithmetic."""


NO_OVERHEADS = Overheads()

# Python's work is counted in operations that do next to no arithmetic.
_OPERATIONS_PER_MATMUL = 3  # its own set-up, and the norm, rotation, activation or sum before and after it
_OPERATIONS_PER_READ = 3  # laying a matrix out, queuing its read, and describing it to the kernels
_OPERATIONS_PER_MOE_LAYER = 70  # predicting, routing, looking up and sorting its experts; from granite's CPU time
_UNPREDICTED_SHARE = 0.25  # of the missed experts, those that the early run of a router does not get prefetched
_WRONG_PREFETCH_SHARE = 0.1  # what is read for wrong predictions, as a share of the missed experts
_ARITHMETIC_BYTES_PER_S = 64e9  # the weights that one thread multiplies one row by, when many rows share them


def streamed_bytes(weight_map: WeightMap, plan: MemoryPlan) -> int:
    """Returns the size of the dense weights that are not resident, which every token must bring in again."""
    if not plan.ring_bytes:
        return 0
    return max(0, weight_map.dense_bytes - plan.dense_bytes)


def routed_bytes(weight_map: WeightMap) -> int:
    """Returns the size of the experts that one token is routed to, over all layers."""
    return weight_map.expert_bytes * weight_map.experts_per_token // max(1, weight_map.expert_count)


def token_bytes_by_type(weight_map: WeightMap) -> Counter[str]:
    """Returns the size of the dense weights and the experts that one token uses, by their type."""
    totals: Counter[str] = Counter()
    for weight in weight_map.dense_weights():
        totals[weight.type] += weight.size
    for experts in weight_map.experts.values():
        for weights, count in experts.kinds:
            for weight in weights:
                totals[weight.type] += weight.size * count * experts.needs.top_k // experts.count
    return totals


def missing_bytes_per_token(
    weight_map: WeightMap, plan: MemoryPlan, host_dense_bytes: int = 0, host_expert_slots: int = 0
) -> int:
    """Returns the bytes that a token needs and that are neither in the arena nor in a host cache of the given size.

    It assumes that all experts are equally likely.
    """
    missing_dense_bytes = max(0, streamed_bytes(weight_map, plan) - host_dense_bytes)
    uncached_experts = weight_map.expert_count - max(plan.expert_slots, host_expert_slots)
    missing_expert_bytes = routed_bytes(weight_map) * uncached_experts // max(1, weight_map.expert_count)
    return missing_dense_bytes + missing_expert_bytes


def read_bytes_per_token(weight_map: WeightMap, plan: MemoryPlan) -> int:
    """Returns the bytes of weights that a token reads from the checkpoint's files."""
    if plan.host is None:
        return missing_bytes_per_token(weight_map, plan)
    return missing_bytes_per_token(
        weight_map, plan, host_dense_bytes=plan.host.dense_bytes, host_expert_slots=plan.host.slots.count
    )


def matmuls_per_token(weight_map: WeightMap, plan: MemoryPlan) -> float:
    """Returns about how many matmuls decode a token. Weights that arrive one by one are multiplied one by one."""
    linears = sum(len(block) for block in weight_map.linears)
    streamed_chunks = _streamed_chunks(weight_map, plan)
    resident_runs = streamed_chunks * plan.dense_bytes / weight_map.dense_bytes  # between two streamed chunks
    waves = len(weight_map.experts) + weight_map.experts_per_token * _miss_rate(weight_map, plan) / 2  # often in pairs
    return linears + streamed_chunks + resident_runs + 2 * waves


def mean_read_bytes(weight_map: WeightMap, plan: MemoryPlan) -> int:
    """Returns about how large one read is, for a plan that streams."""
    missed_bytes = streamed_bytes(weight_map, plan) + routed_bytes(weight_map) * _miss_rate(weight_map, plan)
    return math.ceil(missed_bytes / _matrices_read(weight_map, plan))


def token_seconds(
    weight_map: WeightMap, plan: MemoryPlan, bandwidth: Bandwidth, overheads: Overheads = NO_OVERHEADS
) -> float:
    """Estimates the time to decode one token of a short chat.

    Dense weights are prefetched, so their reads overlap the arithmetic. An expert is certain only once the router has
    chosen it, so the token waits for its read, unless it was predicted a layer earlier.
    """
    compute_seconds = (weight_map.dense_bytes + routed_bytes(weight_map)) / bandwidth.memory_bytes_per_s
    if plan.is_resident(weight_map):
        return compute_seconds
    compute_seconds += _eager_operations(weight_map, plan) * overheads.operation_seconds

    miss_rate = _miss_rate(weight_map, plan)
    routed_seconds = routed_bytes(weight_map) / bandwidth.disk_bytes_per_s
    if not plan.spare_slots or plan.is_remote:  # so no expert is prefetched
        streaming_seconds = streamed_bytes(weight_map, plan) / bandwidth.disk_bytes_per_s
        return _overlapped_seconds(compute_seconds, streaming_seconds, overheads) + miss_rate * routed_seconds

    # Prefetching looks one layer ahead, so a layer with few misses cannot make up for one with many.
    top_k = round(weight_map.experts_per_token / len(weight_map.experts))
    seconds = miss_rate * routed_seconds * _UNPREDICTED_SHARE
    for misses in range(top_k + 1):
        chance = math.comb(top_k, misses) * miss_rate**misses * (1 - miss_rate) ** (top_k - misses)
        prefetch_seconds = misses / top_k * routed_seconds * (1 - _UNPREDICTED_SHARE + _WRONG_PREFETCH_SHARE)
        seconds += chance * _overlapped_seconds(compute_seconds, prefetch_seconds, overheads)
    return seconds


def rows_that_hide_reads(weight_map: WeightMap, *, threads: int) -> int:
    """Returns how many answers must share a pass for their arithmetic to take as long as reading every weight."""
    read_seconds = (weight_map.dense_bytes + weight_map.expert_bytes) / ASSUMED_BANDWIDTH.disk_bytes_per_s
    return round(read_seconds / _row_seconds(weight_map, threads))


def decode_pass_seconds(weight_map: WeightMap, plan: MemoryPlan, *, rows: int, state_bytes: int, threads: int) -> float:
    """Estimates the time of a pass that decodes `rows` answers, whose `state_bytes` displace weights if they must."""
    displaced_bytes = max(0, state_bytes - plan.heap_bytes - plan.spare_bytes - plan.embedding_bytes)
    resident_bytes = max(0, plan.dense_bytes + plan.slots.bytes - displaced_bytes)
    read_bytes = max(0, weight_map.dense_bytes - resident_bytes)
    used_bytes: float = weight_map.dense_bytes
    if expert_bytes := weight_map.expert_bytes:
        used_share = 1 - (1 - routed_bytes(weight_map) / expert_bytes) ** rows
        cached_bytes = max(0, resident_bytes - weight_map.dense_bytes)
        used_bytes += used_share * expert_bytes
        read_bytes += round(used_share * max(0, expert_bytes - cached_bytes))
    return max(
        rows * _row_seconds(weight_map, threads),
        used_bytes / ASSUMED_BANDWIDTH.memory_bytes_per_s,
        read_bytes / ASSUMED_BANDWIDTH.disk_bytes_per_s,
    )


def _row_seconds(weight_map: WeightMap, threads: int) -> float:
    return (weight_map.dense_bytes + routed_bytes(weight_map)) / (threads * _ARITHMETIC_BYTES_PER_S)


def _miss_rate(weight_map: WeightMap, plan: MemoryPlan) -> float:
    """Routers have favourites: with a quarter of granite's experts cached, it is not 3/4 but about (3/4)^2.

    The working slots keep nothing for a later token, since each layer's misses pass through them.
    """
    if plan.expert_slots >= weight_map.expert_count:
        return 0
    return (1 - plan.spare_slots / weight_map.expert_count) ** 2


def _streamed_chunks(weight_map: WeightMap, plan: MemoryPlan) -> float:
    return streamed_bytes(weight_map, plan) / (plan.weight_chunk_bytes or weight_map.largest_matrix_bytes)


def _matrices_read(weight_map: WeightMap, plan: MemoryPlan) -> float:
    """Returns how many dense chunks and matrices of experts a token reads."""
    layers = (experts.needs for experts in weight_map.experts.values())
    routed_matrices = sum(layer.top_k * (layer.projections + 1) for layer in layers)
    return _streamed_chunks(weight_map, plan) + routed_matrices * _miss_rate(weight_map, plan)


def _eager_operations(weight_map: WeightMap, plan: MemoryPlan) -> float:
    """Returns Python's work for a token that no decode graph replays."""
    return (
        _OPERATIONS_PER_MATMUL * matmuls_per_token(weight_map, plan)
        + _OPERATIONS_PER_READ * _matrices_read(weight_map, plan)
        + _OPERATIONS_PER_MOE_LAYER * len(weight_map.experts)
    )


def _overlapped_seconds(compute_seconds: float, read_seconds: float, overheads: Overheads) -> float:
    """Returns the time for arithmetic and reads that begin together. Each is slower until the other has ended."""
    shared_seconds = min(compute_seconds / overheads.compute_share, read_seconds / overheads.disk_share)
    compute_left = compute_seconds - shared_seconds * overheads.compute_share
    reading_left = read_seconds - shared_seconds * overheads.disk_share
    return shared_seconds + compute_left + reading_left
