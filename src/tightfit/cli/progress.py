"""Progress with the time left: a bar at a terminal, and elsewhere a line now and then."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

_LOG_SECONDS = 20


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives the function that advances it."""
    if not sys.stderr.isatty():
        yield _logger(label, total)
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, speed_estimate_period=24 * 3600) as progress:
        yield partial(progress.advance, progress.add_task(label, total=total))


def _logger(label: str, total: int) -> Callable[[int], None]:
    began = told = time.monotonic()
    done = 0

    def advance(steps: int) -> None:
        nonlocal done, told
        done, now = done + steps, time.monotonic()
        if now - told >= _LOG_SECONDS and 0 < done < total:
            told, left = now, timedelta(seconds=round((now - began) * (total - done) / done))
            print(f"{label}: {done / total:.0%}, {left} left", file=sys.stderr)

    return advance


def logger() -> logging.Logger:
    """For commands that keep running."""
    logging.basicConfig(format="%(message)s")
    log = logging.getLogger("tightfit")
    log.setLevel(logging.INFO)
    return log
