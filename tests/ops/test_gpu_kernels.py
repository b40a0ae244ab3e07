"""Each Triton kernel, and its twin in plain torch, against the CPU. Without a GPU, Triton's interpreter runs them."""

import os
import subprocess
import sys
from contextlib import closing

import gpu_cases as cases
import numpy as np
import packers
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tightfit.ops.gpu.torch_backend import TorchBackend

pytest.importorskip("triton")
from tightfit.ops.gpu.kernels.gguf_blocks import BLOCK_LOADERS
from tightfit.ops.gpu.triton_backend import TritonBackend

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("own_cores"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

DEVICE = "cuda" if torch.cuda.is_available() else "stand-in"
each_backend = pytest.mark.parametrize("kind", [TorchBackend, TritonBackend], ids=["plain", "triton"])


def run(kind, case, *arguments):
    with closing(cases.Rig(kind, DEVICE)) as rig:
        return case(rig, *arguments)


def check_product(kind, format, *shape):
    found, expected = run(kind, cases.product, format, *shape)
    narrow = DEVICE == "cuda" and kind is TritonBackend  # whose prefill is in bfloat16
    np.testing.assert_allclose(found, expected, rtol=0, atol=np.abs(expected).max() * (1e-2 if narrow else 1e-4))


@each_backend
@pytest.mark.parametrize("format", [*sorted(packers.FORMATS.keys() - {"mixed"}), "bfloat16", "float16", "float32"])
def test_products(kind, format):
    check_product(kind, format, 24, 256, 16, (False, True, False))


@each_backend
@settings(max_examples=8)
@given(
    st.sampled_from(["zero-points", "fp8-block", "mxfp4", "bfloat16"]),
    st.integers(1, 70),
    st.integers(1, 12),
    st.integers(8, 70),
    st.integers(0, 70),
)
def test_products_of_any_shape_in_any_pieces(kind, format, rows, groups, piece_rows, prompt):
    columns = 96 * groups - (rows if format in ("fp8-block", "bfloat16") and prompt % 2 else 0)
    check_product(kind, format, rows, columns, piece_rows, [False] * prompt + [True])


@each_backend
def test_rowwise(kind):
    np.testing.assert_allclose(run(kind, cases.rowwise), run(None, cases.rowwise), atol=2e-5)


@each_backend
@pytest.mark.parametrize("router", cases.ROUTERS)
@pytest.mark.parametrize("decode", [[True] * 2, [False] * 5 + [True]], ids=["decode", "mixed"])
def test_experts(kind, router, decode):
    found, expected = (run(each, cases.mixture, router, decode) for each in (kind, None))
    np.testing.assert_allclose(found, expected, atol=2e-5)


@each_backend
@pytest.mark.parametrize(
    ("heads", "codec", "length"),
    [
        ("plain", "exact", 70),
        ("plain", "affine4/affine3", 260),
        ("window", "exact/symmetric2", 260),
        ("capped", "exact", 5),
        ("wide", "exact", 5),
        ("llama", "exact", 5),
        ("latent", "int8", 257),
    ],
)
def test_attention(kind, heads, codec, length):
    found, expected = (run(each, cases.attention, heads, codec, length) for each in (kind, None))
    np.testing.assert_allclose(found, expected, atol=4e-3)


@pytest.mark.parametrize(("third", "capability"), [(0, 80), (1, 90), (2, 120)])
def test_each_kernel_compiles(third, capability):
    """To save time, each GGUF type is compiled for only one of the GPUs."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, cases.__file__, str(capability), *list(BLOCK_LOADERS)[third::3]]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    names, shared = zip(*map(str.split, done.stdout.splitlines()), strict=True)
    products, attention = {"prepare", "matmul_decode", "matmul_prefill"}, {"rotate_and_append", "attend", "merge"}
    experts = {"route", "assign_slots", "fetch_experts", "combine"}
    assert set(names) == {*products, *attention, *experts, "rms_norm", "add", "gate"}
    assert max(map(int, shared)) <= 99 * 1024  # what an RTX 30 or 40 has
