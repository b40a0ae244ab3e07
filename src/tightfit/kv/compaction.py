"""Compaction: encoding and evicting a sequence's older pages when it begins a new one.

It happens only at page boundaries, which are fixed positions. So the result does not depend on how a prompt is split
into chunks, and therefore not on the budget.
"""

import numpy as np
from numpy.typing import NDArray

from tightfit import ops
from tightfit.kv.block_table import BlockTable
from tightfit.kv.cache_shape import PAGES_PER_ESCAPE
from tightfit.kv.eviction import KVLimit, merge_low_bands, salience
from tightfit.kv.page_layout import Records
from tightfit.kv.page_pool import PagePool
from tightfit.kv.quantizers import Floats, to_float16
from tightfit.ops import PAGE_TOKENS

_ESCAPE_ERROR_RATIO = 8
"""A page fits badly if its squared error is more than this many times the mean of the earlier pages'."""


def compact(pool: PagePool, block_table: BlockTable) -> None:
    """Prepares for a new page: evicts if the cache is at its limit, and encodes the page that leaves the window."""
    shape = pool.shape
    if shape.limit:
        _evict(pool, block_table, shape.limit)
    leaving = len(block_table.pages) - shape.window_pages
    exact_sink_pages = min(block_table.sink_pages, shape.max_exact_sink_pages)
    if shape.encodes and leaving >= max(exact_sink_pages, block_table.freed_pages):
        is_settled = pool.is_encoded(block_table.pages[leaving]) or leaving in block_table.escaped
        if not is_settled:
            _encode_page(pool, block_table, leaving)


def _encode_page(pool: PagePool, block_table: BlockTable, index: int) -> None:
    """Moves a page into an encoded slot. If its codec fits it badly, it may escape instead, and stay exact."""
    page = block_table.pages[index]
    page_shape = pool.shape.encoded
    records = np.zeros(pool.shape.heads.kv, page_shape.dtype)
    errors = []
    for kind, layout in page_shape.layouts.items():
        if layout.is_uniform:
            error = pool.encode_uniform(page, layout.is_keys, records)
        else:
            error = _encode_floats(pool, block_table, kind, pool.read_floats(page, kind, block_table), records)
        errors.append(error)

    errors_and_sums = list(zip(errors, block_table.error_sums, strict=False))  # a latent has no error for values
    fits_badly = any(error * block_table.fitted_pages > _ESCAPE_ERROR_RATIO * total for error, total in errors_and_sums)
    if fits_badly and _may_escape(block_table, index):
        block_table.escaped.append(index)
        return

    block_table.error_sums = tuple(error + total for error, total in errors_and_sums)
    block_table.fitted_pages += 1
    pool.replace_pages(block_table, slice(index, index + 1), [pool.add_page(records, encoded=True)])


def _may_escape(block_table: BlockTable, index: int) -> bool:
    """Returns whether the cache has an exact slot to spare for this page. It has one for every `PAGES_PER_ESCAPE`.

    Escapes must be that rare in every run of pages, and not only in the whole table, so that the pages that a fork
    adds pay for the escapes among them.
    """
    escaped = block_table.escaped
    if not escaped:
        return True
    rare_overall = len(escaped) <= len(block_table.pages) // PAGES_PER_ESCAPE
    far_from_last = index - escaped[-1] >= PAGES_PER_ESCAPE
    return rare_overall and far_from_last


def _encode_floats(pool: PagePool, block_table: BlockTable, kind: str, floats: Floats, records: Records) -> float:
    """Encodes a page's keys or values into `records` with numpy, and returns the squared error."""
    layout = pool.shape.encoded.layouts[kind]
    if block_table.shared_basis is None:
        block_table.shared_basis = layout.shared_basis(floats)
    return layout.encode(floats, records[kind], block_table.shared_basis if layout.is_keys else None)


def _evict(pool: PagePool, block_table: BlockTable, limit: KVLimit) -> None:
    """Frees at least one page of a table that is at its limit, by the limit's policy."""
    pages = block_table.pages
    middle = range(block_table.sink_pages, len(pages) - limit.window_pages + 1)  # ends with the page leaving the window
    if limit.policy == "salient" and middle:
        keys = pool.read_floats(pages[middle[-1]], "keys", block_table)
        block_table.saliences[middle[-1]] = salience(keys)
    if len(pages) < limit.pages:
        return

    if limit.policy == "spectral":
        _merge_pages(pool, block_table, middle, limit.band_pages(block_table.sink_pages))
    else:
        victim = min(middle, key=block_table.saliences.__getitem__)  # with `window` all tie, so the oldest goes
        _remove_pages(pool, block_table, range(victim, victim + 1), freed_pages=1)


