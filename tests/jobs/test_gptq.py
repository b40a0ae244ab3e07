"""Quantizing with calibration: the method, `--size`, the budget, and resuming."""

import json
import os
import shutil
import signal
import subprocess
import time
from types import SimpleNamespace

import numpy as np
import packers
import pytest
import tiny
import torch
from commands import TIGHTFIT
from commands import forked as command
from safetensors.torch import load_file, save_file
from tiny import CALIBRATED, contents, stopping

from tightfit import BudgetError, CheckpointError, TightfitError

pytestmark = pytest.mark.usefixtures("own_cores")

IDS, WEIGHTS = tiny.unseen_ids(), "model.safetensors"
FLAGS = [part for name, value in CALIBRATED.items() for part in (f"--{name.replace('_', '-')}", str(value))]


def damage(source, folder):
    return np.median(tiny.kl(tiny.logits(source, IDS), tiny.logits(folder, IDS)))


def weight_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


@pytest.mark.parametrize("family", tiny.DISTINCT)
@pytest.mark.slow
def test_gptq_beats_rounding_on_unseen_text(family, checkpoints, quantize, tmp_path):
    source = checkpoints(family)
    report = quantize(source, tmp_path / "out", **CALIBRATED)
    assert all(layer.error < layer.rounding_error for layer in report.layers)
    assert damage(source, tmp_path / "out") < damage(source, checkpoints(family, "int4"))
    assert report.output_bytes == weight_bytes(tmp_path / "out") == weight_bytes(checkpoints(family, "int4"))


def test_the_report_is_measured_on_the_quantized_models_own_inputs(checkpoints, quantize, tmp_path, monkeypatch):
    monkeypatch.setattr("tightfit.jobs.quantize.drift.STRENGTH", 0)  # so the weights to quantize are the source's
    monkeypatch.setattr("tightfit.jobs.quantize.noise_chunks.TEXT_CHUNKS_FOR_EACH", 100)
    source, inputs, routes = checkpoints("mixtral"), {}, []
    report = quantize(source, tmp_path / "out", **CALIBRATED)
    before, after = load_file(source / WEIGHTS), tiny.decoded_tensors(tmp_path / "out")
    model = tiny.oracle(tiny.save_decoded(tmp_path / "out", tmp_path / "decoded"))
    layer = model.model.layers[1]
    for name, module in {"o_proj": layer.self_attn.o_proj, "lm_head": model.lm_head}.items():
        module.register_forward_pre_hook(lambda _, given, name=name: inputs.update({name: given[0].flatten(0, 1)}))
    layer.mlp.experts.register_forward_pre_hook(lambda _, given: routes.extend(given))
    ids = tiny.byte_tokenizer().encode(tiny.LICENCE.read_text().lstrip("\n")).ids
    with torch.no_grad():
        model(torch.tensor(ids[:768]).reshape(-1, 96))

    def energies(x, name):
        return np.array([(x @ each.T).square().sum() for each in (before[name] - after[name], before[name].float())])

    def reported(place, ending):
        return next(each["error"] for name, each in report.layers[place].matrices.items() if name.endswith(ending))

    x, chosen, shares = routes
    downs, loads = 0, []
    for expert in range(5):
        tokens, ranks = torch.where(chosen == expert)
        gate, up, down = (f"model.layers.1.block_sparse_moe.experts.{expert}.w{n}.weight" for n in (1, 3, 2))
        inner = torch.nn.functional.silu(x[tokens] @ after[gate].T) * (x[tokens] @ after[up].T)
        downs, loads = downs + energies(inner * shares[tokens, ranks, None], down), [*loads, len(tokens)]
    attention = energies(inputs["o_proj"], "model.layers.1.self_attn.o_proj.weight")
    head = energies(inputs["lm_head"], "lm_head.weight")
    assert reported(1, "o_proj") == pytest.approx(np.divide(*attention), rel=0.02)
    assert reported(1, "experts.down") == pytest.approx(np.divide(*downs), rel=0.02)
    assert reported(-1, "lm_head") == pytest.approx(np.divide(*head), rel=0.02)
    assert report.layers[1].least_expert_tokens == pytest.approx(min(loads), abs=8)


