"""Models in ollama's store, and what their Modelfiles set."""

import json
import shutil
from hashlib import sha256

import pytest
from commands import forked
from gguf_llama import save_gguf

import tightfit
from tightfit import CheckpointError
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.cluster.fingerprints import ModelName
from tightfit.config import SamplingParams
from tightfit.engine.prompt_encoder import PromptEncoder

PIRATE = "registry.ollama.ai/library/pirate/latest"
HI = {"role": "user", "content": "Hi"}


def refused(name, message):
    with pytest.raises(CheckpointError, match=message):
        Checkpoint(name)


@pytest.fixture
def ollama(tmp_path, monkeypatch):
    """Returns a function that adds a model to a store. Its keywords are further layers."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))

    def add(path, **contents):
        layers = []
        for kind, content in ({"model": None} | contents).items():
            digest = sha256(f"{kind} {content}".encode()).hexdigest()
            blob = tmp_path / f"blobs/sha256-{digest}"
            if not blob.exists():
                save_gguf(blob) if content is None else blob.write_text(content)
            layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
        manifest = tmp_path / "manifests" / path
        manifest.parent.mkdir(parents=True, exist_ok=True)
        manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
        return manifest

    return add


@pytest.mark.parametrize(
    ("path", "typed", "name"),
    [
        ("registry.ollama.ai/library/tiny/latest", "ollama:tiny", "tiny:latest"),
        ("registry.ollama.ai/library/tiny/1b-q4_K_M", "Ollama:library/Tiny:1B-Q4_K_M", "tiny:1b-q4_K_M"),
        ("registry.ollama.ai/someone/tiny/v2", "ollama:someone/tiny:v2", "someone/tiny:v2"),
        ("hf.co/Org/Tiny-GGUF/Q8_0", "ollama:hf.co/org/tiny-gguf:q8_0", "hf.co/Org/Tiny-GGUF:Q8_0"),
    ],
)
def test_models_in_ollamas_store(ollama, caplog, path, typed, name):
    ollama(path, template="{{ .Prompt }}", params='{"stop": ["</s>"]}', projector="")
    checkpoint = Checkpoint(typed)
    assert checkpoint.source.name == ModelName.of(checkpoint).model == f"ollama:{name}"
    assert len(checkpoint.tensors) and not caplog.text


def test_the_system_message_is_that_of_a_chat_that_has_none(ollama):
    earlier = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Me."}]
    ollama(PIRATE, system="Arr.", messages=json.dumps(earlier))
    for use_generation_config in (True, False):
        prompts = PromptEncoder(Checkpoint("ollama:pirate"), 300, use_generation_config=use_generation_config)
        assert prompts.render([HI], 64) == "<s>Arr.</s><s>Who?</s><s>Me.</s><s>Hi</s><s>"
        own_system = {"role": "system", "content": "Ahem."}
        assert prompts.render([own_system, HI], 64) == "<s>Ahem.</s><s>Who?</s><s>Me.</s><s>Hi</s><s>"


def test_parameters_are_defaults_that_a_request_overrides(ollama):
    same = {"temperature": 0.5, "top_k": 7, "top_p": 0.8, "min_p": 0.1, "presence_penalty": 1.5, "seed": 3}
    without_effect = {"num_ctx": 99, "use_mmap": False, "mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0}
    ollama(PIRATE, params=json.dumps({**same, **without_effect, "repeat_penalty": 1.2, "stop": ["Yo"]}))
    prompts = PromptEncoder(Checkpoint("ollama:pirate"), 300)
    expected = {**same, "repetition_penalty": 1.2, "repeat_last_n": 64}
    assert prompts.generation_config.apply(SamplingParams(top_k=2)) == SamplingParams(**expected | {"top_k": 2})
    assert (prompts.stop_strings(None), prompts.stop_strings(["Ho"])) == (["Yo"], ["Ho"])

    ollama(PIRATE, params='{"repeat_last_n": -1, "repeat_penalty": 1.2, "num_predict": -2}')
    defaults = PromptEncoder(Checkpoint("ollama:pirate"), 300).generation_config
    assert (defaults.apply(SamplingParams()).repeat_last_n, defaults.max_tokens) == (None, None)


def test_num_predict_limits_an_answer_that_has_no_limit_of_its_own(ollama):
    ollama(PIRATE, params='{"num_predict": 3}')
    with tightfit.load("ollama:pirate") as model:
        assert len(model.chat([HI], ignore_eos=True).token_ids) == 3
        assert len(model.generate("Hi", ignore_eos=True, max_tokens=5).token_ids) == 5


@pytest.mark.parametrize(("name", "value"), [("mirostat", 2), ("typical_p", 0.9), ("tfs_z", 2), ("a_later_one", 0)])
def test_other_parameters_are_refused_unless_the_defaults_are_left_out(ollama, name, value):
    ollama(PIRATE, params=json.dumps({name: value, "temperature": 2}))
    checkpoint = Checkpoint("ollama:pirate")
    with pytest.raises(CheckpointError, match=f"pirate:latest: PARAMETER {name} {value} .* --generation-config none"):
        PromptEncoder(checkpoint, 300).generation_config.apply(SamplingParams())
    without_defaults = PromptEncoder(checkpoint, 300, use_generation_config=False).generation_config
    assert without_defaults.apply(SamplingParams()) == SamplingParams()


def test_a_model_with_only_a_go_template_takes_plain_text_and_no_chat(ollama, monkeypatch):
    monkeypatch.setattr("gguf_llama.TEMPLATE", "")
    ollama(PIRATE, template="[INST] {{ .Prompt }} [/INST]")
    assert "has no Jinja chat template" in forked("run", "ollama:pirate", "Hi").refusal
    assert forked("run", "ollama:pirate", "Hi", "--raw", "--max-tokens", 1).status == 0


def test_decide_reads_the_system_message_and_does_not_resume_under_another(ollama, tmp_path):
    record = {"state": "It is.", "questions": {"fine": {"type": "noul"}}}
    (tmp_path / "records.jsonl").write_text(json.dumps(record))

    def decide(system, out):
        ollama(PIRATE, system=system)
        return forked("decide", "ollama:pirate", tmp_path / "records.jsonl", "--out", tmp_path / out, "--logits")

    assert decide("Arr.", "a.jsonl").status == decide("Ahem.", "b.jsonl").status == 0
    assert (tmp_path / "a.jsonl").read_text() != (tmp_path / "b.jsonl").read_text()
    assert "the Modelfile's messages" in decide("Ahem.", "a.jsonl").refusal


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"adapter": ""}, "has a GGUF adapter"),
        ({"messages": "[1]"}, "messages should be"),
        ({"messages": "["}, "is not valid JSON"),
        ({"params": "[]"}, "sha256-"),
    ],
)
def test_a_layer_that_cannot_be_used_is_refused(ollama, layer, message):
    ollama(PIRATE, **layer)
    refused("ollama:pirate", message)


def test_ollama_names_that_lead_to_no_model(ollama, tmp_path):
    refused("ollama:tiny", "no readable ollama store.*Set OLLAMA_MODELS")
    manifest = ollama("registry.ollama.ai/library/tiny/1b")
    refused("ollama:tiny", "has no tiny:latest. It has tiny:1b. Run `ollama pull tiny`")
    refused("ollama:", "Name a model after ollama:.*tiny:1b")
    shutil.rmtree(tmp_path / "blobs")
    refused("ollama:tiny:1b", "is missing. Run `ollama pull tiny:1b` again")
    manifest.write_text(manifest.read_text().replace("sha256:", "../"))
    refused("ollama:tiny:1b", "should be a SHA-256")
    manifest.write_text('{"layers": null}')
    refused("ollama:tiny:1b", "has no GGUF file")
