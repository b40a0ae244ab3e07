"""Opens what `--draft` names, and says how much memory it takes."""

import filecmp
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import cast

from tightfit import ops
from tightfit.checkpoint.checkpoint import NO_ADAPTER
from tightfit.config import EngineConfig, PathOrRepo
from tightfit.engine.prompt_encoder import PromptEncoder
from tightfit.errors import CheckpointError
from tightfit.formats import rounded
from tightfit.kv.options import KVOptions
from tightfit.memory.cost_model import streamed_bytes
from tightfit.memory.gpu_planner import planner_for
from tightfit.memory.loans import MemoryLoans
from tightfit.memory.plan import MemoryPlan
from tightfit.memory.workload import MAX_LIMITED_CONTEXT, DraftBytes, FixedAllocation, Workload
from tightfit.platform import process
from tightfit.platform.arena import ALIGNMENT
from tightfit.runtime.batch import Runner
from tightfit.runtime.model_loader import ModelSpec, open_model
from tightfit.runtime.model_runner import ModelRunner, can_branch
from tightfit.runtime.speculation.draft_memory import DraftMemory
from tightfit.runtime.speculation.proposers import DraftModelProposer
from tightfit.runtime.speculation.speculator import MAX_PROPOSED_NODES, Speculator
from tightfit.sizes import round_up
from tightfit.text.tokenizer import Tokenizer
from tightfit.text.tokenizer_files import find_vocabulary

_CHUNK_TOKENS = 128
_SMALL_DRAFT_DIVISOR = 20  # at a byte for each weight, a small draft takes at most a twentieth of the model's size
_MAX_LOOKUP_ROWS = 32
_LOOKUP_BYTES_DIVISOR = 200  # their logits add at most half a percent to what a step reads
_COMPARED_TOKENS = 512  # of two vocabularies
_SIZE_TOLERANCE = 1.05
UNLIMITED_BYTES = 1 << 50


