"""All that can be known of a model before any weight is read."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING

from tightfit import ops
from tightfit.api.draft import choose_draft
from tightfit.base import process
from tightfit.base.errors import CheckpointError, TightfitError, whole_number
from tightfit.base.progress import Progress
from tightfit.base.sizes import MB, format_size, round_up
from tightfit.checkpoint import Checkpoint
from tightfit.checkpoint.index import INDEX_FILE
from tightfit.checkpoint.source import FREE_DISK
from tightfit.decide.bulk import Bulk
from tightfit.decide.case import JOINT_HEAD_WEIGHTS, Decider, has_joint_head
from tightfit.decide.choice import choose_decider
from tightfit.engine.batch import Runner
from tightfit.engine.part import Layers, Part
from tightfit.engine.prompts import Prompts
from tightfit.engine.scheduler import Scheduler
from tightfit.engine.stage import Stage
from tightfit.formats import Formats
from tightfit.kv.options import PLAIN, KvOptions
from tightfit.memory.budget import Budget
from tightfit.memory.card_plan import CardPlanner, planner_for
from tightfit.memory.catalog import Catalog
from tightfit.memory.plan import ALONE, ENDLESS_CONTEXT, Demand, Plan, Planner
from tightfit.memory.store import Store
from tightfit.models import build_network, other_task

if TYPE_CHECKING:
    from tightfit.cluster.peers import Peers
    from tightfit.cluster.split import Split, SplitPlanner

_SHORT_CONTEXT, _SHORT_ANSWER = 128, 32
_LEAST_ANSWER, _LEAST_RECORD = 256, 512
_ADDED_TOKENS = 8  # such as the one that starts a text


class Blueprint:
    def __init__(
        self,
        model: str | os.PathLike[str],
        budget: Budget,
        threads: int | None = None,
        revision: str | None = None,
        subfolder: str | None = None,
        context: int | None = None,
        disk: int | str | None = None,
        adapter: str | os.PathLike[str] | None = None,
        kv: KvOptions = PLAIN,
        progress: Progress | None = None,
        logits: bool = True,
        peers: "Peers | None" = None,
        draft: str | os.PathLike[str] | None = None,
        card: ops.Card | None = None,
    ) -> None:
        """Only `--kv auto` reads weights, once for a model, and only if it is given `progress` to report to.

        Without `logits`, or with a decision head, the language-model head is only ever read by the row. With `peers`,
        the layers run on a cluster, and the budget is for this process alone.
        """
        if card:
            kv.require_on_card()
        self.budget = budget
        self.asked_context = None if context is None else whole_number("context", context, 1)
        checkpoint = Checkpoint(model, revision, subfolder, FREE_DISK if peers and disk is None else disk, adapter)
        held = kv.limit and kv.limit.tokens
        positions = min(held, self.asked_context or held) if held else self.asked_context
        self.network = network = build_network(checkpoint.config, positions)
        self.longest_context = self.asked_context or (ENDLESS_CONTEXT if held else network.longest_context)
        if (positions or 0) > network.longest_context:
            raise TightfitError(
                f"A {'--kv-limit' if held else 'context'} of {positions:,} tokens is more than this model's limit of "
                f"{network.longest_context:,}." + " With --kv-limit, a text may be longer." * (not held)
            )
        self.layers, self.joint, self._positions = range(len(network.layers)), has_joint_head(checkpoint), positions
        self.device = ops.Device(ops.instruction_set(network.routed or self.joint), process.thread_count(threads), card)
        self.crew = None
        if peers:
            from tightfit.cluster.crew import Crew

            self.crew = Crew(peers, checkpoint)
        if self.joint:  # so that its head is downloaded when the other weights are
            checkpoint = checkpoint.overlaid((), checkpoint.source, [JOINT_HEAD_WEIGHTS])
        self.catalog = Catalog(network.needs(self.layers, logits and not self.joint), Formats(checkpoint))
        self.checkpoint = checkpoint = self.catalog.formats.checkpoint
        self.prompts = Prompts(checkpoint, network.vocabulary, in_pieces=bool(held))
        tokenizer = self.prompts.tokenizer
        self.draft = None if draft is None else choose_draft(draft, self.prompts, network.vocabulary, kv, self.device)
        on_hub = checkpoint.on_hub or bool(self.draft and self.draft.on_hub)
        tables = checkpoint.tensors.own_bytes + (peers.library_bytes if peers else 0)
        overhead = budget.overhead(
            threads=self.device.threads,
            on_hub=on_hub,
            remote=checkpoint.remote,
            tables=tables + (tokenizer.own_bytes if tokenizer else 0),
            card=card,
        )
        overhead += self.device.threads * (self.catalog.thread_bytes + (self.draft.thread_bytes if self.draft else 0))
        overhead += self.draft.host_bytes if self.draft else 0
        overhead += self.decider.own_bytes if self.joint else 0
        parsing_bytes = tokenizer.parsing_bytes if tokenizer else 0
        if self.draft and self.draft.parsing_bytes:
            parsing_bytes = max(parsing_bytes, self.draft.parsing_bytes + (tokenizer.own_bytes if tokenizer else 0))
        self._already_reached = budget.already_reached(
            on_hub=on_hub,
            tokenizer=parsing_bytes,
            tables=tables,
            index_bytes=checkpoint.source.size(INDEX_FILE) or 0,
        )
        self.overhead, self._progress = overhead, None if peers else progress
        self._use(kv)

    def with_kv(self, kv: KvOptions) -> "Blueprint":
        """The same model with another cache, for one user."""
        other = copy(self)
        other._use(kv)
        return other

    def with_demand(self, demand: Demand, reserved: int) -> "Blueprint":
        """The same model for more requests, with bytes `reserved` for whatever brings them."""
        other = copy(self)
        other.overhead += reserved
        other._use(self.kv, demand)
        return other

    def _use(self, kv: KvOptions, demand: Demand = ALONE) -> None:
        self.kv, vocabulary = self._chosen(kv) if kv.auto else kv, self.network.vocabulary
        if self.joint:
            per_token = demand.token_bytes + self.decider.token_bytes
            demand = demand._replace(token_bytes=per_token, held_token_bytes=4 * self.network.width)
        demand = demand._replace(companion=self.draft.bytes if self.draft else None)
        self.planner: Planner | CardPlanner | SplitPlanner
        if self.crew:
            self.planner = self._split().planner(self.overhead, demand)
        else:
            shared = self.catalog, self.kv, self.overhead, vocabulary, self.checkpoint.remote
            self.planner = planner_for(self.device, *shared, demand=demand)

    def _split(self) -> "Split":
        from tightfit.cluster.split import Split

        assert self.crew
        return Split(self.crew, self.catalog, self.network.vocabulary, self._positions, self.kv)

    def _chosen(self, kv: KvOptions) -> KvOptions:
        from tightfit.evaluate.tuning import WIDEST, Tuning

        self.require_head()
        tuning = Tuning(self.network, self.catalog, self.device, kv)
        if chosen := tuning.remembered():
            return chosen
        if self._progress is None:
            raise TightfitError(
                "--kv auto has not measured this model yet, and that reads weights. Use it in `run` once"
                + (", without --cluster." if self.crew else ".")
            )
        ids = tuning.sample(self.prompts.require_tokenizer())
        widest = self.with_kv(KvOptions((WIDEST,), kv.limit))
        least = max(round_up(self.overhead + tuning.minimum(ids), MB), widest.minimum(widest.least_context()))
        if self.budget.bytes < least:
            raise self.budget.refusal(least, "That lets --kv auto measure the model. A long text may then need more.")
        self.checkpoint.download()
        return tuning.run(ids, self.budget.bytes - self.overhead, self._progress)

    def require_head(self) -> None:
        """Refuses a checkpoint that cannot give logits."""
        name, only = self.checkpoint.source.name, "It gives only hidden states: model.hidden_states(token_ids)."
        if self.joint:
            raise CheckpointError(f"{name} has a decision head, and does not generate text. Ask it with `decide`.")
        if architecture := other_task(self.checkpoint.config):
            raise CheckpointError(f"{name} is a {architecture:.80}, which does not generate text. {only}")
        if not self.catalog.has_head:
            raise CheckpointError(f"{name} has no language-model head (no tensor lm_head.weight). {only}")

    @cached_property
    def decider(self) -> Decider:
        return choose_decider(self.network, self.catalog, self.prompts)

    def bulk(self, reserved: int = 0) -> Bulk:
        """For deciding on many records, with bytes `reserved` for reading and writing them."""
        decider, longest = self.decider, self.longest_context
        outside = self.network.width + -(-decider.token_bytes // 4)
        part: Layers = (
            self._split().part(outside)
            if self.crew
            else Part(self.network, self.layers, self.catalog, self.device, outside)
        )
        overhead = self.overhead + reserved
        least = self.asked_context or min(longest, _LEAST_RECORD)
        if self.budget.bytes < (minimum := round_up(max(overhead + part.minimum(least), self._already_reached), MB)):
            raise self.budget.refusal(minimum, f"That is for records of up to {least:,} tokens, which --context sets.")
        return Bulk.fitting(decider, part, self.network.width, self.budget.bytes - overhead, least, longest)

    def context(self, at_least: int = 0) -> int:
        """The context that was asked for, or else one that suits the budget and, if it can, holds `at_least`."""
        budget = self.budget.bytes // MB * MB
        return self.asked_context or self.planner.default_context(budget, self.longest_context, at_least)

    def least_context(self) -> int:
        """The context that was asked for, or else the shortest that is chosen by default."""
        return self.asked_context or self.planner.default_context(0, self.longest_context)

    def minimum(self, context: int, spilling: bool = True) -> int:
        return round_up(max(self.planner.minimum(context, spilling), self._already_reached), MB)

    def card_minimum(self, context: int) -> int:
        return round_up(self.planner.card_minimum(context), MB) if isinstance(self.planner, CardPlanner) else 0

    def fits(self, context: int, spilling: bool = True) -> bool:
        on_card = not self.device.card or self.card_minimum(context) <= self.device.card.budget
        return on_card and self.minimum(context, spilling) <= self.budget.bytes

    def plan(self, context: int, prompt_tokens: int = 0) -> Plan:
        def remedy(minimum: Callable[[int], int], with_draft: bool) -> str:
            shorter, advice = min(context, max(_SHORT_CONTEXT, prompt_tokens + _SHORT_ANSWER)), []
            if (less := minimum(shorter)) < minimum(context):
                advice.append(f"That is for a context of {context:,} tokens; --context {shorter} needs {less // MB}MB.")
            if with_draft and self.draft and (size := self.draft.weight_bytes):
                advice.append(f"The draft's {format_size(size)} must be resident; --draft lookup has none.")
            return " ".join(advice)

        if not self.fits(context):
            if card := self.device.card:
                card.require(self.card_minimum(context), remedy(self.card_minimum, True))
            raise self.budget.refusal(self.minimum(context), remedy(self.minimum, not card))
        return self.planner.plan(self.budget.bytes, context)

    def plan_for(self, text: str, rendered: bool, max_tokens: int | None) -> Plan:
        """A plan for one known prompt, which is refused now if it is too long. Unless given, the context suits it."""
        context, longest = self.asked_context, self.longest_context
        length = self.prompts.estimate(text, longest) + _ADDED_TOKENS
        if context is None and self.crew:  # whose nodes keep their weights for as long as the context is the same
            context = self.context(length + (max_tokens or _LEAST_ANSWER))
        elif context is None:
            # With a limit on the answer, all that is not needed for it goes to the weights.
            exact = min(longest, length + (max_tokens or longest))
            roomy = self.context(length + min(max_tokens or longest, _LEAST_ANSWER))
            context = exact if max_tokens and self.fits(exact, spilling=False) else min(exact, roomy)
        plan = self.plan(context, length)
        self.prompts.ids(text, context, rendered=rendered, answer=True)
        return plan

    def smallest_plan(self, context: int) -> Plan:
        return self.planner.plan(max(self.budget.bytes * bool(self.device.card), self.minimum(context)), context)

    def engine(self, plan: Plan, owned: ExitStack, step_tokens: int | None = None) -> tuple[Runner, Scheduler]:
        """Loads the model and any draft, which are closed with what is `owned`."""
        runner = owned.enter_context(closing(self.runner(plan)))
        speculation = owned.enter_context(self.draft.running(plan)) if self.draft else None
        return runner, Scheduler(runner, step_tokens, speculation)

    def runner(self, plan: Plan) -> Runner:
        return self.stage(plan) if isinstance(self.planner, Planner | CardPlanner) else self.planner.chain(plan)

    def stage(self, plan: Plan) -> Stage:
        """Downloads the weights unless they are here or stay remote, and reads those that stay resident."""
        shards = self.checkpoint.shards()
        process.return_freed_memory()
        return Stage(self.network, self.layers, Store(self.catalog, plan, shards, self.device))
