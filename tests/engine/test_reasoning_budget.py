"""A reasoning budget closes the reasoning, in every format, and changes nothing else."""

import json
import re
import shutil
from collections import deque

import numpy as np
import pytest
import tiny
from chat_models import KINDS, PLAIN, TOOLS, USER, VOCABULARY, family, model, spelled, turn
from commands import tightfit as command

import tightfit
from tightfit.config import SamplingParams
from tightfit.engine.output_processor import OutputProcessor
from tightfit.runtime.sampler import Sampler

ANALYSIS = "<|channel|>analysis<|message|>"
NEXT_CHANNEL = "<|end|><|start|>assistant<|channel|>"


def generate(prompts, wanted, **ask):
    """Returns the text of a model that writes `wanted`, and takes it up again after any token that was forced."""
    sampler = Sampler(temperature=0)
    answer = OutputProcessor(
        turn(prompts, **ask), index=0, sampler=sampler, max_tokens=999, top_logprobs=None, outputs=deque()
    )
    wanted_ids = deque(prompts.tokenizer.encode(wanted))
    ids = []
    while wanted_ids and len(ids) < 200:
        logits = np.zeros(VOCABULARY, np.float32)
        logits[wanted_ids[0]] = 1
        ids.append(answer.request.select_token(logits, ids, 0))
        if ids[-1] == wanted_ids[0]:
            wanted_ids.popleft()
    return spelled(prompts, ids)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("schema", [None, {"type": "integer"}])
@pytest.mark.parametrize(("budget", "expected"), [(0, "</think>12345"), (3, "123</think>45"), (-1, "12345")])
def test_reasoning_that_the_prompt_opened(budget, expected, schema, kind):
    assert generate(model(PLAIN + "<think>", kind), "12345", reasoning_budget=budget, schema=schema) == expected


@pytest.mark.parametrize(
    ("wanted", "budget", "expected"),
    [
        ("12345", 1, "12345"),
        ("<think>12345", 3, "<think>12</think>345"),
        ("<think>1</think>2345", 3, "<think>1</think>2345"),
        ("<think>語2", 2, "<think>語</think>2"),
        ('<think><tool_call>{"name": "now"}</think> ', 18, '<think><tool_call>{"name": "now"}</think> '),
    ],
)
def test_only_reasoning_is_closed_and_never_inside_a_character(wanted, budget, expected):
    assert generate(family("hermes"), wanted, reasoning_budget=budget, tools=TOOLS) == expected


def test_a_marker_that_the_model_has_begun_is_not_written_twice():
    assert generate(model(PLAIN + "<think>", "text"), "1</think>2", reasoning_budget=3) == "1</think>2"


def test_gpt_oss_chooses_its_next_channel_once():
    prompts = family("harmony")
    text = generate(prompts, f"{ANALYSIS}12 analysis<|message|>3", reasoning_budget=3)
    assert text == f"{ANALYSIS}12{NEXT_CHANNEL} analysis<|message|>{NEXT_CHANNEL}final<|message|>3"


def test_the_same_tokens_at_the_smallest_budget_and_with_drafts(checkpoints, tmp_path, slow_steps):
    folder = shutil.copytree(checkpoints("llama"), tmp_path / "llama")
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=PLAIN + "<think>")
    letters = {tiny.byte_tokenizer().token_to_id(letter): 100 for letter in "ab"}
    options = {"max_tokens": 30, "seed": 1, "logit_bias": letters, "reasoning_budget": 9}
    with tightfit.load(folder) as loaded:
        answer = loaded.chat(USER, **options)
        with pytest.raises(tightfit.TightfitError, match="reasoning_budget needs messages"):
            loaded.generate("Hi", **options)
    assert len(answer.reasoning) == 9 and re.fullmatch("[ab]{13}", answer.text)
    with tightfit.load(folder, draft=folder) as loaded:
        drafted = loaded.chat(USER, **options)
    assert drafted.token_ids == answer.token_ids and drafted.stats.accepted_tokens

    flags = ["run", folder, "Hi", "--json", "--max-tokens", 30, "--seed", 1, "--reasoning-budget", 9]
    flags += ["--logit-bias", json.dumps(letters)]
    smallest = re.search(r"--memory (\d+MB)", command(*flags, "--memory", 1).refusal)[1]
    assert json.loads(command(*flags, "--memory", smallest).out)["token_ids"] == answer.token_ids


def test_a_request_overrides_the_servers_defaults():
    defaults = SamplingParams(reasoning_budget=5, chat_template_kwargs={"enable_thinking": False, "style": "a"})
    plain = SamplingParams().with_chat_defaults(defaults)
    assert (plain.reasoning_budget, plain.template_variables) == (5, defaults.template_variables)
    own = SamplingParams(reasoning_budget=0, reasoning_effort="low", chat_template_kwargs={"style": "b"})
    own = own.with_chat_defaults(defaults)
    assert own.reasoning_budget == 0
    assert own.template_variables == {"enable_thinking": True, "reasoning_effort": "low", "style": "b"}