def _remove_pages(pool: PagePool, block_table: BlockTable, removed: range, freed_pages: int) -> None:
    """Removes pages from a table, and moves the later ones `freed_pages` nearer to its start.

    Their keys are not rotated again. Each page's shift records the difference instead. If fewer pages are freed than
    removed, the caller inserts the others.
    """
    freed_tokens = freed_pages * PAGE_TOKENS
    inserted = len(removed) - freed_pages
    later_shifts = [shift + freed_tokens for shift in block_table.shifts[removed.stop :]]
    block_table.shifts[removed.start :] = [0] * inserted + later_shifts
    block_table.saliences[removed.start : removed.stop] = [0.0] * inserted
    block_table.escaped = [
        index if index < removed.start else index - freed_pages for index in block_table.escaped if index not in removed
    ]
    block_table.length -= freed_tokens
    pool.replace_pages(block_table, slice(removed.start, removed.stop))


def _merge_pages(pool: PagePool, block_table: BlockTable, middle: range, band_pages: int) -> None:
    """Replaces the `middle` pages with `band_pages` pages that hold their lowest frequencies along time."""
    low_bands = _low_bands(pool, block_table, middle, band_pages * PAGE_TOKENS)
    _remove_pages(pool, block_table, middle, freed_pages=len(middle) - band_pages)

    shape = pool.shape
    for index in range(band_pages):
        tokens = slice(index * PAGE_TOKENS, (index + 1) * PAGE_TOKENS)
        records = np.zeros(shape.heads.kv, shape.encoded.dtype)
        for kind, bands in low_bands.items():
            _encode_floats(pool, block_table, kind, bands[..., tokens].astype(np.float32), records)
        block_table.pages.insert(middle.start + index, pool.add_page(records, encoded=shape.encodes))


def _low_bands(pool: PagePool, block_table: BlockTable, middle: range, tokens: int) -> dict[str, NDArray[np.float16]]:
    """Returns the keys and the values of the `middle` pages, each merged into [heads, dim, tokens].

    RoPE is undone before the keys are merged, and applied again for their new positions. To bound the temporaries,
    one head is merged at a time.
    """
    heads = pool.shape.heads
    pages = [block_table.pages[index] for index in middle]
    positions = middle.start * PAGE_TOKENS + np.arange(len(pages) * PAGE_TOKENS)
    shifts = np.repeat(block_table.shifts[middle.start : middle.stop], PAGE_TOKENS)
    undo_rope = _rotations(heads, -positions - shifts)
    redo_rope = _rotations(heads, positions[:tokens])

    results = {kind: np.empty((heads.kv, heads.dim, tokens), np.float16) for kind in pool.shape.exact.layouts}
    for head in range(heads.kv):
        for kind, result in results.items():
            x = np.concatenate(
                [pool.read_floats(page, kind, block_table, slice(head, head + 1))[0] for page in pages], -1
            )
            if kind == "keys":
                _rotate(x, heads, undo_rope)
            x = merge_low_bands(x, tokens)
            if kind == "keys":
                _rotate(x, heads, redo_rope)
            result[head] = to_float16(x)
    return results


def _rotations(heads: ops.Heads, positions: NDArray[np.integer]) -> NDArray[np.complex64]:
    """Returns RoPE's rotations as complex numbers, [frequencies, positions]."""
    return np.exp(1j * np.outer(heads.frequencies, positions)).astype(np.complex64)


def _rotate(keys: Floats, heads: ops.Heads, rotations: NDArray[np.complex64]) -> None:
    """Rotates the rotary rows of one head's `keys` [dim, tokens] in place."""
    rotary_rows = heads.latent + np.arange(2 * len(heads.frequencies))
    real_rows, imaginary_rows = rotary_rows.reshape(-1, 2).T if heads.adjacent else rotary_rows.reshape(2, -1)
    rotated = (keys[real_rows] + 1j * keys[imaginary_rows]) * rotations
    keys[real_rows] = rotated.real
    keys[imaginary_rows] = rotated.imag
