"""Derives a command's flags from `EngineConfig` and `SamplingParams`, and holds the few other shared flags."""

import inspect
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from typer import Argument, Option

from tightfit.config import EngineConfig, Flag, flags_of
from tightfit.errors import TightfitError
from tightfit.sizes import MB

Host = Annotated[str, Option(metavar="ADDRESS", help="Listen on this address. Any but loopback needs an API key.")]
Port = Annotated[int, Option(metavar="N", help="Listen on this port. With 0, any free port is taken.")]
NoApiKey = Annotated[bool, Option("--no-api-key", help="Answer anyone who can reach --host.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]

NODE_DISK_HELP = "Keep at most this much of what is fetched from the Hub.  [default: 80% of the free disk]"

_MODEL = Argument(
    metavar="MODEL",
    help="A folder, a GGUF file, a Hugging Face id, REPO:TYPE for one of its GGUF models, or ollama:NAME.",
)
_PYTHON_TYPES = {"text": str, "integer": int, "number": float, "switch": bool, "texts": list[str], "json": str}
_MAX_JSON_CHARACTERS = 1 * MB


@dataclass(frozen=True)
class Flags:
    """Marks a parameter as `Annotated[EngineConfig, Flags()]`, or the same of `SamplingParams`.

    The command then has a flag for each of the class's fields. `only` and `exclude` take fields' names and groups.
    """

    only: Collection[str] | None = None
    exclude: Collection[str] = ()
    help: Mapping[str, str] = field(default_factory=dict)
    """Replaces the help of some flags, whose meaning differs in this command."""
    model: Literal["required", "optional", "absent"] = "required"
    """Whether the command has the argument MODEL."""

    def select(self, options: type) -> dict[str, Flag]:
        selected = {}
        for name, flag in flags_of(options).items():
            is_wanted = self.only is None or name in self.only or flag.group in self.only
            if is_wanted and name not in self.exclude and flag.group not in self.exclude:
                selected[name] = flag._replace(help=self.help.get(name, flag.help))
        return selected


def expand_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Returns `command` as typer needs it: with a parameter for each flag in place of those that `Flags` marks."""
    parameters: list[inspect.Parameter] = []
    expanded: dict[str, tuple[type, dict[str, Flag]]] = {}
    for parameter in inspect.signature(command).parameters.values():
        options, *notes = get_args(parameter.annotation) if get_origin(parameter.annotation) is Annotated else [None]
        if options is None or not isinstance(notes[0], Flags):
            parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))
            continue
        flags = notes[0].select(options)
        expanded[parameter.name] = options, flags
        if options is EngineConfig and notes[0].model != "absent":
            default = "" if notes[0].model == "optional" else inspect.Parameter.empty
            parameters.append(_parameter("model", Annotated[str, _MODEL], default))
        parameters += [_flag_parameter(name, flag) for name, flag in flags.items()]

    def invoke(**arguments: Any) -> None:
        for parameter_name, (options, flags) in expanded.items():
            values = {name: _parse_value(name, flag, arguments.pop(name)) for name, flag in flags.items()}
            if options is EngineConfig:
                values["model"] = arguments.pop("model", "")
            arguments[parameter_name] = options(**values)
        command(**arguments)

    invoke.__name__ = command.__name__
    invoke.__doc__ = command.__doc__
    invoke.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    invoke.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return invoke


def _flag_parameter(name: str, flag: Flag) -> inspect.Parameter:
    option = Option(_spelled(name), metavar=flag.metavar, help=flag.help, rich_help_panel=flag.group)
    return _parameter(name, Annotated[_PYTHON_TYPES[flag.type] | None, option], None)


def _parameter(name: str, annotation: Any, default: object) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parse_value(name: str, flag: Flag, value: Any) -> Any:
    if flag.type == "texts":
        return value or None
    if flag.type == "json" and value is not None:
        return read_json(_spelled(name), value)
    return value


def read_json(flag: str, value: str) -> Any:
    """Parses JSON that is written on the command line, or else the file of that name."""
    is_inline = value.lstrip().startswith(("{", "["))
    try:
        if is_inline:
            text = value
        else:
            with Path(value).expanduser().open(encoding="utf-8-sig") as file:
                text = file.read(_MAX_JSON_CHARACTERS + 1)
        if len(text) > _MAX_JSON_CHARACTERS:
            raise TightfitError(f"{flag} has more than the limit of {_MAX_JSON_CHARACTERS:,} characters.")
        return json.loads(text)
    except OSError as error:
        raise TightfitError(f"{flag} takes JSON or a file, and cannot read {value:.200}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise TightfitError(f"{flag} is not valid JSON in UTF-8: {error}.") from error
