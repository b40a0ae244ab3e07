"""The tokenizer, the chat templates and the sampling defaults in a GGUF file's metadata."""

import json
import re
import tempfile
import tracemalloc
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from chat_models import BOTH, FAMILIES, MARKS, PLAIN, TOOLS, answer, turn
from gguf import TokenType
from gguf_files import write_gguf
from hypothesis import example, given
from hypothesis import strategies as st
from llama_cpp_source import llama_cpp_source
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from sentencepiece_tokenizers import sentencepiece
from tiny import LICENCE, byte_tokenizer

from tightfit import CheckpointError, TightfitError
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.gguf.model_files import GgufModel
from tightfit.checkpoint.source import LocalFolder
from tightfit.config import SamplingParams
from tightfit.engine.prompt_encoder import PromptEncoder
from tightfit.text.byte_level import BYTE_TO_CHAR
from tightfit.text.detokenizer import Detokenizer
from tightfit.text.gguf.backend import GgufTokenizer

NORMAL, UNKNOWN, CONTROL, BYTE = 1, 2, 3, 6
VOCABULARY = 1000
SHAPE = {"context_length": 64, "embedding_length": 8, "block_count": 1, "feed_forward_length": 8}
LLAMA = {f"llama.{key}": value for key, value in SHAPE.items()}
LLAMA |= {"llama.attention.head_count": 1, "llama.attention.layer_norm_rms_epsilon": 1e-6}
FOLDER = tempfile.TemporaryDirectory()
TEXTS = st.lists(st.sampled_from([*"theinor  \n1.é中😀", "the", " of", "License", "   "]) | st.text(max_size=2)).map(
    "".join
)


def write(vocabulary, metadata=None, *, architecture="llama", rows=VOCABULARY, **keys):
    """Writes a file with no layers. `vocabulary` and `keys` are `tokenizer.ggml.` keys, and None leaves one out."""
    ggml = {f"tokenizer.ggml.{key}": value for key, value in (vocabulary | keys).items() if value is not None}
    path = Path(tempfile.mkdtemp(dir=FOLDER.name), "model.gguf")
    return write_gguf(
        path, architecture, LLAMA | ggml | (metadata or {}), {"token_embd.weight": np.ones((rows, 8), "f4")}
    )


def load(vocabulary, metadata=None, *, template=PLAIN, **keys):
    path = write(vocabulary, {"tokenizer.chat_template": template, **(metadata or {})}, **keys)
    return PromptEncoder(Checkpoint(path), VOCABULARY)


def backend(path):
    return GgufTokenizer(GgufModel(LocalFolder(path.parent), path.name))


def spell(text):
    return "".join(BYTE_TO_CHAR[byte] for byte in text.encode())


def typed(tokens_by_type):
    return {token: TokenType[name.upper()].value for name, tokens in tokens_by_type.items() for token in tokens}


def byte_level(merges=(), **added):
    """A vocabulary of <s>, </s>, the bytes, what `merges` make, and then the tokens of each type in `added`."""
    types = {"<s>": CONTROL, "</s>": CONTROL} | dict.fromkeys([*BYTE_TO_CHAR, *map("".join, merges)], NORMAL)
    types |= typed(added)
    return {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": list(types),
        "token_type": list(types.values()),
        "merges": [" ".join(pair) for pair in merges] or ["a b"],
        "bos_token_id": 0,
        "eos_token_id": 1,
    }


