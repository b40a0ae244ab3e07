"""Long work behind a handler. Gradio acts on a user's leaving only at a yield, so a handler must keep yielding."""

import asyncio
import html
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

import gradio as gr

from tightfit.errors import TightfitError

RAW: dict[str, Any] = {"preprocess": False, "postprocess": False, "show_progress": "hidden"}
"""For every event: handlers check their own arguments, so Gradio needs no thread to convert them."""
PRIVATE: dict[str, Any] = {**RAW, "api_visibility": "private"}


@contextmanager
def watching(work: Coroutine[Any, Any, None], seconds: float, *, in_page: bool) -> Iterator[AsyncIterator[None]]:
    """Gives a tick every so many `seconds`, and one as `work` ends. Leaving the block cancels it."""
    task = asyncio.create_task(work)
    try:
        yield _ticks(task, seconds)
    except TightfitError as error:
        # The page would take a message for HTML.
        raise gr.Error(html.escape(str(error)) if in_page else str(error), None, print_exception=False) from None
    finally:
        if not task.cancel() and not task.cancelled():
            task.exception()  # or asyncio logs a failure that its user did not stay for


async def _ticks(task: asyncio.Task[None], seconds: float) -> AsyncIterator[None]:
    while not (await asyncio.wait([task], timeout=seconds))[0]:
        yield
    task.result()
    yield


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TightfitError(f"{name} must be text, not {value!r:.80}.")
    return value
