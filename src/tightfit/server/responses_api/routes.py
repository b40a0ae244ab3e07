"""The routes under `/v1/responses`."""

from fastapi import FastAPI, Request, Response

from tightfit.server import openapi
from tightfit.server.block_routes import BlockRoutes
from tightfit.server.completion_bodies import Json
from tightfit.server.errors import ApiError
from tightfit.server.responses_api.builder import ResponseObjectBuilder, ResponseSettings
from tightfit.server.responses_api.items import NOT_STORED
from tightfit.server.responses_api.request import ResponsesRequest


def add_responses_routes(app: FastAPI, routes: BlockRoutes) -> None:
    @app.post("/v1/responses", openapi_extra=openapi.describe_route(ResponsesRequest))
    async def responses(request: Request) -> Response:
        async with routes.body_reader.read(request, ResponsesRequest) as body:
            settings = ResponseSettings(body)
            try:
                task = await routes.submit(request, body, response_bytes=settings.held_bytes)
            except BaseException:
                settings.spool.close()
                raise
            return routes.respond(body, ResponseObjectBuilder(task, routes.model_name, settings))

    @app.post("/v1/responses/input_tokens", openapi_extra=openapi.describe_route(ResponsesRequest, may_stream=False))
    async def response_input_tokens(request: Request) -> Json:
        async with routes.body_reader.read(request, ResponsesRequest) as body:
            return {"object": "response.input_tokens", "input_tokens": await routes.count_tokens(body)}

    @app.api_route("/v1/responses/resp_{rest:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False)
    async def stored_response() -> Response:
        raise ApiError(404, f"Using a response by its id is not supported{NOT_STORED}.", code="response_not_found")
