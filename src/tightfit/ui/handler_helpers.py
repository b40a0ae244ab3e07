"""What the console's event handlers share: their Gradio options, and a way to run long work behind a handler."""

import asyncio
import html
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

import gradio as gr

from tightfit.errors import TightfitError

_MAX_RUNNING_CALLS = 32

PUBLIC_HANDLER: dict[str, Any] = {
    "preprocess": False,
    "postprocess": False,
    "show_progress": "hidden",
    "concurrency_id": "console",
    "concurrency_limit": _MAX_RUNNING_CALLS,
}
"""The options of every handler. Handlers check their own arguments, so Gradio needs no thread to convert them."""
PRIVATE_HANDLER: dict[str, Any] = {**PUBLIC_HANDLER, "api_visibility": "private"}
"""The options of a handler that only the page calls, and that the API's listing leaves out."""
BROWSER_HANDLER: dict[str, Any] = {**PRIVATE_HANDLER, "trigger_mode": "multiple"}
"""The options of a handler that is only JavaScript. It runs for every event, however close together they come."""


@contextmanager
def run_with_ticks(
    work: Coroutine[Any, Any, None], *, tick_seconds: float, escape_errors: bool
) -> Iterator[AsyncIterator[None]]:
    """Starts `work`, and gives an iterator that ticks every `tick_seconds` and once more when the work ends.

    Gradio notices that a user has left only when the handler yields, so a handler must yield at each tick. Leaving
    the block cancels the work. The page takes an error's message for HTML, so its handlers set `escape_errors`.
    """
    task = asyncio.create_task(work)
    try:
        yield _ticks(task, tick_seconds)
    except TightfitError as error:
        message = html.escape(str(error)) if escape_errors else str(error)
        raise gr.Error(message, duration=None, print_exception=False) from None
    finally:
        if not task.done():
            task.cancel()
        elif not task.cancelled():
            task.exception()  # or asyncio would log a failure that the user did not stay to see


async def _ticks(task: asyncio.Task[None], tick_seconds: float) -> AsyncIterator[None]:
    while True:
        finished, _ = await asyncio.wait([task], timeout=tick_seconds)
        if finished:
            break
        yield
    task.result()
    yield


def check_text(name: str, value: object) -> str:
    """Returns `value` if it is a string. A client may send any JSON value as an argument."""
    if not isinstance(value, str):
        raise TightfitError(f"{name} must be text, not {value!r:.80}.")
    return value
