"""Grouped-query attention, and the config settings that say which layers have a sliding window."""

from typing import Literal, NamedTuple

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.checkpoint.conventions import Conventions
from tightfit.errors import CheckpointError
from tightfit.kv.state_specs import attention_spec
from tightfit.layers.interfaces import ForwardContext, Indexer, scratch_needs
from tightfit.layers.norm import RmsNorm
from tightfit.layers.rope import Rope, read_rope
from tightfit.memory.layer_needs import BlockNeeds, MatrixSpec, VectorSpec
from tightfit.memory.layer_weights import LayerWeights

_NO_WINDOW = 0
_DEFAULT_MAX_WINDOW_LAYERS = 28  # transformers writes this into Qwen's configs, whatever their layer_types


class _QKNorm(NamedTuple):
    """The norm of the queries or of the keys, and where those lie in the output of the QKV projection."""

    norm: RmsNorm
    first_column: int
    columns: int
    head_stride: int


class Attention:
    """Grouped-query attention over the paged KV cache.

    Args:
        name: The module's name within the layer.
        fused_qkv: The checkpoint has one `qkv_proj` in place of `q_proj`, `k_proj` and `v_proj`.
        qk_norm: Norms the queries and the keys, either each head alone or the whole projection.
        plus_one: Those norms scale by 1 + weight.
        clip_qkv: Clamps queries, keys and values to this magnitude.
        rope: This layer has RoPE.
        partial_rope: The family may rotate only the first part of each head.
        query_growth: The family may scale queries by their position.
        softcap: Squashes the scores to this magnitude with a tanh, unless it is 0.
        scale: Multiplies the scores. The default is 1 / sqrt(head_dim).
        sliding: This layer has the config's sliding window, if there is one. `layer_types` overrides this.
        sinks: Each head has a learned score that takes part in its softmax and has no value.
        output_gate: In `q_proj`, each head's query is followed by a gate for that head's output.
        indexer: Chooses the tokens that each token attends to.
    """

    def __init__(
        self,
        config: Config,
        layer: int,
        name: str = "self_attn",
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        fused_qkv: bool = False,
        qk_norm: Literal["head", "projection"] | None = None,
        plus_one: bool = False,
        clip_qkv: float | None = None,
        rope: bool = True,
        partial_rope: bool = False,
        query_growth: bool = False,
        softcap: float = 0,
        scale: float | None = None,
        sliding: bool = True,
        sinks: bool = False,
        output_gate: bool = False,
        indexer: Indexer | None = None,
    ) -> None:
        config.require(use_qk_norm=qk_norm is not None, attn_output_gate=output_gate)
        module = f"model.layers.{layer}.{name}"
        hidden_size = config.integer("hidden_size")
        heads = read_heads(
            config,
            layer,
            rope=rope,
            partial_rope=partial_rope,
            query_growth=query_growth,
            softcap=softcap,
            scale=scale,
            sliding=sliding,
            output_gate=output_gate,
        )
        head_dim = heads.dim
        self._clip_qkv = clip_qkv
        self._has_sinks = sinks

        query_stride = 2 * head_dim if output_gate else head_dim
        query_width = heads.queries * query_stride
        kv_width = heads.kv * head_dim
        projections = {"qkv": heads.inputs} if fused_qkv else {"q": query_width, "k": kv_width, "v": kv_width}
        qkv = tuple(
            MatrixSpec(f"{module}.{part}_proj", rows, hidden_size, bias=qkv_bias) for part, rows in projections.items()
        )
        out = MatrixSpec(f"{module}.o_proj", hidden_size, heads.outputs, bias=out_bias)
        self.needs = BlockNeeds(linears={"qkv": qkv}, states={"kv": attention_spec(heads)})
        self.needs |= scratch_needs(
            hidden_size, activation_widths=(heads.inputs, heads.outputs), widest_matmul_input=heads.outputs
        )
        self._indexer = indexer
        if indexer:
            self.needs = self.needs.plus_scratch(indexer.scratch_bytes) | indexer.needs
        self.needs |= BlockNeeds(linears={"out": (out,)})
        if sinks:
            self.needs |= BlockNeeds(vectors={"sinks": VectorSpec(f"{module}.sinks", (heads.queries,))})

        self._qk_norms: list[_QKNorm] = []

        def add_norm(name: str, *, first_column: int, columns: int, head_stride: int) -> None:
            width = head_dim
            if qk_norm == "projection":  # normed as if it were one wide head
                width = head_stride = columns
            norm = RmsNorm(f"{module}.{name}", width, config.number("rms_norm_eps"), plus_one=plus_one)
            self._qk_norms.append(_QKNorm(norm, first_column, columns, head_stride))
            self.needs |= norm.needs

        if qk_norm:
            add_norm("q_norm", first_column=0, columns=query_width, head_stride=query_stride)
            add_norm("k_norm", first_column=query_width, columns=kv_width, head_stride=head_dim)

    def __call__(self, x: ops.Activation, forward_context: ForwardContext, weights: LayerWeights) -> ops.Activation:
        qkv = weights.linear("qkv", x)  # [tokens, num_heads + 2 * num_kv_heads, head_dim]
        for norm, first_column, columns, head_stride in self._qk_norms:
            norm.in_place(ops.columns(qkv, first_column, columns), weights, head_stride)
        if self._clip_qkv:
            ops.clip(qkv, self._clip_qkv)
        sinks = weights.vector("sinks") if self._has_sinks else None
        selection = self._indexer(x, x, forward_context, weights) if self._indexer else None
        # One operation applies RoPE, appends the keys and values to the cache, and attends.
        attended = forward_context.kv_cache.attend(weights.state("kv"), qkv, sinks, selection=selection)
        return weights.linear("out", attended)


