"""Tells the failures that a user can put right from bugs. The first get one line, and only bugs get a traceback."""

import errno
import os
import resource
import signal
import sys
import threading
from collections.abc import Iterator

from tightfit.errors import TightfitError

_LIMITS = {"ulimit -v": resource.RLIMIT_AS, "ulimit -d": resource.RLIMIT_DATA}
_LEAST_ADDRESS_SPACE = 150_000_000  # with less, numpy's BLAS may end the process as it is imported
_RESEND_SECONDS = 0.01
# How the dynamic loader, Python, C++ and Rust say that they could not map a library or a thread's stack.
_NO_ADDRESS_SPACE = (
    "failed to map segment",
    "cannot map zero-fill pages",
    "cannot allocate memory",
    "can't start new thread",
    "can't allocate lock",
    "resource temporarily unavailable",
    "without exception set",
    "without setting an exception",
)


def install_hooks() -> None:
    """Handles the failures that never reach `main`: those of other threads, and those of finalizers."""

    def in_thread(failure: threading.ExceptHookArgs) -> None:
        if failure.exc_value and (message := _explain_memory(failure.exc_value)):
            print(f"tightfit: {message}", file=sys.stderr)
            os._exit(1)  # the main thread may be waiting for this one
        threading.__excepthook__(failure)

    def in_finalizer(failure: "sys.UnraisableHookArgs") -> None:
        # Each import runs a finalizer, and Python would print a Ctrl-C that lands in one and then carry on.
        if isinstance(failure.exc_value, KeyboardInterrupt):
            timer = threading.Timer(_RESEND_SECONDS, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
            timer.daemon = True
            timer.start()
        elif not isinstance(failure.exc_value, MemoryError):
            sys.__unraisablehook__(failure)

    threading.excepthook = in_thread
    sys.unraisablehook = in_finalizer


def require_address_space() -> None:
    if 0 <= resource.getrlimit(resource.RLIMIT_AS)[0] < _LEAST_ADDRESS_SPACE:
        raise MemoryError


def was_interrupted(error: BaseException) -> bool:
    """Whether Ctrl-C caused `error`. A library that is being imported may raise another error in its place."""
    if isinstance(error, TightfitError):
        return False
    return any(isinstance(cause, KeyboardInterrupt) for cause in _causes(error))


def explain(error: BaseException) -> str | None:
    """Returns the line to print for `error`, or None if it is a bug."""
    if message := _explain_memory(error):
        return message
    return str(error) if isinstance(error, TightfitError | OSError) else None


def _explain_memory(error: BaseException) -> str | None:
    limits = {name: resource.getrlimit(kind)[0] for name, kind in _LIMITS.items()}
    named = " and ".join(f"`{name} {size // 1024}`" for name, size in limits.items() if size != resource.RLIM_INFINITY)
    if named and any(map(_lacked_address_space, _causes(error))):
        return (
            f"The limit of {named} leaves too little address space, which also counts libraries and threads' stacks. "
            "Raise or remove that limit, and let --memory bound the memory that is used."
        )
    if isinstance(error, MemoryError) and not error.args:
        return "The system ran out of memory. Use a smaller --memory, or close other programs."
    return None


def _lacked_address_space(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    return isinstance(error, MemoryError) or any(phrase in str(error).lower() for phrase in _NO_ADDRESS_SPACE)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
