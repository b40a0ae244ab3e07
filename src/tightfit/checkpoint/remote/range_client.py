"""Fetches byte ranges of a repo's files over HTTP.

The Hub rate-limits calls to `/resolve/`, which answers with a signed URL on another host. So each file is resolved
once, and its URL is used, without the user's token, until it is refused.
"""

import re
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from http import HTTPStatus

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, httpx  # type: ignore[attr-defined]

from tightfit.checkpoint.remote.retry import BadResponse, RangesNotSupported, RequestCancelled, RetryPolicy

_EXPIRED_URL_STATUSES = (400, 401, 403, 404, 410)


class RangeClient:
    """A thread-safe HTTP client for the files of one commit. Files are named by their path in the repo."""

    def __init__(self, repo: str, commit: str, sizes: Mapping[str, int], retry: RetryPolicy) -> None:
        self.bytes_fetched = 0
        self._repo = repo
        self._commit = commit
        self._sizes = sizes
        self._retry = retry
        self._urls: dict[str, httpx.URL] = {}
        self._etags: dict[str, str | None] = {}
        self._resolve_locks: dict[str, threading.Lock] = {}
        self._counter_lock = threading.Lock()

    def fetch(
        self, file: str, offset: int, buffers: Sequence[memoryview], cancelled: Callable[[], bool] = lambda: False
    ) -> None:
        """Fills the buffers, one after another, with the bytes from `offset` on, as far as the file goes."""
        stop = min(offset + sum(map(len, buffers)), self._sizes[file])

        def attempt() -> None:
            unfilled = deque(buffers)

            def write(data: memoryview) -> None:
                while data:
                    buffer = unfilled.popleft()
                    size = min(len(buffer), len(data))
                    buffer[:size] = data[:size]
                    data = data[size:]
                    if size < len(buffer):
                        unfilled.appendleft(buffer[size:])

            self._request(file, offset, stop, write=write, cancelled=cancelled)

        self._retry(attempt, file, cancelled)

    def stream(
        self, file: str, start: int, stop: int, *, write: Callable[[memoryview], None], cancelled: Callable[[], bool]
    ) -> None:
        """Gives `write` each byte of the range once, in order. After a broken connection it asks for the rest."""
        position = start

        def write_and_advance(data: memoryview) -> None:
            nonlocal position
            write(data)
            position += len(data)

        def attempt() -> None:
            attempt_start = position
            try:
                self._request(file, position, stop, write=write_and_advance, cancelled=cancelled)
            except httpx.TransportError:
                if position == attempt_start:  # a request that made progress does not count as a failure
                    raise

        while position < stop:
            self._retry(attempt, file, cancelled)

    def etag(self, file: str) -> str:
        """Returns the file's ETag, which is the name of its blob in huggingface_hub's cache."""

        def attempt() -> str:
            self._resolve(file)
            etag = self._etags[file]
            if not etag or not re.fullmatch(r"\w[^/\\]*", etag):  # it must be safe as a file name
                raise BadResponse("no usable ETag")
            return etag

        return self._retry(attempt, file)

    def _request(
        self, file: str, start: int, stop: int, *, write: Callable[[memoryview], None], cancelled: Callable[[], bool]
    ) -> None:
        """Makes one request for the bytes [start, stop), and gives them to `write` as they arrive."""
        url = self._resolve(file)
        headers = _range_headers(url, start, stop)
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as response:
            if response.status_code in _EXPIRED_URL_STATUSES:
                self._forget_url(file, url)
                raise BadResponse(f"{response.status_code} {response.reason_phrase}")
            hf_raise_for_status(response)
            _check_response(response, start, stop, file_size=self._sizes[file])
            is_whole_file = response.status_code != HTTPStatus.PARTIAL_CONTENT
            remaining = stop - start
            for chunk in response.iter_raw():
                if cancelled():
                    raise RequestCancelled("This model is closed.")
                if len(chunk) > remaining and not is_whole_file:
                    raise BadResponse("too many bytes")
                data = memoryview(chunk)[:remaining]
                remaining -= len(data)
                with self._counter_lock:
                    self.bytes_fetched += len(data)
                write(data)
                if is_whole_file and not remaining:
                    break
            if remaining:
                raise BadResponse("too few bytes")

    def _resolve(self, file: str) -> httpx.URL:
        """Returns the URL of a file's bytes. The Hub is asked only if none is known."""
        with self._resolve_locks.setdefault(file, threading.Lock()):
            if file not in self._urls:
                url = hub.hf_hub_url(self._repo, file, revision=self._commit)
                # By default huggingface_hub asks for Xet's description of the file, which comes instead of the URL.
                metadata = hub.get_hf_file_metadata(url, library_name="tightfit", headers={"Accept": "*/*"})
                self._etags[file] = metadata.etag
                self._urls[file] = httpx.URL(metadata.location)
                self._retry.was_online = True
            return self._urls[file]

    def _forget_url(self, file: str, url: httpx.URL) -> None:
        """Drops an expired URL, unless another thread has already replaced it."""
        with self._resolve_locks[file]:
            if self._urls.get(file) is url:
                del self._urls[file]


def _range_headers(url: httpx.URL, start: int, stop: int) -> dict[str, str]:
    """Returns the headers of a request for [start, stop). The user's token goes only to the Hub itself."""
    endpoint = httpx.URL(constants.ENDPOINT)
    is_hub = (url.scheme, url.netloc) == (endpoint.scheme, endpoint.netloc)
    headers = build_hf_headers(token=None if is_hub else False, library_name="tightfit")
    return headers | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}


def _check_response(response: httpx.Response, start: int, stop: int, *, file_size: int) -> None:
    """Raises unless the response has the range that was requested.

    The whole file will do for a range at its start, such as a header, as long as the rest is left unread.
    """
    if response.headers.get("Content-Encoding", "identity") != "identity":
        raise BadResponse("compressed bytes")
    if response.status_code == HTTPStatus.PARTIAL_CONTENT:
        if response.headers.get("Content-Range") != f"bytes {start}-{stop - 1}/{file_size}":
            raise BadResponse("the wrong range")
        return
    has_file_size = response.headers.get("Content-Length", str(file_size)) == str(file_size)
    if start or response.status_code != HTTPStatus.OK or not has_file_size:
        raise RangesNotSupported
