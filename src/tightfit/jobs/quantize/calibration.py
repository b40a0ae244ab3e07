"""Reads a calibration file as chunks of token ids, and no further than the tokens that are asked for."""

import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from tightfit.engine.prompt_encoder import PromptEncoder
from tightfit.errors import TightfitError
from tightfit.jobs.decide.interfaces import Decider
from tightfit.jobs.decide.questions import DecisionRecord
from tightfit.runtime.masked_prompt import MaskedPrompt
from tightfit.text import text_splitter
from tightfit.text.chat_template import normalize_messages

_MAX_LINE_CHARACTERS = 1_000_000
_MAX_DECISION_TOKENS = 4096
"""The limit on a decision prompt, unless chunks are longer. One this long is encoded within corpus.ENCODING_BYTES."""
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"')
_RECORD_HELP = (
    'Each line must be a text, {"text": ...}, {"messages": [{"role": ..., "content": ...}, ...]}, '
    'or {"state": ..., "questions": ...}.'
)
_ARRAY_HELP = " If the file is one JSON array, give each item a line of its own: jq -c '.[]' FILE"


@dataclass(frozen=True)
class Chunk:
    """One calibration sample, which runs as a context of its own."""

    ids: NDArray[np.int32]
    masked_prompt: MaskedPrompt | None = None
    """The same tokens with their mask, positions and added embeddings, if the model does not read them causally."""

    def __len__(self) -> int:
        return len(self.ids)

    def truncated(self, tokens: int) -> "Chunk":
        """Returns its first tokens. One with a mask stays whole, since those tokens see the later ones."""
        return self if self.masked_prompt else Chunk(self.ids[:tokens])


