"""LoRA adapters: those that peft writes, and those that `--rank` does."""

import re
import shutil

import numpy as np
import peft
import pytest
import tiny
import torch
from commands import forked
from peft_adapters import ALL_LINEAR, IDS, trained
from safetensors.torch import load_file, save_file
from tiny import CALIBRATED

import tightfit
from tightfit import CheckpointError
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.cluster.fingerprints import ModelName

WEIGHTS = "adapter_model.safetensors"


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": ["q_proj", "v_proj", "lm_head"], "use_rslora": True}),
        ("llama", ALL_LINEAR | {"rank_pattern": {"k_proj": 9}, "alpha_pattern": {"1.mlp.up_proj": 30}}),
        ("llama", {"target_modules": ["o_proj"], "modules_to_save": ["lm_head", "embed_tokens", "norm"]}),
        ("phi3", ALL_LINEAR),
        ("gemma3", ALL_LINEAR),
        ("qwen3_5", ALL_LINEAR),
        ("deepseek_v3", {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"]}),
    ],
)
def test_we_run_what_peft_writes(family, settings, checkpoints, tmp_path):
    source = checkpoints(family)
    expected = trained(source, tmp_path, **settings)
    assert tiny.kl(expected, tiny.logits(source, IDS)).mean() > 0.01
    assert np.median(tiny.kl(expected, tiny.logits(source, IDS, adapter=tmp_path))) < 1e-4


