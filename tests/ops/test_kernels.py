"""Properties of the native operations, on every instruction set that this CPU runs."""

from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import FLOATS, MACHINES, each_isa, matmul, seeds

from tightfit.kv.cache_shape import PageShape
from tightfit.kv.codecs import EXACT
from tightfit.ops import _native as native

ZERO_CODES = {"u4": 8, "u8": 128, "i8": 0}


class RandomWeight:
    """A random matrix at an odd address, with the values that it stands for."""

    def __init__(self, rng, type, rows, columns, scale_type="bf16", group=32):
        self.type = type
        self.columns = columns
        self.scale_type = scale_type
        self.groups = columns // group
        if type in FLOATS:
            data = rng.normal(size=(rows, columns)).astype(FLOATS[type])
            scales = np.empty((rows, 0), np.uint8)
        else:
            data = rng.integers(0, 256, (rows, columns // 2 if type == "u4" else columns), np.uint8)
            scales = rng.normal(size=(rows, self.groups)).astype(FLOATS[scale_type])
        self.bytes = np.frombuffer(bytearray(b"\xff" + data.tobytes() + scales.tobytes()), np.uint8)
        self.data = self.bytes[1 : 1 + data.nbytes].view(data.dtype).reshape(data.shape)
        self.scales = self.bytes[1 + data.nbytes :].view(scales.dtype).reshape(scales.shape)

    @property
    def values(self):
        if self.type in FLOATS:
            return self.data.astype(np.float64)
        codes = self.data.view(np.int8) if self.type == "i8" else self.data
        if self.type == "u4":
            codes = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)
        scales = self.scales.astype(np.float64).repeat(self.columns // self.groups, 1)
        return (codes.astype(int) - ZERO_CODES[self.type]) * scales

    def slice(self, start=0, stop=None):
        """Returns rows [start, stop) as a slice that fills the same columns of the output."""
        quantization = {}
        if self.type not in FLOATS:
            quantization = {
                "scales": 1 + self.data.nbytes + self.scales[:start].nbytes,
                "scale_type": native.Type[self.scale_type],
                "group": self.columns // self.groups,
            }
        return native.Slice(
            native.Memory(self.bytes),
            native.Type[self.type],
            rows=len(self.data[start:stop]),
            columns=self.columns,
            data=1 + self.data[:start].nbytes,
            column=start,
            **quantization,
        )


@st.composite
def matrices(draw, types=(*FLOATS, *ZERO_CODES)):
    type = draw(st.sampled_from(types))
    group = draw(st.sampled_from([32, 64, 96, 128, 1056]))
    columns = draw(st.integers(1, 1300)) if type in FLOATS else group * draw(st.integers(1, 2400 // group))
    return RandomWeight(
        draw(seeds), type, draw(st.integers(2, 150)), columns, draw(st.sampled_from(list(FLOATS))), group
    )


def as_int8_groups(x):
    """Returns `x` as the integer kernels see it: rounded to int8, with a scale for each 32 columns."""
    groups = x.reshape(len(x), -1, 32)
    peak = np.maximum(np.abs(groups).max(-1, keepdims=True), np.float32(1e-20))
    return (np.rint(groups * (np.float32(127) / peak)) * (peak / np.float32(127))).reshape(x.shape)


@each_isa
@given(matrices(), st.lists(st.booleans(), min_size=1, max_size=20), seeds)
def test_a_matmul_is_right_and_does_not_depend_on_how_it_is_divided(name, w, decode, rng):
    x = rng.normal(size=(len(decode), w.columns)) * rng.choice([0, 1, 300], (1, w.columns), p=[0.2, 0.79, 0.01])
    x = x.astype(ml_dtypes.bfloat16).astype(np.float32)
    one_thread, three_threads = MACHINES[name]
    rows = len(w.data)
    out = matmul(three_threads, x, decode, [[w.slice()]], rows)
    seen = x if w.type in FLOATS else as_int8_groups(x)
    assert np.all(
        np.abs(out - seen @ w.values.T) <= 2e-5 * np.abs(seen) @ (np.abs(w.values).T + np.abs(w.values).mean())
    )

    cut = rng.integers(1, rows)
    token = rng.integers(len(x))
    alone = matmul(
        one_thread, x[token : token + 1], decode[token : token + 1], [[w.slice(cut)], [w.slice(0, cut)]], rows
    )
    assert alone.tobytes() == out[token].tobytes()


@each_isa
@pytest.mark.parametrize(("type", "columns"), [("bf16", 1061), ("f16", 1040), ("f32", 517), ("u4", 4256), ("i8", 544)])
def test_a_decoded_token_has_the_same_bits_in_a_batch_of_any_size(name, type, columns):
    """The sizes cover every tile of tokens. The matrix ends inside a band of rows, a strip and a step."""
    rng = np.random.default_rng(0)
    w = RandomWeight(rng, type, 37, columns)
    x = rng.normal(size=(64, columns)).astype(np.float32)
    one_thread, three_threads = MACHINES[name]
    alone = np.concatenate([matmul(one_thread, token[None], [True], [[w.slice()]], 37) for token in x])
    seen = x if type in FLOATS else as_int8_groups(x)
    np.testing.assert_allclose(alone, seen @ w.values.T, atol=0.02)
    for count in (*range(2, 18), 33, 64):
        together = matmul(three_threads, x[:count], [True] * count, [[w.slice()]], 37)
        assert together.tobytes() == alone[:count].tobytes(), count


@each_isa
def test_the_largest_codes_do_not_overflow(name):
    for type, byte, value in (("u4", 0xFF, 7), ("u8", 0xFF, 127), ("u8", 0, -128), ("i8", 0x80, -128)):
        w = RandomWeight(np.random.default_rng(0), type, 3, 64, "f32")
        w.data[:], w.scales[:] = byte, 1
        x = np.array([[127] * 64, [-127] * 64] * 2, np.float32)
        out = matmul(MACHINES[name][0], x, [False, False, True, True], [[w.slice()]], 3)
        assert np.array_equal(out, x[:, :3] * 64 * value)


@each_isa
def test_types_can_differ_within_a_matmul_of_many_tokens(name):
    rng = np.random.default_rng(0)
    parts = [RandomWeight(rng, type, 70, 64) for type in ("u4", "f16", "i8")]
    x = rng.normal(size=(600, 64)).astype(np.float32)
    bounds = [(0, 20), (20, 41), (41, 70)]
    slices = [w.slice(*bound) for w, bound in zip(parts, bounds, strict=True)]
    out = matmul(MACHINES[name][1], x, [False] * 300 + [True] * 300, [slices], 70)
    for w, (start, stop) in zip(parts, bounds, strict=True):
        seen = x if w.type in FLOATS else as_int8_groups(x)
        np.testing.assert_allclose(out[:, start:stop], seen @ w.values[start:stop].T, atol=2e-3)


@each_isa
def test_every_float16_widens_exactly(name):
    w = RandomWeight(np.random.default_rng(0), "f16", 1, 1 << 16)
    w.data[0] = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    out = np.empty((1, 1 << 16), np.float32)
    MACHINES[name][0].dequantize(w.slice(), 0, native.Rows(out), 0)
    np.testing.assert_array_equal(out, w.data.astype(np.float32))


@each_isa
def test_every_fp8_widens_exactly(name):
    codes = np.arange(256, dtype=np.uint8)
    memory = native.Memory(np.concatenate([codes, np.float32([1]).view(np.uint8)]))
    out = np.empty((1, 256), np.float32)
    MACHINES[name][0].dequantize(
        native.Slice(memory, native.Type.e4m3, 1, 256, 0, scales=256, group=256), 0, native.Rows(out), 0
    )
    expected = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(out[0, ~np.isnan(expected)], expected[~np.isnan(expected)])


@each_isa
def test_the_largest_fp4_codes_do_not_overflow(name):
    memory = native.Memory(np.array([0x77] * 32 + [0xFF] * 32 + [127] * 4, np.uint8))
    w = native.Slice(memory, native.Type.e2m1, 2, 64, 0, scales=64, scale_type=native.Type.e8m0, group=32)
    x = np.array([[127] * 64, [-127] * 64] * 2, np.float32)
    assert np.array_equal(matmul(MACHINES[name][0], x, [False, False, True, True], [[w]], 2), x[:, :2] * [384, -384])


def attend(machine, qkv, kv, q_per_kv, dim, window, chunks):
    """Runs attention without RoPE over four shuffled pages, with a new call at each token in `chunks`."""
    heads = native.Heads(kv * q_per_kv, kv, dim, scale=dim**-0.5, window=window, frequencies=[], amplitude=1.0)
    shape = PageShape(kv, dim, False, EXACT)
    pool = np.full((4, kv, shape.dtype.itemsize), 0xFF, np.uint8)  # NaNs, where nothing was written
    table = np.array([[0, slot, 0] for slot in (3, 1, 0, 2)], np.int32)
    pages = native.Pages(heads, pool, pool, *shape.codings, table)
    rows = native.Rows(qkv.copy())
    out = np.empty((len(qkv), kv * q_per_kv * dim), np.float32)
    for start, stop in zip([0, *chunks], [*chunks, len(qkv)], strict=True):
        machine.attention(
            rows, native.Phases([False] * len(qkv)), [(pages, start, stop - start, start)], native.Rows(out)
        )
    return out


@each_isa
@given(st.integers(2, 200), st.integers(1, 2), st.integers(1, 7), st.integers(1, 70), st.integers(0, 99), seeds)
def test_attention_is_right_and_does_not_depend_on_chunks(name, tokens, kv, q_per_kv, dim, window, rng):
    qkv = rng.normal(size=(tokens, kv * q_per_kv + 2 * kv, dim)) * rng.choice([1e-6, 1, 4], (tokens, 1, 1))
    qkv = qkv.astype(np.float32)
    one_thread, three_threads = MACHINES[name]
    out = attend(three_threads, qkv.reshape(tokens, -1), kv, q_per_kv, dim, window, [])
    keys, values = np.split(qkv[:, kv * q_per_kv :].astype(np.float16).astype(float).repeat(q_per_kv, 1), 2, 1)
    scores = np.einsum("qhd,khd->hqk", qkv[:, : kv * q_per_kv], keys) * dim**-0.5
    distance = np.subtract.outer(range(tokens), range(tokens))
    scores[:, (distance < 0) | (distance >= (window or tokens))] = -np.inf
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    expected = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), values)
    np.testing.assert_allclose(out, expected.reshape(tokens, -1), atol=2e-4)

    chunks = sorted({*rng.integers(1, tokens, 6).tolist(), tokens - 1})
    assert attend(one_thread, qkv.reshape(tokens, -1), kv, q_per_kv, dim, window, chunks).tobytes() == out.tobytes()


@each_isa
@given(st.integers(65, 256), st.integers(1, 3), st.integers(1, 40), st.sampled_from([0, 70]), st.booleans(), seeds)
def test_attention_in_ranges_gives_the_same_bits(name, tokens, q_per_kv, dim, window, gated, rng):
    machine = MACHINES[name][1]
    heads = native.Heads(2 * q_per_kv, 2, dim, dim**-0.5, window, frequencies=[], amplitude=1.0, gated=gated)
    shape = PageShape(2, dim, False, EXACT)
    pool = np.full((4, 2, shape.dtype.itemsize), 0xFF, np.uint8)
    table = np.array([[0, slot, 0] for slot in range(4)], np.int32)
    qkv = rng.normal(size=(tokens, heads.inputs)).astype(np.float32)
    sinks = native.Rows(rng.normal(size=(1, heads.queries)).astype(np.float32))
    phases = native.Phases([False] * (tokens - 1) + [True])
    expected, out = np.zeros((2, tokens, heads.outputs), np.float32)
    whole = native.Pages(heads, pool, pool, *shape.codings, table)
    machine.attention(native.Rows(qkv.copy()), phases, [(whole, 0, tokens, 0)], native.Rows(expected), sinks)

    # The pages before that of `position` move to a window.
    position = int(rng.integers(64, tokens))
    is_spilled = np.arange(4) < position // 64
    spilled = pool.reshape(-1).copy()
    pool[is_spilled] = 0xFF
    table[is_spilled, 1] = -1
    offsets = np.where(is_spilled, np.arange(4) * shape.bytes, -1)
    span = (native.Pages(heads, pool, pool, *shape.codings, table), position, tokens - position, position)
    carried = np.full(
        (tokens - position, 2 * heads.queries * native.CARRIED_FLOATS + heads.outputs), np.nan, np.float32
    )
    first = max(0, position + 1 - window) // 64 if window else 0
    end = -(-tokens // 64)
    for start, stop in pairwise(sorted({first, *rng.integers(first, end, 2).tolist(), end})):
        buffers = native.Rows(carried), native.Rows(out), sinks
        machine.attention_in_range(native.Rows(qkv), phases, span, start, offsets[start:stop], spilled, *buffers)
    assert out[position:].tobytes() == expected[position:].tobytes()

    with pytest.raises(ValueError, match="not in memory"):
        machine.attention(native.Rows(qkv), phases, [span], native.Rows(out), sinks)
    with pytest.raises(ValueError, match="outside the window"):
        machine.attention_in_range(native.Rows(qkv), phases, span, 0, offsets[:1], spilled[:1], *buffers)


@each_isa
def test_values_beyond_float16_saturate(name):
    out = attend(MACHINES[name][0], np.array([[1, 1e9, -1e9]], np.float32), 1, 1, 1, 0, [])
    assert out.tolist() == [[-65504]]


@given(st.integers(1, 30), st.integers(1, 40), st.booleans(), seeds)
def test_routing_weights_the_top_experts(tokens, experts, renormalize, rng):
    logits = rng.normal(size=(tokens, experts)).astype(np.float32)
    top = int(rng.integers(1, experts + 1))
    routing = native.CpuRouting(native.Router(top, renormalize), native.Rows(logits), native.Phases([False] * tokens))
    chosen = np.argsort(-logits)[:, :top]
    assert routing.loads() == list(zip(*np.unique(chosen, return_counts=True), strict=True))
    weights = np.take_along_axis(np.exp(logits) / np.exp(logits).sum(1, keepdims=True), chosen, 1)
    ranks = np.tile(np.eye(top, dtype=np.float32), (tokens, 1))  # each choice's output is its rank, one-hot
    out = np.empty((tokens, top), np.float32)
    routing.combine(MACHINES["portable"][0], native.Rows(ranks), native.Rows(out))
    np.testing.assert_allclose(out, weights / weights.sum(1, keepdims=True) if renormalize else weights, rtol=1e-5)


def test_wrong_shapes_are_refused_before_any_kernel_runs():
    w = RandomWeight(np.random.default_rng(0), "u4", 4, 64)
    machine = MACHINES["portable"][0]
    with pytest.raises(ValueError, match="does not fit"):
        matmul(machine, np.zeros((1, 32), np.float32), [True], [[w.slice()]], 4)
    with pytest.raises(ValueError, match="outside the memory"):
        native.Slice(native.Memory(w.bytes), native.Type.f32, 4, 64, 0)
    with pytest.raises(ValueError, match="too few pages"):
        attend(machine, np.zeros((257, 3), np.float32), 1, 1, 1, 0, [])
