"""`chat_template` takes the place of a model's own, however it was saved."""

import json

import pytest
import tiny
from chat_models import USER, prompt

from tightfit import TightfitError
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.engine.prompt_encoder import PromptEncoder
from tightfit.text.tool_formats import MISTRAL_LIST

TEMPLATE = "{# [TOOL_CALLS] #}\n{% for m in messages %}\né {{ m.content }}\n{% endfor %}\n"


@pytest.fixture
def load(checkpoints):
    return lambda given: PromptEncoder(Checkpoint(checkpoints("llama")), tiny.VOCABULARY, chat_template=given)


@pytest.mark.parametrize(
    "saved",
    [
        TEMPLATE,
        "\ufeff" + TEMPLATE.replace("\n", "\r\n"),
        json.dumps({"chat_template": TEMPLATE}, indent=1),
        json.dumps({"chat_template": [{"name": "default", "template": TEMPLATE}]}),
    ],
    ids=["plain", "windows", "json", "named"],
)
def test_a_file_is_the_same_as_its_text(load, tmp_path, saved):
    (tmp_path / "template").write_bytes(saved.encode())
    for prompts in (load(tmp_path / "template"), load(TEMPLATE)):
        assert prompt(prompts, USER) == "é Hi\n" and prompts.template.tool_format is MISTRAL_LIST


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "Cannot read"),
        (b"", "no Jinja chat template"),
        (b'{"eos_token": "a"}', "no Jinja chat template"),
        (b'// mine\n{"chat_template": "{{ messages }}"}', "not valid JSON"),
        (b"```jinja\n{{ messages }}\n```", "Markdown fence"),
        (TEMPLATE.encode("utf-16"), "not UTF-8"),
        (b"\n{{ .Prompt }}", "not valid Jinja, at line 2"),
    ],
)
def test_what_is_no_template_is_refused_at_once(load, tmp_path, data, cause):
    if data is not None:
        (tmp_path / "template").write_bytes(data)
    with pytest.raises(TightfitError, match=cause):
        load(str(tmp_path / "template"))
