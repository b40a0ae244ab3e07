"""Errors in OpenAI's shape, and with its status codes."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import Scope

from tightfit.engine.async_engine import QueueFullError, ShuttingDownError
from tightfit.engine.prompt_encoder import ContextLengthError
from tightfit.errors import TightfitError

REASON = "tightfit.refusal"
"""The key in a request's ASGI scope that says why it was refused, without any of its text."""

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_RETRY = {"Retry-After": "1"}


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(BaseModel):
    error: Error


class ApiError(HTTPException):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, message, headers)
        self.code, self.param = code, param

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """For what went wrong before an answer began."""
        match error:
            case ApiError():
                return error
            case QueueFullError():
                return cls(429, str(error), code="rate_limit_exceeded", headers=_RETRY)
            case ShuttingDownError():
                return cls(503, str(error), headers=_RETRY)
            case ContextLengthError():
                return cls(400, str(error), code="context_length_exceeded")
            case TightfitError():
                return cls(400, str(error))
        return cls.failure(error)

    @classmethod
    def failure(cls, error: Exception) -> "ApiError":
        return cls(500, str(error) if isinstance(error, TightfitError) else "The server failed. Its log says why.")

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status_code >= 500 else _TYPES.get(self.status_code, "invalid_request_error")
        message = self.detail.encode(errors="replace").decode()
        return ErrorResponse(error=Error(message=message, type=kind, param=self.param, code=self.code)).model_dump()

    def response(self, scope: Scope) -> JSONResponse:
        """The response to the request of `scope`, in which the reason is noted for the log."""
        scope[REASON] = " ".join(filter(None, (self.code, self.param and f"in {self.param}")))
        return JSONResponse(self.body(), self.status_code, self.headers)
