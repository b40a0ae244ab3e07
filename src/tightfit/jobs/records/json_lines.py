"""Writes a row of JSONL whose text can be read in any language, and is no longer than it was in the input."""

import json
import re
from collections.abc import Mapping
from typing import Any

# Controls of a terminal, what some readers take for a line's end, and halves of surrogate pairs, which UTF-8 lacks.
_ESCAPED = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def to_json_line(row: Mapping[str, Any]) -> str:
    text = json.dumps(row, ensure_ascii=False)
    return _ESCAPED.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"
