"""The operations that treat each token alone, against numpy, on every instruction set, in torch and in Triton."""

import math

import gpu_cases
import ml_dtypes
import numpy as np
import pytest
from op_cases import each_cpu_and_gpu, rig_for, sigmoid

from tightfit import ops

WIDTHS = [1, 7, 16, 45, 600]
FUNCTIONS = {
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "exact_gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "sigmoid": sigmoid,
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "signed_sqrt": lambda x: np.sign(x) * np.sqrt(np.maximum(abs(x), 1e-6)),
}


@pytest.fixture
def rig(name):
    with rig_for(name) as rig:
        yield rig


def normal(rig, *shape):
    return rig.random.standard_normal(shape, np.float32).astype(np.float64)


def assert_close(found, expected, tolerance=2e-6):
    np.testing.assert_allclose(ops.export(found), expected, rtol=tolerance, atol=tolerance)


def rms_normed(x, eps):
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + eps)


@each_cpu_and_gpu
def test_activations_with_and_without_a_gate(rig):
    x = np.hstack([3 * normal(rig, 3, 40), [[0, 1e-9, -1e-9, 30, -30]] * 3])
    up = 3 * normal(rig, 3, 45)
    for kind, function in FUNCTIONS.items():
        assert_close(ops.activate(rig.put(x), ops.GateKind[kind]), function(x))
        assert_close(ops.gate(rig.put(np.hstack([x, up])), ops.Gate(ops.GateKind[kind])), function(x) * up, 1e-5)
        limited = ops.gate(rig.put(np.hstack([x, up])), ops.Gate(ops.GateKind[kind], limit=2))
        assert_close(limited, function(np.minimum(x, 2)) * up.clip(-2, 2))
    for limit, capped_up in ((0, up), (3, 3 * np.tanh(up / 3))):
        situ = ops.gate(rig.put(np.hstack([x, up])), ops.Gate(ops.GateKind.situ, sharpness=2, limit=limit))
        assert_close(situ, 2 * np.tanh(x / 2) * sigmoid(x) * capped_up)


@each_cpu_and_gpu
def test_softmax(rig):
    x = normal(rig, 3, 9)
    found = rig.put(x + 100)
    ops.softmax(found)
    assert_close(found, np.exp(x) / np.exp(x).sum(1, keepdims=True), 1e-5)


@each_cpu_and_gpu
def test_soft_cap_on_the_stack_and_in_the_callers_array(rig):
    x = np.float32(normal(rig, 5, 333) * [[1e-4], [1], [10], [100], [1e6]])
    on_stack = rig.put(x)
    on_host = x.copy()
    ops.soft_cap(on_stack, 30)
    ops.soft_cap(ops.Activation(rig.backend, on_host), 30)
    for found in (ops.export(on_stack), on_host):
        np.testing.assert_allclose(found, 30 * np.tanh(x.astype(np.float64) / 30), rtol=2e-6)


@each_cpu_and_gpu
@pytest.mark.parametrize("width", WIDTHS)
def test_norms(rig, width):
    x = normal(rig, 4, 3, width) + 2
    weight = normal(rig, 3, width)
    bias = normal(rig, width)
    rows = x.reshape(4, -1)
    by_group = rms_normed(x, 1e-3)
    assert_close(ops.rms_norm(rig.put(rows), None, 1e-3), rms_normed(rows, 1e-3))
    assert_close(ops.norm_in_place(rig.put(rows), None, 1e-3, group=width), by_group.reshape(4, -1))
    own_weights = ops.rms_norm(rig.put(rows), rig.put(weight.ravel()), 1e-3, group=width)
    assert_close(own_weights, (by_group * weight).reshape(4, -1))

    centred = rms_normed(x[:, 0] - x[:, 0].mean(-1, keepdims=True), 1e-5) * weight[0]
    assert_close(ops.layer_norm_in_place(rig.put(x[:, 0]), rig.put(weight[0]), None, 1e-5), centred, 1e-5)
    on_host = np.empty((4, width), np.float32)
    ops.layer_norm(rig.put(x[:, 0]), rig.put(weight[0]), rig.put(bias), 1e-5, into=on_host)
    np.testing.assert_allclose(on_host, centred + bias, atol=1e-5)


