"""Each format that `quantize` writes, as other tools read it."""

import mlx.core as mx
import numpy as np
import packers
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import CALIBRATED

from tightfit import TightfitError

pytestmark = pytest.mark.usefixtures("own_cores")

IDS = tiny.unseen_ids(100)


@pytest.mark.parametrize("family", ["llama", "qwen2", "deepseek_v3", "gemma3", "granitemoe", "mixtral", "qwen3_5_moe"])
def test_mlx_lm_loads_what_we_write(family, quantize, tmp_path):
    source = packers.as_published(family, tmp_path)
    assert not quantize(source, tmp_path / "out", format="mlx", embedding_bits=8, **CALIBRATED).notes
    theirs = np.array(packers.save_mlx_decoded(tmp_path / "out", tmp_path / "decoded")(mx.array([IDS[:40]]))[0])
    assert np.median(tiny.kl(theirs, tiny.logits(tmp_path / "decoded", IDS[:40]))) < 1e-5
    assert np.median(tiny.kl(theirs, tiny.logits(tmp_path / "out", IDS[:40]))) < 0.005  # for its int8 activations
    assert np.median(tiny.kl(tiny.logits(source, IDS[:40]), theirs)) < 0.2


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("llama", {"asymmetric": True}),
        ("qwen2", {"asymmetric": True, "bits": 8}),
        ("qwen2", {"size": 260_000}),
        ("mixtral", {"size": 700_000}),
        ("gemma3", {"size": 330_000}),
    ],
    ids=str,
)
def test_transformers_loads_other_recipes(family, recipe, quantize, tmp_path):
    source = tiny.save(tmp_path / "source", family, torch.float32)
    assert not quantize(source, tmp_path / "out", **CALIBRATED | recipe).notes
    theirs = tiny.oracle_logits(tiny.oracle(tmp_path / "out"), IDS)
    assert np.median(tiny.kl(theirs, tiny.logits(tmp_path / "out", IDS))) < 0.001


@pytest.mark.parametrize(
    ("family", "recipe", "note", "error"),
    [
        ("granitemoe", {}, "stacked experts", "quantization_status"),
        ("gpt_oss", {}, "stacked experts", "quantization_status"),
        ("mixtral", CALIBRATED | {"size": 900_000}, "differ in bits or groups", "quantization_status"),
        ("mixtral", CALIBRATED | {"asymmetric": True}, "are --asymmetric", "conversion of the weights"),
    ],
)
def test_transformers_refuses_experts_that_it_cannot_load_rightly(family, recipe, note, error, quantize, tmp_path):
    source = tiny.save(tmp_path / "source", family, torch.float32)
    assert note in quantize(source, tmp_path / "out", **recipe).notes[-1]
    with pytest.raises((RuntimeError, ValueError), match=error):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    if family == "mixtral":  # the other two are compared with their decoded weights in test_quantize.py
        assert np.median(tiny.kl(tiny.logits(source, IDS), tiny.logits(tmp_path / "out", IDS))) < 0.05


@pytest.mark.parametrize("format", ["compressed-tensors", "mlx"])
def test_transformers_refuses_fp8_that_is_left_beside_integers(format, quantize, tmp_path):
    plain = tiny.save(tmp_path / "plain", "deepseek_v3", **packers.shapes("fp8-block"))
    source = packers.convert(plain, tmp_path / "source", "fp8-block")
    assert quantize(source, tmp_path / "out", only="experts", format=format).notes
    with pytest.raises(ValueError, match=r"quantization_status|quant_method"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert np.median(tiny.kl(tiny.logits(source, IDS), tiny.logits(tmp_path / "out", IDS))) < 0.05


@pytest.mark.parametrize("same", [True, False], ids=["a copy of the embedding", "another matrix"])
def test_a_tied_config_that_also_stores_its_head(same, quantize, tmp_path):
    source = tiny.save(tmp_path / "source", "qwen2", torch.float32)
    tensors = load_file(source / "model.safetensors")
    embedding = tensors["model.embed_tokens.weight"]
    tensors["lm_head.weight"] = embedding.clone() if same else embedding.flip(0)
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    assert not quantize(source, tmp_path / "out").notes
    theirs = tiny.oracle_logits(tiny.oracle(tmp_path / "out"), IDS)
    assert np.median(tiny.kl(theirs, tiny.logits(tmp_path / "out", IDS))) < 0.001
    assert np.median(tiny.kl(tiny.oracle_logits(tiny.oracle(source), IDS), theirs)) < 0.1


def test_stacked_int4_is_as_described(quantize, tmp_path):
    source = tiny.save(tmp_path / "source", "sarvam_mla", **packers.shapes("stacked-int4"))
    assert (
        "do not read stacked-int4" in quantize(source, tmp_path / "out", format="stacked-int4", **CALIBRATED).notes[0]
    )
    before, after = (load_file(folder / "model.safetensors") for folder in (source, tmp_path / "out"))
    assert all(torch.equal(values, after[name]) for name, values in before.items() if ".experts." not in name)
    for half, parts in (("gate_up", ("gate", "up")), ("down", ("down",))):
        codes, scales = (after[f"model.layers.2.mlp.experts.{half}_{kind}"][5] for kind in ("qweight", "scales"))
        pairs = codes.reshape(len(codes), -1, 64)
        values = ((torch.cat([pairs & 15, pairs >> 4], -1).float() - 8) * scales[..., None]).flatten(1)
        original = torch.cat([before[f"model.layers.2.mlp.experts.5.{part}_proj.weight"] for part in parts])
        assert (values - original).norm() < 0.14 * original.norm()
    assert np.median(tiny.kl(tiny.logits(source, IDS), tiny.logits(tmp_path / "out", IDS))) < 0.01


def test_transformers_refuses_stacked_int4(quantize, tmp_path):
    source = tiny.save(tmp_path / "source", "deepseek_v3", **packers.shapes("stacked-int4"))
    quantize(source, tmp_path / "out", format="stacked-int4")
    with pytest.raises(ValueError, match="quant_method"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")


@pytest.mark.parametrize(
    ("family", "recipe", "message"),
    [
        ("llama", {"format": "stacked-int4"}, "has no experts"),
        ("mixtral", {"format": "stacked-int4"}, "96 wide"),
        ("mixtral", {"format": "stacked-int4", "bits": 8}, "Leave out --bits"),
        ("llama", {"format": "mlx", "group_size": 96}, "32, 64 or 128"),
        ("gpt_oss", {"format": "mlx"}, "experts with biases"),
    ],
)
def test_what_a_format_cannot_hold(family, recipe, message, checkpoints, quantize, tmp_path):
    with pytest.raises(TightfitError, match=message):
        quantize(checkpoints(family), tmp_path / "out", **recipe)
