"""A captured decode step must never skip an operation: each is either replayed, or makes the capture fail."""

from contextlib import closing

import gpu_cases
import numpy as np
import pytest
import torch

from tightfit import ops
from tightfit.ops.gpu.torch_backend import TorchBackend

pytest.importorskip("triton")
from tightfit.ops.gpu.triton_backend import TritonBackend

pytestmark = [pytest.mark.usefixtures("own_cores"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

DEVICE = "cuda" if torch.cuda.is_available() else "stand-in"
BACKENDS = {"cpu": None, "torch": TorchBackend, "triton": TritonBackend}
TOKENS = 2
WIDTH = 24
DECODE = [True] * TOKENS

# Each takes activations `x` and `other` [TOKENS, WIDTH], and `vector` [1, WIDTH].
REPLAYED = {
    "scale": lambda x, other, vector: ops.scale(x, 0.3),
    "add": lambda x, other, vector: ops.add(x, other, 0.3),
    "add_gated": lambda x, other, vector: ops.add_gated(x, other, ops.columns(other, 0, 1)),
    "norm_in_place": lambda x, other, vector: ops.norm_in_place(x, vector, 1e-6),
    "gate": lambda x, other, vector: ops.gate(x, ops.Gate(ops.GateKind.silu)),
    "activate": lambda x, other, vector: ops.activate(x, ops.GateKind.relu2),
    "add a vector": lambda x, other, vector: ops.add(x, vector),
    "copy": lambda x, other, vector: ops.copy(x, other),
    "multiply": lambda x, other, vector: ops.multiply(x, vector),
    "softmax": lambda x, other, vector: ops.softmax(x),
    "soft_cap": lambda x, other, vector: ops.soft_cap(x, 0.5),
    "norm with no weight": lambda x, other, vector: ops.norm_in_place(x, None, 1e-6, group=8),
    "layer_norm": lambda x, other, vector: ops.layer_norm_in_place(x, vector, vector, 1e-6),
    "add_to_streams": lambda x, other, vector: ops.add_to_streams(
        x, ops.sum_streams(x, 3), ops.dot_streams(x, other, 3)
    ),
    "hyper_weights": lambda x, other, vector: ops.hyper_weights(
        x, vector, ops.columns(vector, 0, 3), streams=4, iterations=2, eps=1e-6
    ),
}
NOT_REPLAYED = {
    "start": lambda x, other, vector: ops.start(x.backend, WIDTH, DECODE, np.ones((TOKENS, WIDTH), np.float32)),
    "fill": lambda x, other, vector: ops.fill(x, 0, np.ones(WIDTH, np.float32)),
    "select": lambda x, other, vector: ops.select(x, [1], DECODE),
    "export": lambda x, other, vector: ops.export(x),
    "attend_all": lambda x, other, vector: ops.attend_all(x, other, other, heads=2, scale=1),
}


@pytest.fixture
def rig(backend):
    with closing(gpu_cases.Rig(BACKENDS[backend], DEVICE)) as rig:
        yield rig


def inputs(rig):
    return rig.normal(DECODE, WIDTH), rig.normal(DECODE, WIDTH), rig.normal([True], WIDTH)


def capture(backend, work):
    """Runs `work`, and returns what replays it, or None."""
    return backend.capture(work, 1) if backend.captures_graphs else backend.record(work)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("factor", [0.3, 1 / 6, 12, 1152**0.5, 1e-40])
def test_scale_is_one_float32_multiplication(rig, factor):
    """For a view of some columns, whose rows are far apart, and for logits in the caller's array."""
    x = rig.normal(DECODE, WIDTH)
    logits = ops.export(x)
    expected = logits * np.float32(factor)
    expected_in_x = logits.copy()
    expected_in_x[:, 3:20] = expected[:, 3:20]

    ops.scale(ops.columns(x, 3, 17), factor)
    ops.scale(ops.Activation(rig.backend, logits), factor)
    assert ops.export(x).tobytes() == expected_in_x.tobytes()
    assert logits.tobytes() == expected.tobytes()


@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.parametrize("operation", REPLAYED)
def test_a_replayed_step_includes(rig, operation):
    x, other, vector = inputs(rig)
    before = ops.export(x)
    replay = capture(rig.backend, lambda: REPLAYED[operation](x, other, vector))
    after = ops.export(x)
    assert not np.array_equal(before, after)

    for token, row in enumerate(before):
        ops.fill(x, token, row)
    replay(1)
    assert ops.export(x).tobytes() == after.tobytes()


@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.parametrize("operation", NOT_REPLAYED)
def test_a_step_is_not_captured_if_a_replay_would_skip(rig, operation):
    x, other, vector = inputs(rig)
    assert capture(rig.backend, lambda: NOT_REPLAYED[operation](x, other, vector)) is None
