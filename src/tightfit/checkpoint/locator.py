"""Turns a model's name into its files: a folder, a GGUF file, a repo on the Hub, or a model in ollama's store."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from tightfit.checkpoint.gguf.header import GGML_MAGICS, MAGIC
from tightfit.checkpoint.gguf.model_files import GgufModel
from tightfit.checkpoint.gguf.splits import is_gguf_name, split_names
from tightfit.checkpoint.gguf.variants import choose_variant
from tightfit.checkpoint.ollama import OLLAMA_PREFIX, Modelfile, find_ollama_model
from tightfit.checkpoint.source import CheckpointSource, LocalFolder
from tightfit.checkpoint.tensor_index import INDEX_FILE, SINGLE_FILE, refuse_pickles, stays_inside
from tightfit.config import PathOrRepo
from tightfit.errors import CheckpointError

_HUB_HOST = re.compile(r"^(https://)?(hf|huggingface)\.co/", re.IGNORECASE)


class LocatedModel(NamedTuple):
    """A model's files. The source of a GGUF model has no files but its splits."""

    source: CheckpointSource
    gguf: GgufModel | None = None
    modelfile: Modelfile | None = None


def locate_model(
    name: PathOrRepo, *, revision: str | None = None, subfolder: str = "", disk: int | None = None
) -> LocatedModel:
    """Finds a model, and reads its headers if it is GGUF. A path that exists wins over any other meaning of `name`."""
    model = _checked_name(name)
    path = Path(os.path.expanduser(model))
    exists = os.path.exists(path)

    if exists and not os.path.isdir(path):
        _refuse_repo_options(f"{model} is a file", revision=revision, subfolder=subfolder)
        return _open_file(path)
    if not exists and model.lower().startswith(OLLAMA_PREFIX):
        _refuse_repo_options(f"{model} is in ollama's store", revision=revision, subfolder=subfolder)
        found = find_ollama_model(model[len(OLLAMA_PREFIX) :])
        located = _open_gguf(LocalFolder(found.blob.parent), found.blob.name, name=found.name)
        return located._replace(modelfile=found.modelfile)

    repo, tag = (model, None) if exists else _split_tag(model)
    source = open_source(repo, revision=revision, subfolder=subfolder, disk=disk)
    if tag is None and not _holds_only_gguf(source):
        return LocatedModel(source)
    variant = choose_variant(source, tag)
    if isinstance(source, LocalFolder):
        return _open_gguf(source, variant.file, name=source.location(variant.file))
    return _open_gguf(source, variant.file, name=f"{source.name}:{variant.label}")


def open_source(
    name: PathOrRepo, *, revision: str | None = None, subfolder: str = "", disk: int | None = None
) -> CheckpointSource:
    """Opens a local folder if there is one of that name, and otherwise a repo on the Hub."""
    model = _checked_name(name)
    if not stays_inside(subfolder):
        raise CheckpointError(f"The subfolder {subfolder} is outside the checkpoint.")

    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        if revision is not None:
            raise CheckpointError(f"{model} is a folder, and only a model on the Hub has revisions.")
        if not os.path.isdir(path / subfolder):
            raise CheckpointError(f"{model} has no subfolder {subfolder}.")
        return LocalFolder(path / subfolder)
    if os.path.exists(path):
        raise CheckpointError(f"{model} is a file, so it has no types to choose from.")
    is_path = model.startswith((".", "/", "~"))
    if is_gguf_name(model) and (is_path or os.path.isdir(path.parent)):  # a repo's name may end in .gguf too
        raise CheckpointError(f"There is no file {model}.")
    if is_path:
        raise CheckpointError(f"There is no folder {model}.")

    try:
        # Importing huggingface_hub takes a third of a second and 20 MB, which a local folder does not need.
        from tightfit.checkpoint.hub import HubRepo
    except ValueError as error:  # huggingface_hub reads the environment as it is imported
        raise CheckpointError(f"HF_ENDPOINT or another HF_ variable is not valid: {error}.") from error

    return HubRepo(hub_name(model), revision=revision, subfolder="/".join(Path(subfolder).parts), disk=disk)


def hub_name(name: str) -> str:
    """Returns a name without the Hub's host, which ollama's users write before a repo."""
    return _HUB_HOST.sub("", name)


def is_gguf_file(name: PathOrRepo) -> bool:
    """Returns whether this is a file that is meant as a GGUF model, by its extension or else by its first bytes."""
    path = Path(os.path.expanduser(name))
    if not os.path.isfile(path):
        return False
    return is_gguf_name(path.name) or LocalFolder(path.parent).read_range(path.name, 0, 4) in (MAGIC, *GGML_MAGICS)


def _checked_name(name: object) -> str:
    if not isinstance(name, str | os.PathLike):
        raise CheckpointError(f"A model is named by a path or a Hub id, not by {name!r:.80}.")
    text: str = os.fspath(name)
    if not text:
        raise CheckpointError("The model's name is empty. Give a folder, a GGUF file or a Hub id.")
    return text


def _split_tag(model: str) -> tuple[str, str | None]:
    """Splits `REPO:TYPE`. To ollama's users, the tag `latest` names no type."""
    repo, _, tag = model.rpartition(":")
    if not repo or tag.startswith("//"):
        return model, None
    return repo, (None if tag.lower() in ("", "latest") else tag)


def _refuse_repo_options(reason: str, *, revision: str | None, subfolder: str) -> None:
    if revision is not None:
        raise CheckpointError(f"{reason}, and only a model on the Hub has revisions.")
    if subfolder:
        raise CheckpointError(f"{reason}, so it has no subfolder {subfolder}.")


def _holds_only_gguf(source: CheckpointSource) -> bool:
    """Returns whether there are GGUF files, and no safetensors checkpoint. Many GGUF repos have a config.json too."""
    has_config = source.size("config.json") is not None
    if has_config and any(source.size(file) is not None for file in (SINGLE_FILE, INDEX_FILE)):
        return False  # the usual case needs no walk through the folder
    files = source.files()
    has_safetensors = any(file.endswith(".safetensors") and "/" not in file for file in files)
    return any(map(is_gguf_name, files)) and not (has_config and has_safetensors)


def _open_file(path: Path) -> LocatedModel:
    """Opens a GGUF file. A later split stands for the first."""
    if not os.path.isfile(path):
        raise CheckpointError(f"{path} is not a regular file. Weights are read in place, so a pipe will not do.")
    if not is_gguf_file(path):
        refuse_pickles(str(path), {path.suffix.lower()})
        raise CheckpointError(
            f"{path} is a file, and not a GGUF file. For safetensors, name the folder that holds config.json and the "
            "weights."
        )
    first_split = path.with_name(split_names(path.name)[0])
    if os.path.isfile(first_split):
        path = first_split
    return _open_gguf(LocalFolder(path.parent), path.name, name=str(path))


def _open_gguf(source: CheckpointSource, file: str, *, name: str) -> LocatedModel:
    source = source.narrowed(split_names(file), name)
    gguf = GgufModel(source, file, name=name)
    gguf.require_language_model()
    gguf.require_supported_types()
    return LocatedModel(source, gguf)
