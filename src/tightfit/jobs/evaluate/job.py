"""Perplexity, and a model's distance from a reference, inside one budget.

Each model's layers run in turn, with all of the budget. Then both heads share it, for a block of tokens at a time.
"""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from tightfit.config import EngineConfig, PathOrRepo
from tightfit.engine.loader import Hardware, create_planner, parse_kv
from tightfit.errors import TightfitError, check_integer
from tightfit.jobs.evaluate.subject import EvaluatedModel, read_outputs, write_states
from tightfit.jobs.evaluate.text import read_chunks
from tightfit.ops import PAGE_TOKENS
from tightfit.platform import process
from tightfit.platform.folders import TemporaryFile
from tightfit.progress import Progress
from tightfit.runtime.divergence import DivergenceTally, Scores
from tightfit.runtime.offline_runner import OfflineRunner
from tightfit.sizes import MB, round_up
from tightfit.text.corpus import ENCODING_BYTES
from tightfit.text.tokenizer import Tokenizer

_MOST_TOKENS = 1 << 24
_LEAST_BLOCK, _USUAL_BLOCK = 8, 128  # tokens whose logits are in hand at once
_PER_VOCABULARY_ENTRY = 48  # one token's logits in float64, several times over


class Evaluation:
    """A job that has been checked in every way that needs no weight, and is ready to `run`.

    Each chunk of the text starts from an empty context, and the predictions made in its second half are scored.
    """

    def __init__(
        self,
        config: EngineConfig,
        hardware: Hardware,
        *,
        reference: PathOrRepo | None,
        text: Path,
        chunks: int,
        chunk_tokens: int,
        progress: Progress | None = None,
    ) -> None:
        """The `reference` model has an exact KV cache. `progress` lets `--kv auto` measure the model.

        On a cluster, the layers run there and the heads here. A relay has only the model's layers.
        """
        check_integer("--chunks", chunks, 1, _MOST_TOKENS // check_integer("--chunk-tokens", chunk_tokens, 3, 1 << 20))
        budget, gpu, cluster_client = hardware
        kv = parse_kv(config)
        if kv.auto:
            kv = create_planner(config, hardware, progress=progress).kv
        self._subjects = subjects = [EvaluatedModel(config, hardware, chunk_tokens=chunk_tokens, kv=kv)]
        if reference is not None:
            subjects.append(EvaluatedModel(config.for_reference(reference), hardware, chunk_tokens=chunk_tokens))
        checkpoints = [subject.spec.base_checkpoint for subject in subjects]
        threads = subjects[0].spec.device.threads
        self._by_states = not all(subject.has_head for subject in subjects)
        self._check_shapes(chunk_tokens)
        self._tokenizer_bytes = self._parsing_bytes = 0
        self._chunks = self._encode(text, chunk_tokens, chunks)
        self._scored = slice(chunk_tokens // 2, -1)
        self._paged = round_up(chunk_tokens, PAGE_TOKENS)  # since each chunk begins a KV page of its own
        places = cluster_client, None if cluster_client and cluster_client.chained else cluster_client
        self._bodies = [each.body(self._by_states, place) for each, place in zip(subjects, places, strict=False)]
        self._heads = [] if self._by_states else [subject.head() for subject in subjects]
        if gpu:
            each = max((head.gpu_minimum(_USUAL_BLOCK) - gpu.overhead for head in self._heads), default=0)
            bodies = (body.gpu_minimum(self._paged) for body in self._bodies if isinstance(body, OfflineRunner))
            gpu.require(max(gpu.overhead + len(self._heads) * each, *bodies))
            share = (gpu.budget - gpu.overhead) // 2 * (len(self._heads) - 1)
            self._heads = [subject.head(share) for subject in subjects[: len(self._heads)]]
        self.steps = self._chunks.size * sum(len(subject.decoder.layers) + 1 for subject in subjects)
        """What `run` advances by in all."""

        tables = sum(each.tensors.own_bytes for each in checkpoints) + 4 * self._chunks.nbytes
        tables += cluster_client.library_bytes if cluster_client else 0
        on_hub, remote = any(each.on_hub for each in checkpoints), sum(each.is_remote for each in checkpoints)
        overhead = budget.overhead(
            threads=threads * len(subjects),
            on_hub=on_hub,
            remote=remote,
            tables=tables + self._tokenizer_bytes,
            gpu=gpu,
        )
        overhead += _PER_VOCABULARY_ENTRY * subjects[0].decoder.vocab_size
        reached = budget.opening_peak(
            on_hub=on_hub,
            tables=tables + self._tokenizer_bytes,
            index_bytes=max(subject.spec.index_bytes for subject in subjects),
            tokenizer=max(self._parsing_bytes, ENCODING_BYTES),
        )
        least = max(self._heads_minimum(_LEAST_BLOCK), *(body.minimum(self._paged) for body in self._bodies))
        if budget.bytes < (minimum := round_up(max(overhead + least, reached), MB)):
            raise budget.too_small_error(minimum)
        self._room = budget.bytes - overhead

    def download(self) -> None:
        for checkpoint in (subject.checkpoint for subject in self._subjects):
            checkpoint.download()

    def run(self, advance: Callable[[int], None] = lambda steps: None) -> Scores:
        count, paged = len(self._chunks), self._paged
        with ExitStack() as stack:
            widths = sum(subject.decoder.hidden_size for subject in self._subjects)
            total_bytes = 4 * widths * self._chunks[:, self._scored].size
            spills: list[BinaryIO] = [stack.enter_context(TemporaryFile(total_bytes)) for _ in self._bodies]
            for subject, body, spill in zip(self._subjects, self._bodies, spills, strict=True):
                step = body.batch_size(self._room, range(paged, count * paged + 1, paged)) // paged
                groups = (self._chunks[first : first + step] for first in range(0, count, step))
                with body.running(self._room, step * paged, advance) as runner:
                    write_states(runner, subject.decoder.hidden_size, groups, self._scored, self._by_states, spill)
                spill.seek(0)
            return self._compare(spills, stack, advance).scores(count)

    def _compare(self, spills: list[BinaryIO], stack: ExitStack, advance: Callable[[int], None]) -> DivergenceTally:
        least, tally = self._heads_minimum(_LEAST_BLOCK), DivergenceTally()
        sizes = range(_LEAST_BLOCK, _USUAL_BLOCK + 1, _LEAST_BLOCK)
        block = max(size for size in sizes if self._heads_minimum(size) <= (least + self._room) / 2)
        spare = (self._room - self._heads_minimum(block)) // len(spills)
        heads = [stack.enter_context(head.running(head.minimum(block) + spare, block)) for head in self._heads]
        targets = self._chunks[:, self._scored.start + 1 :].ravel()
        for first in range(0, len(targets), block):
            wanted = targets[first : first + block].tolist()
            outputs = [
                read_outputs(heads[at] if heads else None, spill, len(wanted), self._subjects[at].decoder.hidden_size)
                for at, spill in enumerate(spills)
            ]
            for row, target in enumerate(wanted):
                rows = (output[row] for output in outputs)
                tally.add_states(*rows) if self._by_states else tally.add_logits(target, *rows)
            del outputs  # before the next block's are made
            advance(len(spills) * self._chunks.size * len(wanted) // len(targets))
        return tally

    def _heads_minimum(self, block: int) -> int:
        states = sum(4 * block * subject.decoder.hidden_size for subject in self._subjects)
        return sum(head.minimum(block) for head in self._heads) or states

    def _check_shapes(self, chunk_tokens: int) -> None:
        for subject in self._subjects:
            if subject.positions > (limit := subject.decoder.max_context):
                raise TightfitError(f"--chunk-tokens {chunk_tokens} is more than {subject.name}'s limit of {limit:,}.")
        model, reference = self._subjects[0], self._subjects[-1]
        if self._by_states and model is reference:
            raise TightfitError(
                f"{model.name} has no language-model head, and so no perplexity. "
                "Add --against to compare its hidden states with another model's."
            )
        ours, theirs = model.decoder, reference.decoder
        if ours.vocab_size != theirs.vocab_size:
            raise self._other_vocabulary(f"{ours.vocab_size:,} tokens against {theirs.vocab_size:,}")
        if self._by_states and ours.hidden_size != theirs.hidden_size:
            raise TightfitError(
                f"Without a head, models are compared by their hidden states, and {model.name}'s are "
                f"{ours.hidden_size:,} wide where {reference.name}'s are {theirs.hidden_size:,}."
            )

    def _encode(self, text: Path, length: int, most: int) -> NDArray[np.int32]:
        """With each tokenizer that there is, one in memory at a time."""
        found = []
        for subject in self._subjects:
            if tokenizer := Tokenizer.find(subject.checkpoint):
                found.append(read_chunks(text, tokenizer, length, most))
                self._tokenizer_bytes = max(self._tokenizer_bytes, tokenizer.own_bytes)
                self._parsing_bytes = max(self._parsing_bytes, tokenizer.parsing_bytes)
                del tokenizer
                process.return_freed_memory()
        model = self._subjects[0]
        if not found:
            raise TightfitError(f"{model.name} has no tokenizer.json or tiktoken.model, so it cannot read a text.")
        if not np.array_equal(found[0], found[-1]):
            raise self._other_vocabulary("their tokenizers encode this text differently")
        check_integer(f"A token id of {model.name}'s tokenizer", found[0].max(), 0, model.decoder.vocab_size - 1)
        return found[0]

    def _other_vocabulary(self, reason: str) -> TightfitError:
        names = " and ".join(subject.name for subject in self._subjects)
        return TightfitError(f"{names} have different vocabularies ({reason}), so they cannot be compared.")
