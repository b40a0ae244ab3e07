"""What lm-evaluation-harness needs: a prompt's logprobs, and the tokenizer's routes."""

import shutil
from itertools import accumulate

import anthropic
import numpy as np
import pytest
import tiny
import torch
from serving import PLAIN_COMPLETIONS, serving, smallest_budget

pytestmark = PLAIN_COMPLETIONS

END = 1
SCORE = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
TEMPLATE = "{{ greeting }}{% for m in messages %}<s>{{ m.content }}{% endfor %}<think>"
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def server(checkpoints, tmp_path_factory):
    folder = shutil.copytree(checkpoints("llama"), tmp_path_factory.mktemp("scores") / "llama")
    tiny.edit_json(folder / "tokenizer_config.json", bos_token="<s>", add_bos_token=True)
    flags = ["--chat-template", TEMPLATE, "--chat-template-kwargs", '{"greeting": "Yo"}', "--reasoning-budget", 4]
    with serving(folder, "--threads", 1, *flags) as server:
        yield server


def expected_logprobs(folder, prompt):
    with torch.no_grad():
        return tiny.oracle(folder)(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)


def post(server, path, **body):
    return server.http.post(path, json=body).json()


def test_each_prompts_logprobs_are_transformers_even_if_it_is_cached(server, checkpoints):
    prompts = [tiny.ids(600), tiny.ids(600)[:130], [5]]
    server.complete(prompts[0], max_tokens=1)
    for choice, prompt in zip(server.complete(prompts, **SCORE).choices, prompts, strict=True):
        expected = expected_logprobs(checkpoints("llama"), prompt)
        scores = choice.logprobs
        assert len(scores.tokens) == len(prompt) + 1 and scores.token_logprobs[0] is scores.top_logprobs[0] is None
        np.testing.assert_allclose(scores.token_logprobs[1:-1], expected[range(len(expected)), prompt[1:]], atol=0.05)
        np.testing.assert_allclose(
            [max(top.values()) for top in scores.top_logprobs[1:-1]], expected.amax(-1), atol=0.05
        )


def test_the_last_entry_is_the_generated_token_even_if_that_ends_the_answer(server):
    (choice,) = server.complete([5, 6, 7], **SCORE, logit_bias={END: 100}).choices
    assert (choice.finish_reason, len(choice.logprobs.tokens), choice.logprobs.tokens[-1]) == ("stop", 4, "</s>")


