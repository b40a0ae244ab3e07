"""All that an embedding model needs beside its layers: its limit, its prompts, its special tokens and its pooler."""

from array import array
from collections.abc import Collection, Mapping, Sequence, Set
from functools import cached_property

from tightfit.checkpoint.sentence_transformers import MODULES_FILE, EmbeddingConfig, read_embedding_config
from tightfit.engine.embedding.pooler import Pooler
from tightfit.engine.prompt_encoder import ContextLengthError, PromptEncoder, max_text_bytes
from tightfit.errors import TightfitError, check_integer
from tightfit.memory.workload import Reserve
from tightfit.runtime.model_loader import ModelSpec

MAX_STATE_ROWS = 2048
"""The most hidden states that wait to be pooled, unless they are all of one text."""
MAX_REQUESTS = 256
"""The most texts in the scheduler."""
REQUEST_BYTES = 2048

_FLOAT_BYTES = 4


class Embedder:
    """Turns texts into checked token ids, and has the `pooler` that turns their hidden states into embeddings."""

    def __init__(self, spec: ModelSpec, prompts: PromptEncoder, *, asked_context: int | None, flag: str) -> None:
        """Reads the model's sentence-transformers files, or refuses them. `flag` is what sets `asked_context`."""
        checkpoint = spec.checkpoint
        self.hidden_size = spec.decoder.hidden_size
        if checkpoint.source.size(MODULES_FILE) is not None:
            self._config = read_embedding_config(checkpoint, hidden_size=self.hidden_size)
        else:
            self._config = EmbeddingConfig(width=self.hidden_size, prompts={})
        self._prompts = prompts
        self._flag = flag
        self._model_limit = spec.decoder.max_context
        self.pooler = Pooler(self._config, checkpoint.source)
        self.max_tokens = min(self._model_limit, asked_context or self._stated_limit())
        """The most tokens in a text, with its prompt and its special tokens."""

    @property
    def task_reserve(self) -> Reserve:
        """The memory of the requests that are in the scheduler, and of their hidden states."""
        rows = max(MAX_STATE_ROWS, self.max_tokens) if self.pooler.needs_all_states else MAX_STATE_ROWS
        return Reserve(rows * self.hidden_size * _FLOAT_BYTES + MAX_REQUESTS * REQUEST_BYTES)

    def find_prompt(self, *, prompt: str | None = None, prompt_name: str | None = None) -> str:
        """Returns the text to put before each input: `prompt`, the one called `prompt_name`, or the model's default."""
        if prompt is not None and prompt_name is not None:
            raise TightfitError("Give either prompt or prompt_name, and not both.")
        if not isinstance(prompt, str | None):
            raise TightfitError(f"prompt must be text, not {type(prompt).__name__}.")
        if prompt_name is None:
            return self._config.default_prompt if prompt is None else prompt
        if not isinstance(prompt_name, str) or prompt_name not in self._config.prompts:
            names = ", ".join(self._config.prompts) or "none"
            raise TightfitError(
                f"prompt_name {prompt_name!r:.40} is not one of this model's prompts, which are: {names}."
            )
        return self._config.prompts[prompt_name]

    def check_dimensions(self, dimensions: int | None) -> int:
        """Returns the width of the embeddings, or refuses more `dimensions` than the model has."""
        if dimensions is None:
            return self.pooler.width
        return check_integer("dimensions", dimensions, 1, self._config.width)

    def check_characters(self, count: int, *, number: int) -> None:
        """Refuses an input that is far too long, before any memory is spent on it."""
        if count > max_text_bytes(self.max_tokens):
            raise self._too_long_error(number, f"{count:,} characters")

    def encode(self, text: str | Sequence[int], *, prompt: str, number: int) -> "array[int]":
        """Returns the token ids of the input that has this `number`. Ids are taken as they are, without the prompt."""
        ids: Collection[int]
        if isinstance(text, str):
            self.check_characters(len(prompt) + len(text), number=number)
            ids = self._tokenize(prompt + text)
        elif isinstance(text, Collection) and not isinstance(text, bytes | bytearray | Mapping | Set):
            ids = text
        else:
            raise TightfitError(f"Input {number} must be text or a list of token ids, not {type(text).__name__}.")
        if len(ids) > self.max_tokens:
            raise self._too_long_error(number, f"{len(ids):,} tokens")
        if not len(ids):
            raise TightfitError(f"Input {number} is empty.")
        return self._prompts.check_ids(ids)

    def count_prompt_tokens(self, prompt: str) -> int:
        """Returns how many tokens at a text's start are the prompt's, as sentence-transformers counts them."""
        if not prompt or self._config.pools_prompt:
            return 0
        ids = self._tokenize(prompt)
        ends_in_special_token = ids[-1] in self._prompts.require_tokenizer().special_tokens.values()
        return len(ids) - ends_in_special_token

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the model has before each text, and those after it."""
        framed = self._tokenize("a").tolist()
        bare = self._prompts.require_tokenizer().encode_ordinary("a")
        start = framed.index(bare[0])
        return framed[:start], framed[start + len(bare) :]

    def _tokenize(self, text: str) -> "array[int]":
        tokenizer = self._prompts.require_tokenizer()
        ids = tokenizer.encode_to_array(text.lower() if self._config.lowers_case else text, rendered=False)
        if self._missing_end_id is not None:
            ids.append(self._missing_end_id)
        return ids

    @cached_property
    def _missing_end_id(self) -> int | None:
        """The end token, if tokenizer_config.json says to add it and tokenizer.json does not."""
        tokenizer = self._prompts.require_tokenizer()
        if not tokenizer.config.flag("add_eos_token") or tokenizer.encode("a")[-1] in tokenizer.stop_ids:
            return None
        return next(iter(tokenizer.stop_ids), None)

    def _stated_limit(self) -> int:
        """Returns `max_seq_length`, or else the tokenizer's `model_max_length`, which may be a huge number for none."""
        tokenizer = self._prompts.tokenizer
        limit = self._config.max_tokens or (tokenizer.config.values.get("model_max_length") if tokenizer else None)
        return int(limit) if isinstance(limit, int | float) and 1 <= limit < self._model_limit else self._model_limit

    def _too_long_error(self, number: int, size: str) -> ContextLengthError:
        remedy = "Split it into shorter texts."
        if self.max_tokens < self._model_limit:
            remedy = f"Split it, or use a larger {self._flag}, of up to {self._model_limit:,}."
        return ContextLengthError(
            f"Input {number} has {size}, and this model embeds {self.max_tokens:,} tokens. {remedy}"
        )
