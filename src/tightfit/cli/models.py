"""`tightfit pull`, `list` and `rm`: the models that are on this machine."""

import os
import sys
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer
from typer import Argument, Option

from tightfit.cli.options import Flags, Json
from tightfit.cli.tables import format_table, format_time
from tightfit.cli.terminal_text import note
from tightfit.config import EngineConfig
from tightfit.errors import CheckpointError, TightfitError
from tightfit.sizes import format_size

if TYPE_CHECKING:
    from tightfit.checkpoint.downloaded import DownloadedModel

_PULL_FLAGS = Flags(only=("memory", "adapter", "revision", "subfolder"))
_REMARKS = {"complete": "", "partial": "partial: `tightfit pull` goes on", "cached": "what --disk has fetched"}


class _ListedModel(NamedTuple):
    """A row of `list`. Its fields are the keys of the JSON."""

    name: str
    source: str
    format: str
    status: str
    bytes: int
    modified: float


def pull(config: Annotated[EngineConfig, _PULL_FLAGS]) -> None:
    """Download a model from the Hugging Face Hub. A stopped download resumes."""
    from tightfit.checkpoint.ollama import OLLAMA_PREFIX
    from tightfit.engine.loader import create_planner, open_hardware
    from tightfit.jobs.decide.decider_factory import reserve_for_decision_head

    name = str(config.model)
    if name.lower().startswith(OLLAMA_PREFIX):
        raise TightfitError(f"ollama's store is only read. Run `ollama pull {name[len(OLLAMA_PREFIX) :]}`.")
    with open_hardware(config, whole_process=True) as hardware:
        try:
            # This downloads the small files that running reads, and refuses a model that could not run.
            planner = reserve_for_decision_head(create_planner(config, hardware))
        except CheckpointError as error:
            if "/" in name or os.path.exists(name):
                raise
            raise CheckpointError(
                f"{error} A model on the Hub is named ORG/REPO. For one of ollama's library, run `ollama pull {name}`, "
                f"and then name it {OLLAMA_PREFIX}{name}."
            ) from error
    checkpoint = planner.spec.checkpoint
    if not checkpoint.on_hub:
        raise TightfitError(f"{name} is on this machine already, and runs where it lies. `pull` takes a Hub id.")
    if (minimum := planner.minimum(context=1)) > hardware.budget.bytes:
        raise hardware.budget.too_small_error(minimum)

    missing_bytes = checkpoint.remote_shards.bytes
    checkpoint.download()
    if planner.embedder:
        planner.embedder.pooler.load()  # which downloads the modules that follow the model
    size = format_size(sum(checkpoint.source.size(file) or 0 for file in checkpoint.tensors.files))
    print(
        f"Pulled {planner.spec.name} ({size})." if missing_bytes else f"{planner.spec.name} ({size}) is here already."
    )


def list_models(json: Json = False) -> None:
    """Show the models that have been downloaded, and those in ollama's store."""
    from json import dumps

    from tightfit.checkpoint.downloaded import downloads_folder, find_downloaded_models
    from tightfit.checkpoint.ollama import list_ollama_models

    models = [_listed(model) for model in find_downloaded_models() if model.has_weights]
    for name, status in list_ollama_models():
        models.append(
            _ListedModel(
                name, source="ollama", format="gguf", status="complete", bytes=status.st_size, modified=status.st_mtime
            )
        )
    models.sort(key=lambda model: (-model.modified, model.name))
    if json:
        print(dumps({"folder": str(downloads_folder()), "models": [model._asdict() for model in models]}))
        return
    if not models:
        print("No model has been downloaded. `tightfit pull ORG/REPO` gets one from the Hugging Face Hub.")
        return
    rows = [(model.name, model.format, format_time(model.modified), format_size(model.bytes)) for model in models]
    heading, *lines = format_table(("Model", "Format", "Modified", "Size"), rows, text_columns=3).split("\n")
    print(heading)
    for line, model in zip(lines, models, strict=True):
        print(f"{line}  {_REMARKS[model.status]}".rstrip())


def remove(
    names: Annotated[list[str], Argument(metavar="MODEL...", help="A Hub id or REPO:TYPE, as `list` shows it.")],
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Delete downloaded models, after asking."""
    from tightfit.checkpoint.downloaded import downloads_folder, find_downloaded_models

    downloaded = find_downloaded_models()
    models = {model.name: model for model in (_find_named(name, downloaded) for name in names)}
    if not yes:
        note(f"From {downloads_folder()}, which other programs share, this deletes:")
        for model in models.values():
            note(f"  {model.name} ({format_size(model.bytes)})")
        if not _confirm("Go on?"):
            note("Nothing was deleted.")
            raise typer.Exit(1)
    for model in models.values():
        print(f"Deleted {model.name}, which freed {format_size(model.remove())}.")


def _listed(model: "DownloadedModel") -> _ListedModel:
    status = "complete"
    if not model.is_complete:
        status = "cached" if model.cached_bytes else "partial"
    return _ListedModel(
        model.name,
        source="hub",
        format="gguf" if model.is_gguf else "safetensors",
        status=status,
        bytes=model.bytes,
        modified=model.modified,
    )


def _find_named(name: str, downloaded: list["DownloadedModel"]) -> "DownloadedModel":
    """Returns the one model that `name` means. Unlike in `run`, a type must be written whole."""
    from tightfit.checkpoint.locator import hub_name
    from tightfit.checkpoint.ollama import OLLAMA_PREFIX

    if name.lower().startswith(OLLAMA_PREFIX):
        raise TightfitError(f"ollama's store is only read. Run `ollama rm {name[len(OLLAMA_PREFIX) :]}`.")
    wanted = hub_name(name).removesuffix(":latest")
    repo, _, tag = wanted.lower().partition(":")
    of_repo = [model for model in downloaded if model.name.lower().partition(":")[0] == repo]
    listed = [model for model in of_repo if model.has_weights]
    # Each rule counts only if those before it find nothing.
    matches = [model for model in listed if model.name == wanted]
    matches = matches or [model for model in listed if model.name.lower() == wanted.lower()]
    if not tag:
        matches = matches or listed or of_repo
    if len(matches) == 1:
        return matches[0]

    choices = ", ".join(model.name for model in matches or listed)
    if matches:
        raise TightfitError(f"{name} could mean several models. Name those to delete: {choices}.")
    if os.path.exists(os.path.expanduser(name)):
        raise TightfitError(f"{name} is a path, and `rm` deletes only what was downloaded from the Hub.")
    full_names = [model.name for model in downloaded if model.has_weights and f"/{repo}:" in f"{model.name.lower()}:"]
    if full_names:
        raise TightfitError(f"{name} is not a whole name. Did you mean {' or '.join(full_names)}?")
    advice = f"Of that repo, there is {choices}." if choices else "`tightfit list` shows what has been."
    raise TightfitError(f"{name} has not been downloaded. {advice}")


def _confirm(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer:
        note("")
        raise TightfitError("No answer came, so nothing was deleted. To delete without being asked, add --yes.")
    return answer.strip().lower() in ("y", "yes")
