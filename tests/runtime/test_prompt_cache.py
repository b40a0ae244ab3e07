"""A prompt that comes from disk gives the bits of one that is computed, and only to those who may have it."""

import errno
import json
import os
import shutil
from contextlib import closing

import peft_adapters
import pytest
import tiny
from commands import forked
from commands import tightfit as command
from serving import serving

import tightfit
from tightfit import TightfitError
from tightfit.engine.engine import Engine
from tightfit.engine.prompt_cache_options import model_key
from tightfit.engine.task import PrefillTask
from tightfit.kv.options import KVOptions
from tightfit.ops import _native, open_gpu
from tightfit.runtime.request import SOLE_OWNER, CacheOwner, Request
from tightfit.runtime.sampler import Sampler

TEXT = tiny.ids(1000)
PROSE = tiny.LICENCE.read_text()[:700]
KINDS = {
    "exact": ("llama", None),
    "sliding": ("gemma3_text", None),
    "recurrent": ("qwen3_5_text", None),
    "encoded": ("llama", KVOptions.parse("affine4")),
    "window": ("llama", KVOptions.parse(limit=256)),
    "mixed codecs": ("qwen2", KVOptions.parse("projected8:basis=shared/codebook3,rotated3,exact")),
    "latent": ("deepseek_v3", KVOptions.parse("int8")),
    "salient": ("llama", KVOptions.parse(limit=384, policy="salient")),
    "spectral": ("llama", KVOptions.parse("int8", limit=320, policy="spectral")),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "cache" / "tightfit" / "prompts"


@pytest.fixture
def restarted(checkpoints):
    """Loads a model afresh, and returns each prompt's cached tokens and a digest of every row of its logits."""

    def run(kind, *prompts, cap="1GB", smallest=False, owner=SOLE_OWNER, snapshots=(), answer_tokens=3, gpu=None):
        family, kv = KINDS[kind]
        planner = tiny.planner(checkpoints(family), gpu=gpu, kv=kv, prompt_cache=cap, context=1024)
        results = []
        with closing(Engine(planner, tiny.tightest_plan(planner, 1024) if smallest else planner.plan())) as engine:
            for prompt in prompts:
                seen = []

                def choose(logits, *rest, seen=seen):
                    seen.append(hash(logits.tobytes()))
                    return Sampler(seed=0)(logits, *rest)

                request = Request(prompt, answer_tokens, choose, use_prefix_cache=True, owner=owner)
                request.snapshot_lengths = {len(prompt) - 1, *snapshots}
                engine.run(PrefillTask(request))
                results.append((request.cached_tokens, seen))
        return results if len(prompts) > 1 else results[0]

    return run


def entry_files(folder):
    return {path: path.stat().st_ino for path in folder.glob("*/*")}


def quick_and_slow(quick, slow):
    return [*quick, *(pytest.param(each, marks=pytest.mark.slow) for each in slow)]


@pytest.mark.parametrize("kind", quick_and_slow(list(KINDS)[:5], list(KINDS)[5:]))
def test_a_restart_at_another_budget_goes_on_from_disk_with_the_same_bits(restarted, kind):
    (_, middle), (_, longest) = restarted(kind, TEXT[:650], TEXT[:900], cap=None)
    restarted(kind, TEXT[:450])
    assert restarted(kind, TEXT[:650], smallest=True) == (448, middle)
    assert restarted(kind, TEXT[:900]) == (640, longest)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["recurrent", "encoded"])
def test_a_gpus_state_comes_back_with_the_same_bits(restarted, kind):
    gpu = open_gpu("stand-in", "1GB", None)  # eager torch, whose bits are the same only for the same batches
    _, cold = restarted(kind, TEXT[:450], gpu=gpu)
    assert restarted(kind, TEXT[:450], gpu=gpu) == (448, cold)
    assert restarted(kind, TEXT[:450])[0] == 0


@pytest.mark.parametrize("kind", quick_and_slow(["exact", "sliding"], ["recurrent", "encoded"]))
def test_a_prompt_that_shares_only_the_system_prompt_reuses_it(restarted, kind):
    other = TEXT[:270] + tiny.ids(100, seed=1)
    restarted(kind, TEXT[:500], snapshots=[270])
    assert restarted(kind, other) == (256, restarted(kind, other, cap=None)[1])


def test_pages_on_disk_continue_those_in_memory(restarted):
    restarted("exact", TEXT[:500])
    _, continued = restarted("exact", TEXT[:150], TEXT[:520])
    assert continued == (448, restarted("exact", TEXT[:520], cap=None)[1])


@pytest.mark.parametrize("kind", ["exact", "encoded"])
def test_a_next_turn_writes_only_what_it_adds(restarted, folder, kind):
    restarted(kind, TEXT[:840])
    before = entry_files(folder)
    restarted(kind, TEXT[:900])
    after = entry_files(folder)
    assert before.items() <= after.items()
    assert len(after) - len(before) <= (1 if kind == "exact" else 4)  # and a page that was encoded, tables and a list


