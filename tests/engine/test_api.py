"""`tightfit.load` and `Model`."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import tiny

import tightfit
from tightfit import TightfitError

LONG = {"max_tokens": 30, "ignore_eos": True, "seed": 1}


@pytest.fixture(scope="module")
def model(checkpoints):
    with tightfit.load(checkpoints("mixtral"), memory="200MB", context=256) as model:
        yield model


def test_a_stream_is_the_completion_in_pieces(model):
    whole, tokens = model.generate("Hello", **LONG), list(model.stream("Hello", **LONG))
    assert [token.id for token in tokens] == whole.token_ids and len(tokens) == 30
    assert "".join(token.text for token in tokens) == whole.text
    assert (whole.finish_reason, whole.stats.prompt_tokens, whole.stats.generated_tokens) == ("length", 5, 30)
    assert whole.stats.expert_hit_rate == 1 and whole.stats.decode_tokens_per_s > 0


def test_seeds(model):
    def answer(seed):
        return tuple(model.generate("Hi", **LONG | {"seed": seed}).token_ids)

    assert answer(1) == answer(1)
    assert len({answer(1), answer(2), answer(-1), answer(None), answer(None)}) == 5


def test_a_stop_string_ends_the_text_before_it(model):
    text = model.generate("Hello", **LONG).text
    stop = next(text[at : at + 2] for at in range(5, 30) if text[at].isascii())
    stopped = model.generate("Hello", stop=[stop, "never this"], **LONG)
    assert (stopped.text, stopped.finish_reason) == (text[: text.index(stop)], "stop")


def test_an_answer_ends_when_the_context_is_full(model):
    answer = model.generate(tiny.ids(250), ignore_eos=True)
    assert (len(answer.token_ids), answer.finish_reason) == (6, "length")


@pytest.mark.parametrize("where", ["config.json", "generation_config.json"])
def test_stop_ids_come_from_every_file_and_may_be_lists(llama, where):
    with tightfit.load(llama) as model:
        ids = model.generate("Hi", **LONG).token_ids
    tiny.edit_json(llama / where, eos_token_id=[299, ids[4]])
    with tightfit.load(llama) as model:
        answer = model.generate("Hi", seed=1)
    assert (answer.token_ids, answer.finish_reason) == (ids[: ids.index(ids[4])], "stop")


def test_a_later_turn_reuses_the_earlier_prompt_and_changes_nothing(model):
    first = [{"role": "user", "content": "x" * 70}]
    second = [*first, {"role": "assistant", "content": "yes"}, {"role": "user", "content": "and?"}]
    model.logits(tiny.ids(model.context))  # which leaves no room for earlier prompts
    cold = model.chat(second, **LONG)
    model.logits(tiny.ids(model.context))
    earlier = model.chat(first, **LONG)
    warm = model.chat(second, **LONG)
    assert (cold.stats.cached_tokens, warm.stats.cached_tokens) == (0, earlier.stats.prompt_tokens)
    assert warm.token_ids == cold.token_ids == model.chat(second, **LONG).token_ids


def test_threads_and_interleaved_streams_get_the_answers_they_would_alone(model):
    prompts = [tiny.ids(length, length) for length in (5, 20, 33, 90, 150, 200, 7, 8)]
    alone = [model.generate(prompt, **LONG).token_ids for prompt in prompts]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda prompt: model.generate(prompt, **LONG).token_ids, prompts)) == alone
    expected = model.logits(prompts[1])
    streams = [model.stream(prompt, **LONG) for prompt in prompts[:3]]
    firsts = [next(stream).id for stream in streams]
    assert np.array_equal(model.logits(prompts[1]), expected)
    assert [[first, *(t.id for t in stream)] for first, stream in zip(firsts, streams, strict=True)] == alone[:3]


def test_a_dropped_stream_frees_its_place(model):
    for _ in range(10):
        next(model.stream("Hi", ignore_eos=True))
    assert model.logits(np.array(tiny.ids(256))).shape == (256, tiny.VOCABULARY)


def test_ids_need_no_tokenizer(llama):
    (llama / "tokenizer.json").unlink()
    with tightfit.load(llama) as model:
        assert len(model.generate([3, 4], **LONG).token_ids) == 30
        with pytest.raises(TightfitError, match=r"no tokenizer\.json"):
            model.generate("Hi")


def test_closing_ends_the_threads_and_the_model(llama):
    before = threading.active_count()
    model = tightfit.load(llama)
    stream = model.stream("Hi")
    model.close()
    model.close()
    assert threading.active_count() <= before
    for use in (lambda: next(stream), lambda: model.generate("Hi"), lambda: model.logits([1])):
        with pytest.raises(TightfitError, match="closed"):
            use()


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ("x" * 256, {}, "256 tokens, and the context holds 256"),
        ("x" * 10**7, {}, "at least .* tokens"),
        ([301], {}, "token id must be from 0 to 300"),
        ([1.5], {}, "whole number"),
        (np.array([[3, 4]]), {}, "whole number"),
        (b"bytes", {}, "text or a list"),
        ("\udcff", {}, "UTF-8"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 1.5}, "top_p"),
        ("a", {"max_tokens": 0}, "max_tokens"),
        ("a", {"stop": ""}, "stop"),
        ("a", {"max_new_tokens": 3}, "no option max_new_tokens"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_bad_requests(model, prompt, options, message):
    with pytest.raises(TightfitError, match=message):
        model.generate(prompt, **options)


DEEP = json.loads("[" * 40 + "]" * 40)


@pytest.mark.parametrize("messages", [[], "hello", [{"role": "user"}], [{"role": "user", "content": "", "x": DEEP}]])
def test_bad_messages(model, messages):
    with pytest.raises(TightfitError, match="message"):
        model.chat(messages)


@pytest.mark.parametrize(
    "message",
    [
        {"content": [{"type": "text", "text": "What is this?"}, {"type": "image"}]},
        {"content": [{"type": "image_url", "image_url": {"url": "cat.png"}}]},
        {"content": [{"image": "cat.png", "text": "What is this?"}]},
        {"content": "What is this?", "images": ["cat.png"]},
        {"content": [{"type": "input_audio"}]},
    ],
)
def test_an_image_is_refused_and_not_dropped(model, message):
    with pytest.raises(TightfitError, match="reads only text"):
        model.chat([{"role": "user", **message}])


def test_a_classifier_gives_only_hidden_states(llama):
    tiny.edit_json(llama / "config.json", architectures=["LlamaForSequenceClassification"])
    with tightfit.load(llama) as model:
        assert model.hidden_states([3, 4]).shape == (2, 96)
        with pytest.raises(TightfitError, match="LlamaForSequenceClassification, which does not generate"):
            model.generate("Hi")


@pytest.mark.parametrize("sequences", [1, 4])
def test_answers_of_a_recurrent_model_do_not_disturb_each_other(checkpoints, sequences):
    planner = tiny.planner(checkpoints("qwen3_5_moe"))
    chats = [[{"role": "user", "content": "x" * length}] for length in (3, 9, 30, 70, 70, 5)]
    plan = planner.plan(512)
    with tiny.model_with(planner, replace(plan, kv=plan.kv._replace(sequences=sequences))) as model:
        alone = [model.chat(chat, **LONG).token_ids for chat in chats]
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(lambda chat: model.chat(chat, **LONG).token_ids, chats)) == alone
    assert alone[3] == alone[4] != alone[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "1 gig"}, "not a size"),
        ({"context": 0}, "context must be at least 1"),
        ({"context": 2000}, "limit of 1,024"),
        ({"revision": "main"}, "is a folder"),
        ({"threads": 0}, "threads"),
        ({"subfolder": "../x"}, "outside"),
    ],
)
def test_bad_loads(checkpoints, options, message):
    with pytest.raises(TightfitError, match=message):
        tightfit.load(checkpoints("llama"), **options)


def test_an_unknown_instruction_set(checkpoints, monkeypatch):
    monkeypatch.setenv("TIGHTFIT_ISA", "sse9")
    with pytest.raises(TightfitError, match=r"sse9.*portable"):
        tightfit.load(checkpoints("llama"))