def pieces(*words, **added):
    """A SentencePiece vocabulary, in which the earlier of `words` have the higher scores."""
    types = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL} | {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    types |= dict.fromkeys(words, NORMAL)
    types |= typed(added)
    scores = [-float(id) for id in range(len(types))]
    return {"model": "llama", "tokens": list(types), "token_type": list(types.values()), "scores": scores}


def split(tokenizer, ids):
    return [tokenizer.token_bytes(id).decode() for id in ids]


def test_byte_level_bpe_equals_the_tokenizers_library():
    theirs = tokenizers.ByteLevelBPETokenizer()
    theirs.train([str(LICENCE)], vocab_size=800, show_progress=False, special_tokens=["<s>"])
    model = json.loads(theirs.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    types = [CONTROL] + [NORMAL] * (len(tokens) - 1)
    ours = load(byte_level(model["merges"]), tokens=tokens, token_type=types).tokenizer

    @given(TEXTS)
    @example(LICENCE.read_text())
    def check(text):
        assert ours.encode(text) == theirs.encode(text).ids
        assert ours.decode(ours.encode_ordinary(text)) == text

    check()


@pytest.mark.parametrize("prefix", [True, False])
def test_sentencepiece_equals_its_library(prefix, tmp_path):
    """Tokens may span spaces here, as one of Gemma's does."""
    SentencePieceTrainer.train(
        input=LICENCE,
        model_prefix=tmp_path / "pieces",
        model_type="bpe",
        vocab_size=800,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        split_by_whitespace=not prefix,
        add_dummy_prefix=prefix,
        num_threads=1,
        minloglevel=2,
    )
    theirs = SentencePieceProcessor(str(tmp_path / "pieces.model"))
    ids = list(range(theirs.vocab_size()))
    types = pieces(*map(str, ids))["token_type"][: len(ids)]
    vocabulary = {"model": "llama", "tokens": theirs.id_to_piece(ids), "scores": theirs.get_score(ids)}
    ours = load(vocabulary, token_type=types, add_space_prefix=prefix).tokenizer

    @given(TEXTS)
    @example(LICENCE.read_text())
    def check(text):
        assert ours.encode(text) == theirs.encode(text, add_bos=True)
        detokenizer = Detokenizer(ours, [])
        assert "".join(map(detokenizer.add, ours.encode(text))) == theirs.decode(theirs.encode(text))

    check()


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", ["it", "'s", " 1234", "'", "S", "\n", "\n", "aB"]),
        ("smollm", ["a", "  ", "1", "2", " b"]),
        ("llama-bpe", ["I", "'LL", " ", "123", "4", "(aB", ".\n", "  ", " क", "ि"]),
        ("qwen2", ["1", "2", "\tक", "ि"]),
        ("qwen35", ["1", "2", "\tकि", "!"]),
        ("deepseek-v3", ["a", "中あ", "123", "4", "_ab", "é", " $.\n"]),
        ("gpt-4o", ["Ab", "Cd's", " аб", "Вг", "123", "4", ".\n/"]),  # noqa: RUF001
        ("tekken", ["Ab", "Cd", "'s", "1", "2", ".\n/"]),
        ("kimi-k2", ["Ab", "Cd's", "中文", "कि", "123", "4", ".\n", "/"]),
    ],
)
def test_each_pre_tokenizer_splits_where_its_models_were_trained_to(pre, words):
    """Every part of the text is a token here, so the tokens are the words."""
    text = spell("".join(words))
    spans = [(start, stop) for start, stop in product(range(len(text) + 1), repeat=2) if stop - start > 1]
    merges = [(text[start:cut], text[cut:stop]) for start, stop in spans for cut in range(start + 1, stop)]
    tokenizer = load(byte_level(merges), pre=pre).tokenizer
    assert split(tokenizer, tokenizer.encode_ordinary("".join(words))) == words


@pytest.mark.parametrize(("pre", "words"), [("llama-bpe", ["<s>", "xyz"]), ("glm4", ["xyz"]), ("qwen2", [*"xyz"])])
def test_a_name_says_whether_bos_is_added_and_whole_words_skip_the_merges(pre, words):
    tokenizer = load(byte_level(normal=["xyz"]), pre=pre).tokenizer
    assert split(tokenizer, tokenizer.encode("xyz")) == words


@pytest.mark.parametrize(("bos", "eos"), list(product([False, True], repeat=2)))
def test_the_file_says_which_tokens_go_around_a_text(bos, eos):
    tokenizer = load(byte_level(), pre="llama-bpe", add_bos_token=bos, add_eos_token=eos).tokenizer
    assert split(tokenizer, tokenizer.encode("a")) == ["<s>"] * bos + ["a"] + ["</s>"] * eos


