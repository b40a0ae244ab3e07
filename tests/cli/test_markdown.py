"""Markdown for a terminal, as it streams."""

import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tightfit.cli.chat.highlighting import LEXERS, Highlighter
from tightfit.cli.chat.markdown import MarkdownStream
from tightfit.engine.resident_budget import HIGHLIGHTING_BYTES
from tightfit.memory.loans import MemoryLoans

COLUMNS = 30
STYLE = re.compile(r"\x1b\[([\d;]+)m")
PARTS = [*"*`_#>-+~\\ \n\ta/é中", "**", "```", "```py\n", "\n```\n", "word ", '"""', "x" * 90, "\x1b[2J", "\r", "\x9b"]
PIECES = st.lists(st.sampled_from(PARTS), max_size=40)


def stream(loans=None):
    return MarkdownStream(columns=COLUMNS, highlighter=Highlighter(loans or MemoryLoans(HIGHLIGHTING_BYTES)))


def render(pieces):
    markdown = stream()
    return "".join(map(markdown.feed, pieces)) + markdown.finish()


def screen(output):
    """Each character with its style, once carriage returns have done their work."""
    cells = []
    for line in output.split("\n"):
        overwritten, _, line = line.rpartition("\r")
        assert len(overwritten) < COLUMNS and STYLE.sub("", line).startswith(overwritten)
        parts = ["0", *STYLE.split(line + "\n")]
        cells += [(character, style) for style, text in zip(parts[::2], parts[1::2], strict=True) for character in text]
    return cells[:-1]


def plain(output):
    return "".join(character for character, _ in screen(output))


def in_style(output, wanted):
    return "".join(character for character, style in screen(output) if style == wanted)


@pytest.mark.parametrize(
    ("text", "shown", "style", "styled"),
    [
        ("a **bold** word", "a bold word", "1", "bold"),
        ("*it*, and", "it, and", "3", "it"),
        ("## Title\ntext", "Title\ntext", "1", "Title"),
        ("- one\n  * **two:** x", "• one\n  • two: x", "1", "two:"),
        ("use `a * b * c` or ``x`y``", "use a * b * c or x`y", "36", "a * b * cx`y"),
        ("**see `it`**", "see it", "1;36", "it"),
        ("> quoted", "│ quoted", "2", "│ "),
        ("---", "─" * COLUMNS, "2", "─" * COLUMNS),
        (r"\*not\*", "*not*", "3", ""),
    ],
)
def test_markers_become_styles(text, shown, style, styled):
    assert (plain(render(text)), in_style(render(text), style)) == (shown, styled)


@pytest.mark.parametrize(
    "text",
    ["2 * 3 * 4 and a*b*c", "f(*args, **kwargs)", "__init__ a_b_c", "one ` tick", "#1", "C:\\dir\\", "| a |\n|---|"],
)
def test_what_is_no_markup_stays_as_written(text):
    assert render(text) == text


def test_code_is_kept_whole_and_a_string_is_coloured_across_lines():
    text = '```Python\n# **a**\nx = """\nif\n"""\nif x: ' + "y" * 50 + "\n" + "z" * 1500 + "\n```\n**b**"
    output = render(text)
    assert plain(output) == text.replace("**b**", "b")
    assert (in_style(output, "32"), in_style(output, "35"), in_style(output, "1")) == ('"""if"""', "if", "b")


def test_text_is_shown_as_it_comes():
    markdown = stream()
    assert [markdown.feed(piece) for piece in ("Hel", "lo ", "2 * 3")] == ["Hel", "lo ", "2 * 3"]
    assert markdown.feed(" *never closed") == " " and markdown.feed("x" * 200).startswith("*never")
    markdown.feed("\n```c\n")
    assert markdown.feed("int") == "int"


@given(PIECES)
def test_the_pieces_change_nothing_and_only_our_styles_reach_the_terminal(pieces):
    text = "".join(pieces)
    assert screen(render(pieces)) == screen(render([text])) == screen(render(text))
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", plain(render(pieces)))
    assert re.sub(r"[\W_]", "", plain(render(pieces))) == re.sub(r"[\W_]", "", text)


def test_memory_is_borrowed_only_for_a_language_that_is_coloured():
    loans = MemoryLoans(HIGHLIGHTING_BYTES)
    stream(loans).feed("```unheard-of\nx\n```\n")
    assert loans.borrowed_bytes == 0
    stream(loans).feed("```js\nx\n```\n```sh\nx\n")
    assert loans.borrowed_bytes == HIGHLIGHTING_BYTES


def test_all_the_lexers_together_fit_what_is_borrowed():
    script = f"""
from tightfit.cli.chat.highlighting import Highlighter
from tightfit.memory.loans import MemoryLoans
from tightfit.platform.process import resident_bytes
before, highlighter = resident_bytes(), Highlighter(MemoryLoans({HIGHLIGHTING_BYTES}))
for language in {sorted(LEXERS)}:
    highlighter(language)("x = 'a' <script>b</script> <style>c</style>")
print(resident_bytes() - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < HIGHLIGHTING_BYTES
