"""What `/openapi.json` cannot learn from the routes, since they read their own bodies."""

from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from tightfit.server.errors import ErrorResponse

_REFERENCE = "#/components/schemas/{model}"


def takes(body: type[BaseModel]) -> dict[str, Any]:
    streamed: dict[str, Any] = {"200": {"content": {"text/event-stream": {}}}}
    return {"requestBody": {"required": True, "content": _json(body)}, "responses": streamed}


def complete(app: FastAPI, bodies: Sequence[type[BaseModel]], keyed: bool) -> None:
    spec = app.openapi()  # which FastAPI keeps, and serves from then on
    models: list[type[BaseModel]] = [*bodies, ErrorResponse]
    _, schemas = models_json_schema([(model, "validation") for model in models], ref_template=_REFERENCE)
    spec["components"] = {"schemas": schemas["$defs"], "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    spec["security"] = [{"key": []}] * keyed
    for methods in spec["paths"].values():
        for operation in methods.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {"description": "An error", "content": _json(ErrorResponse)}


def _json(model: type[BaseModel]) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": _REFERENCE.format(model=model.__name__)}}}
