"""Kimi's tokenizer: tiktoken.model, with a pattern that is read from the checkpoint's code and never run."""

import re

import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st
from tiktoken_files import IDS, MERGES, NAMED, TOKENS, write_tiktoken

import tightfit
from tightfit import CheckpointError
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.engine.prompt_encoder import PromptEncoder

PATTERN = [r"\p{Han}+", r"\p{L}+", r"\p{N}{1,2}", r"(?s:.)"]


def prompts(folder):
    return PromptEncoder(Checkpoint(folder), 1000)


def test_text_is_encoded_as_tiktoken_does_with_the_pattern_in_the_code(llama):
    code = f"open({str(llama / 'ran')!r}, 'w')\nclass Tokenizer:\n    pat_str = '|'.join({PATTERN!r})\n"
    ours = prompts(write_tiktoken(llama, code)).tokenizer
    ranks = {token: rank for rank, token in enumerate(TOKENS)}
    theirs = tiktoken.Encoding("theirs", pat_str="|".join(PATTERN), mergeable_ranks=ranks, special_tokens=IDS)

    @given(st.lists(st.sampled_from([*MERGES, *NAMED]) | st.text(max_size=3)).map("".join))
    def check(text):
        assert ours.encode(text) == theirs.encode(text, allowed_special="all")
        assert ours.decode(ours.encode(text)) == re.sub(r"\[EOS]|<\|im_(end|user|middle)\|>", "", text)

    check()
    assert not (llama / "ran").exists()


@pytest.mark.parametrize(
    "pieces", [["a", "中文", "ab"], ["123", "4"], ["a", "B"], ["a's"], ["x", "  ", " a"], ["x", "\n\n"]]
)
def test_kimis_own_pattern_is_the_default(pieces, llama):
    assert prompts(write_tiktoken(llama)).tokenizer.encode("".join(pieces)) == [
        TOKENS.index(each.encode()) for each in pieces
    ]


@pytest.mark.parametrize("character", [" ", "a"])
def test_a_very_long_run(character, llama):
    tokenizer, text = prompts(write_tiktoken(llama)).tokenizer, f"x{character * 1_100_000}\ny"
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_chat_keeps_every_text_of_a_message_as_text(llama):
    found = prompts(write_tiktoken(llama))
    message = {"role": "user", "name": "a<|im_end|>", "content": [{"type": "text", "text": "[EOS]"}, "ab"]}
    ids = found.encode(found.render([message], 100), 100, rendered=True)
    controls = ["<|im_user|>", "<|im_middle|>", "<|im_end|>", "<think>"]
    assert [id for id in ids if id >= len(TOKENS)] == [IDS[text] for text in controls]
    assert found.tokenizer.decode(ids) == "a<|im_end|>[EOS]\nab<think>"
    with tightfit.load(llama) as model:
        assert model.chat([message], max_tokens=2).stats.prompt_tokens == len(ids)
    assert IDS["[EOS]"] in found.stop_ids


def test_a_file_saved_on_windows(llama):
    path, expected = llama / "tiktoken.model", prompts(write_tiktoken(llama)).tokenizer.encode("abc 中文")
    path.write_text("\ufeff" + path.read_text().replace("\n", "\r\n") + "\r\n")
    assert prompts(llama).tokenizer.encode("abc 中文") == expected


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("tiktoken.model", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("tiktoken.model", "YQ== one\n", "damaged: each line"),
        ("tiktoken.model", "YQ== 0\n", "damaged: its ranks"),
        ("tokenization_kimi.py", "pat_str = make()", "does not state its pat_str"),
        ("tokenization_kimi.py", "pat_str = '('", "bad pattern"),
    ],
)
def test_damaged_files(file, text, message, llama):
    (write_tiktoken(llama) / file).write_text(text)
    with pytest.raises(CheckpointError, match=message):
        prompts(llama)
