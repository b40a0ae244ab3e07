"""Reads the JSON bodies of the console's requests, within the memory that is reserved for them."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, ExitStack
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request

from tightfit.engine.async_engine import AsyncEngine
from tightfit.engine.loan_pools import LoanPool
from tightfit.engine.request_memory import estimate_parsing_bytes, max_parsing_bytes
from tightfit.sizes import KIB

_FREE_CALL_BYTES = 8 * KIB  # calls up to this size take no loan, so that Stop never waits
_MORE_TEXT_COPIES = 6  # which Gradio may make, in its queue and in each update that it sends

CallT = TypeVar("CallT", bound=BaseModel)
ReceiveBody = Callable[[Request], AbstractAsyncContextManager[bytearray]]
"""Yields a request's body, within the server's limits on time and memory."""


class CallReader:
    """Parses the calls to Gradio's handlers and the chat's messages, which borrow from one pool."""

    def __init__(self, engine: AsyncEngine, receive_body: ReceiveBody) -> None:
        self._receive_body = receive_body
        self._context = engine.plan.context
        self._pool = LoanPool(engine.loans, max_parsing_bytes(self._context))

    async def read(self, request: Request, call_type: type[CallT], *, cleanup: ExitStack) -> CallT:
        """Returns the body, or raises an `HTTPException`. A long body's loan is left in `cleanup`."""
        try:
            async with self._receive_body(request) as body:
                if len(body) > _FREE_CALL_BYTES:
                    size = estimate_parsing_bytes(body, context=self._context, more_text_copies=_MORE_TEXT_COPIES)
                    if size > self._pool.capacity:
                        raise HTTPException(413, "The call is too large for this server's context. Send less at once.")
                    cleanup.enter_context(await self._pool.borrow(size))
                return call_type.model_validate_json(body)
        except ValidationError as error:
            details = error.errors(include_input=False)[0]
            field = ".".join(map(str, details["loc"])) or "The body"
            raise HTTPException(400, f"{field}: {details['msg']}.") from None
