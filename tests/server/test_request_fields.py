"""Every field of a request that could change the answer is used, or refused by name."""

import json
import shutil

import pytest
import tiny
from serving import PLAIN_COMPLETIONS, serving

from tightfit.server.protocol import ChatCompletionRequest

pytestmark = PLAIN_COMPLETIONS

HI = [{"role": "user", "content": "Hi"}]
CITY = {"enum": ["Oslo", "Lima"]}
A, B, C = map(tiny.byte_tokenizer().token_to_id, "abc")


@pytest.fixture(scope="module")
def server(checkpoints, tmp_path_factory):
    folder = shutil.copytree(checkpoints("llama"), tmp_path_factory.mktemp("fields") / "llama")
    tiny.edit_json(folder / "generation_config.json", temperature=1.8, top_k=100)
    tiny.edit_json(folder / "tokenizer_config.json", bos_token="<s>", add_bos_token=True)
    with serving(folder, "--threads", 1) as server:
        yield server


@pytest.fixture(params=["chat", "completion"])
def post(server, request):
    path, body = (
        ("chat/completions", {"messages": HI}) if request.param == "chat" else ("completions", {"prompt": "Hi"})
    )
    return lambda **fields: server.http.post(f"/v1/{path}", json={**body, "max_tokens": 12, "seed": 1, **fields}).json()


@pytest.fixture
def text(post):
    def text(**fields):
        (choice,) = post(**fields)["choices"]
        return choice["message"]["content"] if "message" in choice else choice["text"]

    return text


def test_the_models_defaults_apply(text):
    assert text() == text(temperature=1.8, top_k=100) != text(temperature=0.7, top_k=-1)


def test_a_seed_of_minus_one_is_random(text):
    assert len({text(seed=-1, ignore_eos=True) for _ in range(3)}) == 3


def test_a_special_token_stops_an_answer(post):
    for stop in ({"stop": "<s>"}, {"stop_token_ids": [0]}):
        assert post(logit_bias={0: 100}, ignore_eos=True, **stop)["choices"][0]["finish_reason"] == "stop"
    assert post(logit_bias={0: 100}, stop="s")["choices"][0]["finish_reason"] == "length"


def test_min_tokens_puts_off_the_end(text):
    assert text(logit_bias={1: 100, A: 50}, min_tokens=3) == "aaa"


def test_repeat_penalty(text):
    assert text(repeat_penalty=0.1) == text(repetition_penalty=0.1) != text()
    assert text(repeat_penalty=0.1, repeat_last_n=0) == text()
    assert text(temperature=0, logit_bias={A: 100, B: 70, C: 40}, repeat_penalty=9, repeat_last_n=1) == "ab" * 6


def test_bad_words_are_never_written(text):
    biases = {"temperature": 0, "logit_bias": {A: 100, B: 70, C: 40}}
    assert text(**biases, bad_words=["a"]) == "b" * 12
    assert text(**biases, bad_words=["aa", "bab"]) == "abac" * 3


@pytest.mark.parametrize(
    "fields",
    [
        {"json_schema": CITY},
        {"format": CITY},
        {"response_format": {"type": "json_object", "schema": CITY}},
        {"response_format": {"type": "json_schema", "schema": CITY}},
    ],
    ids=range(4),
)
def test_a_schema_is_enforced_wherever_it_stands(text, fields):
    assert json.loads(text(**fields)) in CITY["enum"]


@pytest.mark.parametrize("name", ["max_completion_tokens", "n_predict", "num_predict", "max_new_tokens"])
def test_other_names_of_max_tokens(post, name):
    assert post(max_tokens=None, ignore_eos=True, **{name: 3})["usage"]["completion_tokens"] == 3


def test_fields_that_are_off_or_change_nothing_are_accepted(text):
    off = {"typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "prompt_logprobs": None, "grammar": "", "lora": []}
    harmless = {"user": "me", "store": False, "cache_prompt": True, "options": {"num_ctx": 9}, "modalities": ["text"]}
    assert text(**off, **harmless, skip_special_tokens=True, bad_words=[]) == text()


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt_logprobs": 0},
        {"typical_p": 0.9},
        {"mirostat": 2},
        {"stop_sequences": ["a"]},
        {"min_new_tokens": 3},
        {"dry_multiplier": 0.8},
        {"use_beam_search": True},
        {"truncate_prompt_tokens": 5},
        {"skip_special_tokens": False},
        {"web_search_options": {}},
        {"options": {"temperature": 0}},
        {"best_of": 2},
        {"stop_token_ids": [tiny.VOCABULARY]},
        {"bad_words": ["a" * 5000]},
        {"min_tokens": 2, "stop": "a"},
        {"min_tokens": 2, "json_schema": CITY},
        {"repeat_penalty": 1.1, "repetition_penalty": 1.2},
        {"json_schema": CITY, "format": {"type": "null"}},
        {"documents": [{"text": "a"}]},
    ],
    ids=lambda fields: " ".join(fields),
)
def test_a_field_that_cannot_be_used_is_refused_by_name(post, fields):
    error = post(**fields)["error"]
    assert error["type"] == "invalid_request_error" and next(iter(fields)) in error["message"]


def test_a_continued_message_is_the_same_prompt_as_a_completion(server):
    options = {"max_tokens": 12, "seed": 1, "extra_body": {"add_special_tokens": False}}
    expected = server.complete("<s>user\nHi</s><s>assistant\nIt is", **options)
    answer = server.chat([*HI, {"role": "assistant", "content": "It is"}], **options)
    assert answer.choices[0].message.content == expected.choices[0].text
    assert server.complete("Hi").usage.prompt_tokens == 3 == server.complete("Hi", **options).usage.prompt_tokens + 1


def ask(**fields):
    return ChatCompletionRequest.model_validate_json(json.dumps({"messages": HI, **fields}))


@pytest.mark.parametrize(
    "fields",
    [
        {"think": False},
        {"enable_thinking": False},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"effort": "none"}},
    ],
    ids=str,
)
def test_each_clients_way_to_turn_reasoning_off(fields):
    assert ask(**fields).sampling_params().template_variables == {"enable_thinking": False, "thinking": False}


def test_a_messages_other_fields(server):
    assert ask(messages=[{"role": "assistant", "reasoning": "a"}]).prompts()[0].messages[0]["reasoning_content"] == "a"
    response = server.http.post("/v1/chat/completions", json={"messages": [{**HI[0], "images": ["AAAA"]}]})
    assert "images is not supported" in response.json()["error"]["message"]
