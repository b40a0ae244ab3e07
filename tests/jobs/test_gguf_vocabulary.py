"""The tokenizer and the general keys that `quantize` writes into a GGUF file."""

import base64
import json
import re
from pathlib import Path

import gguf
import jinja2
import numpy as np
import pytest
import tokenizers
from gguf_files import write_gguf
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece_tokenizers import sentencepiece
from tiktoken_files import IDS, TOKENS, write_tiktoken
from tiny import LICENCE, TEMPLATE, byte_tokenizer
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, processors, trainers

from tightfit import TightfitError
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.config import SamplingParams
from tightfit.engine.prompt_encoder import PromptEncoder
from tightfit.jobs.quantize.gguf.general_metadata import general_metadata, model_name
from tightfit.jobs.quantize.gguf.header import GgufSplits, MetadataValue, TensorEntry, fingerprint
from tightfit.jobs.quantize.gguf.vocabulary import describe_tokenizer
from tightfit.text.builtin_templates import _mistral_template
from tightfit.text.pre_tokenizers import PRE_TOKENIZERS

ROWS = 600
SHAPE = {"context_length": 64, "embedding_length": 8, "block_count": 1, "feed_forward_length": 8}
SHAPE["attention.head_count"] = 1
EPSILON = "llama.attention.layer_norm_rms_epsilon"
LLAMA = {"general.architecture": MetadataValue("string", "llama"), EPSILON: MetadataValue("float32", 1e-6)}
LLAMA |= {f"llama.{key}": MetadataValue("uint32", value) for key, value in SHAPE.items()}
TEXTS = st.lists(st.sampled_from([*"abs \n1.é中😀", "the", " License", "123", "</s>"]) | st.text(max_size=2)).map(
    "".join
)
# Qwen2's pattern, in another spelling than ours.
QWEN2 = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def save(folder, tokenizer, *, generation=None, config=None, **tokenizer_config):
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", **tokenizer_config}))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **(config or {})}))
    (folder / "generation_config.json").write_text(json.dumps(generation or {}))
    return folder


def describe(model, *, rows=ROWS, architecture="llama"):
    return describe_tokenizer(Checkpoint(model), vocab_size=rows, architecture=architecture).metadata


def ggml(metadata):
    return {key.removeprefix("tokenizer.ggml."): value for key, (_, value) in metadata.items()}


def export(model, out, *, rows=ROWS, architecture="llama"):
    """Writes a file with no layers, and returns its keys and the tokenizer that is read from it."""
    metadata = describe(model, rows=rows, architecture=architecture)
    metadata |= general_metadata(Checkpoint(model), type_name="Q8_0", types={})
    GgufSplits(out.name, LLAMA | metadata, [TensorEntry("token_embd.weight", "F32", (rows, 8))]).create(out.parent)
    return ggml(metadata), PromptEncoder(Checkpoint(out), rows)


def assert_same_tokenizer(source, described, texts=TEXTS):
    original = PromptEncoder(Checkpoint(source), ROWS)

    @settings(max_examples=15)
    @given(texts)
    def check(text):
        ids = original.tokenizer.encode(text)
        assert described.tokenizer.encode(text) == ids
        assert described.tokenizer.decode(ids) == original.tokenizer.decode(ids)

    check()
    assert described.stop_ids >= original.stop_ids


def trained(*patterns, **bpe):
    tokenizer = tokenizers.Tokenizer(models.BPE(**bpe))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not patterns)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, byte_level])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, special_tokens=["<s>", "</s>"])
    tokenizer.train_from_iterator([LICENCE.read_text()], trainer)
    return tokenizer


