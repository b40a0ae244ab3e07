"""Reads the metadata that GGUF keeps under an architecture's name, such as `llama.block_count`."""

import re

from tightfit.checkpoint.config import Config
from tightfit.checkpoint.gguf.model_files import GgufModel
from tightfit.errors import CheckpointError

# These may be arrays, with an item for each layer. An item of 0 is for a layer that has no such part.
_PER_LAYER_KEYS = (
    "attention.head_count",
    "attention.head_count_kv",
    "feed_forward_length",
    "expert_feed_forward_length",
    "expert_used_count",
)
# For any other number, llama.cpp takes 0 to mean that it is not set.
_KEYS_WITH_A_REAL_ZERO = ("rope.dimension_count", "rope.scaling.yarn_ext_factor")
_NO_EFFECT = re.compile(
    r"(?:vision|audio|mm)\..*|\w+_token_id|deepstack_mapping|n_deepstack_layers"  # other modalities
    r"|rope\.(?:dimension_sections|mrope_\w+)|mrope_sections"  # for text, every section has the same position
    r"|pooling_type|tensor_data_layout|rope\.scaling\.finetuned|attention\.layer_norm_epsilon"
    r"|vocab_size|\w*feed_forward_length|attention\.head_dim|ssm\.\w+"  # the tensors show these, and are all checked
)
_ROTATED_WEIGHTS_PREFIX = "prism.hadamard."


def read_keys(gguf: GgufModel, architecture: str) -> Config:
    """Returns an architecture's metadata, by the rest of each key. A per-layer array of one value becomes that."""
    prefix = f"{architecture}."
    values = {}
    for full_key, value in gguf.metadata.values.items():
        if not full_key.startswith(prefix):
            continue
        key = full_key.removeprefix(prefix)
        if key in _PER_LAYER_KEYS and isinstance(value, list) and len(set(value) - {0}) <= 1:
            value = next((item for item in value if item), 0)
        is_unset = type(value) in (int, float) and value == 0 and key not in _KEYS_WITH_A_REAL_ZERO
        if not is_unset:
            values[key] = value
    return Config(values, f"{gguf.name}, {architecture}")


def refuse_unread(gguf: GgufModel, keys: Config) -> None:
    """Raises for the first key that was not read, unless it is known to have no effect on the text model."""
    for key in keys.values:
        if key not in keys.used and not _NO_EFFECT.fullmatch(key):
            raise keys.unsupported(key, "tightfit has no such setting for this architecture.")
    for key in gguf.metadata.values:
        if key.startswith(_ROTATED_WEIGHTS_PREFIX):
            raise CheckpointError(f"{gguf.name} has {key}. Weights in a Hadamard basis are not supported.")
