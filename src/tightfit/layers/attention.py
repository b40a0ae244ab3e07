"""Grouped-query attention."""

from typing import Literal

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.errors import CheckpointError
from tightfit.layers.block import ForwardContext, RmsNorm, branch_needs
from tightfit.layers.rope import read_rope
from tightfit.memory.layer_weights import LayerWeights
from tightfit.memory.needs import BlockNeeds, MatrixSpec, VectorSpec

_DEFAULT_MAX_WINDOW_LAYERS = 28  # transformers writes this into Qwen's configs, whatever their layer_types


class Attention:
    def __init__(
        self,
        config: Config,
        layer: int,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        fused: bool = False,
        norms: Literal["head", "projection"] | None = None,
        plus_one: bool = False,
        clip: float | None = None,
        partial_rope: bool = False,
        scale: float | None = None,
        slides: bool = True,
        sinks: bool = False,
        gated: bool = False,
    ) -> None:
        """`norms` are on queries and keys. If `gated`, each query is followed by a gate for that head's output.

        `slides` says whether this layer has the config's sliding window, if there is one and no `layer_types`.
        """
        config.require(use_qk_norm=bool(norms), attn_output_gate=gated)
        window = _sliding_window(config, layer, slides)
        module, hidden = f"model.layers.{layer}.self_attn", config.integer("hidden_size")
        queries = config.integer("num_attention_heads")
        kv, dim = config.integer("num_key_value_heads", queries), config.integer("head_dim", hidden // queries)
        if queries % kv or dim % 2 or not 0 < dim <= ops.MAX_HEAD_DIM:
            raise CheckpointError(
                f"{config.name}: {queries} query heads and {kv} KV heads of size {dim} are not supported."
            )
        rope = read_rope(config, dim, partial_rope)
        heads = ops.Heads(queries, kv, dim, scale or dim**-0.5, window, *rope, gated=gated)
        self.clip, self.sinks = clip, sinks

        rows = {"q": (1 + gated) * queries * dim, "k": kv * dim, "v": kv * dim}
        projections = {"qkv": heads.inputs} if fused else rows
        self.needs = branch_needs(hidden, heads.inputs, heads.outputs, inputs=heads.outputs) | BlockNeeds(
            linears={
                "qkv": tuple(
                    MatrixSpec(f"{module}.{name}_proj", n, hidden, qkv_bias) for name, n in projections.items()
                ),
                "out": (MatrixSpec(f"{module}.o_proj", hidden, heads.outputs, out_bias),),
            },
            vectors={"sinks": VectorSpec(f"{module}.sinks", (queries,))} if sinks else {},
            heads=heads,
        )
        self.norms: list[tuple[RmsNorm, int, int, int]] = []
        """Each with its first column, its columns, and the stride of its heads."""
        for name, first, count in (("q", 0, queries), ("k", rows["q"], kv)) if norms else ():
            width, stride = (dim, rows[name] // count) if norms == "head" else (rows[name], rows[name])
            norm = RmsNorm(f"{module}.{name}_norm", width, config.number("rms_norm_eps"), plus_one)
            self.norms.append((norm, first, rows[name], stride))
            self.needs |= norm.needs

    def __call__(self, x: ops.Activation, forward_context: ForwardContext, weights: LayerWeights) -> ops.Activation:
        qkv = weights.linear("qkv", x)  # [tokens, queries + 2 * kv, head_dim]
        for norm, first, count, stride in self.norms:
            norm.in_place(ops.columns(qkv, first, count), weights, stride)
        if self.clip:
            ops.clip(qkv, self.clip)
        sinks = weights.vector("sinks") if self.sinks else None
        return weights.linear("out", forward_context.kv_cache.attend(weights.state_index, qkv, sinks))


def _sliding_window(config: Config, layer: int, slides: bool) -> int:
    """Returns how many tokens the layer attends to, or 0 for all."""
    window = config.integer("sliding_window", 0, least=0)
    switched_on = config.flag("use_sliding_window", True)
    first_sliding = config.integer("max_window_layers", 0, least=0)
    types = config.list_of("layer_types", str)
    if not types:
        return window if slides and switched_on and layer >= first_sliding else 0
    listed_as_full = types[layer] == "full_attention"
    chosen = config.states("max_window_layers") and first_sliding != _DEFAULT_MAX_WINDOW_LAYERS
    if window and switched_on and chosen and listed_as_full == (layer >= first_sliding):
        raise config.conflict("max_window_layers", "layer_types", types)
    if listed_as_full:
        return 0
    if not switched_on and config.states("use_sliding_window"):
        raise config.conflict("use_sliding_window", "layer_types", "sliding_attention")
    if not window:
        raise config.conflict("sliding_window", "layer_types", "sliding_attention")
    return window