@pytest.mark.parametrize(
    "name", ["gpt-2", "smollm", "dbrx", "llama-bpe", "qwen2", "qwen35", "deepseek-v3", "gpt-4o", "tekken"]
)
def test_the_pattern_is_named_and_the_ids_are_the_originals(name, tmp_path):
    patterns = {"gpt-2": [], "qwen2": [QWEN2]}.get(name, PRE_TOKENIZERS[name].patterns)
    ignore_merges = PRE_TOKENIZERS[name].ignore_merges or name == "gpt-4o"
    source = save(tmp_path / "source", trained(*patterns, ignore_merges=ignore_merges))
    keys, described = export(source, tmp_path / "m.gguf")
    assert (keys["model"], keys["pre"], keys["add_bos_token"]) == ("gpt2", name, False)
    assert_same_tokenizer(source, described)


@pytest.mark.parametrize("architecture", ["llama", "gemma4"])
@pytest.mark.parametrize("style", ["legacy", "first", "always", "never"])
def test_sentencepiece_keeps_its_space_prefix(style, architecture, tmp_path):
    source = save(tmp_path / "source", sentencepiece(style))
    keys, described = export(source, tmp_path / "m.gguf", architecture=architecture)
    assert (keys["model"], keys["add_space_prefix"]) == (architecture, style != "never")
    assert ("merges" in keys, "scores" in keys) == (architecture == "gemma4", architecture == "llama")
    original = PromptEncoder(Checkpoint(source), ROWS).tokenizer
    for text in ["a ab  abs", " ab", "é\n中 a"]:
        assert described.tokenizer.encode(text) == original.encode(text)


def test_gemmas_runs_of_spaces_are_ordinary_and_its_token_past_the_embedding_is_left_out(tmp_path):
    tokenizer = sentencepiece("never")
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("▁▁", "<b>")])
    tokenizer.add_special_tokens(["<image_soft_token>"])
    rows = tokenizer.get_vocab_size() - 1
    keys, described = export(save(tmp_path / "source", tokenizer), tmp_path / "m.gguf", rows=rows)
    assert keys["tokens"].count == rows
    assert [keys["token_type"][tokenizer.token_to_id(text)] for text in ("▁▁", "<b>", "<0x0A>", "<s>")] == [1, 4, 6, 3]
    assert described.tokenizer.encode("s  s<b>") == tokenizer.encode("s  s<b>").ids


def test_only_phi3s_tokenizer_gets_phi3s_name(tmp_path):
    tokenizer = sentencepiece("legacy")
    tokenizer.add_special_tokens(["<unk>", "<|endoftext|>"])
    template = "{% for message in messages %}<|user|>\n{{ message.content }}{% endfor %}"
    source = save(tmp_path / "phi", tokenizer, chat_template=template)
    keys, described = export(source, tmp_path / "m.gguf")
    assert keys["general.name"] == "llama (Phi-3)"
    assert described.tokenizer.encode("<|user|>\nab") == tokenizer.encode("<|user|>\nab").ids
    phi4 = save(tmp_path / "phi4", byte_tokenizer(), config={"model_type": "phi3"})
    assert ggml(describe(phi4, architecture="phi3"))["general.name"] == "phi 3"


def test_tiktoken(tmp_path):
    source = write_tiktoken(save(tmp_path / "source", byte_tokenizer()))
    # No merges lead to the Han tokens of that file, and llama.cpp only merges.
    tokens = [token if token.isascii() or len(token) == 1 else b"z" * (rank - 265) for rank, token in enumerate(TOKENS)]
    text = "".join(f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (source / "tiktoken.model").write_text(text)
    keys, described = export(source, tmp_path / "m.gguf")
    assert (keys["pre"], keys["eos_token_id"]) == ("kimi-k2", IDS["[EOS]"])
    assert [keys["token_type"][IDS[text]] for text in ("<|im_end|>", "<think>")] == [3, 4]
    assert_same_tokenizer(source, described, st.text("abcBz123' \n中文"))


def test_tekken_gets_our_template(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    tokens = [*(bytes([byte]) for byte in range(256)), b"ab", b"abs", "中".encode()]
    config = {"pattern": PRE_TOKENIZERS["tekken"].patterns[0], "version": "v7"}
    config |= {"default_num_special_tokens": 32, "default_vocab_size": 32 + len(tokens)}
    vocab = [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for rank, token in enumerate(tokens)]
    (source / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab}))
    (source / "config.json").write_text("{}")
    keys, described = export(source, tmp_path / "m.gguf")
    assert (keys["pre"], keys["add_bos_token"], keys["bos_token_id"], keys["eos_token_id"]) == ("tekken", True, 1, 2)
    assert described.template.render([{"role": "user", "content": "Hi"}]) == "<s>[INST]Hi[/INST]"
    assert_same_tokenizer(source, described)