def test_a_tall_matrix_is_measured_on_a_sample_that_some_blocks_of_rows_miss(quantize, tmp_path, monkeypatch):
    source = tiny.save(tmp_path / "source", "llama", vocab_size=16384, num_hidden_layers=1)
    monkeypatch.setattr("tightfit.jobs.quantize.source_reader._BLOCK_BYTES", 3 * 4096)
    sampled = quantize(source, tmp_path / "sampled", **CALIBRATED).layers[-1]
    monkeypatch.setattr("tightfit.jobs.quantize.solver._MIN_MEASURED_ROWS", 10**6)
    whole = quantize(source, tmp_path / "whole", **CALIBRATED).layers[-1]
    assert sampled.error == pytest.approx(whole.error, rel=0.25)
    assert contents(tmp_path / "sampled") == contents(tmp_path / "whole")


def test_experts_with_few_tokens_or_none_are_rounded(checkpoints, quantize, tmp_path):
    source, text = checkpoints("qwen3_moe"), tmp_path / "one letter.txt"
    text.write_text("a" * 100)
    report = quantize(source, tmp_path / "out", calibration=text, min_expert_tokens=0, only="experts")
    assert [(layer.least_expert_tokens, layer.fallbacks) for layer in report.layers] == [(0, 5), (0, 5)]
    assert "has only 100 tokens" in report.notes[0]
    quantize(source, tmp_path / "few", calibration=text, only="experts")
    quantize(source, tmp_path / "rounded", only="experts")
    few, rounded = contents(tmp_path / "few"), contents(tmp_path / "rounded")
    assert few.pop("README.md") != rounded.pop("README.md")  # the model cards say how each was made
    assert few == rounded
    ours, rounded = (tiny.decoded_tensors(tmp_path / name) for name in ("out", "rounded"))
    assert sum(torch.equal(ours[name], rounded[name]) for name in ours if ".experts." in name) == 2 * 5 * 3


@pytest.mark.parametrize("format", ["fp8-block", "fp8-tensor", "fp8-stacked"])
def test_an_fp8_source(format, checkpoints, quantize, tmp_path):
    source = checkpoints(packers.FORMATS[format][0], format)
    quantize(source, tmp_path / "out", **CALIBRATED)
    quantize(source, tmp_path / "experts", only="experts", **CALIBRATED)
    quantize(source.with_name(f"{source.name}-decoded"), tmp_path / "rounded")
    assert 0 < damage(source, tmp_path / "experts") < damage(source, tmp_path / "out")
    assert damage(source, tmp_path / "out") < damage(source, tmp_path / "rounded")


@pytest.mark.parametrize(("family", "format"), [("llama", "compressed-tensors"), ("granitemoe", "mlx")])
def test_size_is_filled_and_never_passed(family, format, checkpoints, quantize, tmp_path):
    source, recipe = checkpoints(family), CALIBRATED | {"format": format}
    narrow = quantize(source, tmp_path / "narrow", **recipe).output_bytes
    quantize(source, tmp_path / "out", size=(size := int(1.3 * narrow)), **recipe)
    assert 0.95 * size < weight_bytes(tmp_path / "out") <= size
    assert damage(source, tmp_path / "out") < 0.7 * damage(source, tmp_path / "narrow")
    widest = quantize(source, tmp_path / "widest", size=10**9, **recipe)
    assert {each["bits"] for layer in widest.layers for each in layer.matrices.values()} == {8}
    with pytest.raises(TightfitError, match="--size"):
        quantize(source, tmp_path / "none", size=int(0.95 * narrow), **recipe)


def test_size_finds_the_matrix_that_matters(llama, quantize, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "tightfit.jobs.quantize.noise_chunks.TEXT_CHUNKS_FOR_EACH", 100
    )  # on noise, layer 0 matters too
    tensors = {name: values.clone() for name, values in load_file(llama / WEIGHTS).items()}
    tensors["model.layers.2.self_attn.o_proj.weight"] *= 30
    tensors["model.layers.2.self_attn.o_proj.weight"][:, ::32] *= 8  # which coarsen every group,
    tensors["model.layers.2.self_attn.v_proj.weight"][::8] = 0  # and meet no input
    tensors["model.layers.2.self_attn.v_proj.bias"][::8] = 0
    save_file(tensors, llama / WEIGHTS)
    narrow = quantize(llama, tmp_path / "narrow", head_bits=16).output_bytes
    report = quantize(llama, tmp_path / "out", size=narrow + 6000, head_bits=16, **CALIBRATED)
    wide = [name for layer in report.layers for name, each in layer.matrices.items() if each["bits"] == 8]
    assert wide == ["model.layers.2.self_attn.o_proj"]


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3"])
@pytest.mark.threads
def test_the_budget_and_the_threads_change_no_byte(family, checkpoints, quantize, tmp_path):
    recipe = CALIBRATED | {"rank": 4, "size": 10**6}
    with pytest.raises(BudgetError) as refusal:
        quantize(checkpoints(family), tmp_path / "least", memory="1MB", threads=1, **recipe)
    quantize(checkpoints(family), tmp_path / "least", memory=refusal.value.minimum_bytes, threads=1, **recipe)
    quantize(checkpoints(family), tmp_path / "most", threads=3, **recipe)
    assert contents(tmp_path / "least") == contents(tmp_path / "most")


