"""Describes a model's tokenizer, special tokens and chat templates in GGUF's metadata, and proves the description.

The proof is that our GGUF tokenizer, built from the metadata, gives the original's ids for some probing texts. The
original, the parsed file and that tokenizer are in memory one after another, and none of them stays.
"""

import gc
import tempfile
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.gguf.model_files import GgufModel
from tightfit.checkpoint.source import LocalFolder
from tightfit.engine.prompt_encoder import PromptEncoder
from tightfit.errors import TightfitError
from tightfit.jobs.quantize.gguf.general_metadata import model_name
from tightfit.jobs.quantize.gguf.header import GgufSplits, Metadata, MetadataValue, resident_bytes
from tightfit.jobs.quantize.gguf.vocabulary_copy import copy_tokenizer
from tightfit.jobs.quantize.gguf.vocabulary_formats import TokenTable, UndescribableTokenizerError, translate_vocabulary
from tightfit.jobs.quantize.gguf.vocabulary_probe import PROBE_CONVERSATION, probe_texts
from tightfit.platform import process
from tightfit.sizes import MB
from tightfit.text.gguf.backend import GgufTokenizer
from tightfit.text.gguf.settings import END_TOKENS, has_tokenizer
from tightfit.text.tokenizer import Tokenizer
from tightfit.text.tokenizer_files import describe_vocabulary, find_vocabulary, model_templates

# Beside EOS and the tokens that it knows by name, llama.cpp ends an answer at the tokens in these roles.
_STOP_ROLES = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# The name of a token in tokenizer_config.json, and its role in GGUF.
_OTHER_ROLES = {"unk_token": "unknown", "pad_token": "padding"}
# llama.cpp always merges for these, though their originals take a word whole if it is a token. Every GGUF file of
# those models differs in the rare token that its merges do not lead to, so such a token is no reason to refuse.
_PRE_TOKENIZERS_THAT_ALWAYS_MERGE = ("gpt-4o", "kimi-k2")
_PHI3_TOKENS = ("<unk>", "<s>", "</s>", "<|endoftext|>")
_SAMPLED_TOKENS = 4096
_SAMPLE_CHARS = 1000
_EXCERPT_TOKENS = 4

# Resident memory, a little above what was measured.
_LIBRARY_BYTES = 20 * MB  # tokenizers or tiktoken, regex and jinja2, which stay imported
_UNRETURNED_BYTES_PER_TOKEN = 60  # freed, but between objects that live on
_PROBING_BYTES = 20 * MB


class TokenizerDescription(NamedTuple):
    """A tokenizer as GGUF's metadata, with the memory that describing it took."""

    metadata: Metadata
    """The `tokenizer.` keys, and `general.name`, which changes how llama.cpp tokenizes."""
    resident_bytes: int
    """What the process still holds."""
    peak_bytes: int
    """What it took for a while beside that."""


class _Original(NamedTuple):
    """What is kept of the source's tokenizer once it is unloaded."""

    probe_ids: dict[str, Sequence[int]]
    sample_ids: dict[str, Sequence[int]]
    """The ids of texts that are made of tokens from all over the vocabulary."""
    conversation_ids: Sequence[int]
    added_ids: dict[str, int]
    named_ids: dict[str, int]
    """The ids of `bos_token` and the like."""
    stop_ids: set[int]
    prefix_ids: list[int]
    """The tokens that are put before a text."""
    suffix_ids: list[int]
    parsing_bytes: int


def describe_tokenizer(checkpoint: Checkpoint, *, vocab_size: int, architecture: str) -> TokenizerDescription:
    """Describes the tokenizer of a model whose embedding has `vocab_size` rows, or raises if GGUF cannot."""
    name = checkpoint.source.name
    if path := find_vocabulary(checkpoint):
        try:
            metadata, peak_bytes = _translate(path, checkpoint, vocab_size=vocab_size, architecture=architecture)
        except UndescribableTokenizerError as error:
            raise TightfitError(
                f"GGUF cannot describe the tokenizer of {name}: {error}. To write safetensors, name a folder as OUT."
            ) from error
    elif checkpoint.gguf and has_tokenizer(checkpoint.gguf):
        metadata, peak_bytes = _copy(checkpoint, checkpoint.gguf, vocab_size=vocab_size)
    else:
        raise TightfitError(f"{name} has no {describe_vocabulary(checkpoint)}, and a GGUF file needs a tokenizer.")
    _release_memory()
    held_bytes = resident_bytes(metadata) + _LIBRARY_BYTES + _UNRETURNED_BYTES_PER_TOKEN * vocab_size
    return TokenizerDescription(metadata, resident_bytes=held_bytes, peak_bytes=peak_bytes)


