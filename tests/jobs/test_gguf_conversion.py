"""Converts tiny models to GGUF: what is copied, rounded or refused. test_gguf_families.py has every family."""

import shutil
import tracemalloc

import gguf
import mtp_models
import numpy as np
import packers
import pytest
import tiny
import torch
from gguf_export import export, open_source, source_reader
from gguf_files import read_gguf
from safetensors.torch import save_file

import tightfit
from tightfit.errors import CheckpointError
from tightfit.jobs.quantize.gguf import header, tensor_plan, writer
from tightfit.jobs.quantize.gguf.conversion import GgufConversion
from tightfit.jobs.quantize.gguf.transfers import RowPlacement
from tightfit.jobs.quantize.recipe import Recipe

TOKENS = tiny.ids(40)
SQUARE_DELTA = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}


def types_in(file):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}


def q8_0_files(conversion):
    return conversion.files(conversion.types_of_mix("Q8_0", calibrated=False), file_name="m.gguf", type_name=None)


def median_kl(reference, model):
    return np.median(tiny.kl(tiny.logits(reference, TOKENS), tiny.logits(model, TOKENS)))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Returns a function that gives a family's tiny model, with settings that llama.cpp can follow."""
    root = tmp_path_factory.mktemp("models")
    settings = {
        "deepseek_v3": {"attention_bias": False},
        "gemma2": {"query_pre_attn_scalar": 32},
        "gpt_oss": {"swiglu_limit": 7.0},
        "olmoe": {"clip_qkv": None, "num_key_value_heads": 4},
        "qwen3_moe": {"sliding_window": None, "mlp_only_layers": [], "norm_topk_prob": True},
        "qwen3_5_text": SQUARE_DELTA,
    }

    def model(family):
        folder = root / family
        return folder if folder.exists() else tiny.save(folder, family, **settings.get(family, {}))

    return model


@pytest.mark.parametrize("seed", range(5))
def test_rows_reach_their_places_in_blocks_of_any_size(seed):
    random = np.random.default_rng(seed)
    data = random.integers(0, 256, (60, 3), np.uint8)
    shuffled = random.permutation(60)[:40]
    for placement in (RowPlacement("", shuffled, range(5, 45)), RowPlacement("", range(10, 50), range(5, 45))):
        tensor = np.zeros((45, 3), np.uint8)
        cuts = [0, *np.sort(random.choice(np.arange(1, 60), 4, replace=False)).tolist()]
        for first_row, block in zip(cuts, np.split(data, cuts[1:]), strict=True):
            for row, run in placement.runs(first_row, block):
                tensor[row : row + len(run)] = run
        assert np.array_equal(tensor[5:], data[np.asarray(placement.source_rows)])


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "qwen3_5_text"])
def test_a_q8_0_file_is_close_to_its_source_and_can_be_a_source_itself(family, models, tmp_path):
    file = export(models(family), tmp_path / "q8.gguf", "Q8_0")
    types = types_in(file)
    assert types["token_embd.weight"] == types["blk.1.attn_output.weight"] == "Q8_0"
    assert {type for name, type in types.items() if "norm" in name or "gate_inp" in name} == {"F32"}
    assert median_kl(models(family), file) < 2e-3
    assert median_kl(file, export(file, tmp_path / "floats.gguf")) < 1e-3


