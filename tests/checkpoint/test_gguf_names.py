"""The ways to name a GGUF model on this machine: a file, and a folder with or without a type."""

import os
import re

import pytest
from gguf_llama import save_gguf, save_safetensors

import tightfit
from tightfit import CheckpointError
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.gguf.variants import SeveralVariantsError, choose_variant
from tightfit.checkpoint.source import LocalFolder
from tightfit.config import EngineConfig
from tightfit.engine.loader import Hardware, create_planner
from tightfit.engine.plan_report import build_plan_report
from tightfit.engine.resident_budget import find_resident_budget
from tightfit.memory.budget import Budget
from tightfit.sizes import MB

PUBLISHED = {
    "Q4_K": "Tiny-Q4_K.gguf",
    "Q4_K_M": "tiny.q4_k_m.GGUF",
    "UD-Q4_K_XL": "UD-Q4_K_XL/Tiny-UD-Q4_K_XL-00001-of-00002.gguf",
    "Q2_K_XL": "Tiny-Q2_K_XL.gguf",
    "UD-Q2_K_XL": "Tiny-UD-Q2_K_XL.gguf",
    "IQ4_XS": "Tiny.i1-IQ4_XS.gguf",
    "Q5_K_S": "Tiny_Q5_K_S-imatrix.gguf",
    "Q8_0": "Q8_0/tiny-00001-of-00001.gguf",
    "BF16": "Tiny-BF16.gguf",
    "Tiny-Q6_K.gguf": "Tiny-Q6_K.gguf",
    "old/Tiny-Q6_K.gguf": "old/Tiny-Q6_K.gguf",
    "custom.gguf": "custom.gguf",
}
NOT_MODELS = ["mmproj-F16.gguf", "imatrix_unsloth.gguf", "mtp-Tiny-Q8_0.gguf", "._Tiny-Q4_K.gguf", "config.json"]


def refused(name, message, **options):
    with pytest.raises(CheckpointError, match=message):
        Checkpoint(name, **options)


@pytest.fixture
def published(tmp_path):
    for file in [*PUBLISHED.values(), PUBLISHED["UD-Q4_K_XL"].replace("00001", "00002"), *NOT_MODELS]:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_bytes(b"GGUF")
    return LocalFolder(tmp_path)


def test_each_model_is_listed_once_and_is_found_by_its_label(published):
    with pytest.raises(SeveralVariantsError) as error:
        choose_variant(published, None)
    assert {variant.label: variant.file for variant in error.value.variants} == PUBLISHED
    assert re.search(r"UD-Q4_K_XL +8B$", str(error.value))
    for label, file in PUBLISHED.items():
        assert choose_variant(published, label).file == file


@pytest.mark.parametrize(
    ("tag", "label"),
    [
        ("q4_k", "Q4_K"),
        ("Q4_K_XL", "UD-Q4_K_XL"),
        ("q2_k_xl", "Q2_K_XL"),
        ("i1-IQ4_XS", "IQ4_XS"),
        ("custom", "custom.gguf"),
    ],
)
def test_other_spellings_of_a_type(published, tag, label):
    assert choose_variant(published, tag).label == label


@pytest.mark.parametrize("tag", ["F16", "Q4", "Q2_K", "Q4_XS", "Q5_K"])
def test_a_type_is_not_taken_for_a_longer_one(published, tag):
    with pytest.raises(CheckpointError, match=f"no GGUF model of the type {tag}. It has: .*Q4_K_M"):
        choose_variant(published, tag)


def test_two_files_of_one_type_are_not_guessed_between(published):
    with pytest.raises(SeveralVariantsError) as error:
        choose_variant(published, "Q6_K")
    assert [variant.label for variant in error.value.variants] == ["Tiny-Q6_K.gguf", "old/Tiny-Q6_K.gguf"]


def test_every_name_of_a_split_model_leads_to_its_first_file(tmp_path):
    first = save_gguf(tmp_path / "F32/Tiny-F32.gguf", tensors_per_split=10)
    last = max(first.parent.iterdir())
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "mmproj-F32.gguf").touch()
    for name in (first, last, first.parent, tmp_path, f"{tmp_path}:f32", f"{tmp_path}:latest"):
        checkpoint = Checkpoint(name)
        assert (checkpoint.source.name, len(checkpoint.tensors.files)) == (str(first), 3)


@pytest.mark.parametrize("name", ["model", "MODEL.GGUF", "model.bin", "a b:c é.gguf"])
def test_a_file_of_any_name_takes_nothing_from_its_folder(tmp_path, monkeypatch, name):
    save_gguf(tmp_path / name)
    for stray in ("tokenizer.json", "generation_config.json", "adapter_config.json", "joint_head_config.json"):
        (tmp_path / stray).write_text("junk")
    monkeypatch.chdir(tmp_path)
    with tightfit.load(name) as model:
        assert len(model.generate([5, 6], max_tokens=2, ignore_eos=True).token_ids) == 2


def test_safetensors_win_in_a_folder_unless_a_type_is_named(tmp_path):
    save_gguf(save_safetensors(tmp_path) / "Tiny-F32.gguf")
    assert Checkpoint(tmp_path).gguf is None
    assert Checkpoint(f"{tmp_path}:F32").gguf.files == ["Tiny-F32.gguf"]


def test_names_that_lead_to_no_model(tmp_path, monkeypatch):
    folder = save_safetensors(tmp_path / "folder")
    file = save_gguf(tmp_path / "model.gguf")
    monkeypatch.chdir(tmp_path)
    refused("typo.gguf", "There is no file typo.gguf")
    refused("folder:Q8_0", "has no GGUF files.*Leave out :Q8_0")
    refused("model.gguf:Q8_0", "is a file, so it has no types")
    refused(folder / "model.safetensors", "not a GGUF file. For safetensors, name the folder")
    refused(file, "only a model on the Hub has revisions", revision="main")
    refused(folder, "adapter .* is GGUF", adapter=file)
    os.mkfifo("pipe.gguf")
    refused("pipe.gguf", "not a regular file")
    file.rename("mmproj-F32.gguf")
    refused(tmp_path, "only files that go with one, such as mmproj-F32.gguf")


def test_the_list_of_types_agrees_with_their_plans(tmp_path):
    def planner(name, memory):
        return create_planner(EngineConfig(model=name, threads=1), Hardware(Budget(memory, whole_process=False)))

    def plan(name, memory):
        return build_plan_report(planner(name, memory))

    def listing(memory):
        with pytest.raises(CheckpointError, match="has several GGUF models") as error:
            plan(tmp_path, memory)
        return str(error.value)

    for type_name in ("F32", "F16"):
        save_gguf(tmp_path / f"Tiny-{type_name}.gguf", type_name, width=512)
    (tmp_path / "Tiny-Q8_0.gguf").write_bytes(b"GGUF")
    minimum, whole = map(int, re.search(r"F32 .* needs at least (\d+)MB; fits whole in (\d+)MB", listing(1)).groups())
    assert plan(f"{tmp_path}:F32", 1).minimum_bytes == minimum * MB
    assert plan(f"{tmp_path}:F32", whole * MB).read_bytes_per_token == 0
    assert find_resident_budget(planner(f"{tmp_path}:F32", 1)) == whole * MB
    expected = r"Q8_0 +4B +cannot run\n +F16 .* fits whole\n +F32 .* streams from disk.*\n.*Q8_0.gguf is truncated"
    assert re.search(expected, listing((whole - 1) * MB))
