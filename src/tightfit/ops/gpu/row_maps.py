"""Which rows meet which weights: phases, maps, and the choices of a router."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tightfit.ops._native import Router
from tightfit.ops.gpu.arena import uploaded

Numbers = NDArray[np.integer]


class RowEntries(NamedTuple):
    """Rows of a map that have one phase, as int32 on the card."""

    decode: bool
    sources: Tensor
    targets: Tensor
    groups: Tensor
    tiles: Tensor | None = None
    """For prefill, [tiles, 3]: a group, its first entry in the tile, and how many it has there."""


class RowMap:
    """Entries are sorted by their group."""

    def __init__(
        self, sources: Numbers, targets: Numbers, groups: Numbers, decode: NDArray[np.bool_], device: torch.device
    ) -> None:
        self._entries, self._decode, self._device = np.stack([sources, targets, groups]), decode, device
        self._by_phase: list[RowEntries] = []

    @cached_property
    def by_group(self) -> list[tuple[Tensor, Tensor]]:
        """Each group's sources and targets."""
        sources, targets = uploaded(self._entries[:2], np.int64, self._device)
        return [(sources[rows], targets[rows]) for _, rows in _runs(self._entries[2])]

    def by_phase(self, tile: int) -> list[RowEntries]:
        for decode in () if self._by_phase else np.unique(self._decode).tolist():
            entries = self._entries[:, self._decode == decode]
            tiles = [
                number
                for group, rows in (() if decode else _runs(entries[2]))
                for first in range(rows.start, rows.stop, tile)
                for number in (group, first, min(tile, rows.stop - first))
            ]
            table = uploaded(np.append(entries, tiles), np.int32, self._device)
            sources, targets, groups, rest = table.split_with_sizes([entries.shape[1]] * 3 + [len(tiles)])
            self._by_phase.append(RowEntries(decode, sources, targets, groups, None if decode else rest))
        return self._by_phase


def _runs(groups: Numbers) -> Iterator[tuple[int, slice]]:
    found, firsts, counts = np.unique(groups, return_index=True, return_counts=True)
    return ((group, slice(first, first + count)) for group, first, count in np.c_[found, firsts, counts].tolist())


class Phases:
    def __init__(self, decode: Sequence[bool], device: torch.device) -> None:
        self.decode, rows = np.array(decode, np.bool_), np.arange(len(decode))
        self.identity = RowMap(rows, rows, np.zeros_like(rows), self.decode, device)
        self.all_decode = all(decode)


class GpuExpertChoices:
    """`ExpertChoices`, from each token's `experts` and `weights` [tokens, top]."""

    def __init__(self, experts: Tensor, weights: Tensor, phases: Phases) -> None:
        self.weights, self._phases, self._top = weights, phases, experts.shape[1]
        chosen = experts.cpu().numpy().ravel()
        order = chosen.argsort(kind="stable")
        self._choices = {expert: order[rows] for expert, rows in _runs(chosen[order])}

    def loads(self) -> list[tuple[int, int]]:
        return [(expert, len(choices)) for expert, choices in self._choices.items()]

    def choices(self, expert: int) -> tuple[list[int], list[float]]:
        choices = self._choices[expert]
        return (choices // self._top).tolist(), self._weights_here[choices].tolist()

    def wave(self, experts: Sequence[int]) -> tuple[RowMap, RowMap]:
        parts = [self._choices[expert] for expert in experts]
        choices, groups = np.concatenate(parts), np.arange(len(parts)).repeat([len(part) for part in parts])
        tokens, rows = choices // self._top, np.arange(len(choices))
        shared = groups, self._phases.decode[tokens], self.weights.device
        return RowMap(tokens, rows, *shared), RowMap(rows, choices, *shared)

    @cached_property
    def _weights_here(self) -> NDArray[np.float32]:
        return self.weights.cpu().numpy().ravel()


def choose(router: Router, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Experts and weights [tokens, top], as csrc/routing.cpp has them."""
    scores = logits.sigmoid() if router.sigmoid else logits.softmax(-1)
    merits = (scores if bias is None else scores + bias) if router.sigmoid else logits
    if router.top_groups < router.groups:
        grouped = merits.reshape(len(merits), router.groups, -1)
        weak = grouped.topk(2).values.sum(-1).argsort(descending=True, stable=True)[:, router.top_groups :]
        merits = grouped.scatter(1, weak[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    experts = merits.argsort(descending=True, stable=True)[:, : router.top]
    weights = scores.gather(1, experts)
    total = weights.sum(1, keepdim=True) + 1e-20 if router.renormalize else 1
    return experts, weights / total * router.scale
