"""Which rows of a batch are multiplied by which weights on a GPU: phases, row maps and a router's choices."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tightfit.ops.gpu.arena import to_device

Integers = NDArray[np.integer]

TILE_FIELDS = 3
"""The integers that describe a tile: its group, its first entry, and its number of entries."""


class RowEntries(NamedTuple):
    """The entries of a row map that have one phase, as int32 on the GPU."""

    decode: bool
    sources: Tensor
    """Each entry's row of the input."""
    targets: Tensor
    """Each entry's row of the output."""
    groups: Tensor
    """Each entry's group, which selects its weights."""
    tiles: Tensor | None = None
    """For prefill, runs of entries that have one group: [tiles, TILE_FIELDS], flattened."""


class GpuRowMap:
    """The GPU's `RowMap`: entries of a source row, a target row, a group and a phase, sorted by group."""

    def __init__(
        self, sources: Integers, targets: Integers, groups: Integers, decode: NDArray[np.bool_], device: torch.device
    ) -> None:
        self._entries = np.stack([sources, targets, groups])
        self._decode = decode
        self._device = device
        self._by_phase: list[RowEntries] = []

    @cached_property
    def by_group(self) -> list[tuple[Tensor, Tensor]]:
        """Each group's sources and targets, as eager torch takes them."""
        sources, targets = to_device(self._entries[:2], np.int64, self._device)
        return [(sources[run], targets[run]) for _, run in _equal_runs(self._entries[2])]

    def by_phase(self, tile_size: int) -> list[RowEntries]:
        """Returns the entries of each phase that has any, as the Triton kernels take them. The result is cached."""
        if not self._by_phase:
            self._by_phase = [self._upload_phase(decode, tile_size) for decode in np.unique(self._decode).tolist()]
        return self._by_phase

    def _upload_phase(self, decode: bool, tile_size: int) -> RowEntries:
        entries = self._entries[:, self._decode == decode]
        count = entries.shape[1]
        tile_fields: list[int] = []
        if not decode:
            for group, run in _equal_runs(entries[2]):
                for first in range(run.start, run.stop, tile_size):
                    tile_fields += (group, first, min(tile_size, run.stop - first))
        table = to_device(np.append(entries, tile_fields), np.int32, self._device)
        sources, targets, groups, tiles = table.split_with_sizes([count, count, count, len(tile_fields)])
        return RowEntries(decode, sources, targets, groups, tiles=None if decode else tiles)


def _equal_runs(values: Integers) -> Iterator[tuple[int, slice]]:
    """Yields each distinct value of a sorted array, and the slice that has it."""
    distinct, firsts, counts = np.unique(values, return_index=True, return_counts=True)
    for value, first, count in zip(distinct.tolist(), firsts.tolist(), counts.tolist(), strict=True):
        yield value, slice(first, first + count)


class GpuPhases:
    """The GPU's `Phases`: whether each token of a batch is in decode."""

    def __init__(self, decode: Sequence[bool], device: torch.device) -> None:
        self.decode = np.array(decode, np.bool_)
        self.all_decode = all(decode)
        rows = np.arange(len(decode))
        self.identity = GpuRowMap(rows, rows, groups=np.zeros_like(rows), decode=self.decode, device=device)


class GpuExpertChoices:
    """The GPU's `ExpertChoices`. Making one waits for the GPU, since the host must learn the experts."""

    def __init__(self, experts: Tensor, weights: Tensor, phases: GpuPhases) -> None:
        """Takes each token's `experts` and their routing `weights`, both [tokens, top_k]."""
        self.weights = weights
        self._phases = phases
        self._top_k = experts.shape[1]
        chosen = experts.cpu().numpy().ravel()
        order = chosen.argsort(kind="stable")
        # A choice's number is token * top_k + rank.
        self._choices_by_expert = {expert: order[run] for expert, run in _equal_runs(chosen[order])}

    def loads(self) -> list[tuple[int, int]]:
        return [(expert, len(choices)) for expert, choices in self._choices_by_expert.items()]

    def choices(self, expert: int) -> tuple[list[int], list[float]]:
        choices = self._choices_by_expert[expert]
        return (choices // self._top_k).tolist(), self._host_weights[choices].tolist()

    def wave(self, experts: Sequence[int]) -> tuple[GpuRowMap, GpuRowMap]:
        by_expert = [self._choices_by_expert[expert] for expert in experts]
        choices = np.concatenate(by_expert)
        groups = np.arange(len(by_expert)).repeat([len(each) for each in by_expert])
        tokens = choices // self._top_k
        wave_rows = np.arange(len(choices))
        decode = self._phases.decode[tokens]
        device = self.weights.device
        gather = GpuRowMap(sources=tokens, targets=wave_rows, groups=groups, decode=decode, device=device)
        scatter = GpuRowMap(sources=wave_rows, targets=choices, groups=groups, decode=decode, device=device)
        return gather, scatter

    @cached_property
    def _host_weights(self) -> NDArray[np.float32]:
        return self.weights.cpu().numpy().ravel()