def test_mistrals_template_takes_content_in_parts_as_llama_cpp_gives_it():
    template = jinja2.Template(_mistral_template(b'"version": "v13", "[THINK]"'))
    parts = [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Yes "}]
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": parts}]
    assert template.render(messages=messages) == "<s>[INST]Hi[/INST][THINK]Hm[/THINK]Yes</s>"


def test_every_stop_token_gets_a_role_unless_llama_cpp_knows_its_name(tmp_path):
    tokenizer = byte_tokenizer()
    markers = ["<|observation|>", "<|endoftext|>", "<|user|>", "<|other|>"]
    tokenizer.add_special_tokens(markers)
    observation, end_of_text, user, other = ids = [tokenizer.token_to_id(marker) for marker in markers]
    template = "{% for message in messages %}<|user|>{{ message.content }}{% endfor %}"
    source = save(tmp_path / "source", tokenizer, generation={"eos_token_id": ids}, chat_template=template)
    keys, described = export(source, tmp_path / "m.gguf")
    roles = {role: keys[f"{role}_token_id"] for role in ("eos", "eot", "eom", "fim_pad")}
    assert roles == {"eos": 1, "eot": user, "eom": observation, "fim_pad": other}
    assert described.stop_ids == {1, observation, end_of_text, user, other}


@pytest.mark.parametrize(
    ("single", "config", "added"),
    [
        ("$A", {}, (False, False)),
        ("<s> $A", {}, (True, False)),
        ("<s> $A </s>", {}, (True, True)),
        ("<s> $A", {"add_bos_token": False, "bos_token": "<s>"}, (False, False)),
        ("$A", {"add_bos_token": True, "bos_token": "<s>"}, (True, False)),
    ],
)
def test_the_tokens_around_a_text(single, config, added, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC()])
    tokenizer.post_processor = processors.TemplateProcessing(single, special_tokens=[("<s>", 0), ("</s>", 1)])
    source = save(tmp_path / "source", tokenizer, **config)
    keys, described = export(source, tmp_path / "m.gguf")
    assert (keys["add_bos_token"], keys["add_eos_token"]) == added
    assert_same_tokenizer(source, described, st.sampled_from(["a", "cafe\u0301"]))


def test_both_templates_are_kept(tmp_path):
    templates = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": "{{ tools }}"}]
    keys, described = export(save(tmp_path / "source", byte_tokenizer(), chat_template=templates), tmp_path / "m.gguf")
    assert (described.template.source, described.template.tool_use_template.source) == (TEMPLATE, "{{ tools }}")
    assert keys["tokenizer.chat_templates"] == ["tool_use"]


def changed(tokenizer, **parts):
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    return tokenizer


def with_unreachable_word():
    tokenizer = byte_tokenizer()
    return changed(tokenizer, model=models.BPE(tokenizer.get_vocab() | {"The": 258}, [], ignore_merges=True))


def with_stripping_token():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens([AddedToken("<|user|>", rstrip=True)])
    return tokenizer


