"""The routes."""

import time
from collections.abc import Callable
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
from tightfit.engine.input_processor import Chat
from tightfit.errors import TightfitError
from tightfit.jobs.decide.choice import choose_decider
from tightfit.jobs.decide.questions import Record
from tightfit.jobs.decide.task import DecisionTask
from tightfit.runtime.request import CacheOwner
from tightfit.server import openapi
from tightfit.server.access import Access
from tightfit.server.errors import ApiError
from tightfit.server.guard import guarded
from tightfit.server.limits import ServerLimits, body_limit
from tightfit.server.metrics import Metrics
from tightfit.server.middleware import logging_refusals
from tightfit.server.protocol import ChatRequest, CompletionRequest, DecisionRequest
from tightfit.server.request_body import Intake
from tightfit.server.responses import ChatResponseBuilder, CompletionResponseBuilder, ResponseBuilder
from tightfit.server.streaming import Decided, Streamed, Whole

_ROUTES = "The API has POST /v1/chat/completions, /v1/completions and /v1/systemone, and GET /v1/models."


def build(engine: AsyncEngine, access: Access, limits: ServerLimits) -> ASGIApp:
    metrics = Metrics(engine)
    app: ASGIApp = _api(engine, metrics, keyed=bool(access.keys))
    if limits.ui:
        from tightfit.ui.console import with_console

        app = with_console(app, engine, keyed=bool(access.keys))
    return logging_refusals(guarded(app, access, body_limit(engine.plan.context)), metrics.refused)


def _api(engine: AsyncEngine, metrics: Metrics, keyed: bool) -> FastAPI:
    app = FastAPI(title="tightfit", version=version("tightfit"), docs_url=None, redoc_url=None, redirect_slashes=False)
    intake, tokenizer = Intake(engine), engine.planner.prompts.require_tokenizer()
    spec = engine.planner.spec
    decider = cache(partial(choose_decider, spec, engine.planner.prompts))
    started = time.strftime("%Y-%m-%d")
    model_card = {
        "id": engine.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "tightfit",
        "max_model_len": engine.plan.context,
    }

    async def generate(
        request: Request, body: ChatRequest | CompletionRequest, shape: Callable[..., ResponseBuilder]
    ) -> Response:
        cache_scope = body.scope(request.state.api_key)
        job = await engine.generate(body.prompts(), body.sampling_params(), cache_scope=cache_scope, n=body.n or 1)
        answer = shape(job, engine.name, tokenizer.token_bytes, body.alternatives is not None)
        usage = bool(body.stream_options and body.stream_options.include_usage)
        return Streamed(engine, answer, usage, metrics.ended) if body.stream else Whole(engine, answer, metrics.ended)

    @app.post("/v1/chat/completions", openapi_extra=openapi.takes(ChatRequest))
    async def chat_completions(request: Request) -> Response:
        async with intake.body(request, ChatRequest) as body:
            return await generate(request, body, ChatResponseBuilder)

    @app.post("/v1/completions", openapi_extra=openapi.takes(CompletionRequest))
    async def completions(request: Request) -> Response:
        def shape(
            job: GenerationTask, model: str, token_bytes: Callable[[int], bytes], logprobs: bool
        ) -> ResponseBuilder:
            texts = [prompt if body.echo and not isinstance(prompt, Chat) else "" for prompt in body.prompts()]
            echoes = [text if isinstance(text, str) else tokenizer.decode(text) for text in texts]
            return CompletionResponseBuilder(
                job, model, token_bytes, logprobs, [echo for echo in echoes for _ in range(body.n or 1)]
            )

        async with intake.body(request, CompletionRequest) as body:
            return await generate(request, body, shape)

    @app.post("/v1/systemone", openapi_extra=openapi.takes(DecisionRequest))
    async def system_one(request: Request) -> Response:
        async with intake.body(request, DecisionRequest) as body:
            engine.check_capacity()
            case = await engine.encode(
                lambda: decider().case(Record.of(body.state, body.questions), engine.plan.context)
            )
            owner = CacheOwner.new_group(body.scope(request.state.api_key))
            task = DecisionTask(case, hidden_size=spec.decoder.hidden_size, owner=owner)
            engine.submit(task)
            return Decided(engine, task, metrics.ended)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        """OpenAI's clients read `data`, and SystemOne's `models`."""
        listed = {"name": engine.name, "description": "Served by tightfit.", "release_date": started}
        return {"object": "list", "data": [model_card], "models": [listed]}

    @app.get("/v1/models/{model:path}")
    async def model(model: str) -> dict[str, Any]:
        intake.check_model(model)
        return model_card

    @app.head("/health", include_in_schema=False)
    @app.get("/health", openapi_extra={"security": []})
    async def health() -> dict[str, str]:
        if changed := engine.planner.spec.checkpoint.source.versions.error:
            raise ApiError(503, "The model's files have changed. Restart the server.") from changed
        return {"status": "ok"}

    @app.get("/metrics", response_class=PlainTextResponse)
    async def prometheus() -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, ClientDisconnect):
            error = ApiError(400, "The request's body was cut off.")
        elif type(error) is HTTPException:
            message = f"{error.detail}: {request.method} {request.scope['path']:.80}. {_ROUTES}"
            error = ApiError(error.status_code, message, headers=error.headers)
        return ApiError.of(error).response(request.scope)

    for kind in (HTTPException, ClientDisconnect, TightfitError, Exception):
        app.add_exception_handler(kind, refuse)
    openapi.complete(app, [ChatRequest, CompletionRequest, DecisionRequest], keyed)
    return app
