"""Retries requests to the Hub that may yet succeed, and explains to the user those that cannot."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from email.utils import mktime_tz, parsedate_tz
from pathlib import PurePosixPath
from typing import TypeVar

from huggingface_hub import constants, errors
from huggingface_hub.utils import get_session, httpx, parse_ratelimit_headers  # type: ignore[attr-defined]

from tightfit.errors import CheckpointError

T = TypeVar("T")

_LOG = logging.getLogger("tightfit.hub")
_MAX_TRIES = 8  # failures during an outage do not count
_TRIES_WITHOUT_BACKOFF = 3  # for a bad response, which is often only an expired URL
_FIRST_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 5.0
_OUTAGE_SECONDS = 600.0
_FIRST_NOTICE_SECONDS = 3.0
_NOTICE_INTERVAL_SECONDS = 30.0
_CANCEL_POLL_SECONDS = 0.05
# A request that began before another gave up, or this soon after, gets one try. Otherwise each queued read would wait
# out the same outage again.
_FAIL_FAST_SECONDS = 1.0


class BadResponse(Exception):
    """The server answered, but not with what was requested. The message names what it sent."""


class RangesNotSupported(BadResponse):
    """The server ignored the Range header, and began to send the whole file."""


class RequestCancelled(CheckpointError):
    """A request was abandoned because its model was closed."""


class RetryPolicy:
    """The retry policy that all requests for one repo share. Call it with a function that makes one attempt.

    Once the Hub has answered, an outage is waited out for ten minutes. Other transient faults get a few tries. When
    the Hub asks for a pause, every thread takes it.
    """

    def __init__(self, repo: str) -> None:
        self._repo = repo
        self._paused_until = 0.0
        self._gave_up_at = -math.inf
        self._announced_at = -math.inf
        self._announce_lock = threading.Lock()
        self._found_offline = False
        self._all_cancelled = False
        self.was_online = False
        """Whether the Hub is known to have been reachable. If so, a failure to connect is taken to be transient."""

    @contextmanager
    def detect_connectivity(self) -> Iterator[None]:
        """Learns whether the machine is online by watching huggingface_hub, which silently falls back on its cache."""

        def on_request(_: httpx.Request) -> None:
            self._found_offline = True  # until a response says otherwise

        def on_response(response: httpx.Response) -> None:
            self._found_offline = False
            self.was_online |= response.is_success

        hooks = get_session().event_hooks
        hooks["request"].append(on_request)
        hooks["response"].append(on_response)
        try:
            yield
        finally:
            hooks["request"].remove(on_request)
            hooks["response"].remove(on_response)

    def assume_online(self) -> None:
        """Makes later requests wait out outages, unless the Hub was asked at the start and did not answer.

        This is needed because a cached commit that is named by its hash is opened without any request.
        """
        self.was_online |= not self._found_offline

    def cancel_all(self) -> None:
        """Makes every request that is waiting for its next try fail now, and every later one."""
        self._all_cancelled = True

    def __call__(self, attempt: Callable[[], T], file: str = "", cancelled: Callable[[], bool] = lambda: False) -> T:
        """Returns the result of the first attempt that succeeds, or raises a `CheckpointError` that names `file`."""
        began = time.monotonic()
        next_try = began
        failures = 0
        failures_outside_outage = 0
        cause: BaseException | None = None
        while True:
            self._wait(next_try, cause=cause, began=began, cancelled=cancelled)
            try:
                return attempt()
            except (OSError, httpx.HTTPError, ValueError, BadResponse) as error:
                cause = _underlying_cause(error)
                now = time.monotonic()
                requested_pause = _requested_pause(cause)
                failures += 1
                if self._is_outage(cause):
                    exhausted = now - began >= _OUTAGE_SECONDS
                else:
                    failures_outside_outage += 1
                    exhausted = failures_outside_outage == _MAX_TRIES
                another_gave_up = began < self._gave_up_at + _FAIL_FAST_SECONDS
                if exhausted or another_gave_up or requested_pause > _OUTAGE_SECONDS or not self._is_transient(cause):
                    self._gave_up_at = now
                    raise CheckpointError(self._explain(cause, file)) from error
                self._paused_until = max(self._paused_until, now + requested_pause)
                next_try = now + _backoff_seconds(cause, failures)

    def _wait(self, until: float, *, cause: BaseException | None, began: float, cancelled: Callable[[], bool]) -> None:
        """Sleeps until the next try is due and any pause that the Hub asked for is over. Raises if cancelled."""
        while not (self._all_cancelled or cancelled()):
            remaining = max(until, self._paused_until) - time.monotonic()
            if remaining <= 0:
                return
            if cause and self._is_outage(cause):
                self._announce(cause, began)
            time.sleep(min(remaining, _CANCEL_POLL_SECONDS))
        raise RequestCancelled("This model is closed.")

    def _is_transient(self, error: BaseException) -> bool:
        """Returns whether another try might succeed."""
        match error:
            case errors.HfHubHTTPError():
                status = error.response.status_code
                return status in (408, 429) or status >= 500  # a timeout, a rate limit, or the server's own error
            case httpx.ConnectError() | httpx.ConnectTimeout():
                return self.was_online
            case httpx.UnsupportedProtocol() | httpx.LocalProtocolError():
                return False
        return isinstance(error, httpx.TransportError | BadResponse)

    def _is_outage(self, error: BaseException) -> bool:
        """Returns whether to wait for the Hub: it asks for a pause, or it answered before and now it does not."""
        if isinstance(error, BadResponse):
            return False
        return self._is_transient(error) and (self.was_online or _requested_pause(error) > 0)

    def _announce(self, cause: BaseException, began: float) -> None:
        """Logs that a request is waiting, after a few seconds and then twice a minute, for all threads together."""
        now = time.monotonic()
        with self._announce_lock:
            if now - began < _FIRST_NOTICE_SECONDS or now - self._announced_at < _NOTICE_INTERVAL_SECONDS:
                return
            self._announced_at = now
        if now < self._paused_until:
            _LOG.warning("The Hub asks for a pause. %s waits %.0f s more.", self._repo, self._paused_until - now)
            return
        trouble = "cannot be reached"
        if isinstance(cause, errors.HfHubHTTPError):
            trouble = f"answers {cause.response.status_code} {cause.response.reason_phrase}"
        minutes, seconds = divmod(max(0, began + _OUTAGE_SECONDS - now), 60)
        _LOG.warning("The Hub %s. %s waits for it, for up to %d min %d s more.", trouble, self._repo, minutes, seconds)

    def _explain(self, error: BaseException, file: str) -> str:
        """Returns the message for a request that has failed for good."""
        repo = self._repo
        match error:
            case errors.HFValidationError():
                return f"{repo} is neither a folder nor a Hub id such as HuggingFaceTB/SmolLM2-135M-Instruct."
            case errors.GatedRepoError():
                return f"{repo} is gated. Ask for access on its Hub page, then set HF_TOKEN."
            case errors.RepositoryNotFoundError():
                return (
                    f"{repo} is neither a folder nor a model on the Hub. "
                    "Check its spelling or, if it is private, set HF_TOKEN."
                )
            case errors.RevisionNotFoundError():
                return f"{repo} has no such revision. Check --revision."
            case errors.HfHubHTTPError():
                return (
                    f"The Hub answered {error.response.status_code} {error.response.reason_phrase} for {repo}. "
                    "Check the name and HF_TOKEN, or try again later."
                )
            case RangesNotSupported():
                return (
                    f"The server of {repo} does not serve byte ranges, which --disk needs. "
                    "Run without --disk to download the whole model, or set HF_ENDPOINT to one that does."
                )
            case BadResponse():
                return f"The server of {repo} keeps sending {error} for {file}. Try again later."
            case ValueError() | httpx.UnsupportedProtocol() | httpx.LocalProtocolError() | httpx.TooManyRedirects() if (
                not isinstance(error, OSError)
            ):
                return (
                    f"{constants.ENDPOINT} does not answer as the Hub does. Check HF_ENDPOINT, HF_TOKEN and any proxy."
                )
            case httpx.TransportError() if self.was_online:
                return (
                    f"The Hub stopped answering for {PurePosixPath(repo, file)}. "
                    "Check the network and try again: what was fetched is kept."
                )
            case errors.LocalEntryNotFoundError() | httpx.HTTPError() | ConnectionError():
                missing = f"Some of {PurePosixPath(repo, file)} is" if file else f"{repo} is"
                offline = constants.HF_HUB_OFFLINE
                reason = "HF_HUB_OFFLINE is set. Unset it" if offline else "the Hub cannot be reached. Go online"
                return f"{missing} not on this machine, and {reason}. What --disk has cached is used only with --disk."
        return explain_write_failure(repo, error)


def explain_write_failure(repo: str, error: BaseException) -> str:
    """Returns the message for a download that could not be written to disk."""
    return (
        f"Cannot download {repo} to {constants.HF_HUB_CACHE}: {error}. "
        "If the disk is full, make room, or use --disk with a size that fits. Set HF_HOME to use another folder."
    )


def _backoff_seconds(cause: BaseException, failures: int) -> float:
    """Returns the delay before the next try, which grows exponentially and has jitter."""
    if isinstance(cause, RangesNotSupported):
        return 0
    if isinstance(cause, BadResponse) and failures < _TRIES_WITHOUT_BACKOFF:
        return 0
    doublings = min(failures - 1, _MAX_TRIES)
    return min(_MAX_BACKOFF_SECONDS, _FIRST_BACKOFF_SECONDS * 2.0**doublings) * random.uniform(0.5, 1)


def _underlying_cause(error: BaseException) -> BaseException:
    """Unwraps a failed request, which huggingface_hub reports as a file that is not in its cache."""
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return error.__cause__
    return error


def _requested_pause(error: BaseException) -> float:
    """Returns the seconds that a response's rate-limit or Retry-After header asks us to wait."""
    if not isinstance(error, errors.HfHubHTTPError):
        return 0
    headers = error.response.headers
    limit = parse_ratelimit_headers(headers)
    if limit and not limit.remaining:
        return limit.reset_in_seconds
    retry_after = headers.get("Retry-After", "").strip()  # a date, or a number of seconds
    if date := parsedate_tz(retry_after):
        return mktime_tz(date) - time.time()
    return float(retry_after) if retry_after.isdecimal() else 0
