"""`/tokenize`, `/detokenize` and `/tokenizer_info`. Requests and responses have both llama.cpp's and vLLM's fields."""

import codecs
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from typing import Annotated, Any

from fastapi import FastAPI, Request, Response
from pydantic import ConfigDict, Field
from starlette.types import Receive, Scope, Send

from tightfit.engine.async_engine import AsyncEngine
from tightfit.engine.input_processor import Chat
from tightfit.engine.prompt_encoder import ANY_CONTEXT
from tightfit.engine.request_memory import estimate_parsing_bytes, max_parsing_bytes
from tightfit.engine.spool import ByteSpool, TextSpool
from tightfit.server import openapi
from tightfit.server.completion_bodies import Json
from tightfit.server.errors import ApiError
from tightfit.server.protocol import BaseRequest, ChatCompletionRequest, ChatMessageParam, FailFastList
from tightfit.server.request_body import RequestBodyReader
from tightfit.server.streaming import send_json
from tightfit.server.unsupported_fields import unsupported_error
from tightfit.sizes import KIB
from tightfit.text.tokenizer import Tokenizer

_MAX_BUFFERED_BYTES = 16 * KIB


def _parsing_bytes(body: bytes | bytearray, *, context: int) -> tuple[int, int]:
    """A text may have more tokens than the context here, since clients ask in order to shorten it."""
    return estimate_parsing_bytes(body, context=ANY_CONTEXT), max_parsing_bytes(context)


class TokenizeRequest(ChatCompletionRequest):
    """A request to `/tokenize`: llama.cpp's `content`, or vLLM's `prompt`, or a chat with the fields that shape it."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Hello"}]})

    messages: Annotated[FailFastList[ChatMessageParam], Field(min_length=1)] | None = None  # type: ignore[assignment]
    content: str | None = None
    prompt: str | None = None
    add_special: bool | None = None
    parse_special: bool | None = None
    with_pieces: bool | None = None
    return_token_strs: bool | None = None

    @classmethod
    def parsing_bytes(cls, body: bytes | bytearray, *, context: int) -> tuple[int, int]:
        return _parsing_bytes(body, context=context)

    @property
    def adds_special_tokens(self) -> bool:
        """Whether a text gets the start token. By default it does in vLLM, and does not in llama.cpp."""
        given = self.add_special if self.add_special_tokens is None else self.add_special_tokens
        return self.prompt is not None if given is None else given


class DetokenizeRequest(BaseRequest):
    """A request to `/detokenize`."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"tokens": [1, 2]}]})

    tokens: FailFastList[int]

    @classmethod
    def parsing_bytes(cls, body: bytes | bytearray, *, context: int) -> tuple[int, int]:
        return _parsing_bytes(body, context=context)


class _SpooledResponse(Response):
    """A JSON body whose long parts are read from `spool` as it is sent, so that a slow client holds no loan."""

    def __init__(self, fields: Json, spool: ByteSpool | TextSpool) -> None:
        super().__init__()
        self._fields = fields
        self._spool = spool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with closing(self._spool), suppress(TimeoutError):  # the client has stopped reading
            await send_json(send, self._body())

    async def _body(self) -> Json:
        return self._fields


def add_tokenizer_routes(app: FastAPI, engine: AsyncEngine, body_reader: RequestBodyReader) -> None:
    prompts = engine.planner.prompts
    tokenizer = prompts.require_tokenizer()

    def tokenize_body(body: TokenizeRequest) -> Response:
        ids = _encode(body, tokenizer, render=lambda chat: engine.render(chat, body.sampling_params()))
        spool = ByteSpool(_MAX_BUFFERED_BYTES)
        spool.write(ids.tobytes())
        pieces = ({"id": id, "piece": _piece(tokenizer.token_bytes(id))} for id in _read_ids(spool))
        texts = (tokenizer.token_bytes(id).decode(errors="backslashreplace") for id in _read_ids(spool))
        fields = {
            "count": len(ids),
            "max_model_len": engine.plan.context,
            "tokens": pieces if body.with_pieces else _read_ids(spool),
            "token_strs": texts if body.return_token_strs else None,
        }
        return _SpooledResponse(fields, spool)

    def detokenize_body(body: DetokenizeRequest) -> Response:
        ids = prompts.check_ids(body.tokens)
        text = TextSpool(_MAX_BUFFERED_BYTES)
        for piece in codecs.iterdecode(_token_bytes(ids, tokenizer), "utf-8", "replace"):
            text.write(piece)
        return _SpooledResponse({"content": text, "prompt": text}, text)

    @app.post("/tokenize", openapi_extra=openapi.describe_route(TokenizeRequest, may_stream=False))
    async def tokenize(request: Request) -> Response:
        async with body_reader.read(request, TokenizeRequest) as body:
            return await engine.encode(lambda: tokenize_body(body))

    @app.post("/detokenize", openapi_extra=openapi.describe_route(DetokenizeRequest, may_stream=False))
    async def detokenize(request: Request) -> Response:
        async with body_reader.read(request, DetokenizeRequest) as body:
            return await engine.encode(lambda: detokenize_body(body))

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> dict[str, Any]:
        """Names the special tokens, which lm-evaluation-harness asks for before it uses the two other routes."""
        return {**tokenizer.named_tokens, "chat_template": prompts.template.source if prompts.template else None}


def _encode(body: TokenizeRequest, tokenizer: Tokenizer, *, render: Callable[[Chat], str]) -> "array[int]":
    if [body.content, body.prompt, body.messages].count(None) != 2:
        raise ApiError(400, "Send exactly one of content, prompt and messages.", param="prompt")
    if body.messages:
        if body.add_special or body.parse_special is False:
            name = "add_special" if body.add_special else "parse_special"
            raise unsupported_error(name, " in a chat: the template writes the special tokens that the model expects")
        chat = Chat([message.as_dict() for message in body.messages])
        return tokenizer.encode_to_array(render(chat), rendered=True)
    return tokenizer.encode_text(
        body.content or body.prompt or "",
        add_special_tokens=body.adds_special_tokens,
        parse_special=body.parse_special is not False,
    )


def _read_ids(spool: ByteSpool) -> Iterator[int]:
    for block in spool.read_blocks(_MAX_BUFFERED_BYTES):
        yield from array("i", block)


def _token_bytes(ids: Iterable[int], tokenizer: Tokenizer) -> Iterator[bytes]:
    """Yields each token's bytes. Special tokens are spelled out, as both other servers do."""
    for index, id in enumerate(ids):
        is_first_text = index == 0 and id not in tokenizer.hidden_ids
        yield tokenizer.first_token_bytes(id) if is_first_text else tokenizer.token_bytes(id)


def _piece(data: bytes) -> str | list[int]:
    """Returns a token's text, or its bytes if it is a part of a character."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
