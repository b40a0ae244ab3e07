"""The parts of a job's identity that come from its model and its input. Their keys and hashes are an on-disk format."""

import json
from hashlib import file_digest
from pathlib import Path

import xxhash

from tightfit.checkpoint.adapter import CONFIG_FILE, WEIGHTS_FILE
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.jobs.records.journal import JobIdentity
from tightfit.runtime.model_loader import JOINT_HEAD_CONFIG, JOINT_HEAD_WEIGHTS, PRISM_HEAD_WEIGHTS
from tightfit.text.tokenizer_files import Templates, find_templates

_MODEL_FILES = (
    "config.json",
    "tokenizer.json",
    "tiktoken.model",
    "tekken.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    JOINT_HEAD_CONFIG,
    JOINT_HEAD_WEIGHTS,
    "joint_schema_model.py",
    PRISM_HEAD_WEIGHTS,
)


def model_identity(checkpoint: Checkpoint) -> JobIdentity:
    """Returns the fingerprints of the model's files and of its adapters'."""
    source = checkpoint.source
    model_files = [file for file in _MODEL_FILES if source.size(file) is not None]
    model_files += checkpoint.tensors.files
    adapter_fingerprints = [
        adapter.source.fingerprint([adapter.file, adapter.file.replace(WEIGHTS_FILE, CONFIG_FILE)])
        for adapter in checkpoint.adapters
    ]
    return {"the model": source.fingerprint(model_files), "the adapter": str(adapter_fingerprints)}


def tokenizer_identity(checkpoint: Checkpoint) -> JobIdentity:
    """Returns the part of a job's identity that an adapter or a Modelfile may bring, beside the model's files."""
    adapter = checkpoint.requested_adapter
    fingerprint = None
    if adapter:
        fingerprint = adapter.fingerprint([file for file in _MODEL_FILES if adapter.size(file) is not None])
    template = template_digest(find_templates(checkpoint))
    identity = {"the chat template": template, "the adapter's tokenizer": fingerprint}
    if modelfile := checkpoint.modelfile:
        messages = json.dumps([modelfile.system, modelfile.messages])
        identity["the Modelfile's messages"] = xxhash.xxh3_128_hexdigest(messages.encode())
    return identity


def template_digest(templates: Templates | None) -> str | None:
    return xxhash.xxh3_128_hexdigest(templates.default.encode(errors="replace")) if templates else None


def contents_digest(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, xxhash.xxh3_128).hexdigest()
