"""The API's errors, with OpenAI's JSON format and status codes."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import Scope

from tightfit.engine.async_engine import QueueFullError, ShuttingDownError
from tightfit.engine.prompt_encoder import ContextLengthError
from tightfit.errors import TightfitError

REFUSAL_REASON_KEY = "tightfit.refusal"
"""The key in a request's ASGI scope that says why it was refused. The value quotes none of the request's text."""

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_RETRY_HEADERS = {"Retry-After": "1"}


class ErrorInfo(BaseModel):
    """What went wrong, and in which field of the request."""

    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(BaseModel):
    """The body of every response that reports an error."""

    error: ErrorInfo


class ApiError(HTTPException):
    """An error that the client receives as an `ErrorResponse`. `param` names the request's field that is at fault."""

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

    def body(self) -> dict[str, Any]:
        if self.status_code >= 500:
            error_type = "server_error"
        else:
            error_type = _ERROR_TYPES.get(self.status_code, "invalid_request_error")
        message = self.detail.encode(errors="replace").decode()  # it may quote a lone surrogate
        info = ErrorInfo(message=message, type=error_type, param=self.param, code=self.code)
        return ErrorResponse(error=info).model_dump()

    def response(self, scope: Scope) -> JSONResponse:
        """Returns the response, and notes the reason in the request's `scope` for `RefusalLogMiddleware`."""
        reason = []
        if self.code:
            reason.append(self.code)
        if self.param:
            reason.append(f"in {self.param}")
        scope[REFUSAL_REASON_KEY] = " ".join(reason)
        return JSONResponse(self.body(), self.status_code, self.headers)
