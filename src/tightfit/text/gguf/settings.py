"""What a GGUF file's metadata says in place of the JSON files of transformers."""

from collections.abc import Mapping

from tightfit.checkpoint.gguf.model_files import GgufModel

TOKENS = "tokenizer.ggml.tokens"
TOKENIZER_MODEL = "tokenizer.ggml.model"

# A file seldom has the id of every token that ends an answer, so these are known by name, as in llama.cpp.
END_TOKENS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|im_end|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "<end_of_turn>",
    "<turn|>",
    "<eos>",
    "<EOT>",
    "[EOT]",
    "[EOS]",
    # These pad a fill-in-the-middle answer, or begin the next file or repository.
    "<|fim_pad|>",
    "<fim_pad>",
    "<fim-pad>",
    "[PAD]",
    "<|repo_name|>",
    "<reponame>",
    "<|file_sep|>",
)
_END_TOKEN_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_NO_TOKEN_IDS = (-1, 2**32 - 1)
_DEFAULT_TEMPLATE = "tokenizer.chat_template"


def has_tokenizer(gguf: GgufModel) -> bool:
    """Returns whether the file claims a tokenizer. One that lacks a part of it is refused when that is read."""
    if TOKENIZER_MODEL in gguf.metadata:
        return gguf.metadata.text(TOKENIZER_MODEL) not in ("none", "no_vocab")
    return gguf.array_length(TOKENS) is not None


def chat_templates(gguf: GgufModel) -> dict[str, str]:
    """Returns the two templates that are used, by name, if the file has them."""
    keys = {"default": _DEFAULT_TEMPLATE, "tool_use": f"{_DEFAULT_TEMPLATE}.tool_use"}
    return {name: text for name, key in keys.items() if (text := gguf.metadata.text(key, ""))}


def id_of_role(gguf: GgufModel, role: str) -> int | None:
    """Returns the id that the file gives a token such as `bos`, or None if it gives none."""
    key = f"tokenizer.ggml.{role}_token_id"
    if key not in gguf.metadata or gguf.metadata.values[key] in _NO_TOKEN_IDS:
        return None
    size = gguf.array_length(TOKENS)
    return gguf.metadata.integer(key, least=0, most=size - 1) if size else gguf.metadata.integer(key, least=0)


def find_stop_ids(gguf: GgufModel, *, added_tokens: Mapping[str, int], special_tokens: Mapping[str, int]) -> set[int]:
    """Returns the tokens that end an answer. The tokenizer may be the file's own, or an adapter's."""
    stop_ids = {id for role in _END_TOKEN_ROLES if (id := id_of_role(gguf, role)) is not None}
    stop_ids.update(gguf.metadata.list_of("tokenizer.ggml.eos_token_ids", int))  # ollama's converter writes this
    stop_ids.update(added_tokens[token] for token in END_TOKENS if token in added_tokens)
    if "</s>" in special_tokens:  # in Qwen2.5 and Gemma 3, it is only an HTML tag
        stop_ids.add(special_tokens["</s>"])
    if {"<|end|>", "<|return|>", "<|call|>"} <= added_tokens.keys():  # gpt-oss goes on to its next channel
        stop_ids.discard(added_tokens["<|end|>"])
    return stop_ids
