"""`quantize`, and the compressed-tensors format both ways."""

import errno
import json
import shutil

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from tiny import contents

import tightfit
from tightfit import CheckpointError, TightfitError

pytestmark = pytest.mark.usefixtures("own_cores")

IDS, WEIGHTS = tiny.ids(100), "model.safetensors"


@pytest.mark.parametrize("family", tiny.DISTINCT)
def test_int4_runs_as_its_decoded_weights_do(family, checkpoints, tmp_path):
    folder = checkpoints(family, "int4")
    decoded = tiny.save_decoded(folder, tmp_path / "decoded")
    divergence = tiny.kl(tiny.oracle_logits(tiny.oracle(decoded), IDS), tiny.logits(folder, IDS))
    # Random sigmoid routers have many near ties, of full weight.
    if "n_routed_experts" in tiny.FAMILIES[family] or family == "minimax_m2":
        assert np.median(divergence) <= 0.001
    else:
        assert divergence.mean() <= 0.005
    source = load_file(checkpoints(family) / WEIGHTS)
    for name, values in tiny.decoded_tensors(folder).items():
        error = (values - source[name]).float().norm() / values.float().norm()
        untouched = values.ndim == 1 or "router" in name or ".gate." in name
        assert error <= (0 if untouched else 0.01 if "embed" in name or "head" in name else 0.09), name


RENAMED_ON_LOAD = ["deepseek_v4", "glm5_next", "kimi_linear", "nemotron_h", "qwen4_moe"]


@pytest.mark.parametrize("family", [*RENAMED_ON_LOAD, "gemma4"])
def test_transformers_refuses_the_families_that_it_would_misread(family, checkpoints):
    with pytest.raises(ValueError, match="quantization_status"):
        tiny.oracle(checkpoints(family, "int4"))


@pytest.mark.parametrize("family", sorted(set(tiny.DISTINCT) - {*tiny.STACKED, *tiny.BUILT_AS, *RENAMED_ON_LOAD}))
def test_transformers_loads_what_we_write(family, quantize, tmp_path):
    assert not quantize(tiny.save(tmp_path / "source", family, torch.float32), tmp_path / "out").notes
    decoded = tiny.oracle(tiny.save_decoded(tmp_path / "out", tmp_path / "decoded"))
    theirs = tiny.oracle_logits(tiny.oracle(tmp_path / "out"), IDS)
    np.testing.assert_allclose(theirs, tiny.oracle_logits(decoded, IDS), atol=1e-4)


@pytest.mark.parametrize(
    ("recipe", "changed"),
    [({"only": "experts"}, [".experts."]), ({"embedding_bits": 8}, [".experts.", "_proj", "head", "embed"])],
)
def test_only_what_is_asked_for_changes(recipe, changed, quantize, tmp_path):
    source = tiny.save(tmp_path / "source", "mixtral", torch.float32)
    assert not quantize(source, tmp_path / "out", **recipe).notes
    before, after = load_file(source / WEIGHTS), load_file(tmp_path / "out" / WEIGHTS)
    same = {name for name, values in before.items() if name in after and torch.equal(values, after[name])}
    assert same == {name for name in before if not any(part in name for part in changed)}
    expected = tiny.oracle_logits(tiny.oracle(tiny.save_decoded(tmp_path / "out", tmp_path / "decoded")), IDS)
    np.testing.assert_allclose(tiny.oracle_logits(tiny.oracle(tmp_path / "out"), IDS), expected, atol=1e-4)
    assert tiny.kl(expected, tiny.logits(tmp_path / "out", IDS)).mean() <= 0.005


def test_options_that_do_not_suit_the_model(checkpoints, quantize, tmp_path):
    with pytest.raises(TightfitError, match="has no experts"):
        quantize(checkpoints("llama"), tmp_path / "out", only="experts")
    with pytest.raises(TightfitError, match="head is its embedding"):
        quantize(checkpoints("qwen2"), tmp_path / "out", head_bits=8, embedding_bits=4)


def test_what_transformers_would_not_load_is_said(checkpoints, quantize, tmp_path):
    assert "tied embedding of 4 bits" in quantize(checkpoints("qwen2"), tmp_path / "b", head_bits=4).notes[0]
    assert "an embedding of 4 bits" in quantize(checkpoints("llama"), tmp_path / "c", embedding_bits=4).notes[0]


@pytest.mark.parametrize(
    "recipe", [{"bits": 8}, {"head_bits": 4}, {"head_bits": 16}, {"embedding_bits": 4}, {"group_size": 96}], ids=str
)
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_other_recipes(family, recipe, isa, checkpoints, quantize, tmp_path):
    quantize(checkpoints(family), tmp_path / "out", **recipe)
    decoded = tiny.save_decoded(tmp_path / "out", tmp_path / "decoded")
    assert tiny.kl(tiny.logits(decoded, IDS), tiny.logits(tmp_path / "out", IDS)).mean() < 0.002


