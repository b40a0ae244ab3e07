"""Every weight format: what it decodes to, what a model in it computes, and what is refused."""

import json
import shutil
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import packers
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import tightfit
from tightfit import ops
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.safetensors import TensorInfo
from tightfit.formats import floats
from tightfit.formats.resolver import WeightResolver
from tightfit.memory import weight_chunks
from tightfit.memory.weight_source import FileWeightSource
from tightfit.ops import _native
from tightfit.platform.arena import Arena
from tightfit.platform.async_reader import AsyncReader
from tightfit.platform.files import Extent, ReadPriority

pytestmark = pytest.mark.usefixtures("own_cores")

TOKENS = tiny.ids(100)
by_method, by_scheme = packers.by_method, packers.by_scheme


def expanded(folder, rows, columns, piece_rows, isa):
    """The module `m`, read in pieces: its rows as the kernels decode them, and its products with a unit matrix."""
    checkpoint, arena = Checkpoint(folder), Arena(1 << 25)
    weight = WeightResolver(checkpoint).matrix("m", rows, columns)
    backend, reader = ops.CpuBackend(arena, ops.Device(isa, 2)), AsyncReader(checkpoint.open_shards(), arena)
    loader = FileWeightSource(
        reader,
        backend,
        arena.allocate(weight_chunks.repack_scratch_bytes(weight.slice_rows(0, rows if weight.unsplittable else 3))),
    )
    piece_bytes, slices = piece_rows * weight_chunks.row_bytes(weight), []
    for piece in weight_chunks.split_weights([weight], piece_bytes):
        assert weight.unsplittable or piece.footprint_bytes <= piece_bytes + weight_chunks.chunk_slack_bytes(weight)
        loading = loader.load(
            [piece.weight], [piece.column], arena.allocate(piece.footprint_bytes).start, ReadPriority.NOW
        )
        loading.wait()
        slices += [(piece, *loading.wait())]  # which must not unpack it twice
    reader.close()
    backend.begin(arena.allocate(1 << 23))
    out = ops.start(backend, columns, [False] * rows)
    for piece, slice in slices:
        ops.dequantize_rows(slice, range(piece.weight.rows), out, range(piece.column, piece.column + piece.weight.rows))
    found = [ops.export(out)]
    for decode in (False, True):
        unit = ops.start(backend, columns, [decode] * columns, np.eye(columns, dtype=np.float32))
        found.append(ops.export(ops.linear(unit, rows, [[[slice for _, slice in slices]]])).T)
    return found


@pytest.mark.parametrize("format", sorted(packers.FORMATS.keys() - {"mixed"}))
@settings(max_examples=6)
@given(st.integers(1, 25), st.integers(1, 5), st.integers(1, 90))
def test_each_format_decodes_to_its_values_in_any_pieces(format, eighths, groups, piece_rows):
    _, packer, config = packers.FORMATS[format]
    torch.manual_seed(piece_rows)
    fp8 = format.startswith("fp8")
    rows = 8 * eighths + (0 if format.startswith(("gptq", "awq")) else piece_rows % 8)
    columns = 128 * groups - (piece_rows if fp8 else 64 * (piece_rows % 2) * (format != "stacked-int4"))
    tensors, values = packer(torch.randn(rows, columns))
    with TemporaryDirectory() as folder:
        save_file({f"m.{kind}": value.contiguous() for kind, value in tensors.items()}, f"{folder}/model.safetensors")
        Path(folder, "config.json").write_text(json.dumps(config))
        for isa in _native.instruction_sets():
            decoded, *products = expanded(folder, rows, columns, piece_rows, isa)
            np.testing.assert_allclose(decoded, values, rtol=0, atol=1e-6 * format.startswith(("mlx", "nvfp4")))
            for product in products:
                np.testing.assert_allclose(product, values, rtol=0, atol=2e-6 * values.abs().max())


