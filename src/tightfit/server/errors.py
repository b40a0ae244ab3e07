"""The server's errors. They have Anthropic's JSON format for its clients, and OpenAI's for all others."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import Scope

from tightfit.engine.async_engine import QueueFullError, ShuttingDownError
from tightfit.engine.prompt_encoder import ContextLengthError
from tightfit.errors import TightfitError

REFUSAL_REASON_KEY = "tightfit.refusal"
"""The key in a request's ASGI scope that says why it was refused. The value quotes none of the request's text."""

ANTHROPIC_PATH = "/v1/messages"

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_ERROR_TYPES = {
    **_ERROR_TYPES,
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_RETRY_HEADERS = {"Retry-After": "1"}


class ErrorInfo(BaseModel):
    """What went wrong, and in which field of the request."""

    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(BaseModel):
    """The body of a response that reports an error."""

    error: ErrorInfo


class AnthropicErrorInfo(BaseModel):
    """What went wrong, for a client of Anthropic's API."""

    type: str
    message: str


class AnthropicErrorResponse(BaseModel):
    """The body of a response that reports an error to a client of Anthropic's API."""

    type: Literal["error"]
    error: AnthropicErrorInfo


class ApiError(HTTPException):
    """An error that the client receives. `param` names the request's field that is at fault."""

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
        self.code = code
        self.param = param

    @classmethod
    def from_exception(cls, error: Exception) -> "ApiError":
        """Chooses the status for an error that was raised before the engine took the request."""
        match error:
            case ApiError():
                return error
            case QueueFullError():
                return cls(429, str(error), code="rate_limit_exceeded", headers=_RETRY_HEADERS)
            case ShuttingDownError():
                return cls(503, str(error), headers=_RETRY_HEADERS)
            case ContextLengthError():
                return cls(400, str(error), code="context_length_exceeded")
            case TightfitError():
                return cls(400, str(error))
        return cls.internal(error)

    @classmethod
    def internal(cls, error: Exception) -> "ApiError":
        """Returns a 500. Only the message of a `TightfitError` is fit to show to a client."""
        if isinstance(error, TightfitError):
            return cls(500, str(error))
        return cls(500, "The server failed. Its log says why.")

    @property
    def message(self) -> str:
        return self.detail.encode(errors="replace").decode()  # it may quote a lone surrogate

    def body(self) -> dict[str, Any]:
        """Returns the error in OpenAI's format."""
        if self.status_code >= 500:
            error_type = "server_error"
        else:
            error_type = _ERROR_TYPES.get(self.status_code, "invalid_request_error")
        info = ErrorInfo(message=self.message, type=error_type, param=self.param, code=self.code)
        return ErrorResponse(error=info).model_dump()

    def anthropic_body(self) -> dict[str, Any]:
        error_type = _ANTHROPIC_ERROR_TYPES.get(self.status_code, "invalid_request_error")
        info = AnthropicErrorInfo(type=error_type, message=self.message)
        return AnthropicErrorResponse(type="error", error=info).model_dump()

    def body_for(self, scope: Scope) -> dict[str, Any]:
        """Returns the error in the format that the request's client expects. Both APIs have `/v1/models`."""
        path = scope["path"]
        if path.startswith("/v1/models"):
            is_anthropic = "anthropic-version" in Headers(scope=scope)
        else:
            is_anthropic = path.startswith(ANTHROPIC_PATH)
        return self.anthropic_body() if is_anthropic else self.body()

    def response(self, scope: Scope) -> JSONResponse:
        """Returns the response, and notes the reason in the request's `scope` for `RefusalLogMiddleware`."""
        reason = []
        if self.code:
            reason.append(self.code)
        if self.param:
            reason.append(f"in {self.param}")
        scope[REFUSAL_REASON_KEY] = " ".join(reason)
        return JSONResponse(self.body_for(scope), self.status_code, self.headers)
