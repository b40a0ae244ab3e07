"""The recurrent layers against numpy. On the CPU, neither chunks, threads nor tentative rows may change a bit."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import seeds
from op_cases import each_backend, each_cpu, random_chunks, rig_for, sigmoid

from tightfit import ops

SHAPES = {
    "delta": ops.DeltaHeads(2, 4, 12, 40, 4, 0.01),
    "interleaved": ops.DeltaHeads(2, 6, 5, 7, 2, 0.01, interleaved=True, output_gate=ops.GateKind.sigmoid),
    "by channel": ops.DeltaHeads(3, 3, 20, 33, 4, 0.01, by_channel=True, output_gate=ops.GateKind.sigmoid),
    "bounded": ops.DeltaHeads(1, 2, 8, 8, 1, 0.01, by_channel=True, lower_bound=-5),
    "mamba": ops.MambaHeads(4, 37, 2, 10, 4, 0.01),
    "limited steps": ops.MambaHeads(3, 8, 1, 16, 3, 0.01, min_step=0.3, max_step=1),
    "dilated": ops.Convolution(45, 4, dilation=3),
    "mean": ops.Pooling(45, 4),
    "gated": ops.Pooling(16, 50, gated=True),
    "overlap": ops.Pooling(35, 3, gated=True, overlap=True),
}


def silu(x):
    return x * sigmoid(x)


def convolved(x, weight, bias=0, dilation=1):
    weight = weight.reshape(x.shape[1], -1)
    past = (weight.shape[1] - 1) * dilation
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((past, 0), (0, 0))), past + 1, 0)
    return silu((windows[..., ::dilation] * weight).sum(-1) + bias)


def normed(x, eps):
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + eps)


def delta_net(heads, x, convolution, log_decay, step_bias, norm):
    tokens = len(x)
    key_width = heads.key_heads * heads.key_dim
    groups = heads.key_heads if heads.interleaved else 1
    qkvz, ba = (part.reshape(tokens, groups, -1) for part in np.split(x, [2 * key_width + 2 * heads.outputs], 1))
    parts = np.split(qkvz, np.cumsum([key_width, key_width, heads.outputs]) // groups, 2)
    parts += np.split(ba, [heads.value_heads // groups], 2)
    q, k, v, z, b, a = (part.reshape(tokens, -1) for part in parts)
    qk, v = np.split(convolved(np.hstack([q, k, v]), convolution), [2 * key_width], 1)
    qk = qk.reshape(tokens, 2, heads.key_heads, -1).repeat(heads.value_heads // heads.key_heads, 2)
    steps = (a + step_bias).reshape(tokens, heads.value_heads, -1)
    speed = np.exp(log_decay)[:, None]
    log_decays = heads.lower_bound * sigmoid(speed * steps) if heads.lower_bound else -speed * np.logaddexp(0, steps)

    state = np.zeros((heads.value_heads, heads.key_dim, heads.value_dim))
    answers = []
    for t, (query, key) in enumerate(qk / np.sqrt((qk**2).sum(-1, keepdims=True) + 1e-6)):
        state *= np.exp(log_decays[t])[..., None]
        change = sigmoid(b[t])[:, None] * (v[t].reshape(heads.value_heads, -1) - np.einsum("hkv,hk->hv", state, key))
        state += key[:, :, None] * change[:, None]
        answers.append(np.einsum("hkv,hk->hv", state, query) / np.sqrt(heads.key_dim))
    gates = silu(z) if heads.output_gate == ops.GateKind.silu else sigmoid(z)
    return (normed(np.array(answers), heads.eps) * norm).reshape(tokens, -1) * gates


def mamba(heads, x, convolution, log_decay, step_bias, norm, skips, bias=0):
    z, inner, steps = np.split(x, [heads.outputs, -heads.heads], 1)
    values, b_and_c = np.split(convolved(inner, convolution, bias), [heads.outputs], 1)
    values = values.reshape(len(x), heads.heads, -1)
    b_and_c = b_and_c.reshape(len(x), 2, heads.groups, -1).repeat(heads.heads // heads.groups, 2)
    steps = np.logaddexp(0, steps + step_bias).clip(heads.min_step, heads.max_step)
    state = np.zeros((heads.heads, heads.head_dim, heads.state_dim))
    answers = []
    for value, (b, c), step in zip(values, b_and_c, steps, strict=True):
        state = state * np.exp(-np.exp(log_decay) * step)[:, None, None] + np.einsum("h,hv,hs->hvs", step, value, b)
        answers.append(np.einsum("hvs,hs->hv", state, c) + skips[:, None] * value)
    gated = np.reshape(answers, z.shape) * silu(z)
    return normed(gated.reshape(len(x), heads.groups, -1), heads.eps).reshape(z.shape) * norm


def pooled(shape, x, bias=None):
    values, gates = np.split(x, 2, 1) if shape.gated else (x, np.zeros_like(x))
    weights = np.exp(gates if bias is None else gates + np.resize(bias, gates.shape))
    out = []
    for token in range(len(x)):
        start = token - token % shape.ratio
        own = np.s_[start : token + 1, -shape.dim :]
        before = np.s_[max(0, start - shape.ratio * shape.overlap) : start, : shape.dim]
        total = weights[own].sum(0) + weights[before].sum(0)
        out.append(((weights[own] * values[own]).sum(0) + (weights[before] * values[before]).sum(0)) / total)
    return np.array(out)


def definition(shape):
    """Returns the layer's reference, and the sizes of its vectors."""
    match shape:
        case ops.DeltaHeads():
            channels = 2 * shape.key_heads * shape.key_dim + shape.outputs
            steps = shape.value_heads * (shape.key_dim if shape.by_channel else 1)
            return delta_net, [channels * shape.taps, shape.value_heads, steps, shape.value_dim]
        case ops.MambaHeads():
            channels = shape.outputs + 2 * shape.groups * shape.state_dim
            sizes = [channels * shape.taps, shape.heads, shape.heads, shape.outputs, shape.heads]
            return mamba, sizes if shape.min_step else [*sizes, channels]
        case ops.Convolution():
            return lambda _, x, weight: convolved(x, weight, dilation=shape.dilation), [shape.channels * shape.taps]
        case ops.Pooling():
            return pooled, [shape.ratio * shape.inputs // 2] if shape.gated else []


def run(rig, shape, x, vectors, calls):
    """Makes a call for each (rows, tentative rows), and returns their outputs. A single call keeps no state."""
    pool = rig.backend.array(0, (2, 1, shape.state_bytes // 4), "float32")
    rig.backend.write(pool, np.full(pool.shape, np.nan, np.float32))
    outputs = []
    for rows, tentative in calls:
        layer = ops.RecurrentOp(rig.put(x[rows]), shape, [rig.put(vector) for vector in vectors])
        span = (len(x[rows]), rows.start, 1 if len(calls) > 1 else None, tentative)
        layer.add(slice(None), rig.backend.states(pool, [span]), 0)
        outputs.append(ops.export(layer.out))
    return outputs


def check(name, shape, tokens, rng):
    reference, sizes = definition(shape)
    x = rng.standard_normal((tokens, shape.inputs), np.float32)
    vectors = [rng.standard_normal(size, np.float32) for size in sizes]
    with rig_for(name) as rig:
        (whole,) = run(rig, shape, x, vectors, [(slice(0, tokens), 0)])
    np.testing.assert_allclose(whole, reference(shape, x.astype(float), *vectors), atol=2e-4)

    # Each chunk is followed by up to three tentative rows, which the next chunk repeats.
    calls = [(slice(rows.start, rows.stop + 3), min(3, tokens - rows.stop)) for rows in random_chunks(rng, tokens)]
    with rig_for(name, threads=3) as rig:
        for (rows, _), found in zip(calls, run(rig, shape, x, vectors, calls), strict=True):
            np.testing.assert_allclose(found, whole[rows], rtol=0, atol=2e-4 if name == "torch" else 0)


@each_backend
@pytest.mark.parametrize("kind", SHAPES)
def test_a_layer_is_right_and_does_not_depend_on_chunks(name, kind):
    check(name, SHAPES[kind], 110, np.random.default_rng(0))


@each_cpu
@given(
    st.integers(2, 60),
    st.integers(1, 2),
    st.integers(1, 3),
    st.integers(2, 40),
    st.integers(2, 70),
    st.integers(1, 5),
    seeds,
)
def test_heads_of_any_size(name, tokens, groups, repeats, key_dim, value_dim, taps, rng):
    heads = groups * repeats
    check(
        name,
        ops.DeltaHeads(groups, heads, key_dim, value_dim, taps, 0.01, by_channel=bool(rng.integers(2))),
        tokens,
        rng,
    )
    check(name, ops.MambaHeads(heads, value_dim, groups, key_dim, taps, 0.01), tokens, rng)


def test_a_replay_pools_at_the_shifted_position():
    shape = SHAPES["mean"]
    with rig_for("portable") as rig:
        x = rig.random.standard_normal((10, shape.inputs), np.float32)
        pool = rig.backend.array(0, (1, 1, shape.state_bytes // 4), "float32")
        row = rig.put(x[0])
        layer = ops.PoolOp(row, shape)
        layer.add(slice(None), rig.backend.states(pool, [(1, 0, 0, 0)]), 0)
        ops.fill(row, 0, x[1])
        replay = rig.backend.record(lambda: layer.add(slice(None), rig.backend.states(pool, [(1, 1, 0, 0)]), 0))
        for position in range(2, 10):
            ops.fill(row, 0, x[position])
            replay(position - 1)
            np.testing.assert_allclose(ops.export(layer.out)[0], pooled(shape, x)[position], atol=1e-6)
