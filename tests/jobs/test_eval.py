"""`tightfit eval`."""

import json
import re
import shutil

import numpy as np
import pytest
import tiny
import torch
from commands import forked
from commands import tightfit as command
from gguf_llama import save_gguf, save_safetensors
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import normalizers, processors

import tightfit
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.jobs.evaluate import text_chunks
from tightfit.runtime.model_runner import ModelRunner
from tightfit.text.tokenizer import Tokenizer

PROSE = ("The ferry crosses to the islands twice a day.\nIn winter, it waits for the tide. " * 5)[:330]
IDS = np.array(tiny.byte_tokenizer().encode(PROSE).ids[:300]).reshape(3, 100)


@pytest.fixture
def prose(tmp_path):
    (tmp_path / "prose.txt").write_text(PROSE)
    return tmp_path / "prose.txt"


def job(path, *folders, chunks=16, length=100):
    return tiny.evaluation(*folders, texts=[path], chunks=chunks, chunk_tokens=length)


@pytest.mark.parametrize("family", ["llama", "granitemoe", "deepseek_v3", "qwen3_5_text"])
def test_scores_are_those_of_the_logits_at_any_budget(family, checkpoints, prose):
    folders = checkpoints(family, "int4"), checkpoints(family)
    ours, theirs = (np.concatenate([tiny.logits(folder, ids)[50:-1] for ids in IDS]) for folder in folders)
    losses = [
        torch.nn.functional.cross_entropy(torch.tensor(x), torch.tensor(IDS[:, 51:].ravel())) for x in (ours, theirs)
    ]
    evaluation, steps, kl = job(prose, *folders), [], tiny.kl(theirs, ours)
    (scores,) = evaluation.run(steps.append)
    assert (scores.chunks, scores.tokens, scores.cosine) == (3, 147, None)
    assert (scores.perplexity, scores.reference_perplexity) == pytest.approx(np.exp(losses), rel=1e-5)
    assert (scores.kl, scores.kl_standard_error) == pytest.approx((kl.mean(), kl.std() / 147**0.5))
    assert scores.top1 == pytest.approx((ours.argmax(1) == theirs.argmax(1)).mean())
    assert sum(steps) == pytest.approx(evaluation.steps, rel=0.01)
    least = max(evaluation._heads_minimum(8), *(body.minimum(128) for body in evaluation._backbones))
    for evaluation._available_bytes in (least, least + 400_000, 3 * least):
        assert evaluation.run() == [scores]


def test_several_texts_share_each_models_load_and_score_as_they_would_alone(checkpoints, prose, monkeypatch):
    folders = checkpoints("llama", "int4"), checkpoints("llama")
    loads = []
    load = ModelRunner.load
    monkeypatch.setattr(ModelRunner, "load", lambda *args, **options: loads.append(1) or load(*args, **options))
    alone = [job(path, *folders, chunks=5).run()[0] for path in (prose, tiny.LICENCE)]
    assert [scores.chunks for scores in alone] == [3, 5]
    assert len(loads) == 8  # two backbones and two heads for each text

    together = tiny.evaluation(*folders, texts=[prose, tiny.LICENCE], chunks=5, chunk_tokens=100)
    steps = []
    assert together.run(steps.append) == alone
    assert len(loads) == 12
    assert sum(steps) == pytest.approx(together.steps, rel=0.01)


def test_the_command_reports_each_text(checkpoints, prose, tmp_path):
    arguments = ("eval", checkpoints("llama", "int4"), "--against", checkpoints("llama"), "--chunk-tokens", 100)
    arguments += ("--chunks", 2, "--text", prose)
    first, second = forked(*arguments, "--text", tiny.LICENCE, "--json").json["texts"]
    assert first == {"text": str(prose)} | forked(*arguments, "--json").json
    assert second["text"] == str(tiny.LICENCE) and second["kl"] != first["kl"]

    *blocks, explanation = forked(*arguments, "--text", tiny.LICENCE).out.split("\n\n")
    for block, report in zip(blocks, (first, second), strict=True):
        assert block.startswith(f"Text                   {report['text']}\n")
        assert f"KL divergence          {report['kl']:.5f} nats" in block
    worst = max(first, second, key=lambda report: report["kl"])
    assert f"largeston{worst['text']}." in "".join(explanation.split())
    assert "missing.txt" in forked(*arguments, "--text", tmp_path / "missing.txt").refusal


