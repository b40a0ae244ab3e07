"""Gemma 4's attention, whose values may be its keys, and whose keys and values may come from an earlier layer."""

from typing import NamedTuple

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.kv.state_specs import attention_spec
from tightfit.layers.attention import read_heads
from tightfit.layers.interfaces import Carried, ForwardContext, scratch_needs
from tightfit.layers.norm import RmsNorm
from tightfit.memory.layer_needs import BlockNeeds, MatrixSpec
from tightfit.memory.layer_weights import LayerWeights


class SharedKV(NamedTuple):
    """Keys and values that the layer `source` computes, and that later layers use too."""

    source: int
    columns: Carried
    """They hold the batch's normed keys and values, so that the layers may run apart from one another."""


class SharedKVAttention:
    """Grouped-query attention with unscaled scores, and a norm on each head's query, key and value.

    Args:
        values_from_keys: There is no `v_proj`. The values are the output of `k_proj` before its norm.
        shared: The keys and values that this layer lends, if it is their source, or else borrows.
    """

    def __init__(self, config: Config, layer: int, *, values_from_keys: bool, shared: SharedKV | None) -> None:
        module = f"model.layers.{layer}.self_attn"
        hidden_size = config.integer("hidden_size")
        bias = config.flag("attention_bias")
        heads = read_heads(config, layer, scale=1.0)
        self._eps = config.number("rms_norm_eps")
        self._head_dim = heads.dim
        self._query_width = heads.queries * heads.dim
        self._kv_width = heads.kv * heads.dim
        self._values_from_keys = values_from_keys
        self._borrowed = shared.columns if shared and shared.source != layer else None
        self._lent = shared.columns if shared and shared.source == layer else None
        self._query_norm = RmsNorm(f"{module}.q_norm", heads.dim, self._eps)
        self._key_norm = RmsNorm(f"{module}.k_norm", heads.dim, self._eps)

        projections = {"q": self._query_width}
        if self._borrowed:
            unused = tuple(f"{module}.{name}." for name in ("k_proj", "v_proj", "k_norm"))
            key_needs = BlockNeeds(unused=unused)
        else:
            projections |= dict.fromkeys("k" if values_from_keys else "kv", self._kv_width)
            key_needs = self._key_norm.needs
        qkv = tuple(
            MatrixSpec(f"{module}.{part}_proj", rows, hidden_size, bias=bias) for part, rows in projections.items()
        )
        out = MatrixSpec(f"{module}.o_proj", hidden_size, heads.outputs, bias=bias)
        state = attention_spec(heads, shared_as=str(shared.source) if shared else None)
        self.needs = BlockNeeds(linears={"qkv": qkv, "out": (out,)}, states={"kv": state})
        self.needs |= self._query_norm.needs | key_needs
        widths = (sum(projections.values()), heads.inputs, heads.outputs)
        self.needs |= scratch_needs(hidden_size, activation_widths=widths, widest_matmul_input=heads.outputs)

    def __call__(self, x: ops.Activation, forward_context: ForwardContext, weights: LayerWeights) -> ops.Activation:
        qkv = weights.linear("qkv", x)
        self._query_norm.in_place(ops.columns(qkv, 0, self._query_width), weights)
        if self._borrowed:
            qkv = ops.concatenate([qkv, self._borrowed.of(forward_context)])
        else:
            if self._values_from_keys:
                qkv = ops.concatenate([qkv, ops.columns(qkv, self._query_width, self._kv_width)])
            self._key_norm.in_place(ops.columns(qkv, self._query_width, self._kv_width), weights)
            values = ops.columns(qkv, self._query_width + self._kv_width, self._kv_width)
            ops.norm_in_place(values, None, self._eps, group=self._head_dim)
        if self._lent:
            ops.copy(self._lent.of(forward_context), ops.columns(qkv, self._query_width, 2 * self._kv_width))
        return weights.linear("out", forward_context.kv_cache.attend(weights.state("kv"), qkv))
