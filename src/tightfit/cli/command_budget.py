"""`tightfit plan --for COMMAND`: finds the budget that a command other than `run` needs."""

import json
import sys
from typing import Any

import typer

from tightfit.engine.loader import open_embedding_model
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.errors import TightfitError
from tightfit.memory.budget import Budget, HostBudgetError
from tightfit.platform import process
from tightfit.server.limits import ServerLimits
from tightfit.sizes import MB, format_size, parse_size

COMMANDS = ("run", "serve", "batch", "decide", "eval", "quantize", "bench", "stage")

# The parameters of `plan` that are not passed on to the other command as flags.
_NOT_FORWARDED = ("command", "json", "memory", "model")


def check_command(cli_context: typer.Context, name: str) -> str:
    """Returns the normalized value of `--for`. With `run`, `plan` takes no arguments beyond its own."""
    name = name.strip().lower()
    if name not in COMMANDS:
        raise TightfitError(f"--for takes one of {', '.join(COMMANDS)}, and not {name!r:.40}.")
    if name == "run" and cli_context.args:
        cli_context.fail(f"No such option or argument: {cli_context.args[0]}. Another command's needs --for COMMAND.")
    return name


def planned_budget(memory: int | str | None) -> Budget:
    """Returns the budget that a command would get here. One beyond this machine's memory is meant for another."""
    physical_bytes = process.physical_bytes()
    for_another_machine = memory is not None and parse_size(memory) > physical_bytes
    if for_another_machine:
        note = f"This machine has {format_size(physical_bytes)} of memory, so the plan is for a larger one."
        print(note, file=sys.stderr)
    return Budget(memory, whole_process=True, hypothetical=for_another_machine)


def server_limits(cli_context: typer.Context) -> ServerLimits:
    """Returns the limits that `serve` would take from the flags which `plan` itself does not have."""
    flags = _server_flags(cli_context)
    return ServerLimits(parallel=flags["parallel"], queue=flags["queue"], ui=flags["ui"])


def server_guest(cli_context: typer.Context, budget: Budget) -> MemoryPlanner | None:
    """Opens the embedding model that those flags name, if any."""
    flags = _server_flags(cli_context)
    threads = cli_context.params["threads"]
    return open_embedding_model(flags["embedding_model"], budget, context=flags["embedding_context"], threads=threads)


def print_minimum(cli_context: typer.Context, name: str, budget: Budget, *, as_json: bool) -> None:
    """Prints the smallest budget of the command `name`, and whether it fits in `budget`."""
    minimum = _find_minimum_bytes(cli_context, name)
    fits = minimum <= budget.bytes
    if as_json:
        print(json.dumps({"fits": fits, "budget_bytes": budget.bytes, "minimum_bytes": minimum}))
        return
    print(f"`{name}` {'fits' if fits else 'does not fit'} in {format_size(budget.bytes)}.")
    print(f"The smallest budget is --memory {minimum // MB}MB.")


def _server_flags(cli_context: typer.Context) -> dict[str, Any]:
    return _parse_arguments(cli_context, "serve", [cli_context.params["model"], *cli_context.args]).params


def _find_minimum_bytes(cli_context: typer.Context, name: str) -> int:
    """Returns a command's smallest budget. It asks the command itself, so that the two cannot disagree.

    Every command refuses a budget of one byte before it reads a weight or writes a file, and names its minimum.
    """
    if cli_context.params["cluster"] or cli_context.params["workers"]:
        raise TightfitError("On a cluster, --for takes only run and serve.")
    arguments = [cli_context.params["model"], *cli_context.args, "--memory", "1"]
    for option in cli_context.command.params:
        value = cli_context.params.get(option.name or "")
        if value is not None and option.name not in _NOT_FORWARDED:
            arguments += [option.opts[0], str(value)]
    if name == "stage":
        arguments += ["--port", "0"]  # a node may be running on the port already
    command_context = _parse_arguments(cli_context, name, arguments)
    try:
        command_context.command.invoke(command_context)
    except HostBudgetError as error:
        return error.minimum_bytes
    raise AssertionError(f"{name} accepted a budget of one byte")


def _parse_arguments(cli_context: typer.Context, name: str, arguments: list[str]) -> typer.Context:
    """Parses `arguments` as the command `name` would, without running it."""
    root = cli_context.find_root()
    command = root.command.get_command(root, name)  # type: ignore[attr-defined]
    context: typer.Context = command.make_context(name, arguments, parent=root)
    return context