def _copy(checkpoint: Checkpoint, gguf: GgufModel, *, vocab_size: int) -> tuple[Metadata, int]:
    tokenizer = GgufTokenizer(gguf)
    metadata = _name(checkpoint, tokenizer.added_tokens, strips_after_tokens=bool(tokenizer.rstrip_tokens))
    metadata |= _templates(checkpoint) | copy_tokenizer(gguf, tokenizer, vocab_size=vocab_size)
    return metadata, tokenizer.parsing_bytes


def _translate(path: Path, checkpoint: Checkpoint, *, vocab_size: int, architecture: str) -> tuple[Metadata, int]:
    original = _observe(checkpoint, vocab_size)
    _release_memory()
    table = translate_vocabulary(path, checkpoint, vocab_size=vocab_size, architecture=architecture)
    _release_memory()
    metadata = _name(checkpoint, table.added_tokens, strips_after_tokens=table.strips_after_tokens) | table.metadata
    metadata |= _special_tokens(original, table, checkpoint, vocab_size=vocab_size) | _templates(checkpoint)
    architecture_key = {"general.architecture": MetadataValue("string", architecture)}
    described = _load(architecture_key | metadata, name=checkpoint.source.name)
    _compare(original, described)
    return metadata, max(original.parsing_bytes, described.parsing_bytes) + _PROBING_BYTES


def _release_memory() -> None:
    gc.collect()
    process.return_freed_memory()


def _name(checkpoint: Checkpoint, added_tokens: Mapping[str, int], *, strips_after_tokens: bool) -> Metadata:
    """Phi-3's added tokens absorb the white space after them, which llama.cpp knows only from the model's name."""
    has_phi3_tokenizer = strips_after_tokens and all(token in added_tokens for token in _PHI3_TOKENS)
    return {"general.name": MetadataValue("string", model_name(checkpoint, has_phi3_tokenizer=has_phi3_tokenizer))}


def _templates(checkpoint: Checkpoint) -> Metadata:
    templates = model_templates(checkpoint)
    if templates is None:
        return {}
    metadata = {"tokenizer.chat_template": MetadataValue("string", templates.default)}
    if templates.tool_use:
        metadata["tokenizer.chat_template.tool_use"] = MetadataValue("string", templates.tool_use)
        metadata["tokenizer.chat_templates"] = MetadataValue("string", ["tool_use"])
    return metadata


# The original


def _observe(checkpoint: Checkpoint, vocab_size: int) -> _Original:
    prompts = PromptEncoder(checkpoint, vocab_size)
    tokenizer = prompts.require_tokenizer()

    def encode(text: str) -> Sequence[int]:
        return tokenizer.encode_text(text, add_special_tokens=False, parse_special=True)

    probe_ids = {text: encode(text) for text in probe_texts()}
    conversation = _render_conversation(prompts)
    probe_ids[conversation] = encode(conversation)

    named_ids = {}
    for name, text in tokenizer.named_tokens.items():
        id = tokenizer.token_to_id(text)
        if id is not None and id < vocab_size:
            named_ids[name] = id
    prefix_ids, suffix_ids = _ids_around_text(tokenizer)
    return _Original(
        probe_ids=probe_ids,
        sample_ids={text: encode(text) for text in _sample_vocabulary(tokenizer, vocab_size)},
        conversation_ids=probe_ids[conversation],
        added_ids={text: id for text, id in tokenizer.added_tokens.items() if id < vocab_size},
        named_ids=named_ids,
        stop_ids={id for id in prompts.stop_ids if 0 <= id < vocab_size},
        prefix_ids=prefix_ids,
        suffix_ids=suffix_ids,
        parsing_bytes=tokenizer.parsing_bytes,
    )


