"""Records with a prompt, with messages or with columns for a template. Their rows keep their columns."""

import csv
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from tightfit.config import SamplingParams
from tightfit.engine.answer_buffer import LogprobPairs
from tightfit.engine.input_processor import Chat
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.engine.prompt_encoder import Prompt
from tightfit.engine.stream import openai_tool_call
from tightfit.errors import TightfitError
from tightfit.jobs.batch.record_format import Json, RecordFormat, RowSummary
from tightfit.jobs.batch.request import BatchRequest, BufferedAnswer, RecordError
from tightfit.jobs.batch.sources import SourceRecord
from tightfit.jobs.batch.template import PromptTemplate, find_column
from tightfit.jobs.records.csv_cells import to_csv_line
from tightfit.jobs.records.input_columns import ColumnNames, output_name
from tightfit.jobs.records.json_lines import to_json_line
from tightfit.jobs.records.line_reader import BLANK_CHARS, normalize_name
from tightfit.text.chat_template import normalize_messages
from tightfit.text.tokenizer import Tokenizer

_COUNT_KEYS = ("finish_reason", "prompt_tokens", "completion_tokens")
_ROW_KEYS = ("id", "response", "json", "reasoning", "tool_calls", "logprobs", *_COUNT_KEYS, "line", "error")
_OPTION_NAMES = {each.name for each in fields(SamplingParams)}
_MEDIA_KEYS = ("images", "audio", "videos")
_RENAMED_OPTIONS = {"max_completion_tokens": "max_tokens", "max_new_tokens": "max_tokens"}


class PromptOptions(NamedTuple):
    """The flags that say what each record asks."""

    params: SamplingParams
    template: PromptTemplate | None = None
    system: str | None = None
    raw: bool = False


class PromptRecords(RecordFormat):
    """The format whose output is JSONL. Without a template, a record's own sampling options override the flags."""

    def __init__(self, options: PromptOptions, *, is_table: bool) -> None:
        self._options = options
        self._is_table = is_table

    def request(self, record: SourceRecord, *, expects_chat: bool) -> BatchRequest:
        options = self._options
        if options.template:
            text = options.template.render(record.columns)
            return BatchRequest([self._prompt(text, options.system, expects_chat=expects_chat)], options.params)

        columns = record.columns
        for key in _MEDIA_KEYS:
            if find_column(columns, key):
                raise TightfitError(f"It has {key}, and tightfit reads only text.")
        system = find_column(columns, "system") or options.system
        text = find_column(columns, "prompt")
        messages = None if self._is_table else find_column(columns, "messages")
        if text is not None and messages is not None:
            raise TightfitError('It has both "prompt" and "messages". Give it one of them.')
        if messages is not None:
            return BatchRequest([self._chat(messages, system)], self._params(columns))
        if text is None:
            raise TightfitError('It has neither "prompt" nor "messages". Other keys need --template.')
        if not isinstance(text, str) or not text.strip(BLANK_CHARS):
            raise TightfitError("Its prompt must be text that is not empty.")
        return BatchRequest([self._prompt(text, system, expects_chat=expects_chat)], self._params(columns))

    def answer_result(self, answer: BufferedAnswer, model: MemoryPlanner) -> Json:
        (buffer,) = answer.buffers
        result: Json = {"response": buffer.content.read()}
        if answer.has_schema:
            result["json"] = None
            if buffer.finish_reason == "stop":
                with suppress(ValueError, RecursionError):  # a stop string may have ended it
                    result["json"] = json.loads(result["response"])
        if buffer.reasoning:
            result["reasoning"] = buffer.reasoning
        if buffer.tool_calls:
            result["tool_calls"] = [openai_tool_call(*call) for call in buffer.tool_calls]
        if answer.has_logprobs:
            tokenizer = model.prompts.require_tokenizer()
            result["logprobs"] = (_format_logprobs(pairs, tokenizer) for pairs in buffer.read_logprobs())
        return result | {
            "finish_reason": buffer.finish_reason,
            "prompt_tokens": answer.task.prompt_tokens,
            "completion_tokens": answer.task.generated_tokens,
        }

    def error_result(self, error: RecordError) -> Json:
        return {"error": error.message}

    def format_row(self, record: SourceRecord, result: Json) -> str:
        kept = {output_name(name, taken=_ROW_KEYS): value for name, value in record.kept_columns.items()}
        location = {"line": record.line} if "error" in result and record.line else {}
        return to_json_line({"id": record.id, **kept, **location, **result})

    def read_rows(self, path: Path) -> Iterator[RowSummary]:
        with path.open(encoding="utf-8") as file:
            yield from map(_summarize, map(json.loads, file))

    def _prompt(self, text: str, system: Any, *, expects_chat: bool) -> Prompt | Chat:
        if not system and (self._options.raw or not expects_chat):
            return text
        return self._chat([{"role": "user", "content": text}], system)

    def _chat(self, messages: Any, system: Any) -> Chat:
        """Returns the conversation, with `system` in front unless it has a system message of its own."""
        if self._options.raw:
            raise TightfitError("Its messages need the chat template, which --raw leaves out.")
        has_system = normalize_messages(messages)[0]["role"] in ("system", "developer")
        return Chat(messages if has_system or not system else [{"role": "system", "content": system}, *messages])

    def _params(self, columns: Mapping[str, Any]) -> SamplingParams:
        own = {}
        for key, value in columns.items():
            name = _RENAMED_OPTIONS.get(normalize_name(key), normalize_name(key))
            if name in _OPTION_NAMES and value not in (None, ""):
                own[name] = _whole_as_integer(_parse_cell(value) if self._is_table else value)
        return replace(self._options.params, **own) if own else self._options.params


