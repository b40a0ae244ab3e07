"""Writes a small tiktoken.model."""

import base64
import json

MERGES = ["ab", "abc", " a", "aB", "12", "123", "1234", "  ", "\n\n", "'s", "a's", "中", "文", "中文", "a中"]
TOKENS = [bytes([byte]) for byte in range(256)] + [merge.encode() for merge in MERGES]
NAMED = {"[EOS]": True, "<|im_end|>": True, "<|im_user|>": True, "<|im_middle|>": True, "<think>": False}
IDS = {text: id for id, text in enumerate(NAMED, len(TOKENS))}
TEMPLATE = (
    "{% macro head(message) %}<|im_user|>{{ message.get('name') or message.role }}<|im_middle|>{% endmacro %}"
    "{% for message in messages %}{{ head(message) }}{{ message.content }}<|im_end|>{% endfor %}<think>"
)


def write_tiktoken(folder, code=None):
    folder.joinpath("tokenizer.json").unlink(missing_ok=True)
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(TOKENS)]
    added = {IDS[text]: {"content": text, "special": special} for text, special in NAMED.items()}
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added, "eos_token": "[EOS]"}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    if code:
        (folder / "tokenization_kimi.py").write_text(code)
    return folder
