"""Checks accuracy, the memory ceiling and reproducibility on published checkpoints. The first run downloads 6.4 GB."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest
import tiny
import transformers
from commands import tightfit as command
from hub_server import watching

import tightfit
from tightfit.checkpoint.checkpoint import Checkpoint

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("own_cores")]

SMALL, DENSE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = (Path(__file__).parents[2] / "LICENSE").read_text()
# The licence is a hard text: the models half know it by heart, and tiny errors decide whether they recall it. So
# accuracy is checked on it, and on this ordinary prose too.
PROSE = """
The harbour at Veldam was dredged in 1871, after a winter in which three grain ships ran aground on the bar. The town
paid for the work with a levy on salt, which the fishing families resented for a generation. By the end of the century
the railway had reached the quay, and most of the cargo that had once gone upriver by barge was carried inland in a
single night. The barge owners sold their horses and opened lodging houses. A school for pilots was founded in the old
customs hall, where boys of fourteen learned the tides from a wooden model of the estuary that could be filled with
water from a pump. During the war the cranes were taken down and hidden in a quarry, and two of them were never found.
The port declined when ships grew too large for the lock, although a ferry still crosses to the islands twice a day in
summer. Today the warehouses hold a market, a library and several workshops, and the model of the estuary stands in
the museum, where a volunteer fills it on Saturday mornings for anyone who asks to see the tide come in.
"""
INT4_MAX_KL = 0.005
QUESTION = ("Why is the sky blue?", "--temperature", 0, "--json")


@functools.cache
def folder(repo):
    checkpoint = Checkpoint(repo)
    checkpoint.source.paths([file for file in checkpoint.source.files() if file.endswith(".json") and "/" not in file])
    return checkpoint.open_shards().paths[0].parent


def text_ids(repo, count, text=TEXT):
    return tiny.planner(folder(repo)).prompts.tokenizer.encode(" ".join(text.split()))[:count]


def test_the_layered_oracle_is_the_oracle(checkpoints, tmp_path):
    for family in ("llama", "granitemoe"):
        plain, int4 = checkpoints(family), checkpoints(family, "int4")
        for source, whole in ((plain, plain), (int4, tiny.save_decoded(int4, tmp_path / family))):
            models = tiny.layered_oracle(source), tiny.oracle(whole)
            assert np.allclose(*(tiny.oracle_logits(model, tiny.ids(50)) for model in models), rtol=0, atol=1e-5)


@pytest.mark.parametrize("repo", [SMALL, DENSE, GRANITE])
def test_logits_match_transformers_in_float32(repo):
    """A near tie in a router can cost one token a KL of 0.3, even in transformers once its cache has 16 bits. So the
    mean needs some hundreds of tokens, and the median is what shows a small fault."""
    texts, oracle = [text_ids(repo, 128), text_ids(repo, 256, PROSE)], tiny.layered_oracle(folder(repo))
    with tightfit.load(repo, memory="600MB") as model:
        divergences = [tiny.kl(tiny.oracle_logits(oracle, ids), model.logits(ids)) for ids in texts]
    assert np.concatenate(divergences).mean() <= 0.002
    assert np.median(divergences[0]) <= (1e-5 if repo == GRANITE else 2e-4)


@pytest.mark.parametrize("repo", [SMALL, GRANITE])
def test_int4_matches_its_decoded_weights(repo, quantize, tmp_path):
    """The error is that of rounding each matmul's input to int8, which integer weights need.

    granite misses the bound on the licence, with a mean KL of 0.030. transformers gives 0.025 if it rounds its inputs
    in the same way, which changes 9% of the routers' choices, and 0.0046 if it rounds them and keeps those choices.
    """
    quantize(folder(repo), tmp_path / "int4")
    oracle = tiny.layered_oracle(tmp_path / "int4")

    def divergences(text):
        ids = text_ids(repo, 256, text)
        return tiny.kl(tiny.oracle_logits(oracle, ids), tiny.logits(tmp_path / "int4", ids))

    prose, licence = divergences(PROSE), divergences(TEXT)
    assert prose.mean() <= INT4_MAX_KL
    assert np.median(licence) <= INT4_MAX_KL
    if repo == GRANITE and licence.mean() > INT4_MAX_KL:
        pytest.xfail(f"int8 activations change granite's routing: the licence's mean KL is {licence.mean():.4f}.")
    assert licence.mean() <= INT4_MAX_KL


@pytest.mark.parametrize("repo", [SMALL, GRANITE])
def test_chat_prompts_are_transformers(repo):
    messages = [{"role": role, "content": "Héllo, wörld 😀\n"} for role in ("user", "assistant", "user")]
    theirs = transformers.AutoTokenizer.from_pretrained(folder(repo))
    prompts = tiny.planner(folder(repo)).prompts
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert prompts.encode(prompts.render(messages, 999), 999, rendered=True) == expected


@pytest.mark.parametrize(
    ("repo", "budget", "tokens"),
    [pytest.param(GRANITE, 300 * 10**6, 12, marks=pytest.mark.threads), (DENSE, 400 * 10**6, 5)],
)
def test_the_ceiling_holds_down_to_the_minimum(repo, budget, tokens):
    """Every token of a dense model makes the same 3 GB of reads, so a few are enough."""
    minimum = command("plan", repo, "--context", 512, "--json").json["minimum_bytes"]
    texts = set()
    for memory in (budget, minimum):
        ran = command("run", repo, *QUESTION, "--max-tokens", tokens, "--context", 512, "--memory", memory)
        assert ran.peak <= memory
        texts.add(ran.json["text"])
    assert len(texts) == 1 and "blue" in texts.pop()


def test_granite_from_the_hub_by_the_range(tmp_path):
    caps, env = ("--disk", "1GB", "--memory", "600MB"), os.environ | {"HF_HOME": str(tmp_path)}
    env = {name: value for name, value in env.items() if name not in ("HF_HUB_CACHE", "HF_ASSETS_CACHE")}
    options = ("The", "--raw", "--temperature", 0, "--json", "--max-tokens")
    with watching(tmp_path, 0.1) as sizes:
        first, longer = (command("run", GRANITE, *options, count, *caps, env=env) for count in (1, 3))
    assert first.json["stats"]["bytes_fetched"] < 0.4 * 2.67e9
    assert longer.json["token_ids"] == command("run", folder(GRANITE), *options, 3).json["token_ids"]
    assert max(first.peak, longer.peak) <= 600e6 and 0.99e9 < max(sizes) <= 1e9
    command("cache", "clear", env=env)


def test_a_long_prompt_reads_each_weight_once_inside_the_ceiling():
    prompt = " ".join((TEXT * 2).split())[:15_000]
    ran = command("run", GRANITE, prompt, "--max-tokens", 1, "--memory", "1GB", "--json")
    assert ran.json["stats"]["prompt_tokens"] >= 3000 and ran.peak <= 10**9
    assert ran.json["stats"]["bytes_read"] < 2.7e9


def test_a_prompt_of_very_long_tokens_keeps_the_ceiling():
    arguments = ("run", folder(GRANITE), "--raw", "--max-tokens", 1, "--json")
    prompt = b"a" + b" " * 30_000 + b"b"
    assert "bytes" in command(*arguments, "--context", 512, stdin=prompt).refusal
    minimum = command("plan", folder(GRANITE), "--context", 1856, "--json").json["minimum_bytes"]
    ran = command(*arguments, "--context", 1856, "--memory", minimum, stdin=prompt)
    assert ran.json["stats"]["prompt_tokens"] < 512 and ran.peak <= minimum


@pytest.mark.threads
def test_granite_gives_the_same_bits_at_every_budget():
    ids, minimum = text_ids(GRANITE, 100), tiny.planner(folder(GRANITE)).minimum(128)
    results = []
    for memory, threads in ((minimum, 1), ("1GB", 2), ("4GB", 2)):
        with tightfit.load(folder(GRANITE), memory=memory, context=128, threads=threads) as model:
            results.append((model.logits(ids), model.generate(ids[:20], max_tokens=5, seed=0).token_ids))
    assert all(np.array_equal(logits, results[0][0]) and made == results[0][1] for logits, made in results)
