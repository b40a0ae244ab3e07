"""`tightfit plan --for COMMAND`: the budget that a command other than `run` needs."""

import json
import sys

import typer

from tightfit.errors import TightfitError
from tightfit.memory.budget import Budget, HostBudgetError
from tightfit.platform import process
from tightfit.server.limits import ServerLimits
from tightfit.sizes import MB, format_size, parse_size

COMMANDS = ("run", "serve", "decide", "eval", "quantize", "bench", "stage")

_PLANS_OWN = ("command", "json", "memory", "model")


def checked_command(invocation: typer.Context, name: str) -> str:
    name = name.strip().lower()
    if name not in COMMANDS:
        raise TightfitError(f"--for takes one of {', '.join(COMMANDS)}, and not {name!r:.40}.")
    if name == "run" and invocation.args:
        invocation.fail(f"No such option or argument: {invocation.args[0]}. Another command's needs --for COMMAND.")
    return name


def planned_budget(memory: int | str | None) -> Budget:
    """Returns the budget that a command would get here. One beyond this machine's memory is meant for another."""
    physical = process.physical_bytes()
    for_another_machine = memory is not None and parse_size(memory) > physical
    if for_another_machine:
        print(f"This machine has {format_size(physical)} of memory, so the plan is for a larger one.", file=sys.stderr)
    return Budget(memory, whole_process=True, hypothetical=for_another_machine)


def server_limits(invocation: typer.Context) -> ServerLimits:
    """Returns the limits that `serve` would take from the flags which `plan` itself does not have."""
    flags = _parse(invocation, "serve", [invocation.params["model"], *invocation.args]).params
    return ServerLimits(parallel=flags["parallel"], queue=flags["queue"], ui=flags["ui"])


def show_minimum(invocation: typer.Context, name: str, budget: Budget, *, as_json: bool) -> None:
    minimum = _minimum(invocation, name)
    fits = minimum <= budget.bytes
    if as_json:
        print(json.dumps({"fits": fits, "budget_bytes": budget.bytes, "minimum_bytes": minimum}))
        return
    print(f"`{name}` {'fits' if fits else 'does not fit'} in {format_size(budget.bytes)}.")
    print(f"The smallest budget is --memory {minimum // MB}MB.")


def _minimum(invocation: typer.Context, name: str) -> int:
    """Asks the command itself, so that the two cannot disagree.

    Every command refuses a budget of one byte before it reads a weight or writes a file, and names its minimum.
    """
    if invocation.params["cluster"] or invocation.params["workers"]:
        raise TightfitError("On a cluster, --for takes only run and serve.")
    arguments = [invocation.params["model"], *invocation.args, "--memory", "1"]
    for option in invocation.command.params:
        if option.name not in _PLANS_OWN and (value := invocation.params.get(option.name or "")) is not None:
            arguments += [option.opts[0], str(value)]
    if name == "stage":
        arguments += ["--port", "0"]  # a node may be running on the port already
    command = _parse(invocation, name, arguments)
    try:
        command.command.invoke(command)
    except HostBudgetError as refusal:
        return refusal.minimum_bytes
    raise AssertionError(f"{name} accepted a budget of one byte")


def _parse(invocation: typer.Context, name: str, arguments: list[str]) -> typer.Context:
    root = invocation.find_root()
    context: typer.Context = root.command.get_command(root, name).make_context(name, arguments, parent=root)  # type: ignore[attr-defined]
    return context
