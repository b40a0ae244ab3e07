"""The FastAPI application: the routes of OpenAI's and Anthropic's APIs, `/v1/systemone`, `/health` and `/metrics`."""

import secrets
import time
from functools import cache, partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from tightfit.engine.async_engine import AsyncEngine
from tightfit.engine.generation import GenerationTask
from tightfit.engine.request_memory import PROMPT_TOKEN_BYTES
from tightfit.errors import TightfitError
from tightfit.jobs.decide.decider_factory import choose_decider
from tightfit.jobs.decide.engine_task import DecisionTask
from tightfit.jobs.decide.questions import DecisionRecord
from tightfit.runtime.request import CacheOwner
from tightfit.server import openapi
from tightfit.server.access import AccessPolicy
from tightfit.server.block_routes import BlockRoutes
from tightfit.server.completion_bodies import ChatResponseBuilder, CompletionResponseBuilder, ResponseBuilder
from tightfit.server.embeddings import EmbeddingRequest, EmbeddingRoute
from tightfit.server.errors import ApiError
from tightfit.server.keep_alive import KeepAliveMiddleware
from tightfit.server.limits import ServerLimits
from tightfit.server.messages_api.request import MessagesRequest
from tightfit.server.messages_api.routes import add_messages_routes
from tightfit.server.metrics import Metrics
from tightfit.server.middleware import RefusalLogMiddleware, with_access_control
from tightfit.server.protocol import ChatCompletionRequest, CompletionRequest, DecisionRequest, GenerationRequest
from tightfit.server.request_body import RequestBodyReader, find_model
from tightfit.server.responses_api.request import ResponsesRequest
from tightfit.server.responses_api.routes import add_responses_routes
from tightfit.server.streaming import EventStreamResponse, JsonTaskResponse, NonStreamingResponse
from tightfit.server.tokenizer_routes import DetokenizeRequest, TokenizeRequest, add_tokenizer_routes

_BYTES_PER_ECHOED_CHARACTER = 12  # the text, and its copies while it is sent
_ROUTES_HINT = (
    "The API has POST /v1/chat/completions, /v1/completions, /v1/responses, /v1/messages, /v1/embeddings and "
    "/v1/systemone, and GET /v1/models."
)


def build_app(engine: AsyncEngine, access: AccessPolicy, limits: ServerLimits) -> ASGIApp:
    """Returns the API inside its middleware. With `--ui`, the console sits between the two."""
    metrics = Metrics(engine)
    requires_key = bool(access.api_keys)
    body_reader = RequestBodyReader(engine)
    app: ASGIApp = _build_api(engine, metrics, body_reader, requires_key=requires_key)
    app = KeepAliveMiddleware(app)
    if limits.ui:
        from tightfit.ui.console import with_console

        app = with_console(app, engine, receive_body=body_reader.receive, requires_key=requires_key)
    app = with_access_control(app, access, max_body_bytes=engine.pools.max_schema_body_bytes(engine.plan.context))
    return RefusalLogMiddleware(app, on_refusal=metrics.record_refusal)


