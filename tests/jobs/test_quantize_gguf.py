"""`quantize` to a GGUF file: its types, `--size`, the budget, resuming, and what it refuses."""

import errno
import json
import os
import re
from itertools import product
from pathlib import Path

import gguf
import numpy as np
import pytest
import tiny
import torch
from commands import forked as command
from commands import tightfit as measured
from safetensors.torch import load_file, save_file
from tiny import CALIBRATED, contents, stopping

from tightfit import BudgetError, TightfitError
from tightfit.jobs.quantize.gguf import header
from tightfit.jobs.quantize.gguf.allocation import TypeChoice, choose_types
from tightfit.sizes import format_size

pytestmark = pytest.mark.usefixtures("own_cores")

IDS = tiny.unseen_ids()
GGUF = {"format": "gguf"}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}  # wide enough for K-quants
SETTINGS = {
    "llama": WIDE,
    "granitemoe": WIDE | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": {"attention_bias": False},
    "gpt_oss": {"swiglu_limit": 7.0},
    "qwen3_5_text": {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")

    def model(family):
        return root / family if (root / family).exists() else tiny.save(root / family, family, **SETTINGS[family])

    return model


def damage(source, file):
    return np.median(tiny.kl(tiny.logits(source, IDS), tiny.logits(file, IDS)))


def types_in(file):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}


@pytest.mark.parametrize("family", SETTINGS)
def test_calibration_beats_rounding_on_unseen_text(family, models, quantize, tmp_path):
    source = models(family)
    quantize(source, tmp_path / "rounded.gguf", **GGUF)
    report = quantize(source, tmp_path / "fitted.gguf", **GGUF, **CALIBRATED)
    assert sorted(os.listdir(tmp_path)) == ["fitted.gguf", "rounded.gguf"]
    assert report.output_bytes == (tmp_path / "fitted.gguf").stat().st_size
    assert all(layer.error < layer.rounding_error for layer in report.layers)
    assert damage(source, tmp_path / "fitted.gguf") < 0.8 * damage(source, tmp_path / "rounded.gguf")


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [("a.gguf", [], "Q4_K"), ("a-q8_0.GGUF", [], "Q8_0"), ("a-Q8_0.gguf", ["--type", "iq4_xs"], "IQ4_XS")],
)
def test_the_type_is_the_flags_or_the_names_or_q4_k_m(name, flags, expected, models, tmp_path):
    ran = command("quantize", models("llama"), tmp_path / name, *flags)
    assert ran.status == 0, ran.err
    assert types_in(tmp_path / name)["blk.0.ffn_up.weight"] == expected


def test_a_gguf_source_gives_a_result_as_good_as_its_original(models, quantize, tmp_path):
    source = models("granitemoe")
    quantize(source, tmp_path / "BF16.gguf", **GGUF)
    quantize(source, tmp_path / "rounded.gguf", **GGUF)
    quantize(tmp_path / "BF16.gguf", tmp_path / "again.gguf", **GGUF)
    tensors = [gguf.GGUFReader(tmp_path / name).tensors for name in ("rounded.gguf", "again.gguf")]
    ours, again = ({tensor.name: tensor.data.tobytes() for tensor in each} for each in tensors)
    assert ours == again

    quantize(
        tmp_path / "BF16.gguf",
        tmp_path / "fitted.gguf",
        size=(tmp_path / "again.gguf").stat().st_size,
        **GGUF,
        **CALIBRATED,
    )
    assert damage(source, tmp_path / "fitted.gguf") < 0.8 * damage(source, tmp_path / "rounded.gguf")
    with pytest.raises(TightfitError, match="already quantized below 8 bits"):
        quantize(tmp_path / "again.gguf", tmp_path / "worse.gguf", **GGUF)


def test_size_is_filled_and_goes_to_the_matrix_that_matters(models, quantize, tmp_path):
    source = tiny.save(tmp_path / "source", "llama", **WIDE)
    tensors = {name: values.clone() for name, values in load_file(source / "model.safetensors").items()}
    tensors["model.layers.1.self_attn.o_proj.weight"] *= 30
    save_file(tensors, source / "model.safetensors")
    size = quantize(source, tmp_path / "mix.gguf", type="Q3_K_M", **GGUF, **CALIBRATED).output_bytes

    report = quantize(source, tmp_path / "out.gguf", size=size, **GGUF, **CALIBRATED)
    assert 0.98 * size < (tmp_path / "out.gguf").stat().st_size <= size
    matrices = report.layers[1].matrices
    assert matrices["model.layers.1.self_attn.o_proj"]["bits"] > matrices["model.layers.1.mlp.down_proj"]["bits"] + 1
    assert (
        types_in(tmp_path / "out.gguf")["blk.1.attn_output.weight"]
        == matrices["model.layers.1.self_attn.o_proj"]["type"]
    )
    assert damage(source, tmp_path / "out.gguf") < damage(source, tmp_path / "mix.gguf")


