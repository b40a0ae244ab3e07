"""What becomes of older pages when a new one begins. It happens at fixed positions, so chunking cannot change it."""

import numpy as np

from tightfit.kv.grids import Floats, halved
from tightfit.kv.layout import Records
from tightfit.kv.limit import Limit, merged, salience
from tightfit.kv.pool import Pool
from tightfit.kv.shape import PAGES_PER_ESCAPE
from tightfit.kv.track import Entry, Track
from tightfit.ops import PAGE_TOKENS

_BAD_FIT = 8  # times the mean squared error of the pages before


def age(pool: Pool, track: Track) -> None:
    """One page leaves the window. With a limit, room is made for another."""
    shape = pool.shape
    if shape.limit:
        _make_room(pool, track, shape.limit)
    leaving = len(track.pages) - shape.recent
    if shape.encodes and leaving >= min(track.pinned, shape.exact_first):
        page = track.pages[leaving]
        if not page.encoded and not page.escaped:
            _encode(pool, track, leaving)


def _encode(pool: Pool, track: Track, index: int) -> None:
    """A page that its codec fits far worse than the earlier ones escapes, and stays exact, while there is room."""
    page, kind = track.pages[index], pool.shape.encoded
    records = np.zeros(pool.shape.heads.kv, kind.dtype)
    errors = [
        pool.encode_evenly(track, index, layout.keys, records)
        if layout.even
        else _fit(pool, track, half, pool.floats(page, half, track), records)
        for half, layout in kind.halves.items()
    ]
    bad = any(error * track.fitted > _BAD_FIT * total for error, total in zip(errors, track.errors, strict=False))
    if bad and _may_escape(track, index):
        track.pages[index] = page._replace(escaped=True)
        return
    track.fitted, track.errors = track.fitted + 1, tuple(map(sum, zip(errors, track.errors, strict=False)))
    track.pages[index] = page._replace(encoded=True, slot=pool.take(encoded=True)[0])
    pool.store(track.pages[index], records)


def _may_escape(track: Track, index: int) -> bool:
    """They are few in the whole track, and in every stretch, so that a fork's own pages pay for its escapes."""
    escaped = [at for at, page in enumerate(track.pages) if page.escaped]
    return not escaped or (
        len(escaped) <= len(track.pages) // PAGES_PER_ESCAPE and index - escaped[-1] >= PAGES_PER_ESCAPE
    )


def _fit(pool: Pool, track: Track, half: str, floats: Floats, into: Records) -> float:
    layout = pool.shape.encoded.halves[half]
    if track.shared is None:
        track.shared = layout.shared_basis(floats)
    return layout.encode(floats, into[half], track.shared if layout.keys else None)


def _make_room(pool: Pool, track: Track, limit: Limit) -> None:
    pages, middle = track.pages, range(track.pinned, len(track.pages) - limit.recent + 1)
    if limit.policy == "salient" and middle:
        leaving = pages[middle[-1]]
        pages[middle[-1]] = leaving._replace(salience=salience(pool.floats(leaving, "keys", track)))
    if len(pages) < limit.pages:
        return
    if limit.policy == "spectral":
        return _merge(pool, track, middle, limit.bands(track.pinned))
    least = min(middle, key=lambda index: pages[index].salience)  # for `window` all are equal, and the oldest goes
    _remove(track, range(least, least + 1), 1)


def _remove(track: Track, gone: range, closer: int) -> None:
    """Later pages come `closer` to the start by so many pages, though their keys stay as they were turned."""
    tokens = closer * PAGE_TOKENS
    track.pages[gone.start :] = [page._replace(shift=page.shift + tokens) for page in track.pages[gone.stop :]]
    track.length, track.native = track.length - tokens, None


def _merge(pool: Pool, track: Track, middle: range, bands: int) -> None:
    """Keys are merged as they were before they were turned, and then turned to their new places."""
    heads, pages = pool.shape.heads, [track.pages[index] for index in middle]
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
            x = np.concatenate([pool.floats(page, half, track, slice(head, head + 1))[0] for page in pages], -1)
            x = turned(merged(turned(x, back), shape[2]), forth) if half == "keys" else merged(x, shape[2])
            result[head] = halved(x)

    _remove(track, middle, len(middle) - bands)
    for band, slot in enumerate(pool.take(pool.shape.encodes, bands)):
        tokens = slice(band * PAGE_TOKENS, (band + 1) * PAGE_TOKENS)
        track.pages.insert(middle.start + band, page := Entry(pool.shape.encodes, slot))
        records = np.zeros(heads.kv, pool.shape.encoded.dtype)
        for half, result in results.items():
            _fit(pool, track, half, result[..., tokens].astype(np.float32), records)
        pool.store(page, records)


def _turns(frequencies: list[float], positions: np.ndarray) -> np.ndarray:
    return np.exp(1j * np.outer(frequencies, positions)).astype(np.complex64)
