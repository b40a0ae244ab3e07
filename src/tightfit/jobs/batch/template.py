"""`--template`: a prompt in which `{column}` stands for a record's value."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from tightfit.errors import TightfitError
from tightfit.jobs.records.line_reader import BLANK_CHARS, MAX_RECORD_CHARS, normalize_name, read_lines

_MAX_PLACEHOLDERS = 256
# A name has no quote, colon, comma or bar, so that an example of JSON or a list of choices in braces is plain text.
_NAME = r"""[ ]*\w[^{}"':,|\n]{0,200}"""
_PLACEHOLDER = re.compile(
    rf"\\(?P<escaped>\{{\{{?{_NAME}\}})|\{{\{{(?P<double>{_NAME})\}}\}}|\{{(?P<single>{_NAME})\}}"
)


class PromptTemplate:
    """A text with placeholders, each `{name}` or `{{name}}`. A backslash in front of one makes it plain text."""

    def __init__(self, text: str) -> None:
        self.text = text
        matches = _PLACEHOLDER.finditer(text)
        self.names = [(match["double"] or match["single"]).strip() for match in matches if not match["escaped"]]
        """The column of each placeholder, as it is written."""
        if len(self.names) > _MAX_PLACEHOLDERS:
            raise TightfitError(f"--template has {len(self.names):,} placeholders. The limit is {_MAX_PLACEHOLDERS}.")

    @classmethod
    def from_flag(cls, value: str) -> Self:
        """Takes the text itself, or the name of a file that holds it."""
        is_file = os.path.isfile(value)
        template = cls(_read_template(Path(value)) if is_file else value)
        if not template.names:
            problem = f"{value} names no column" if is_file else "is not a file, and names no column"
            raise TightfitError(f'--template {problem}. Put a column\'s name in braces, as in "Summarize: {{text}}".')
        return template

    def render(self, columns: Mapping[str, Any]) -> str:
        """Returns a record's prompt. A value that is not text is written as JSON, and null as nothing."""
        texts = {}
        for name in self.names:
            value = find_column(columns, name, default=_ABSENT)
            if value is _ABSENT:
                raise TightfitError(f"It has no {name!r:.60}, which --template uses.")
            texts[name] = _as_text(value)
        if not any(text.strip(BLANK_CHARS) for text in texts.values()):
            raise TightfitError(f"It has nothing under {', '.join(texts):.80}.")

        def fill(match: re.Match[str]) -> str:
            return match["escaped"] or texts[(match["double"] or match["single"]).strip()]

        return _PLACEHOLDER.sub(fill, self.text)


_ABSENT = object()


def find_column(columns: Mapping[str, Any], name: str, *, default: Any = None) -> Any:
    """Returns the value of a column, however its name is typed. Two that are typed almost alike are refused."""
    wanted = normalize_name(name)
    keys = [key for key in columns if normalize_name(key) == wanted]
    if len(keys) > 1:
        raise TightfitError(f"It has a key twice, as {keys[0]!r:.40} and {keys[1]!r:.40}.")
    return columns[keys[0]] if keys else default


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _read_template(path: Path) -> str:
    text = ""
    for line in read_lines(path):
        if not line.is_utf8:
            raise TightfitError(f"{path} is not UTF-8 text. Save it as UTF-8.")
        text += line.text
        if len(text) > MAX_RECORD_CHARS:
            raise TightfitError(f"{path} is longer than the limit of {MAX_RECORD_CHARS:,} characters.")
    return text.strip("\n")
