"""The routes under `/v1/messages`."""

from fastapi import FastAPI, Request, Response

from tightfit.engine.prompt_encoder import ContextLengthError
from tightfit.server import openapi
from tightfit.server.block_routes import BlockRoutes
from tightfit.server.completion_bodies import Json
from tightfit.server.errors import ApiError
from tightfit.server.messages_api.builder import MessageBuilder
from tightfit.server.messages_api.request import MessagesRequest


def add_messages_routes(app: FastAPI, routes: BlockRoutes) -> None:
    @app.post("/v1/messages", openapi_extra=openapi.describe_route(MessagesRequest))
    async def messages(request: Request) -> Response:
        async with routes.body_reader.read(request, MessagesRequest) as body:
            try:
                task = await routes.submit(request, body)
            except ContextLengthError as error:
                raise _prompt_too_long(error) from None
            return routes.respond(body, MessageBuilder(task, routes.model_name, hides_reasoning=body.hides_reasoning))

    @app.post("/v1/messages/count_tokens", openapi_extra=openapi.describe_route(MessagesRequest, may_stream=False))
    async def count_tokens(request: Request) -> Json:
        async with routes.body_reader.read(request, MessagesRequest) as body:
            return {"input_tokens": await routes.count_tokens(body)}


def _prompt_too_long(error: ContextLengthError) -> ApiError:
    """Begins the message with Anthropic's words, at which Claude Code compacts its conversation."""
    counts = f": {error.tokens} tokens > {error.context - 1} maximum" if error.tokens and error.context else ""
    return ApiError(400, f"prompt is too long{counts}. {error}", code="context_length_exceeded")