class DraftSpec:
    """Speculative decoding by n-gram lookup, which takes memory only for the draft tokens' logits."""

    on_hub = False
    weight_bytes = 0
    thread_bytes = 0
    parsing_bytes = 0
    """The peak of reading its tokenizer, which is compared with the model's and then dropped."""
    logit_rows = 16
    """The draft tokens in a step that even the smallest budget has the logits for."""

    def __init__(self, target: ModelSpec) -> None:
        self._target = target
        self._row_bytes = 4 * target.decoder.vocab_size
        self._logits_bytes = self.logit_rows * self._row_bytes
        self.host_bytes = self._logits_bytes if target.device.gpu else 0
        """What it takes of the host's memory, if its `arena_bytes` are on a GPU."""

    def takes_memory(self, free_bytes: int) -> bool:
        """Returns whether a plan must provide its `arena_bytes`, if the arena may have about `free_bytes`."""
        return True

    def arena_bytes(self, pages: int, sequences: int) -> DraftBytes:
        """Returns what it takes beside a model whose KV cache has so many pages and sequences.

        From a budget above the smallest, lookup borrows the memory for more tokens' logits.
        """
        rows = min(_MAX_LOOKUP_ROWS, self._target.weight_map.dense_bytes // _LOOKUP_BYTES_DIVISOR // self._row_bytes)
        loan_bytes = round_up(max(0, rows - self.logit_rows) * self._row_bytes, ALIGNMENT)
        return DraftBytes(fixed=self._logits_bytes, max_loan=loan_bytes)

    def shared_bytes(self, target_plan: MemoryPlan) -> int:
        """Returns the part of its memory that the model's weights get for as long as it stands aside."""
        return 0

    @contextmanager
    def load(self, target: Runner, target_plan: MemoryPlan, loans: MemoryLoans) -> Iterator[Speculator | None]:
        with loans.borrow(target_plan.draft_loan_bytes) as loan:
            logit_rows = self.logit_rows + loan.size // self._row_bytes
            yield Speculator(logit_rows=logit_rows, can_branch=self._drafts_trees(target_plan))

    def _drafts_trees(self, target_plan: MemoryPlan) -> bool:
        """A GPU that holds its weights keeps to chains, since its graphs cannot replay a tree."""
        has_graphs = self._target.device.gpu is not None and not target_plan.ring_bytes
        return can_branch(self._target.decoder, target_plan) and not has_graphs


class DefaultDraftSpec(DraftSpec):
    """What runs without `--draft`: lookup if the dense weights stream, and otherwise nothing.

    It adds nothing to the smallest budget, where it has only the rows of logits that other requests leave unused.
    """

    logit_rows = 0

    def takes_memory(self, free_bytes: int) -> bool:
        return self._target.weight_map.dense_bytes > free_bytes

    @contextmanager
    def load(self, target: Runner, target_plan: MemoryPlan, loans: MemoryLoans) -> Iterator[Speculator | None]:
        with super().load(target, target_plan, loans) if target_plan.ring_bytes else nullcontext() as speculator:
            yield speculator


class DraftModelSpec(DraftSpec):
    """Speculative decoding by a small model. It never streams, since that would cost what it saves.

    On a CPU, its KV cache and its scratch grow on a loan from the target model, and the cache spills past that. Its
    float matrices are rounded as they are read, which leaves the target more memory and makes drafting faster.
    """

    logit_rows = 60

    def __init__(self, name: PathOrRepo, *, target: ModelSpec, prompts: PromptEncoder, kv: KVOptions) -> None:
        """`prompts` and `kv` are those of the `target` model."""
        super().__init__(target)
        # A draft cannot change the answer, so it does not matter whether its weights include an adapter.
        spec = open_model(EngineConfig(model=name, adapter=NO_ADAPTER))
        self._rounding = None
        if not target.device.gpu and not spec.decoder.is_moe:  # experts are looked up only when they are read
            self._rounding = rounded.RoundingResolver(spec.base_checkpoint, _rounded_type(spec, target))
        self._spec = spec = replace(spec, resolver=self._rounding or spec.resolver)
        self._device = target.device
        self._target_vocab_size = target.decoder.vocab_size
        self._kv = KVOptions(limit=kv.limit)
        self._require_same_vocabulary(prompts.tokenizer)
        if not spec.weight_map.has_head:
            raise CheckpointError(f"The draft {spec.name} has no language-model head.")

        self.on_hub = spec.checkpoint.on_hub
        self.weight_bytes = spec.weight_map.dense_bytes + spec.weight_map.expert_bytes
        self.thread_bytes = spec.weight_map.thread_bytes
        self._plan = cache(self._make_plan)
        if host := self._plan(1, 2 * MAX_PROPOSED_NODES).host:
            self.host_bytes += 2 * host.peak_bytes  # since it grows a little with the pages

    def arena_bytes(self, pages: int, sequences: int) -> DraftBytes:
        plan = self._plan(pages, sequences)
        if plan.host:
            return DraftBytes(fixed=self._logits_bytes + plan.arena_bytes)
        max_loan = plan.heap_bytes + plan.scratch_bytes + plan.spare_bytes
        spillable_bytes = max(0, plan.max_heap_bytes - round_up(plan.kv.min_bytes, ALIGNMENT))
        return DraftBytes(
            fixed=max(self._logits_bytes, rounded.WORKING_BYTES) + plan.peak_bytes - max_loan,
            min_loan=max_loan - spillable_bytes,
            max_loan=max_loan,
        )

    def shared_bytes(self, target_plan: MemoryPlan) -> int:
        """Returns the memory of its dense weights, as far as the model has streamed ones that could use it."""
        if not target_plan.is_elastic:
            return 0
        # The model's streamed weights also get the memory of its heap, its scratch and its loans.
        lent_bytes = target_plan.heap_bytes + target_plan.scratch_bytes + target_plan.spare_bytes
        wanted_bytes = streamed_bytes(self._target.weight_map, target_plan) - lent_bytes
        own_bytes = self._plan(target_plan.kv.pages, target_plan.sequences).resident_bytes
        return max(0, min(own_bytes, wanted_bytes)) // ALIGNMENT * ALIGNMENT

    @contextmanager
    def load(self, target: Runner, target_plan: MemoryPlan, loans: MemoryLoans) -> Iterator[Speculator]:
        spec = self._spec
        plan = self._plan(target_plan.kv.pages, target_plan.sequences)
        if not plan.host:
            max_loan = self.arena_bytes(target_plan.kv.pages, target_plan.sequences).max_loan
            plan = _with_smaller_heap(plan, by_bytes=max_loan - target_plan.draft_loan_bytes)
        shards = (self._rounding or spec.base_checkpoint).open_shards()
        began = time.perf_counter()
        with (
            loans.borrow(0) as debt,
            closing(
                ModelRunner.load(
                    spec.decoder,
                    spec.layers,
                    weight_map=spec.weight_map,
                    plan=plan,
                    device=self._device,
                    debt=debt,
                    shards=shards,
                )
            ) as runner,
        ):
            process.return_freed_memory()  # that of rounding, which the logits now need
            proposer = DraftModelProposer(
                runner,
                target_vocab_size=self._target_vocab_size,
                target_can_branch=self._drafts_trees(target_plan),
            )
            memory = None
            if shared_bytes := self.shared_bytes(target_plan):
                memory = DraftMemory(
                    draft=runner.store,
                    target=cast(ModelRunner, target).store,
                    shared_bytes=shared_bytes,
                    slowdown=shared_bytes / streamed_bytes(self._target.weight_map, target_plan),
                    load_seconds=time.perf_counter() - began,
                )
            yield Speculator(proposer, logit_rows=self.logit_rows, can_branch=proposer.can_branch, memory=memory)

    def _require_same_vocabulary(self, target_tokenizer: Tokenizer | None) -> None:
        tokenizer = target_tokenizer
        if not _same_file(tokenizer.path if tokenizer else None, find_vocabulary(self._spec.checkpoint)):
            tokenizer = Tokenizer.find(self._spec.checkpoint)
            self.parsing_bytes = tokenizer.parsing_bytes if tokenizer else 0
        if not _vocabularies_match(target_tokenizer, tokenizer, self._target_vocab_size, self._spec.decoder.vocab_size):
            raise CheckpointError(
                f"The draft {self._spec.name} has another vocabulary than the model. "
                "Use a small model of the same family, or --draft lookup."
            )

    def _make_plan(self, target_pages: int, target_sequences: int) -> MemoryPlan:
        """Plans two sequences for each request that it drafts for, since each may need a snapshot to come back to."""
        running = min(target_sequences, MAX_PROPOSED_NODES)
        pages = 2 * running * (target_pages // target_sequences) if self._kv.limit else target_pages + 2
        planner = planner_for(
            with_unlimited_gpu(self._device),
            self._spec.weight_map,
            self._kv,
            overhead_bytes=self._spec.checkpoint.tensors.own_bytes,
            vocab_size=self._spec.decoder.vocab_size,
            workload=Workload(MAX_PROPOSED_NODES, allocation=FixedAllocation(pages, 2 * running, _CHUNK_TOKENS)),
        )
        context = MAX_LIMITED_CONTEXT if self._kv.limit else pages * ops.PAGE_TOKENS
        return planner.plan(planner.minimum(context) if self._device.gpu else UNLIMITED_BYTES, context)


def is_named(draft: PathOrRepo | None, keyword: str) -> bool:
    """Returns whether the value of `--draft` is this keyword, and so not a model."""
    return isinstance(draft, str) and draft.strip().lower() == keyword


def with_unlimited_gpu(device: ops.Device) -> ops.Device:
    """Returns a device on which a draft is planned as resident. The target's plan then pays for that."""
    return device._replace(gpu=device.gpu and device.gpu._replace(requested_bytes=None, available=UNLIMITED_BYTES))


def open_draft(
    name: PathOrRepo | None, *, target: ModelSpec, prompts: PromptEncoder, kv: KVOptions
) -> DraftSpec | None:
    if name is None:
        # On a GPU, eager torch's last bits depend on the batch, so drafts are made only on request.
        return DefaultDraftSpec(target) if target.computes_logits and not target.device.gpu else None
    if is_named(name, "none"):
        return None
    if is_named(name, "lookup"):
        return DraftSpec(target)
    return DraftModelSpec(name, target=target, prompts=prompts, kv=kv)


def _rounded_type(draft: ModelSpec, target: ModelSpec) -> rounded.RoundedType:
    """Chooses 8 bits for a draft that is so small that its guesses matter more than its memory, and otherwise 4."""
    parameters = sum(weight.rows * weight.columns for weight in draft.weight_map.dense_weights())
    target_bytes = target.weight_map.dense_bytes + target.weight_map.expert_bytes
    return "q8_0" if parameters <= target_bytes // _SMALL_DRAFT_DIVISOR else "q4_1"


def _with_smaller_heap(plan: MemoryPlan, *, by_bytes: int) -> MemoryPlan:
    """Shrinks the heap of a plan in which the weights never lend, and the spare memory that it would grow into."""
    spare_bytes = plan.heap_bytes + plan.spare_bytes - by_bytes
    return replace(plan, heap_bytes=0, max_heap_bytes=plan.max_heap_bytes - by_bytes, spare_bytes=spare_bytes)


def _same_file(one: Path | None, other: Path | None) -> bool:
    return one is not None and other is not None and filecmp.cmp(one, other, shallow=False)


def _vocabularies_match(one: Tokenizer | None, other: Tokenizer | None, size: int, other_size: int) -> bool:
    """Compares a sample of tokens. Models of one family may differ in their padding and their last, special tokens."""
    if one is None or other is None or max(size, other_size) > _SIZE_TOLERANCE * min(size, other_size):
        return size == other_size
    ids = range(0, min(size, other_size) * 9 // 10, max(1, size // _COMPARED_TOKENS))
    return all(one.token_bytes(token_id) == other.token_bytes(token_id) for token_id in ids)