@pytest.mark.threads
def test_experts_whose_hessians_do_not_all_fit(checkpoints, quantize, tmp_path, monkeypatch):
    quantize(checkpoints("qwen3_moe"), tmp_path / "together", **CALIBRATED)
    monkeypatch.setattr("tightfit.jobs.quantize.input_statistics._HESSIANS_SHARE", 0)
    quantize(checkpoints("qwen3_moe"), tmp_path / "apart", **CALIBRATED)
    assert contents(tmp_path / "together") == contents(tmp_path / "apart")


@pytest.mark.threads
def test_a_job_stopped_again_and_again(checkpoints, quantize, tmp_path):
    source, recipe = checkpoints("mixtral"), CALIBRATED | {"rank": 2, "size": 750_000}
    whole = quantize(source, tmp_path / "whole", **recipe)
    for label, share in [("Copying", 0.5), ("Drafting", 0.5), ("Probing", 0.5), *[("Quantizing", 0.6)] * 2]:
        with pytest.raises(KeyboardInterrupt):
            quantize(source, tmp_path / "out", progress=stopping(label, share), **recipe)
        assert not (tmp_path / "out").exists()
    resumed = quantize(source, tmp_path / "out", threads=1, progress=stopping("Copying", 0), **recipe)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert [layer.matrices for layer in resumed.layers] == [layer.matrices for layer in whole.layers]
    assert sorted(os.listdir(tmp_path)) == ["out", "whole"]


@pytest.mark.threads
def test_a_killed_job_resumes(quantize, tmp_path):
    source = tiny.save(tmp_path / "source", "granitemoe", num_hidden_layers=12)
    arguments = ["quantize", str(source), str(tmp_path / "out"), *FLAGS]
    with subprocess.Popen([*TIGHTFIT, *arguments]) as process:
        while process.poll() is None and not (tmp_path / ".out.tightfit-partial/journal.json").exists():
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "Resuming" in command(*arguments).err
    quantize(source, tmp_path / "whole", **CALIBRATED)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_a_job_of_version_1_computes_its_hidden_states_again(checkpoints, quantize, tmp_path):
    source, partial = checkpoints("mixtral"), tmp_path / ".out.tightfit-partial"
    with pytest.raises(KeyboardInterrupt):
        quantize(source, tmp_path / "out", progress=stopping("Quantizing", 0.6), **CALIBRATED)
    progress = json.loads((partial / "journal.json").read_text())["progress"]
    del progress["model"]["states"]
    tiny.edit_json(partial / "journal.json", version=1, progress=progress)
    for path in partial.glob("*states*"):
        path.write_bytes(bytes(1000))
    assert progress["model"]["done"] == 1
    quantize(source, tmp_path / "out", **CALIBRATED)
    quantize(source, tmp_path / "whole", **CALIBRATED)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.parametrize(("name", "format"), [("out", "compressed-tensors"), ("out.gguf", "gguf")])
def test_a_job_that_stops_while_it_copies_goes_on_from_there(
    name, format, checkpoints, quantize, tmp_path, monkeypatch
):
    monkeypatch.setattr("tightfit.jobs.quantize.checkpoint_writer._JOURNALED_COPY_BYTES", 1)
    source, out = checkpoints("llama"), tmp_path / "stopped" / name
    quantize(source, tmp_path / "whole" / name, format=format)
    with pytest.raises(KeyboardInterrupt):
        quantize(source, out, format=format, progress=stopping("Copying", 0.05))
    assert json.loads((out.parent / f".{name}.tightfit-partial/journal.json").read_text())["progress"]["model"][
        "copied"
    ]
    quantize(source, out, format=format)
    assert contents(out.parent) == contents(tmp_path / "whole")