@pytest.mark.parametrize(("nfc", "decoded"), [(None, "e\u0301"), (True, "é")])
def test_text_is_normalized_if_the_file_says_so(nfc, decoded):
    tokenizer = load(byte_level() | {"normalizer.nfc": nfc}).tokenizer
    assert tokenizer.decode(tokenizer.encode("e\u0301")) == decoded


@pytest.mark.parametrize(("style", "scheme"), [("legacy", None), ("first", "first"), ("always", "always")])
def test_a_space_is_put_in_front_where_the_original_puts_one(style, scheme):
    theirs = sentencepiece(style)
    vocabulary = pieces("▁a", "▁▁", "ab", *"▁ab", control=["<|user|>"]) | {"metaspace.prepend_scheme": scheme}
    ours = load(vocabulary, {"general.name": "Phi-3 Mini"}, add_bos_token=False).tokenizer

    @given(st.lists(st.sampled_from(["<s>", "<|user|>", "a", "b", " ", "\n"])).map("".join))
    def check(text):
        assert [vocabulary["tokens"][id] for id in ours.encode(text)] == [
            theirs.id_to_token(id) for id in theirs.encode(text).ids
        ]

    check()


@pytest.mark.parametrize(
    "vocabulary",
    [
        byte_level([("<", "s"), ("<s", ">")], control=["<s>", "<>"], user_defined=["<think>", "<|role|>", "  "]),
        pieces("<s", "<|", "|>", "ro", "le", "role", "<|role", "▁", user_defined=["<think>", "<|role|>", "  "]),
    ],
    ids=["byte-level", "SentencePiece"],
)
def test_a_users_text_stays_text(vocabulary):
    """Merges, or a whole word, would spell each of these tokens."""
    template = "{% for m in messages %}<|role|>{{ m.content }}{{ eos_token }}{% endfor %}<think>"
    prompts = load(vocabulary, template=template, pre="glm4", add_space_prefix=False)
    tokenizer = prompts.tokenizer
    assert split(tokenizer, tokenizer.encode_ordinary("  ")) == ["  "]

    @given(st.lists(st.sampled_from([*tokenizer.added_tokens, "a", "\n", "\ufdd0"])).map("".join))
    def check(content):
        ids = prompts.encode(prompts.render([{"role": "user", "content": content}], 9999), 9999, rendered=True)
        assert split(tokenizer, [ids[0], *ids[-2:]]) == ["<|role|>", "</s>", "<think>"]
        assert set(ids[1:-2]).isdisjoint(tokenizer.special_tokens.values())
        assert tokenizer.decode(ids[1:-2]) == content

    check()


@pytest.mark.parametrize(
    ("added", "keys", "expected"),
    [
        ({"control": ["<|eot_id|>", "<|eom_id|>", "<|python_tag|>"]}, {}, {"</s>", "<|eot_id|>", "<|eom_id|>"}),
        ({"control": ["<|user|>", "<|observation|>"]}, {"eot_token_id": 258}, {"</s>", "<|user|>"}),
        ({"control": ["<|end|>", "<|return|>", "<|call|>"]}, {}, {"</s>", "<|return|>", "<|call|>"}),
        ({"user_defined": ["<|end|>"], "normal": ["<|im_end|>"]}, {}, {"</s>", "<|end|>", "<|im_end|>"}),
        ({"user_defined": ["</s>"]}, {"eos_token_id": 0}, {"<s>"}),
        ({"control": ["<stop>"]}, {"eos_token_ids": [1, 258], "eot_token_id": 2**32 - 1}, {"</s>", "<stop>"}),
    ],
)
def test_the_tokens_that_end_an_answer(added, keys, expected):
    prompts = load(byte_level(**added), template="{{ eos_token }}", **keys)
    assert set(split(prompts.tokenizer, prompts.stop_ids)) == expected
    assert expected <= prompts.tokenizer.special_tokens.keys()


