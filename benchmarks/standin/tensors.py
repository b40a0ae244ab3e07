"""Describes a stand-in's tensors: which of their rows are not holes, and how much of each a token uses."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.standin.tokenizer import SPECIAL_TOKENS, USED_TOKENS, first_special_id
from tightfit.checkpoint.safetensors import DTYPE_BYTES

Shape = tuple[int, ...]
Fill = Callable[[np.random.Generator], Mapping[int, NDArray[Any]]]
"""Returns the parts of a tensor that are not holes, by their first rows."""


class Tensor(NamedTuple):
    """A tensor of a stand-in. Without a `fill`, it is all zeros."""

    name: str
    dtype: str
    shape: Shape
    fill: Fill | None = None
    touched_share: float = 1.0
    """The share of its bytes that one token uses, on average."""

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * DTYPE_BYTES[self.dtype]


def touched(share: float, tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yields the tensors of a part of the model that only this share of tokens use, such as an expert."""
    for tensor in tensors:
        yield tensor._replace(touched_share=share * tensor.touched_share)


def modules(prefix: str, shapes: Mapping[str, Shape], *, bias: bool = False) -> Iterator[Tensor]:
    """Yields the bf16 tensors of some modules, given each one's shape."""
    for name, shape in shapes.items():
        yield Tensor(f"{prefix}.{name}.weight", "BF16", shape)
        if bias:
            yield Tensor(f"{prefix}.{name}.bias", "BF16", shape[:1])


def mlp_shapes(hidden: int, width: int) -> dict[str, Shape]:
    return {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}


def normal(name: str, shape: Shape, *, std: float, mean: float = 0.0, dtype: str = "BF16") -> Tensor:
    return Tensor(name, dtype, shape, fill=lambda random: {0: random.normal(mean, std, shape)})


def norms(prefix: str, widths: Mapping[str, int]) -> Iterator[Tensor]:
    for name, width in widths.items():
        yield normal(f"{prefix}.{name}.weight", (width,), mean=1, std=0.1)


def router(name: str, experts: int, hidden: int) -> Tensor:
    return normal(name, (experts, hidden), std=hidden**-0.5)


def embedding(name: str, vocab_size: int, hidden: int) -> Tensor:
    def fill(random: np.random.Generator) -> dict[int, NDArray[Any]]:
        return {
            0: random.normal(size=(len(USED_TOKENS), hidden)),
            first_special_id(vocab_size): random.normal(size=(len(SPECIAL_TOKENS), hidden)),
        }

    return Tensor(name, "BF16", (vocab_size, hidden), fill, touched_share=1 / vocab_size)


def head(name: str, vocab_size: int, hidden: int) -> Tensor:
    """Returns a head whose logits are so wide that a used token wins over all those whose logit is 0."""
    used_rows = normal(name, (len(USED_TOKENS), hidden), std=6 * hidden**-0.5)
    return used_rows._replace(shape=(vocab_size, hidden))


def latent_attention(prefix: str, config: Mapping[str, Any]) -> Iterator[Tensor]:
    """Yields the tensors of DeepSeek-V3's attention."""
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    q_rank = config["q_lora_rank"]
    kv_rank = config["kv_lora_rank"]
    shapes = {
        "q_a_proj": (q_rank, hidden),
        "q_b_proj": (heads * (config["qk_nope_head_dim"] + config["qk_rope_head_dim"]), q_rank),
        "kv_a_proj_with_mqa": (kv_rank + config["qk_rope_head_dim"], hidden),
        "kv_b_proj": (heads * (config["qk_nope_head_dim"] + config["v_head_dim"]), kv_rank),
        "o_proj": (hidden, heads * config["v_head_dim"]),
    }
    yield from modules(prefix, shapes)
    yield from norms(prefix, {"q_a_layernorm": q_rank, "kv_a_layernorm": kv_rank})
