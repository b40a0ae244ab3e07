"""Which failures of a request are worth another try, and what to tell the user of the rest."""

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
_TRIES = 8
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0  # seconds
_OUTAGE_SECONDS = 600.0
_UNANNOUNCED_SECONDS, _ANNOUNCE_EVERY_SECONDS = 3.0, 30.0
_HOPELESS_SECONDS = 1.0


class BadResponse(Exception):
    """The server answered, but not with what was asked for."""


class RangesNotSupported(BadResponse):
    """It began to send the whole file."""


class RequestCancelled(CheckpointError):
    """The model was closed."""


class RetryPolicy:
    """One repo's retries. When the Hub asks for a pause, every thread takes it.

    Once the Hub has answered, an outage is waited out for ten minutes. Other passing faults get a few tries.
    """

    def __init__(self, repo: str) -> None:
        self._repo = repo
        self._quiet_until = 0.0
        self._gave_up_at = self._announced_at = -math.inf
        self._announcing = threading.Lock()
        self._found_offline = False
        self._all_cancelled = False
        self.was_online = False
        """Whether a connection that cannot be made is a passing fault, and not just a machine that is offline."""

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Learns whether the machine is online by watching the library, which falls back on its cache in silence."""

        def asked(_: httpx.Request) -> None:
            self._found_offline = True

        def answered(reply: httpx.Response) -> None:
            self._found_offline = False
            self.was_online |= reply.is_success

        hooks = get_session().event_hooks
        hooks["request"].append(asked)
        hooks["response"].append(answered)
        try:
            yield
        finally:
            hooks["request"].remove(asked)
            hooks["response"].remove(answered)

    def assume_online(self) -> None:
        """From now on outages are waited out, unless the Hub was asked at the start and did not answer.

        A commit that is pinned and cached is opened without any request.
        """
        self.was_online |= not self._found_offline

    def cancel_all(self) -> None:
        """Makes every request that is waiting for its next try fail now, and every later one."""
        self._all_cancelled = True

    def __call__(self, attempt: Callable[[], T], file: str = "", cancelled: Callable[[], bool] = lambda: False) -> T:
        began = resume = time.monotonic()
        failures = counted_failures = 0
        cause: BaseException | None = None

        def unwanted() -> bool:
            return self._all_cancelled or cancelled()

        while True:
            while (left := max(resume, self._quiet_until) - time.monotonic()) > 0 and not unwanted():
                if cause and self._is_outage(cause):
                    self._announce(cause, began)
                time.sleep(min(left, 0.05))
            if unwanted():
                raise RequestCancelled("This model is closed.")
            try:
                return attempt()
            except (OSError, httpx.HTTPError, ValueError, BadResponse) as error:
                cause, now = _cause(error), time.monotonic()
                asked = _asked_pause(cause)
                failures += 1
                counted_failures += not self._is_outage(cause)
                waited_out = self._is_outage(cause) and now - began >= _OUTAGE_SECONDS
                hopeless = began < self._gave_up_at + _HOPELESS_SECONDS  # so that queued reads do not each wait again
                exhausted = waited_out or counted_failures == _TRIES or asked > _OUTAGE_SECONDS
                if hopeless or exhausted or not self._passes(cause):
                    self._gave_up_at = now
                    raise CheckpointError(self._explain(cause, file)) from error
                self._quiet_until = max(self._quiet_until, now + asked)
                pause = min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** min(failures - 1, _TRIES)) * random.uniform(0.5, 1)
                at_once = isinstance(cause, RangesNotSupported) or (isinstance(cause, BadResponse) and failures < 3)
                resume = now + (0 if at_once else pause)

    def _passes(self, error: BaseException) -> bool:
        match error:
            case errors.HfHubHTTPError():
                return error.response.status_code in (408, 429) or error.response.status_code >= 500
            case httpx.ConnectError() | httpx.ConnectTimeout():
                return self.was_online
            case httpx.UnsupportedProtocol() | httpx.LocalProtocolError():
                return False
        return isinstance(error, httpx.TransportError | BadResponse)

    def _is_outage(self, error: BaseException) -> bool:
        """Whether to wait for the Hub: it answered before, and now it is unreachable, failing or asking for a pause."""
        if isinstance(error, BadResponse):
            return False
        return self._passes(error) and (self.was_online or _asked_pause(error) > 0)

    def _announce(self, cause: BaseException, began: float) -> None:
        """Logs that a request is waiting, after a few seconds and then twice a minute, for all threads together."""
        now = time.monotonic()
        with self._announcing:
            if now - began < _UNANNOUNCED_SECONDS or now - self._announced_at < _ANNOUNCE_EVERY_SECONDS:
                return
            self._announced_at = now
        if now < self._quiet_until:
            _LOG.warning("The Hub asks for a pause. %s waits %.0f s more.", self._repo, self._quiet_until - now)
            return
        trouble = "cannot be reached"
        if isinstance(cause, errors.HfHubHTTPError):
            trouble = f"answers {cause.response.status_code} {cause.response.reason_phrase}"
        left = max(0, began + _OUTAGE_SECONDS - now)
        _LOG.warning("The Hub %s. %s waits for it, for up to %d min %d s more.", trouble, self._repo, *divmod(left, 60))

    def _explain(self, error: BaseException, file: str) -> str:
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
    return (
        f"Cannot download {repo} to {constants.HF_HUB_CACHE}: {error}. "
        "If the disk is full, make room, or use --disk with a size that fits. Set HF_HOME to use another folder."
    )


def _cause(error: BaseException) -> BaseException:
    """huggingface_hub reports a failed request as a file that is not in its cache."""
    return error.__cause__ or error if isinstance(error, errors.LocalEntryNotFoundError) else error


def _asked_pause(error: BaseException) -> float:
    if not isinstance(error, errors.HfHubHTTPError):
        return 0
    headers = error.response.headers
    if (limit := parse_ratelimit_headers(headers)) and not limit.remaining:
        return limit.reset_in_seconds
    after = headers.get("Retry-After", "").strip()
    if date := parsedate_tz(after):
        return mktime_tz(date) - time.time()
    return float(after) if after.isdecimal() else 0
