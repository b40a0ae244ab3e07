"""The `general.` keys of a GGUF file: what the model is called, where it is from, its licence and how to sample it.

A file gets published, so they name no local path and nothing of the calibration text.
"""

import re
from collections.abc import Mapping

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.config import Config
from tightfit.checkpoint.gguf.model_files import GgufModel
from tightfit.engine.generation_config import GenerationConfig, find_generation_settings
from tightfit.jobs.quantize.gguf.header import Metadata, MetadataValue, ValueType
from tightfit.jobs.quantize.gguf.type_mixes import file_type_id
from tightfit.jobs.quantize.gguf.vocabulary_copy import copy_value
from tightfit.sizes import MB

_QUANTIZATION_VERSION = 2  # of ggml's block layouts
_PHI3_NAME = re.compile(r"(phi)-?(3)", re.IGNORECASE)

# The keys of a GGUF source that stay true of a copy in other types.
_KEPT_KEY = re.compile(
    r"general\.(author|version|organization|finetune|basename|size_label|languages|tags|license(\..+)?|"
    r"(source|base_model|dataset)\..+|sampling\.(sequence|xtc_.+|mirostat.*))"
)
# A sampling setting's name in `find_generation_settings`, and its key and type in GGUF.
_SAMPLING_KEYS: dict[str, tuple[str, ValueType]] = {
    "top_k": ("general.sampling.top_k", "int32"),
    "top_p": ("general.sampling.top_p", "float32"),
    "min_p": ("general.sampling.min_p", "float32"),
    "repetition_penalty": ("general.sampling.penalty_repeat", "float32"),
    "general.sampling.penalty_last_n": ("general.sampling.penalty_last_n", "int32"),
}

_CARD_FILE = "README.md"
_MAX_CARD_BYTES = MB
_CARD_METADATA = re.compile(r"\s*---[ \t]*\n(.*?\n)---", re.DOTALL)
_LICENCE_KEYS = {
    "license": "general.license",
    "license_name": "general.license.name",
    "license_link": "general.license.link",
}


def general_metadata(checkpoint: Checkpoint, *, type_name: str | None, types: Mapping[str, int]) -> Metadata:
    """Returns the keys, except for `general.architecture` and `general.name`. Their size does not depend on `types`.

    Args:
        type_name: The mix of types, such as Q4_K_M, or None if the types were chosen freely.
        types: The bytes of the tensors in each type.
    """
    metadata = {
        "general.type": MetadataValue("string", "model"),
        "general.file_type": MetadataValue("uint32", file_type_id(type_name, types)),
        "general.quantization_version": MetadataValue("uint32", _QUANTIZATION_VERSION),
    }
    if checkpoint.gguf:
        metadata |= _kept_keys(checkpoint.gguf)
    else:
        metadata |= _licence(checkpoint) | _base_model(checkpoint)
    return metadata | _sampling(find_generation_settings(checkpoint))


def model_name(checkpoint: Checkpoint, *, has_phi3_tokenizer: bool) -> str:
    """Returns `general.name`: a GGUF source's own, or the name of a repo, or else the family's.

    llama.cpp takes any model with "phi3" or "phi-3" in its name to have Phi-3's tokenizer, and fails to load one that
    lacks its tokens. So the name has that exactly if it is true.
    """
    name = checkpoint.config.text("model_type", "model")
    if checkpoint.gguf:
        name = checkpoint.gguf.metadata.text("general.name", name)
    elif checkpoint.source.commit:
        name = checkpoint.source.name.rpartition("/")[2]
    if not has_phi3_tokenizer:
        return _PHI3_NAME.sub(r"\1 \2", name)
    return name if _PHI3_NAME.search(name) else f"{name} (Phi-3)"


def _kept_keys(gguf: GgufModel) -> Metadata:
    metadata = {key: copy_value(gguf, key) for key in gguf.metadata.values if _KEPT_KEY.fullmatch(key)}
    if mirostat := metadata.get("general.sampling.mirostat"):
        metadata["general.sampling.mirostat"] = mirostat._replace(type="int32")
    return metadata


def _base_model(checkpoint: Checkpoint) -> Metadata:
    if not checkpoint.source.commit:
        return {}
    repo = checkpoint.source.name
    organization, _, name = repo.rpartition("/")
    texts = {"name": name, "organization": organization, "repo_url": f"https://huggingface.co/{repo}"}
    metadata = {f"general.base_model.0.{key}": MetadataValue("string", text) for key, text in texts.items() if text}
    return {"general.base_model.count": MetadataValue("uint32", 1), **metadata}


def _licence(checkpoint: Checkpoint) -> Metadata:
    """Reads the licence from the YAML at the top of the model card, where it is a word or a list of words."""
    card = checkpoint.file(_CARD_FILE)
    if card is None:
        return {}
    with card.open(encoding="utf-8-sig", errors="replace") as file:
        front_matter = _CARD_METADATA.match(file.read(_MAX_CARD_BYTES))
    if front_matter is None:
        return {}
    metadata = {}
    for name, key in _LICENCE_KEYS.items():
        if words := _yaml_words(front_matter[1], name):
            metadata[key] = MetadataValue("string", ",".join(words))
    return metadata


def _yaml_words(yaml: str, key: str) -> list[str]:
    """Returns the value of a key at the top level, or the items if it is a list."""
    entry = re.search(rf"^[\"']?{key}[\"']? *:(.*\n(?:[ \t-].*\n|\n)*)", yaml, re.MULTILINE | re.IGNORECASE)
    if entry is None:
        return []
    value = re.sub(r"\s#.*", "", entry[1]).strip().removeprefix(">-")
    items = value.strip("[]").split(",") if value.startswith("[") else value.splitlines()
    words = (item.strip().removeprefix("- ").strip("\"' ") for item in items)
    return [word for word in words if word]


def _sampling(settings: Config) -> Metadata:
    """Returns the sampling defaults that GGUF has keys for."""
    metadata = {}
    temperature = GenerationConfig(settings).temperature
    if temperature is not None:
        metadata["general.sampling.temp"] = MetadataValue("float32", temperature)
    for name, (key, value_type) in _SAMPLING_KEYS.items():
        if name in settings:
            metadata[key] = MetadataValue(value_type, _sampling_value(settings, name, value_type))
    if suppressed_ids := settings.list_of("suppress_tokens", int):
        metadata["tokenizer.ggml.suppress_tokens"] = MetadataValue("int32", suppressed_ids)
    return metadata


def _sampling_value(settings: Config, name: str, value_type: ValueType) -> float:
    if value_type == "int32":
        return settings.integer(name, least=-1, most=2**31 - 1)
    return 0.0 if settings.values[name] == 0 else settings.number(name)
