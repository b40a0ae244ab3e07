"""Decides how a failure is reported: one line if the user can put it right, and a traceback only for a bug."""

import errno
import os
import resource
import signal
import sys
import threading
from collections.abc import Iterator

from tightfit.errors import TightfitError

_ULIMITS = {"ulimit -v": resource.RLIMIT_AS, "ulimit -d": resource.RLIMIT_DATA}
_MIN_ADDRESS_SPACE_BYTES = 150_000_000  # with less, numpy's BLAS may end the process as it is imported
_RESEND_SECONDS = 0.01
# How the dynamic loader, Python, C++ and Rust say that they could not map a library or a thread's stack.
_ADDRESS_SPACE_PHRASES = (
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

    def on_thread_failure(failure: threading.ExceptHookArgs) -> None:
        if failure.exc_value and (message := _explain_out_of_memory(failure.exc_value)):
            print(f"tightfit: {message}", file=sys.stderr)
            os._exit(1)  # the main thread may be waiting for this one
        threading.__excepthook__(failure)

    def on_finalizer_failure(failure: "sys.UnraisableHookArgs") -> None:
        # Each import runs a finalizer, and Python would print a Ctrl-C that lands in one and then carry on.
        if isinstance(failure.exc_value, KeyboardInterrupt):
            timer = threading.Timer(_RESEND_SECONDS, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
            timer.daemon = True
            timer.start()
        elif not isinstance(failure.exc_value, MemoryError):
            sys.__unraisablehook__(failure)

    threading.excepthook = on_thread_failure
    sys.unraisablehook = on_finalizer_failure


def require_address_space() -> None:
    """Raises MemoryError if `ulimit -v` is too low even to import the libraries."""
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if 0 <= soft_limit < _MIN_ADDRESS_SPACE_BYTES:
        raise MemoryError


def was_interrupted(error: BaseException) -> bool:
    """Returns whether Ctrl-C caused `error`. A library that is being imported may raise another error in its place."""
    if isinstance(error, TightfitError):
        return False
    return any(isinstance(cause, KeyboardInterrupt) for cause in _causes(error))


def explain(error: BaseException) -> str | None:
    """Returns the line to print for `error`, or None if it is a bug."""
    if message := _explain_out_of_memory(error):
        return message
    return str(error) if isinstance(error, TightfitError | OSError) else None


def _explain_out_of_memory(error: BaseException) -> str | None:
    """Returns the line to print if `error` came from a lack of memory or of address space, and otherwise None."""
    active_limits = []
    for command, resource_id in _ULIMITS.items():
        soft_limit, _ = resource.getrlimit(resource_id)
        if soft_limit != resource.RLIM_INFINITY:
            active_limits.append(f"`{command} {soft_limit // 1024}`")
    if active_limits and any(map(_lacked_address_space, _causes(error))):
        return (
            f"The limit of {' and '.join(active_limits)} leaves too little address space, "
            "which also counts libraries and threads' stacks. "
            "Raise or remove that limit, and let --memory bound the memory that is used."
        )
    if isinstance(error, MemoryError) and not error.args:
        return "The system ran out of memory. Use a smaller --memory, or close other programs."
    return None


def _lacked_address_space(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    return isinstance(error, MemoryError) or any(phrase in str(error).lower() for phrase in _ADDRESS_SPACE_PHRASES)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields `error`, and then each exception that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