def test_a_table_that_no_probe_measures_gets_its_share_of_the_size(quantize, tmp_path):
    layer_types = [f"{kind}_attention" for kind in ("sliding", "sliding", "full", "sliding", "full")]
    source = tiny.save(tmp_path / "source", "gemma4_text", layer_types=layer_types)
    sizes = [quantize(source, tmp_path / f"{type}.gguf", **GGUF).output_bytes for type in ("Q5_1", "Q8_0")]
    quantize(source, tmp_path / "out.gguf", size=sum(sizes) // 2, **GGUF, **CALIBRATED | {"calibration_tokens": 192})
    assert types_in(tmp_path / "out.gguf")["per_layer_token_embd.weight"] in ("Q5_0", "Q5_1", "Q5_K", "Q6_K", "Q8_0")


def test_a_size_that_cannot_be_reached_names_the_nearest(quantize, tmp_path):
    source = tiny.save(tmp_path / "source", "llama", torch.bfloat16, **WIDE | {"intermediate_size": 2048})
    with pytest.raises(TightfitError, match=r"--size .* is too small .* The least is 2MB"):
        quantize(source, tmp_path / "small.gguf", size=500_000, **GGUF, **CALIBRATED)
    report = quantize(source, tmp_path / "large.gguf", size=10**9, **GGUF, **CALIBRATED | {"calibration_tokens": 96})
    assert f"The most that --size fills is {format_size(report.output_bytes)}" in report.notes[-1]
    assert set(types_in(tmp_path / "large.gguf").values()) == {"F32", "Q8_0"}


def test_size_leaves_rows_that_no_block_divides_in_floats(quantize, tmp_path):
    source = tiny.save(tmp_path / "source", "llama", intermediate_size=48, num_hidden_layers=1)
    size = quantize(source, tmp_path / "mix.gguf", type="Q5_0", **GGUF).output_bytes
    report = quantize(source, tmp_path / "out.gguf", size=size, **GGUF, **CALIBRATED | {"calibration_tokens": 96})
    assert report.output_bytes <= size
    assert types_in(tmp_path / "out.gguf")["blk.0.ffn_down.weight"] == "F16"


@pytest.mark.parametrize("seed", range(20))
def test_the_chosen_types_are_nearly_the_best_that_fit(seed):
    random = np.random.default_rng(seed)
    ladder = [(3, 4.4, "Q3"), (4, 1.0, "Q4"), (5, 0.6, "poor"), (6, 0.06, "Q6")]
    weights = dict(zip("abcdef", random.integers(1, 9, 6).tolist(), strict=True))
    costs = dict(zip(weights, random.lognormal(0, 1, 6).tolist(), strict=True))
    choices = {unit: [TypeChoice(bits * count, *rest) for bits, *rest in ladder] for unit, count in weights.items()}
    least = 3 * sum(weights.values())

    def totals(chosen):
        return sum(each.bytes for each in chosen), sum(
            map(lambda cost, each: cost * each.error, costs.values(), chosen)
        )

    spare = int(random.integers(0, least))
    types = choose_types(choices, costs, spare)
    size, cost = totals([next(each for each in choices[unit] if each.type == types[unit]) for unit in choices])
    all_totals = [totals(chosen) for chosen in product(*choices.values())]
    largest_step = 2 * max(weights.values())
    assert size <= least + spare
    assert cost <= min(cost for size, cost in all_totals if size <= max(least, least + spare - largest_step)) + 1e-9


@pytest.mark.threads
def test_neither_the_budget_nor_the_threads_nor_stopping_changes_a_byte(models, quantize, tmp_path, monkeypatch):
    monkeypatch.setattr(header, "MAX_FILE_BYTES", 500_000)
    source = models("granitemoe")
    recipe = GGUF | CALIBRATED | {"size": 1_100_000, "calibration": "self", "calibration_tokens": 384}
    quantize(source, tmp_path / "whole/out.gguf", threads=3, **recipe)

    out = tmp_path / "stopped/out.gguf"
    with pytest.raises(BudgetError) as refusal:
        quantize(source, out, memory="1MB", threads=1, **recipe)
    recipe |= {"memory": refusal.value.minimum_bytes, "threads": 1}
    for label, share in [("Writing calibration text", 0.5), ("Drafting", 0.6), ("Probing", 0.5), ("Quantizing", 0.6)]:
        with pytest.raises(KeyboardInterrupt):
            quantize(source, out, progress=stopping(label, share), **recipe)
        assert not list(out.parent.glob("out*"))
    quantize(source, out, **recipe)
    assert contents(out.parent) == contents(tmp_path / "whole")
    assert "out-00001-of-00003.gguf" in contents(out.parent)


def test_a_resume_with_another_template_is_refused(quantize, tmp_path):
    source = tiny.save(tmp_path / "source", "llama")
    with pytest.raises(KeyboardInterrupt):
        quantize(source, tmp_path / "out.gguf", progress=stopping("Quantizing", 0.6), **GGUF, **CALIBRATED)
    tiny.edit_json(source / "tokenizer_config.json", chat_template=tiny.TEMPLATE + " ")
    with pytest.raises(TightfitError, match="differs in the tokenizer"):
        quantize(source, tmp_path / "out.gguf", **GGUF, **CALIBRATED)


def test_splits_that_cannot_all_be_moved_into_place_are_kept(models, quantize, tmp_path, monkeypatch):
    monkeypatch.setattr(header, "MAX_FILE_BYTES", 400_000)
    names = quantize(models("llama"), tmp_path / "whole/out.gguf", **GGUF).weight_files
    out = tmp_path / "stopped/out.gguf"
    rename = Path.rename

    def rename_on_a_full_disk(path, target):
        if target == out.with_name(names[0]):
            raise OSError(errno.ENOSPC, "No space left on device")
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(TightfitError, match="No space"):
        patch.setattr(Path, "rename", rename_on_a_full_disk)
        quantize(models("llama"), out, **GGUF)
    assert not list(out.parent.glob("out*"))
    quantize(models("llama"), out, progress=stopping("Copying", 0), **GGUF)  # which it has no need to do again
    assert contents(out.parent) == contents(tmp_path / "whole")


def test_no_file_is_replaced(models, quantize, tmp_path, monkeypatch):
    (tmp_path / "mine.gguf").write_text("mine")
    (tmp_path / "out-00002-of-00002.gguf").write_text("mine")
    before = contents(tmp_path)
    monkeypatch.setattr(header, "MAX_FILE_BYTES", 400_000)
    for name in ("mine.gguf", "out.gguf"):
        with pytest.raises(TightfitError, match="already exists"):
            quantize(models("llama"), tmp_path / name, **GGUF)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["out.gguf", "--type", "Q9"], "Choose from: .*Q4_K_M"),
        (["out.gguf", "--size", "1MB"], "--calibration self"),
        (["out.gguf", "--size", "1MB", "--type", "Q8_0"], "only one of them"),
        (["out.gguf", "--bits", 4], "--bits is for safetensors"),
        (["out.gguf", "--format", "mlx"], "written as a folder"),
        (["out.gguf", "--plot", "out.gguf/errors.png"], "folder is missing"),
        (["out", "--type", "Q8_0"], "ends in .gguf"),
    ],
)
def test_options_that_do_not_suit_the_output(arguments, message, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert re.search(message, command("quantize", models("llama"), *arguments).refusal)
    assert not os.listdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--type", "IQ2_M"], ["--size", "9MB", "--calibration", "self"]], ids=" ".join)
def test_the_smallest_budget_is_a_ceiling(flags, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 512, "vocab_size": 8192}
    source = tiny.save(tmp_path / "source", "granitemoe", **sizes)
    arguments = ["quantize", source, tmp_path / "out.gguf", *flags, "--calibration-tokens", 1024, "--json"]
    minimum = measured("plan", source, "--for", "quantize", *arguments[2:], "--memory", "1MB").json["minimum_bytes"]
    ran = measured(*arguments, "--memory", minimum)
    assert ran.status == 0, ran.err
    assert ran.peak <= minimum
    assert json.loads(ran.out)["output_bytes"] == (tmp_path / "out.gguf").stat().st_size
