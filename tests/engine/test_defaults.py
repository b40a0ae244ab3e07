"""A model's own sampling settings, and an adapter's own template."""

import json

import pytest
import tiny
import torch
from safetensors.torch import save_file

import tightfit
from tightfit import CheckpointError, TightfitError
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.engine.prompt_encoder import PromptEncoder

SHORT = {"max_tokens": 12, "seed": 1, "ignore_eos": True}
HI = [{"role": "user", "content": "Hi"}]


def answer(folder, stated, **options):
    (folder / "generation_config.json").write_text(json.dumps(stated))
    with tightfit.load(folder, threads=1) as model:
        return model.generate("Hi", **SHORT | options)


@pytest.mark.parametrize(
    ("stated", "options"),
    [
        ({"temperature": 1.9}, {"temperature": 1.9}),
        ({"do_sample": True, "top_k": 2}, {"temperature": 1, "top_k": 2}),
        ({"do_sample": False, "temperature": 1.9}, {"temperature": 0}),
        ({"top_p": 0.1, "top_k": -1, "typical_p": 1.0, "num_beams": 1, "min_p": None}, {"top_p": 0.1}),
        ({"min_p": 0.9}, {"min_p": 0.9}),
        ({"repetition_penalty": 0.1}, {"repetition_penalty": 0.1}),
    ],
    ids=str,
)
def test_generation_config_holds_the_defaults(llama, stated, options):
    assert answer(llama, stated).token_ids == answer(llama, {}, **options).token_ids != answer(llama, {}).token_ids


def test_an_option_overrules_only_its_own_default(llama):
    stated = {"do_sample": False, "top_k": 2, "repetition_penalty": 5}
    expected = answer(llama, {}, temperature=1.5, repetition_penalty=5).token_ids
    assert answer(llama, stated, temperature=1.5, top_k=0).token_ids == expected


def test_a_models_own_bans_and_stop_strings(llama):
    plain = answer(llama, {})
    ids = plain.token_ids
    assert ids[0] not in answer(llama, {"suppress_tokens": [ids[0], 10**6]}).token_ids
    changed = answer(llama, {"bad_words_ids": [ids[2:4]]}).token_ids
    assert changed[:3] == ids[:3] and changed[3] != ids[3]
    stop = next(letter for letter in plain.text if letter.isascii())
    assert answer(llama, {"stop_strings": stop}).text == plain.text.partition(stop)[0]
    assert answer(llama, {"stop_strings": stop}, stop=[]).text == plain.text


@pytest.mark.parametrize("stated", [{"num_beams": 4}, {"temperature": "hot"}], ids=str)
def test_a_default_that_cannot_be_kept_is_refused_by_name(llama, stated):
    with pytest.raises(CheckpointError, match=f"generation_config.json: {next(iter(stated))}"):
        answer(llama, stated)
    assert len(answer(llama, stated, temperature=1).token_ids) == 12


@pytest.mark.parametrize("stated", [{"no_repeat_ngram_size": 3}, {"sequence_bias": [[[70], 9.0]]}, {"min_length": 50}])
def test_a_logits_processor_is_refused_at_any_temperature_unless_the_file_is_left_out(llama, stated):
    expected = answer(llama, {}).token_ids
    with pytest.raises(CheckpointError, match=f"{next(iter(stated))}.*--generation-config none"):
        answer(llama, stated | {"temperature": 0.1}, temperature=1)
    with tightfit.load(llama, generation_config="none") as model:
        assert model.generate("Hi", **SHORT).token_ids == expected


def test_min_new_tokens_is_the_default_of_min_tokens(llama):
    eager = {"logit_bias": {1: 100}, "ignore_eos": False}
    assert len(answer(llama, {"min_new_tokens": 3}, **eager).token_ids) == 3


@pytest.fixture
def adapter(llama, tmp_path):
    folder, config = tmp_path / "lora", json.loads((llama / "config.json").read_text())
    folder.mkdir()
    (folder / "adapter_config.json").write_text('{"r": 1, "lora_alpha": 1, "target_modules": ["up_proj"]}')
    name = "base_model.model.model.layers.0.mlp.up_proj"
    pair = {"A": torch.zeros(1, config["hidden_size"]), "B": torch.zeros(config["intermediate_size"], 1)}
    save_file({f"{name}.lora_{half}.weight": each for half, each in pair.items()}, folder / "adapter_model.safetensors")
    return folder


def test_an_adapters_own_template_and_tokens_are_used(llama, adapter):
    def prompts():
        return PromptEncoder(Checkpoint(llama, adapter=adapter), tiny.VOCABULARY)

    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_special_tokens(["<|done|>"])
    tokenizer.save(str(adapter / "tokenizer.json"))
    (adapter / "tokenizer_config.json").write_text('{"eos_token": "<|done|>"}')
    assert prompts().template.source == tiny.TEMPLATE
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    with tightfit.load(llama, adapter=adapter, threads=1) as model:
        ids = tokenizer.encode("Hi<|done|>").ids
        assert model.chat(HI, **SHORT).token_ids == model.generate(ids, **SHORT).token_ids
    assert ids[-1] in prompts().stop_ids


def test_an_error_in_an_adapters_template_names_it(llama, adapter):
    (adapter / "tokenizer_config.json").write_text('{"chat_template": "{% if %}"}')
    with pytest.raises(TightfitError, match=f"The adapter {adapter}'s chat template failed"):
        PromptEncoder(Checkpoint(llama, adapter=adapter), tiny.VOCABULARY).render(HI, 100)
