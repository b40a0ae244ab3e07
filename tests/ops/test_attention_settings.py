"""Attention with masks, selections and rarer settings, against numpy. No cut of the work may change a bit."""

import numpy as np
import pytest
from op_cases import KVPages, as_float16, each_backend, each_cpu, in_ranges, random_chunks, rig_for, rotated, sigmoid

from tightfit import ops

TOKENS = 210
ROPE = [0.5**pair for pair in range(4)]
HEADS = {
    "capped": ops.Heads(4, 2, 24, 0.5, 0, ROPE, 1.1, softcap=2),
    "no rope": ops.Heads(2, 1, 20, 0.2, 0, [], 1, gated=True),
    "growing": ops.Heads(7, 1, 40, 0.2, 0, ROPE, 1, adjacent=True, latent=32, query_growth=0.3, growth_period=50),
    "latent, no rope": ops.Heads(2, 1, 32, 0.2, 0, [], 1, latent=32),
    "rotated values": ops.Heads(3, 1, 32, 0.2, 0, ROPE, 1, adjacent=True, latent=24, rotated_values=True),
    "wide": ops.Heads(2, 1, 512, 0.05, 0, [*ROPE, *[0] * 252], 1),
}
CAUSAL = np.tri(TOKENS, dtype=bool)


def stored(heads, qkv, positions):
    """Returns the keys and the values as an exact page holds them, [tokens, KV heads, dim]."""
    both = qkv[:, heads.query_width :].reshape(len(qkv), -1, heads.kv, heads.dim)
    keys = as_float16(rotated(both[:, 0], heads, positions, heads.latent))
    return keys, keys.copy() if heads.latent else as_float16(both[:, 1])


