"""Hosts Gradio in bounded memory, in one process with the engine. Only this file touches Gradio's internals."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext

import anyio.to_thread
import gradio as gr
from fastapi import APIRouter, FastAPI
from gradio import utils
from gradio.state_holder import SessionState, StateHolder

_MAX_QUEUED_CALLS = 32
_THREADS = 2  # for Gradio's own routes, which read its files
_POLL_SECONDS = 0.03  # Gradio's default of a millisecond would keep taking the GIL from the engine
_SESSION_TIMEOUT_SECONDS = 10  # how long a session may go without listening before it is forgotten


class GradioHost:
    """Mounts a page in `app`, runs Gradio's queue only while there are sessions, and forgets sessions that leave."""

    def __init__(self, page: gr.Blocks, *, routers: Sequence[APIRouter], theme: gr.themes.Base, css: str) -> None:
        """`routers` have the page's other routes."""
        self.page = page.queue(max_size=_MAX_QUEUED_CALLS)
        self.app = FastAPI(openapi_url=None, lifespan=self._lifespan)
        for router in routers:  # before Gradio, which takes every path
            self.app.include_router(router)
        self._listeners = Counter[str]()  # the open result streams of each session
        self._last_seen: dict[str, float] = {}
        self._has_sessions = asyncio.Event()
        self._held: list[tuple[set[str], str, ExitStack]] = []  # the calls that are waited for, and their session

        self._queue = page._queue
        self._queue.sleep_when_free = _POLL_SECONDS
        # Around each call, Gradio would import matplotlib, where that is installed.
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
        self.app.routes[-1].app.state_holder = _SharedStateHolder(page)  # type: ignore[attr-defined]

    def touch_session(self, session: str) -> None:
        """Notes that a session is active, which starts the queue. The session must then listen for its results."""
        self._last_seen[session] = time.monotonic()
        self._has_sessions.set()
        if self._queue.stopped:
            self.page.run_startup_events()

    def close_after_calls(self, session: str, resources: ExitStack) -> None:
        """Closes `resources` within a second of the end of the calls that a session has now."""
        if calls := set(self._pending_calls(session)):
            self._held.append((calls, session, resources))
        else:
            resources.close()

    def has_session(self, session: str) -> bool:
        return session in self._queue.pending_messages_per_session

    @contextmanager
    def listening(self, session: str) -> Iterator[None]:
        """Keeps a session from expiring while its results are being streamed."""
        self._listeners[session] += 1
        try:
            yield
        finally:
            self._listeners -= Counter([session])  # which removes a count of zero
            self.touch_session(session)

    @asynccontextmanager
    async def _lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        anyio.to_thread.current_default_thread_limiter().total_tokens = _THREADS
        supervisor = asyncio.create_task(self._supervise_queue())
        yield
        supervisor.cancel()

    async def _supervise_queue(self) -> None:
        """Closes Gradio's queue whenever no session is left, so that an idle console never polls."""
        while True:
            await self._expire_sessions()
            self._has_sessions.clear()
            self._queue.close()  # type: ignore[no-untyped-call]
            await self._has_sessions.wait()

    async def _expire_sessions(self) -> None:
        """Forgets each session that has stopped listening, and returns once none is left.

        Gradio would keep 2,000 of them, and go on working for one that never reads its results.
        """
        while True:
            await asyncio.sleep(1)
            for session in list(self._last_seen):
                absent_seconds = time.monotonic() - self._last_seen[session]
                if session not in self._listeners and absent_seconds > _SESSION_TIMEOUT_SECONDS:
                    del self._last_seen[session]
                    await self._queue.clean_events(session_hash=session)
                    self._queue.pending_messages_per_session.pop(session, None)
                    self._queue.pending_event_ids_session.pop(session, None)
            self._close_finished()
            if not self._last_seen:
                return

    def _close_finished(self) -> None:
        held, self._held = self._held, []
        for calls, session, resources in held:
            if calls & self._pending_calls(session):
                self._held.append((calls, session, resources))
            else:
                resources.close()

    def _pending_calls(self, session: str) -> set[str]:
        """Returns the ids of a session's calls whose last result has not yet been sent."""
        return self._queue.pending_event_ids_session.get(session, set())


class _SharedStateHolder(StateHolder):
    """Gives every session the same state.

    Gradio would copy the page, with its last inputs and outputs, for each session. No handler reads that copy.
    """

    def __init__(self, page: gr.Blocks) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.set_blocks(page)
        self._shared = SessionState(page)

    def __getitem__(self, session_id: str) -> SessionState:
        return self._shared
