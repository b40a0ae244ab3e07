"""Checkpoints as they are found: those that just work, and those that get one clear message."""

import errno
import json
import os
import shutil

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import tightfit
from tightfit import CheckpointError
from tightfit.checkpoint.safetensors import parse_header, read_header
from tightfit.checkpoint.source import LocalFolder

IDS, WEIGHTS, NORM = tiny.ids(10), "model.safetensors", "model.norm.weight"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def refused(folder, message):
    with pytest.raises(CheckpointError, match=message) as error:
        tightfit.load(folder)
    assert "\n" not in str(error.value)


@pytest.fixture
def sharded(tmp_path):
    return tiny.save(tmp_path / "sharded", "llama", shard_size="200KB")


def test_shards_strays_links_and_subfolders(llama, sharded, tmp_path):
    expected = tiny.logits(llama, IDS)
    for folder in (llama, sharded):
        (folder / "consolidated.safetensors").write_bytes(b"junk")
    assert np.array_equal(tiny.logits(sharded, IDS), expected)
    (tmp_path / "links").mkdir()
    for path in llama.iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    assert np.array_equal(tiny.logits(tmp_path, IDS, subfolder="links"), expected)


def test_json_as_windows_saves_it(llama):
    with tightfit.load(llama) as model:
        expected = model.chat([{"role": "user", "content": "é"}], max_tokens=5, seed=0).token_ids
    for path in llama.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes().replace(b"\n", b"\r\n"))
    (llama / "chat_template.jinja").write_bytes(b"\xef\xbb\xbf" + tiny.TEMPLATE.replace("\n", "\r\n").encode())
    with tightfit.load(llama) as model:
        assert model.chat([{"role": "user", "content": "é"}], max_tokens=5, seed=0).token_ids == expected


@pytest.mark.parametrize("kept", [["lm_head"], ["lm_head", "model.embed_tokens"]])
def test_tied_embeddings_under_either_name_or_both(checkpoints, tmp_path, kept):
    folder = shutil.copytree(checkpoints("qwen2"), tmp_path / "copy")
    tensors = load_file(checkpoints("qwen2") / WEIGHTS)
    table = tensors.pop("model.embed_tokens.weight")
    save_file(tensors | {f"{name}.weight": table.clone() for name in kept}, folder / WEIGHTS)
    assert np.array_equal(tiny.logits(folder, IDS), tiny.logits(checkpoints("qwen2"), IDS))


def test_a_filesystem_that_refuses_direct_reads(llama, monkeypatch):
    expected, real_open = tiny.logits(llama, IDS), os.open

    def picky_open(path, flags, *rest):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, flags, *rest)

    monkeypatch.setattr(os, "open", picky_open)
    assert np.array_equal(tiny.logits(llama, IDS), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported.*llama"),
        ({"model_type": None}, "no model_type"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "'spiral' is not supported"),
        ({"rope_scaling": {"type": "spiral"}}, "'spiral' is not supported"),
        ({"rope_scaling": {"type": "llama3"}}, "has no factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, "by layer type"),
        ({"rms_norm_eps": 10**400}, "rms_norm_eps should be"),
        ({"hidden_act": "mish"}, "'mish' is not supported"),
        ({"hidden_size": "96"}, "hidden_size should be a whole number"),
        ({"num_hidden_layers": 10**7}, "num_hidden_layers should be"),
        ({"num_hidden_layers": 4}, "no tensor model.layers.3"),
        ({"num_key_value_heads": 3}, "3 KV heads"),
        ({"intermediate_size": 128}, r"gate_proj.weight has the shape \[160, 96\]"),
        ({"text_config": {"model_type": "mamba"}}, "text_config: model_type 'mamba' is not supported"),
    ],
)
def test_bad_configs(llama, changes, message):
    tiny.edit_json(llama / "config.json", **changes)
    refused(llama, message)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json"])
