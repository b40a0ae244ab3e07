"""Chat templates for the models whose makers publish the prompt format only as code, which is never run."""

import re
from pathlib import Path

from tightfit.checkpoint.checkpoint import Checkpoint

_FOLDER = Path(__file__).parent / "templates"
# By `model_type`, the files that make up the template.
_FILES = {"deepseek_v32": ("dsml", "deepseek_v32"), "deepseek_v4": ("dsml", "deepseek_v4"), "kimi_k3": ("kimi_k3",)}

# Each version of Mistral's format gets only its own markers, since the tool format is detected from the source.
_CALLS_AS_LIST = """[TOOL_CALLS][{% for call in tool_calls %}\
{{ {"name": call.function.name, "arguments": call.function.arguments, "id": call.id} | tojson }}\
{{ "" if loop.last else ", " }}{% endfor %}]"""
_CALLS_WITH_IDS = """{% for call in tool_calls %}\
[TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ call.id }}[ARGS]{{ call.function.arguments | tojson }}{% endfor %}"""
_CALLS = """{% for call in tool_calls %}\
[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}{% endfor %}"""
_RESULT_WITH_ID = "{{ message.tool_call_id }}[TOOL_CONTENT]{{ message.content }}"
_RESULT = "{{ message.content }}"
_MISTRAL_VERSIONS = {
    7: (_CALLS_AS_LIST, _RESULT_WITH_ID),
    11: (_CALLS_WITH_IDS, _RESULT_WITH_ID),
    13: (_CALLS, _RESULT),
}
_FIRST_VERSION_WITH_TOOLS_FIRST = 13
_TEKKEN_VERSION = re.compile(rb'"version"\s*:\s*"v(\d{1,4})"')


def builtin_template(checkpoint: Checkpoint) -> str | None:
    """Returns our own template for a checkpoint that has none, if we know its format."""
    if names := _FILES.get(checkpoint.config.text("model_type", "")):
        return "".join(map(_read, names))
    tekken = None if checkpoint.gguf else checkpoint.file("tekken.json")
    return _mistral_template(tekken.read_bytes()) if tekken else None


def _mistral_template(tekken: bytes) -> str | None:
    """Returns the template for the version that a tekken.json states. The file is large, so it is only searched."""
    match = _TEKKEN_VERSION.search(tekken)
    version = int(match[1]) if match else 0
    if version not in _MISTRAL_VERSIONS:
        return None
    calls, result = _MISTRAL_VERSIONS[version]
    thought = "[THINK]{{ text }}[/THINK]" if b'"[THINK]"' in tekken else ""
    macros = {"calls(tool_calls)": calls, "result(message)": result, "thought(text)": thought}
    definitions = [f"{{% macro {signature} %}}{body}{{% endmacro %}}" for signature, body in macros.items()]
    definitions.append(f"{{% set tools_come_first = {version >= _FIRST_VERSION_WITH_TOOLS_FIRST} %}}")
    return "".join(definitions) + _read("mistral")


def _read(name: str) -> str:
    return (_FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