@pytest.mark.parametrize("bits", [2, 3, 5, 6])
def test_each_of_mlxs_widths_decodes_to_its_values(bits, isa, tmp_path):
    torch.manual_seed(bits)
    tensors, values = packers.mlx(torch.randn(19, 192), bits)
    save_file({f"m.{kind}": value for kind, value in tensors.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(packers.by_mlx(bits=bits, group_size=64)))
    for found in expanded(tmp_path, 19, 192, 7, isa):
        np.testing.assert_allclose(found, values, rtol=0, atol=1e-5)


@pytest.mark.parametrize("format", packers.FORMATS)
def test_a_model_matches_transformers_on_its_decoded_weights(format, checkpoints):
    folder = checkpoints(packers.FORMATS[format][0], format)
    reference = tiny.oracle_logits(tiny.oracle(folder.with_name(f"{folder.name}-decoded")), TOKENS)
    assert np.median(tiny.kl(reference, tiny.logits(folder, TOKENS))) < (1e-5 if "fp8" in format else 2e-3)


@pytest.mark.parametrize(
    ("family", "group", "bits", "mode"),
    [
        *((family, 32, 4, "affine") for family in ("deepseek_v3", "gemma3", "gpt_oss", "granitemoe", "mixtral")),
        ("qwen3_5_moe", 32, 3, "affine"),
        ("deepseek_v3", 16, 4, "nvfp4"),
    ],
)
def test_the_layouts_that_mlx_lm_writes(family, group, bits, mode, tmp_path):
    """It renames, stacks and splits tensors, and adds the 1 to Qwen3.5's norms."""
    import mlx.core as mx
    from mlx_lm import utils

    model, config = utils.load_model(packers.as_published(family, tmp_path))
    model, config = utils.quantize_model(model, config, group, bits, mode)
    utils.save_model(tmp_path / "mlx", model)
    utils.save_config(config, tmp_path / "mlx/config.json")
    reference = np.array(packers.save_mlx_decoded(tmp_path / "mlx", tmp_path / "decoded")(mx.array([TOKENS[:40]]))[0])
    assert np.median(tiny.kl(reference, tiny.logits(tmp_path / "decoded", TOKENS[:40]))) < 1e-5
    assert np.median(tiny.kl(reference, tiny.logits(tmp_path / "mlx", TOKENS[:40]))) < 2e-3


def test_fused_stacks_of_plain_floats(tmp_path):
    source = tiny.save(tmp_path / "source", "qwen3_5_moe_text", torch.float32)
    tiny.oracle(source).save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "stacked/model.safetensors")
    assert np.array_equal(tiny.logits(tmp_path / "stacked", TOKENS), tiny.logits(source, TOKENS))


def test_gptq_settings_may_be_in_their_own_file(checkpoints, tmp_path):
    original = checkpoints("deepseek_v3", "gptq-v2")
    folder = shutil.copytree(original, tmp_path / "copy")
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "checkpoint_format": "gptq_v2"}))
    tiny.edit_json(folder / "config.json", quantization_config=None)
    assert np.array_equal(tiny.logits(folder, TOKENS), tiny.logits(original, TOKENS))


def test_gptq_settings_may_be_split_over_both_files(checkpoints, tmp_path):
    original = checkpoints("deepseek_v3", "gptq-v2")
    folder = shutil.copytree(original, tmp_path / "copy")
    (folder / "quantize_config.json").write_text(json.dumps({"checkpoint_format": "gptq_v2"}))
    tiny.edit_json(folder / "config.json", **by_method("gptq", bits=4))
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-64g.safetensors")
    assert np.array_equal(tiny.logits(folder, TOKENS), tiny.logits(original, TOKENS))


