"""Byte ranges of a repo's files, over HTTP.

The Hub limits calls to `/resolve/`, which answers with a signed link on another host. So each file is resolved once,
and its link is used, without the token, until it is refused.
"""

import re
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, httpx  # type: ignore[attr-defined]

from tightfit.checkpoint.remote.retry import BadResponse, RangesNotSupported, RequestCancelled, RetryPolicy

_EXPIRED = (400, 401, 403, 404, 410)


class RangeClient:
    def __init__(self, repo: str, commit: str, sizes: Mapping[str, int], patience: RetryPolicy) -> None:
        """Files are named by their whole path in the repo."""
        self.bytes_fetched = 0
        self._repo, self._commit, self._sizes, self._patience = repo, commit, sizes, patience
        self._links: dict[str, httpx.URL] = {}
        self._etags: dict[str, str | None] = {}
        self._resolving: dict[str, threading.Lock] = {}
        self._counting = threading.Lock()

    def fetch(
        self, file: str, offset: int, buffers: Sequence[memoryview], cancelled: Callable[[], bool] = lambda: False
    ) -> None:
        """Fills the buffers, one after another, as far as the file goes."""
        stop = min(offset + sum(map(len, buffers)), self._sizes[file])

        def attempt() -> None:
            spaces = deque(buffers)

            def write(data: memoryview) -> None:
                while data:
                    size = min(len(spaces[0]), len(data))
                    spaces[0][:size] = data[:size]
                    spaces[0], data = spaces[0][size:], data[size:]
                    if not spaces[0]:
                        spaces.popleft()

            self._request(file, offset, stop, write, cancelled)

        self._patience(attempt, file, cancelled)

    def stream(
        self, file: str, start: int, stop: int, write: Callable[[memoryview], None], cancelled: Callable[[], bool]
    ) -> None:
        """Gives `write` each byte of the range once, in order. After a broken connection it asks for the rest."""
        position = start

        def advance(data: memoryview) -> None:
            nonlocal position
            write(data)
            position += len(data)

        def attempt() -> None:
            before = position
            try:
                self._request(file, position, stop, advance, cancelled)
            except httpx.TransportError:
                if position == before:  # a request that brought something is not a failed try
                    raise

        while position < stop:
            self._patience(attempt, file, cancelled)

    def etag(self, file: str) -> str:
        """Returns the name of the file's blob in the Hub's cache."""

        def attempt() -> str:
            self._link(file)
            etag = self._etags[file]
            if not etag or not re.fullmatch(r"\w[^/\\]*", etag):
                raise BadResponse("no usable ETag")
            return etag

        return self._patience(attempt, file)

    def _count(self, size: int) -> None:
        with self._counting:
            self.bytes_fetched += size

    def _request(
        self, file: str, start: int, stop: int, write: Callable[[memoryview], None], cancelled: Callable[[], bool]
    ) -> None:
        link, endpoint = self._link(file), httpx.URL(constants.ENDPOINT)
        at_hub = (link.scheme, link.netloc) == (endpoint.scheme, endpoint.netloc)
        headers = build_hf_headers(token=None if at_hub else False, library_name="tightfit")
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream("GET", link, headers=headers, follow_redirects=True, timeout=timeout) as reply:
            if reply.status_code in _EXPIRED:
                self._forget(file, link)
                raise BadResponse(f"{reply.status_code} {reply.reason_phrase}")
            hf_raise_for_status(reply)
            whole = self._check(reply, start, stop, self._sizes[file])
            left = stop - start
            for chunk in reply.iter_raw():
                if cancelled():
                    raise RequestCancelled("This model is closed.")
                if len(chunk) > left and not whole:
                    raise BadResponse("too many bytes")
                rest = memoryview(chunk)[:left]
                left -= len(rest)
                self._count(len(rest))
                write(rest)
                if whole and not left:
                    break
            if left:
                raise BadResponse("too few bytes")

    @staticmethod
    def _check(reply: httpx.Response, start: int, stop: int, size: int) -> bool:
        """Whether the reply is the whole file, which will do for a header, as long as the rest is left unread."""
        if reply.headers.get("Content-Encoding", "identity") != "identity":
            raise BadResponse("compressed bytes")
        if reply.status_code != 206:
            if start or reply.status_code != 200 or reply.headers.get("Content-Length", str(size)) != str(size):
                raise RangesNotSupported
            return True
        if reply.headers.get("Content-Range") != f"bytes {start}-{stop - 1}/{size}":
            raise BadResponse("the wrong range")
        return False

    def _link(self, file: str) -> httpx.URL:
        with self._resolving.setdefault(file, threading.Lock()):
            if file not in self._links:
                url = hub.hf_hub_url(self._repo, file, revision=self._commit)
                # By default the library asks for Xet's description of the file, which comes in place of the link.
                found = hub.get_hf_file_metadata(url, library_name="tightfit", headers={"Accept": "*/*"})
                self._etags[file] = found.etag
                self._links[file], self._patience.was_online = httpx.URL(found.location), True
            return self._links[file]

    def _forget(self, file: str, link: httpx.URL) -> None:
        """Unless another thread has a new link already."""
        with self._resolving[file]:
            if self._links.get(file) is link:
                del self._links[file]
