"""The callback through which a long job reports its progress."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

Progress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]
"""Opens a progress bar with a label and a total. The context gives a function that advances it by some steps:

    with progress("Quantizing", total) as advance:
        advance(1)
"""


def no_progress(label: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
    """Implements `Progress` by showing nothing."""
    return nullcontext(lambda steps: None)
