"""The routes behind the chat tab. The page starts an answer, and then reads it piece by piece.

An answer belongs to no connection, so it outlasts a reload or a short loss of the network. A Gradio event would not.
"""

import asyncio
import logging
import secrets
from contextlib import ExitStack
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.requests import ClientDisconnect

from tightfit.engine.async_engine import AsyncEngine
from tightfit.engine.chat_window import describe_drop, describe_full_context
from tightfit.errors import TightfitError
from tightfit.ui import html_templates
from tightfit.ui.call_reader import CallReader
from tightfit.ui.generation import LiveGeneration

_MAX_ANSWERS = 32
_TICK_SECONDS = 0.1
_UNREAD_SECONDS = 30  # an answer that nobody reads for so long is stopped and forgotten

_log = logging.getLogger("tightfit")


class _PageMessage(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str
    reasoning_content: str | None = None


class _AnswerRequest(BaseModel):
    messages: Annotated[list[_PageMessage], Field(min_length=1, fail_fast=True)]
    max_tokens: int
    temperature: float


class _Answer:
    """An answer that runs in a task of its own. Once it has ended, only its text and its last status are kept."""

    def __init__(self, engine: AsyncEngine, request: Request, body: _AnswerRequest, *, loan: ExitStack) -> None:
        """`loan` holds the memory of `body`, and is closed once the engine has taken or refused the prompt."""
        self._engine = engine
        self._generation = LiveGeneration(engine, api_key=request.state.api_key)
        self._last_status: dict[str, Any] | None = None
        self.expiry: asyncio.TimerHandle | None = None
        self.task = asyncio.create_task(self._run(body, loan))
        self.task.add_done_callback(lambda _: loan.close())

    def read(self, *, content_offset: int, reasoning_offset: int) -> dict[str, Any]:
        """Returns the status, the text after these offsets, and the offsets for the next read."""
        content = self._generation.content
        reasoning = self._generation.reasoning
        return {
            **(self._last_status or self._status()),
            "is_finished": self.task.done(),
            "content": content[content_offset:],
            "reasoning": reasoning[reasoning_offset:],
            "offsets": {"content_offset": len(content), "reasoning_offset": len(reasoning)},
        }

    async def _run(self, body: _AnswerRequest, loan: ExitStack) -> None:
        generation = self._generation
        error = None
        try:
            messages = [message.model_dump(exclude_none=True) for message in body.messages]
            body.messages.clear()
            await generation.submit(messages, max_tokens=body.max_tokens, temperature=body.temperature)
            messages.clear()
            loan.close()
            await generation.collect()
        except TightfitError as refusal:
            error = str(refusal)
        except asyncio.CancelledError:
            error = "The answer was stopped."
        except Exception:
            _log.exception("The console's answer failed.")
            error = "The answer failed. The server's log has the cause."
        self._last_status = {**self._status(), "error": error}
        generation.task = None

    def _status(self) -> dict[str, Any]:
        generation = self._generation
        context = self._engine.plan.context
        notices = []
        if generation.dropped_turns:
            notices.append(describe_drop(generation.dropped_turns, context=context))
        if generation.filled_context:
            notices.append(describe_full_context(context, model_limit=self._engine.planner.spec.decoder.max_context))
        elif generation.finish_reason == "length":
            notices.append("The answer was cut off at Max tokens.")
        return {
            "is_accepted": generation.task is not None,
            "dropped_turns": generation.dropped_turns,
            "notices": notices,
            "speed_html": render_speed(generation),
        }


class ChatRoutes:
    """Starts, reads and stops the chat's answers. Each is known by a random id, which only its page has."""

    def __init__(self, engine: AsyncEngine, calls: CallReader) -> None:
        self._engine = engine
        self._calls = calls
        self._answers: dict[str, _Answer] = {}
        self.router = APIRouter(prefix="/console/answers")
        self.router.post("")(self._start)
        self.router.get("/{answer_id}")(self._read)
        self.router.delete("/{answer_id}")(self._stop)

    async def _start(self, request: Request) -> Response:
        with ExitStack() as loan:
            try:
                body = await self._calls.read(request, _AnswerRequest, cleanup=loan)
            except ClientDisconnect:
                raise HTTPException(400, "The request's body was cut off.") from None
            self._make_space()
            answer_id = secrets.token_hex(16)
            self._answers[answer_id] = _Answer(self._engine, request, body, loan=loan.pop_all())
        self._keep(answer_id)
        return JSONResponse({"id": answer_id})

    async def _read(
        self,
        answer_id: str,
        content_offset: Annotated[int, Query(ge=0)] = 0,
        reasoning_offset: Annotated[int, Query(ge=0)] = 0,
    ) -> Response:
        """Answers after one tick. That paces the page, whose own timers would be slowed in a hidden tab."""
        answer = self._keep(answer_id)
        await asyncio.wait([answer.task], timeout=_TICK_SECONDS)
        update = answer.read(content_offset=content_offset, reasoning_offset=reasoning_offset)
        return JSONResponse(update, headers={"cache-control": "no-store"})

    async def _stop(self, answer_id: str) -> Response:
        if answer := self._answers.get(answer_id):
            answer.task.cancel()
        return JSONResponse({})

    def _keep(self, answer_id: str) -> _Answer:
        """Returns an answer, and puts off its expiry."""
        answer = self._answers.get(answer_id)
        if answer is None:
            raise HTTPException(
                404, "The answer was interrupted: the server restarted, or was out of reach for too long."
            )
        if answer.expiry:
            answer.expiry.cancel()
        answer.expiry = asyncio.get_running_loop().call_later(_UNREAD_SECONDS, self._forget, answer_id)
        return answer

    def _make_space(self) -> None:
        """Forgets the oldest finished answer if no other can be kept, or refuses if all are running."""
        if len(self._answers) < _MAX_ANSWERS:
            return
        finished = [answer_id for answer_id, answer in self._answers.items() if answer.task.done()]
        if not finished:
            raise HTTPException(429, f"The console is already writing {_MAX_ANSWERS} answers. Try again shortly.")
        self._forget(finished[0])

    def _forget(self, answer_id: str) -> None:
        answer = self._answers.pop(answer_id)
        answer.task.cancel()
        if answer.expiry:
            answer.expiry.cancel()


def render_speed(generation: LiveGeneration | None) -> str:
    """Returns the HTML of the speed panel."""
    task = generation.task if generation else None
    progress = task.prompt_progress if task else None
    return html_templates.render("speed.html", generation=generation, task=task, progress=progress)