TWO_BOS = processors.TemplateProcessing("<s> <s> $A", special_tokens=[("<s>", 0)])
UNDESCRIBABLE = {
    "its model is Unigram": (lambda: tokenizers.Tokenizer(models.Unigram([("<unk>", 0), ("</s>", 0)], 0)), {}),
    "by a pattern of its own": (lambda: trained(r"\w+|\W"), {}),
    "a pattern of its own": (lambda: trained(QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,2}|")), {}),
    "normalizes text with Lowercase": (lambda: changed(byte_tokenizer(), normalizer=normalizers.Lowercase()), {}),
    "its normalizer replaces": (lambda: changed(byte_tokenizer(), normalizer=normalizers.Replace("x", "y")), {}),
    "add_prefix_space": (lambda: changed(byte_tokenizer(), pre_tokenizer=pre_tokenizers.ByteLevel()), {}),
    "no token for each byte": (lambda: changed(byte_tokenizer(), pre_tokenizer=pre_tokenizers.Whitespace()), {}),
    "has a dropout": (lambda: trained(dropout=0.1), {}),
    "2 tokens before each text": (lambda: changed(byte_tokenizer(), post_processor=TWO_BOS), {}),
    "no eos_token": (byte_tokenizer, {"eos_token": None}),
    "7 stop tokens": (byte_tokenizer, {"generation": {"eos_token_id": list(range(1, 8))}}),
    "makes the tokens ['The', ": (with_unreachable_word, {}),
    "GGUF's would make ['\\n'": (with_stripping_token, {"chat_template": "<|user|>\n{{ messages[0].content }}"}),
}


@pytest.mark.parametrize("reason", UNDESCRIBABLE)
def test_a_tokenizer_that_gguf_cannot_describe_is_refused_with_the_reason(reason, tmp_path):
    make_tokenizer, options = UNDESCRIBABLE[reason]
    with pytest.raises(TightfitError, match=f"GGUF cannot describe the tokenizer of .*{re.escape(reason)}"):
        describe(save(tmp_path, make_tokenizer(), **options))


def test_a_missing_tokenizer_and_one_larger_than_the_embedding_are_refused(tmp_path):
    with pytest.raises(TightfitError, match="ids up to 257, and the model has only 200 tokens"):
        describe(save(tmp_path, byte_tokenizer()), rows=200)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(TightfitError, match="a GGUF file needs a tokenizer"):
        describe(tmp_path)


def test_an_added_token_that_the_library_renumbers_is_refused(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<late>"])
    path = save(tmp_path, tokenizer) / "tokenizer.json"
    path.write_text(tokenizer.to_str().replace('"id":258', '"id":300'), encoding="utf-8")
    with pytest.raises(TightfitError, match="gives '<late>' the id 258, but its file lists another"):
        describe(tmp_path)


def test_a_gguf_source_keeps_its_keys(tmp_path):
    generation = {"eos_token_id": [1, 7], "do_sample": True, "top_k": 20, "suppress_tokens": [5]}
    source = save(tmp_path / "source", trained(QWEN2), generation=generation, chat_template=TEMPLATE)
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    export(source, tmp_path / "first.gguf")
    export(tmp_path / "first.gguf", tmp_path / "second.gguf")

    def contents(path):
        return {key: (field.types, field.contents()) for key, field in gguf.GGUFReader(path).fields.items()}

    assert contents(tmp_path / "second.gguf") == contents(tmp_path / "first.gguf")


@pytest.mark.parametrize("rows", [259, 300])
def test_ollamas_files_are_mended_for_llama_cpp(rows, tmp_path):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "<image>"]
    keys = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3, *[6] * 256, 3], "scores": [0.0] * 260}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in (keys | {"padding_token_id": 2**32 - 1}).items()}
    metadata |= {f"llama.{key}": value for key, value in SHAPE.items()} | {EPSILON: 1e-6}
    source = write_gguf(tmp_path / "a.gguf", "llama", metadata, {"token_embd.weight": np.ones((rows, 8), "f4")})
    keys, described = export(source, tmp_path / "b.gguf", rows=rows)
    assert keys["tokens"].count == len(keys["token_type"]) == len(keys["scores"]) == rows
    assert "padding_token_id" not in keys and keys["add_space_prefix"] is True
    assert described.tokenizer.encode("a") == PromptEncoder(Checkpoint(source), rows).tokenizer.encode("a")


