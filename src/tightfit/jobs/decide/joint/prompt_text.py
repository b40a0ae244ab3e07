"""Reads the sentences that the joint head was trained on.

They are string literals in the checkpoint's Python file, which is parsed and never run.
"""

import ast
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.config import read_text
from tightfit.errors import CheckpointError

_SOURCE_FILE = "joint_schema_model.py"
_MAX_SOURCE_BYTES = 100_000  # the syntax tree takes a hundred times as much memory


class JointPromptText(NamedTuple):
    """The parts of a joint head's prompt that come from its checkpoint."""

    system_prompt: str
    noul_descriptions: Mapping[str, str]
    """The descriptions of `true` and `false` for a question that omits them."""

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "JointPromptText":
        name = f"{checkpoint.source.name}/{_SOURCE_FILE}"
        if (checkpoint.source.size(_SOURCE_FILE) or 0) > _MAX_SOURCE_BYTES:
            raise CheckpointError(f"{name} is larger than the limit of {_MAX_SOURCE_BYTES:,} bytes.")
        path = checkpoint.file(_SOURCE_FILE)
        if path is None:
            raise CheckpointError(f"{name} is missing. It holds the wording that the head was trained on.")
        try:
            module = ast.parse(read_text(path))
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise CheckpointError(f"{name} is not valid Python: {error}.") from error

        system_prompts = list(_find_system_prompts(module))
        if len(system_prompts) != 1:
            raise CheckpointError(f"{name} does not state one SYSTEM_PROMPT as plain text.")
        descriptions = list(_find_noul_descriptions(module))
        if len(descriptions) != 1:
            raise CheckpointError(f'{name} does not have one dict of "true" and "false" texts in question_options.')
        return cls(system_prompt=system_prompts[0], noul_descriptions=descriptions[0])


def _find_system_prompts(module: ast.Module) -> Iterator[str]:
    """Yields each string literal that is assigned to SYSTEM_PROMPT at the top level."""
    for node in module.body:
        match node:
            case ast.Assign(targets=[ast.Name("SYSTEM_PROMPT")], value=ast.Constant(str(text))):
                yield text
            case ast.AnnAssign(target=ast.Name("SYSTEM_PROMPT"), value=ast.Constant(str(text))):
                yield text


def _find_noul_descriptions(module: ast.Module) -> Iterator[dict[str, str]]:
    """Yields each dict literal of the form {"true": "...", "false": "..."} in the function `question_options`."""
    for function in module.body:
        if not isinstance(function, ast.FunctionDef) or function.name != "question_options":
            continue
        for node in ast.walk(function):
            match node:
                case ast.Dict(
                    keys=[ast.Constant(str(first_key)), ast.Constant(str(second_key))],
                    values=[ast.Constant(str(first_text)), ast.Constant(str(second_text))],
                ) if {first_key, second_key} == {"true", "false"}:
                    yield {first_key: first_text, second_key: second_text}
