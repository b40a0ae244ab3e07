"""The parts of `/openapi.json` that FastAPI cannot derive, because the routes read their own bodies."""

from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from tightfit.server.errors import ANTHROPIC_PATH, AnthropicErrorResponse, ErrorResponse

_REF_TEMPLATE = "#/components/schemas/{model}"
_SECURITY_SCHEMES = {
    "key": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def describe_route(request_type: type[BaseModel], *, may_stream: bool = True) -> dict[str, Any]:
    """Returns the `openapi_extra` of a route that takes this body."""
    description: dict[str, Any] = {"requestBody": {"required": True, "content": _json_content(request_type)}}
    if may_stream:
        description["responses"] = {"200": {"content": {"text/event-stream": {}}}}
    return description


def complete_spec(app: FastAPI, request_types: Sequence[type[BaseModel]], *, requires_key: bool) -> None:
    """Adds the bodies' schemas, the API key and the error response to the app's specification."""
    spec = app.openapi()  # FastAPI caches this dictionary, and serves it from then on
    models: list[type[BaseModel]] = [*request_types, ErrorResponse, AnthropicErrorResponse]
    _, schemas = models_json_schema([(model, "validation") for model in models], ref_template=_REF_TEMPLATE)
    spec["components"] = {"schemas": schemas["$defs"], "securitySchemes": _SECURITY_SCHEMES}
    spec["security"] = [{name: []} for name in _SECURITY_SCHEMES] if requires_key else []
    for path, methods in spec["paths"].items():
        error_type = AnthropicErrorResponse if path.startswith(ANTHROPIC_PATH) else ErrorResponse
        for operation in methods.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {"description": "An error", "content": _json_content(error_type)}


def _json_content(model: type[BaseModel]) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": _REF_TEMPLATE.format(model=model.__name__)}}}
