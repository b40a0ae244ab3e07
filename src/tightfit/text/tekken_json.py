"""Reads Mistral's tekken.json: tokens in order of rank, a regex, and special tokens with the first ids."""

import base64
import json
from pathlib import Path
from typing import Any

from tightfit.checkpoint.config import Config, read_text
from tightfit.errors import CheckpointError
from tightfit.text.ranked_vocabulary import RankedVocabulary

# Files up to version 7 may leave the special tokens unlisted.
_DEFAULT_SPECIAL_TOKENS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] "
    "[IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
_NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
_PARSING_BYTES_PER_FILE_BYTE = 7  # the text, which takes up to four bytes a character, and its entries


def read_tekken(path: Path) -> RankedVocabulary:
    """Reads the vocabulary. The file lists more tokens than the model has, and the rest are left out."""
    try:
        values = json.loads(read_text(path), object_hook=_shrink_entry)
    except (ValueError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged: {error}.") from error
    if not isinstance(values, dict):
        raise CheckpointError(f"{path} should hold a JSON object.")
    file = Config(values, path.name)
    config = file.section("config")
    special_count = config.integer("default_num_special_tokens")
    ordinary_count = config.integer("default_vocab_size", least=special_count) - special_count

    entries = file.list_of("vocab", tuple)[:ordinary_count]
    ranks = {token: special_count + index for index, (rank, token) in enumerate(entries) if rank == index}
    if len(ranks) != ordinary_count or not all(bytes([byte]) in ranks for byte in range(256)):
        raise CheckpointError(f"{path} is damaged: its ranks have gaps or repeats, or a single byte has none.")

    special_tokens = _read_special_tokens(file, special_count)
    return RankedVocabulary(
        ranks=ranks,
        pattern=config.text("pattern"),
        added_tokens=special_tokens,
        special_tokens=special_tokens,
        named_tokens=_NAMED_TOKENS,
        parsing_bytes=_PARSING_BYTES_PER_FILE_BYTE * path.stat().st_size,
    )


def _shrink_entry(entry: dict[str, Any]) -> object:
    """Turns an entry of `vocab` into its rank and its bytes as soon as it is parsed, since a dict takes much more."""
    if "token_bytes" not in entry:
        return entry
    return entry.get("rank"), base64.b64decode(entry["token_bytes"], validate=True)


def _read_special_tokens(file: Config, count: int) -> dict[str, int]:
    """Returns the id of each special token. Those that have no name get a numbered one."""
    listed = [Config(entry, f"{file.name}, special_tokens") for entry in file.list_of("special_tokens", dict)]
    names = {entry.integer("rank", least=0, most=count - 1): entry.text("token_str") for entry in listed}
    names = names or dict(enumerate(_DEFAULT_SPECIAL_TOKENS.split()))
    tokens = {names.get(id, f"<SPECIAL_{id}>"): id for id in range(count)}
    if len(tokens) < count or "" in tokens or not all(token in tokens for token in _NAMED_TOKENS.values()):
        raise CheckpointError(f"{file.name} names a special token twice, has one without text, or lacks <s> or </s>.")
    return tokens