def test_splits_hold_the_same_model(models, tmp_path, monkeypatch):
    whole = export(models("granitemoe"), tmp_path / "whole.gguf")
    monkeypatch.setattr(header, "MAX_FILE_BYTES", whole.stat().st_size // 3)
    first = export(models("granitemoe"), tmp_path / "split.gguf")
    assert first.name.startswith("split-00001-of-")
    assert np.array_equal(tiny.logits(first, TOKENS), tiny.logits(whole, TOKENS))


@pytest.fixture(scope="module")
def mxfp4(models, tmp_path_factory):
    out = tmp_path_factory.mktemp("mxfp4") / "model"
    packers.convert(models("gpt_oss"), out, "mxfp4")
    return out


def test_mxfp4_experts_are_copied_exactly(mxfp4, tmp_path):
    conversion = GgufConversion(open_source(mxfp4))
    assert not [matrix for matrix in conversion.matrices if matrix.role == "expert"]
    assert "The source has 9 tensors in MXFP4, copied without change." in conversion.notes

    file = export(mxfp4, tmp_path / "copied.gguf")
    *_, expected = read_gguf(export(mxfp4.with_name("model-decoded"), tmp_path / "decoded.gguf"))
    *_, again = read_gguf(export(file, tmp_path / "again.gguf", "Q8_0"))
    *_, found = read_gguf(file)
    for name in (f"blk.2.ffn_{part}_exps.weight" for part in ("gate", "up", "down")):
        assert np.array_equal(gguf.quants.dequantize(found[name], gguf.GGMLQuantizationType.MXFP4), expected[name])
        assert np.array_equal(again[name], found[name])


class _StopError(Exception):
    pass


def test_writing_the_other_tensors_resumes_after_what_was_reported(mxfp4, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_COPIED_BYTES", 3000)
    spec = open_source(mxfp4)
    conversion = GgufConversion(spec)
    files = q8_0_files(conversion)
    reported = []

    def stop_midway(size):
        reported.append(size)
        if sum(reported) > files.other_bytes // 2:
            raise _StopError

    for folder in ("whole", "resumed"):
        (tmp_path / folder).mkdir()
    with source_reader(spec, conversion, files) as source:
        files.create(tmp_path / "whole").write_others(source, lambda size: None)
        with pytest.raises(_StopError):
            files.create(tmp_path / "resumed").write_others(source, stop_midway)
        files.create(tmp_path / "resumed").write_others(source, reported.append, done_bytes=sum(reported))
    assert sum(reported) == files.other_bytes
    assert tiny.contents(tmp_path / "resumed") == tiny.contents(tmp_path / "whole")


def test_kv_b_is_split_a_few_heads_at_a_time_within_the_declared_memory(tmp_path, monkeypatch):
    wide = {"num_attention_heads": 32, "num_key_value_heads": 32, "kv_lora_rank": 256, "qk_nope_head_dim": 64}
    folder = tiny.save(tmp_path / "model", "kimi_k2", num_hidden_layers=2, **wide)
    *_, expected = read_gguf(export(folder, tmp_path / "at-once.gguf"))
    monkeypatch.setattr(tensor_plan, "_KV_B_WEIGHTS_AT_ONCE", 3 * 88 * 256)
    *_, found = read_gguf(export(folder, tmp_path / "in-groups.gguf"))
    assert all(np.array_equal(found[name], values) for name, values in expected.items())

    spec = open_source(folder)
    conversion = GgufConversion(spec)
    files = q8_0_files(conversion)
    output = files.create(tmp_path)
    with source_reader(spec, conversion, files) as source:
        tracemalloc.start()
        output.write_others(source, lambda size: None)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak_bytes < files.min_host_bytes < 4 * 32 * 88 * 256


def test_an_fp8_source_gives_the_file_of_its_decoded_weights(tmp_path):
    source = tiny.save(tmp_path / "source", "kimi_k2", hidden_size=128)
    packers.convert(source, tmp_path / "fp8", "fp8-block")
    *_, found = read_gguf(export(tmp_path / "fp8", tmp_path / "fp8.gguf"))
    *_, expected = read_gguf(export(tmp_path / "fp8-decoded", tmp_path / "decoded.gguf"))
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-5, err_msg=name)


@pytest.mark.parametrize("family", ["kimi_k2", "qwen3_5_text"])
def test_the_mtp_head_is_kept_in_the_types_of_the_last_layer(family, tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.FAMILIES, family, tiny.FAMILIES[family] | (SQUARE_DELTA if "qwen" in family else {}))
    folder = mtp_models.save(tmp_path, family)
    types = types_in(export(folder, tmp_path / "small.gguf", "Q4_0"))
    matrix = "ffn_up" if "qwen" in family else "ffn_up_exps"
    assert types[f"blk.3.{matrix}.weight"] == types[f"blk.2.{matrix}.weight"] == "Q4_0"

    def head_tensors(model):
        decoder, resolver = open_source(model).mtp_head()
        return len(decoder.layers[0].needs.vectors), resolver.has(decoder.layers[0].needs.linears["join"][0].module)

    file = export(folder, tmp_path / "floats.gguf")
    assert head_tensors(file) == head_tensors(folder)
    *_, tensors = read_gguf(file)
    stored = tiny.stored_tensors(folder, r"mtp\.pre_fc_norm_hidden|.*\.hnorm").popitem()[1].float().numpy()
    assert np.array_equal(tensors["blk.3.nextn.hnorm.weight"], stored + ("qwen" in family))
    with tightfit.load(file, draft="mtp") as drafting, tightfit.load(folder) as plain:
        options = {"max_tokens": 4, "temperature": 0}
        assert drafting.generate("Hello", **options).text == plain.generate("Hello", **options).text


def test_a_window_that_llama_cpp_lacks_ends_the_context(models, tmp_path):
    (note,) = GgufConversion(open_source(models("mistral"))).notes
    assert "70 tokens" in note
    assert "sliding_window" in note
    _, metadata, _ = read_gguf(export(models("mistral"), tmp_path / "m.gguf"))
    assert metadata["llama.context_length"] == 70


def edited(folder, out, **settings):
    shutil.copytree(folder, out)
    tiny.edit_json(out / "config.json", **settings)
    return out


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"rope_parameters": {**tiny.YARN, "beta_slow": 2.0}}),
        ("llama", {"rope_parameters": {**tiny.YARN, "truncate": False}}),
        ("mistral", {"sliding_window": 70, "rope_parameters": tiny.YARN}),
        ("granitemoe", {"norm_topk_prob": False}),
        ("olmoe", {"clip_qkv": 1.5}),
        ("olmoe", {"norm_topk_prob": True}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("gpt_oss", {"swiglu_limit": 1.5}),
        ("gpt_oss", {"swiglu_alpha": 1.0}),
        ("gemma2", {"query_pre_attn_scalar": 20}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("deepseek_v3", {"rope_interleave": False}),
        ("deepseek_v3", {"rope_parameters": tiny.YARN}),
        ("deepseek_v3", {"rope_parameters": {**tiny.YARN, "mscale": 1.0, "mscale_all_dim": 0.5}}),
        ("qwen3_5_text", {"rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}),
    ],
)
def test_a_setting_that_llama_cpp_would_not_follow_is_refused_by_name(family, settings, models, tmp_path):
    GgufConversion(open_source(models(family)))
    with pytest.raises(CheckpointError, match=f"has {next(iter(settings))} .*llama.cpp cannot follow"):
        GgufConversion(open_source(edited(models(family), tmp_path / "edited", **settings)))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"hidden_act": "swish"}),
        ("llama", {"rope_parameters": {**tiny.YARN, "attention_factor": 1.1}}),
        ("llama", {"rope_parameters": None, "rope_theta": 700, "rope_scaling": {"type": "linear", "factor": 2}}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
        ("deepseek_v3", {"n_group": 4, "topk_group": 4}),
    ],
)
def test_other_spellings_and_scalings_give_the_same_logits(family, settings, models, tmp_path):
    folder = edited(models(family), tmp_path / "edited", **settings)
    assert median_kl(folder, export(folder, tmp_path / "m.gguf")) < 2e-4


