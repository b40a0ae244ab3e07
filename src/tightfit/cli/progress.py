"""Reports progress on standard error: as a bar at a terminal, and elsewhere as an occasional line."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

from tightfit.cli import terminal_text

_LOG_SECONDS = 20
_SPEED_ESTIMATE_SECONDS = 24 * 3600  # one step can take far longer than rich's default window


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Shows the progress and the time left, and yields the function that advances it by a number of steps."""
    if not sys.stderr.isatty():
        yield _line_reporter(label, total)
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(
        console=Console(stderr=True), transient=True, speed_estimate_period=_SPEED_ESTIMATE_SECONDS
    ) as progress:
        task_id = progress.add_task(label, total=total)
        yield partial(progress.advance, task_id)


def _line_reporter(label: str, total: int) -> Callable[[int], None]:
    """Returns a function that counts steps, and prints a line at most once in `_LOG_SECONDS`."""
    started_at = reported_at = time.monotonic()
    done = 0

    def advance(steps: int) -> None:
        nonlocal done, reported_at
        done += steps
        now = time.monotonic()
        if now - reported_at >= _LOG_SECONDS and 0 < done < total:
            reported_at = now
            time_left = timedelta(seconds=round((now - started_at) * (total - done) / done))
            print(f"{label}: {done / total:.0%}, {time_left} left", file=sys.stderr)

    return advance


def print_note(note: str) -> None:
    terminal_text.note(note)


@contextmanager
def resumable() -> Iterator[None]:
    """Tells the user how to go on, if the job in the block is stopped."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        print_note("Stopped. Run the same command to go on.")
        raise


def configure_logging() -> logging.Logger:
    """Sends tightfit's log to standard error, and returns its logger. The commands that keep running call this."""
    logging.basicConfig(format="%(message)s")
    log = logging.getLogger("tightfit")
    log.setLevel(logging.INFO)
    return log
