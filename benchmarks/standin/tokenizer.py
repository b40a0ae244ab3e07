"""A made-up tokenizer of any size, in Kimi's file format. Its tokens are bytes, pairs of letters, and then filler."""

import base64
import itertools
import json
import string
from pathlib import Path

_ADDED_IDS = 256  # they follow the ordinary tokens
_PAIRS = ["".join(pair).encode() for pair in itertools.product(" " + string.ascii_letters, repeat=2)]
_TEMPLATE = (
    "{% for message in messages %}<|im_{{ message.role }}|>{{ message.get('name') or message.role }}<|im_middle|>"
    "{{ message.content }}<|im_end|>{% endfor %}<|im_assistant|>assistant<|im_middle|>"
)

USED_TOKENS = [bytes([byte]) for byte in range(256)] + _PAIRS
SPECIAL_TOKENS = ["[BOS]", "[EOS]", *(f"<|im_{name}|>" for name in ("end", "user", "assistant", "system", "middle"))]


def first_special_id(vocab_size: int) -> int:
    return vocab_size - _ADDED_IDS


def token_settings(vocab_size: int) -> dict[str, int]:
    """Returns the special tokens' ids, as a config names them."""
    first_id = first_special_id(vocab_size)
    return {"bos_token_id": first_id, "eos_token_id": first_id + 1, "pad_token_id": vocab_size - 1}


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    first_id = first_special_id(vocab_size)
    tokens = USED_TOKENS + [b"#%06d" % rank for rank in range(len(USED_TOKENS), first_id)]
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    added = {token_id: {"content": text, "special": True} for token_id, text in enumerate(SPECIAL_TOKENS, first_id)}
    settings = {"added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    end_id = first_id + SPECIAL_TOKENS.index("<|im_end|>")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end_id}))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