@pytest.mark.parametrize("content", [b"", b"[1]", b"{", b"[" * 10**5, "{}".encode("utf-16"), POINTER.encode()], ids=len)
def test_bad_json(llama, file, content):
    (llama / file).write_bytes(content)
    refused(llama, file)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "truncated: it has"),
        (lambda data: data[:100], "truncated: it ends inside its header"),
        (lambda data: b"", "truncated"),
        (lambda data: POINTER.encode(), "git lfs pull"),
        (lambda data: b"\xff" * 8 + data[8:], "claims a header of"),
        (lambda data: data[:8] + b"?" + data[9:], "not valid JSON"),
    ],
)
def test_bad_shards(sharded, damage, message):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    shard.write_bytes(damage(shard.read_bytes()))
    refused(sharded, f"{shard.name}.*{message}")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data_offsets": [0, 192]}, "overlaps"),
        ({"data_offsets": [-192, 0]}, "not a tensor"),
        ({"shape": [1 << 60, 1 << 60]}, "but has 192 bytes"),
        ({"shape": [1 << 50], "data_offsets": [1 << 51, 1 << 52]}, "truncated"),
        ({"dtype": "F3"}, "'F3'"),
        ({"dtype": "I16"}, "I16, which is not supported"),
    ],
)
def test_bad_headers(llama, change, message):
    tiny.edit_header(llama / WEIGHTS, lambda header: header[NORM].update(change))
    refused(llama, message)


JSON = st.recursive(
    st.none() | st.integers(-1, 8) | st.floats() | st.sampled_from(["U8", "F32", ""]), st.lists, max_leaves=4
)


@given(
    st.dictionaries(
        st.text(max_size=3), JSON | st.fixed_dictionaries(dict.fromkeys(["dtype", "shape", "data_offsets"], JSON))
    )
)
def test_any_header_is_read_or_refused(tmp_path_factory, header):
    folder, text = tmp_path_factory.getbasetemp(), json.dumps(header).encode()
    (folder / "fuzz").write_bytes(len(text).to_bytes(8, "little") + text + bytes(4))
    try:
        records = parse_header(LocalFolder(folder), "fuzz", read_header(LocalFolder(folder), "fuzz"), {}).records
    except CheckpointError as error:
        assert "fuzz" in str(error)
    else:
        assert all(8 + len(text) <= offset <= 12 + len(text) - size for _, offset, size in records)


def test_an_index_that_is_left_from_another_model(sharded):
    index, expected = sharded / "model.safetensors.index.json", tiny.logits(sharded, [3, 4])
    index.write_text(index.read_text().replace("-of-0", "-of-9"))
    assert (tiny.logits(sharded, [3, 4]) == expected).all()
    min(sharded.glob("*.safetensors")).unlink()
    refused(sharded, "is missing")


def test_missing_parts(sharded, checkpoints, tmp_path):
    shard = sorted(sharded.glob("*.safetensors"))[0]
    shard.unlink()
    refused(sharded, f"{shard.name} is missing")
    (sharded / "model.safetensors.index.json").unlink()
    refused(sharded, "neither model.safetensors nor")
    refused(tmp_path, "no config.json")
    refused(tmp_path / "nothing", "no folder")
    moe = shutil.copytree(checkpoints("mixtral"), tmp_path / "moe")
    expert = "model.layers.2.block_sparse_moe.experts.4.w2.weight"
    tiny.edit_header(moe / WEIGHTS, lambda header: header.pop(expert))
    refused(moe, expert)


@pytest.mark.parametrize(
    "name", ["../llama/model.safetensors", "a/../../llama/model.safetensors", "{llama}/model.safetensors"]
)
def test_an_index_cannot_leave_its_folder(llama, sharded, name):
    tiny.edit_json(sharded / "model.safetensors.index.json", weight_map={NORM: name.format(llama=llama)})
    refused(sharded, "outside the checkpoint's folder")


def test_other_formats(llama):
    (llama / WEIGHTS).unlink()
    torch.save({}, llama / "pytorch_model.bin")
    refused(llama, r"pickled weights \(.bin\)")
    (llama / "pytorch_model.bin").rename(llama / "model.Q4_0.GGUF")
    for path in (llama, llama / "model.Q4_0.GGUF"):
        refused(path, "model.Q4_0.GGUF is not a GGUF file")


def test_a_file_cut_short_during_a_run(llama):
    planner = tiny.planner(llama)
    with tiny.model_with(planner, tiny.tightest_plan(planner, 64)) as model:
        os.truncate(llama / WEIGHTS, 100_000)
        with pytest.raises(CheckpointError, match="cut short"):
            model.generate(IDS, ignore_eos=True)
