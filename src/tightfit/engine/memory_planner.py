"""Decides how an engine spends its budget: the context, the smallest budget that works, and the plan.

This class accounts for what lies outside the arena, such as Python, the tokenizer and a server's buffers. The arena
itself is divided by an `ArenaPlanner`, or by its counterpart for a GPU or a cluster.
"""

from bisect import bisect_right
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from tightfit.engine.draft import UNLIMITED_BYTES, DraftSpec
from tightfit.engine.grammar_slots import GRAMMAR_SLOT_BYTES
from tightfit.engine.process_overhead import OpenedModel, guest_overhead, measure_opening_peak, measure_overhead
from tightfit.engine.prompt_cache_options import PromptCacheOptions, prompt_cache_bytes
from tightfit.engine.prompt_encoder import PromptEncoder
from tightfit.engine.request_memory import RequestPools
from tightfit.engine.task_loan import FULL_TASK_RESERVE, MIN_TASK_RESERVE, min_task_bytes, useful_task_bytes
from tightfit.engine.text_memory import ID_BYTES, max_encoding_bytes
from tightfit.errors import CheckpointError
from tightfit.kv.options import KVOptions
from tightfit.memory.budget import Budget
from tightfit.memory.gpu_planner import GpuPlanner, planner_for
from tightfit.memory.loans import MemoryLoans
from tightfit.memory.plan import MemoryPlan
from tightfit.memory.planner import ArenaPlanner
from tightfit.memory.workload import MAX_LIMITED_CONTEXT, SINGLE_USER, Reserve, Workload
from tightfit.ops import PAGE_TOKENS
from tightfit.runtime.batch import Runner
from tightfit.runtime.block_manager import MAX_CACHED_TOKENS
from tightfit.runtime.model_loader import PRISM_MAX_TOKENS, ModelSpec
from tightfit.runtime.model_runner import ModelRunner
from tightfit.runtime.offline_batch_planner import LocalOfflinePlanner, OfflinePlanner
from tightfit.sizes import MB, format_size, round_up
from tightfit.text.structured_output import COMPILATION_BYTES, MATCHER_BYTES, MATCHER_TOKEN_BYTES, index_bytes

if TYPE_CHECKING:
    from tightfit.cluster.membership import Membership
    from tightfit.cluster.planner import ClusterModel, ClusterPlanner
    from tightfit.engine.embedding.embedder import Embedder

# A refusal also names the budget for a context of this size, or for the prompt and a short answer.
_SHORT_CONTEXT = 128
_SHORT_ANSWER = 32
_MIN_ANSWER = 256  # tokens that a context is raised to hold after a known prompt
_ADDED_TOKENS = 8  # that a tokenizer may add to a prompt, such as the one that starts a text

_EMBEDDING_WORKLOAD = Workload(running=16, sequences=16)  # texts are short, so a batch needs more of them
_MIN_GUEST_SHARE = 1 / 4

_DECISION_HEAD_CONTEXT = 16384  # a joint head holds all of a prompt's states, which cannot spill
_MIN_LIMITED_CONTEXT = 4096
_LIMITED_TEXT_DIVISOR = 4  # with `--kv-limit`, a quarter of the memory above the minimum may hold a longer text
_UNUSED_DIVISOR = 2  # unused overhead adds at most half to the memory above the minimum
_TASK_DIVISOR = 2  # half of the memory above the minimum may be borrowed to encode long texts beside the weights