def _ids_around_text(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Returns the tokens that are put before a text, and those that are put after it."""
    bare = tokenizer.encode_ordinary("a")
    wrapped = tokenizer.encode("a")
    start = next((start for start in range(len(wrapped)) if wrapped[start : start + len(bare)] == bare), 0)
    return wrapped[:start], wrapped[start + len(bare) :]


def _render_conversation(prompts: PromptEncoder) -> str:
    """Returns a short chat's prompt, or "" if there is no template that takes it."""
    try:
        return prompts.template.render(PROBE_CONVERSATION) if prompts.template else ""
    except TightfitError:
        return ""


def _sample_vocabulary(tokenizer: Tokenizer, vocab_size: int) -> list[str]:
    """Returns texts that join evenly spaced tokens, except unprintable ones and those that could spell a marker."""
    added_ids = set(tokenizer.added_tokens.values())
    ids = range(0, vocab_size, max(1, vocab_size // _SAMPLED_TOKENS))
    texts = (tokenizer.token_bytes(id).decode(errors="ignore") for id in ids if id not in added_ids)
    joined = "".join(text for text in texts if text.isprintable() and not {"<", "["} & set(text))
    return [joined[start : start + _SAMPLE_CHARS] for start in range(0, len(joined), _SAMPLE_CHARS)]


# Special tokens


def _special_tokens(original: _Original, table: TokenTable, checkpoint: Checkpoint, *, vocab_size: int) -> Metadata:
    """Returns the ids of BOS, EOS and the other stop tokens, and whether the first two are added to a text."""
    config_bos_ids = [id for id in checkpoint.config.text_model().list_of("bos_token_id", int) if 0 <= id < vocab_size]
    role_ids = {
        "bos": _boundary_id(original, "bos", added=original.prefix_ids, fallbacks=config_bos_ids),
        "eos": _boundary_id(original, "eos", added=original.suffix_ids, fallbacks=sorted(original.stop_ids)),
    }
    if role_ids["eos"] is None:
        raise UndescribableTokenizerError("it has no eos_token, so llama.cpp would end answers at an arbitrary token")
    role_ids |= {role: original.named_ids.get(name) for name, role in _OTHER_ROLES.items()}
    role_ids |= _stop_roles(original, table, eos_id=role_ids["eos"])

    metadata = {f"{role}_token_id": MetadataValue("uint32", id) for role, id in role_ids.items() if id is not None}
    metadata["add_bos_token"] = MetadataValue("bool", bool(original.prefix_ids))
    metadata["add_eos_token"] = MetadataValue("bool", bool(original.suffix_ids))
    if len(original.stop_ids) > 1:
        metadata["eos_token_ids"] = MetadataValue("int32", sorted(original.stop_ids))  # which ollama reads
    return {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}


def _boundary_id(original: _Original, role: str, *, added: Sequence[int], fallbacks: Sequence[int]) -> int | None:
    """Returns the id of `bos` or `eos`. In GGUF, one token is both added to a text and given to the template."""
    named_id = original.named_ids.get(f"{role}_token")
    side = "before" if role == "bos" else "after"
    if len(added) > 1:
        raise UndescribableTokenizerError(f"it puts {len(added)} tokens {side} each text, and GGUF allows only one")
    if added and named_id != added[0] and named_id in original.conversation_ids:
        raise UndescribableTokenizerError(f"the token that it puts {side} each text is not its {role}_token")
    if added:
        return added[0]
    return next(iter(fallbacks), None) if named_id is None else named_id


def _stop_roles(original: _Original, table: TokenTable, *, eos_id: int) -> dict[str, int]:
    """Gives a role to the token that ends a turn, and to each stop token that llama.cpp would not know otherwise."""
    known_ids = {eos_id, *(table.added_tokens[text] for text in END_TOKENS if text in table.added_tokens)}
    turn_end = [id for id in original.conversation_ids if id in original.stop_ids][-1:]
    ids = turn_end + sorted(original.stop_ids - known_ids - set(turn_end))
    if len(ids) > len(_STOP_ROLES):
        raise UndescribableTokenizerError(
            f"it has {len(original.stop_ids)} stop tokens, which is more than llama.cpp can be told of"
        )
    return dict(zip(_STOP_ROLES, ids, strict=False))


# The proof


def _load(metadata: Metadata, *, name: str) -> GgufTokenizer:
    """Builds a tokenizer from the very bytes that the output will have."""
    try:
        with tempfile.TemporaryDirectory(prefix="tightfit-") as folder:
            [path] = GgufSplits("tokenizer.gguf", metadata, []).create(Path(folder)).paths
            return GgufTokenizer(GgufModel(LocalFolder(path.parent), path.name, name=name))
    except OSError as error:
        raise TightfitError(f"Cannot write to the temporary folder: {error.strerror}. Set TMPDIR.") from error


def _compare(original: _Original, described: GgufTokenizer) -> None:
    for text, id in original.added_ids.items():
        if described.token_to_id(text) != id:
            raise UndescribableTokenizerError(f"it gives {text!r:.60} the id {id}, but its file lists another")
    expected_ids = dict(original.probe_ids)
    if described.resolved_settings.get("tokenizer.ggml.pre") not in _PRE_TOKENIZERS_THAT_ALWAYS_MERGE:
        expected_ids |= original.sample_ids
    for text, expected in expected_ids.items():
        ids = described.encode(text, add_special_tokens=False, parse_special=True)
        if list(ids) != list(expected):
            start = next(index for index, pair in enumerate(zip_longest(ids, expected)) if pair[0] != pair[1])
            theirs, ours = (_excerpt(described, each[start : start + _EXCERPT_TOKENS]) for each in (expected, ids))
            raise UndescribableTokenizerError(f"where it makes the tokens {theirs}, GGUF's would make {ours}")


def _excerpt(tokenizer: GgufTokenizer, ids: Sequence[int]) -> list[str]:
    return [tokenizer.token_bytes(id).decode(errors="replace") for id in ids]
