"""The names of GGUF files, and of the splits of a large model: `NAME-00001-of-00003.gguf` and so on."""

import re
from pathlib import PurePosixPath

_SPLIT_NAME = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})(?P<tail>-of-(?P<count>[0-9]{5})(\.gguf)?)", re.IGNORECASE)


def is_gguf_name(file: str) -> bool:
    """Returns whether a name has GGUF's extension. Hidden files do not count, such as those that macOS adds."""
    return file.lower().endswith(".gguf") and not PurePosixPath(file).name.startswith(".")


def split_names(file: str) -> list[str]:
    """Returns the names of all the splits of which `file` is one, or only `file` if it is not named like a split."""
    match = _SPLIT_NAME.fullmatch(file)
    if not match or not 1 <= int(match["number"]) <= int(match["count"]):
        return [file]
    return [f"{match['stem']}-{number:05}{match['tail']}" for number in range(1, int(match["count"]) + 1)]


def model_stem(file: str) -> str:
    """Returns a file's name without its split's number and its extension."""
    if match := _SPLIT_NAME.fullmatch(file):
        return match["stem"]
    return re.sub(r"\.gguf$", "", file, flags=re.IGNORECASE)