def read_heads(
    config: Config,
    layer: int,
    *,
    rope: bool = True,
    partial_rope: bool = False,
    query_growth: bool = False,
    softcap: float = 0,
    scale: float | None = None,
    sliding: bool = True,
    output_gate: bool = False,
) -> ops.Heads:
    """Returns a layer's heads, with their window and their RoPE. The keyword arguments are those of `Attention`."""
    window = _read_sliding_window(config, layer, sliding=sliding)
    num_heads, num_kv_heads, head_dim = _read_head_sizes(config)
    rotary = read_rope(config, head_dim, partial=partial_rope, query_growth=query_growth) if rope else Rope([])
    return ops.Heads(
        queries=num_heads,
        kv=num_kv_heads,
        dim=head_dim,
        scale=scale or head_dim**-0.5,
        window=window,
        frequencies=rotary.frequencies,
        amplitude=rotary.amplitude,
        adjacent=Conventions.of(config).adjacent_rope_pairs,
        gated=output_gate,
        softcap=softcap,
        query_growth=rotary.query_growth,
        growth_period=rotary.growth_period,
    )


def is_full_attention(config: Config, layer: int, *, period: int, period_key: str | None = None) -> bool:
    """Returns whether the layer attends to the whole context, in a family that has several types of layer.

    `layer_types` decides. Without that list, the last of every `period` layers does. `period_key` names the setting
    that overrides `period`. If the config has both that setting and the list, they must agree.
    """
    stated_key = period_key if period_key and period_key in config else None
    if stated_key:
        period = config.integer(stated_key)
    full_by_period = (layer + 1) % period == 0

    layer_types: list[str] = config.list_of("layer_types", str)
    if not layer_types:
        return full_by_period
    listed_as_full = layer_types[layer] not in ("sliding_attention", "linear_attention")
    if stated_key and listed_as_full != full_by_period:
        raise config.conflict(stated_key, "layer_types", layer_types)
    return listed_as_full


def _read_head_sizes(config: Config) -> tuple[int, int, int]:
    """Returns the number of query heads, the number of KV heads, and the size of a head."""
    num_heads = config.integer("num_attention_heads")
    num_kv_heads = config.integer("num_key_value_heads", num_heads)
    head_dim = config.integer("head_dim", config.integer("hidden_size") // num_heads)
    if num_heads % num_kv_heads or head_dim % 2 or not 0 < head_dim <= ops.MAX_HEAD_DIM:
        raise CheckpointError(
            f"{config.name}: {num_heads} query heads and {num_kv_heads} KV heads of size {head_dim} are not supported. "
            "The query heads must be a multiple of the KV heads, "
            f"and the size must be an even number from 2 to {ops.MAX_HEAD_DIM}."
        )
    return num_heads, num_kv_heads, head_dim


def _read_sliding_window(config: Config, layer: int, *, sliding: bool) -> int:
    """Returns how many tokens the layer attends to, or `_NO_WINDOW` for all. Refuses settings that disagree."""
    window = config.integer("sliding_window", _NO_WINDOW, least=0)
    enabled = config.flag("use_sliding_window", default=True)
    first_sliding_layer = config.integer("max_window_layers", 0, least=0)
    sliding_by_index = layer >= first_sliding_layer

    layer_types = config.list_of("layer_types", str)
    if not layer_types:
        return window if sliding and enabled and sliding_by_index else _NO_WINDOW

    listed_as_sliding = layer_types[layer] == "sliding_attention"
    index_is_deliberate = config.is_explicit("max_window_layers") and first_sliding_layer != _DEFAULT_MAX_WINDOW_LAYERS
    if window and enabled and index_is_deliberate and listed_as_sliding != sliding_by_index:
        raise config.conflict("max_window_layers", "layer_types", layer_types)
    if not listed_as_sliding:
        return _NO_WINDOW
    if not enabled and config.is_explicit("use_sliding_window"):
        raise config.conflict("use_sliding_window", "layer_types", "sliding_attention")
    if not window:
        raise config.conflict("sliding_window", "layer_types", "sliding_attention")
    return window