def reference(heads, qkv, positions, seen, keys_and_values=None):
    keys, values = keys_and_values or stored(heads, qkv, positions)
    by_head = qkv[:, : heads.query_width].reshape(len(qkv), heads.queries, -1)
    queries = rotated(by_head[..., : heads.dim], heads, positions, heads.latent)
    if heads.query_growth:
        queries *= 1 + heads.query_growth * np.log1p(positions // heads.growth_period)[:, None, None]
    group = heads.queries // heads.kv
    scores = queries.transpose(1, 0, 2) @ keys.repeat(group, 1).transpose(1, 2, 0) * heads.scale
    if heads.softcap:
        scores = heads.softcap * np.tanh(scores / heads.softcap)
    weights = np.exp(scores) * seen
    weights /= weights.sum(-1, keepdims=True) + 1e-300
    values = values[..., : heads.outputs // heads.queries].repeat(group, 1)
    out = (weights @ values.transpose(1, 0, 2)).transpose(1, 0, 2)
    if heads.rotated_values:
        out = rotated(out, heads, -positions, heads.latent)
    return (out * sigmoid(by_head[..., heads.dim :]) if heads.gated else out).reshape(len(qkv), -1)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-3)  # a key may round to the next float16


def decision_mask():
    """Returns a mask for a state that sees itself both ways, options that do not see each other, and an answer."""
    lines = [(token, 0, 0, 29) for token in range(30)]
    for length in (5, 100, 1, 60, 11):
        start = len(lines)
        lines += [(30 + token, 30, start, start + length - 1) for token in range(length)]
    lines += [(130 + token, 0, 0, len(lines) + token) for token in range(3)]
    return np.array(lines, np.int32)


def random_selection(rng, top, ratio, tail):
    """Returns `top` groups for each token, as an indexer would, and which tokens that makes each see."""
    groups = np.full((TOKENS, top), -1)
    seen = np.zeros((TOKENS, TOKENS), bool)
    for token in range(TOKENS):
        complete = (token + 1) // ratio
        chosen = np.sort(rng.permutation(complete)[:top])
        groups[token, : len(chosen)] = chosen
        seen[token] = np.isin(np.arange(TOKENS) // ratio, chosen)
        seen[token, complete * ratio : token + 1] = tail
    return groups, seen


def run(rig, heads, qkv, **options):
    attention = ops.AttentionOp(rig.put(qkv), heads, **options)
    attention.add([KVPages(rig, heads, TOKENS).span(slice(0, TOKENS))])
    return ops.export(attention.out)


def run_in_pieces(rig, heads, qkv, last_seen, **options):
    """Stores all the tokens, and then attends some at a time, through ranges of spilled pages."""
    attention = ops.AttentionOp(rig.put(qkv), heads, **options)
    pages = KVPages(rig, heads, TOKENS)
    attention.store([pages.span(rows) for rows in random_chunks(rig.random, TOKENS)])
    for rows in random_chunks(rig.random, TOKENS):
        carried = np.full((TOKENS, heads.queries * ops.CARRIED_FLOATS), np.nan, np.float32)
        for part in in_ranges(rig.random, pages.exact, last_seen[rows].max() // ops.PAGE_TOKENS + 1, carried):
            attention.attend_range(pages.span(rows), part)
    return ops.export(attention.out)


@each_backend
@pytest.mark.parametrize("kind", HEADS)
def test_causal_attention_and_a_layer_that_reads_its_pages(name, kind):
    heads = HEADS[kind]
    with rig_for(name) as rig:
        qkv = rig.random.standard_normal((TOKENS, heads.inputs), np.float32)
        pages = KVPages(rig, heads, TOKENS)
        writer = ops.AttentionOp(rig.put(qkv), heads)
        reader = ops.AttentionOp(rig.put(qkv[:, : heads.query_width]), heads)
        for rows in random_chunks(rig.random, TOKENS):
            writer.add([pages.span(rows)])
        reader.attend([pages.span(slice(0, TOKENS))])
        expected = reference(heads, qkv, np.arange(TOKENS), CAUSAL)
        assert_close(ops.export(writer.out), expected)
        assert_close(ops.export(reader.out), expected)
        assert name == "torch" or ops.export(writer.out).tobytes() == ops.export(reader.out).tobytes()


@each_backend
@pytest.mark.parametrize("kind", ["capped", "no rope", "growing"])
def test_a_mask(name, kind):
    heads = HEADS[kind]
    mask = decision_mask()
    positions, prefix, first, last = mask.T[..., None]
    keys = np.arange(TOKENS)
    seen = (keys < prefix) | ((first <= keys) & (keys <= last))
    with rig_for(name) as rig:
        qkv = rig.random.standard_normal((TOKENS, heads.inputs), np.float32)
        found = run(rig, heads, qkv, mask=mask)
    assert_close(found, reference(heads, qkv, positions[:, 0], seen))
    if name != "torch":
        with rig_for(name, threads=3) as rig:
            assert run_in_pieces(rig, heads, qkv, last, mask=mask).tobytes() == found.tobytes()


@each_backend
@pytest.mark.parametrize(
    ("kind", "top", "ratio", "tail"), [("growing", 9, 1, False), ("no rope", 5, 4, True), ("capped", 20, 3, False)]
)
def test_a_selection(name, kind, top, ratio, tail):
    heads = HEADS[kind]
    with rig_for(name) as rig:
        qkv = rig.random.standard_normal((TOKENS, heads.inputs), np.float32)
        groups, seen = random_selection(rig.random, top, ratio, tail)
        found = run(rig, heads, qkv, selection=ops.Selection(rig.put(groups), ratio, tail))
    assert_close(found, reference(heads, qkv, np.arange(TOKENS), seen))
    if name != "torch":
        with rig_for(name, threads=3) as rig:
            selection = ops.Selection(rig.put(groups), ratio, tail)
            assert run_in_pieces(rig, heads, qkv, np.arange(TOKENS), selection=selection).tobytes() == found.tobytes()


@each_cpu
@pytest.mark.parametrize("kind", ["capped", "growing", "rotated values"])
@pytest.mark.parametrize("codec", ["affine4", "rotated3"])
def test_a_selection_from_encoded_pages(name, kind, codec):
    heads = HEADS[kind]
    with rig_for(name) as rig:
        qkv = rig.random.standard_normal((TOKENS, heads.inputs), np.float32)
        groups, seen = random_selection(rig.random, 9, 2, True)
        attention = ops.AttentionOp(rig.put(qkv, decode=True), heads, selection=ops.Selection(rig.put(groups), 2, True))
        pages = KVPages(rig, heads, TOKENS, codec)
        attention.store([pages.span(slice(0, TOKENS))])
        keys, values = stored(heads, qkv, np.arange(TOKENS))
        keys[64:128], values[64:128] = pages.encode(1)
        attention.attend([pages.span(slice(0, TOKENS))])
        assert_close(ops.export(attention.out), reference(heads, qkv, np.arange(TOKENS), seen, (keys, values)))


@pytest.mark.parametrize("line", [(0, 0, 0, 256), (0, 5, 4, 9), (0, 0, 3, 2), (0, -1, 0, 0)])
def test_a_mask_must_name_tokens_of_the_sequence(line):
    heads = HEADS["capped"]
    with rig_for("portable") as rig, pytest.raises(ValueError, match="a mask names tokens that are not there"):
        run(rig, heads, np.zeros((TOKENS, heads.inputs)), mask=np.array([line] * TOKENS))


@each_backend
@pytest.mark.parametrize(("heads", "dim"), [(3, 5), (2, 32), (1, 1024)])
def test_attention_with_no_cache(name, heads, dim):
    def expected(queries, keys, values):
        queries, keys, values = (x.reshape(len(x), heads, dim).transpose(1, 0, 2) for x in (queries, keys, values))
        weights = np.exp(queries @ keys.mT * dim**-0.5)
        return (weights / weights.sum(-1, keepdims=True) @ values).transpose(1, 0, 2).reshape(-1, heads * dim)

    with rig_for(name, threads=2) as rig:

        def attend(*arrays, lengths=None):
            return ops.export(ops.attend_all(*map(rig.put, arrays), heads=heads, scale=dim**-0.5, lengths=lengths))

        queries, keys, values = qkv = rig.random.standard_normal((3, 150, heads * dim))
        np.testing.assert_allclose(attend(queries[:7], keys, values), expected(queries[:7], keys, values), atol=1e-5)
        texts = np.split(qkv, [1, 131], axis=1)
        together = attend(*qkv, lengths=[1, 130, 19])
        np.testing.assert_allclose(together, np.vstack([expected(*text) for text in texts]), atol=1e-5)
        assert name == "torch" or together[1:131].tobytes() == attend(*texts[1]).tobytes()
