"""How two budgets are spent. The card's holds the arena, and the host's holds what the card has no room for."""

from dataclasses import replace
from functools import cache

from tightfit import ops
from tightfit.base.arena import ALIGNMENT
from tightfit.base.sizes import KIB, MIB, round_up
from tightfit.kv.options import KvOptions
from tightfit.memory.catalog import Catalog
from tightfit.memory.plan import ALONE, Demand, Host, Plan, Planner

_PIECE = 32 * MIB  # a copy this long hides the Python that starts it
_AMPLE_TRANSIT = 256 * MIB
_PER_EXPERT = 8 * KIB  # Python objects that say how it lies in either memory


class _OnCard(Planner):
    """Its budget is the card's. What is needed outside the arena goes to the plan's `host`."""

    resident_chunk, usual_piece, largest_ring, resident_piece = 2048, _PIECE, 8 * _PIECE, _PIECE

    def __init__(
        self,
        card: ops.Card,
        catalog: Catalog,
        kv: KvOptions,
        overhead: int,
        vocabulary: int,
        remote: bool,
        passing: bool,
        demand: Demand,
    ) -> None:
        overhead += catalog.expert_count * _PER_EXPERT
        super().__init__(catalog, kv, overhead, vocabulary, remote, passing, demand._replace(companion=None))
        self._card, self._companion = card, demand.companion
        tables = [weight.size for weight in (catalog.embedding,) if weight]
        piece = min(max(_PIECE, self._least_piece), max(catalog.largest_matrix, *tables, 0))
        self._transit = 2 * round_up(
            max(piece + 2 * catalog.slack, catalog.largest_whole, catalog.slot_bytes), ALIGNMENT
        )

    def _fixed(self, context: int, sequences: int = 1, resident: int | None = None, pages: int = 0) -> Plan:
        """The KV cache never spills."""
        plan = super()._fixed(context, sequences, None, pages)
        host = Host(plan.overhead, plan.workshop, plan.staging, self._transit)
        draft = self._companion(plan.kv.pages, plan.sequences) if self._companion else 0
        return replace(plan, overhead=self._card.overhead + draft, workshop=0, staging=0, host=host)


class CardPlanner:
    """A `Planner` whose budget is the host's. If the card is too small, it plans for the smallest that is not."""

    def __init__(
        self,
        card: ops.Card,
        catalog: Catalog,
        kv: KvOptions,
        overhead: int,
        vocabulary: int,
        remote: bool = False,
        passing: bool = False,
        demand: Demand = ALONE,
    ) -> None:
        kv.require_on_card()
        self._card, self._catalog = card, catalog
        self._planner = _OnCard(card, catalog, kv, overhead, vocabulary, remote, passing, demand)
        self._on_card = cache(self._plan_card)

    def card_minimum(self, context: int) -> int:
        return self._planner.minimum(context)

    def minimum(self, context: int, spilling: bool = True) -> int:
        return self._on_card(context)[1].peak

    def default_context(self, budget: int, limit: int, at_least: int = 0) -> int:
        least, context = (self._planner.default_context(each, limit, at_least) for each in (0, self._card.budget))
        while context > least and self.minimum(context) > budget:
            context = max(least, context // 2)
        return context

    def plan(self, budget: int, context: int) -> Plan:
        """What the card streams comes first, then experts, and last what the card lends to long prompts."""
        catalog, (plan, host) = self._catalog, self._on_card(context)
        free = budget - host.peak

        def take(wanted: int, unit: int = ALIGNMENT) -> int:
            nonlocal free
            taken = max(0, min(round_up(wanted, unit), free // unit * unit))
            free -= taken
            return taken

        transit = host.transit + take(min(_AMPLE_TRANSIT - host.transit, free // 8, catalog.dense_bytes))
        margin = len(catalog.linears) * 8 * catalog.slack + 2 * (plan.piece_bytes or 0)  # pinning leaves gaps
        dense = take(min(catalog.dense_bytes, catalog.dense_bytes - plan.pinned + margin) + margin) if plan.ring else 0
        cached = 0 < plan.slots < catalog.expert_count
        experts = take(catalog.expert_count * plan.slot_bytes, plan.slot_bytes) if cached else 0
        keeps_all = bool(plan.ring) and free >= plan.pinned
        dense += take(plan.pinned) if keeps_all else 0
        slots = experts // plan.slot_bytes if experts else 0
        return replace(plan, host=Host(*host[:3], transit, dense, experts, slots, keeps_all))

    def _plan_card(self, context: int) -> tuple[Plan, Host]:
        plan = self._planner.plan(max(self._card.budget, self.card_minimum(context)), context)
        assert plan.host
        return plan, plan.host


def planner_for(
    device: ops.Device,
    catalog: Catalog,
    kv: KvOptions,
    overhead: int,
    vocabulary: int,
    remote: bool = False,
    passing: bool = False,
    demand: Demand = ALONE,
) -> Planner | CardPlanner:
    shared = catalog, kv, overhead, vocabulary, remote, passing, demand
    return CardPlanner(device.card, *shared) if device.card else Planner(*shared)