def test_no_tokens_score_only_the_prompt_whole_or_streamed(server):
    options = {**SCORE, "max_tokens": 0}
    answer = server.complete("aéb", **options)
    (choice,) = answer.choices
    assert (choice.text, choice.finish_reason, answer.usage.completion_tokens) == ("aéb", "length", 0)
    assert choice.logprobs.tokens[:2] == ["<s>", "a"] and choice.logprobs.text_offset == [0, 0, 1, 2, 2]
    chunks = [chunk.choices[0] for chunk in server.complete("aéb", **options, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == "aéb"
    for name, values in choice.logprobs.model_dump().items():
        assert [value for chunk in chunks for value in getattr(chunk.logprobs, name)] == values


def test_offsets_go_on_into_the_answer(server):
    (letter,) = tiny.byte_tokenizer().encode("z").ids
    (choice,) = server.complete("ab", **{**SCORE, "max_tokens": 2}, logit_bias={letter: 100}).choices
    assert choice.text == "abzz"
    assert choice.logprobs.text_offset == [0, *accumulate([0, 1, 1, 1])]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_the_smallest_budget_gives_the_same_scores(checkpoints, family):
    folder, prompts = checkpoints(family), [tiny.ids(900), tiny.ids(900)[:700], tiny.ids(300)]
    budget = smallest_budget(folder)
    scores = []
    for memory in (budget, 4 * budget):
        with serving(folder, "--memory", memory, "--threads", 1) as server:
            scores.append([choice.logprobs for choice in server.complete(prompts, **{**SCORE, "logprobs": 20}).choices])
            assert server.peak() <= memory
    assert scores[0] == scores[1]


@pytest.mark.slow
def test_a_cluster_gives_the_same_scores(server, checkpoints):
    prompts = [tiny.ids(400), tiny.ids(90)]
    with serving(checkpoints("llama"), "--cluster", "local:2", "--threads", 1) as cluster:
        scores = [[choice.logprobs for choice in each.complete(prompts, **SCORE).choices] for each in (server, cluster)]
    assert scores[0] == scores[1]


def test_tokenize_has_each_servers_defaults(server):
    a, b = tiny.byte_tokenizer().encode("ab").ids
    assert post(server, "/tokenize", content="a<s>b")["tokens"] == [a, 0, b]
    assert post(server, "/tokenize", content="ab", add_special=True)["tokens"] == [0, a, b]
    assert post(server, "/tokenize", content="<s>", parse_special=False)["count"] == 3
    assert post(server, "/tokenize", content="")["tokens"] == []
    assert post(server, "/tokenize", prompt="ab", add_special_tokens=False)["tokens"] == [a, b]
    expected = {"count": 3, "max_model_len": 1024, "tokens": [0, a, b], "token_strs": ["<s>", "a", "b"]}
    assert post(server, "/tokenize", prompt="ab", return_token_strs=True) == expected
    pieces = post(server, "/tokenize", content="aé", with_pieces=True)["tokens"]
    assert [each["piece"] for each in pieces] == ["a", [0xC3], [0xA9]] and pieces[0]["id"] == a
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "</s>"


def test_a_text_longer_than_the_context_comes_back_from_its_tokens(server):
    text = "<s>é 😀 text\n" * 1000
    tokens = post(server, "/tokenize", content=text)["tokens"]
    assert len(tokens) > 1024 and post(server, "/detokenize", tokens=tokens) == {"content": text, "prompt": text}
    assert post(server, "/detokenize", tokens=[])["content"] == ""


def test_a_chat_has_the_servers_template_and_variables(server):
    def rendered(**fields):
        return post(server, "/detokenize", tokens=post(server, "/tokenize", messages=HI, **fields)["tokens"])["prompt"]

    assert rendered() == "Yo<s>Hi<think>"
    assert rendered(chat_template_kwargs={"greeting": "Ho"}) == "Ho<s>Hi<think>"
    assert post(server, "/tokenize", messages=HI)["count"] == server.chat(HI, max_tokens=1).usage.prompt_tokens


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({}, 4),
        ({"reasoning_budget": -1}, 20),
        ({"thinking_token_budget": 0}, 0),
        ({"reasoning": {"max_tokens": 2}}, 2),
        ({"thinking": {"type": "enabled", "budget_tokens": 6}}, 6),
    ],
)
def test_the_reasoning_budget_is_the_requests_or_the_servers(server, fields, tokens):
    (letter,) = tiny.byte_tokenizer().encode("z").ids
    answer = post(server, "/v1/chat/completions", messages=HI, max_tokens=20, logit_bias={letter: 100}, **fields)
    assert answer["choices"][0]["message"].get("reasoning_content", "") == "z" * tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("thinking", "tokens"), [({"type": "enabled", "budget_tokens": 7}, 7), ({"type": "adaptive"}, 4)]
)
def test_anthropics_budget_tokens_end_the_thinking(server, thinking, tokens, stream):
    letter = tiny.byte_tokenizer().token_to_id("a")
    options = {"model": server.name, "messages": HI, "max_tokens": 20, "thinking": thinking}
    options["extra_body"] = {"logit_bias": {letter: 100}}
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client:
        if stream:
            with client.messages.stream(**options) as events:
                answer = events.get_final_message()
        else:
            answer = client.messages.create(**options)
    thought, text = answer.content
    assert (thought.thinking, text.text) == ("a" * tokens, "a" * (20 - tokens - len("</think>")))


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/tokenize", {}, "exactly one of"),
        ("/tokenize", {"content": "a", "prompt": "a"}, "exactly one of"),
        ("/tokenize", {"content": 1}, "content"),
        ("/detokenize", {"tokens": [tiny.VOCABULARY]}, "token id"),
        ("/v1/completions", {"prompt": "a", "reasoning_budget": 5}, "reasoning_budget is not supported"),
        ("/v1/completions", {"prompt": "a" * 1100}, "This model's maximum context length is 1024 tokens."),
        ("/v1/completions", {"prompt": "a" * 50_000}, "This model's maximum context length is 1024 tokens."),
    ],
)
def test_bad_input(server, path, body, cause):
    response = server.http.post(path, json=body)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]