def test_the_command_keeps_its_minimum(checkpoints, prose):
    arguments = ("eval", checkpoints("mixtral", "int4"), "--text", prose, "--chunk-tokens", 100)
    both = (*arguments, "--against", checkpoints("mixtral"))
    minimum = int(re.search(r"--memory (\d+)MB", command(*both, "--memory", "9MB").refusal)[1]) * 10**6
    ran = command(*both, "--memory", minimum, "--json")
    assert ran.peak <= minimum and 0 < ran.json["kl"] < 0.2
    lines = [f"Perplexity             {ran.json['perplexity']:.3f}", "Tokens scored          147, from 3 x 100"]
    assert command(*arguments).out.splitlines()[:3] == [*lines, ""]  # and then what the figure means


def test_models_without_a_head_are_compared_on_hidden_states(checkpoints, prose, tmp_path):
    tiny.oracle(checkpoints("llama")).model.save_pretrained(body := tmp_path / "body")
    states = []
    for folder in (checkpoints("llama", "int4"), body):
        with tightfit.load(folder) as model:
            states.append(torch.tensor(np.concatenate([model.hidden_states(ids)[50:-1] for ids in IDS])))
    (scores,) = job(prose, checkpoints("llama", "int4"), body).run()
    assert scores.cosine == pytest.approx(torch.cosine_similarity(*states).mean().item(), rel=1e-5)
    error = ((states[0] - states[1]).norm(dim=1) / states[1].norm(dim=1)).mean().item()
    assert scores.relative_error == pytest.approx(error, rel=1e-4) and scores.perplexity is scores.kl is None
    with pytest.raises(tightfit.TightfitError, match=r"no language-model head.*--against"):
        job(prose, body)


def test_a_file_saved_on_windows(checkpoints, prose):
    expected = job(prose, checkpoints("llama")).run()
    prose.write_bytes(f"\ufeff\n\n{PROSE}\n\n".replace("\n", "\r\n").encode())
    assert job(prose, checkpoints("llama")).run() == expected


@given(st.text("ab é.\n", min_size=30).map(str.strip).filter(lambda words: len(words) > 8))
def test_a_text_read_in_pieces_is_the_text(checkpoints, tmp_path_factory, words):
    path = tmp_path_factory.getbasetemp() / "pieces.txt"
    path.write_text(words)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tightfit.text.text_splitter._PIECE", 7)
        chunks = text_chunks.read_chunks(path, Tokenizer.find(Checkpoint(checkpoints("llama"))), 4, 999)
    assert chunks.ravel().tolist() == (ids := tiny.byte_tokenizer().encode(words).ids)[: len(ids) // 4 * 4]


def test_each_chunk_opens_as_the_model_expects(llama, prose):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(llama / "tokenizer.json"))
    chunks = text_chunks.read_chunks(prose, Tokenizer.find(Checkpoint(llama)), 100, 2)
    assert not chunks[:, 0].any() and np.array_equal(chunks[:, 1:], IDS[:2, 1:])


def test_another_vocabulary_is_refused(llama, prose, tmp_path):
    with pytest.raises(tightfit.TightfitError, match=r"different vocabularies \(301 tokens against 400\)"):
        job(prose, llama, tiny.save(tmp_path / "larger", "llama", vocab_size=400))
    tokenizer, other = tiny.byte_tokenizer(), shutil.copytree(llama, tmp_path / "other")
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save(str(other / "tokenizer.json"))
    with pytest.raises(tightfit.TightfitError, match=r"encode .*prose\.txt differently"):
        job(prose, llama, other)


def test_a_gguf_file_may_split_text_unlike_its_original_but_not_give_tokens_other_meanings(prose, tmp_path, caplog):
    model, original = save_gguf(tmp_path / "model.gguf"), save_safetensors(tmp_path / "original")
    path = original / "tokenizer.json"
    tokenizer = json.loads(path.read_text()) | {"normalizer": {"type": "Lowercase"}}
    path.write_text(json.dumps(tokenizer))
    assert job(prose, model, original).run()[0].kl < 1e-4
    assert f"split {prose} differently" in caplog.text

    ids = tokenizer["model"]["vocab"]
    ids["e"], ids["t"] = ids["t"], ids["e"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(tightfit.TightfitError, match=r"encode .*prose\.txt differently"):
        job(prose, model, original)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (b"", {}, "has 0 tokens, and one chunk takes 100"),
        (b"tiny", {}, "has 4 tokens.*smaller --chunk-tokens"),
        (PROSE.encode("utf-16"), {}, "not UTF-8"),
        (None, {}, "Cannot read"),
        (b"", {"chunks": 0}, "--chunks must be from 1"),
        (b"", {"length": 2}, "--chunk-tokens must be from 3"),
        (b"", {"length": 2000}, "limit of 1,024"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_bad_input(checkpoints, prose, data, options, message):
    prose.unlink() if data is None else prose.write_bytes(data)
    with pytest.raises(tightfit.TightfitError, match=message):
        job(prose, checkpoints("llama"), **options)
