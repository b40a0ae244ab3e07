"""Saves the computed start of a prompt to a `PromptStore`, and restores it into a runner.

Only whole pages of prompts are kept, under names that derive from the request's page hashes. So a client gets from disk
no more than it would get from a stranger's prompt in memory, and the files hold no token id, API key or salt.

A KV cache that can be truncated has an entry for each page, which serves every prompt that begins with those tokens.
Other state is saved as a snapshot: an entry that lists its parts, each of which is an entry named by its contents. The
snapshots of a conversation share the parts that have not changed.
"""

import logging
import time
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from hashlib import blake2b

import xxhash

from tightfit.errors import TightfitError
from tightfit.kv.sequence_export import ExportedPart
from tightfit.ops import PAGE_TOKENS
from tightfit.runtime.batch import Runner
from tightfit.runtime.block_manager import page_aligned_lengths
from tightfit.runtime.prompt_cache.entry_file import NAME_BYTES, EntryReader, UnusableEntryError
from tightfit.runtime.prompt_cache.store import BUFFER_BYTES, PromptStore
from tightfit.runtime.request import Request

_PAUSE_SECONDS = 60  # after a write has failed
_log = logging.getLogger("tightfit")


class PromptCache:
    """The prefixes that are on disk for one runner. If the disk fails, prompts are computed instead."""

    def __init__(self, runner: Runner, store: PromptStore, *, model_key: bytes) -> None:
        """`model_key` is a digest of all that decides the bits of the runner's state."""
        self._runner = runner
        self._store = store
        self._model_key = model_key
        self._can_truncate = runner.capacity.can_truncate
        self._paused_until = 0.0
        try:
            store.trim()
        except OSError as error:
            self._pause_saving(error)

    def find(self, request: Request, *, computed_tokens: int, max_tokens: int) -> int:
        """Returns the length of the longest stored prefix, up to `max_tokens`.

        It is 0 unless that has a page more than the `computed_tokens` that are in memory.
        """
        lengths = range(computed_tokens // PAGE_TOKENS * PAGE_TOKENS + PAGE_TOKENS, max_tokens + 1, PAGE_TOKENS)
        longest = 0
        for length in lengths:
            if self._prefix_name(request, length) in self._store:
                longest = length
            elif self._can_truncate:
                break
        return longest if longest >= computed_tokens + PAGE_TOKENS else 0

    def restore(self, request: Request, sequence: int, *, start: int, length: int) -> bool:
        """Extends a sequence from `start` tokens to a `length` that `find` gave. If that fails, free the sequence.

        `start` is a whole number of pages, and 0 for state that cannot be truncated.
        """
        names: Sequence[bytes] = ()
        try:
            names = (
                self._page_names(request, start, length) if self._can_truncate else self._use_snapshot(request, length)
            )
            with closing(self._readers(names)) as parts:
                self._runner.import_sequence(sequence, start, length, parts)
        except UnusableEntryError as error:
            _log.debug("Dropped from the prompt cache: %s", error)
            if not self._can_truncate:
                self._store.remove(self._prefix_name(request, length))
            self._drop_unusable(names)
            return False
        except TightfitError as error:
            _log.debug("A cached prompt could not be restored: %s", error)
            return False
        return True

    def snapshot_lengths(self, request: Request) -> set[int]:
        """Returns where a batch must end for the request's state to be saved."""
        if self._can_truncate or not request.use_prefix_cache:
            return set()
        return page_aligned_lengths(request.snapshot_lengths)

    def save(self, request: Request) -> None:
        """Saves what can be saved of a request's prompt, after a batch that has computed some of it."""
        if not request.use_prefix_cache or time.monotonic() < self._paused_until:
            return
        try:
            if self._can_truncate:
                self._save_pages(request)
            elif request.computed_tokens in self.snapshot_lengths(request):
                self._save_snapshot(request)
        except (OSError, TightfitError) as error:
            self._pause_saving(error)

    def _save_pages(self, request: Request) -> None:
        length = min(request.computed_tokens, request.prompt_tokens) // PAGE_TOKENS * PAGE_TOKENS
        if length:
            parts = self._runner.export_sequence(request.sequence, length)
            self._store.save(dict(zip(self._page_names(request, 0, length), parts, strict=True)), in_part=True)

    def _save_snapshot(self, request: Request) -> None:
        length = request.computed_tokens
        parts = self._runner.export_sequence(request.sequence, length)
        names = [self._part_name(request, part) for part in parts]
        listing = b"".join(names)
        entries = dict(zip(names, parts, strict=True))
        entries[self._prefix_name(request, length)] = ExportedPart(len(listing), lambda: [listing])
        self._store.save(entries, in_part=False)

        # Memory may serve the system prompt's snapshot for days, and a restart must still find it.
        for earlier in self.snapshot_lengths(request):
            if earlier < length:
                with suppress(UnusableEntryError):
                    self._use_snapshot(request, earlier)

    def _use_snapshot(self, request: Request, length: int) -> list[bytes]:
        """Marks a snapshot as used, and returns the names of its parts."""
        name = self._prefix_name(request, length)
        with self._store.open(name) as reader:
            listing = bytes(reader.read(reader.remaining))
        names = [listing[start : start + NAME_BYTES] for start in range(0, len(listing), NAME_BYTES)]
        self._store.touch([*names, name])
        return names

    def _readers(self, names: Sequence[bytes]) -> Generator[EntryReader, None, None]:
        for name in names:
            with self._store.open(name) as reader:
                yield reader

    def _drop_unusable(self, names: Sequence[bytes]) -> None:
        """Reads entries through, so that all the damaged ones go at once, and the next save replaces them."""
        for name in names:
            with suppress(UnusableEntryError), self._store.open(name) as reader:
                while reader.remaining:
                    reader.read(min(reader.remaining, BUFFER_BYTES // 4))

    def _pause_saving(self, error: Exception) -> None:
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        _log.warning("Cannot write to the prompt cache in %s: %s. Answers are not affected.", self._store.root, reason)
        self._paused_until = time.monotonic() + _PAUSE_SECONDS

    def _page_names(self, request: Request, start: int, length: int) -> list[bytes]:
        return [self._prefix_name(request, end) for end in range(start + PAGE_TOKENS, length + 1, PAGE_TOKENS)]

    def _prefix_name(self, request: Request, length: int) -> bytes:
        """Returns the name of the page or the snapshot that ends at `length`."""
        return self._name(b"prefix", request.page_hashes[length // PAGE_TOKENS])

    def _part_name(self, request: Request, part: ExportedPart) -> bytes:
        """Returns a name that depends on a part's contents, and on the request's cache scope."""
        contents = xxhash.xxh3_128()
        for piece in part.pieces():
            contents.update(piece)
        return self._name(b"part", request.page_hashes[0] + contents.digest())

    def _name(self, kind: bytes, identity: bytes) -> bytes:
        return blake2b(identity, digest_size=NAME_BYTES, key=self._model_key, person=kind).digest()