def test_a_resume_of_another_job_is_refused(llama, quantize, tmp_path):
    out, other = tmp_path / "out", tmp_path / "other.txt"
    with pytest.raises(KeyboardInterrupt):
        quantize(llama, out, progress=stopping("Quantizing", 0.5), **CALIBRATED)
    other.write_text(tiny.LICENCE.read_text().upper())
    before = contents(tmp_path)
    for change, flag in [({"damp": 0.1}, "--damp"), ({"calibration": other}, "--calibration")]:
        with pytest.raises(TightfitError, match=f"differs in {flag}. Resume it as it was, or remove .*partial"):
            quantize(llama, out, **CALIBRATED | change)
    os.utime(llama / WEIGHTS, (0, 0))
    with pytest.raises(TightfitError, match="differs in the source"):
        quantize(llama, out, **CALIBRATED)
    assert contents(tmp_path) == before
    tiny.edit_json(tmp_path / ".out.tightfit-partial/journal.json", version=3)
    with pytest.raises(TightfitError, match="A later tightfit"):
        quantize(llama, out, **CALIBRATED)


def test_too_little_disk_is_found_first(checkpoints, quantize, tmp_path, monkeypatch):
    size = weight_bytes(checkpoints("llama", "int4"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=size + 100_000))
    with pytest.raises(TightfitError, match=r"needs .* of disk, and .* is free"):
        quantize(checkpoints("llama"), tmp_path / "out", **CALIBRATED)  # its hidden states do not fit
    assert not os.listdir(tmp_path)
    quantize(checkpoints("llama"), tmp_path / "out")


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["layers.1.mlp.up_proj.weight", "layers.1.input_layernorm.weight", "norm.weight"])
def test_a_source_that_is_not_finite(name, value, llama, quantize, tmp_path):
    tensors = {name: values.clone() for name, values in load_file(llama / WEIGHTS).items()}
    tensors[f"model.{name}"][7] = value
    save_file(tensors, llama / WEIGHTS)
    with pytest.raises(CheckpointError, match=r"holds a NaN|is not finite"):
        quantize(llama, tmp_path / "out", **CALIBRATED)
    assert os.listdir(tmp_path) == ["llama"]


def test_the_command_reports_as_a_table_as_json_and_as_a_plot(checkpoints, tmp_path):
    start = "quantize", checkpoints("mixtral")
    assert "add --calibration FILE" in command(*start, tmp_path / "a", "--method", "gptq").refusal
    assert "folder is missing" in command(*start, tmp_path / "a", "--plot", tmp_path / "no/plot.png").refusal
    heading, *rows, last = command(*start, tmp_path / "a", *FLAGS, "--rank", 4).out.splitlines()
    assert heading.split("  ")[:5] == ["Layer", "Rounding error", "GPTQ error", "With adapter", "Least tokens"]
    assert "The adapter is" in last
    report = command(*start, tmp_path / "b", *FLAGS, "--rank", 4, "--json", "--plot", tmp_path / "b/errors.png").json
    fields = "rounding_error", "error", "compensated_error"
    printed = [[str(layer["layer"]), *(f"{layer[field]:.5f}" for field in fields)] for layer in report["layers"]]
    assert [row.split()[:4] for row in rows] == printed
    assert (tmp_path / "b/errors.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((tmp_path / "b/compensation/adapter_config.json").read_text())["r"] == 4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4_text", "nemotron_h", "kimi_linear", "qwen4"])
def test_a_size_and_an_adapter_suit_layers_of_unusual_names_and_branches(family, checkpoints, quantize, tmp_path):
    source = checkpoints(family)
    size = quantize(source, tmp_path / "rounded").output_bytes * 3 // 2
    report = quantize(source, tmp_path / "out", size=size, rank=2, **tiny.CALIBRATED | {"calibration_tokens": 192})
    assert report.adapter_bytes and report.output_bytes <= size
    folders = source, tmp_path / "rounded", tmp_path / "out"
    exact, rounded, fitted = (tiny.logits(folder, tiny.unseen_ids(80)) for folder in folders)
    assert tiny.kl(exact, fitted).mean() < tiny.kl(exact, rounded).mean() / 2