def test_sampled_tokens_are_not_saved(restarted, folder):
    restarted("exact", TEXT[:100], answer_tokens=100)
    assert len(entry_files(folder)) == 1


@pytest.mark.parametrize("kind", ["exact", "recurrent"])
def test_scopes_share_nothing_and_strangers_only_whole_pages(restarted, folder, kind):
    restarted(kind, TEXT[:180], owner=CacheOwner.new_group(b"scope one"))
    count = len(entry_files(folder))
    assert restarted(kind, TEXT[:180], owner=CacheOwner.new_group(b"scope two"))[0] == 0
    assert len(entry_files(folder)) == 2 * count
    assert restarted(kind, TEXT[:170], owner=CacheOwner.new_group(b"scope one"))[0] == 128
    assert restarted(kind, TEXT[:180])[0] == 0


@pytest.mark.parametrize("damage", quick_and_slow(["flipped", "swapped"], ["cut", "missing", "all"]))
@pytest.mark.parametrize("kind", ["exact", "recurrent"])
def test_a_bad_entry_is_computed_again_and_replaced(restarted, folder, kind, damage):
    _, expected = restarted(kind, TEXT[:330])
    files = sorted(entry_files(folder), key=lambda path: -path.stat().st_mtime_ns)  # in the prompt's order
    victim = files[3]
    if damage == "missing":
        victim.unlink()
    elif damage == "cut":
        os.truncate(victim, 4096)
    elif damage == "swapped":
        shutil.copy(files[2], victim)
    else:
        for path in files[:-1] if damage == "all" else [victim]:
            data = bytearray(path.read_bytes())
            data[100] ^= 1
            path.write_bytes(data)
    assert restarted(kind, TEXT[:330]) == (192 if kind == "exact" and damage != "all" else 0, expected)
    assert restarted(kind, TEXT[:330]) == (320, expected)


@pytest.mark.parametrize("trouble", quick_and_slow(["full"], ["nearly full", "not a folder"]))
@pytest.mark.parametrize("kind", ["exact", "recurrent"])
def test_a_failed_write_costs_one_warning_and_no_answer(restarted, folder, monkeypatch, caplog, kind, trouble):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = restarted(kind, TEXT[:200], TEXT[:400], cap=None)
    with monkeypatch.context() as patch:
        if trouble == "full":
            patch.setattr("tightfit.runtime.prompt_cache.store.write_entry", full)
        elif trouble == "nearly full":
            patch.setattr("tightfit.runtime.prompt_cache.store._MIN_FREE_DISK_BYTES", 1 << 60)
        else:
            folder.parent.mkdir(parents=True, exist_ok=True)
            folder.touch()
        assert restarted(kind, TEXT[:200], TEXT[:400]) == expected
    assert caplog.text.count("Cannot write to the prompt cache") == 1
    assert not entry_files(folder)


def key_of(model, **options):
    planner = tiny.planner(model, **options)
    return model_key(planner.spec, planner.kv, planner.plan().kv)


def test_the_key_changes_with_all_that_decides_the_bits_and_with_nothing_else(checkpoints, tmp_path, monkeypatch):
    rope = {"rope_type": "longrope", "short_factor": [1] * 9, "long_factor": [2] * 9, "rope_theta": 1e4}
    model = tiny.save(tmp_path / "model", "phi3", rope_parameters=rope, original_max_position_embeddings=256)
    peft_adapters.trained(model, tmp_path / "adapter", target_modules=["o_proj"])
    keys = [key_of(model, context=256)]
    assert key_of(model, memory="1GB", threads=1, context=250) == keys[0]

    keys += [key_of(model, **options) for options in ({"context": 300}, {"kv": KVOptions.parse("int8")})]
    keys += [key_of(model, kv_limit=256), key_of(model, context=64)]
    keys.append(key_of(model, adapter=tmp_path / "adapter"))
    tiny.edit_json(tmp_path / "adapter" / "adapter_config.json", lora_alpha=9)
    keys.append(key_of(model, adapter=tmp_path / "adapter"))
    tiny.edit_json(model / "config.json", rms_norm_eps=0.1)
    keys.append(key_of(model))
    for name in _native.instruction_sets()[1:2]:
        monkeypatch.setenv("TIGHTFIT_ISA", name)
        keys.append(key_of(model))
    monkeypatch.setattr("tightfit.cluster.fingerprints.build_id", lambda: "another")
    keys.append(key_of(model))
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize("precision", ["bf16", "gguf"])
def test_weights_that_are_changed_in_place_are_another_model(checkpoints, tmp_path, precision):
    def cached_tokens():
        with tightfit.load(model, prompt_cache="1GB") as loaded:
            return loaded.generate(TEXT[:100], max_tokens=1).stats.cached_tokens

    model = shutil.copytree(checkpoints("llama", precision), tmp_path / "model")
    assert [cached_tokens(), cached_tokens()] == [0, 64]
    weights = max(model.iterdir(), key=lambda path: path.stat().st_size)
    before = weights.stat()
    with weights.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        changed = bytes([file.read(1)[0] ^ 1])
        file.seek(-2, os.SEEK_END)
        file.write(changed)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached_tokens() == 0


