"""All that can be known of a model before any weight is read."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING

from tightfit import ops
from tightfit.api.draft import choose_draft
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.source import FREE_DISK
from tightfit.checkpoint.tensor_index import INDEX_FILE
from tightfit.engine.prompt_encoder import PromptEncoder
from tightfit.errors import CheckpointError, TightfitError, check_integer
from tightfit.formats.resolver import WeightResolver
from tightfit.jobs.decide.bulk import BulkDecider
from tightfit.jobs.decide.case import JOINT_HEAD_WEIGHTS, Decider, has_joint_head
from tightfit.jobs.decide.choice import choose_decider
from tightfit.kv.options import EXACT_KV, KVOptions
from tightfit.memory.budget import Budget
from tightfit.memory.gpu_planner import GpuPlanner, planner_for
from tightfit.memory.planner import ENDLESS_CONTEXT, SINGLE_USER, ArenaPlanner, MemoryPlan, Workload
from tightfit.memory.weight_map import WeightMap
from tightfit.memory.weight_store import WeightStore
from tightfit.models.registry import build_decoder, other_task
from tightfit.platform import process
from tightfit.progress import Progress
from tightfit.runtime.batch import Runner
from tightfit.runtime.model_runner import ModelRunner
from tightfit.runtime.offline_runner import OfflinePlanner, OfflineRunner
from tightfit.runtime.scheduler import Scheduler
from tightfit.sizes import MB, format_size, round_up

if TYPE_CHECKING:
    from tightfit.cluster.client import ClusterClient
    from tightfit.cluster.planner import ClusterModel, ClusterPlanner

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
        kv: KVOptions = EXACT_KV,
        progress: Progress | None = None,
        logits: bool = True,
        cluster_client: "ClusterClient | None" = None,
        draft: str | os.PathLike[str] | None = None,
        gpu: ops.Gpu | None = None,
    ) -> None:
        """Only `--kv auto` reads weights, once for a model, and only if it is given `progress` to report to.

        Without `logits`, or with a decision head, the language-model head is only ever read by the row. With `cluster_client`,
        the layers run on a cluster, and the budget is for this process alone.
        """
        if gpu:
            kv.require_gpu_support()
        self.budget = budget
        self.asked_context = None if context is None else check_integer("context", context, 1)
        checkpoint = Checkpoint(
            model, revision, subfolder, FREE_DISK if cluster_client and disk is None else disk, adapter
        )
        held = kv.limit and kv.limit.tokens
        positions = min(held, self.asked_context or held) if held else self.asked_context
        self.decoder = decoder = build_decoder(checkpoint.config, positions)
        self.longest_context = self.asked_context or (ENDLESS_CONTEXT if held else decoder.max_context)
        if (positions or 0) > decoder.max_context:
            raise TightfitError(
                f"A {'--kv-limit' if held else 'context'} of {positions:,} tokens is more than this model's limit of "
                f"{decoder.max_context:,}." + " With --kv-limit, a text may be longer." * (not held)
            )
        self.layers, self.joint, self._positions = range(len(decoder.layers)), has_joint_head(checkpoint), positions
        self.device = ops.Device(ops.instruction_set(decoder.is_moe or self.joint), process.thread_count(threads), gpu)
        self.membership = None
        if cluster_client:
            from tightfit.cluster.membership import Membership

            self.membership = Membership(cluster_client, checkpoint)
        if self.joint:  # so that its head is downloaded when the other weights are
            checkpoint = checkpoint.with_overlay((), checkpoint.source, [JOINT_HEAD_WEIGHTS])
        self.weight_map = WeightMap(decoder.needs(self.layers, logits and not self.joint), WeightResolver(checkpoint))
        self.checkpoint = checkpoint = self.weight_map.formats.checkpoint
        self.prompts = PromptEncoder(checkpoint, decoder.vocab_size, in_pieces=bool(held))
        tokenizer = self.prompts.tokenizer
        self.draft = None if draft is None else choose_draft(draft, self.prompts, decoder.vocab_size, kv, self.device)
        on_hub = checkpoint.on_hub or bool(self.draft and self.draft.on_hub)
        tables = checkpoint.tensors.own_bytes + (cluster_client.library_bytes if cluster_client else 0)
        overhead = budget.overhead(
            threads=self.device.threads,
            on_hub=on_hub,
            remote=checkpoint.is_remote,
            tables=tables + (tokenizer.own_bytes if tokenizer else 0),
            gpu=gpu,
        )
        overhead += self.device.threads * (
            self.weight_map.thread_bytes + (self.draft.thread_bytes if self.draft else 0)
        )
        overhead += self.draft.host_bytes if self.draft else 0
        overhead += self.decider.own_bytes if self.joint else 0
        parsing_bytes = tokenizer.parsing_bytes if tokenizer else 0
        if self.draft and self.draft.parsing_bytes:
            parsing_bytes = max(parsing_bytes, self.draft.parsing_bytes + (tokenizer.own_bytes if tokenizer else 0))
        self._already_reached = budget.opening_peak(
            on_hub=on_hub,
            tokenizer=parsing_bytes,
            tables=tables,
            index_bytes=checkpoint.source.size(INDEX_FILE) or 0,
        )
        self.overhead, self._progress = overhead, None if cluster_client else progress
        self._use(kv)

    def with_kv(self, kv: KVOptions) -> "Blueprint":
        """The same model with another cache, for one user."""
        other = copy(self)
        other._use(kv)
        return other

    def with_workload(self, workload: Workload, reserved: int) -> "Blueprint":
        """The same model for more requests, with bytes `reserved` for whatever brings them."""
        other = copy(self)
        other.overhead += reserved
        other._use(self.kv, workload)
        return other

    def _use(self, kv: KVOptions, workload: Workload = SINGLE_USER) -> None:
        self.kv, vocabulary = self._chosen(kv) if kv.auto else kv, self.decoder.vocab_size
        if self.joint:
            per_token = workload.bytes_per_context_token + self.decider.token_bytes
            workload = workload._replace(
                bytes_per_context_token=per_token, bytes_per_cached_token=4 * self.decoder.hidden_size
            )
        workload = workload._replace(draft_bytes=self.draft.bytes if self.draft else None)
        self.planner: ArenaPlanner | GpuPlanner | ClusterPlanner
        if self.membership:
            self.planner = self._split().planner(self.overhead, workload)
        else:
            shared = self.weight_map, self.kv, self.overhead, vocabulary, self.checkpoint.is_remote
            self.planner = planner_for(self.device, *shared, workload=workload)

    def _split(self) -> "ClusterModel":
        from tightfit.cluster.planner import ClusterModel

        assert self.membership
        return ClusterModel(self.membership, self.weight_map, self.decoder.vocab_size, self._positions, self.kv)

    def _chosen(self, kv: KVOptions) -> KVOptions:
        from tightfit.engine.kv_tuner import WIDEST, KVTuner

        self.require_head()
        tuning = KVTuner(self.decoder, self.weight_map, self.device, kv)
        if chosen := tuning.remembered():
            return chosen
        if self._progress is None:
            raise TightfitError(
                "--kv auto has not measured this model yet, and that reads weights. Use it in `run` once"
                + (", without --cluster." if self.membership else ".")
            )
        ids = tuning.sample(self.prompts.require_tokenizer())
        widest = self.with_kv(KVOptions((WIDEST,), kv.limit))
        least = max(round_up(self.overhead + tuning.minimum(ids), MB), widest.minimum(widest.least_context()))
        if self.budget.bytes < least:
            raise self.budget.too_small_error(
                least, "That lets --kv auto measure the model. A long text may then need more."
            )
        self.checkpoint.download()
        return tuning.run(ids, self.budget.bytes - self.overhead, self._progress)

    def require_head(self) -> None:
        """Refuses a checkpoint that cannot give logits."""
        name, only = self.checkpoint.source.name, "It gives only hidden states: model.hidden_states(token_ids)."
        if self.joint:
            raise CheckpointError(f"{name} has a decision head, and does not generate text. Ask it with `decide`.")
        if architecture := other_task(self.checkpoint.config):
            raise CheckpointError(f"{name} is a {architecture:.80}, which does not generate text. {only}")
        if not self.weight_map.has_head:
            raise CheckpointError(f"{name} has no language-model head (no tensor lm_head.weight). {only}")

    @cached_property
    def decider(self) -> Decider:
        return choose_decider(self.decoder, self.weight_map, self.prompts)

    def bulk(self, reserved: int = 0) -> BulkDecider:
        """For deciding on many records, with bytes `reserved` for reading and writing them."""
        decider, longest = self.decider, self.longest_context
        outside = self.decoder.hidden_size + -(-decider.token_bytes // 4)
        part: OfflinePlanner = (
            self._split().part(outside)
            if self.membership
            else OfflineRunner(self.decoder, self.layers, self.weight_map, self.device, outside)
        )
        overhead = self.overhead + reserved
        least = self.asked_context or min(longest, _LEAST_RECORD)
        if self.budget.bytes < (minimum := round_up(max(overhead + part.minimum(least), self._already_reached), MB)):
            raise self.budget.too_small_error(
                minimum, f"That is for records of up to {least:,} tokens, which --context sets."
            )
        return BulkDecider.fitting(
            decider, part, self.decoder.hidden_size, self.budget.bytes - overhead, least, longest
        )

    def context(self, at_least: int = 0) -> int:
        """The context that was asked for, or else one that suits the budget and, if it can, holds `at_least`."""
        budget = self.budget.bytes // MB * MB
        return self.asked_context or self.planner.default_context(budget, self.longest_context, at_least)

    def least_context(self) -> int:
        """The context that was asked for, or else the shortest that is chosen by default."""
        return self.asked_context or self.planner.default_context(0, self.longest_context)

    def minimum(self, context: int, spilling: bool = True) -> int:
        return round_up(max(self.planner.minimum(context, spilling), self._already_reached), MB)

    def gpu_minimum(self, context: int) -> int:
        return round_up(self.planner.gpu_minimum(context), MB) if isinstance(self.planner, GpuPlanner) else 0

    def fits(self, context: int, spilling: bool = True) -> bool:
        on_gpu = not self.device.gpu or self.gpu_minimum(context) <= self.device.gpu.budget
        return on_gpu and self.minimum(context, spilling) <= self.budget.bytes

    def plan(self, context: int, prompt_tokens: int = 0) -> MemoryPlan:
        def remedy(minimum: Callable[[int], int], with_draft: bool) -> str:
            shorter, advice = min(context, max(_SHORT_CONTEXT, prompt_tokens + _SHORT_ANSWER)), []
            if (less := minimum(shorter)) < minimum(context):
                advice.append(f"That is for a context of {context:,} tokens; --context {shorter} needs {less // MB}MB.")
            if with_draft and self.draft and (size := self.draft.weight_bytes):
                advice.append(f"The draft's {format_size(size)} must be resident; --draft lookup has none.")
            return " ".join(advice)

        if not self.fits(context):
            if gpu := self.device.gpu:
                gpu.require(self.gpu_minimum(context), remedy(self.gpu_minimum, True))
            raise self.budget.too_small_error(self.minimum(context), remedy(self.minimum, not gpu))
        return self.planner.plan(self.budget.bytes, context)

    def plan_for(self, text: str, rendered: bool, max_tokens: int | None) -> MemoryPlan:
        """A plan for one known prompt, which is refused now if it is too long. Unless given, the context suits it."""
        context, longest = self.asked_context, self.longest_context
        length = self.prompts.estimate(text, longest) + _ADDED_TOKENS
        if context is None and self.membership:  # whose nodes keep their weights for as long as the context is the same
            context = self.context(length + (max_tokens or _LEAST_ANSWER))
        elif context is None:
            # With a limit on the answer, all that is not needed for it goes to the weights.
            exact = min(longest, length + (max_tokens or longest))
            roomy = self.context(length + min(max_tokens or longest, _LEAST_ANSWER))
            context = exact if max_tokens and self.fits(exact, spilling=False) else min(exact, roomy)
        plan = self.plan(context, length)
        self.prompts.ids(text, context, rendered=rendered, answer=True)
        return plan

    def smallest_plan(self, context: int) -> MemoryPlan:
        return self.planner.plan(max(self.budget.bytes * bool(self.device.gpu), self.minimum(context)), context)

    def engine(self, plan: MemoryPlan, owned: ExitStack, step_tokens: int | None = None) -> tuple[Runner, Scheduler]:
        """Loads the model and any draft, which are closed with what is `owned`."""
        runner = owned.enter_context(closing(self.runner(plan)))
        speculation = owned.enter_context(self.draft.running(plan)) if self.draft else None
        return runner, Scheduler(runner, step_tokens, speculation)

    def runner(self, plan: MemoryPlan) -> Runner:
        return self.stage(plan) if isinstance(self.planner, ArenaPlanner | GpuPlanner) else self.planner.chain(plan)

    def stage(self, plan: MemoryPlan) -> ModelRunner:
        """Downloads the weights unless they are here or stay remote, and reads those that stay resident."""
        shards = self.checkpoint.open_shards()
        process.return_freed_memory()
        return ModelRunner(self.decoder, self.layers, WeightStore(self.weight_map, plan, shards, self.device))
