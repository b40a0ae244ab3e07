"""A calibration file as chunks of tokens, read only as far as they need."""

import io
import json
import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from tightfit.engine.prompt_encoder import PromptEncoder
from tightfit.errors import TightfitError
from tightfit.jobs.decide.case import Decider
from tightfit.jobs.decide.questions import Record
from tightfit.text import corpus
from tightfit.text.chat_template import normalize_messages

Chunk = NDArray[np.int32]

_LONGEST_LINE = 1_000_000  # characters
_LONGEST_DECISION = 4096  # tokens, unless chunks are longer. So many are encoded whole in corpus.ENCODING_BYTES
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"')
_RECORD = (
    'Each line must be a text, {"text": ...}, {"messages": [{"role": ..., "content": ...}, ...]}, '
    'or {"state": ..., "questions": ...}.'
)
_ARRAY = " If the file is one JSON array, give each item a line of its own: jq -c '.[]' FILE"


class Calibration:
    def __init__(self, prompts: PromptEncoder, decider: Callable[[], Decider], context: int) -> None:
        """`decider` is called only for a decision record, since not every model has one. `context` is the model's."""
        self._tokenizer = tokenizer = prompts.require_tokenizer()
        self._template, self._decider, self._context = prompts.template, cache(decider), context
        self._opening = [token] if (token := corpus.opening_token(tokenizer)) is not None else []

    def read(self, path: Path, length: int, most: int) -> list[Chunk]:
        """Up to `most` tokens from the file's start. Texts are cut every `length`, and no chunk spans two records."""
        chunks: list[Chunk] = []
        length = min(length, self._context)
        with corpus.opened(path) as file:
            start = file.buffer.peek()  # type: ignore[attr-defined]
            if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or _JSON_START.match(start):
                contexts = self._records(file, path, length)
            else:
                contexts = self._divide(map(self._tokenizer.encode_plain, corpus.pieces(file)), length)
            for ids in contexts:
                chunks.append(np.array(ids[:most], np.int32))
                if not (most := most - len(chunks[-1])):
                    break
        return chunks

    def _divide(self, text: Iterator[list[int]], length: int) -> Iterator[list[int]]:
        """Each chunk begins as the model expects a text to."""
        chunk = list(self._opening)
        for id in (id for piece in text for id in piece):
            if chunk != [id] or not self._opening:  # a chat template writes its own
                chunk.append(id)
            if len(chunk) == length:
                yield chunk
                chunk = list(self._opening)
        if chunk != self._opening:
            yield chunk

    def _records(self, file: TextIO, path: Path, length: int) -> Iterator[list[int]]:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 1), ""), 1):
            hint = _ARRAY * (number == 1 and line.lstrip().startswith("["))
            try:
                if len(line) > _LONGEST_LINE:
                    raise TightfitError(f"It is longer than the limit of {_LONGEST_LINE:,} characters.")
                if not line.strip():
                    continue
                record = json.loads(line)
                if isinstance(record, dict) and (fields := _lowered(record)).keys() >= {"state", "questions"}:
                    yield from self._prompts(Record.of(fields["state"], fields["questions"]), length)
                else:
                    yield from self._divide(self._encode(record), length)
            except (ValueError, RecursionError) as error:
                raise TightfitError(f"{path}, line {number}: It is not JSON by itself. {_RECORD}{hint}") from error
            except TightfitError as error:
                raise TightfitError(f"{path}, line {number}: {error}{hint}") from error

    def _prompts(self, record: Record, length: int) -> Iterator[list[int]]:
        """Those that `decide` would run, whole. One that only adds a label to the last would repeat it, and is left."""
        decider, context = self._decider(), min(self._context, max(length, _LONGEST_DECISION))
        try:
            first, *others = decider.case(record, context).paths
        except TightfitError as error:
            raise TightfitError(str(error).replace("--context", "--chunk-tokens")) from error
        kept = [first.pieces]
        for path in others:
            if path.pieces[:-1] != kept[-1]:
                kept.append(path.pieces)
        return (list(chain(*pieces)) for pieces in kept)

    def _encode(self, record: Any) -> Iterator[list[int]]:
        if isinstance(record, dict):
            fields = _lowered(record)
            record = fields.get("messages") or fields.get("text")
            if fields.get("messages") and not isinstance(record, list):  # such as a list that a table saved as text
                raise TightfitError(f'Its "messages" is not a list. {_RECORD}')
        if isinstance(record, str):
            text, encode = record, self._tokenizer.encode_plain
        elif not (isinstance(record, list) and record and all(isinstance(each, dict) for each in record)):
            raise TightfitError(_RECORD)
        elif self._template is None:
            raise TightfitError("It holds messages, and this model has no chat template. Use plain texts.")
        else:
            messages = normalize_messages(
                [{**each, "content": each.get("content") or ""} for each in map(_lowered, record)]
            )
            text = self._template.render(messages, finished=messages[-1]["role"] == "assistant")
            encode = self._tokenizer.encode_rendered
        text = text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
        return map(encode, corpus.pieces(io.StringIO(text)))


def _lowered(record: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.items()}