def _build_api(engine: AsyncEngine, metrics: Metrics, body_reader: RequestBodyReader, *, requires_key: bool) -> FastAPI:
    app = FastAPI(title="tightfit", version=version("tightfit"), docs_url=None, redoc_url=None, redirect_slashes=False)
    tokenizer = engine.planner.prompts.require_tokenizer()
    spec = engine.planner.spec
    get_decider = cache(partial(choose_decider, spec, engine.planner.prompts))
    start_date = time.strftime("%Y-%m-%d")
    contexts = {engine.name: engine.plan.context}
    embedding_planner = engine.embedding_engine.planner
    embedding_route = None
    if embedding_planner.embedder:
        embedding_route = EmbeddingRoute(engine, body_reader, on_end=metrics.record_task)
        contexts.setdefault(engine.embedding_name, embedding_planner.embedder.max_tokens)
    model_cards = {
        name: {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "tightfit",
            "max_model_len": size,
        }
        for name, size in contexts.items()
    }

    async def submit(
        request: Request, body: GenerationRequest, *, response_bytes: int = 0, scores_prompts: bool = False
    ) -> GenerationTask:
        cache_scope = body.cache_scope(request.state.api_key)
        return await engine.generate(
            body.prompts(),
            body.sampling_params(),
            cache_scope=cache_scope,
            n=body.n or 1,
            response_bytes=response_bytes,
            scores_prompts=scores_prompts,
            generates=body.token_limit != 0,
        )

    def respond(body: GenerationRequest, builder: ResponseBuilder) -> Response:
        if not body.stream:
            return NonStreamingResponse(engine, builder, on_end=metrics.record_task)
        include_usage = bool(body.stream_options and body.stream_options.include_usage)
        return EventStreamResponse(
            engine,
            builder,
            include_usage=include_usage,
            on_end=metrics.record_task,
            include_progress=bool(body.return_progress),
        )

    def echoed_prompts(body: CompletionRequest) -> list[str]:
        """Returns the text that comes before each choice: its prompt with `echo`, and otherwise nothing."""
        echoes = []
        for prompt in body.prompts():
            if not body.echo:
                text = ""
            elif isinstance(prompt, str):
                text = prompt
            else:
                text = tokenizer.decode(prompt)
            echoes += [text] * (body.n or 1)
        return echoes

    @app.post("/v1/chat/completions", openapi_extra=openapi.describe_route(ChatCompletionRequest))
    async def chat_completions(request: Request) -> Response:
        async with body_reader.read(request, ChatCompletionRequest) as body:
            task = await submit(request, body)
            builder = ChatResponseBuilder(
                task, engine.name, token_bytes=tokenizer.token_bytes, logprobs=body.num_top_logprobs is not None
            )
            return respond(body, builder)

    @app.post("/v1/completions", openapi_extra=openapi.describe_route(CompletionRequest))
    async def completions(request: Request) -> Response:
        async with body_reader.read(request, CompletionRequest) as body:
            echoes = echoed_prompts(body)
            echo_bytes = sum(map(len, echoes)) * _BYTES_PER_ECHOED_CHARACTER
            task = await submit(request, body, response_bytes=echo_bytes, scores_prompts=body.scores_prompt)
            builder = CompletionResponseBuilder(
                task,
                engine.name,
                token_bytes=tokenizer.token_bytes,
                logprobs=body.num_top_logprobs is not None,
                echoes=echoes,
            )
            return respond(body, builder)

    block_routes = BlockRoutes(engine, body_reader, on_end=metrics.record_task)
    add_responses_routes(app, block_routes)
    add_messages_routes(app, block_routes)
    add_tokenizer_routes(app, engine, body_reader)

    @app.post("/v1/embeddings", openapi_extra=openapi.describe_route(EmbeddingRequest))
    async def embeddings(request: Request) -> Response:
        if embedding_route is None:
            raise ApiError(400, f"{embedding_planner.embedding_refusal} Start the server with --embedding-model.")
        return await embedding_route.respond(request)

    @app.post("/v1/systemone", openapi_extra=openapi.describe_route(DecisionRequest))
    async def system_one(request: Request) -> Response:
        async with body_reader.read(request, DecisionRequest) as body:
            engine.check_capacity()
            case = await engine.encode(
                lambda: get_decider().build_case(DecisionRecord.parse(body.state, body.questions), engine.plan.context)
            )
            owner = CacheOwner.new_group(body.cache_scope(request.state.api_key))
            task = DecisionTask(case, hidden_size=spec.decoder.hidden_size, owner=owner)
            async with engine.admitting(task, size=task.held_tokens * PROMPT_TOKEN_BYTES):
                engine.submit(task)
            return JsonTaskResponse(
                engine,
                task,
                lambda: task.decision.response(engine.name),
                on_end=metrics.record_task,
                extra_headers=[(b"x-typesafe-request-id", secrets.token_hex(12).encode())],
            )

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        """Lists the served models. OpenAI's clients read `data`, and SystemOne's read `models`."""
        system_one_entry = {"name": engine.name, "description": "Served by tightfit.", "release_date": start_date}
        return {"object": "list", "data": list(model_cards.values()), "models": [system_one_entry]}

    @app.get("/v1/models/{model:path}")
    async def model(model: str) -> dict[str, Any]:
        return model_cards[find_model(model, list(model_cards))]

    @app.head("/health", include_in_schema=False)
    @app.get("/health", openapi_extra={"security": []})
    async def health() -> dict[str, str]:
        for planner in (engine.planner, embedding_planner):
            if file_changed_error := planner.spec.checkpoint.source.versions.error:
                raise ApiError(503, "The model's files have changed. Restart the server.") from file_changed_error
        return {"status": "ok"}

    @app.get("/metrics", response_class=PlainTextResponse)
    async def prometheus() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    for error_type in (HTTPException, ClientDisconnect, TightfitError, Exception):
        app.add_exception_handler(error_type, _handle_error)
    request_types = (ChatCompletionRequest, CompletionRequest, EmbeddingRequest, DecisionRequest)
    more_types = (ResponsesRequest, MessagesRequest, TokenizeRequest, DetokenizeRequest)
    openapi.complete_spec(app, [*request_types, *more_types], requires_key=requires_key)
    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    """Returns any error that a route raises as a response in its API's format."""
    if isinstance(error, ClientDisconnect):
        error = ApiError(400, "The request's body was cut off.")
    elif type(error) is HTTPException:  # the router knows no such path or method
        message = f"{error.detail}: {request.method} {request.scope['path']:.80}. {_ROUTES_HINT}"
        error = ApiError(error.status_code, message, headers=error.headers)
    return ApiError.from_exception(error).response(request.scope)
