"""A last message of the assistant's is continued, and stop strings match special tokens in a chat."""

import numpy as np
import pytest
from chat_models import TOOLS, USER, VOCABULARY, model, prompt, read, turn
from sentencepiece_tokenizers import sentencepiece

from tightfit import TightfitError

TURNS = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content.split('</think>')[-1] | trim }}</s>{% endfor %}"
PLAIN = TURNS + "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
THINKING = TURNS + "{% if add_generation_prompt %}<s>assistant\n<think>\n{% endif %}"
HARMONY = (
    "{% for m in messages %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>"
    "{{ m.content }}<|end|>{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"


def begun(content, **fields):
    return [*USER, {"role": "assistant", "content": content, **fields}]


@pytest.mark.parametrize(
    ("template", "messages", "ending", "written", "expected"),
    [
        (PLAIN, begun("It is "), "Hi</s><s>assistant\nIt is ", " so", ("", " so")),
        (PLAIN, begun(""), "Hi</s><s>assistant\n", "so", ("", "so")),
        (THINKING, begun("It"), "<s>assistant\nIt", " is", ("", " is")),
        (THINKING, begun("<think>\nIt"), "assistant\n<think>\nIt", " is</think> so", (" is", "so")),
        (THINKING, begun("", reasoning_content="It"), "assistant\n<think>\nIt", " is</think>so", (" is", "so")),
        (THINKING, begun("<think></think>"), "assistant\n<think></think>", "so", ("", "so")),
        (THINKING.replace("<think>\n", "<think>\n</think>"), begun("<think>A"), "assistant\n<think>A", "b", ("b", "")),
        (HARMONY, begun("It"), "<|channel|>final<|message|>It", " is<|end|>", ("", " is")),
        (HARMONY, begun("", reasoning_content="It"), "analysis<|message|>It", f" is{FINAL}so", (" is", "so")),
    ],
    ids=range(9),
)
def test_the_assistants_last_message_is_continued(template, messages, ending, written, expected):
    prompts = model(template)
    assert prompt(prompts, messages).endswith(ending)
    assert read(turn(prompts, messages).new_parser(), prompts.tokenizer.encode(written)) == (*expected, [])


def test_a_continuation_keeps_its_leading_space():
    prompts = model(PLAIN, tokenizer=sentencepiece())
    assert read(turn(prompts, begun("b")).new_parser(), prompts.tokenizer.encode("a"))[1] == " a"


def test_a_new_turn_can_be_asked_for():
    assert prompt(model(PLAIN), begun("It"), continue_final_message=False).endswith("It</s><s>assistant\n")


def test_a_schema_goes_on_from_the_message():
    prompts, logits = model(PLAIN), np.zeros(VOCABULARY, np.float32)
    turn(prompts, begun('"Os'), schema={"enum": ["Oslo", "Lima"]}).new_matcher().apply_mask(logits)
    assert np.flatnonzero(logits == 0).tolist() == prompts.tokenizer.encode("l")


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        ({"messages": USER, "continue_final_message": True}, "needs a last message of the assistant's"),
        ({"messages": begun("Sure"), "schema": {"type": "object"}}, "not the start of what the schema allows"),
        ({"messages": begun("Sure"), "tools": TOOLS, "tool_choice": "required"}, "cannot be continued"),
    ],
)
def test_what_cannot_be_continued_is_refused(ask, message):
    with pytest.raises(TightfitError, match=message):
        turn(model(PLAIN), **ask)


@pytest.mark.parametrize("tools", [(), TOOLS], ids=["no tools", "tools"])
def test_a_stop_string_in_a_chat_may_hold_a_special_token(tools):
    prompts = model(PLAIN)
    reader = turn(prompts, stops=["\n<|call|>"], tools=tools).new_parser()
    assert read(reader, prompts.tokenizer.encode("a<|call|>b\n<|call|>c")) == ("", "ab", []) and reader.stopped
    assert prompts.tokenizer.special_tokens["<|call|>"] in turn(prompts, stops=["<|call|>"], ignore_eos=True).stop_ids
