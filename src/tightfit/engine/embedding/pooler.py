"""Turns a text's final hidden states into its embedding, as a model's sentence-transformers files say."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tightfit.checkpoint.safetensors import TensorInfo
from tightfit.checkpoint.sentence_transformers import DenseModule, EmbeddingConfig, NormalizeModule
from tightfit.checkpoint.source import CheckpointSource
from tightfit.errors import TightfitError

Floats = NDArray[np.float32]

_MIN_LENGTH = 1e-12  # so that a vector of zeros stays one
_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": np.asarray,
    "Tanh": np.tanh,
    "ReLU": partial(np.maximum, 0),
}


class Pooler:
    """Pools hidden states, and applies the later modules. Each text's vector depends on no other's."""

    def __init__(self, config: EmbeddingConfig, source: CheckpointSource) -> None:
        self._config = config
        self._source = source
        self._steps: list[Callable[[Floats], Floats]] | None = None
        self.width = config.truncated_width or config.width
        self.needs_all_states = config.pooling_modes != ("lasttoken",)

    @property
    def weight_bytes(self) -> int:
        """The memory of the Dense modules, with a copy of the largest while it is read."""
        sizes = [
            4 * module.weight.shape[0] * (module.weight.shape[1] + 1)
            for module in self._config.modules
            if isinstance(module, DenseModule)
        ]
        return sum(sizes) + max(sizes, default=0)

    def load(self) -> None:
        """Reads the weights of any Dense modules, unless it has them already."""
        if self._steps is None:
            self._steps = [
                self._load_dense(module) if isinstance(module, DenseModule) else _normalize
                for module in self._config.modules
            ]

    def __call__(self, states: Floats, *, prompt_tokens: int = 0, dimensions: int | None = None) -> Floats:
        """Returns the embedding of `states` [tokens, hidden_size], of which the first `prompt_tokens` are a prompt's.

        With `dimensions`, it keeps only so many, and normalizes those again if the model normalizes.
        """
        assert self._steps is not None
        first = 0 if self._config.pools_prompt else min(prompt_tokens, len(states) - 1)
        vector = np.concatenate([_pool(mode, states, first) for mode in self._config.pooling_modes], dtype=np.float32)
        for step in self._steps:
            vector = step(vector)
        if not np.isfinite(vector).all():
            raise TightfitError("The model's hidden states are not finite. Its weights are probably damaged.")
        if dimensions is None:
            return vector[: self.width]
        ends_normalized = any(isinstance(module, NormalizeModule) for module in self._config.modules[-1:])
        return _normalize(vector[:dimensions]) if ends_normalized else vector[:dimensions]

    def _load_dense(self, module: DenseModule) -> Callable[[Floats], Floats]:
        weight = self._read(module.file, module.weight)
        bias = self._read(module.file, module.bias) if module.bias else np.float32(0)
        activation = _ACTIVATIONS[module.activation]

        def apply(vector: Floats) -> Floats:
            # einsum, unlike `@`, starts none of BLAS's threads, whose buffers no budget counts.
            return activation(np.einsum("ij,j->i", weight, vector) + bias)

        return apply

    def _read(self, file: str, tensor: TensorInfo) -> Floats:
        (path,) = self._source.paths([file])
        stored = np.fromfile(path, np.uint8, count=tensor.extent.size, offset=tensor.extent.offset)
        values: Floats
        if tensor.dtype == "BF16":
            values = np.left_shift(stored.view("<u2"), 16, dtype=np.uint32).view(np.float32)
        else:
            values = stored.view("<f2" if tensor.dtype == "F16" else "<f4").astype(np.float32, copy=False)
        return values.reshape(tensor.shape)


def _pool(mode: str, states: Floats, first: int) -> NDArray[np.floating]:
    """Pools the states from the row `first` on."""
    counted = states[first:]
    if mode == "cls":
        return counted[:1].ravel()
    if mode == "lasttoken":
        return counted[-1:].ravel()
    if mode == "max":
        return np.asarray(counted.max(axis=0))
    if mode == "weightedmean":
        weights = np.arange(first + 1, len(states) + 1, dtype=np.float32)
        return np.asarray(np.einsum("t,tj->j", weights, counted) / weights.sum())
    divisor = len(counted) if mode == "mean" else len(counted) ** 0.5
    return np.asarray(counted.sum(axis=0) / divisor)


def _normalize(vector: Floats) -> Floats:
    length = max(_MIN_LENGTH, float(np.sqrt(np.square(vector).sum())))
    return vector / np.float32(length)
