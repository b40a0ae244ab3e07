"""Finds a model's GGUF file in ollama's own store. Nothing is downloaded, and ollama need not be running.

A store has a JSON manifest at `manifests/HOST/NAMESPACE/MODEL/TAG`. Each of its layers names a file in `blobs/`.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tightfit.checkpoint.config import Config, read_text
from tightfit.errors import CheckpointError

OLLAMA_PREFIX = "ollama:"

# The user's own store, and that of the service which ollama's installer sets up on Linux.
_DEFAULT_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")
_DEFAULT_HOST = "registry.ollama.ai"
_DEFAULT_NAMESPACE = "library"
_DEFAULT_TAG = "latest"
_MEDIA_TYPE_PREFIX = "application/vnd.ollama.image."
_MAX_LISTED_MODELS = 20


class Modelfile(NamedTuple):
    """What a model's Modelfile sets. Its template is left out, since it is in Go's language and not in Jinja's."""

    system: str
    """The system message of a chat that has none. It may be empty."""
    messages: list[dict[str, Any]]
    """The turns that come before every chat's own."""
    parameters: dict[str, Any]
    """By ollama's names, such as `repeat_penalty`."""


class OllamaModel(NamedTuple):
    """A model in the store."""

    name: str
    """As `ollama list` shows it, after `OLLAMA_PREFIX`."""
    blob: Path
    """Its GGUF file."""
    modelfile: Modelfile


def find_ollama_model(name: str) -> OllamaModel:
    """Finds `[HOST/][NAMESPACE/]MODEL[:TAG]`, in any letter case."""
    stores = _find_stores()
    path, _, tag = name.rpartition(":") if ":" in name.rpartition("/")[2] else (name, "", "")
    wanted = f"{_short_name(path.lower())}:{(tag or _DEFAULT_TAG).lower()}"

    known = []
    for store in stores:
        for listed_name, manifest in _find_manifests(store):
            if listed_name.lower() == wanted:
                return _read_manifest(OLLAMA_PREFIX + listed_name, manifest, store=store)
            known.append(listed_name)

    same_model_first = sorted(known, key=lambda listed: not listed.lower().startswith(f"{path.lower()}:"))
    listing = ", ".join(same_model_first[:_MAX_LISTED_MODELS]) or "no models"
    if len(known) > _MAX_LISTED_MODELS:
        listing += " and more"
    if not path:
        raise CheckpointError(f"Name a model after {OLLAMA_PREFIX}. ollama's store has {listing}.")
    raise CheckpointError(f"ollama's store in {stores[0]} has no {wanted}. It has {listing}. Run `ollama pull {name}`.")


def list_ollama_models() -> list[tuple[str, os.stat_result]]:
    """Returns the name of each model that `find_ollama_model` accepts, with the status of its GGUF file."""
    try:
        stores = _find_stores()
    except CheckpointError:
        return []
    models: dict[str, os.stat_result] = {}
    for store in stores:
        for listed_name, manifest in _find_manifests(store):
            with suppress(CheckpointError):  # such as a cloud model, which has no file
                model = _read_manifest(OLLAMA_PREFIX + listed_name, manifest, store=store)
                models.setdefault(model.name, model.blob.stat())
    return list(models.items())


def _find_manifests(store: Path) -> Iterator[tuple[str, Path]]:
    """Yields each manifest of a store, after its name as `ollama list` shows it."""
    for manifest in sorted(store.glob("manifests/*/*/*/[!.]*")):
        repository = manifest.parent.relative_to(store / "manifests").as_posix()
        yield f"{_short_name(repository)}:{manifest.name}", manifest


def _find_stores() -> list[Path]:
    configured = os.environ.get("OLLAMA_MODELS")
    candidates = [Path(os.path.expanduser(folder)) for folder in ([configured] if configured else _DEFAULT_STORES)]
    stores = [store for store in candidates if os.path.isdir(store / "manifests")]
    if not stores:
        raise CheckpointError(
            f"There is no readable ollama store in {' or '.join(map(str, candidates))}. "
            "Set OLLAMA_MODELS to the folder that holds `manifests` and `blobs`."
        )
    return stores


def _short_name(repository: str) -> str:
    return repository.removeprefix(f"{_DEFAULT_HOST}/").removeprefix(f"{_DEFAULT_NAMESPACE}/")


def _read_manifest(name: str, path: Path, *, store: Path) -> OllamaModel:
    """Returns the model of a manifest, and refuses one whose weights are not exactly one GGUF file."""
    layers: dict[str, list[Config]] = {}
    for values in Config(Config.read(path).values, str(path)).list_of("layers", dict):
        layer = Config(values, str(path))
        layers.setdefault(layer.text("mediaType").removeprefix(_MEDIA_TYPE_PREFIX), []).append(layer)

    if "adapter" in layers:
        raise CheckpointError(
            f"{name} has a GGUF adapter, which is not supported. Name its base model, and give --adapter the LoRA "
            "in PEFT's format."
        )
    if "model" not in layers:
        raise CheckpointError(f"{name} has no GGUF file in ollama's store. It is a cloud model, or in another format.")
    if len(layers["model"]) > 1:
        raise CheckpointError(f"{name} has {len(layers['model'])} GGUF files in ollama's store, and not one.")
    blob = _blob_path(name, layers["model"][0], store)

    def last_blob(kind: str) -> Path | None:
        return _blob_path(name, layers[kind][-1], store) if kind in layers else None

    system, messages, parameters = map(last_blob, ("system", "messages", "params"))
    modelfile = Modelfile(
        system=read_text(system) if system else "",
        messages=_read_messages(messages) if messages else [],
        parameters=dict(Config.read(parameters).values) if parameters else {},
    )
    return OllamaModel(name=name, blob=blob, modelfile=modelfile)


def _read_messages(path: Path) -> list[dict[str, Any]]:
    try:
        messages = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}.") from error
    return Config({"messages": messages}, str(path)).list_of("messages", dict)


def _blob_path(name: str, layer: Config, store: Path) -> Path:
    digest = layer.text("digest")
    if not re.fullmatch(r"sha256[:-][0-9a-f]{64}", digest):
        raise layer.unsupported("digest", "It should be a SHA-256.")
    path = store / "blobs" / digest.replace(":", "-")
    if not os.path.isfile(path):
        raise CheckpointError(f"{path} is missing. Run `ollama pull {name.removeprefix(OLLAMA_PREFIX)}` again.")
    return path
