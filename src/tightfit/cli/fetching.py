"""Shows how much has been fetched from the Hub, whenever an answer is waiting for it."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.sizes import format_size

_TERMINAL_SECONDS, _LOG_SECONDS = 0.5, 10.0
# Saves the cursor, writes dim text without wrapping, and goes back: so a note can follow an unfinished line.
_NOTE, _ERASE = "\x1b7\x1b[?7l\x1b[2m {}\x1b[0m\x1b[K\x1b[?7h\x1b8", "\x1b[K"


class FetchProgress:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._source, self._terminal = checkpoint.source, sys.stderr.isatty()
        self._period = _TERMINAL_SECONDS if self._terminal else _LOG_SECONDS
        self._lock = threading.RLock()
        self._running, self._showing, self._last_output = checkpoint.is_remote, False, 0.0

    def __enter__(self) -> Self:
        if self._running:
            threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        with self.aside():
            self._running = False

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Makes way for other output."""
        with self._lock:
            if self._showing:
                print(_ERASE, end="", file=sys.stderr, flush=True)
            self._showing, self._last_output = False, time.monotonic()
            yield

    def _watch(self) -> None:
        first = fetched = self._source.bytes_fetched
        while self._running:
            time.sleep(self._period)
            before, fetched = fetched, self._source.bytes_fetched
            text = f"[fetched {format_size(fetched - first)}, at {format_size((fetched - before) / self._period)}/s]"
            with self._lock:
                if self._running and fetched > before and time.monotonic() - self._last_output > self._period:
                    self._showing = self._terminal
                    print(_NOTE.format(text) if self._terminal else f"{text}\n", end="", file=sys.stderr, flush=True)
