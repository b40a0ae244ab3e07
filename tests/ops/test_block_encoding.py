"""Properties of the encoders of GGUF's types, on every instruction set that this CPU runs. `gguf` is the oracle."""

import tracemalloc
from functools import cache

import gguf
import numpy as np
import pytest
from kernel_cases import MACHINES, each_isa

from tightfit.ops.block_encoding import ENCODABLE_TYPES, encode_blocks
from tightfit.ops.linalg import LinearAlgebra

COLUMNS = 512
QUANTIZED = [type for type, shape in ENCODABLE_TYPES.items() if shape.block_weights > 1]
FASTEST = LinearAlgebra(next(iter(MACHINES.values()))[0])
each_type = pytest.mark.parametrize("type", ENCODABLE_TYPES)
each_quantized_type = pytest.mark.parametrize("type", QUANTIZED)


def normal(rows, columns=COLUMNS, seed=0):
    return 0.02 * np.random.default_rng(seed).standard_normal((rows, columns), np.float32)


def decoded(blocks, type):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[type])


@cache
def hessian():
    """Returns one whose columns are correlated, and differ in size."""
    x = normal(1024, 64, seed=1) @ normal(64, seed=2) * 25 + normal(1024, seed=3)
    x *= np.exp(20 * normal(1, seed=4))
    return x.T @ x


@cache
def feedback(nested):
    """Returns the Hessian's factor, for a random order of those that keep these runs together."""
    rng = np.random.default_rng(5)
    order = np.arange(COLUMNS, dtype=np.int32)
    for outer, inner in zip((COLUMNS, *nested), (*nested, 1), strict=True):
        order = np.stack([rng.permutation(run) for run in order.reshape(-1, outer // inner, inner)]).ravel()
    factor = np.ascontiguousarray(hessian()[order][:, order])
    assert FASTEST.factor(factor)
    return {"factor": factor, "order": order}


def encode(weights, type, *, algebra=FASTEST, gptq=False, thorough=True):
    """Returns the blocks and the errors, having checked that `gguf` decodes the one to just the other."""
    errors = weights.copy()
    options = feedback(ENCODABLE_TYPES[type].nested) if gptq else {}
    blocks = encode_blocks(algebra, errors, type, thorough=thorough, **options)
    assert np.isfinite(errors).all()
    np.testing.assert_array_equal(errors, weights - decoded(blocks, type))
    return blocks, errors


def loss(errors, h=None):
    return FASTEST.quadratic(errors, h)


@each_isa
@each_type
def test_bytes_depend_on_neither_threads_nor_batching(name, type):
    one, three = (LinearAlgebra(machine) for machine in MACHINES[name])
    weights = normal(70)
    blocks, errors = encode(weights, type, algebra=three, gptq=True, thorough=False)
    part, _ = encode(weights[61:66], type, algebra=one, gptq=True, thorough=False)
    np.testing.assert_array_equal(part, blocks[61:66])
    _, fastest = encode(weights, type, gptq=True, thorough=False)
    assert loss(errors, hessian()) == pytest.approx(loss(fastest, hessian()), rel=0.05)


@each_quantized_type
def test_feedback_and_a_thorough_search_each_lower_the_loss(type):
    weights = normal(32)
    rounded, quick, thorough = (
        loss(encode(weights, type, gptq=gptq, thorough=thorough)[1], hessian())
        for gptq, thorough in ((False, True), (True, False), (True, True))
    )
    assert thorough < quick < 0.5 * rounded


# The squared error of llama.cpp's quantizers (b9222) on `normal(64)`, over that of the weights. The IQ2 types, which
# need an importance matrix, had one of ones.
LLAMA_CPP_ERRORS = {
    "Q8_0": 2.85e-05,
    "Q4_0": 0.00738,
    "Q4_1": 0.0061,
    "Q5_0": 0.00183,
    "Q5_1": 0.00143,
    "Q2_K": 0.0887,
    "Q3_K": 0.0226,
    "Q4_K": 0.00509,
    "Q5_K": 0.00129,
    "Q6_K": 0.000313,
    "IQ4_NL": 0.00577,
    "IQ4_XS": 0.00587,
    "IQ3_S": 0.0279,
    "IQ3_XXS": 0.046,
    "IQ2_S": 0.0624,
    "IQ2_XS": 0.0898,
    "IQ2_XXS": 0.117,
}


@each_quantized_type
def test_rounding_is_closer_than_llama_cpp(type):
    weights = normal(64)
    assert loss(encode(weights, type)[1]) < LLAMA_CPP_ERRORS[type] * loss(weights)


@each_isa
@each_type
@pytest.mark.parametrize("gptq", [False, True])
def test_extreme_rows_are_encoded_sanely(name, type, gptq):
    usual = normal(1)[0]
    rows = {
        "zero": np.zeros(COLUMNS),
        "denormal": usual * 1e-38,
        "positive constant": np.full(COLUMNS, 0.3),
        "negative constant": np.full(COLUMNS, -0.3),
        "small": usual * 1e-3,
        "large": usual * 1e5,
        "huge": usual * 1e30,
        "largest": np.sign(usual) * np.finfo(np.float32).max,
        "usual": usual,
    }
    weights = np.array(list(rows.values()), np.float32)
    blocks, errors = encode(weights, type, algebra=LinearAlgebra(MACHINES[name][0]), gptq=gptq, thorough=gptq)
    squares = dict(zip(rows, (errors.astype(float) ** 2).sum(axis=1), strict=True))
    signals = dict(zip(rows, (weights.astype(float) ** 2).sum(axis=1), strict=True))
    assert not decoded(blocks, type)[0].any()
    for row in ("denormal", "huge", "largest"):
        assert squares[row] <= 1.001 * signals[row], row
    for row in ("positive constant", "negative constant", "small", "large", "usual"):
        assert squares[row] < 0.4 * signals[row], row


@each_type
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_weight_that_is_not_finite_is_refused(type, bad):
    weights = normal(3)
    weights[2, 300] = bad
    assert encode_blocks(FASTEST, weights, type) is None


@pytest.mark.parametrize("type", ["F32", "F16", "BF16"])
def test_floats_are_rounded_as_gguf_rounds_them(type):
    weights = normal(300, 100)
    expected = gguf.quantize(weights, gguf.GGMLQuantizationType[type])
    np.testing.assert_array_equal(encode(weights, type)[0], expected.view(np.uint8))


def test_q8_0_never_has_the_code_that_cannot_be_negated():
    blocks, _ = encode(normal(64), "Q8_0", gptq=True)
    assert blocks.reshape(-1, 34)[:, 2:].view(np.int8).min() == -127


@each_quantized_type
def test_an_order_that_splits_a_run_is_refused(type):
    for run in ENCODABLE_TYPES[type].nested:
        order = np.arange(COLUMNS, dtype=np.int32)
        order[[0, run]] = run, 0
        with pytest.raises(ValueError, match="keep groups together"):
            encode_blocks(FASTEST, normal(1), type, order=order)


def test_a_row_that_ends_within_a_block_is_refused():
    with pytest.raises(ValueError, match="whole number of blocks"):
        encode_blocks(FASTEST, normal(4, 576), "Q4_K")


@each_type
def test_encoding_takes_no_more_than_it_declares(type):
    weights = normal(1024)
    encode_blocks(FASTEST, normal(1), type)  # builds the type's index, if it has one
    tracemalloc.start()
    encode_blocks(FASTEST, weights, type, thorough=False)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.25 * weights.nbytes
