"""What `--draft` names, and the memory that it takes."""

import filecmp
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

from tightfit import ops
from tightfit.checkpoint.checkpoint import NO_ADAPTER, Checkpoint
from tightfit.engine.prompt_encoder import PromptEncoder
from tightfit.errors import CheckpointError
from tightfit.formats.resolver import WeightResolver
from tightfit.kv.options import KVOptions
from tightfit.memory.gpu_planner import planner_for
from tightfit.memory.planner import ENDLESS_CONTEXT, FixedAllocation, MemoryPlan, Workload
from tightfit.memory.weight_map import WeightMap
from tightfit.memory.weight_store import WeightStore
from tightfit.models.registry import build_decoder
from tightfit.runtime.model_runner import ModelRunner
from tightfit.runtime.speculation.proposers import DraftModelProposer, NgramProposer
from tightfit.runtime.speculation.speculator import MAX_DRAFT_TOKENS, Speculator
from tightfit.text.tokenizer import Tokenizer
from tightfit.text.tokenizer_files import find_vocabulary

_CHUNK_TOKENS, _COMPARED_TOKENS, _AMPLE = 128, 512, 1 << 50


class Draft:
    """Guesses from the context. It takes room only for the guesses' logits."""

    on_hub, weight_bytes, thread_bytes = False, 0, 0
    parsing_bytes = 0
    """The peak of reading its tokenizer, which is compared with the model's and then dropped."""

    def __init__(self, vocabulary: int, device: ops.Device) -> None:
        self._logits_bytes, self._device = 4 * MAX_DRAFT_TOKENS * vocabulary, device
        self.host_bytes = self._logits_bytes if device.gpu else 0
        """What it takes of the host's memory, if its `bytes` are on a card."""

    def bytes(self, pages: int, sequences: int) -> int:
        """Beside a model whose cache holds so much."""
        return self._logits_bytes

    @contextmanager
    def running(self, beside: MemoryPlan) -> Iterator[Speculator]:
        yield Speculator(NgramProposer())


class DraftModel(Draft):
    """It is always resident, since reading it for every guess would cost what guessing saves."""

    def __init__(
        self, name: str | os.PathLike[str], prompts: PromptEncoder, vocabulary: int, kv: KVOptions, device: ops.Device
    ) -> None:
        """`prompts`, `vocabulary` and `kv` are those of the model that it drafts for."""
        super().__init__(vocabulary, device)
        checkpoint = Checkpoint(name, adapter=NO_ADAPTER)  # a draft's own weights cannot change the answer
        self._kv = KVOptions(limit=kv.limit)
        self._decoder = decoder = build_decoder(checkpoint.config)
        self._target_vocabulary = vocabulary
        self._vocabulary, self._layers = min(vocabulary, decoder.vocab_size), range(len(decoder.layers))
        tokenizer = prompts.tokenizer
        if not _same_file(tokenizer.path if tokenizer else None, find_vocabulary(checkpoint)):
            tokenizer = Tokenizer.find(checkpoint)
            self.parsing_bytes = tokenizer.parsing_bytes if tokenizer else 0
        if not _alike(prompts.tokenizer, tokenizer, vocabulary, decoder.vocab_size):
            raise CheckpointError(
                f"The draft {checkpoint.source.name} has another vocabulary than the model. "
                "Use a small model of the same family, or --draft lookup."
            )
        self._weight_map = weight_map = WeightMap(decoder.needs(self._layers), WeightResolver(checkpoint))
        if not weight_map.has_head:
            raise CheckpointError(f"The draft {checkpoint.source.name} has no language-model head.")
        self.on_hub, self.weight_bytes = checkpoint.on_hub, weight_map.dense_bytes + weight_map.expert_bytes
        self.thread_bytes = weight_map.thread_bytes
        self._plan = cache(self._make_plan)
        if host := self._plan(1, MAX_DRAFT_TOKENS).host:
            self.host_bytes += 2 * host.peak  # since it grows a little with the pages

    def bytes(self, pages: int, sequences: int) -> int:
        plan = self._plan(pages, sequences)
        return self._logits_bytes + (plan.arena if plan.host else plan.peak)

    @contextmanager
    def running(self, beside: MemoryPlan) -> Iterator[Speculator]:
        plan, shards = self._plan(beside.kv.pages, beside.sequences), self._weight_map.formats.checkpoint.open_shards()
        with closing(
            ModelRunner(self._decoder, self._layers, WeightStore(self._weight_map, plan, shards, self._device))
        ) as stage:
            yield Speculator(DraftModelProposer(stage, self._vocabulary, self._target_vocabulary))

    def _make_plan(self, pages: int, sequences: int) -> MemoryPlan:
        """Each text that it guesses for may need a copy to come back to."""
        running, weight_map = min(sequences, MAX_DRAFT_TOKENS // 2), self._weight_map
        pages = 2 * running * (pages // sequences) if self._kv.limit else pages + 2
        workload = Workload(running, allocation=FixedAllocation(pages, 2 * running, _CHUNK_TOKENS))
        overhead = weight_map.formats.checkpoint.tensors.own_bytes
        gpu = self._device.gpu and self._device.gpu._replace(asked=None, available=_AMPLE)
        planner = planner_for(
            self._device._replace(gpu=gpu), weight_map, self._kv, overhead, self._decoder.vocab_size, workload=workload
        )
        context = ENDLESS_CONTEXT if self._kv.limit else pages * ops.PAGE_TOKENS
        return planner.plan(planner.minimum(context) if gpu else _AMPLE, context)


def choose_draft(
    name: str | os.PathLike[str], prompts: PromptEncoder, vocabulary: int, kv: KVOptions, device: ops.Device
) -> Draft:
    lookup = isinstance(name, str) and name.strip().lower() == "lookup"
    return Draft(vocabulary, device) if lookup else DraftModel(name, prompts, vocabulary, kv, device)


def _same_file(ours: Path | None, theirs: Path | None) -> bool:
    return ours is not None and theirs is not None and filecmp.cmp(ours, theirs, shallow=False)


def _alike(ours: Tokenizer | None, theirs: Tokenizer | None, size: int, other_size: int) -> bool:
    """Models of one family may differ in their padding and their last, special tokens."""
    if ours is None or theirs is None or size > 1.05 * other_size or other_size > 1.05 * size:
        return size == other_size
    ids = range(0, min(size, other_size) * 9 // 10, max(1, size // _COMPARED_TOKENS))
    return all(ours.token_bytes(id) == theirs.token_bytes(id) for id in ids)
