"""The shapes and values that llama.cpp wants for a model's small tensors, which are all F32."""

from collections.abc import Sequence

import numpy as np

from tightfit.formats.resolver import VectorDecoder
from tightfit.jobs.quantize.gguf.architectures import Architecture
from tightfit.jobs.quantize.gguf.source_settings import SourceSettings
from tightfit.jobs.quantize.gguf.tensor_naming import short_name
from tightfit.memory.layer_needs import VectorSpec
from tightfit.ops.linalg import Floats

RESIDUAL_QUERY = "_res_proj.weight"
RESIDUAL_NORM = "_res_norm.weight"

_MAMBA_GROUP_KEYS = {"granitemoehybrid": "mamba_n_groups", "nemotron_h": "n_groups"}


def vector_shape(name: str, spec: VectorSpec, source: SourceSettings, architecture: Architecture) -> tuple[int, ...]:
    """Returns the shape of the tensor `name`. It has the source's values in the same order."""
    part = short_name(name)
    length = spec.shape[0]
    if part in ("ssm_conv1d", "ple_conv1d"):
        return length, spec.shape[-1]
    if part.startswith("ssm_conv1d_"):
        return 1, *spec.shape
    if spec.tensor.endswith(RESIDUAL_QUERY):
        return spec.shape[1:]
    if part == "ssm_a" and architecture.name == "kimi-linear":
        return 1, 1, length, 1
    if groups_key := _MAMBA_GROUP_KEYS.get(architecture.family):
        if part in ("ssm_a", "ssm_d"):
            return length, 1
        if part == "ssm_norm":
            return source[groups_key], length // source[groups_key]
    return spec.shape


def vector_values(spec: VectorSpec, decoders: Sequence[VectorDecoder], *stored: Floats) -> Floats:
    """Returns a small tensor's values as rows. With a second tensor, which is its norm's weight, it is their product.

    Decoding adds the 1 of a norm that scales by 1 + w, and GGUF stores that sum.
    """
    values: Floats = np.prod([decode(row) for decode, row in zip(decoders, stored, strict=True)], axis=0)
    if spec.tensor.endswith(".A_log"):
        values = -np.exp(values)
    return values.reshape(spec.shape[0], -1)