class MemoryPlanner:
    """Plans the memory of one model. It never changes: each `with_` method returns a new planner."""

    def __init__(
        self,
        spec: ModelSpec,
        *,
        budget: Budget,
        prompts: PromptEncoder,
        kv: KVOptions,
        asked_context: int | None,
        draft: DraftSpec | None,
        membership: "Membership | None",
        guest: "MemoryPlanner | None" = None,
        is_guest: bool = False,
    ) -> None:
        """Measures the process, so all that it names must be open already.

        A guest is a second model in the process, with an engine of its own. Its budget is a part of this model's, and
        covers neither the process nor the guest's tokenizer.
        """
        self.spec = spec
        self.budget = budget
        self.prompts = prompts
        self.kv = kv
        self.draft = draft
        self.membership = membership
        self.asked_context = asked_context
        self.guest = guest
        self.embedder: Embedder | None = None
        self.embedding_refusal = ""
        """Why the model has no `embedder`."""
        self._open_embedder(context_flag="--embedding-context" if is_guest else "--context")
        self.max_context = asked_context or _default_max_context(spec, kv)
        if self.embedder and (is_guest or spec.decoder.is_encoder):
            self.max_context = self.embedder.max_tokens
        self.max_grammars = 0
        """How many requests may follow a grammar at once."""
        self.request_pools: RequestPools | None = None
        """What a server's requests may borrow."""
        self.prompt_cache: PromptCacheOptions | None = None

        self.opened = OpenedModel(spec, prompts.tokenizer, draft, membership)
        models = [guest.opened, self.opened] if guest else [self.opened]
        self.overhead = guest_overhead(self.opened) if is_guest else measure_overhead(budget, models)
        """The bytes outside the arena, but for those that grow with the context."""
        if self.embedder:
            self.overhead += self.embedder.pooler.weight_bytes
        self.opening_peak = 0 if is_guest else measure_opening_peak(budget, models)
        """The peak that opening the model has reached already. No smaller budget can be kept."""
        self._workload = _EMBEDDING_WORKLOAD._replace(reserves_own_text=is_guest) if self.embedder else SINGLE_USER
        self._set_aside = Reserve()
        self._loanable = Reserve()
        self._for_tasks = self.embedder.task_reserve if self.embedder else Reserve()
        self.arena_planner = self._create_arena_planner()

    def with_kv(self, kv: KVOptions) -> Self:
        """Returns a planner for another KV cache, and for one user."""
        other = copy(self)
        other.kv = kv
        return other.with_workload(SINGLE_USER)

    def with_workload(self, workload: Workload) -> Self:
        """Returns a planner for another number of concurrent requests."""
        other = copy(self)
        other._workload = workload
        other.arena_planner = other._create_arena_planner()
        return other

    def with_reserve(
        self, size: int, *, per_context_token: int = 0, per_cached_token: int = 0, loanable: bool = False
    ) -> Self:
        """Returns a planner that leaves the caller `size` more bytes, and more for each token of context or cache.

        A `loanable` reserve may be used only under a loan from `Engine.loans`.
        """
        other = copy(self)
        if loanable:
            other._loanable = self._loanable.plus(Reserve(size, per_context_token, per_cached_token))
        else:
            other.overhead += size
            other._set_aside = self._set_aside.plus(Reserve(0, per_context_token, per_cached_token))
        other.arena_planner = other._create_arena_planner()
        return other

    def with_task_reserve(self, reserve: Reserve) -> Self:
        """Returns a planner under which the engine can borrow this much more for its tasks' `loan_bytes`."""
        other = copy(self)
        other._for_tasks = self._for_tasks.plus(reserve)
        other.arena_planner = other._create_arena_planner()
        return other

    def with_prompt_cache(self, options: PromptCacheOptions) -> Self:
        """Returns a planner whose engine keeps prompts on disk."""
        other = self.with_reserve(prompt_cache_bytes(self.spec))
        other.prompt_cache = options
        return other

    def with_grammars(self, count: int) -> Self:
        """Returns a planner under which `count` requests may follow a grammar at once."""
        size = index_bytes(self.spec.decoder.vocab_size) + COMPILATION_BYTES + MATCHER_BYTES
        size += (count - 1) * GRAMMAR_SLOT_BYTES
        other = self.with_reserve(size, per_context_token=MATCHER_TOKEN_BYTES, loanable=True)
        other.max_grammars = count
        return other

    def with_request_pools(self, pools: RequestPools) -> Self:
        """Returns a planner under which a server's requests may borrow from these pools."""
        other = copy(self)
        other.request_pools = pools
        other._loanable = self._loanable.plus(Reserve(by_context=(pools.total_bytes,)))
        other.arena_planner = other._create_arena_planner()
        return other

    def with_guest_budget(self, spare_bytes: int) -> Self:
        """Returns a planner that sets the guest's memory aside: its minimum, and its share of `spare_bytes`.

        That share is in proportion to its weights, and at least a quarter, but no more than it can use.
        """
        if self.guest is None:
            return self
        guest = copy(self.guest)
        context = guest.max_context
        weights_share = _weight_bytes(guest.spec) / (_weight_bytes(guest.spec) + _weight_bytes(self.spec))
        min_bytes = guest.minimum(context)
        useful_bytes = guest.arena_planner.plan(UNLIMITED_BYTES, context).peak_bytes
        share_bytes = int(max(_MIN_GUEST_SHARE, weights_share) * spare_bytes)
        guest.budget = copy(self.budget)
        guest.budget.bytes = max(min_bytes, min(useful_bytes, min_bytes + share_bytes))
        other = self.with_reserve(guest.budget.bytes)
        other.guest = guest
        return other

    def require_embedder(self) -> "Embedder":
        if self.embedder is None:
            raise CheckpointError(self.embedding_refusal)
        return self.embedder

    @property
    def unloads_to_encode(self) -> bool:
        """Whether a text that needs more memory than the arena can lend is encoded in the arena's place."""
        return self._reserves_text and not self.membership and not self.spec.device.gpu

    def max_cached_tokens(self, context: int) -> int:
        """Returns how many tokens the prefix cache's prompts may have together."""
        return self.request_pools.cached_tokens(context) if self.request_pools else MAX_CACHED_TOKENS

    def context(self, at_least: int = 0) -> int:
        """Returns the context that was asked for, or else the model's own limit.

        The budget chooses it in two cases, and then provides `at_least` if it can: on a GPU, whose KV cache cannot
        spill, and with a KV limit, where a text may go on past the model's limit.
        """
        return self.context_at(self.budget.bytes // MB * MB, at_least)

    def min_context(self) -> int:
        """Returns the context at the smallest budget."""
        return self.context_at(0)

    def context_at(self, budget: int, at_least: int = 0) -> int:
        """Returns what `context` would for another budget."""
        if self.asked_context:
            return self.asked_context
        if self.kv.limit:
            shortest = min(self.max_context, max(self.spec.decoder.max_context, _MIN_LIMITED_CONTEXT, at_least))
            minimum = self._running_peak(shortest)
            allowed_bytes = minimum + (budget - minimum) // _LIMITED_TEXT_DIVISOR
            longer = range(shortest + PAGE_TOKENS, self.max_context + 1, PAGE_TOKENS)
            return shortest + PAGE_TOKENS * bisect_right(longer, allowed_bytes, key=self._running_peak)
        if isinstance(self.arena_planner, GpuPlanner):
            return self.arena_planner.default_context(budget, limit=self.max_context, at_least=at_least)
        return self.max_context

    def minimum(self, context: int) -> int:
        """Returns the smallest budget for a context."""
        return round_up(max(self._running_peak(context), self.opening_peak), MB)

    def gpu_minimum(self, context: int) -> int:
        if isinstance(self.arena_planner, GpuPlanner):
            return round_up(self.arena_planner.gpu_minimum(context), MB)
        return 0

    def fits(self, context: int) -> bool:
        gpu = self.spec.device.gpu
        fits_gpu = gpu is None or self.gpu_minimum(context) <= gpu.budget
        return fits_gpu and self.minimum(context) <= self.budget.bytes

    def plan(self, context: int | None = None, prompt_tokens: int = 0) -> MemoryPlan:
        """Returns the plan for a context, by default `self.context()`. A budget that is too small is refused."""
        context = context or self.context()
        if not self.fits(context):
            gpu = self.spec.device.gpu
            if gpu:
                remedy = self._remedy(self.gpu_minimum, context, prompt_tokens, holds_draft=True)
                gpu.require(self.gpu_minimum(context), remedy)
            remedy = self._remedy(self.minimum, context, prompt_tokens, holds_draft=not gpu)
            raise self.budget.too_small_error(self.minimum(context), remedy)
        return self._with_memory_for_long_texts(context).arena_planner.plan(self.budget.bytes, context)

    def plan_for_prompt(self, text: str, *, rendered: bool, max_tokens: int | None) -> MemoryPlan:
        """Returns a plan for one known prompt. A prompt that is too long is refused now."""
        prompt_tokens = self.prompts.estimate_tokens(text, self.max_context) + _ADDED_TOKENS
        plan = self.plan(self.asked_context or self._context_for(prompt_tokens, max_tokens), prompt_tokens)
        self.prompts.encode_to_array(text, plan.context, rendered=rendered, answer=True)
        return plan

    def enlarge(self, plan: MemoryPlan, *, library_bytes: int = 0) -> MemoryPlan:
        """Downloads the weights, and returns a plan whose arena also has the overhead that the process does not use.

        Call it just before loading. `library_bytes` is the part of the reserves that is for modules imported by now.
        """
        if self.membership or not plan.is_elastic or self._downloads_while_loaded:
            return plan
        self.spec.checkpoint.open_shards()  # a download takes memory, so it must be over before the measurement
        surplus_bytes = self.budget.bytes - self.minimum(plan.context)
        unused_bytes = min(self.budget.unused_bytes(library_bytes=library_bytes), surplus_bytes // _UNUSED_DIVISOR)
        arena_planner = self._with_memory_for_long_texts(plan.context).arena_planner
        larger = arena_planner.plan(self.budget.bytes + unused_bytes, plan.context)
        return replace(larger, overhead_bytes=larger.overhead_bytes - unused_bytes)

    def smallest_plan(self, context: int) -> MemoryPlan:
        """Returns the plan at the smallest budget. With a GPU, the host keeps its budget if that is enough."""
        host_budget = self.budget.bytes if self.spec.device.gpu else 0
        return self.arena_planner.plan(max(host_budget, self.minimum(context)), context)

    def load_runner(self, plan: MemoryPlan, loans: MemoryLoans | None = None) -> Runner:
        """Loads the weights as `plan` says, here or on the cluster. They make way for what is borrowed from `loans`."""
        if not isinstance(self.arena_planner, ArenaPlanner | GpuPlanner):
            return self.arena_planner.load_runner(plan)
        spec = self.spec
        return ModelRunner.load(
            spec.decoder,
            spec.layers,
            weight_map=spec.weight_map,
            plan=plan,
            device=spec.device,
            loans=loans,
            withheld_bytes=self.draft.shared_bytes(plan) if self.draft else 0,
        )

    def offline_planner(self, *, floats_per_token: int) -> OfflinePlanner:
        """Returns a planner for batches that keep no state. The caller holds `floats_per_token` for each token."""
        if self.membership:
            return self._cluster_model(self.membership).offline_planner(floats_per_token)
        spec = self.spec
        return LocalOfflinePlanner(spec.decoder, spec.layers, spec.weight_map, spec.device, floats_per_token)

    @property
    def _downloads_while_loaded(self) -> bool:
        """Whether the Hub's client may need its working memory after the arena is full."""
        guest_on_hub = self.guest is not None and self.guest.opened.uses_hub
        return self.spec.checkpoint.is_remote or guest_on_hub or bool(self.draft and self.draft.on_hub)

    @property
    def _reserves_text(self) -> bool:
        return not self._workload.serving and not self._workload.reserves_own_text

    def _running_peak(self, context: int) -> int:
        """Returns the least that the process takes with the model loaded, or with the longest text in its place."""
        loaded_bytes = self.arena_planner.minimum(context)
        if not self.unloads_to_encode:
            return loaded_bytes
        held = self._set_aside.plus(self._loanable).plus(self._for_tasks)
        held_bytes = held.bytes(context=context, cached_tokens=context) + context * ID_BYTES
        return max(loaded_bytes, self.overhead + held_bytes + max_encoding_bytes(context))

    def _with_memory_for_long_texts(self, context: int) -> Self:
        """Returns a planner that can lend some of the budget above the minimum, so that it seldom unloads to encode."""
        if not self.unloads_to_encode:
            return self
        share_bytes = (self.budget.bytes - self.arena_planner.minimum(context)) // _TASK_DIVISOR
        return self.with_task_reserve(Reserve(min(share_bytes, useful_task_bytes(context) - min_task_bytes(context))))

    def _context_for(self, prompt_tokens: int, max_tokens: int | None) -> int:
        """Returns the default context, or one that is just long enough for a limited answer if that is better.

        It is better where it spares a GPU's memory for the weights, or where the budget is too small for the default.
        """
        context = self.context(prompt_tokens + min(max_tokens or _MIN_ANSWER, _MIN_ANSWER))
        if not max_tokens:
            return context
        needed = min(self.max_context, prompt_tokens + max_tokens)
        if self.spec.device.gpu or self.kv.limit:
            return needed if self.fits(needed) else min(needed, context)
        return context if self.fits(context) else needed

    def _remedy(self, minimum: Callable[[int], int], context: int, prompt_tokens: int, *, holds_draft: bool) -> str:
        """Returns the ways to need less of the memory whose `minimum` is too large."""
        advice = []
        shorter = min(context, max(_SHORT_CONTEXT, prompt_tokens + _SHORT_ANSWER))
        if minimum(shorter) < minimum(context):
            size = minimum(shorter) // MB
            advice.append(f"That is for a context of {context:,} tokens; --context {shorter} needs {size}MB.")
        if holds_draft and self.draft and self.draft.weight_bytes:
            size_text = format_size(self.draft.weight_bytes)
            advice.append(f"The draft's {size_text} must be resident; --draft lookup has none.")
        return " ".join(advice)

    def _open_embedder(self, *, context_flag: str) -> None:
        """Reads any sentence-transformers files. If they are refused, the model can still do all else but embed."""
        spec = self.spec
        if not spec.decoder.is_encoder and spec.checkpoint.source.size("modules.json") is None:
            self.embedding_refusal = (
                f"{spec.name} is not an embedding model: it has no modules.json that says how to pool its states."
            )
            return
        from tightfit.engine.embedding.embedder import Embedder

        try:
            self.embedder = Embedder(spec, self.prompts, asked_context=self.asked_context, flag=context_flag)
        except CheckpointError as error:
            self.embedding_refusal = str(error)

    def _create_arena_planner(self) -> "ArenaPlanner | GpuPlanner | ClusterPlanner":
        for_tasks = self._for_tasks
        if self._reserves_text:
            for_tasks = for_tasks.plus(MIN_TASK_RESERVE if self.unloads_to_encode else FULL_TASK_RESERVE)
        draft = self.draft if self.draft and self.draft.takes_memory(self.budget.bytes - self.overhead) else None
        workload = self._workload._replace(
            longest_unsplit=self.max_context if self.spec.decoder.is_encoder else 0,
            set_aside=self._set_aside,
            loanable=self._loanable,
            for_tasks=for_tasks,
            draft_bytes=draft.arena_bytes if draft else None,
        )
        if self.membership:
            return self._cluster_model(self.membership).planner(self.overhead, workload)
        spec = self.spec
        return planner_for(
            spec.device,
            spec.weight_map,
            self.kv,
            overhead_bytes=self.overhead,
            vocab_size=0 if self.embedder and not spec.computes_logits else spec.decoder.vocab_size,
            remote=spec.checkpoint.is_remote,
            workload=workload,
        )

    def _cluster_model(self, membership: "Membership") -> "ClusterModel":
        from tightfit.cluster.planner import ClusterModel

        spec = self.spec
        return ClusterModel(
            membership, spec.weight_map, spec.decoder.vocab_size, spec.positions, self.kv, spec.sticky_experts
        )


def _weight_bytes(spec: ModelSpec) -> int:
    return spec.weight_map.dense_bytes + spec.weight_map.expert_bytes


def _default_max_context(spec: ModelSpec, kv: KVOptions) -> int:
    if spec.is_prism:
        return min(spec.decoder.max_context, PRISM_MAX_TOKENS)
    if spec.has_decision_head:
        return min(spec.decoder.max_context, _DECISION_HEAD_CONTEXT)
    return MAX_LIMITED_CONTEXT if kv.limit else spec.decoder.max_context
