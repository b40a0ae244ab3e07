"""Whole models with a cache that is encoded, bounded or spilled."""

import errno
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import tiny
from commands import tightfit as command

import tightfit
from tightfit import TightfitError, kv
from tightfit.engine.plan_report import build_plan_report
from tightfit.kv.options import KVOptions
from tightfit.runtime.batch import Batch, Segment

IDS = tiny.ids(520)
CACHES = [
    ("llama", {"kv": "affine4"}),
    ("llama", {"kv": "sketch8/codebook3,projected8:basis=shared/int8,exact"}),
    ("deepseek_v3", {"kv": "rotated3"}),
    ("gpt_oss", {"kv": "symmetric3"}),
    ("qwen3_5_text", {"kv": "rotated4", "kv_limit": 256}),
    ("llama", {"kv_limit": 320, "kv_policy": "salient"}),
    ("deepseek_v3", {"kv": "int8", "kv_limit": 320, "kv_policy": "spectral"}),
    ("phi3", {"kv_limit": 320, "kv_policy": "spectral"}),
    ("mixtral", {}),
]


def options_of(options):
    return KVOptions.parse(options.get("kv"), options.get("kv_limit"), options.get("kv_policy"))


def tightest(planner):
    return tiny.tightest_plan(planner, 520)


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    """Its keys and values depend on nothing but their own token, so a shortened text is an oracle."""
    return tiny.save(tmp_path_factory.mktemp("one"), "llama", num_hidden_layers=1)


@pytest.mark.parametrize(("family", "options"), CACHES, ids=str)
def test_neither_budget_nor_spilling_nor_chunks_change_a_bit(family, options, checkpoints):
    planner, results = tiny.planner(checkpoints(family), kv=options_of(options), threads=1), []
    for plan, chunk in ((tightest(planner), 37), (planner.plan(520), 512)):
        assert (plan.max_heap_bytes < plan.kv.max_bytes) == (chunk == 37)
        stage, rows = planner.load_runner(plan), []
        for first in range(0, 520, chunk):
            ids = IDS[first : first + chunk]
            rows.append(
                stage.submit(Batch([Segment(0, first, len(ids))], [False] * len(ids), ids, want_hidden=True)).hidden
            )
        stage.free(0)
        if chunk == 512:
            passing = stage.submit(Batch([Segment(None, 0, 512)], [False] * 512, IDS[:512], want_hidden=True)).hidden
        stage.store.close()
        results.append(np.concatenate(rows))
    assert np.array_equal(*results) and np.array_equal(passing, results[0][:512])


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "gemma3_text", "qwen3_5_text"])
def test_more_bits_do_less_damage_and_the_newest_tokens_are_exact(family, checkpoints):
    exact, damage = tiny.logits(checkpoints(family), IDS), []
    for codec in ("affine2", "rotated3", "affine4", "int8"):
        logits = tiny.logits(checkpoints(family), IDS, kv=codec)
        assert np.array_equal(logits[:192], exact[:192]) and not np.array_equal(logits[192], exact[192])
        damage.append(np.median(tiny.kl(exact, logits)[256:]))
    assert damage == sorted(damage, reverse=True) and damage[-1] < 1e-4


def test_the_engine_stores_what_the_reference_encodes(one_layer):
    pages = []
    for options in ("exact", "rotated3/affine4"):
        planner = tiny.planner(one_layer, kv=KVOptions.parse(options))
        stage = planner.load_runner(planner.plan(256))
        stage.submit(Batch([Segment(0, 0, 200)], [False] * 200, IDS[:200]))
        pool = stage.store.kv.pools[0]
        pages.append(
            [
                pool.read_floats(pool.block_tables[0].pages[1], half, pool.block_tables[0]).mT
                for half in ("keys", "values")
            ]
        )
        stage.store.close()
    for exact, stored, codec, kind in zip(*pages, ("rotated3", "affine4"), ("keys", "values"), strict=True):
        assert np.array_equal(kv.decode_page(kv.encode_page(exact, codec, kind=kind)), stored)


def test_stats_count_the_bytes_and_a_bad_page_escapes(one_layer):
    calm, page = [5] * 64, 2 * 64 * (24 + 32) * 2
    with tightfit.load(one_layer) as model:
        stats = model.generate(IDS[:400], max_tokens=1).stats
        assert (stats.kv_bytes, stats.kv_bits_per_value) == (7 * page, 16)
    with tightfit.load(one_layer, kv="affine4") as model:
        stats = model.generate(IDS[:400], max_tokens=1).stats
        encoded = 2 * (2 * (1024 + 128 + 64) + 64)
        assert stats.kv_bytes == 3 * page + 4 * encoded
        assert stats.kv_bits_per_value == pytest.approx(8 * encoded / (2 * 2 * 64 * 24))
    with tightfit.load(one_layer, kv="sketch12/exact") as model:  # which fits a repeated token far better
        usual, escaping = (model.generate(ids, max_tokens=1).stats for ids in (calm * 7, calm * 3 + IDS[:256]))
        assert escaping.kv_bytes - usual.kv_bytes == 2 * 2 * (24 * 64 - 32 - 12 * (24 + 64))  # one page, and no second


