"""The sentences that the head was trained on. They are literals in the checkpoint's Python file, which is never run."""

import ast
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.config import read_text
from tightfit.errors import CheckpointError

_FILE = "joint_schema_model.py"
_LARGEST_SOURCE = 100_000  # bytes. Its syntax tree takes a hundred times as many


class Wording(NamedTuple):
    system: str
    yes_no: Mapping[str, str]
    """What `true` and `false` mean where a question does not say."""

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Wording":
        where = f"{checkpoint.source.name}/{_FILE}"
        if (checkpoint.source.size(_FILE) or 0) > _LARGEST_SOURCE:
            raise CheckpointError(f"{where} is larger than the limit of {_LARGEST_SOURCE:,} bytes.")
        if (path := checkpoint.file(_FILE)) is None:
            raise CheckpointError(f"{where} is missing. It holds the wording that the head was trained on.")
        try:
            module = ast.parse(read_text(path))
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise CheckpointError(f"{where} is not valid Python: {error}.") from error
        systems, yes_nos = list(_system_prompts(module)), list(_yes_no_descriptions(module))
        if len(systems) != 1:
            raise CheckpointError(f"{where} does not state one SYSTEM_PROMPT as plain text.")
        if len(yes_nos) != 1:
            raise CheckpointError(f'{where} does not have one dict of "true" and "false" texts in question_options.')
        return cls(systems[0], yes_nos[0])


def _system_prompts(module: ast.Module) -> Iterator[str]:
    for node in module.body:
        match node:
            case ast.Assign([ast.Name("SYSTEM_PROMPT")], ast.Constant(str(text))) | ast.AnnAssign(
                ast.Name("SYSTEM_PROMPT"), _, ast.Constant(str(text))
            ):
                yield text


def _yes_no_descriptions(module: ast.Module) -> Iterator[dict[str, str]]:
    functions = (node for node in module.body if isinstance(node, ast.FunctionDef) and node.name == "question_options")
    for node in (node for function in functions for node in ast.walk(function)):
        match node:
            case ast.Dict(
                [ast.Constant(str(one)), ast.Constant(str(other))],
                [ast.Constant(str(first)), ast.Constant(str(second))],
            ) if {one, other} == {"true", "false"}:
                yield {one: first, other: second}
