"""What becomes of older pages when a new one begins. It happens at fixed positions, so chunking cannot change it."""

import numpy as np

from tightfit.kv.block_table import BlockTable, BlockTableEntry
from tightfit.kv.cache_shape import PAGES_PER_ESCAPE
from tightfit.kv.eviction import KVLimit, merged, salience
from tightfit.kv.page_layout import Records
from tightfit.kv.page_pool import PagePool
from tightfit.kv.quantizers import Floats, halved
from tightfit.ops import PAGE_TOKENS

_BAD_FIT = 8  # times the mean squared error of the pages before


def compact(pool: PagePool, block_table: BlockTable) -> None:
    """One page leaves the window. With a limit, room is made for another."""
    shape = pool.shape
    if shape.limit:
        _make_room(pool, block_table, shape.limit)
    leaving = len(block_table.pages) - shape.recent
    if shape.encodes and leaving >= min(block_table.sink_pages, shape.exact_first):
        page = block_table.pages[leaving]
        if not page.encoded and not page.escaped:
            _encode(pool, block_table, leaving)


def _encode(pool: PagePool, block_table: BlockTable, index: int) -> None:
    """A page that its codec fits far worse than the earlier ones escapes, and stays exact, while there is room."""
    page, kind = block_table.pages[index], pool.shape.encoded
    records = np.zeros(pool.shape.heads.kv, kind.dtype)
    errors = [
        pool.encode_evenly(block_table, index, layout.keys, records)
        if layout.even
        else _fit(pool, block_table, half, pool.floats(page, half, block_table), records)
        for half, layout in kind.halves.items()
    ]
    bad = any(
        error * block_table.fitted > _BAD_FIT * total for error, total in zip(errors, block_table.errors, strict=False)
    )
    if bad and _may_escape(block_table, index):
        block_table.pages[index] = page._replace(escaped=True)
        return
    block_table.fitted, block_table.errors = (
        block_table.fitted + 1,
        tuple(map(sum, zip(errors, block_table.errors, strict=False))),
    )
    block_table.pages[index] = page._replace(encoded=True, slot=pool.take(encoded=True)[0])
    pool.store(block_table.pages[index], records)


def _may_escape(block_table: BlockTable, index: int) -> bool:
    """They are few in the whole track, and in every stretch, so that a fork's own pages pay for its escapes."""
    escaped = [at for at, page in enumerate(block_table.pages) if page.escaped]
    return not escaped or (
        len(escaped) <= len(block_table.pages) // PAGES_PER_ESCAPE and index - escaped[-1] >= PAGES_PER_ESCAPE
    )


def _fit(pool: PagePool, block_table: BlockTable, half: str, floats: Floats, into: Records) -> float:
    layout = pool.shape.encoded.halves[half]
    if block_table.shared is None:
        block_table.shared = layout.shared_basis(floats)
    return layout.encode(floats, into[half], block_table.shared if layout.keys else None)


def _make_room(pool: PagePool, block_table: BlockTable, limit: KVLimit) -> None:
    pages, middle = block_table.pages, range(block_table.sink_pages, len(block_table.pages) - limit.window_pages + 1)
    if limit.policy == "salient" and middle:
        leaving = pages[middle[-1]]
        pages[middle[-1]] = leaving._replace(salience=salience(pool.floats(leaving, "keys", block_table)))
    if len(pages) < limit.pages:
        return
    if limit.policy == "spectral":
        return _merge(pool, block_table, middle, limit.bands(block_table.sink_pages))
    least = min(middle, key=lambda index: pages[index].salience)  # for `window` all are equal, and the oldest goes
    _remove(block_table, range(least, least + 1), 1)


def _remove(block_table: BlockTable, gone: range, closer: int) -> None:
    """Later pages come `closer` to the start by so many pages, though their keys stay as they were turned."""
    tokens = closer * PAGE_TOKENS
    block_table.pages[gone.start :] = [
        page._replace(shift=page.shift + tokens) for page in block_table.pages[gone.stop :]
    ]
    block_table.length, block_table.native = block_table.length - tokens, None


def _merge(pool: PagePool, block_table: BlockTable, middle: range, bands: int) -> None:
    """Keys are merged as they were before they were turned, and then turned to their new places."""
    heads, pages = pool.shape.heads, [block_table.pages[index] for index in middle]
    places = middle.start * PAGE_TOKENS + np.arange(len(pages) * PAGE_TOKENS)
    back = _turns(heads.frequencies, -places - np.repeat([page.shift for page in pages], PAGE_TOKENS))
    forth = _turns(heads.frequencies, places[: bands * PAGE_TOKENS])
    turning = heads.latent + np.arange(2 * len(heads.frequencies))
    pairs = turning.reshape(-1, 2).T if heads.adjacent else turning.reshape(2, -1)

    def turned(x: Floats, turns: np.ndarray) -> Floats:
        points = (x[pairs[0]] + 1j * x[pairs[1]]) * turns
        x[pairs[0]], x[pairs[1]] = points.real, points.imag
        return x

    shape = heads.kv, heads.dim, bands * PAGE_TOKENS
    results = {half: np.empty(shape, np.float16) for half in pool.shape.exact.halves}
    for head in range(heads.kv):
        for half, result in results.items():
            x = np.concatenate([pool.floats(page, half, block_table, slice(head, head + 1))[0] for page in pages], -1)
            x = turned(merged(turned(x, back), shape[2]), forth) if half == "keys" else merged(x, shape[2])
            result[head] = halved(x)

    _remove(block_table, middle, len(middle) - bands)
    for band, slot in enumerate(pool.take(pool.shape.encodes, bands)):
        tokens = slice(band * PAGE_TOKENS, (band + 1) * PAGE_TOKENS)
        block_table.pages.insert(middle.start + band, page := BlockTableEntry(pool.shape.encodes, slot))
        records = np.zeros(heads.kv, pool.shape.encoded.dtype)
        for half, result in results.items():
            _fit(pool, block_table, half, result[..., tokens].astype(np.float32), records)
        pool.store(page, records)


def _turns(frequencies: list[float], positions: np.ndarray) -> np.ndarray:
    return np.exp(1j * np.outer(frequencies, positions)).astype(np.complex64)
