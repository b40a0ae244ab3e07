"""The lines of OpenAI's Batch API, for `tightfit batch`. Each body is read and answered as its route would do it."""

import json
import secrets
from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path

from tightfit.config import SamplingParams
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.engine.prompt_encoder import ContextLengthError
from tightfit.errors import TightfitError
from tightfit.jobs.batch.record_format import Json, RecordFormat, RowSummary
from tightfit.jobs.batch.request import BatchRequest, BufferedAnswer, RecordError
from tightfit.jobs.batch.sources import SourceRecord
from tightfit.jobs.records.json_lines import to_json_line
from tightfit.server.completion_bodies import ChatResponseBuilder, CompletionResponseBuilder, ResponseBuilder
from tightfit.server.errors import ApiError
from tightfit.server.protocol import ChatCompletionRequest, CompletionRequest, GenerationRequest
from tightfit.server.request_body import validate_body

_ROUTES: dict[str, type[GenerationRequest]] = {
    "/v1/chat/completions": ChatCompletionRequest,
    "/v1/completions": CompletionRequest,
}


class OpenAiBatchLines(RecordFormat):
    """Records of the form `{custom_id, method, url, body}`, whose rows are `{id, custom_id, response, error}`."""

    def __init__(self, defaults: SamplingParams) -> None:
        """`defaults` are the command's flags, which fill in what a body leaves out."""
        self._defaults = defaults

    def request(self, record: SourceRecord, *, expects_chat: bool) -> BatchRequest:
        try:
            body = _parse_body(record, has_max_tokens_flag=self._defaults.max_tokens is not None)
            return BatchRequest(body.prompts(), self._params(body), n=body.n or 1)
        except ApiError as error:
            raise TightfitError(error.detail) from None

    def answer_result(self, answer: BufferedAnswer, model: MemoryPlanner) -> Json:
        token_bytes = model.prompts.require_tokenizer().token_bytes
        name = model.spec.name
        builder: ResponseBuilder
        if answer.is_chat:
            builder = ChatResponseBuilder(answer.task, name, token_bytes=token_bytes, logprobs=answer.has_logprobs)
        else:
            echoes = [""] * len(answer.buffers)
            builder = CompletionResponseBuilder(
                answer.task, name, token_bytes=token_bytes, logprobs=answer.has_logprobs, echoes=echoes
            )
        body = builder.full_response(answer.buffers)
        return {"response": {"status_code": 200, "request_id": _new_id("req"), "body": body}, "error": None}

    def error_result(self, error: RecordError) -> Json:
        code = "context_length_exceeded" if issubclass(error.error_type, ContextLengthError) else "invalid_request"
        return {"response": None, "error": {"code": code, "message": error.message}}

    def format_row(self, record: SourceRecord, result: Json) -> str:
        if result["error"]:
            result["error"]["line"] = record.line
        return to_json_line({"id": _new_id("batch_req"), "custom_id": record.columns.get("custom_id"), **result})

    def read_rows(self, path: Path) -> Iterator[RowSummary]:
        with path.open(encoding="utf-8") as file:
            for row in map(json.loads, file):
                if row["error"]:
                    yield RowSummary(error=row["error"]["message"])
                    continue
                body = row["response"]["body"]
                yield RowSummary(
                    prompt_tokens=body["usage"]["prompt_tokens"],
                    completion_tokens=body["usage"]["completion_tokens"],
                    is_cut_off=any(choice["finish_reason"] == "length" for choice in body["choices"]),
                )

    def _params(self, body: GenerationRequest) -> SamplingParams:
        params = body.sampling_params()
        own = {each.name: getattr(params, each.name) for each in fields(params)}
        return replace(self._defaults, **{name: value for name, value in own.items() if value not in (None, {})})


def _parse_body(record: SourceRecord, *, has_max_tokens_flag: bool) -> GenerationRequest:
    line = record.columns
    if not isinstance(line.get("custom_id"), str) or not isinstance(line.get("body"), dict):
        raise TightfitError('It needs a "custom_id" that is text, and a "body" that is an object.')
    if str(line.get("method", "POST")).upper() != "POST":
        raise TightfitError(f"Its method must be POST, not {line['method']!r:.40}.")
    request_type = _ROUTES.get(str(line.get("url")))
    if request_type is None:
        raise TightfitError(f"Its url must be {' or '.join(_ROUTES)}, not {line.get('url')!r:.60}.")
    for name in ("stream", "echo"):
        if line["body"].get(name):
            raise TightfitError(f"{name} is not supported in a batch.")
    no_default_limit = {"max_tokens": None} if has_max_tokens_flag else {}  # /v1/completions would take 16
    body = validate_body(json.dumps(no_default_limit | line["body"]).encode(), request_type)
    if body.token_limit == 0:
        raise TightfitError("A max_tokens of 0 is not supported in a batch.")
    return body


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
