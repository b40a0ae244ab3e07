"""Shows what the output of `tightfit run` is waiting for: a long prompt, or weights from the Hub."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.engine.generation import GenerationTask
from tightfit.sizes import format_size

_TERMINAL_SECONDS = 0.5
_LOG_SECONDS = 10.0
# Saves the cursor, writes dim text without wrapping, and goes back: so a note can follow an unfinished line.
_NOTE_TEMPLATE = "\x1b7\x1b[?7l\x1b[2m {}\x1b[0m\x1b[K\x1b[?7h\x1b8"
_ERASE_TO_LINE_END = "\x1b[K"


class StatusNote:
    """Reports progress on standard error from a thread, while nothing else is printed."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.task: GenerationTask | None = None
        """The task whose prompt is reported."""
        self._source = checkpoint.source
        self._is_remote = checkpoint.is_remote
        self._is_terminal = sys.stderr.isatty()
        self._period_seconds = _TERMINAL_SECONDS if self._is_terminal else _LOG_SECONDS
        self._lock = threading.RLock()
        self._is_running = True
        self._is_note_visible = False
        self._last_output_at = 0.0

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        with self.paused():
            self._is_running = False
            self.task = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Erases the note, and keeps it away while the block prints other output."""
        with self._lock:
            if self._is_note_visible:
                print(_ERASE_TO_LINE_END, end="", file=sys.stderr, flush=True)
            self._is_note_visible = False
            self._last_output_at = time.monotonic()
            yield

    def _watch(self) -> None:
        initial_bytes = previous_bytes = self._source.bytes_fetched
        while self._is_running:
            time.sleep(self._period_seconds)
            fetched_bytes = self._source.bytes_fetched
            parts = []
            progress = task.prompt_progress if (task := self.task) else None
            if progress and progress.is_slow:
                parts.append(f"prompt {progress.describe()}")
            if self._is_remote and fetched_bytes > previous_bytes:
                bytes_per_s = (fetched_bytes - previous_bytes) / self._period_seconds
                parts.append(f"fetched {format_size(fetched_bytes - initial_bytes)}, at {format_size(bytes_per_s)}/s")
            if parts:
                self._show(f"[{' | '.join(parts)}]")
            previous_bytes = fetched_bytes

    def _show(self, text: str) -> None:
        """Prints the note, unless there was other output within the last period."""
        with self._lock:
            if self._is_running and time.monotonic() - self._last_output_at > self._period_seconds:
                self._is_note_visible = self._is_terminal
                note = _NOTE_TEMPLATE.format(text) if self._is_terminal else f"{text}\n"
                print(note, end="", file=sys.stderr, flush=True)
