"""The types that llama.cpp's named mixes give to each tensor."""

import re

import gguf
import pytest
from llama_cpp_source import llama_cpp_source

from tightfit import TightfitError
from tightfit.jobs.quantize.gguf.header import MetadataValue, TensorEntry
from tightfit.jobs.quantize.gguf.type_mixes import TYPE_NAMES, file_type_id, fitting_type, mix_name, mixed_types


def attention(width, output_width=None):
    return dict.fromkeys(["attn_q", "attn_k", "attn_v"], width) | {"attn_output": output_width or width}


def mlp(width, inner_width, suffix=""):
    return {f"ffn_gate{suffix}": width, f"ffn_up{suffix}": width, f"ffn_down{suffix}": inner_width}


def model(architecture, layers, *, width, heads, experts=0, tied=False):
    """Returns tensors and metadata. Each of `layers` has the length of a row for each of its matrices."""
    widths = {"token_embd": width} | ({} if tied else {"output": width})
    widths |= {f"blk.{index}.{name}": row for index, layer in enumerate(layers) for name, row in layer.items()}
    tensors = [TensorEntry(f"{name}.weight", "F32", (8, row)) for name, row in widths.items()]
    settings = {"block_count": len(layers), "expert_count": experts}
    settings |= {"attention.head_count": heads[0], "attention.head_count_kv": heads[1]}
    metadata = {f"{architecture}.{key}": MetadataValue("uint32", value) for key, value in settings.items()}
    return tensors, metadata | {"general.architecture": MetadataValue("string", architecture)}


def test_q4_k_m_gives_more_bits_to_the_ends_and_every_third_layer():
    tensors, metadata = model("llama", [attention(512) | mlp(512, 1024)] * 16, width=512, heads=(8, 2))
    types = mixed_types("Q4_K_M", tensors[::-1], metadata, calibrated=False)
    larger = {f"blk.{layer}.{name}.weight" for layer in (0, 1, 4, 7, 10, 13, 14, 15) for name in ("attn_v", "ffn_down")}
    assert types == {name: "Q6_K" if name in {*larger, "output.weight"} else "Q4_K" for name, _, _ in tensors}


def test_routers_norms_and_vectors_keep_their_types():
    tensors, metadata = model("qwen3moe", [{"ffn_gate_inp": 256, "ssm_conv1d": 4}], width=256, heads=(4, 4), tied=True)
    tensors += [TensorEntry("blk.0.ssm_norm.weight", "F32", (8, 256)), TensorEntry("blk.0.up.bias", "F16", (8, 256))]
    tensors.append(TensorEntry("blk.0.ffn_gate_inp_shexp.weight", "F32", (1, 256)))
    expected = {tensor.name: tensor.dtype for tensor in tensors} | {"token_embd.weight": "Q6_K"}
    assert mixed_types("Q2_K", tensors, metadata, calibrated=True) == expected


@pytest.mark.parametrize(
    ("name", "first_down"), [("Q4_0", ("Q4_0", "Q4_1")), ("Q5_0", ("Q5_0", "Q5_1")), ("IQ4_XS", ("Q5_K", "IQ4_XS"))]
)
def test_calibration_changes_the_first_down_projections(name, first_down):
    tensors, metadata = model("llama", [mlp(256, 256)] * 8, width=256, heads=(4, 4))
    chosen = [mixed_types(name, tensors, metadata, calibrated=calibrated) for calibrated in (False, True)]
    assert tuple(types["blk.0.ffn_down.weight"] for types in chosen) == first_down
    assert {types["blk.1.ffn_down.weight"] for types in chosen} == {name}


def test_a_row_that_256_does_not_divide_gets_smaller_blocks():
    types = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "IQ2_S", "Q4_1"]
    in_their_place = ["Q4_0", "Q4_0", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_NL", "Q4_1"]
    assert [fitting_type(type, 576) for type in types] == in_their_place
    assert [fitting_type(type, 512) for type in types] == types
    assert {fitting_type(type, 48) for type in types} == {"F16"}


def test_names():
    assert [mix_name(text) for text in ("q4_k_m", " Q5_K ", "bf16", "iq4-xs")] == ["Q4_K_M", "Q5_K_M", "BF16", "IQ4_XS"]
    for text in ("Q4", "IQ1_S", ""):
        with pytest.raises(TightfitError, match=r"not a type that can be written\. Choose from: .*Q4_K_M"):
            mix_name(text)


def test_the_file_type_has_llama_cpps_number():
    for name in TYPE_NAMES:
        assert gguf.LlamaFileType(file_type_id(name, {})).name in (f"MOSTLY_{name}", f"ALL_{name}")
    main_types = ["Q3_K", "Q4_K", "Q8_0", "IQ2_S", "IQ3_S", "MXFP4"]
    names = [gguf.LlamaFileType(file_type_id(None, {"Q6_K": 2, type: 5, "F32": 1})).name for type in main_types]
    assert names == [f"MOSTLY_{name}" for name in ("Q3_K_M", "Q4_K_M", "Q8_0", "IQ2_M", "IQ3_S", "MXFP4_MOE")]


LATENT = {"attn_q_a": 7168, "attn_q_b": 1536, "attn_kv_a_mqa": 7168, "attn_k_b": 128, "attn_v_b": 512}
LATENT["attn_output"] = 16384
DELTA_NET = dict.fromkeys(["attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta"], 5120) | {"ssm_out": 6144}
SNAPSHOTS = {
    "qwen3-14b": model("qwen3", [attention(5120) | mlp(5120, 17408)] * 40, width=5120, heads=(40, 8)),
    "meta-llama-3.1-70b-instruct": model("llama", [attention(8192) | mlp(8192, 28672)] * 80, width=8192, heads=(64, 8)),
    "gemma-3-4b-it": model(
        "gemma3", [attention(2560, 2048) | mlp(2560, 10240)] * 34, width=2560, heads=(8, 4), tied=True
    ),
    "gpt-oss-120b": model(
        "gpt-oss", [attention(2880, 4096) | mlp(2880, 2880, "_exps")] * 36, width=2880, heads=(64, 8), experts=128
    ),
    "deepseek-v3.1": model(
        "deepseek2",
        [LATENT | mlp(7168, 18432)] * 3 + [LATENT | mlp(7168, 2048, "_exps") | mlp(7168, 2048, "_shexp")] * 58,
        width=7168,
        heads=(128, 1),
        experts=256,
    ),
    "qwen3.6-27b": model(
        "qwen35",
        [layer | mlp(5120, 17408) for layer in [DELTA_NET, DELTA_NET, DELTA_NET, attention(5120, 6144)] * 16],
        width=5120,
        heads=(24, 4),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SNAPSHOTS)
def test_llama_cpps_own_snapshots_of_its_choices(name):
    """A snapshot has a section for each mix, with its main type and then the tensors that have another."""
    text = (llama_cpp_source() / "tests" / "snapshots" / f"{name}.schema").read_text()
    sections = {mix: body.split() for mix, body in re.findall(r"^\[(\w+)]([^\[]*)", text, re.MULTILINE)}
    tensors, metadata = SNAPSHOTS[name]
    for mix in TYPE_NAMES:
        main_type, *others = sections[mix]
        expected = {tensor.name: main_type.upper() for tensor in tensors}
        expected |= {tensor: type.upper() for tensor, type in zip(others[::2], others[1::2], strict=True)}
        assert mixed_types(mix, tensors, metadata, calibrated=False) == expected, mix