@pytest.mark.parametrize("kind", ["control", "user_defined"])
@pytest.mark.parametrize("name", FAMILIES)
def test_tool_calls_are_read_and_enforced(name, kind):
    sign, text = FAMILIES[name]
    prompts = load(byte_level(**{kind: MARKS}, unused=["[PAD999]"]), template=f"{{# {sign} #}}{PLAIN}")
    assert answer(prompts, text) == ("", "", BOTH)

    logits = np.zeros(VOCABULARY, np.float32)
    turn(prompts, tools=TOOLS, tool_choice="required").new_matcher().apply_mask(logits)
    assert logits[prompts.tokenizer.encode(text)[0]] == 0
    assert np.isneginf(logits[258 + len(MARKS) :]).all()


def test_reasoning_is_read_and_a_schema_is_enforced_with_sentencepiece():
    prompts = load(pieces("▁", "ye", "yes", control=["<think>", "</think>"]), template=f"{{# </think> #}}{PLAIN}")
    assert answer(prompts, "<think>a</think>b", tools=None)[:2] == ("a", "b")

    prompts = load(pieces("▁", "ye", "yes"))
    matcher = turn(prompts, schema={"enum": ["yes"]}).new_matcher()
    matcher.accept_token(3 + ord('"'))
    logits = np.zeros(VOCABULARY, np.float32)
    matcher.apply_mask(logits)
    assert split(prompts.tokenizer, np.flatnonzero(logits == 0)) == ["y", "ye", "yes"]


def test_templates_get_the_named_tokens_and_tools_have_their_own():
    prompts = load(pieces(), {"tokenizer.chat_template.tool_use": "tools"}, template="{{ bos_token }}{{ unk_token }}")
    messages = [{"role": "user", "content": "a"}]
    assert prompts.template.render(messages) == "<s><unk>"
    assert prompts.template.tool_use_template.render(messages) == "tools"


def test_an_adapters_files_take_precedence(tmp_path):
    checkpoint = Checkpoint(write(byte_level(control=["<|im_end|>"]), {"general.sampling.temp": 0.25}))
    checkpoint.requested_adapter = LocalFolder(tmp_path)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<|new|>", "<|im_end|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("adapted")
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.5}')
    prompts = PromptEncoder(checkpoint, VOCABULARY)
    assert prompts.tokenizer.encode("<|new|>") == [258]
    assert (prompts.template.source, prompts.default_temperature, prompts.stop_ids) == ("adapted", 0.5, {1, 259})


def test_sampling_defaults():
    settings = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.1, "penalty_repeat": 1.1, "penalty_last_n": 64}
    metadata = {f"general.sampling.{key}": value for key, value in settings.items()}
    defaults = load(byte_level(), metadata, suppress_tokens=[5, 6]).generation_config
    assert defaults.apply(SamplingParams(top_k=3)) == SamplingParams(
        temperature=0.6, top_k=3, top_p=0.95, min_p=0.1, repetition_penalty=1.1, repeat_last_n=64
    )
    assert defaults.banned_sequences == [[5], [6]]


@pytest.mark.parametrize(("key", "value"), [("mirostat", 2), ("xtc_probability", 0.5), ("sequence", "top_k;xtc")])
def test_llama_cpps_own_samplers_are_refused_unless_the_defaults_are_left_out(key, value):
    checkpoint = Checkpoint(write(byte_level(), {f"general.sampling.{key}": value}))
    with pytest.raises(CheckpointError, match=f"general.sampling.{key} .* --generation-config none"):
        PromptEncoder(checkpoint, VOCABULARY).generation_config.apply(SamplingParams())
    without = PromptEncoder(checkpoint, VOCABULARY, use_generation_config=False)
    assert without.generation_config.apply(SamplingParams()) == SamplingParams()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pre": "viking"}, "tokenizer.ggml.pre 'viking' is not supported"),
        ({"pre": None}, "does not name its pre-tokenizer"),
        ({"pre": "default"}, "does not name its pre-tokenizer"),
        ({"model": "bert"}, "tokenizer.ggml.model 'bert' is not supported"),
        ({"model": None}, "has no tokenizer.ggml.model"),
        ({"model": "llama"}, "has no array tokenizer.ggml.scores"),
        ({"tokens": None}, "has no array tokenizer.ggml.tokens"),
        ({"tokens": [1, 2]}, "tokens should be a list of strings"),
        ({"tokens": [b"\xff"]}, "is not UTF-8"),
        ({"merges": None}, "has no array tokenizer.ggml.merges"),
        ({"merges": ["ab"]}, "'ab' is not two tokens"),
        ({"token_type": [1]}, "token_type should have a number for each of 258 tokens"),
        ({"token_type": [9] * 258}, "the unknown type 9"),
        ({"eos_token_id": 258}, "eos_token_id should be a whole number from 0 to 257"),
        ({"bos_token_id": None, "add_bos_token": True}, "has no tokenizer.ggml.bos_token_id"),
        ({"add_space_prefix": True}, "add_space_prefix True is not supported"),
        ({"normalizer.lowercase": True}, "lowercase True is not supported"),
    ],
)
def test_what_cannot_be_tokenized_rightly_is_refused(change, message):
    with pytest.raises(CheckpointError, match=re.escape(message)):
        load(byte_level() | change)


