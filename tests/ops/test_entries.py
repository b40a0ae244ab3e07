"""Indexers and attention over compressed tokens, against numpy. On the CPU, no cut of the work may change a bit."""

import numpy as np
import pytest
from op_cases import KVPages, as_float16, each_backend, full_of_nan, in_ranges, random_chunks, rig_for, rotated

from tightfit import ops

ROPE = [0.5**pair for pair in range(4)]


def run(rig, operation, entries, *, in_pieces=False):
    """Runs all the tokens at once, or else some at a time, through ranges of spilled pages."""
    tokens = operation.out.tokens
    count = -(-tokens // ops.PAGE_TOKENS)
    pool = full_of_nan(rig, (count, 1, entries.page_bytes))
    pages = rig.backend.entry_pages(entries, pool, np.arange(count, dtype=np.int32))
    if not in_pieces:
        operation.add([(pages, 0, tokens, 0)])
        return ops.export(operation.out)
    for rows in random_chunks(rig.random, tokens):
        span = (pages, rows.start, rows.stop - rows.start, rows.start)
        if not isinstance(rig.backend, ops.CpuBackend):
            operation.add([span])
            continue
        for part in in_ranges(rig.random, pool, (rows.stop - 1) // ops.PAGE_TOKENS + 1, carried=None):
            part.offsets[max(0, rows.start // ops.PAGE_TOKENS - part.first_page) :] = -1  # these are being written
            operation.add_range(span, part)
    return ops.export(operation.out)


def dot_products(entries, queries, keys):
    """Returns the stored entries, each query's product with each [tokens, heads, entries], and which are complete."""
    tokens = np.arange(len(keys))
    last_rows = keys[entries.ratio - 1 :: entries.ratio, None]
    numbers = np.arange(len(last_rows))
    stored = as_float16(rotated(last_rows, entries, numbers * entries.ratio, entries.first_rotated))[:, 0]
    by_head = rotated(queries.reshape(len(keys), -1, entries.dim), entries, tokens, entries.first_rotated)
    return stored, by_head @ stored.T, numbers < (tokens[:, None] + 1) // entries.ratio


@each_backend
@pytest.mark.parametrize(
    ("entries", "tokens", "heads", "top"),
    [
        (ops.Entries(20, 1, ROPE, 1.1), 200, 9, 30),
        (ops.Entries(16, 3, ROPE, adjacent=True, first_rotated=8), 400, 4, 7),
        (ops.Entries(8, 128), 700, 5, 2),
    ],
)
def test_an_indexer_chooses_the_best_groups(name, entries, tokens, heads, top):
    with rig_for(name) as rig:
        queries, keys, weights = (
            rig.random.standard_normal((tokens, width), np.float32)
            for width in (heads * entries.dim, entries.dim, heads)
        )
        found = run(rig, ops.IndexerOp(rig.put(queries), rig.put(keys), rig.put(weights), entries, top), entries)
    _, products, complete = dot_products(entries, queries, keys)
    scores = (np.maximum(products, 0) * weights[..., None]).sum(1)
    for row, own_scores, count in zip(found.astype(int), scores, complete.sum(1), strict=True):
        chosen = row[: min(top, count)]
        assert (row[len(chosen) :] == -1).all() and (np.diff(chosen) > 0).all() and (chosen < count).all()
        np.testing.assert_allclose(np.sort(own_scores[chosen]), np.sort(own_scores[:count])[-top:], atol=1e-2)

    if name != "torch":
        with rig_for(name, threads=3) as rig:
            indexer = ops.IndexerOp(rig.put(queries), rig.put(keys), rig.put(weights), entries, top)
            assert run(rig, indexer, entries, in_pieces=True).tobytes() == found.tobytes()


@each_backend
def test_ties_go_to_the_earlier_token(name):
    """Small integers make every score exact, and most of them equal. The tokens fill more than one chunk of scores."""
    entries = ops.Entries(4, 1)
    with rig_for(name, threads=2) as rig:
        queries, keys = (rig.random.integers(-2, 3, (1200, width)) for width in (8, 4))
        found = run(rig, ops.IndexerOp(rig.put(queries), rig.put(keys), None, entries, 40), entries, in_pieces=True)
    _, products, complete = dot_products(entries, queries, keys)
    scores = np.where(complete, np.maximum(products, 0).sum(1), -1)
    assert (found[39:] == np.sort(np.argsort(-scores, kind="stable")[39:, :40])).all()


@each_backend
@pytest.mark.parametrize(("ratio", "top", "has_sinks"), [(2, None, True), (4, 6, True), (128, None, False)])
def test_one_softmax_covers_the_entries_and_the_window(name, ratio, top, has_sinks):
    tokens = 300
    heads = ops.Heads(19, 1, 28, 0.2, 20, ROPE, 1, adjacent=True, latent=20, rotated_values=True)
    entries = ops.Entries(28, ratio, ROPE, adjacent=True, first_rotated=20)
    rng = np.random.default_rng(1)
    qkv, keys, sinks = (rng.standard_normal(shape, np.float32) for shape in ((tokens, heads.inputs), (tokens, 28), 19))
    queries = qkv[:, : heads.query_width]
    stored, products, seen = dot_products(entries, queries, keys)
    chosen = np.full((tokens, top or 0), -1)
    for token in range(tokens if top else 0):
        numbers = np.sort(rng.permutation(seen[token].sum())[:top])
        chosen[token, : len(numbers)] = numbers
        seen[token] = np.isin(np.arange(len(stored)), numbers)

    def attend(threads, *, in_pieces):
        with rig_for(name, threads) as rig:
            inputs = rig.put(qkv)
            compressed = ops.EntryAttentionOp(
                ops.columns(inputs, 0, heads.query_width),
                rig.put(keys),
                entries,
                scale=heads.scale,
                sinks=rig.put(sinks) if has_sinks else None,
                selection=rig.put(chosen) if top else None,
            )
            run(rig, compressed, entries, in_pieces=in_pieces)
            window = ops.AttentionOp(inputs, heads, prior=compressed.out)
            window.add([KVPages(rig, heads, tokens).span(slice(0, tokens))])
            return ops.export(window.out)

    positions = np.arange(tokens)
    recent, recent_products, causal = dot_products(ops.Entries(28, 1, ROPE, 1, True, 20), queries, qkv[:, -28:])
    in_window = causal & (positions[:, None] - positions < heads.window)
    weights = np.exp(np.dstack([products, recent_products]) * heads.scale) * np.hstack([seen, in_window])[:, None]
    weights /= weights.sum(-1, keepdims=True) + has_sinks * np.exp(sinks)[:, None]
    expected = rotated(weights @ np.vstack([stored, recent]), heads, -positions, heads.latent)

    found = attend(1, in_pieces=False)
    np.testing.assert_allclose(found, expected.reshape(tokens, -1), atol=2e-3)
    np.testing.assert_allclose(attend(3, in_pieces=True), found, rtol=0, atol=1e-4 if name == "torch" else 0)


def test_a_replay_stores_and_selects_at_the_shifted_position():
    entries = ops.Entries(8, 3, ROPE)
    with rig_for("portable") as rig:
        inputs = rig.random.standard_normal((40, 24), np.float32)

        def operations(x):
            queries = ops.columns(x, 0, 16)
            keys = ops.columns(x, 16, 8)
            indexer = ops.IndexerOp(queries, keys, None, entries, 4)
            return indexer, ops.EntryAttentionOp(queries, keys, entries, scale=1, selection=indexer.out)

        expected = [run(rig, operation, entries) for operation in operations(rig.put(inputs))]
        row = rig.put(inputs[0])
        steps = operations(row)
        pages = rig.backend.entry_pages(entries, full_of_nan(rig, (1, 1, entries.page_bytes)), np.zeros(1, np.int32))
        replay = rig.backend.record(lambda: [step.add([(pages, 0, 1, 0)]) for step in steps])
        for position in range(1, 40):
            ops.fill(row, 0, inputs[position])
            replay(position)
            assert [ops.export(step.out).tobytes() for step in steps] == [each[position].tobytes() for each in expected]