@pytest.mark.parametrize("length", [256, 257, 700, 5000])
def test_a_window_is_the_text_without_its_middle(length, one_layer):
    ids = tiny.ids(length)
    kept = ids[:64] + ids[max(64, (length - 1) // 64 * 64 - 128) :]
    ours = tiny.logits(one_layer, ids, kv_limit=256)[-1:]
    assert tiny.kl(tiny.oracle_logits(tiny.oracle(one_layer), kept)[-1:], ours).item() < 1e-4


def test_salient_keeps_the_pages_whose_keys_stand_out(one_layer):
    calm, varied = [5] * 64, IDS[:64]
    ours = tiny.logits(one_layer, calm * 3 + varied + calm * 9, kv_limit=256, kv_policy="salient")[-1:]
    assert tiny.kl(tiny.logits(one_layer, calm + varied + calm * 2)[-1:], ours).item() < 1e-4
    assert tiny.kl(tiny.logits(one_layer, calm * 4)[-1:], ours).item() > 1e-3


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "phi3"])
def test_spectral_turns_a_long_run_into_a_shorter_one(family, tmp_path):
    folder = tiny.save(tmp_path, family, num_hidden_layers=1, **{"sliding_window": None} if family == "phi3" else {})
    ours = tiny.logits(folder, IDS[:64] + [5] * 640 + IDS[64:192], kv_limit=384, kv_policy="spectral")[-1:]
    assert tiny.kl(tiny.logits(folder, IDS[:64] + [5] * 64 + IDS[64:192])[-1:], ours).item() < 1e-4


@pytest.mark.parametrize("policy", ["window", "salient", "spectral"])
def test_a_limit_holds_the_size_and_keeps_the_system_prompt(policy, one_layer):
    def answer(model, name, words):
        system = {"role": "system", "content": "x" * 100 + name * 60}
        return model.chat([system, {"role": "user", "content": "many words " * words}], max_tokens=20, temperature=0)

    with tightfit.load(one_layer, kv_limit=448, kv_policy=policy, kv="int8") as model:
        short, long, other = answer(model, "A", 100), answer(model, "A", 2000), answer(model, "B", 2000)
        assert long.stats.prompt_tokens == len("many words " * 2000) + 160 + 27
        assert max(short.stats.kv_bytes, long.stats.kv_bytes) <= 7 * 2 * 64 * 56 * 2
        assert long.token_ids != other.token_ids
        with pytest.raises(TightfitError, match=r"too small for the system prompt \(3\d\d tokens\)"):
            answer(model, "long", 1)


@pytest.mark.parametrize(("family", "options"), [*CACHES[2:7], ("qwen3_5_text", {}), ("gemma3_text", {})], ids=str)
def test_a_conversation_goes_on_from_its_last_prompt(family, options, checkpoints):
    first = [{"role": "user", "content": "Tell me more. " * 30}]
    second = [*first, {"role": "assistant", "content": "No."}, {"role": "user", "content": "Why not?"}]
    with tightfit.load(checkpoints(family), context=640, **options) as model:
        before = model.chat(first, max_tokens=140, ignore_eos=True)
        reused = model.chat(second, max_tokens=8, seed=0, ignore_eos=True)
    with tightfit.load(checkpoints(family), context=640, **options) as model:
        fresh = model.chat(second, max_tokens=8, seed=0, ignore_eos=True)
    assert (reused.stats.cached_tokens, fresh.stats.cached_tokens) == (before.stats.prompt_tokens, 0)
    assert reused.token_ids == fresh.token_ids


def test_answers_that_run_together_are_those_that_run_alone(checkpoints):
    with tightfit.load(checkpoints("llama"), kv="rotated3", kv_limit=320, kv_policy="salient") as model:
        prompts, options = [IDS[:count] for count in (310, 500, 60)], {"max_tokens": 20, "seed": 0, "ignore_eos": True}
        streams = [model.stream(prompt, **options) for prompt in prompts]
        together = [stream.completion().token_ids for stream in streams]
        assert together == [model.generate(prompt, **options).token_ids for prompt in prompts]


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("deepseek_v3", {"kv": "sketch8/affine4"}, "one latent"),
        ("llama", {"kv": "sketch32/affine4"}, "The most here is 24"),
        ("llama", {"kv": "int8,int8"}, "2 codecs, and 3 layers"),
        ("llama", {"kv_limit": 2048}, "more than this model's limit of 1,024"),
    ],
)
def test_caches_that_do_not_suit_the_model(family, options, message, checkpoints):
    with pytest.raises(TightfitError, match=message):
        tightfit.load(checkpoints(family), **options)