def test_the_fingerprint_follows_the_metadata(tmp_path):
    first = fingerprint(describe(save(tmp_path, byte_tokenizer(), chat_template=TEMPLATE)))
    assert fingerprint(describe(tmp_path)) == first
    assert fingerprint(describe(save(tmp_path, byte_tokenizer(), chat_template=TEMPLATE + " "))) != first


@pytest.mark.slow
@pytest.mark.parametrize(
    ("repo", "pre"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("ibm-granite/granite-3.1-1b-a400m-instruct", "gpt-2")],
)
def test_real_tokenizers(repo, pre, tmp_path):
    checkpoint = Checkpoint(repo)
    rows = checkpoint.config.integer("vocab_size")
    original = PromptEncoder(checkpoint, rows)
    keys, described = export(repo, tmp_path / "m.gguf", rows=rows)
    assert (keys["pre"], keys["general.license"]) == (pre, "apache-2.0")
    assert described.template.source == original.template.source and described.stop_ids >= original.stop_ids
    text = LICENCE.read_text() + Path(__file__).read_text(encoding="utf-8")
    assert described.tokenizer.encode(text) == original.tokenizer.encode(text)


# The general keys


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ("---\nlicense: apache-2.0\ntags:\n- a\n---\n# Title", {"license": "apache-2.0"}),
        ("\ufeff\r\n---\r\nLicense: 'mit' # short\r\n\r\nlanguage: en\r\n---\r\n", {"license": "mit"}),
        ("---\nlicense:\n- mit\n- gemma\n---\n", {"license": "mit,gemma"}),
        ("---\nlicense: [mit, gemma]\n---\n", {"license": "mit,gemma"}),
        (
            '---\nlicense_name: "own"\nlicense: other\nlicense_link: >-\n  https://example.org/L#1\n---\n',
            {"license": "other", "license.name": "own", "license.link": "https://example.org/L#1"},
        ),
        ("# Title\nlicense: mit\n", {}),
    ],
)
def test_the_licence_comes_from_the_model_card(card, expected, tmp_path):
    (save(tmp_path, byte_tokenizer()) / "README.md").write_bytes(card.encode())
    metadata = general_metadata(Checkpoint(tmp_path), type_name=None, types={"Q4_K": 1})
    assert {key[len("general.") :]: value for key, (_, value) in metadata.items() if "license" in key} == expected


@pytest.mark.parametrize(
    "generation",
    [
        {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.0, "repetition_penalty": 1.05},
        {"do_sample": False, "temperature": 0.7, "top_k": -1, "suppress_tokens": [4, 9]},
        {"do_sample": True},
        {},
    ],
)
def test_the_copy_samples_as_its_source_does(generation, tmp_path):
    source = save(tmp_path / "source", byte_tokenizer(), generation=generation)
    original = PromptEncoder(Checkpoint(source), ROWS).generation_config
    copy = export(source, tmp_path / "m.gguf")[1].generation_config
    assert copy.apply(SamplingParams()) == original.apply(SamplingParams())
    assert copy.banned_sequences == original.banned_sequences


def test_a_repo_is_named_and_a_local_folder_is_not(tmp_path):
    source = save(tmp_path / "private-name", byte_tokenizer())
    export(source, tmp_path / "m.gguf")
    assert b"private-name" not in (tmp_path / "m.gguf").read_bytes()

    checkpoint = Checkpoint(source)
    checkpoint.source.name = "some-org/Some-Model"
    checkpoint.source.commit = "0" * 40
    keys = ggml(general_metadata(checkpoint, type_name="q4_k_m", types={}))
    assert model_name(checkpoint, has_phi3_tokenizer=False) == "Some-Model"
    assert keys["general.base_model.0.repo_url"] == "https://huggingface.co/some-org/Some-Model"
    assert keys["general.file_type"] == 15
