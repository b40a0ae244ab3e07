"""Which node runs which layers: a pure function of the model, the setup, and the nodes' budgets and speeds."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from math import inf
from typing import NamedTuple

from tightfit.cluster.messages import Offer, Setup
from tightfit.errors import BudgetError, TightfitError
from tightfit.kv.options import KVOptions
from tightfit.memory.cost_model import Bandwidth, token_seconds
from tightfit.memory.planner import ArenaPlanner, FixedAllocation, MemoryPlan, Workload
from tightfit.memory.weight_map import WeightMap
from tightfit.sizes import MB, format_size, round_up

_HALVINGS = 16


def spelled(layers: range) -> str:
    """As `--layers` takes them."""
    return f"{layers.start}-{layers.stop - 1}"


def parse_layers(text: str) -> range:
    match = re.fullmatch(r"\s*([0-9]{1,6})\s*(?:[-\u2013]\s*([0-9]{1,6})\s*)?", text)
    if not match or not (layers := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise TightfitError(f"--layers takes the first and the last, as in 31-45, and not {text!r:.40}.")
    return layers


class Share(NamedTuple):
    offer: Offer
    layers: range
    weight_map: WeightMap
    plan: MemoryPlan

    @property
    def seconds(self) -> float:
        """For a token."""
        return token_seconds(self.weight_map, self.plan, Bandwidth(*self.offer.speeds))


class Placement:
    def __init__(self, weight_map: WeightMap, vocabulary: int, setup: Setup) -> None:
        """`weight_map` is the whole model's."""
        self._whole, self._vocabulary, self.setup = weight_map, vocabulary, setup
        self.layers, self._kv, self._part = (
            len(weight_map.needs.layers),
            KVOptions.parse(*setup.kv),
            cache(weight_map.for_layers),
        )
        self.reply_bytes = setup.message_bytes(weight_map.needs.width, vocabulary)

    def of(self, offers: Sequence[Offer], fixed: bool) -> list[Share]:
        return self._fixed(offers) if fixed else self._balanced(offers)

    def share(self, offer: Offer, layers: range) -> Share:
        planner = self._planner(offer, layers)
        if offer.budget_bytes < (minimum := self._minimum(offer, planner)):
            minimum += offer.tolerance_bytes
            # A relay's default context grows with its budget, so the figure holds only for the one that it has.
            flags = f"--memory {minimum // MB}MB" + f" --context {offer.json_tokens}" * bool(offer.json_tokens)
            raise BudgetError(
                f"A budget of {format_size(offer.budget_bytes)} is too small for layers {spelled(layers)}, with a "
                f"context of {self.setup.context:,} tokens. The smallest that works is {flags}.",
                minimum,
            )
        return Share(offer, layers, self._part(layers), planner.plan(offer.budget_bytes, self.setup.context))

    def minimum(self, offer: Offer, layers: range) -> int:
        """Returns the smallest budget in which this node runs these layers."""
        return self._minimum(offer, self._planner(offer, layers))

    def _fixed(self, offers: Sequence[Offer]) -> list[Share]:
        """For nodes whose layers are their own."""
        shares, refusals, reached, before = [], [], 0, None
        for offer in offers:
            layers = range(*offer.layers or (0, 0))
            if layers.start != reached:
                fault = "a gap" if layers.start > reached else "an overlap"
                place = f"{before} ends with layer {reached - 1}" if before else "it is the first"
                raise TightfitError(f"The chain has {fault}: {offer.name} has layers {spelled(layers)}, and {place}.")
            try:
                shares.append(self.share(offer, layers))
            except BudgetError as error:
                refusals.append(BudgetError(f"{offer.name}: {error}", error.minimum_bytes))
            reached, before = layers.stop, offer.name
        if reached < self.layers:
            missing = spelled(range(reached, self.layers))
            raise TightfitError(f"The chain has a gap: no node has layers {missing}, since {before} has no --next.")
        if refusals:
            raise BudgetError(" ".join(map(str, refusals)), max(each.minimum_bytes for each in refusals))
        return shares

    def _balanced(self, offers: Sequence[Offer]) -> list[Share]:
        """The slowest node is as quick as it can be, with nothing streamed if that is possible.

        The largest budget comes last, since the last node has the head too.
        """
        offers = sorted(offers, key=lambda offer: (offer.budget_bytes, offer.name))[-self.layers :]

        @cache
        def cost(node: int, layers: range) -> tuple[float, bool]:
            try:
                share = self.share(offers[node], layers)
            except BudgetError:
                return inf, False
            return share.seconds, share.plan.is_resident(share.weight_map)

        def within(most: float, resident: bool) -> list[range] | None:
            return self._fill(len(offers), lambda *at: cost(*at)[0] < most and cost(*at)[1] >= resident)

        resident = within(inf, True) is not None
        if not (best := within(inf, resident)):
            raise self._too_small(offers)
        low, high = 0.0, max(cost(node, layers)[0] for node, layers in enumerate(best) if layers)
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            best, low, high = (found, low, middle) if (found := within(middle, resident)) else (best, middle, high)
        return [self.share(offer, layers) for offer, layers in zip(offers, best, strict=True) if layers]

    def _fill(self, nodes: int, takes: Callable[[int, range], bool]) -> list[range] | None:
        """From the last node back, each has as many layers as it `takes`, but leaves one for each node before it."""
        for spared in (1, 0):
            ranges, stop = [], self.layers
            for node in reversed(range(nodes)):
                starts = range(min(stop, spared * node), stop)
                start = starts.start + bisect_left(starts, True, key=lambda start: takes(node, range(start, stop)))
                ranges.append(range(start, stop))
                stop = start
            if not stop:
                return ranges[::-1]
        return None

    def _too_small(self, offers: Sequence[Offer]) -> BudgetError:
        def enough(megabytes: int) -> bool:
            def takes(node: int, layers: range) -> bool:
                return self.minimum(offers[node], layers) + offers[node].tolerance_bytes <= megabytes * MB

            return self._fill(len(offers), takes) is not None

        least, counts = bisect_left(range(1 << 24), True, key=enough), Counter(each.budget_bytes for each in offers)
        budgets = ", ".join(f"{count} x " * (count > 1) + format_size(size) for size, count in counts.items())
        return BudgetError(
            f"The workers' budgets ({budgets}) are too small, with a context of {self.setup.context:,} tokens. "
            f"The smallest that works for each is --memory {least}MB.",
            least * MB,
        )

    def _minimum(self, offer: Offer, planner: ArenaPlanner) -> int:
        return round_up(max(offer.opening_bytes, planner.minimum(self.setup.context)), MB)

    def _planner(self, offer: Offer, layers: range) -> ArenaPlanner:
        setup, weight_map, kv = self.setup, self._part(layers), self._kv
        if len(kv.codecs) > 1:
            first = sum(1 for layer in self._whole.needs.layers[: layers.start] if layer.heads)
            kv = replace(kv, codecs=kv.codecs[first : first + len(weight_map.needs.heads)] or kv.codecs[:1])
        sees_logits = layers.stop == self.layers or offer.json_tokens > 0  # they go back through every relay
        overhead = offer.overhead_bytes + setup.transit_bytes(weight_map.needs.width, self._vocabulary * sees_logits)
        overhead += offer.threads * weight_map.thread_bytes
        workload = Workload(allocation=FixedAllocation(setup.pages, setup.sequences, setup.chunk_tokens))
        return ArenaPlanner(weight_map, kv, overhead, 0, offer.remote, setup.stateless, workload)
