"""What `plan`, `eval` and `quantize` tell their user, and that it is true."""

import string

import pytest
import tiny
from commands import forked, tightfit

from tightfit.cli.evaluate import _explain

MB = 10**6


@pytest.mark.slow
def test_nothing_streams_in_the_budgets_that_plan_gives(tmp_path):
    shapes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4, "tie_word_embeddings": True}
    tiny.save(tmp_path, "llama", max_position_embeddings=2048, **shapes)
    plan = forked("plan", tmp_path, "--json").json
    short_budget, full_budget = plan["resident_budget_bytes"], plan["full_context_budget_bytes"]

    def bytes_read(budget, *, tokens, answer=16):
        arguments = "x" * (tokens - answer), "--raw", "--max-tokens", answer, "--ignore-eos", "--memory", budget
        ran = tightfit("run", tmp_path, *arguments, "--json")
        assert ran.peak <= budget
        return ran.json["stats"]["bytes_read"]

    assert plan["minimum_bytes"] < short_budget < full_budget
    # Reads are aligned, so what loading reads depends a little on how the budget slices the matrices.
    for budget, tokens in ((short_budget, 256), (full_budget, 2048)):
        loading = bytes_read(budget, tokens=2, answer=1)
        assert bytes_read(budget, tokens=tokens) == loading < 1.05 * plan["weight_bytes"]
    assert bytes_read(short_budget - 25 * MB, tokens=256) > 1.1 * plan["weight_bytes"]

    streamed = forked("plan", tmp_path, "--memory", plan["minimum_bytes"]).out
    assert "but not all its" in streamed and f"From --memory {short_budget // MB}MB on, nothing streams" in streamed


@pytest.mark.slow
def test_no_expert_is_read_twice_in_the_budgets_that_plan_gives(tmp_path):
    shapes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4}
    tiny.save(tmp_path, "granitemoe", max_position_embeddings=1024, **shapes)
    plan = forked("plan", tmp_path, "--json").json
    short_budget, full_budget = plan["resident_budget_bytes"], plan["full_context_budget_bytes"]

    def bytes_read(budget, *, tokens, answer=32):
        prompt = (string.ascii_letters * tokens)[: tokens - answer]  # varied, so that it uses every expert
        arguments = prompt, "--raw", "--max-tokens", answer, "--ignore-eos", "--seed", 1, "--memory", budget
        ran = tightfit("run", tmp_path, *arguments, "--json")
        assert ran.peak <= budget
        return ran.json["stats"]["bytes_read"]

    # Reading any one expert again would exceed this, and aligning the reads does not.
    expert_bytes = 3 * 512 * 1024 * 2
    each_once = pytest.approx(plan["weight_bytes"], abs=expert_bytes // 2)
    assert bytes_read(short_budget, tokens=256) == each_once
    assert bytes_read(full_budget, tokens=1024) == each_once
    assert bytes_read(short_budget - 25 * MB, tokens=256) > plan["weight_bytes"] + expert_bytes
    assert "not all its experts fit" in forked("plan", tmp_path, "--memory", short_budget - 25 * MB).out


@pytest.mark.parametrize(("kl", "word"), [(0, "negligible"), (0.04, "small"), (0.2, "noticeable"), (3, "large")])
def test_a_kl_is_put_into_words(kl, word):
    explanation = _explain([{"kl": kl, "top1": 0.9, "perplexity": 20}])
    assert f" is {word}:" in explanation and "differs at 10.0%" in explanation


def test_eval_explains_its_scores(checkpoints):
    model = checkpoints("llama")
    ran = forked("eval", model, "--against", model, "--text", tiny.LICENCE, "--chunks", 1, "--chunk-tokens", 32)
    assert "0.00000 nats" in ran.out and "negligible" in ran.out


@pytest.mark.parametrize("saved_as", [lambda card: card, lambda card: "\ufeff" + card.replace("\n", "\r\n")])
def test_the_model_card_keeps_the_licence_and_names_no_path(llama, quantize, tmp_path, saved_as):
    licence = "license: other\nlicense_name: tiny-1\nlanguage:\n- en\nextra_gated_prompt: |\n  Agree.\n\n  Twice.\n"
    source_card = saved_as(f"---\nmodel-index:\n- name: x\n{licence}base_model: org/base\n---\n# Scores\n").encode()
    (llama / "README.md").write_bytes(source_card)
    (llama / "LICENSE.txt").write_text("terms")
    out = tmp_path / "out"
    quantize(llama, out, calibration=tiny.LICENCE, calibration_tokens=256, chunk_tokens=64, asymmetric=True)

    card = (out / "README.md").read_text()
    assert card.startswith(f'---\n{licence}tags: ["tightfit", "compressed-tensors"]\n---\n')
    assert "| Method | GPTQ |" in card and "| 256 tokens" in card and "| The layers' matrices | 4 |" in card
    assert "SOURCE MODEL --asymmetric --calibration FILE --calibration-tokens 256 --chunk-tokens 64\n" in card
    assert "(LICENSE.txt)" in card and (out / "README.source.md").read_bytes() == source_card
    assert "/" not in card


@pytest.mark.slow
def test_a_cluster_says_that_it_is_starting(checkpoints):
    ran = forked("run", checkpoints("llama"), "Hi", "--max-tokens", 1, "--cluster", "local:1x400MB")
    steps = [line.split()[1] for line in ran.err.splitlines() if line.startswith("Cluster: ")]
    assert steps == ["starting", "asking", "loading", "ready,"]


def test_with_a_kv_limit_the_budget_for_a_full_context_has_that_context(checkpoints):
    def plan(memory):
        return forked("plan", checkpoints("llama"), "--kv-limit", 512, "--memory", memory, "--json").json

    ample = plan("1GB")
    assert plan(ample["full_context_budget_bytes"])["context"] >= ample["context"]