@pytest.mark.parametrize(
    ("family", "settings", "setting"),
    [
        ("qwen3_moe", {"sliding_window": None, "norm_topk_prob": True}, "mlp_only_layers"),
        ("nemotron_h", {}, "layer_types"),
    ],
)
def test_dense_layers_among_experts_are_refused(family, settings, setting, tmp_path):
    with pytest.raises(CheckpointError, match=f"has {setting} "):
        GgufConversion(open_source(tiny.save(tmp_path / "model", family, **settings)))


def test_a_family_that_llama_cpp_lacks_is_refused(tmp_path):
    folder = tiny.save(tmp_path / "model", "sarvam_mla", num_hidden_layers=2)
    with pytest.raises(CheckpointError, match=r"is a sarvam_mla model, for which llama\.cpp has no"):
        GgufConversion(open_source(folder))


def test_a_source_below_8_bits_is_refused(models, tmp_path):
    small = export(models("llama"), tmp_path / "small.gguf", "Q4_0")
    with pytest.raises(CheckpointError, match="already quantized below 8 bits"):
        GgufConversion(open_source(small))
    tiny.quantization(models("llama"), tmp_path / "int4", Recipe(bits=4)).run()
    with pytest.raises(CheckpointError, match=r"_proj\.weight_packed is already quantized below 8 bits"):
        GgufConversion(open_source(tmp_path / "int4"))


def test_a_value_that_is_not_finite_is_refused_by_name(models, tmp_path):
    folder = shutil.copytree(models("llama"), tmp_path / "model")
    tensors = tiny.stored_tensors(folder)
    tensors["model.norm.weight"][3] = torch.nan
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(CheckpointError, match=r"model\.norm\.weight has values that are not finite"):
        export(folder, tmp_path / "m.gguf")


def test_the_fingerprint_follows_the_chat_template(models, tmp_path):
    folder = shutil.copytree(models("llama"), tmp_path / "model")
    before = q8_0_files(GgufConversion(open_source(folder))).fingerprint
    assert q8_0_files(GgufConversion(open_source(folder))).fingerprint == before
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=tiny.TEMPLATE + " ")
    assert q8_0_files(GgufConversion(open_source(folder))).fingerprint != before
