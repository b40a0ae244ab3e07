"""Gradio, made to keep to a budget and to share a process with the engine. Only this file touches its internals."""

import asyncio
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext

import anyio.to_thread
import gradio as gr
from fastapi import FastAPI
from gradio import routes, utils
from gradio.state_holder import SessionState, StateHolder

from tightfit.platform.folders import temporary_directory

_RUNNING, _QUEUED = 32, 32
_THREADS = 2  # for Gradio's own routes, which read its files
_POLL_SECONDS = 0.03  # Gradio's own millisecond would keep taking the GIL from the engine
_ABSENT_SECONDS = 10  # that a session may go without listening before it is forgotten


@contextmanager
def building() -> Iterator[None]:
    """Each time that Gradio sets a page up, it makes a folder for a feature that is off."""
    with temporary_directory() as folder:
        vars(routes)["DEFAULT_TEMP_DIR"] = folder
        yield


class Host:
    def __init__(self, page: gr.Blocks, theme: gr.themes.Base, css: str) -> None:
        self.page = page.queue(max_size=_QUEUED, default_concurrency_limit=None)
        self.app = FastAPI(openapi_url=None, lifespan=self._lifespan)
        self._listeners, self._seen, self._called = Counter[str](), dict[str, float](), asyncio.Event()
        self._queue = queue = page._queue
        queue.max_thread_count, queue.sleep_when_free = _RUNNING, _POLL_SECONDS
        # Its start would set three loops polling for good. `_attend` runs the one that is needed, while it is.
        queue.active_jobs, vars(queue)["start"] = [None] * _RUNNING, lambda: None
        # For its monitoring page, it would keep 10,000 calls and summarize them after each.
        queue.ANALYTICS_MAX_EVENTS, queue.ANAYLTICS_CACHE_FREQUENCY = 1, sys.maxsize
        # Around each call it would import matplotlib, where that is installed.
        vars(utils)["MatplotlibBackendMananger"] = nullcontext
        gr.mount_gradio_app(
            self.app,
            page,
            "/",
            theme=theme,
            css=css,
            footer_links=[],
            run_history=False,
            ssr_mode=False,
            mcp_server=False,
            enable_monitoring=False,
            pwa=False,
            show_error=False,
        )
        self.app.routes[-1].app.state_holder = _Stateless(page)  # type: ignore[attr-defined]

    def expect(self, session: str) -> None:
        """It is about to call a function, and should then listen for the results."""
        self._seen[session] = time.monotonic()
        self._called.set()

    def knows(self, session: str) -> bool:
        return session in self._queue.pending_messages_per_session

    @contextmanager
    def listening(self, session: str) -> Iterator[None]:
        self._listeners[session] += 1
        try:
            yield
        finally:
            self._listeners -= Counter([session])
            self.expect(session)

    @asynccontextmanager
    async def _lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        anyio.to_thread.current_default_thread_limiter().total_tokens = _THREADS
        attending = asyncio.create_task(self._attend())
        yield
        attending.cancel()

    async def _attend(self) -> None:
        while await self._called.wait():
            processing = asyncio.create_task(self._process())
            try:
                await self._sweep()
            finally:
                self._called.clear()
                processing.cancel()

    async def _process(self) -> None:
        try:
            await self._queue.start_processing()
        finally:
            self._queue.stopped = False  # or it would refuse the next call

    async def _sweep(self) -> None:
        """Until no session is left. Gradio would keep 2,000, and go on working for one that never reads its results."""
        while self._seen:
            await asyncio.sleep(1)
            for session in list(self._seen):
                if session not in self._listeners and time.monotonic() - self._seen[session] > _ABSENT_SECONDS:
                    del self._seen[session]
                    await self._queue.clean_events(session_hash=session)
                    self._queue.pending_messages_per_session.pop(session, None)
                    self._queue.pending_event_ids_session.pop(session, None)


class _Stateless(StateHolder):
    """Gradio copies the page, with its last inputs and outputs, for each session. No handler reads that copy."""

    def __init__(self, page: gr.Blocks) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.set_blocks(page)
        self._shared = SessionState(page)

    def __getitem__(self, session_id: str) -> SessionState:
        return self._shared
