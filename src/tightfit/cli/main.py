"""The command line's entry point. It imports the commands only once it can report a failure to import them."""

import io
import os
import signal
import sys

from tightfit.cli import failures, terminal_text
from tightfit.errors import TightfitError


def main() -> None:
    """Runs a command. A failure that the user can put right becomes one line on standard error, and status 1."""
    try:
        failures.install_hooks()
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start threads that nothing here uses
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that partial output is removed
        _prepare_streams()
        failures.require_address_space()
        from tightfit.cli.app import app

        app(prog_name="tightfit")
    except SystemExit:
        raise
    except BaseException as error:
        if failures.was_interrupted(error):
            sys.exit(128 + signal.SIGINT)
        message = failures.explain(error)
        if message is None:
            raise
        terminal_text.note(f"tightfit: {message}")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # if the output is what failed, flushing it would fail again
        sys.exit(1)


class _StandardError(io.FileIO):
    """A standard error that drops what it cannot write, so that a job does not fail over a line of progress."""

    def write(self, data: bytes) -> int:  # type: ignore[override]
        try:
            return super().write(data)
        except OSError:
            return len(data)


def _prepare_streams() -> None:
    """Makes the standard streams safe to write to, even if they are closed or have a narrow encoding."""
    # A closed stream's descriptor would go to the next file that is opened, and messages would be written into it.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)

    sys.stderr = io.TextIOWrapper(
        io.BufferedWriter(_StandardError(2, "w", closefd=False)),
        encoding=sys.stderr.encoding if sys.stderr else "utf-8",
        errors="backslashreplace",
        line_buffering=True,
    )
    if sys.stdout is None:
        raise TightfitError("Standard output is closed.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # for names that its encoding lacks
