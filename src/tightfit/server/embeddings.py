"""`/v1/embeddings`: its request, what token ids in it mean, and its response."""

import asyncio
import json
import weakref
from array import array
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import ConfigDict, Field, SkipValidation, model_validator
from starlette.datastructures import Headers
from starlette.requests import Request

from tightfit.engine.async_engine import AsyncEngine
from tightfit.engine.embedding.task import EmbeddingTask
from tightfit.engine.request_memory import (
    MAX_EMBEDDED_TEXTS,
    MAX_EMBEDDED_TOKENS,
    MAX_EMBEDDING_PARSING_BYTES,
    MAX_EMBEDDING_SPOOL_BYTES,
    estimate_embedding_parsing_bytes,
)
from tightfit.engine.spool import ByteSpool
from tightfit.engine.task import Task
from tightfit.errors import TightfitError
from tightfit.server.completion_bodies import Json
from tightfit.server.errors import ApiError
from tightfit.server.protocol import BaseRequest, PositiveCount
from tightfit.server.request_body import RequestBodyReader
from tightfit.server.streaming import JsonTaskResponse
from tightfit.server.unsupported_fields import unsupported_error
from tightfit.text.cl100k import Cl100kVocabulary, cannot_be_cl100k, load_vocabulary

Vocabulary = Literal["model", "cl100k_base"]

_IGNORED_FIELDS = ("metadata",)
_SEND_TEXT = "Send text instead, as LangChain does with check_embedding_ctx_length=False"


class EmbeddingRequest(BaseRequest):
    """A request to `/v1/embeddings`."""

    DEFAULT_MODEL = "text-embedding-ada-002"
    model_config = ConfigDict(extra="allow", json_schema_extra={"examples": [{"input": "Hello"}]})

    input: SkipValidation[
        str | list[int] | Annotated[list[str] | list[list[int]], Field(max_length=MAX_EMBEDDED_TEXTS)]
    ]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: PositiveCount | None = None
    prompt_name: str | None = None
    vocabulary: Vocabulary | None = None

    @model_validator(mode="after")
    def _refuse_unknown_fields(self) -> Self:
        """Other servers' fields for this route cut, prefix or scale an embedding, so none is ignored."""
        for name, value in (self.model_extra or {}).items():
            if value is not None and name not in _IGNORED_FIELDS:
                raise unsupported_error(name[:40])
        return self

    @classmethod
    def parsing_bytes(cls, body: bytes | bytearray, *, context: int) -> tuple[int, int]:
        return estimate_embedding_parsing_bytes(body), MAX_EMBEDDING_PARSING_BYTES

    @classmethod
    def from_json(cls, body: bytes | bytearray) -> Self:
        """Parses with the standard library, which, unlike pydantic, holds no second tree of a long list of ids."""
        try:
            fields = json.loads(body.decode())
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"The body is not valid JSON in UTF-8: {error}.") from None
        return cls.model_validate(fields)

    def inputs(self) -> Sequence[str] | Sequence[list[int]]:
        """Returns the texts, or else their lists of ids."""
        inputs: Any = self.input
        if not isinstance(inputs, list) or (inputs and type(inputs[0]) is int):
            inputs = [inputs]
        are_texts = all(isinstance(each, str) for each in inputs)
        are_ids = all(isinstance(each, list) and set(map(type, each)) == {int} for each in inputs)
        if not 0 < len(inputs) <= MAX_EMBEDDED_TEXTS or not (are_texts or are_ids):
            message = f"input must be a text, a list of token ids, or a list of 1 to {MAX_EMBEDDED_TEXTS:,} of either."
            raise ApiError(400, message, param="input")
        return inputs  # type: ignore[no-any-return]


