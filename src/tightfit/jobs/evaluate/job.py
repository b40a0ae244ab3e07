"""The `eval` job: measures perplexity, and a model's divergence from a reference, inside one budget.

First each model's backbone runs in turn, with the whole budget, and writes its hidden states to a temporary file. Then
the two heads share the budget, and compute the logits for one block of tokens at a time. Several texts share
those passes, so no model is loaded twice.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from tightfit import ops
from tightfit.config import EngineConfig, PathOrRepo
from tightfit.engine.loader import Hardware, create_planner, parse_kv
from tightfit.errors import TightfitError, check_integer
from tightfit.jobs.evaluate.evaluated_model import FLOAT_BYTES, EvaluatedModel, read_states, write_states
from tightfit.jobs.evaluate.text_chunks import digest_tokens, read_chunks
from tightfit.platform import process
from tightfit.platform.folders import TemporaryFile
from tightfit.progress import Progress
from tightfit.runtime.divergence import DivergenceAccumulator, DivergenceScores
from tightfit.runtime.model_loader import ModelSpec
from tightfit.runtime.offline_batch_planner import LocalOfflinePlanner, OfflinePlanner
from tightfit.sizes import MB, round_up
from tightfit.text.text_splitter import ENCODING_BYTES
from tightfit.text.tokenizer import Tokenizer
from tightfit.text.tokenizer_files import describe_vocabulary

_MAX_TOKENS = 1 << 24  # of all the texts together
_MAX_TEXTS = 256
_MIN_CHUNK_TOKENS = 3  # a shorter chunk has no prediction to score
_MAX_CHUNK_TOKENS = 1 << 20
# A block is the tokens whose logits are in memory at once.
_MIN_BLOCK_TOKENS = 8
_MAX_BLOCK_TOKENS = 128
_BYTES_PER_VOCAB_ENTRY = 48  # for several float64 copies of one token's logits
_TOKEN_ID_COPIES = 4

_log = logging.getLogger("tightfit")


class EvalJob:
    """An evaluation that is ready to `run`. Creating it makes every check that needs no weight.

    Each chunk of a text starts from an empty context, and the predictions made in its second half are scored.
    If either model has no language-model head, the models are compared by their final hidden states instead.
    """

    def __init__(
        self,
        config: EngineConfig,
        hardware: Hardware,
        *,
        reference: PathOrRepo | None,
        texts: Sequence[Path],
        chunks: int,
        chunk_tokens: int,
        progress: Progress | None = None,
    ) -> None:
        """Each text gives up to `chunks` chunks. The `reference` model has an exact KV cache.

        `progress` lets `--kv auto` measure the model.
        """
        check_integer("--chunk-tokens", chunk_tokens, _MIN_CHUNK_TOKENS, _MAX_CHUNK_TOKENS)
        check_integer("The number of texts", len(texts), 1, min(_MAX_TEXTS, _MAX_TOKENS // chunk_tokens))
        check_integer("--chunks", chunks, 1, _MAX_TOKENS // chunk_tokens // len(texts))
        kv = parse_kv(config)
        if kv.auto_max_kl:
            kv = create_planner(config, hardware, progress=progress).kv

        self._models = [EvaluatedModel(config, hardware, chunk_tokens=chunk_tokens, kv=kv)]
        if reference is not None:
            self._models.append(EvaluatedModel(config.for_reference(reference), hardware, chunk_tokens=chunk_tokens))
        self._specs = [model.spec for model in self._models]
        self._compares_states = not all(model.has_head for model in self._models)
        self._check_models(chunk_tokens)

        self._tokenizer_bytes = 0
        self._tokenizer_parsing_bytes = 0
        chunks_by_text = self._tokenize(texts, chunk_tokens=chunk_tokens, max_chunks=chunks)
        self._chunk_counts = [len(text_chunks) for text_chunks in chunks_by_text]
        self._chunks = np.concatenate(chunks_by_text)
        del chunks_by_text
        self._scored = slice(chunk_tokens // 2, -1)
        self._padded_chunk_tokens = round_up(chunk_tokens, ops.PAGE_TOKENS)  # each chunk begins a KV page of its own
        self.steps = self._chunks.size * sum(len(spec.layers) + 1 for spec in self._specs)
        """The total that `run` reports to `advance`: one step for each token in each layer and head."""

        self._backbones = self._plan_backbones(hardware)
        self._heads = [] if self._compares_states else [model.plan_head() for model in self._models]
        if hardware.gpu:
            self._share_gpu(hardware.gpu)
        self._available_bytes = self._check_budget(hardware)

    def download(self) -> None:
        for spec in self._specs:
            spec.checkpoint.download()

    def run(self, advance: Callable[[int], None] = lambda steps: None) -> list[DivergenceScores]:
        """Runs the models over the texts, and returns each text's scores."""
        scored_tokens = self._chunks[:, self._scored].size
        total_bytes = self._state_bytes(scored_tokens)
        with ExitStack() as stack:
            state_files: list[BinaryIO] = [stack.enter_context(TemporaryFile(total_bytes)) for _ in self._models]
            for spec, backbone, file in zip(self._specs, self._backbones, state_files, strict=True):
                self._run_backbone(backbone, file, spec=spec, advance=advance)
                file.seek(0)
            return list(self._compare(state_files, stack, advance))

    def _run_backbone(
        self, backbone: OfflinePlanner, out: BinaryIO, *, spec: ModelSpec, advance: Callable[[int], None]
    ) -> None:
        """Runs one model's layers over all the chunks, and writes the scored tokens' hidden states to `out`."""
        chunk_count = len(self._chunks)
        padded = self._padded_chunk_tokens
        batch_sizes = range(padded, chunk_count * padded + 1, padded)
        chunks_per_batch = backbone.best_batch_size(self._available_bytes, batch_sizes) // padded
        groups = (self._chunks[start : start + chunks_per_batch] for start in range(0, chunk_count, chunks_per_batch))
        with backbone.load_runner(self._available_bytes, chunks_per_batch * padded, advance) as runner:
            write_states(
                runner,
                groups,
                out,
                hidden_size=spec.decoder.hidden_size,
                scored=self._scored,
                with_final_norm=self._compares_states,
                decode=spec.sticky_experts is not None,  # a prompt is routed as usual, and would show no loss
            )

    def _compare(
        self, state_files: list[BinaryIO], stack: ExitStack, advance: Callable[[int], None]
    ) -> Iterator[DivergenceScores]:
        """Scores each text's stored hidden states block by block, through the heads unless the states are compared."""
        block_tokens = self._choose_block_tokens()
        spare_bytes = (self._available_bytes - self._heads_minimum(block_tokens)) // len(state_files)
        heads = [
            stack.enter_context(head.load_runner(head.minimum(block_tokens) + spare_bytes, block_tokens))
            for head in self._heads
        ]

        def next_outputs(model_index: int, tokens: int) -> NDArray[np.float32]:
            decoder = self._specs[model_index].decoder
            states = read_states(state_files[model_index], tokens=tokens, hidden_size=decoder.hidden_size)
            if self._compares_states:
                return states
            return heads[model_index].logits(np.pad(states, ((0, 0), (0, decoder.carried_width))))

        def add_block(tally: DivergenceAccumulator, targets: list[int]) -> None:
            outputs = [next_outputs(index, len(targets)) for index in range(len(state_files))]
            for row, target in enumerate(targets):
                rows = (output[row] for output in outputs)  # the model's, and then any reference's
                if self._compares_states:
                    tally.add_hidden_states(*rows)
                else:
                    tally.add_logits(target, *rows)

        for chunks in np.split(self._chunks, np.cumsum(self._chunk_counts[:-1], dtype=int)):
            tally = DivergenceAccumulator()
            targets = chunks[:, self._scored.start + 1 :].ravel()
            for start in range(0, len(targets), block_tokens):
                block_targets = targets[start : start + block_tokens].tolist()
                add_block(tally, block_targets)
                advance(len(state_files) * chunks.size * len(block_targets) // len(targets))
            yield tally.scores(len(chunks))

    def _choose_block_tokens(self) -> int:
        """Returns the largest block size that leaves half of the spare memory for the heads' weights."""
        limit = (self._heads_minimum(_MIN_BLOCK_TOKENS) + self._available_bytes) / 2
        sizes = range(_MIN_BLOCK_TOKENS, _MAX_BLOCK_TOKENS + 1, _MIN_BLOCK_TOKENS)
        return max(size for size in sizes if self._heads_minimum(size) <= limit)

    def _heads_minimum(self, block_tokens: int) -> int:
        """Returns the least memory in which blocks of this size can be compared."""
        if self._compares_states:
            return self._state_bytes(block_tokens)
        return sum(head.minimum(block_tokens) for head in self._heads)

    def _state_bytes(self, tokens: int) -> int:
        """Returns the size of all the models' hidden states for this many tokens."""
        return FLOAT_BYTES * tokens * sum(spec.decoder.hidden_size for spec in self._specs)

    def _plan_backbones(self, hardware: Hardware) -> list[OfflinePlanner]:
        """Plans each model's layers. With a cluster, the layers run there and the heads run here."""
        reference_hardware = hardware
        if (
            hardware.cluster_client and hardware.cluster_client.is_relay_chain
        ):  # relays hold only the first model's layers
            reference_hardware = hardware._replace(cluster_client=None)
        return [
            model.plan_backbone(its_hardware, with_final_norm=self._compares_states)
            for model, its_hardware in zip(self._models, (hardware, reference_hardware), strict=False)
        ]

    def _share_gpu(self, gpu: ops.Gpu) -> None:
        """Refuses a GPU budget that is too small, and gives each of two heads half of it."""
        head_bytes = max((head.gpu_minimum(_MAX_BLOCK_TOKENS) - gpu.overhead for head in self._heads), default=0)
        minimums = [gpu.overhead + len(self._heads) * head_bytes]
        for backbone in self._backbones:
            if isinstance(backbone, LocalOfflinePlanner):
                minimums.append(backbone.gpu_minimum(self._padded_chunk_tokens))
        gpu.require(max(minimums))
        if len(self._heads) > 1:
            half = (gpu.budget - gpu.overhead) // 2
            self._heads = [model.plan_head(reserved_gpu_bytes=half) for model in self._models]

    def _check_budget(self, hardware: Hardware) -> int:
        """Refuses a budget that is too small. Returns the bytes that are left for a backbone, or for the heads."""
        budget = hardware.budget
        model = self._specs[0]
        checkpoints = [spec.base_checkpoint for spec in self._specs]
        on_hub = any(checkpoint.on_hub for checkpoint in checkpoints)

        table_bytes = sum(checkpoint.tensors.own_bytes for checkpoint in checkpoints)
        table_bytes += _TOKEN_ID_COPIES * self._chunks.nbytes + self._tokenizer_bytes
        if hardware.cluster_client:
            table_bytes += hardware.cluster_client.library_bytes

        overhead = budget.overhead_bytes(
            threads=model.device.threads * len(self._specs),
            on_hub=on_hub,
            remote=sum(checkpoint.is_remote for checkpoint in checkpoints),
            tables=table_bytes,
            gpu=hardware.gpu,
        )
        overhead += _BYTES_PER_VOCAB_ENTRY * model.decoder.vocab_size
        opening_peak = budget.opening_peak_bytes(
            on_hub=on_hub,
            tables=table_bytes,
            index_bytes=max(spec.index_bytes for spec in self._specs),
            tokenizer=max(self._tokenizer_parsing_bytes, ENCODING_BYTES),
        )

        heads_bytes = self._heads_minimum(_MIN_BLOCK_TOKENS)
        backbone_bytes = max(backbone.minimum(self._padded_chunk_tokens) for backbone in self._backbones)
        minimum = round_up(max(overhead + max(heads_bytes, backbone_bytes), opening_peak), MB)
        if budget.bytes < minimum:
            raise budget.too_small_error(minimum)
        return budget.bytes - overhead

    def _check_models(self, chunk_tokens: int) -> None:
        """Refuses chunks that are too long for a model, and models that cannot be scored or compared."""
        for spec in self._specs:
            assert spec.positions is not None
            limit = spec.decoder.max_context
            if spec.positions > limit:
                raise TightfitError(f"--chunk-tokens {chunk_tokens} is more than {spec.name}'s limit of {limit:,}.")

        model = self._specs[0]
        reference = self._specs[-1]
        for spec in self._specs:
            if spec.is_prism:
                raise TightfitError(f"{spec.name} is Sarvam Prism, which reads no text. Use `decide --against`.")
        if self._compares_states and len(self._specs) == 1:
            raise TightfitError(
                f"{model.name} has no language-model head, and so no perplexity. "
                "Add --against to compare its hidden states with another model's."
            )
        if model.decoder.vocab_size != reference.decoder.vocab_size:
            reason = f"{model.decoder.vocab_size:,} tokens against {reference.decoder.vocab_size:,}"
            raise self._vocabulary_mismatch_error(reason)
        if self._compares_states and model.decoder.hidden_size != reference.decoder.hidden_size:
            raise TightfitError(
                f"Without a head, models are compared by their hidden states, and {model.name}'s are "
                f"{model.decoder.hidden_size:,} wide where {reference.name}'s are {reference.decoder.hidden_size:,}."
            )

    def _tokenize(self, texts: Sequence[Path], *, chunk_tokens: int, max_chunks: int) -> list[NDArray[np.int32]]:
        """Returns each text's chunks, and checks that they mean the same to every model.

        Only one tokenizer is in memory at a time. The most memory that any of them took is recorded.
        """
        encodings = []
        vocabulary_digests = []
        for spec in self._specs:
            tokenizer = Tokenizer.find(spec.checkpoint)
            if tokenizer is None:
                continue
            encodings.append([read_chunks(text, tokenizer, chunk_tokens, max_chunks) for text in texts])
            vocabulary_digests.append([digest_tokens(chunks, tokenizer) for chunks in encodings[0]])
            self._tokenizer_bytes = max(self._tokenizer_bytes, tokenizer.resident_bytes)
            self._tokenizer_parsing_bytes = max(self._tokenizer_parsing_bytes, tokenizer.parsing_bytes)
            del tokenizer
            process.return_freed_memory()

        model = self._specs[0]
        if not encodings:
            raise TightfitError(
                f"{model.name} has no {describe_vocabulary(model.checkpoint)}, so it cannot read a text."
            )
        # A GGUF file names its pre-tokenizer from a fixed list, and that may not be quite the original's.
        has_gguf = any(spec.checkpoint.gguf for spec in self._specs)
        for index, (text, chunks) in enumerate(zip(texts, encodings[0], strict=True)):
            if not np.array_equal(chunks, encodings[-1][index]):
                if not has_gguf or vocabulary_digests[0][index] != vocabulary_digests[-1][index]:
                    raise self._vocabulary_mismatch_error(f"their tokenizers encode {text} differently")
                _log.warning(
                    "The two tokenizers split %s differently, so both models read it as %s does.", text, model.name
                )
            check_integer(f"A token id of {model.name}'s tokenizer", chunks.max(), 0, model.decoder.vocab_size - 1)
        return encodings[0]

    def _vocabulary_mismatch_error(self, reason: str) -> TightfitError:
        names = " and ".join(spec.name for spec in self._specs)
        return TightfitError(f"{names} have different vocabularies ({reason}), so they cannot be compared.")
