"""Every tensor of the text model, and every setting that could change its arithmetic, is used or refused by name."""

import json
import re
import shutil

import numpy as np
import packers
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from tightfit import CheckpointError

IDS, WEIGHTS = tiny.ids(100), "model.safetensors"


def with_tensors(source, folder, added):
    shutil.copytree(source, folder)
    save_file(load_file(source / WEIGHTS) | added, folder / WEIGHTS, {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("family", "precision", "name"),
    [
        ("mistral", "bf16", "model.layers.1.self_attn.q_proj.bias"),
        ("llama", "bf16", "model.layers.2.self_attn.q_norm.weight"),
        ("llama", "bf16", "model.layers.0.self_attn.sinks"),
        ("llama", "bf16", "model.layers.0.input_layernorm.bias"),
        ("llama", "bf16", "model.layers.0.mlp.up_proj.weight_scale"),
        ("llama", "bf16", "model.layers.0.mlp.up_proj.lora_A.weight"),
        ("llama", "bf16", "model.layers.3.input_layernorm.weight"),
        ("llama", "bf16", "model.norm.bias"),
        ("llama", "bf16", "model.embed_positions.weight"),
        ("llama", "bf16", "lm_head.bias"),
        ("llama", "int4", "model.layers.0.mlp.up_proj.pre_quant_scale"),
        ("qwen2", "bf16", "lm_head.bias"),
        ("mixtral", "bf16", "model.layers.1.block_sparse_moe.experts.3.w2.bias"),
        ("mixtral", "bf16", "model.layers.1.block_sparse_moe.experts.5.w2.weight"),
        ("qwen3_moe", "bf16", "model.layers.0.mlp.gate.e_score_correction_bias"),
        ("granitemoe", "bf16", "model.layers.0.shared_mlp.input_linear.weight"),
        ("qwen3_5", "bf16", "model.language_model.layers.0.linear_attn.conv1d.bias"),
    ],
)
def test_a_tensor_that_would_be_left_out_is_refused(family, precision, name, checkpoints, tmp_path):
    folder = with_tensors(checkpoints(family, precision), tmp_path / "copy", {name: torch.ones(96)})
    with pytest.raises(CheckpointError, match=f"has the tensor {re.escape(name)}, "):
        tiny.planner(folder)


def test_a_draft_is_checked_too(checkpoints, tmp_path):
    draft = with_tensors(checkpoints("llama"), tmp_path / "draft", {"lm_head.bias": torch.ones(301)})
    with pytest.raises(CheckpointError, match=r"has the tensor lm_head\.bias"):
        tiny.planner(checkpoints("llama"), draft=draft)


def test_tensors_that_change_nothing_are_accepted(llama, tmp_path):
    names = [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.k_scale",
        "model.layers.0.self_attn.v_proj.v_scale",
        "model.layers.0.mlp.up_proj.input_scale",
        "model.layers.3.eh_proj.weight",
        "model.layers.3.input_layernorm.weight",
        "model.vision_tower.layers.0.weight",
        "mtp.fc.weight",
        "v_head.summary.weight",
    ]
    folder = with_tensors(llama, tmp_path / "copy", {name: torch.ones(4) for name in names})
    assert np.array_equal(tiny.logits(folder, IDS), tiny.logits(llama, IDS))


@pytest.mark.parametrize("spread", [0, 0.3])
def test_the_biases_that_autogptq_adds_are_used(spread, checkpoints, tmp_path):
    source = checkpoints("llama", "gptq")
    biases = {name: spread * torch.randn(each.shape) for name, each in load_file(source / WEIGHTS).items()}
    folder = with_tensors(source, tmp_path / "copy", {name: biases[name] for name in biases if name.endswith(".bias")})
    expected = tiny.logits(folder, IDS)
    tiny.edit_json(folder / "config.json", attention_bias=False, mlp_bias=False)
    assert np.array_equal(tiny.logits(folder, IDS), expected)


def test_the_zero_biases_that_autogptq_adds_to_experts_change_nothing(tmp_path, monkeypatch):
    monkeypatch.setitem(packers.FORMATS, "gptq", ("mixtral", *packers.FORMATS["gptq"][1:]))
    source = packers.convert(tiny.save(tmp_path / "a", "mixtral", **packers.SHAPES), tmp_path / "b", "gptq")
    scales = {name: each for name, each in load_file(source / WEIGHTS).items() if re.search(r"layers.*scales", name)}
    biases = {name.replace("scales", "bias"): torch.zeros_like(each[0]) for name, each in scales.items()}
    assert any(".experts." in name for name in biases)
    assert np.array_equal(tiny.logits(with_tensors(source, tmp_path / "c", biases), IDS), tiny.logits(source, IDS))


def test_gptq_settings_that_disagree(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints("deepseek_v3", "gptq-v2"), tmp_path / "copy")
    (folder / "quantize_config.json").write_text(json.dumps({"checkpoint_format": "gptq"}))
    with pytest.raises(CheckpointError, match=r"'gptq_v2' and quantize_config\.json has checkpoint_format 'gptq'"):
        tiny.planner(folder)
