"""Colours code with Pygments, a line at a time, in memory that is borrowed when the first block of code appears."""

from typing import TYPE_CHECKING

from tightfit.cli.chat.markdown import Highlight
from tightfit.cli.terminal_text import DIM, styled
from tightfit.engine.resident_budget import HIGHLIGHTING_BYTES
from tightfit.memory.loans import Loan, MemoryLoans

if TYPE_CHECKING:
    from pygments.lexer import Lexer

# Pygments never unloads a lexer. So these are the only ones, and `HIGHLIGHTING_BYTES` holds them all at once.
_ALIASES_BY_LEXER = {
    "bash": ("sh", "shell", "zsh"),
    "c": ("h",),
    "cpp": ("c++", "cc", "cxx", "cuda"),
    "csharp": ("c#", "cs"),
    "css": (),
    "diff": ("patch",),
    "docker": ("dockerfile",),
    "go": ("golang",),
    "html": (),
    "ini": (),
    "java": (),
    "javascript": ("js", "jsx"),
    "json": ("jsonl", "jsonc"),
    "kotlin": ("kt",),
    "python": ("py", "python3"),
    "ruby": ("rb",),
    "rust": ("rs",),
    "sql": (),
    "toml": (),
    "typescript": ("ts", "tsx"),
    "xml": (),
    "yaml": ("yml",),
}
LEXERS = {alias: lexer for lexer, aliases in _ALIASES_BY_LEXER.items() for alias in (lexer, *aliases)}
"""The name of Pygments' lexer, for each language that a fence may name."""

# By the start of a token type's name. These are among the terminal's own colours, so they suit any theme.
_STYLES = {
    "Token.Comment.Preproc": "35",
    "Token.Comment": DIM,
    "Token.Keyword": "35",
    "Token.Operator.Word": "35",
    "Token.Literal.String": "32",
    "Token.Literal.Number": "33",
    "Token.Name.Builtin": "36",
    "Token.Name.Function": "34",
    "Token.Name.Class": "34",
    "Token.Name.Tag": "34",
    "Token.Generic.Inserted": "32",
    "Token.Generic.Deleted": "31",
}
_MULTILINE_TOKENS = ("Token.Literal.String", "Token.Comment.Multiline")
_USUAL_CONTEXT_CHARACTERS = 500
_MAX_CONTEXT_CHARACTERS = 4000


class Highlighter:
    """Makes the function that colours a block of code. The plan must have `HIGHLIGHTING_BYTES` to lend."""

    def __init__(self, loans: MemoryLoans) -> None:
        self._loans = loans
        self._loan: Loan | None = None

    def __call__(self, language: str) -> Highlight | None:
        if language not in LEXERS:
            return None
        self._loan = self._loan or self._loans.borrow(HIGHLIGHTING_BYTES)
        from pygments.lexers import get_lexer_by_name

        return _BlockHighlighter(get_lexer_by_name(LEXERS[language], stripnl=False))


class _BlockHighlighter:
    """A lexer cannot be resumed, so each line is lexed behind the last few. Those hold any string that is open."""

    def __init__(self, lexer: "Lexer") -> None:
        self._lexer = lexer
        self._context = ""

    def __call__(self, line: str) -> str:
        text = f"{self._context}{line}\n"
        tokens = [(str(token_type), value) for token_type, value in self._lexer.get_tokens(text)]
        if "".join(value for _, value in tokens) != text:  # Pygments drops a byte order mark
            return line

        pieces = []
        start = -len(self._context)
        for token_type, value in tokens:
            styles = [style for name, style in _STYLES.items() if token_type.startswith(name)]
            pieces.append(styled(line[max(0, start) : max(0, start + len(value))], *styles[:1]))
            start += len(value)

        last_type, _ = tokens[-1]
        limit = _MAX_CONTEXT_CHARACTERS if last_type.startswith(_MULTILINE_TOKENS) else _USUAL_CONTEXT_CHARACTERS
        self._context = text if len(text) <= limit else ""
        return "".join(pieces)