@each_cpu_and_gpu
@pytest.mark.parametrize("rows", [1, 4])
def test_copies_sums_and_products_broadcast(rig, rows):
    y = normal(rig, 4, 42)
    for width in (1, 3, 42):
        x = normal(rig, rows, width)
        product = rig.put(y)
        ops.multiply(product, rig.put(x))
        assert_close(product, y * x.repeat(42 // width, 1))

    total = rig.put(y)
    term = rig.put(x)
    ops.accumulate(total, term, 0.5)
    assert_close(ops.concatenate([ops.duplicate(total), term]), np.hstack([y + x / 2, y * 0 + x]))
    on_host = np.empty((4, 42), np.float32)
    ops.duplicate(total, into=on_host)
    assert_close(total, on_host, 0)


@each_cpu_and_gpu
@pytest.mark.parametrize("width", WIDTHS)
def test_streams(rig, width):
    streams = normal(rig, 5, 3, width)
    other = normal(rig, 5, 3, width)
    x = normal(rig, 5, width)
    weights = normal(rig, 5, 3)
    mixing = normal(rig, 5, 3, 3)
    flat = streams.reshape(5, -1)
    assert_close(ops.sum_streams(rig.put(flat), 3, scale=1 / 3), streams.mean(1))
    assert_close(ops.sum_streams(rig.put(flat), 3, rig.put(weights)), np.einsum("ts,tsw->tw", weights, streams))
    dots = ops.dot_streams(rig.put(flat), rig.put(other.reshape(5, -1)), 3, 0.1)
    assert_close(dots, 0.1 * (streams * other).sum(-1))
    for given, mixed in ((None, streams), (rig.put(mixing.reshape(5, -1)), mixing.mT @ streams)):
        y = rig.put(flat)
        ops.add_to_streams(y, rig.put(x), rig.put(weights), given)
        assert_close(y, (mixed + weights[..., None] * x[:, None]).reshape(5, -1))


@each_cpu_and_gpu
@pytest.mark.parametrize("iterations", [1, 20])
def test_hyper_weights(rig, iterations):
    logits = normal(rig, 4, 15)
    base = normal(rig, 15)
    scale = normal(rig, 3)
    eps = 1e-2
    scaled = logits * scale.repeat([3, 3, 9]) + base
    expected = np.exp(scaled[:, 6:]).reshape(4, 3, 3)
    expected = expected / expected.sum(2, keepdims=True) + eps
    for axis in [1, *[2, 1] * (iterations - 1)]:
        expected /= expected.sum(axis, keepdims=True) + eps

    pre, post, mixing = ops.hyper_weights(
        rig.put(logits), rig.put(base), rig.put(scale), streams=3, iterations=iterations, eps=eps
    )
    assert_close(pre, sigmoid(scaled[:, :3]) + eps)
    assert_close(post, 2 * sigmoid(scaled[:, 3:6]))
    assert_close(mixing, expected.reshape(4, 9))
    head = ops.hyper_head_weights(rig.put(logits[:, :3]), rig.put(base[:3]), rig.put(scale[:1]), eps=eps)
    assert_close(head, sigmoid(scaled[:, :3]) + eps)


def weights_by_expert(routing, shape):
    found = np.zeros(shape)
    for expert, _ in routing.loads:
        tokens, weights = routing.choices(expert)
        found[tokens, expert] = weights
    return found


@each_cpu_and_gpu
@pytest.mark.parametrize("scoring", ops.Scoring)
@pytest.mark.parametrize("choice", ["best", "grouped", "given"])
def test_routers(rig, scoring, choice):
    logits = 2 * normal(rig, 30, 12)
    bias = normal(rig, 12) / 4
    expert_scales = normal(rig, 12)
    scores = {
        "softmax": np.exp(logits) / np.exp(logits).sum(1, keepdims=True),
        "sigmoid": sigmoid(logits),
        "sqrt_softplus": np.sqrt(np.logaddexp(0, logits)),
    }[scoring.name]
    ranked = scores if scoring.name == "softmax" else scores + bias
    if choice == "grouped":
        strengths = np.sort(ranked.reshape(30, 4, 3))[..., 1:].sum(-1)
        ranked = np.where((strengths >= np.sort(strengths)[:, 2:3]).repeat(3, 1), ranked, -np.inf)
    experts = (normal(rig, 30, 12) if choice == "given" else -ranked).argsort()[:, :3]
    chosen = np.zeros_like(scores)
    np.put_along_axis(chosen, experts, np.take_along_axis(scores, experts, 1), 1)

    for renormalize in (False, True):
        router = ops.Router(3, renormalize, scoring, 1.5, groups=4, top_groups=2 if choice == "grouped" else 4)
        given = rig.put(experts) if choice == "given" else None
        routing = ops.Routing(
            router, rig.put(logits), rig.put(bias), expert_scales=rig.put(expert_scales), experts=given
        )
        expected = 1.5 * chosen * expert_scales / (chosen.sum(1, keepdims=True) if renormalize else 1)
        np.testing.assert_allclose(weights_by_expert(routing, logits.shape), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["portable"])
@pytest.mark.parametrize("expert", [-1, 4, np.nan])
def test_a_given_expert_must_exist(rig, expert):
    with pytest.raises(ValueError, match="an expert that is not there"):
        ops.Routing(ops.Router(1, True), rig.put(np.zeros(4)), experts=rig.put([expert])).ranked()


@each_cpu_and_gpu
def test_experts_with_no_gate_and_a_grouped_linear(rig):
    with gpu_cases.stored("float32", up=(16, 32), down=(32, 16)) as (folder, values):
        up = [rig.slices(folder, "up", 16, 32, 32)]
        down = [rig.slices(folder, "down", 32, 16, 32)]
    x = normal(rig, 3, 32)
    inner = np.maximum(x @ values["up"][0].T + values["up"][1], 0) ** 2
    expected = inner @ values["down"][0].T + values["down"][1]

    how = ops.Gate(ops.GateKind.relu2, gated=False)
    routing = ops.Routing(ops.Router(1, True), rig.put(np.zeros((3, 1)), decode=True))
    waves = ops.MoeOp(rig.put(x, decode=True), routing, 16, how, False)
    waves.down(waves.up([0], 3, [up]), [down])
    assert_close(waves.combine(), expected, 1e-4)
    if fused := rig.backend.fused_moe(up, down, how, False):
        assert_close(ops.ExpertBank(fused, 16, how.projections)(rig.put(x, decode=True), routing), expected, 1e-4)

    by_group = np.einsum("tgi,goi->tgo", x.reshape(3, 2, 16), values["down"][0].reshape(2, 16, 16))
    assert_close(ops.grouped_linear(rig.put(x), 2, 32, down[0][0]), by_group.reshape(3, 32), 1e-4)


@each_cpu_and_gpu
@pytest.mark.parametrize("decode", [False, True])
def test_fp8_with_powers_of_two_for_scales(rig, decode):
    codes = rig.random.integers(0, 127, (5, 256), np.uint8)
    exponents = rig.random.integers(115, 122, (5, 2), np.uint8)
    values = codes.view(ml_dtypes.float8_e4m3fn).astype(float) * 2.0 ** (exponents.repeat(128, 1) - 127.0)
    (weight,) = rig.pack((5, 256, {"data": ("e4m3", codes), "scales": ("e8m0", exponents)}), group=128)
    x = rig.random.integers(-8, 8, (3, 256))
    out = rig.put(np.zeros((3, 5)), decode)
    ops.linear(rig.put(x, decode), 5, [[[weight]]], into=out)
    assert_close(out, x @ values.T, 1e-4)
    row = rig.put(np.zeros(256))
    ops.dequantize_rows(weight, [4], row, [0])
    assert_close(row, values[4:], 0)


def test_an_ngram_stops_at_the_end_of_a_text():
    tokens = np.random.default_rng(0).integers(0, 5, 60).tolist()
    multipliers = [2**60 + 1, 2**59 + 7, 12345]
    table = {"multipliers": multipliers, "sizes": [101, 103, 107, 109], "offsets": [0, 101, 204, 311], "eos": 3}
    expected = []
    previous = [3, 3]
    for token in tokens:
        pair = token * multipliers[0] ^ previous[0] * multipliers[1]
        triple = pair ^ previous[1] * multipliers[2]
        expected.append([pair % 101, 101 + pair % 103, 204 + triple % 107, 311 + triple % 109])
        previous = [3, 3] if token == 3 else [token, previous[0]]

    preceding = [tokens[:position][::-1] for position in range(len(tokens))]
    assert ops.ngram_rows(tokens, preceding, **table).tolist() == expected