class EmbeddingRoute:
    """Answers embedding requests with a server's embedding model."""

    def __init__(self, engine: AsyncEngine, body_reader: RequestBodyReader, on_end: Callable[[Task], None]) -> None:
        self._engine = engine
        self._body_reader = body_reader
        self._embedder = engine.embedding_engine.planner.require_embedder()
        self._on_end = on_end
        self._cl100k: Cl100kVocabulary | None = None
        self._cl100k_loading: asyncio.Task[None] | None = None

    async def respond(self, request: Request) -> JsonTaskResponse:
        """Submits a request's texts. One that must wait for OpenAI's vocabulary lets others be parsed meanwhile."""
        self._engine.check_capacity()
        async with self._body_reader.receive(request) as received:
            while (response := await self._parse_and_submit(received, request.headers)) is None:
                await self._load_cl100k()
            return response

    async def _parse_and_submit(self, received: bytearray, headers: Headers) -> JsonTaskResponse | None:
        """Returns None if the request has OpenAI's token ids, and their vocabulary is not loaded yet."""
        engine = self._engine
        async with self._body_reader.parse(received, headers, EmbeddingRequest, model=engine.embedding_name) as body:
            vocabulary = None
            if not isinstance(body.inputs()[0], str):
                vocabulary = body.vocabulary or await engine.encode(lambda: self._find_vocabulary(body, headers))
            if vocabulary == "cl100k_base" and self._cl100k is None:
                return None
            return await self._submit(body, vocabulary)

    async def _submit(self, body: EmbeddingRequest, vocabulary: Vocabulary | None) -> JsonTaskResponse:
        engine = self._engine
        embedder = self._embedder
        width = embedder.check_dimensions(body.dimensions)
        prompt = embedder.find_prompt(prompt_name=body.prompt_name)
        if vocabulary == "model":
            if body.prompt_name is not None:
                raise unsupported_error("prompt_name", " with the model's own token ids, which are taken as they are")
            prompt = ""

        texts = await engine.encode(lambda: self._encode(body.inputs(), prompt=prompt, vocabulary=vocabulary))
        vectors = ByteSpool(MAX_EMBEDDING_SPOOL_BYTES)
        task = EmbeddingTask(
            engine.embedding_engine,
            texts,
            on_embedding=lambda vector: vectors.write(vector.tobytes()),
            prompt_tokens=await engine.encode(lambda: embedder.count_prompt_tokens(prompt)),
            dimensions=body.dimensions,
        )
        weakref.finalize(task, vectors.close)  # the engine's thread may still write after the client has left
        vector_bytes = min(len(texts) * width * 4, MAX_EMBEDDING_SPOOL_BYTES)
        async with engine.admitting(task, size=task.held_bytes + 2 * vector_bytes):
            engine.submit(task, to=engine.embedding_engine)
        as_base64 = body.encoding_format == "base64"

        def build_body() -> Json:
            fields = {
                "object": "list",
                "data": _format_vectors(vectors, width=width, as_base64=as_base64),
                "model": engine.embedding_name,
                "usage": {"prompt_tokens": task.tokens, "total_tokens": task.tokens},
            }
            return fields | {"vocabulary": vocabulary} if vocabulary else fields

        return JsonTaskResponse(engine, task, build_body, on_end=self._on_end)

    def _find_vocabulary(self, body: EmbeddingRequest, headers: Headers) -> Vocabulary:
        """Tells whose token ids a request has, or refuses it. Many short lists are a text in both vocabularies."""
        inputs: Sequence[Any] = body.inputs()
        opening, closing = self._embedder.frame
        are_framed = all(ids[: len(opening)] == opening and ids[len(ids) - len(closing) :] == closing for ids in inputs)
        if any(map(cannot_be_cl100k, inputs)):
            if are_framed:
                return "model"
            raise _unknown_ids_error("are not OpenAI's, and not every list has the model's special tokens around it")

        exceeds_model = max(map(max, inputs)) >= self._engine.embedding_engine.planner.prompts.vocab_size
        is_list_of_lists = isinstance(body.input[0], list)
        is_like_langchain = is_list_of_lists and "OpenAI/" in headers.get("user-agent", "")
        if exceeds_model or body.model == body.DEFAULT_MODEL or (is_like_langchain and not are_framed):
            return "cl100k_base"
        raise _unknown_ids_error("could be the model's own, or OpenAI's")

    async def _load_cl100k(self) -> None:
        """Requests that need the vocabulary at the same time share one attempt to load it."""
        if self._cl100k_loading is None or self._cl100k_loading.done():
            self._cl100k_loading = asyncio.create_task(asyncio.to_thread(self._read_cl100k))
        try:
            await asyncio.shield(self._cl100k_loading)
        except TightfitError as error:
            raise ApiError(400, f"{error} {_SEND_TEXT}.", param="input") from error

    def _read_cl100k(self) -> None:
        self._cl100k = self._cl100k or load_vocabulary()

    def _encode(self, inputs: Sequence[Any], *, prompt: str, vocabulary: Vocabulary | None) -> list["array[int]"]:
        texts = []
        tokens = 0
        for number, text in enumerate(inputs):
            if vocabulary == "cl100k_base":
                text = self._decode_cl100k(text, number)
            texts.append(self._embedder.encode(text, prompt=prompt, number=number))
            tokens += len(texts[-1])
            if tokens > MAX_EMBEDDED_TOKENS:
                message = f"The inputs have more than {MAX_EMBEDDED_TOKENS:,} tokens in all. Send fewer at once."
                raise ApiError(400, message, param="input", code="max_tokens_per_request")
        return texts

    def _decode_cl100k(self, ids: list[int], number: int) -> str:
        assert self._cl100k
        self._embedder.check_characters(self._cl100k.count_bytes(ids), number=number)
        text = self._cl100k.decode(ids)
        if text is None:
            message = (
                f"Input {number} is not a text in OpenAI's token ids (cl100k_base). If these are the model's own ids, "
                f"set vocabulary to model. {_SEND_TEXT}."
            )
            raise ApiError(400, message, param="input")
        return text


def _unknown_ids_error(reason: str) -> ApiError:
    message = f"These token ids {reason}. {_SEND_TEXT}, or set vocabulary to model or cl100k_base."
    return ApiError(400, message, param="input")


def _format_vectors(vectors: ByteSpool, *, width: int, as_base64: bool) -> Iterator[Json]:
    for index, data in enumerate(vectors.read_blocks(4 * width)):
        embedding = b64encode(data).decode() if as_base64 else np.frombuffer(data, np.float32).tolist()
        yield {"object": "embedding", "index": index, "embedding": embedding}