@pytest.mark.parametrize("version", [1, 2])
def test_a_symmetric_gptq_zero_is_the_middle_however_it_is_stored(version, tmp_path):
    tensors, values = packers.gptq(torch.randn(16, 128), version=version, symmetric=True)
    save_file({f"m.{kind}": value.contiguous() for kind, value in tensors.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(by_method("gptq", sym=True, dynamic={"-:.*attn.*": {}})))
    assert np.array_equal(expanded(tmp_path, 16, 128, 16, "portable")[0], values)


def by_auto_round(packing="auto_round:auto_gptq", **settings):
    return by_method("auto-round", **{"bits": 4, "group_size": 64, "sym": False, "packing_format": packing} | settings)


OTHER_GROUP = {"m": {"group_size": 32}, "gate": {"bits": 16, "data_type": "fp"}}


@pytest.mark.parametrize(
    ("packer", "config"),
    [
        (packers.fp8, by_method("modelopt", quant_algo="FP8")),
        (packers.fp8, {"quantization_config": {"producer": {"name": "modelopt"}, "quant_algo": "FP8"}}),
        (packers.fp8, by_method("fp8", fmt="float8_e4m3fn", weight_block_size=[128, 128])),
        (partial(packers.fp8, kind="scale"), by_method("fp8", weight_block_size=[128, 128])),
        (packers.awq, by_method("awq_marlin", bits=4, group_size=64, version="gemm")),
        (packers.gptq, by_auto_round()),
        (partial(packers.gptq, symmetric=True), by_auto_round(None, sym=True)),
        (partial(packers.gptq, version=2), by_auto_round("auto_round")),
        (partial(packers.gptq, bits=8), by_auto_round(sym=True, extra_config={"m": {"bits": 8, "sym": False}})),
        (partial(packers.gptq, group=32), by_auto_round(extra_config=OTHER_GROUP)),
        (partial(packers.awq, group=32), by_auto_round("auto_round:auto_awq", extra_config=OTHER_GROUP)),
    ],
)
def test_other_writers_settings_for_the_same_tensors(packer, config, tmp_path):
    torch.manual_seed(0)
    tensors, values = packer(torch.randn(16, 256))
    save_file({f"m.{kind}": value.contiguous() for kind, value in tensors.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    np.testing.assert_array_equal(expanded(tmp_path, 16, 256, 16, "portable")[0], values)


@pytest.mark.parametrize(
    "config",
    [
        None,  # the settings are only in hf_quant_config.json
        {"quant_library": "modelopt", "quant_algo": "NVFP4"},
        {"producer": {"name": "modelopt"}, "quant_algo": "NVFP4"},
        {"quant_method": "modelopt", "quantization": {"quant_algo": "W4A16_NVFP4"}},
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": {"m": {"quant_algo": "FP8"}}},
    ],
)
def test_nvfp4_under_each_of_nvidias_configs(config, tmp_path):
    tensors, values = packers.modelopt_nvfp4(torch.randn(16, 96))
    save_file({f"m.{kind}": value for kind, value in tensors.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    np.testing.assert_allclose(expanded(tmp_path, 16, 96, 16, "portable")[0], values, rtol=1e-6)


@pytest.mark.parametrize("format", ["mlx-widths", "nvfp4-stacked"])
def test_these_formats_are_not_quantized_again(format, checkpoints, quantize, tmp_path):
    with pytest.raises(tightfit.TightfitError, match="already quantized"):
        quantize(checkpoints(packers.FORMATS[format][0], format), tmp_path / "out")


def test_the_shards_of_an_fp8_table_share_its_scale(tmp_path):
    codes = torch.ones(4, 32).to(torch.float8_e4m3fn)
    save_file({"t.shard_0.weight": codes, "t.weight_scale": torch.ones(1)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    assert WeightResolver(Checkpoint(tmp_path)).matrix("t.shard_0", 4, 32).tables["scales"].name == "t.weight_scale"


@pytest.mark.parametrize(
    ("model_type", "stored"),
    [
        ("deepseek_v4", ["layers.0.weight", "embed.weight", "norm.weight", "head.weight"]),
        (
            "nemotron_h",
            [*(f"backbone.{part}.weight" for part in ("layers.0", "embeddings", "norm_f")), "lm_head.weight"],
        ),
    ],
)
def test_publishers_names_for_the_modules_around_the_layers(model_type, stored, tmp_path):
    save_file({name: torch.ones(1) for name in stored}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    resolver = WeightResolver(Checkpoint(tmp_path))
    modules = ["model.layers.0", "model.embed_tokens", "model.norm", "lm_head"]
    assert [resolver.stored_name(f"{module}.weight") for module in modules] == stored


def test_mlxs_global_scale_is_refused(tmp_path):
    tensors, _ = packers.mlx(torch.randn(16, 64), group=16, mode="nvfp4")
    tensors["global_scale"] = torch.tensor(3.0)
    save_file({f"m.{kind}": value for kind, value in tensors.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(tightfit.CheckpointError, match=r"m\.global_scale is MLX's global scale"):
        WeightResolver(Checkpoint(tmp_path)).matrix("m", 16, 64)


MIXED_PRECISION = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "MXFP8"}}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (by_method("bitsandbytes"), "'bitsandbytes' is not supported.*GPTQ"),
        (by_method("exl3"), "'exl3' is not supported.*AWQ"),
        (by_method("modelopt", quant_algo="NVFP4_AWQ"), "'NVFP4_AWQ' is not supported.*FP8, NVFP4"),
        (by_method("modelopt", **MIXED_PRECISION), "lm_head: quant_algo 'MXFP8' is not supported"),
        (by_method("compressed-tensors", format="mxfp8-quantized"), "mxfp8.* is not supported.*NVFP4"),
        (by_scheme(**packers.NVFP4_SCHEME | {"group_size": 64}), "group_size 64 is not supported.*16"),
        (by_scheme(**packers.NVFP4_SCHEME, symmetric=False), "symmetric False is not supported"),
        (by_scheme(num_bits=3), "num_bits 3 is not supported.*4 and 8"),
        (by_scheme(num_bits=4, group_size=16), "group_size 16 is not supported.*32"),
        (by_method("gptq", bits=3), "bits 3 is not supported. 4 and 8"),
        (by_method("gptq", bits=4, dynamic={"+:.*": {"bits": 2}}), "bits 2 is not supported"),
        (by_method("gptq", checkpoint_format="marlin"), "'marlin' is not supported.*gptq_v2"),
        (by_method("awq", version="gemv"), "'gemv' is not supported.*gemm"),
        (by_method("awq", bits=8), "bits 8 is not supported"),
        (by_method("awq_marlin", version="marlin"), "'marlin' is not supported.*gemm"),
        (by_auto_round("auto_round:fake"), "packing_format 'auto_round:fake' is not supported"),
        (by_auto_round(None), "sym False is not supported.*packing_format"),
        (by_auto_round(data_type="mx_fp"), "data_type 'mx_fp' is not supported"),
        (by_auto_round(act_bits=8), "act_bits 8 is not supported"),
        (by_auto_round(rotation_config={"block_size": 32}), "rotation_config .* is not supported"),
        (by_auto_round(extra_config={"lm_head": {"bits": 2}}), "extra_config, lm_head: bits 2 is not supported"),
        (by_method("fp8", fmt="e5m2"), "'e5m2' is not supported. e4m3"),
        (by_method("fp8", weight_block_size=[128, 100]), "weight_block_size.* is not supported"),
        (packers.by_mlx(bits=1, group_size=64), "bits 1 is not supported. 2, 3, 4, 5, 6 and 8"),
        (packers.by_mlx(bits=8, mode="mxfp8"), "'mxfp8' is not supported.*affine"),
        (packers.by_mlx(bits=4, lm_head={"bits": 7}), "lm_head: bits 7 is not supported"),
        ({"quantization": {"routed_experts": {"group_size": 64}}}, "group_size 64 is not supported. Only 128"),
    ],
)
def test_other_methods_widths_and_versions_are_refused_by_name(changes, message, llama):
    tiny.edit_json(llama / "config.json", **changes)
    with pytest.raises(tightfit.CheckpointError, match=message):
        tightfit.load(llama)


def set_first(value, tensor):
    return torch.cat([torch.tensor([value], dtype=tensor.dtype), tensor[1:]])


UP, EXPERT = "model.layers.0.mlp.up_proj", "model.layers.2.mlp.experts.5.down_proj"
STACK = "model.layers.0.mlp.experts.gate_up_proj"


@pytest.mark.parametrize(
    ("format", "name", "change", "message"),
    [
        ("zero-points", f"{UP}.weight_scale", lambda t: t[:, :2], "does not divide.*groups of 32"),
        ("zero-points", f"{EXPERT}.weight_scale", lambda t: t[1:], "has the shape"),
        ("zero-points", f"{UP}.weight_zero_point", lambda t: t[1:], "has the shape"),
        ("zero-points", f"{UP}.weight_zero_point", None, "calls for"),
        ("zero-points", f"{EXPERT}.weight_scale", None, "calls for"),
        ("zero-points", f"{UP}.weight_packed", lambda t: t[:, :12], "codes of 3 bits"),
        ("mlx", f"{UP}.scales", lambda t: t[:, :1], "does not divide"),
        ("mlx", f"{UP}.biases", None, "calls for"),
        ("mlx", f"{UP}.weight", lambda t: t[:, :4], "codes of 1 bits"),
        ("nvfp4-compressed", f"{UP}.weight_global_scale", None, "calls for"),
        ("nvfp4-compressed", f"{UP}.weight_scale", lambda t: t[:, 1:], "has the shape"),
        ("nvfp4-stacked", f"{STACK}_weight_scale_2", None, "calls for"),
        ("nvfp4-stacked", f"{STACK}_weight_scale_2", lambda t: t[0], "one global scale for each matrix"),
        ("nvfp4-stacked", f"{STACK}_weight_scale_2", lambda t: t[:, None].repeat(1, 2), "one global scale for each"),
        ("gptq", f"{UP}.scales", lambda t: t.T, "does not divide"),
        ("gptq", f"{UP}.g_idx", partial(set_first, 2), "names group 2, and there are only 2"),
        ("gptq", f"{UP}.g_idx", partial(set_first, -1), "names group -1"),
        ("gptq", f"{UP}.g_idx", partial(set_first, 1), "too many columns in group 1"),
        ("act-order", f"{EXPERT}.weight_g_idx", partial(set_first, 1 << 30), "names group"),
        ("act-order", f"{UP}.weight_g_idx", None, "calls for"),
        ("gptq-v2", f"{UP}.g_idx", None, "calls for"),
        ("gptq-v2", f"{UP}.g_idx", lambda t: torch.full_like(t, -1), "names group -1"),
        ("fp8-block", f"{UP}.weight_scale_inv", lambda t: t[:1], "does not divide.*128x128"),
        ("fp8-block", f"{UP}.weight", lambda t: t.bfloat16(), "is for FP8, but its weight is BF16"),
        ("awq", f"{UP}.qzeros", lambda t: t[:, 1:], "has the shape"),
        ("awq", f"{UP}.qweight", lambda t: t[1:], "has the shape"),
        ("fp8-block", f"{UP}.weight_scale_inv", lambda t: t[1:], "does not divide.*128x128"),
        ("fp8-stacked", "model.layers.1.mlp.experts.down_proj_scale", None, "calls for"),
        ("stacked-int4", "model.layers.1.mlp.experts.gate_up_qweight", lambda t: t[1:], "has the shape"),
        ("mxfp4", "model.layers.1.mlp.experts.down_proj_scales", lambda t: t[..., 1:], "does not divide"),
        ("mxfp4", "model.layers.1.mlp.experts.down_proj_bias", None, "calls for"),
        ("fp8-block", f"{EXPERT}.weight", None, "calls for"),
    ],
)
def test_damage_is_an_error_that_names_the_tensor(format, name, change, message, checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints(packers.FORMATS[format][0], format), tmp_path / "copy")
    tensors = load_file(folder / "model.safetensors")
    changed = {name: change(tensors[name]).contiguous()} if change else {}
    save_file({key: value for key, value in tensors.items() if key != name} | changed, folder / "model.safetensors")
    with pytest.raises(tightfit.CheckpointError, match=f"{name}.*{message}"):
        tightfit.load(folder)


@pytest.mark.parametrize("expert", [0, 3, 4])
def test_a_missing_expert_is_named(expert, checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints("mixtral"), tmp_path / "copy")
    module, tensors = f"model.layers.1.block_sparse_moe.experts.{expert}.", load_file(folder / "model.safetensors")
    save_file({name: value for name, value in tensors.items() if module not in name}, folder / "model.safetensors")
    with pytest.raises(tightfit.CheckpointError, match=f"has no tensor {module}w1.weight"):
        tightfit.load(folder)


def test_a_small_table_may_be_in_ggufs_blocks():
    tensor = TensorInfo("ape", "Q8_0", (4, 32), Extent(0, 0, 4 * 34))
    vector = floats.read_vector(tensor, (4, 32))
    assert (vector.rows, vector.columns, vector.type) == (1, 128, "q8_0")