@pytest.mark.parametrize("vocabulary", [{}, {"model": "none"}])
def test_a_file_without_a_tokenizer_takes_token_ids(vocabulary):
    prompts = load(vocabulary, eos_token_id=7)
    assert (prompts.encode([1, 2], 9), prompts.stop_ids) == ([1, 2], {7})
    with pytest.raises(TightfitError, match="has no tokenizer"):
        prompts.encode("a", 9)


def words_of(path, text):
    tokenizer = backend(path)
    return split(tokenizer, tokenizer.encode(text, add_special_tokens=False, parse_special=True))


@pytest.mark.parametrize("pre", [None, "default", "gpt-2"])
def test_ollamas_gpt_oss_splits_as_gpt_4o_whatever_it_says(pre):
    path = write(byte_level([("a", "B"), ("a", "b")]), architecture="gptoss", pre=pre)
    assert words_of(path, "aBab") == ["a", "B", "ab"]


def test_llama_3_is_known_by_its_tokens_where_it_names_no_pre_tokenizer():
    filler = [f"filler{id}" for id in range(258, 128006)]
    control = ["<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>", "<|eot_id|>"]
    path = write(byte_level(normal=["xyz", *filler[1:]], control=control), rows=128010, pre=None)
    assert words_of(path, "xyz") == ["xyz"]


@pytest.mark.parametrize("kind", ["control", "user_defined"])
def test_ollamas_gemma3_has_no_space_prefix_and_no_token_past_its_embedding(kind):
    vocabulary = pieces("a", **{kind: ["<i>"]})
    path = write(vocabulary, architecture="gemma3", rows=len(vocabulary["tokens"]) - 1)
    assert words_of(path, "a<i>") == ["a", "<", "i", ">"]


def test_a_character_that_has_no_token_is_refused():
    tokenizer = load({"model": "llama", "tokens": [*"▁abc"], "token_type": [1] * 4, "scores": [0.0] * 4}).tokenizer
    with pytest.raises(TightfitError, match="no token for the character 'é'"):
        tokenizer.encode("aé")


def test_one_long_word_takes_no_more_memory_than_a_plan_has_for_text():
    tokenizer = load(pieces("er", "re", "ere", "rer", "erer", *"▁er")).tokenizer
    text = "er" * 5000
    tracemalloc.start()
    ids = tokenizer.encode(text)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(ids) == 2 + len(text) // 4
    assert peak_bytes < 240 * len(text)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "llama-bpe",
        "llama-spm",
        "phi-3",
        "qwen2",
        "qwen35",
        "refact",
        "starcoder",
        "gpt-2",
        "mpt",
        "command-r",
        "gemma-4",
    ],
)
def test_llama_cpps_own_test_vocabularies(name):
    path = llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf"
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    tokenizer = backend(path)
    assert len(texts) > 40
    assert [[*tokenizer.encode(text, add_special_tokens=False, parse_special=False)] for text in texts] == expected
    assert list(map(tokenizer.decode, expected)) == texts