@pytest.mark.parametrize(
    ("bits", "strategy", "format"),
    [(4, "group", "pack-quantized"), (8, "group", "pack-quantized"), (8, "channel", "int-quantized")],
)
def test_we_load_what_the_formats_own_library_writes(bits, strategy, format, checkpoints, tmp_path):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = tiny.oracle(checkpoints("llama"))
    weights = {"num_bits": bits, "strategy": strategy, "group_size": 32 if strategy == "group" else None}
    groups = {"all": {"targets": ["Linear"], "weights": weights, "format": format}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            values = module.weight.detach().reshape(*module.weight_scale.shape, -1)
            scale, _ = calculate_qparams(values.amin(-1), values.amax(-1), module.quantization_scheme.weights)
            module.weight_scale.data = scale
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=format)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert load_file(tmp_path / WEIGHTS)["model.layers.0.mlp.up_proj.weight_scale"].shape[0] == 160
    assert tiny.kl(tiny.oracle_logits(tiny.oracle(tmp_path), IDS), tiny.logits(tmp_path, IDS)).mean() < 0.002


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"symmetric": False}, "has no tensor .*weight_zero_point"),
        ({"num_bits": 3}, "num_bits 3 is not supported"),
        ({"type": "complex"}, "type 'complex' is not supported"),
        ({"strategy": "block"}, "strategy 'block' is not supported"),
    ],
)
def test_other_schemes_are_refused_by_name(change, message, checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints("llama", "int4"), tmp_path / "copy")
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    settings["config_groups"]["group_0"]["weights"].update(change)
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    with pytest.raises(CheckpointError, match=message):
        tightfit.load(folder)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [("weight_scale", torch.ones(301, 2)), ("weight_scale", torch.ones(1)), ("weight_g_idx", torch.ones(96))],
)
def test_tensors_that_disagree_with_their_codes(name, tensor, checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints("llama", "int4"), tmp_path / "copy")
    save_file(load_file(checkpoints("llama", "int4") / WEIGHTS) | {f"lm_head.{name}": tensor}, folder / WEIGHTS)
    with pytest.raises(CheckpointError, match=f"lm_head.*{name}"):
        tightfit.load(folder)


def test_widths_that_the_group_does_not_divide(quantize, tmp_path):
    source = tiny.save(tmp_path / "source", "llama", torch.float32, hidden_size=192, intermediate_size=100)
    notes = quantize(source, tmp_path / "out", group_size=128).notes
    assert ["used groups of 96" in notes[0], "down_proj and 2 more: left unquantized" in notes[1]] == [True, True]
    assert (
        tiny.kl(tiny.oracle_logits(tiny.oracle(tmp_path / "out"), IDS), tiny.logits(tmp_path / "out", IDS)).mean()
        < 0.005
    )


def test_side_files_are_copied_and_other_weights_are_not(llama, quantize, tmp_path):
    wanted = ["NOTICE", "LICENSE", "templates/tools.jinja", "extra_head.safetensors", "2_Dense/model.safetensors"]
    for name in (*wanted, "pytorch_model.bin", "onnx/model.onnx", "consolidated.safetensors", ".git/HEAD"):
        (llama / name).parent.mkdir(exist_ok=True)
        (llama / name).write_text(name)
    before = contents(llama)
    report = quantize(llama, tmp_path / "out")
    assert report.output_bytes == sum(path.stat().st_size for path in (tmp_path / "out").rglob("*.safetensors"))
    copied = {name for name, data in contents(tmp_path / "out").items() if before.get(name) == data}
    assert copied == {*wanted, "tokenizer.json", "tokenizer_config.json", "generation_config.json"}
    assert contents(llama) == before


def test_shards_and_small_pieces_change_nothing(checkpoints, quantize, tmp_path, monkeypatch):
    monkeypatch.setattr("tightfit.jobs.quantize.shards.SHARD_BYTES", 100_000)
    monkeypatch.setattr("tightfit.jobs.quantize.source_reader._BLOCK_BYTES", 3 * 4096)
    source, whole = checkpoints("granitemoe"), tmp_path / "whole"
    quantize(source, tmp_path / "out")
    monkeypatch.undo()
    quantize(source, whole)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 3
    assert np.array_equal(tiny.logits(tmp_path / "out", IDS), tiny.logits(whole, IDS))


def test_nothing_is_overwritten(llama, checkpoints, quantize, tmp_path):
    (tmp_path / "link").symlink_to(llama)
    (tmp_path / "file").write_text("mine")
    before = contents(tmp_path)
    for out in (llama, llama / "inner", tmp_path / "link", tmp_path / "file", tmp_path):
        with pytest.raises(TightfitError, match=r"Choose a new folder"):
            quantize(llama, out)
    with pytest.raises(TightfitError, match="already quantized"):
        quantize(checkpoints("llama", "int4"), tmp_path / "again")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("failure", "seen"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "Full"), TightfitError)]
)
def test_a_failure_leaves_nothing(failure, seen, checkpoints, quantize, tmp_path, monkeypatch):
    source = checkpoints("llama")

    def fail(*_):
        raise failure

    monkeypatch.setattr(shutil, "copyfile", fail)
    with pytest.raises(seen):
        quantize(source, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_the_source_and_the_current_folder_are_never_replaced(llama, quantize, tmp_path, monkeypatch):
    source = llama.rename(tmp_path / ".out.tightfit-partial")
    with pytest.raises(TightfitError, match="would change the source"):
        quantize(source, tmp_path / "out")
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    with pytest.raises(TightfitError, match="current folder"):
        quantize(source, tmp_path / "here")


def test_what_a_killed_run_left_is_replaced(checkpoints, quantize, tmp_path):
    (tmp_path / ".out.tightfit-partial").mkdir()
    (tmp_path / ".out.tightfit-partial/old").touch()
    quantize(checkpoints("llama"), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert contents(tmp_path / "out") == contents(checkpoints("llama", "int4"))


def test_a_nan_in_the_source(llama, checkpoints, quantize, tmp_path):
    tensors = {name: values.clone() for name, values in load_file(checkpoints("llama") / WEIGHTS).items()}
    tensors["lm_head.weight"][7, 7] = torch.nan
    save_file(tensors, llama / WEIGHTS)
    with pytest.raises(CheckpointError, match=r"lm_head\.weight holds a NaN"):
        quantize(llama, tmp_path / "out")
