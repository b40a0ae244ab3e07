"""Multi-head latent attention (arXiv 2405.04434). A token keeps one latent and one rotary key, for all heads."""

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.layers.block import ForwardContext, RmsNorm, branch_needs
from tightfit.layers.rope import read_rope, score_sharpening
from tightfit.memory.layer_weights import LayerWeights
from tightfit.memory.needs import BlockNeeds, MatrixSpec

_INNER_EPS = 1e-6  # whatever the config says


class LatentAttention:
    def __init__(self, config: Config, layer: int) -> None:
        module, hidden = f"model.layers.{layer}.self_attn", config.integer("hidden_size")
        heads, bias = config.integer("num_attention_heads"), config.flag("attention_bias")
        plain, rotary, rank, value = (
            config.integer(key, most=ops.MAX_HEAD_DIM)
            for key in ("qk_nope_head_dim", "qk_rope_head_dim", "kv_lora_rank", "v_head_dim")
        )
        if rotary % 2:
            raise config.unsupported("qk_rope_head_dim", "It must be even.")
        scale, adjacent = (plain + rotary) ** -0.5 * score_sharpening(config), config.flag("rope_interleave", True)
        self.heads = ops.Heads(heads, 1, rank + rotary, scale, 0, *read_rope(config, rotary), adjacent, latent=rank)
        self.shape = ops.MlaOp(heads, plain, rotary, rank, value)
        self.rank, self.latent_width, queries = rank, rank + rotary, heads * (plain + rotary)
        self.latent_norm = RmsNorm(f"{module}.kv_a_layernorm", rank, _INNER_EPS)

        # Queries come straight from the input, or through a latent of their own.
        self.query_norm, self.query_width = None, queries
        first, second = MatrixSpec(f"{module}.q_proj", queries, hidden), BlockNeeds()
        if "q_lora_rank" in config:
            self.query_width = width = config.integer("q_lora_rank")
            self.query_norm = RmsNorm(f"{module}.q_a_layernorm", width, _INNER_EPS)
            first = MatrixSpec(f"{module}.q_a_proj", width, hidden, bias)
            second = self.query_norm.needs | BlockNeeds({"q_b": (MatrixSpec(f"{module}.q_b_proj", queries, width),)})

        halves = (  # as MLX stores them
            MatrixSpec(f"{module}.embed_q", rank, plain, stack=heads, unsplittable=True),
            MatrixSpec(f"{module}.unembed_out", value, rank, stack=heads, unsplittable=True),
        )
        kv_b = MatrixSpec(f"{module}.kv_b_proj", heads * (plain + value), rank, unsplittable=True, fallback=halves)
        out = MatrixSpec(f"{module}.o_proj", hidden, heads * value, bias)
        pushed = first.rows + self.latent_width, queries, self.heads.inputs, self.heads.outputs, heads * value
        self.needs = (
            BlockNeeds({"a": (first, MatrixSpec(f"{module}.kv_a_proj_with_mqa", self.latent_width, hidden, bias))})
            | second
            | BlockNeeds({"kv_b": (kv_b,), "out": (out,)}, heads=self.heads)
            | self.latent_norm.needs
            | branch_needs(hidden, *pushed, inputs=max(first.rows, plain, rank, heads * value))
        )

    def __call__(self, x: ops.Activation, forward_context: ForwardContext, weights: LayerWeights) -> ops.Activation:
        both = weights.linear("a", x)
        queries, latents = (
            ops.columns(both, 0, self.query_width),
            ops.columns(both, self.query_width, self.latent_width),
        )
        if self.query_norm:
            queries = weights.linear("q_b", self.query_norm.in_place(queries, weights))
        self.latent_norm.in_place(ops.columns(latents, 0, self.rank), weights)

        def attend(folded: ops.Activation) -> ops.Activation:
            return forward_context.kv_cache.attend(weights.state_index, folded)

        return weights.linear("out", weights.latent("kv_b", self.shape, queries, latents, attend))