class CsvPromptRecords(PromptRecords):
    """The same records, with CSV as the output. Each property of `--schema` gets a column, such as `json.name`."""

    def __init__(self, options: PromptOptions, *, is_table: bool) -> None:
        super().__init__(options, is_table=is_table)
        properties = (options.params.schema or {}).get("properties")
        self._properties = list(properties) if isinstance(properties, Mapping) else []
        self._input_columns = ColumnNames()
        self._optional_keys: set[str] = set()

    @property
    def header(self) -> str:  # type: ignore[override]
        property_names = [f"json.{name}" for name in self._properties]
        taken = {*_ROW_KEYS, *property_names}
        kept_names = [output_name(name, taken=taken) for name in self._input_columns.as_list()]
        return to_csv_line(["id", *kept_names, "response", *property_names, *self._later_keys, "line", "error"])

    def inspect(self, record: SourceRecord, request: BatchRequest | None) -> None:
        self._input_columns.add(record.kept_columns)
        if request and request.params.tools:
            self._optional_keys.add("tool_calls")
        if request and request.params.top_logprobs is not None:
            self._optional_keys.add("logprobs")

    def format_row(self, record: SourceRecord, result: Json) -> str:
        parsed = result.get("json")
        return to_csv_line(
            [
                record.id,
                *map(record.kept_columns.get, self._input_columns.as_list()),
                result.get("response"),
                *(parsed.get(name) if isinstance(parsed, dict) else None for name in self._properties),
                *map(result.get, self._later_keys),
                record.line if "error" in result else None,
                result.get("error"),
            ]
        )

    def read_rows(self, path: Path) -> Iterator[RowSummary]:
        with path.open(encoding="utf-8", newline="") as file:
            yield from map(_summarize, csv.DictReader(file))

    @property
    def _later_keys(self) -> list[str]:
        return ["reasoning", *sorted(self._optional_keys), *_COUNT_KEYS]


def _parse_cell(cell: str) -> Any:
    """Returns the JSON value that a table's cell spells, or else its text. Spreadsheets write TRUE for true."""
    try:
        return json.loads(cell.lower() if cell.lower() in ("true", "false") else cell)
    except (ValueError, RecursionError):
        return cell


def _whole_as_integer(value: Any) -> Any:
    """Returns 20 for 20.0, which is how pandas writes a column of integers that has gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _format_logprobs(pairs: LogprobPairs, tokenizer: Tokenizer) -> Json:
    sampled, *likeliest = (
        {"id": token_id, "token": tokenizer.token_bytes(token_id).decode(errors="backslashreplace"), "logprob": logprob}
        for token_id, logprob in pairs
    )
    return {**sampled, "top_logprobs": likeliest}


def _summarize(row: Mapping[str, Any]) -> RowSummary:
    if row.get("error"):
        return RowSummary(error=row["error"])
    return RowSummary(
        prompt_tokens=int(row["prompt_tokens"]),
        completion_tokens=int(row["completion_tokens"]),
        is_cut_off=row["finish_reason"] == "length",
    )