def test_a_spill_is_private_and_a_full_disk_is_survived(checkpoints, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    planner = tiny.planner(checkpoints("llama"))
    with tiny.model_with(planner, tightest(planner)) as model:
        model.logits(IDS)
        (spill,) = (path for path in Path("/proc/self/fd").iterdir() if str(tmp_path) in os.path.realpath(path))
        assert spill.stat().st_mode & 0o077 == 0 and not os.listdir(tmp_path)

        def full(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch, pytest.raises(TightfitError, match=r"No space left.*set TMPDIR"):
            patch.setattr(os, "pwritev", full)
            model.logits(IDS)
        assert np.array_equal(model.logits(IDS), tiny.logits(checkpoints("llama"), IDS))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    with tiny.model_with(planner, tightest(planner)) as model, pytest.raises(TightfitError, match=r"go to .*missing"):
        model.logits(IDS)


def test_a_full_disk_ends_only_the_request_that_spills(checkpoints, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    planner, options = tiny.planner(checkpoints("llama")), {"max_tokens": 8, "seed": 0, "ignore_eos": True}
    with tiny.model_with(planner, tightest(planner)) as model:
        alone = model.generate(IDS[-20:], **options).token_ids
        monkeypatch.setattr(os, "pwritev", full)
        long, short = model.stream(IDS[:400], **options), model.stream(IDS[-20:], **options)
        assert short.completion().token_ids == alone
        with pytest.raises(TightfitError, match="No space left"):
            long.completion()


@pytest.mark.parametrize("family", ["qwen3_5_text", "llama", "deepseek_v3"])
def test_auto_meets_its_limit_and_is_remembered(family, checkpoints, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    bits = []
    for most in (0.01, 0.0001):
        with tightfit.load(checkpoints(family), kv=f"auto:kl={most}") as model:
            bits.append(model.generate(IDS, max_tokens=1).stats.kv_bits_per_value)
    saved = sorted((json.loads(path.read_text()) for path in tmp_path.rglob("*.json")), key=lambda each: each["kl"])
    assert bits[0] < bits[1] and saved[0]["kl"] <= 0.0001 < saved[1]["kl"] <= 0.01
    monkeypatch.setattr("tightfit.engine.kv_tuner.KVTuner.run", None)
    ours = tiny.logits(checkpoints(family), IDS, kv="auto")
    assert np.array_equal(ours, tiny.logits(checkpoints(family), IDS, kv=saved[1]["kv"]))


@pytest.mark.parametrize("flags", [(), ("--kv", "codebook4", "--kv-limit", 768, "--kv-policy", "spectral")])
@pytest.mark.slow
def test_the_command_keeps_its_minimum_while_it_spills(flags, tmp_path):
    heads = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128, "num_hidden_layers": 4}
    arguments = tiny.save(tmp_path, "llama", **heads), "--context", 1024, *flags
    minimum = command("plan", *arguments, "--json").json["minimum_bytes"]
    assert "the KV cache spills to disk" in command("plan", *arguments, "--memory", minimum).out
    ran = command("run", *arguments, "word " * 190, "--max-tokens", 3, "--memory", minimum, "--json")
    assert ran.json["stats"]["kv_bytes"] > 8e6 and ran.peak <= minimum


def test_eval_measures_a_cache(checkpoints):
    folder, ids = checkpoints("llama"), tiny.byte_tokenizer().encode(tiny.LICENCE.read_text().lstrip("\n")).ids[:1200]
    options = "--text", tiny.LICENCE, "--chunks", 2, "--chunk-tokens", 600, "--kv", "affine2", "--kv-limit", 384
    expected = [
        tiny.kl(tiny.logits(folder, chunk), tiny.logits(folder, chunk, kv="affine2", kv_limit=384))[300:-1]
        for chunk in (ids[:600], ids[600:])
    ]
    assert command("eval", folder, "--against", folder, *options, "--json").json["kl"] == pytest.approx(
        np.mean(expected)
    )


@pytest.mark.parametrize("codec", ["exact", "affine4"])
def test_a_merge_during_an_answer_leaves_room_for_the_kept_prompt(codec, one_layer):
    with tightfit.load(one_layer, context=1080, kv=codec, kv_limit=1024, kv_policy="spectral") as model:
        answer = model.chat([{"role": "user", "content": "word " * 190}], max_tokens=100, ignore_eos=True)
    assert answer.stats.generated_tokens == 100


def test_what_is_advised_for_a_limit_works(one_layer):
    least = build_plan_report(tiny.planner(one_layer, "1MB", kv=KVOptions.parse(limit=512))).minimum_context
    assert least == tiny.planner(one_layer, "1MB", kv=KVOptions.parse(limit=512)).context()
    with pytest.raises(TightfitError, match="--kv-limit 1408 or more"):
        KVOptions.parse(limit=512, policy="salient").limit.sink_pages(1015)
    assert KVOptions.parse(limit=1408, policy="salient").limit.sink_pages(1015) == 16


def test_auto_works_at_the_minimum_that_it_names(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128, "num_hidden_layers": 1}
    folder = tiny.save(tmp_path / "wide", "llama", max_position_embeddings=512, **heads)
    arguments = "run", folder, "hi", "--kv", "auto", "--max-tokens", 1, "--json", "--memory"
    minimum = int(re.search(r"--memory (\d+)MB", command(*arguments, "1MB").refusal)[1]) * 10**6
    ran = command(*arguments, minimum)
    assert ran.json["stats"]["kv_bits_per_value"] < 9 and ran.peak <= minimum