class CalibrationReader:
    """A reader of calibration files: plain text, or JSONL of texts, chats and the records that `decide` takes."""

    def __init__(
        self, prompts: PromptEncoder, get_decider: Callable[[], Decider], max_context: int, *, is_prism: bool = False
    ) -> None:
        """`get_decider` is called only for a decision record, since not every model has a decider."""
        self.reached_end = False
        """Whether the last `read` ended because the file did."""
        self._is_prism = is_prism
        self._tokenizer = prompts.require_tokenizer()
        self._template = prompts.template
        self._get_decider = cache(get_decider)
        self._max_context = max_context
        start_token = text_splitter.start_token_id(self._tokenizer)
        self._start_ids = [] if start_token is None else [start_token]

    def read(self, path: Path, chunk_tokens: int, max_tokens: int) -> list[Chunk]:
        """Returns up to `max_tokens` tokens from the start of the file.

        Texts are split every `chunk_tokens` tokens, and no chunk spans two records.
        """
        chunks: list[Chunk] = []
        chunk_tokens = min(chunk_tokens, self._max_context)
        remaining = max_tokens
        with text_splitter.open_text(path) as file:
            first_bytes = file.buffer.peek()  # type: ignore[attr-defined]
            if path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(first_bytes):
                samples = self._read_records(file, path, chunk_tokens)
            else:
                self._require_text_input()
                encoded_pieces = map(self._tokenizer.encode_ordinary, text_splitter.read_pieces(file))
                samples = self._split(encoded_pieces, chunk_tokens)
            self.reached_end = False
            for sample in samples:
                chunk = sample.truncated(remaining)
                if len(chunk) > remaining and chunks:
                    break
                chunks.append(chunk)
                remaining -= len(chunk)
                if remaining <= 0:
                    break
            else:
                self.reached_end = True
        return chunks

    def _require_text_input(self) -> None:
        if self._is_prism:
            raise TightfitError(
                "Sarvam Prism reads only decision records, so text would calibrate it on what it never sees. "
                'Use JSONL with {"state": ..., "questions": ...} on each line.'
            )

    def _split(self, encoded_pieces: Iterator[list[int]], chunk_tokens: int) -> Iterator[Chunk]:
        """Splits one text into chunks. Each begins with the model's start token, if it has one."""
        chunk = list(self._start_ids)
        for token in chain.from_iterable(encoded_pieces):
            repeats_start = bool(self._start_ids) and chunk == [token]  # a chat template writes its own start token
            if not repeats_start:
                chunk.append(token)
            if len(chunk) == chunk_tokens:
                yield Chunk(np.array(chunk, np.int32))
                chunk = list(self._start_ids)
        if chunk != self._start_ids:
            yield Chunk(np.array(chunk, np.int32))

    def _read_records(self, file: TextIO, path: Path, chunk_tokens: int) -> Iterator[Chunk]:
        """Yields the chunks of each line of a JSONL file. An error names the line."""
        lines = iter(partial(file.readline, _MAX_LINE_CHARACTERS + 1), "")
        for line_number, line in enumerate(lines, start=1):
            location = f"{path}, line {line_number}"
            may_be_array = line_number == 1 and line.lstrip().startswith("[")
            hint = _ARRAY_HELP if may_be_array else ""
            try:
                yield from self._read_record(line, chunk_tokens)
            except (ValueError, RecursionError) as error:
                raise TightfitError(f"{location}: It is not JSON by itself. {_RECORD_HELP}{hint}") from error
            except TightfitError as error:
                raise TightfitError(f"{location}: {error}{hint}") from error

    def _read_record(self, line: str, chunk_tokens: int) -> Iterator[Chunk]:
        if len(line) > _MAX_LINE_CHARACTERS:
            raise TightfitError(f"It is longer than the limit of {_MAX_LINE_CHARACTERS:,} characters.")
        if not line.strip():
            return
        record = json.loads(line)
        fields = _normalize_keys(record) if isinstance(record, dict) else {}
        if "state" in fields and "questions" in fields:
            yield from self._decision_prompts(DecisionRecord.parse(fields["state"], fields["questions"]), chunk_tokens)
        else:
            self._require_text_input()
            yield from self._split(self._encode(record), chunk_tokens)

    def _decision_prompts(self, record: DecisionRecord, chunk_tokens: int) -> Iterator[Chunk]:
        """Yields the prompts that `decide` would run for a record, unsplit.

        A prompt that only adds a label to the one before it would repeat those tokens, so it is left out.
        """
        decider = self._get_decider()
        max_tokens = min(self._max_context, max(chunk_tokens, _MAX_DECISION_TOKENS))
        try:
            first, *others = decider.build_case(record, max_tokens).paths
        except TightfitError as error:
            raise TightfitError(str(error).replace("--context", "--chunk-tokens")) from error
        kept = [first]
        for prompt in others:
            if prompt.pieces[:-1] != kept[-1].pieces:
                kept.append(prompt)
        for prompt in kept:
            ids = np.fromiter(chain.from_iterable(prompt.pieces), np.int32)
            yield Chunk(ids, prompt.masked_prompt() if prompt.mask else None)

    def _encode(self, record: Any) -> Iterator[list[int]]:
        """Encodes a record that holds a text or a chat, a piece at a time."""
        content = record
        if isinstance(record, dict):
            fields = _normalize_keys(record)
            content = fields.get("messages") or fields.get("text")
            if fields.get("messages") and not isinstance(content, list):  # such as a list that a table saved as text
                raise TightfitError(f'Its "messages" is not a list. {_RECORD_HELP}')
        if isinstance(content, str):
            text = content
            encode = self._tokenizer.encode_ordinary
        else:
            text = self._render_chat(content)
            encode = self._tokenizer.encode_rendered
        text = text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
        return map(encode, text_splitter.read_pieces(io.StringIO(text)))

    def _render_chat(self, content: Any) -> str:
        is_chat = isinstance(content, list) and content and all(isinstance(message, dict) for message in content)
        if not is_chat:
            raise TightfitError(_RECORD_HELP)
        if self._template is None:
            raise TightfitError("It holds messages, and this model has no chat template. Use plain texts.")
        messages = normalize_messages(
            [{**message, "content": message.get("content") or ""} for message in map(_normalize_keys, content)]
        )
        return self._template.render(messages, finished=messages[-1]["role"] == "assistant")


def _normalize_keys(record: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.items()}
