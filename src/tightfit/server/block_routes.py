"""The steps that the routes of the Responses and Messages APIs share."""

from collections.abc import Callable

from fastapi import Request, Response

from tightfit.engine.async_engine import AsyncEngine
from tightfit.engine.generation import GenerationTask
from tightfit.engine.task import Task
from tightfit.server.block_builder import BlockBuilder
from tightfit.server.block_request import BlockRequest
from tightfit.server.request_body import RequestBodyReader
from tightfit.server.streaming import BlockJsonResponse, BlockStreamResponse


class BlockRoutes:
    """Takes a request to the engine, and sends its answer. A body may be used only while `body_reader` holds it."""

    def __init__(self, engine: AsyncEngine, body_reader: RequestBodyReader, *, on_end: Callable[[Task], None]) -> None:
        self.body_reader = body_reader
        self.model_name = engine.name
        self._engine = engine
        self._on_end = on_end

    async def submit(self, request: Request, body: BlockRequest, *, response_bytes: int = 0) -> GenerationTask:
        """Queues the request. The caller must pass the task on to `respond`, which releases it."""
        return await self._engine.generate(
            body.prompts(),
            body.sampling_params(),
            cache_scope=body.cache_scope(request.state.api_key),
            response_bytes=response_bytes,
        )

    def respond(self, body: BlockRequest, builder: BlockBuilder) -> Response:
        response_type = BlockStreamResponse if body.stream else BlockJsonResponse
        return response_type(self._engine, builder, self._on_end)

    async def count_tokens(self, body: BlockRequest) -> int:
        """Returns the length of the prompt that this request would get, even if that is more than the context holds."""
        chat = body.chat()
        params = body.sampling_params()
        return await self._engine.encode(lambda: self._engine.count_tokens(chat, params, within_context=False))
