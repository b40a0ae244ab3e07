"""Finds a model's GGUF file in ollama's own store. Nothing is downloaded, and ollama need not be running.

A store has a JSON manifest at `manifests/HOST/NAMESPACE/MODEL/TAG`. Each of its layers names a file in `blobs/`.
"""

import logging
import os
import re
from pathlib import Path
from typing import NamedTuple

from tightfit.checkpoint.config import Config
from tightfit.errors import CheckpointError

OLLAMA_PREFIX = "ollama:"

# The user's own store, and that of the service which ollama's installer sets up on Linux.
_DEFAULT_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")
_DEFAULT_HOST = "registry.ollama.ai"
_DEFAULT_NAMESPACE = "library"
_DEFAULT_TAG = "latest"
_MEDIA_TYPE_PREFIX = "application/vnd.ollama.image."
_MAX_LISTED_MODELS = 20
_UNAPPLIED_LAYERS = {"system": "a system message", "messages": "earlier messages"}
# These say where turns end, which the GGUF file does too, or how ollama uses the machine.
_HARMLESS_PARAMETER = re.compile(r"stop|num_(ctx|batch|gpu|thread|keep)|use_\w+|main_gpu")

_log = logging.getLogger("tightfit")


class OllamaModel(NamedTuple):
    """A model in the store."""

    name: str
    """As `ollama list` shows it, after `OLLAMA_PREFIX`."""
    blob: Path
    """Its GGUF file."""


def find_ollama_model(name: str) -> OllamaModel:
    """Finds `[HOST/][NAMESPACE/]MODEL[:TAG]`, in any letter case."""
    stores = _find_stores()
    path, _, tag = name.rpartition(":") if ":" in name.rpartition("/")[2] else (name, "", "")
    wanted = f"{_short_name(path.lower())}:{(tag or _DEFAULT_TAG).lower()}"

    known = []
    for store in stores:
        for manifest in sorted(store.glob("manifests/*/*/*/[!.]*")):
            repository = manifest.parent.relative_to(store / "manifests").as_posix()
            listed_name = f"{_short_name(repository)}:{manifest.name}"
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

    unapplied = [words for kind, words in _UNAPPLIED_LAYERS.items() if kind in layers]
    for layer in layers.get("params", ()):
        parameters = Config.read(_blob_path(name, layer, store)).values
        unapplied += [f"{key!r:.40}" for key in parameters if not _HARMLESS_PARAMETER.fullmatch(key)]
    if unapplied:
        _log.warning("The Modelfile of %s is not applied. It sets %s.", name, ", ".join(unapplied))
    return OllamaModel(name=name, blob=blob)


def _blob_path(name: str, layer: Config, store: Path) -> Path:
    digest = layer.text("digest")
    if not re.fullmatch(r"sha256[:-][0-9a-f]{64}", digest):
        raise layer.unsupported("digest", "It should be a SHA-256.")
    path = store / "blobs" / digest.replace(":", "-")
    if not os.path.isfile(path):
        raise CheckpointError(f"{path} is missing. Run `ollama pull {name.removeprefix(OLLAMA_PREFIX)}` again.")
    return path