def test_every_budget_gives_the_same_bits_and_decode_agrees(checkpoints, tmp_path):
    source = checkpoints("llama", "int4")
    trained(checkpoints("llama"), tmp_path, **ALL_LINEAR)
    results = []
    for memory, threads in ((tiny.planner(source, adapter=tmp_path).minimum(128), 1), ("1GB", 2)):
        with tightfit.load(source, adapter=tmp_path, memory=memory, context=128, threads=threads) as model:
            made = model.generate(IDS[:20], max_tokens=8, temperature=0, ignore_eos=True).token_ids
            results.append(logits := model.logits([*IDS[:20], *made]))
        assert (logits[19:-1].max(1) - logits[range(19, 27), made]).max() < 0.1
    assert np.array_equal(*results)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"use_a_later_variant": True}, "use_a_later_variant"),
        ({"lora_alpha": "7"}, "lora_alpha should be"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed base weights"),
        ({"alpha_pattern": {"(": 2}}, "not a regular expression"),
    ],
)
def test_other_kinds_are_refused_by_name(change, message, checkpoints, tmp_path):
    trained(checkpoints("llama"), tmp_path)
    tiny.edit_json(tmp_path / "adapter_config.json", **change)
    with pytest.raises(CheckpointError, match=f"The adapter {re.escape(str(tmp_path))}.*{message}"):
        tightfit.load(checkpoints("llama"), adapter=tmp_path)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("lm_head.weight", (305, 96), r"does not fit this model: lm_head.weight has the shape \[305, 96\]"),
        ("model.norm.weight", (64,), "does not fit this model: model.norm.weight"),
        ("lm_head.bias", (301,), "changes lm_head.bias, which this model does not have"),
        (None, None, "has no tensors"),
    ],
)
def test_errors_about_an_adapters_tensors_name_it(name, shape, message, checkpoints, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    save_file({f"base_model.model.{name}": torch.zeros(shape)} if name else {}, tmp_path / WEIGHTS)
    with pytest.raises(CheckpointError, match=f"The adapter {re.escape(str(tmp_path))} {message}"):
        tightfit.load(checkpoints("llama"), adapter=tmp_path)


def test_errors_about_an_adapters_place_name_it(llama):
    for place in ("./nowhere", llama / "config.json", ""):
        with pytest.raises(CheckpointError, match=f"adapter '?{re.escape(str(place))}"):
            tightfit.load(llama, adapter=place)


def test_a_saved_module_takes_the_place_of_a_quantized_one(checkpoints, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    save_file({"base_model.model.lm_head.weight": torch.zeros(301, 96)}, tmp_path / WEIGHTS)
    assert not tiny.logits(checkpoints("llama", "int4"), IDS, adapter=tmp_path).any()


def test_an_adapter_beside_the_weights_is_never_applied_twice(llama, tmp_path):
    expected = trained(llama, tmp_path / "adapter", **ALL_LINEAR)
    merged = tmp_path / "merged"
    peft.PeftModel.from_pretrained(tiny.oracle(llama), tmp_path / "adapter").merge_and_unload().save_pretrained(merged)
    for folder, choice in ((merged, "none"), (llama, llama)):
        shutil.copytree(tmp_path / "adapter", folder, dirs_exist_ok=True)
        for adapter in (None, tmp_path / "adapter"):
            with pytest.raises(CheckpointError, match=r"may already include it.*--adapter none"):
                tightfit.load(folder, adapter=adapter)
        assert "Start from a model without one" in forked("quantize", folder, tmp_path / "out").refusal
        assert np.median(tiny.kl(expected, tiny.logits(folder, IDS, adapter=choice))) < 1e-4
        on_a_worker = ModelName.of(Checkpoint(folder, adapter=choice)).open(disk=None).checkpoint
        assert len(on_a_worker.adapters) == (choice != "none")


def test_an_adapter_for_another_model(checkpoints, tmp_path):
    trained(checkpoints("llama"), tmp_path)
    for family, message in (("qwen3", "does not fit this model"), ("phi3", "which this model does not have")):
        with pytest.raises(CheckpointError, match=message):
            tightfit.load(checkpoints(family), adapter=tmp_path)
    with pytest.raises(CheckpointError, match="not a PEFT adapter"):
        tightfit.load(checkpoints("llama"), adapter=checkpoints("qwen3"))
    save_file(
        {name: each.clone() for name, each in list(load_file(tmp_path / WEIGHTS).items())[1:]}, tmp_path / WEIGHTS
    )
    with pytest.raises(CheckpointError, match="one lora_A and one lora_B"):
        tightfit.load(checkpoints("llama"), adapter=tmp_path)


@pytest.mark.parametrize("family", ["llama", "granitemoe", "gpt_oss", "deepseek_v3", "qwen3_5_moe"])
def test_compensation_is_applied_on_load_and_lowers_kl(family, checkpoints, quantize, tmp_path):
    source, out = checkpoints(family), tmp_path / "out"
    report = quantize(source, out, rank=16, **CALIBRATED)
    quantize(source, tmp_path / "plain", **CALIBRATED)
    assert report.adapter_bytes == (out / "compensation" / WEIGHTS).stat().st_size
    reference, ours = tiny.logits(source, IDS), tiny.logits(out, IDS)
    plain = tiny.kl(reference, tiny.logits(tmp_path / "plain", IDS))
    assert np.median(tiny.kl(reference, ours)) < 0.9 * np.median(plain)

    assert np.array_equal(ours, tiny.logits(out, IDS, adapter=out / "compensation"))
    assert np.array_equal(ours, tiny.logits(out, IDS, adapter=(out / "compensation").rename(tmp_path / "moved")))


def test_modules_are_named_as_transformers_loads_them_not_as_it_saves_them(checkpoints, quantize, tmp_path):
    quantize(checkpoints("kimi_k25"), tmp_path / "out", rank=1, method="rtn", **CALIBRATED | {"calibration_tokens": 64})
    for file in ("config.json", "compensation/adapter_config.json"):
        assert "model.language_model.layers.1." in (tmp_path / "out" / file).read_text()


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3", "qwen3_5", "mixtral", "qwen3_moe", "deepseek_v3"])
@pytest.mark.slow
def test_transformers_and_peft_load_our_compensation(family, quantize, tmp_path):
    source, out = tiny.save(tmp_path / "source", family, torch.float32), tmp_path / "out"
    (note,) = quantize(source, out, rank=16, method="rtn", **CALIBRATED).notes
    assert "run once and then given to PeftModel.from_pretrained(model, OUT, subfolder='compensation')" in note
    tiny.oracle_logits(model := tiny.oracle(out), [0])
    theirs = tiny.oracle_logits(peft.PeftModel.from_pretrained(model, out, subfolder="compensation"), IDS)
    merged = tiny.oracle(tiny.save_decoded(out, tmp_path / "decoded"))
    np.testing.assert_allclose(theirs, tiny.oracle_logits(merged, IDS), atol=2e-4)
    assert np.median(tiny.kl(theirs, tiny.logits(out, IDS))) < 0.002