def test_it_is_off_unless_asked_for_and_refused_by_name(checkpoints, folder):
    with tightfit.load(checkpoints("llama")) as model:
        model.chat([{"role": "user", "content": PROSE}], max_tokens=1)
    assert not folder.exists()
    for options, message in (
        ({"prompt_cache": "much"}, "not a size"),
        ({"prompt_cache": 5}, "too small"),
        ({"prompt_cache": "1GB", "cluster": "local:2"}, "does not work with --cluster"),
    ):
        with pytest.raises(TightfitError, match=message):
            tightfit.load(checkpoints("llama"), **options)


@pytest.mark.slow
def test_run_saves_before_it_exits_and_the_cache_command_lists_and_clears(checkpoints, folder):
    def run(question):
        flags = ("--system", PROSE, "--max-tokens", 3, "--seed", 1, "--prompt-cache", "1GB", "--json")
        return forked("run", model, question, *flags).json

    model = checkpoints("qwen3_5_text")
    assert [run(question)["stats"]["cached_tokens"] for question in ("Why?", "Who wrote it?")] == [0, 704]
    listed = forked("cache", "list", "--json").json["prompts"]
    assert [each["model"] for each in listed["models"]] == [str(model)]
    assert listed["bytes"] == sum(path.stat().st_size for path in entry_files(folder))
    assert str(model) in forked("cache", "list").out
    assert "nothing of org/other" in forked("cache", "clear", "--prompts", "org/other").refusal
    assert "kB" in forked("cache", "clear", "--prompts", os.path.relpath(model)).out
    assert not entry_files(folder)


@pytest.mark.slow
def test_a_server_keeps_its_clients_apart_across_a_restart_and_stores_no_secret(checkpoints, folder):
    def cached_tokens(key, **body):
        body |= {"model": server.name, "prompt": PROSE, "max_tokens": 1}
        answer = server.http.post("/v1/completions", json=body, headers={"Authorization": f"Bearer {key}"})
        return answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    flags = ("--prompt-cache", "1GB", "--api-key", "first-secret", "--api-key", "second-secret")
    with serving(checkpoints("llama"), *flags) as server:
        assert cached_tokens("first-secret", cache_salt="salt-secret") == 0
    with serving(checkpoints("llama"), *flags) as server:
        assert cached_tokens("second-secret", cache_salt="salt-secret") == 0
        assert cached_tokens("first-secret") == 0
        assert cached_tokens("first-secret", cache_salt="salt-secret") == 640
    assert not any(b"secret" in bytes(path) + path.read_bytes() for path in entry_files(folder))


@pytest.mark.slow
def test_saving_and_restoring_far_more_than_the_budget_holds_stays_inside_it(tmp_path):
    wide = {"num_hidden_layers": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 4096}
    model = tiny.save(tmp_path / "model", "qwen3", **wide)  # 32 kB a token
    flags = ("run", model, PROSE * 2, "--raw", "--max-tokens", 3, "--seed", 1, "--prompt-cache", "1GB", "--json")
    budget = int(command(*flags, "--memory", 1).refusal.split("--memory ")[1].split("MB")[0]) * 10**6
    cold, warm = (command(*flags, "--memory", budget) for _ in range(2))
    assert (cold.json["stats"]["cached_tokens"], warm.json["stats"]["cached_tokens"]) == (0, 1344)
    assert cold.json["text"] == warm.json["text"]
    assert max(cold.peak, warm.peak) <= budget


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_decide_gives_the_same_rows_and_a_later_job_reuses_the_states(checkpoints, tmp_path, folder, family):
    def decide(question, out, *flags):
        (tmp_path / "questions").write_text(json.dumps({"asked": {"type": "noul", "instructions": question}}))
        files = (records, "--questions", tmp_path / "questions", "--out", tmp_path / out)
        assert "1 of 3 records have error rows" in forked("decide", checkpoints(family), *files, "--logits", *flags).err
        return (tmp_path / out).read_text()

    records = tmp_path / "records.jsonl"
    records.write_text("".join(json.dumps({"state": state}) + "\n" for state in (PROSE, PROSE * 3, PROSE[::-1])))
    decide("Is it long?", "first.jsonl", "--prompt-cache", "1GB")
    saved = {path: path.stat().st_mtime_ns for path in entry_files(folder)}
    assert decide("Any good?", "again.jsonl", "--prompt-cache", "1GB") == decide("Any good?", "bulk.jsonl")
    assert len(saved) >= 20 and sum(path.stat().st_mtime_ns > used for path, used in saved.items()) >= 20
