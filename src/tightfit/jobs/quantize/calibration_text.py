"""`CalibrationText`, the tokens that a job calibrates on: from a file or from the model, with noise among them."""

from functools import partial
from pathlib import Path

import xxhash

from tightfit.engine.prompt_encoder import PromptEncoder
from tightfit.errors import TightfitError, check_integer
from tightfit.jobs.decide.decider_factory import calibration_decider
from tightfit.jobs.quantize.calibration import CalibrationReader, Chunk
from tightfit.jobs.quantize.noise_chunks import with_noise_chunks
from tightfit.jobs.quantize.recipe import MIN_CALIBRATION_TOKENS, SELF, Recipe
from tightfit.jobs.quantize.self_calibration import SelfCalibration
from tightfit.memory.budget import Budget
from tightfit.runtime.model_loader import ModelSpec
from tightfit.text.text_splitter import ENCODING_BYTES, start_token_id
from tightfit.text.tokenizer_files import describe_vocabulary

_BYTES_PER_CHUNK = 256
_BYTES_PER_TOKEN = 16
_BYTES_PER_MASK_RUN = 384  # with its output row


class CalibrationText:
    """A job's calibration chunks, of which it has none without `--calibration`."""

    def __init__(self, spec: ModelSpec, recipe: Recipe, budget: Budget) -> None:
        self.notes: list[str] = []
        self.parsing_bytes = 0
        """The most memory that loading and using the tokenizer took."""
        self.self_calibration: SelfCalibration | None = None
        """If there is one, the chunks have only their lengths until it has written them."""
        self._tokenizer_bytes = 0
        self._start_id: int | None = None
        text_chunks: list[Chunk] = []
        if recipe.calibration == SELF:
            text_chunks = self._plan_self_calibration(spec, recipe, budget)
        elif recipe.calibration:
            text_chunks = self._read(recipe.calibration, spec, recipe)

        self.tokens = sum(map(len, text_chunks))
        """Those of the text, without the noise."""
        self.identity = self.self_calibration.identity if self.self_calibration else _hash_chunks(text_chunks)
        self.chunks = with_noise_chunks(text_chunks, vocab_size=spec.decoder.vocab_size, start_id=self._start_id)

    @property
    def held_bytes(self) -> int:
        """The memory of the chunks and of the tokenizer."""
        mask_runs = sum(len(chunk.masked_prompt.mask) for chunk in self.chunks if chunk.masked_prompt)
        chunk_bytes = sum(_BYTES_PER_CHUNK + _BYTES_PER_TOKEN * len(chunk) for chunk in self.chunks)
        return self._tokenizer_bytes + chunk_bytes + _BYTES_PER_MASK_RUN * mask_runs

    def _plan_self_calibration(self, spec: ModelSpec, recipe: Recipe, budget: Budget) -> list[Chunk]:
        calibration = SelfCalibration(spec, budget, tokens=recipe.calibration_tokens, chunk_tokens=recipe.chunk_tokens)
        self.self_calibration = calibration
        self.parsing_bytes = calibration.tokenizer_parsing_bytes
        self._tokenizer_bytes = calibration.tokenizer_bytes
        self._start_id = calibration.start_id
        return calibration.chunks

    def _read(self, path: Path, spec: ModelSpec, recipe: Recipe) -> list[Chunk]:
        checkpoint = spec.base_checkpoint
        name = checkpoint.source.name
        prompts = PromptEncoder(checkpoint, spec.decoder.vocab_size)
        tokenizer = prompts.tokenizer
        if tokenizer is None:
            raise TightfitError(f"{name} has no {describe_vocabulary(checkpoint)}, so it cannot read a text.")
        self.parsing_bytes = max(tokenizer.parsing_bytes, ENCODING_BYTES)
        self._tokenizer_bytes = tokenizer.resident_bytes
        self._start_id = start_token_id(tokenizer)

        get_decider = partial(calibration_decider, spec, prompts)
        reader = CalibrationReader(prompts, get_decider, spec.decoder.max_context, is_prism=spec.is_prism)
        chunks = reader.read(path, recipe.chunk_tokens, recipe.calibration_tokens)
        tokens = sum(map(len, chunks))
        if tokens < MIN_CALIBRATION_TOKENS:
            raise TightfitError(
                f"{path} has {tokens} tokens. Calibration needs at least {MIN_CALIBRATION_TOKENS}, and does best with "
                f"{Recipe.calibration_tokens:,} or more: about 150 kB of text."
            )
        if reader.reached_end:
            requested = recipe.calibration_tokens
            self.notes.append(f"{path} has only {tokens:,} tokens, of the {requested:,} that were asked for.")
        largest_id = max(int(chunk.ids.max()) for chunk in chunks)
        check_integer(f"A token id of {name}'s tokenizer", largest_id, 0, spec.decoder.vocab_size - 1)
        return chunks


def _hash_chunks(chunks: list[Chunk]) -> str:
    digest = xxhash.xxh3_128()
    for chunk in chunks:
        digest.update(len(chunk).to_bytes(4) + chunk.ids.tobytes())
    return digest.hexdigest()
