"""What `--draft` names, and the memory that it takes."""

import filecmp
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

from tightfit import ops
from tightfit.base.errors import CheckpointError
from tightfit.checkpoint import NO_ADAPTER, Checkpoint
from tightfit.engine.drafts import Lookup, SmallModel
from tightfit.engine.prompts import Prompts
from tightfit.engine.speculation import MOST_GUESSES, Speculation
from tightfit.engine.stage import Stage
from tightfit.formats import Formats
from tightfit.kv.options import KvOptions
from tightfit.memory.card_plan import planner_for
from tightfit.memory.catalog import Catalog
from tightfit.memory.plan import ENDLESS_CONTEXT, Allotment, Demand, Plan
from tightfit.memory.store import Store
from tightfit.models import build_network
from tightfit.text.files import find_vocabulary
from tightfit.text.tokenizer import Tokenizer

_CHUNK_TOKENS, _COMPARED_TOKENS, _AMPLE = 128, 512, 1 << 50


class Draft:
    """Guesses from the context. It takes room only for the guesses' logits."""

    on_hub, weight_bytes, thread_bytes = False, 0, 0
    parsing_bytes = 0
    """The peak of reading its tokenizer, which is compared with the model's and then dropped."""

    def __init__(self, vocabulary: int, device: ops.Device) -> None:
        self._logits_bytes, self._device = 4 * MOST_GUESSES * vocabulary, device
        self.host_bytes = self._logits_bytes if device.card else 0
        """What it takes of the host's memory, if its `bytes` are on a card."""

    def bytes(self, pages: int, sequences: int) -> int:
        """Beside a model whose cache holds so much."""
        return self._logits_bytes

    @contextmanager
    def running(self, beside: Plan) -> Iterator[Speculation]:
        yield Speculation(Lookup())


class DraftModel(Draft):
    """It is always resident, since reading it for every guess would cost what guessing saves."""

    def __init__(
        self, name: str | os.PathLike[str], prompts: Prompts, vocabulary: int, kv: KvOptions, device: ops.Device
    ) -> None:
        """`prompts`, `vocabulary` and `kv` are those of the model that it drafts for."""
        super().__init__(vocabulary, device)
        checkpoint = Checkpoint(name, adapter=NO_ADAPTER)  # a draft's own weights cannot change the answer
        self._kv = KvOptions(limit=kv.limit)
        self._network = network = build_network(checkpoint.config)
        self._target_vocabulary = vocabulary
        self._vocabulary, self._layers = min(vocabulary, network.vocabulary), range(len(network.layers))
        tokenizer = prompts.tokenizer
        if not _same_file(tokenizer.path if tokenizer else None, find_vocabulary(checkpoint)):
            tokenizer = Tokenizer.find(checkpoint)
            self.parsing_bytes = tokenizer.parsing_bytes if tokenizer else 0
        if not _alike(prompts.tokenizer, tokenizer, vocabulary, network.vocabulary):
            raise CheckpointError(
                f"The draft {checkpoint.source.name} has another vocabulary than the model. "
                "Use a small model of the same family, or --draft lookup."
            )
        self._catalog = catalog = Catalog(network.needs(self._layers), Formats(checkpoint))
        if not catalog.has_head:
            raise CheckpointError(f"The draft {checkpoint.source.name} has no language-model head.")
        self.on_hub, self.weight_bytes = checkpoint.on_hub, catalog.dense_bytes + catalog.expert_bytes
        self.thread_bytes = catalog.thread_bytes
        self._plan = cache(self._make_plan)
        if host := self._plan(1, MOST_GUESSES).host:
            self.host_bytes += 2 * host.peak  # since it grows a little with the pages

    def bytes(self, pages: int, sequences: int) -> int:
        plan = self._plan(pages, sequences)
        return self._logits_bytes + (plan.arena if plan.host else plan.peak)

    @contextmanager
    def running(self, beside: Plan) -> Iterator[Speculation]:
        plan, shards = self._plan(beside.kv.pages, beside.sequences), self._catalog.formats.checkpoint.shards()
        with closing(Stage(self._network, self._layers, Store(self._catalog, plan, shards, self._device))) as stage:
            yield Speculation(SmallModel(stage, self._vocabulary, self._target_vocabulary))

    def _make_plan(self, pages: int, sequences: int) -> Plan:
        """Each text that it guesses for may need a copy to come back to."""
        running, catalog = min(sequences, MOST_GUESSES // 2), self._catalog
        pages = 2 * running * (pages // sequences) if self._kv.limit else pages + 2
        demand = Demand(running, allotted=Allotment(pages, 2 * running, _CHUNK_TOKENS))
        overhead = catalog.formats.checkpoint.tensors.own_bytes
        card = self._device.card and self._device.card._replace(asked=None, available=_AMPLE)
        planner = planner_for(
            self._device._replace(card=card), catalog, self._kv, overhead, self._network.vocabulary, demand=demand
        )
        context = ENDLESS_CONTEXT if self._kv.limit else pages * ops.PAGE_TOKENS
        return planner.plan(planner.minimum(context) if card else _AMPLE, context)


def choose_draft(
    name: str | os.PathLike[str], prompts: Prompts, vocabulary: int, kv: KvOptions, device: ops.Device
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
