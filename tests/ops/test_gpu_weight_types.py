"""GGUF's block types, MLX's widths and NVFP4 on the GPU back end. The `gguf` package is the oracle for blocks."""

from contextlib import closing
from dataclasses import replace

import gguf
import gpu_cases as cases
import numpy as np
import pytest
import tiny
import torch
from call_counting import counting
from gguf_files import Blocks, decode_blocks, write_gguf
from gpu_models import CUDA, DEVICE, logits, on_gpu, peak_bytes

from tightfit import ops
from tightfit.formats.gguf import BLOCK_TYPES
from tightfit.ops._native import HeadMatmul
from tightfit.ops.device import WORKSPACE
from tightfit.ops.gpu.arena import BLOCK_FLOATS
from tightfit.ops.gpu.torch_matmul import TorchMatmul

pytest.importorskip("triton")
from triton.runtime.interpreter import InterpreterBuilder

from tightfit.memory.offloaded_experts import OffloadedExperts
from tightfit.ops.gpu.kernels.gguf_blocks import BLOCK_LOADERS
from tightfit.ops.gpu.matmul_launcher import has_kernel
from tightfit.ops.gpu.triton_backend import TritonBackend

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("own_cores"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


@pytest.fixture
def rig(monkeypatch):
    """The Triton back end. The interpreter is made to refuse a load that is not aligned, as a GPU does."""
    load = InterpreterBuilder.create_masked_load

    def aligned_load(self, pointers, *arguments, **options):
        assert not (pointers.data % (pointers.get_element_ty().primitive_bitwidth // 8)).any()
        return load(self, pointers, *arguments, **options)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", aligned_load)
    with closing(cases.Rig(TritonBackend, DEVICE)) as rig:
        yield rig


def embedding_rows(rig, slice, rows):
    out = rig.normal([False] * len(rows), slice.layout.weight_type.columns)
    ops.dequantize_rows(slice, rows, out, range(len(rows)))
    return ops.export(out)


def assert_same_product(found, expected, decode):
    """On a GPU, the kernels' prefill is in bfloat16."""
    for found_row, expected_row, is_decode in zip(found, expected, decode, strict=True):
        tolerance = 1e-2 if CUDA and not is_decode else 1e-4
        np.testing.assert_allclose(found_row, expected_row, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("type", BLOCK_TYPES)
def test_any_bytes_decode_exactly_as_in_the_gguf_package(type, rig):
    block = BLOCK_TYPES[type]
    for rows, blocks in [(700, 3), (1, 1)]:
        data = rig.random.integers(0, 256, (rows, blocks * block.bytes), np.uint8)
        (slice,) = rig.pack((rows, blocks * block.weights, {"data": (type, data)}))
        order = rig.random.permutation(rows).tolist()
        np.testing.assert_array_equal(embedding_rows(rig, slice, order), decode_blocks(type, data)[order])


@pytest.mark.parametrize("type", BLOCK_LOADERS)
def test_the_kernels_multiply_by_blocks(type, rig, monkeypatch):
    """With an odd number of blocks in a row, rows begin at every alignment, and the last step is partial."""
    monkeypatch.delattr(TorchMatmul, "matmul")
    columns = 768 if BLOCK_TYPES[type].weights == 256 else 160
    decode = [False, True, False]
    assert_same_product(*cases.block_product(rig, [type], columns=columns, decode=decode), decode)


def test_kernels_and_eager_torch_share_a_linear(rig, monkeypatch):
    """A type without a kernel does not take its neighbours with it. Tables of odd sizes leave the others aligned."""
    eager_types, matmul = [], TorchMatmul.matmul

    def recording(self, x, sources, slice, *arguments):
        eager_types.append(slice.layout.weight_type.type)
        matmul(self, x, sources, slice, *arguments)

    monkeypatch.setattr(TorchMatmul, "matmul", recording)
    types = ["q6_k", "iq2_s", "q4_k", "q6_k", "q3_k"]
    assert_same_product(*cases.block_product(rig, types, rows=3, columns=256, decode=[True]), [True])
    assert eager_types == ["iq2_s", "q3_k"]


def test_a_pack_aligns_each_table_as_far_as_its_blocks_are(rig):
    weights = [
        (1, block.weights, {"data": (type, np.zeros(block.bytes, np.uint8))}) for type, block in BLOCK_TYPES.items()
    ]
    for slice, block in zip(rig.pack(*weights), BLOCK_TYPES.values(), strict=True):
        assert slice.offset_of("data") % np.gcd(block.bytes, 16) == 0


def test_a_recorded_step_replays_every_type(rig):
    """On a GPU this is a CUDA graph, which fails if a decoder uploads something or waits."""
    data = {type: cases.random_blocks(rig.random, type, 2, 256) for type in BLOCK_TYPES.keys() - BLOCK_LOADERS.keys()}
    slices = rig.pack(*[(2, 256, {"data": each}) for each in sorted(data.items())])
    x, outs = rig.normal([True], 256), []
    graph = rig.backend.capture(lambda: outs.append(ops.linear(x, 2 * len(data), [[slices]])), pages=1)
    x.array.mul_(-2)
    graph(0)
    matrix = np.vstack([decode_blocks(*each) for each in sorted(data.items())])
    assert_same_product(ops.export(outs[0]), ops.export(x) @ matrix.T, [True])


@pytest.mark.parametrize("transposed", [False, True])
def test_latent_attention_multiplies_by_each_heads_blocks(transposed, rig):
    data = cases.random_blocks(rig.random, "q5_1", 3 * 8, 64)
    (slice,) = rig.pack((3 * 8, 64, {"data": ("q5_1", data)}))
    matrices = decode_blocks("q5_1", data).reshape(3, 8, 64)[:, 2:7]
    if not transposed:
        matrices = matrices.transpose(0, 2, 1)
    _, inputs, outputs = matrices.shape
    shape = HeadMatmul(3, inputs, outputs, 2, 8, transposed)  # rows 2 to 6 of each head's 8
    x, out = rig.normal([True] * 2, 3 * inputs), rig.normal([True] * 2, 3 * outputs)
    rig.backend.matmul_by_head(x, shape, slice, out)
    expected = np.einsum("thi,hio->tho", ops.export(x).reshape(2, 3, -1), matrices)
    np.testing.assert_allclose(ops.export(out), expected.reshape(2, -1), atol=1e-5)


@pytest.mark.parametrize("bits", [2, 3, 5, 6])
def test_mlx_widths_decode_exactly(bits, rig):
    codes = rig.random.integers(0, 1 << bits, (5, 128), np.uint8)
    stream = np.unpackbits(codes[..., None], axis=2, count=bits, bitorder="little").reshape(5, -1)
    scales, biases = rig.random.standard_normal((2, 5, 2)).astype(np.float16)
    data = np.packbits(stream, axis=1, bitorder="little")
    tables = {"data": (f"u{bits}", data), "scales": ("f16", scales), "biases": ("f16", biases)}
    (slice,) = rig.pack((5, 128, tables), group=64)
    expected = codes.astype(np.float32) * scales.repeat(64, 1) + biases.repeat(64, 1)
    np.testing.assert_array_equal(embedding_rows(rig, slice, range(5)), expected)
    assert not has_kernel(slice)


@pytest.mark.parametrize(("role", "apply"), [("global_scale", np.multiply), ("global_divisor", np.divide)])
def test_safetensors_nvfp4_decodes_exactly(role, apply, rig):
    codes = rig.random.integers(0, 16, (5, 96), np.uint8)
    scales = rig.random.integers(0, 127, (5, 6), np.uint8)
    factor = np.float32([0.37])
    data = codes[:, ::2] | codes[:, 1::2] << 4
    (slice,) = rig.pack(
        (5, 96, {"data": ("e2m1_by_16", data), "scales": ("e4m3", scales), role: ("f32", factor)}), group=16
    )
    by_group = apply(torch.from_numpy(scales).view(torch.float8_e4m3fn).float().numpy(), factor)
    expected = np.float32(gguf.quants.MXFP4.kvalues)[codes] / 2 * by_group.repeat(16, 1)
    np.testing.assert_array_equal(embedding_rows(rig, slice, range(5)), expected)
    assert not has_kernel(slice)


@pytest.mark.parametrize("type", ["nvfp4", "q4_0"])
def test_a_global_scale_multiplies_blocks(type, rig):
    data = cases.random_blocks(rig.random, type, 3, 64)
    slices = rig.pack((3, 64, {"data": (type, data), "global_scale": ("f32", np.float32([0.37]))}))
    x = rig.normal([True], 64)
    expected = 0.37 * ops.export(x) @ decode_blocks(type, data).T
    assert_same_product(ops.export(ops.linear(x, 3, [[slices]])), expected, [True])


def test_each_decoders_temporaries_fit_the_workspace(rig):
    """They grow in step with the weights, so a sixteenth of the largest tile stands for it."""
    rows = BLOCK_FLOATS // 16 // 256
    weights = [
        (rows, 256, {"data": (type, np.zeros((rows * 256 // block.weights, block.bytes), np.uint8))})
        for type, block in BLOCK_TYPES.items()
    ]
    slices, eager = rig.pack(*weights), TorchMatmul(rig.backend.memory)
    every_row = torch.arange(rows, device=rig.backend.device)
    with torch.profiler.profile(profile_memory=True) as profile:
        for slice in slices:
            eager.dequantize(slice, every_row)
    assert 4 * BLOCK_FLOATS < 16 * peak_bytes(profile) < WORKSPACE / 2


def write_moe(folder, width, types):
    """Writes a one-layer MoE of random blocks, and its twin in F32. `types` has the type of each quantized tensor."""
    random, experts = np.random.default_rng(0), 4
    shapes = {"token_embd": (16, width), "output": (16, width), "blk.0.attn_output": (width, 32)}
    shapes |= {f"blk.0.attn_{name}": (32, width) for name in "qkv"}
    shapes |= {f"blk.0.ffn_{name}_exps": (experts, width, width) for name in ("gate", "up", "down")}
    norms = {"output_norm": width, "blk.0.attn_norm": width, "blk.0.ffn_norm": width}
    norms |= {"blk.0.attn_q_norm": 32, "blk.0.attn_k_norm": 32}
    floats = {f"{name}.weight": np.ones(size, np.float32) for name, size in norms.items()}
    floats["blk.0.ffn_gate_inp.weight"] = random.standard_normal((experts, width), np.float32)
    quantized, decoded = dict(floats), dict(floats)
    for name, (*rows, columns) in shapes.items():
        type = types[name.removeprefix("blk.0.")]
        data = cases.random_blocks(random, type, np.prod(rows), columns).reshape(*rows, -1)
        quantized[f"{name}.weight"] = Blocks(type.upper(), data)
        decoded[f"{name}.weight"] = decode_blocks(type, data)

    keys = {"block_count": 1, "context_length": 64, "embedding_length": width, "feed_forward_length": width}
    keys |= {"attention.head_count": 1, "attention.key_length": 32, "attention.layer_norm_rms_epsilon": 1e-5}
    keys |= {"expert_count": experts, "expert_used_count": 2, "expert_feed_forward_length": width}
    metadata = {f"qwen3moe.{key}": value for key, value in keys.items()}
    return (
        write_gguf(folder / "quantized.gguf", "qwen3moe", metadata, quantized),
        write_gguf(folder / "decoded.gguf", "qwen3moe", metadata, decoded),
    )


def test_a_quantized_moe_gives_the_cpus_logits_wherever_its_experts_are(monkeypatch, tmp_path):
    """Its types are mixed, and some have no kernel. The interpreter is too slow for a model as wide as a K-quant."""
    width = 256 if CUDA else 32
    types = {"token_embd": "iq4_nl", "attn_q": "q4_1", "attn_k": "q5_1", "attn_v": "q8_0", "attn_output": "q4_1"}
    types |= {"output": "q5_0", "ffn_gate_exps": "mxfp4", "ffn_up_exps": "q4_0", "ffn_down_exps": "q8_0"}
    if CUDA:
        types |= {"attn_q": "iq2_s", "ffn_gate_exps": "iq4_xs", "ffn_up_exps": "q4_k", "ffn_down_exps": "q6_k"}
    quantized, decoded = write_moe(tmp_path, width, types)
    ids = [3, 14, 1, 5, 9]
    monkeypatch.setattr("tightfit.ops.gpu.discovery.open_backend", TritonBackend)
    captures = counting(monkeypatch, TritonBackend, "capture")

    def run(planner, plan):
        with closing(planner.load_runner(plan)) as stage:
            return logits(stage, ids, 2), stage.store.experts

    on_cpu, planner = tiny.planner(decoded), on_gpu(quantized)
    expected, _ = run(on_cpu, on_cpu.plan(64))
    plan = planner.plan(64)
    resident, _ = run(planner, plan)
    tolerance = 3e-2 if CUDA else 2e-3  # attention is in float16
    np.testing.assert_allclose(resident, expected, rtol=0, atol=tolerance * np.abs(expected).max())

    tight = replace(plan, slots=plan.slots.scaled(2, min_largest=2), host=plan.host._replace(slots=plan.slots))
    offloaded, experts = run(planner, tight)
    assert isinstance(experts, OffloadedExperts) and len(captures) == 2
    np.testing.assert_array_equal(offloaded, resident)
