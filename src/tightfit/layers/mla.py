"""Multi-head latent attention (MLA, arXiv 2405.04434), as in DeepSeek-V3 and Kimi K2."""

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.kv.state_specs import FullAttentionSpec
from tightfit.layers.interfaces import ForwardContext, Indexer, scratch_needs
from tightfit.layers.norm import RmsNorm
from tightfit.layers.rope import Rope, mla_score_multiplier, read_rope
from tightfit.memory.layer_needs import BlockNeeds, MatrixSpec
from tightfit.memory.layer_weights import LayerWeights

_LATENT_NORM_EPS = 1e-6  # whatever the config's rms_norm_eps is


class LatentAttention:
    """MLA with absorbed weights. The cache holds one latent and one rotary key for each token, which all heads share.

    The latents are never expanded to keys and values. The key half of `kv_b_proj` is multiplied into the queries
    before attention, and the value half is applied to attention's output.

    Args:
        rope: If false, the shared key is not rotated, and it may have no dimensions.
        latent_eps: That of the two norms of the latents.
        query_growth: The family may scale queries by their position.
        indexer: Chooses the tokens that each token attends to. Its queries come from the latent of these.
        output_gate: The heads' outputs are multiplied by the sigmoid of a projection of the input.
    """

    def __init__(
        self,
        config: Config,
        layer: int,
        *,
        rope: bool = True,
        latent_eps: float = _LATENT_NORM_EPS,
        query_growth: bool = False,
        indexer: Indexer | None = None,
        output_gate: bool = False,
    ) -> None:
        module = f"model.layers.{layer}.self_attn"
        hidden_size = config.integer("hidden_size")
        num_heads = config.integer("num_attention_heads")
        bias = config.flag("attention_bias")
        nope_dim = config.integer("qk_nope_head_dim", most=ops.MAX_HEAD_DIM)
        rope_dim = config.integer("qk_rope_head_dim", least=int(rope), most=ops.MAX_HEAD_DIM)
        kv_rank = config.integer("kv_lora_rank", most=ops.MAX_HEAD_DIM)
        value_dim = config.integer("v_head_dim", most=ops.MAX_HEAD_DIM)
        if rope_dim % 2:
            raise config.unsupported("qk_rope_head_dim", "It must be even.")

        scale = (nope_dim + rope_dim) ** -0.5
        rotary = Rope(frequencies=[])
        if rope:
            scale *= mla_score_multiplier(config)
            rotary = read_rope(config, rope_dim, query_growth=query_growth)
        heads = ops.Heads(
            queries=num_heads,
            kv=1,
            dim=kv_rank + rope_dim,
            scale=scale,
            window=0,
            frequencies=rotary.frequencies,
            amplitude=rotary.amplitude,
            adjacent=config.flag("rope_interleave", default=True),
            latent=kv_rank,
            query_growth=rotary.query_growth,
            growth_period=rotary.growth_period,
        )
        self._op = ops.MlaOp(num_heads, nope_dim, rope_dim, kv_rank, value_dim)
        self._kv_rank = kv_rank
        self._kv_a_width = kv_rank + rope_dim
        self._kv_a_norm = RmsNorm(f"{module}.kv_a_layernorm", kv_rank, latent_eps)
        query_width = num_heads * (nope_dim + rope_dim)
        value_width = num_heads * value_dim

        # Queries come through a latent of their own, or straight from the input.
        self._q_a_norm: RmsNorm | None = None
        if "q_lora_rank" in config:
            q_rank = config.integer("q_lora_rank")
            q_a = MatrixSpec(f"{module}.q_a_proj", q_rank, hidden_size, bias=bias)
            q_b = MatrixSpec(f"{module}.q_b_proj", query_width, q_rank)
            self._q_a_norm = RmsNorm(f"{module}.q_a_layernorm", q_rank, latent_eps)
            q_b_needs = self._q_a_norm.needs | BlockNeeds(linears={"q_b": (q_b,)})
        else:
            q_a = MatrixSpec(f"{module}.q_proj", query_width, hidden_size)
            q_b_needs = BlockNeeds()
        self._q_a_width = q_a.rows

        kv_a = MatrixSpec(f"{module}.kv_a_proj_with_mqa", self._kv_a_width, hidden_size, bias=bias)
        mlx_kv_b = (  # MLX stores the key half and the value half as two modules
            MatrixSpec(f"{module}.embed_q", kv_rank, nope_dim, stack=num_heads, unsplittable=True),
            MatrixSpec(f"{module}.unembed_out", value_dim, kv_rank, stack=num_heads, unsplittable=True),
        )
        kv_b_rows = num_heads * (nope_dim + value_dim)
        kv_b = MatrixSpec(f"{module}.kv_b_proj", kv_b_rows, kv_rank, unsplittable=True, fallback=mlx_kv_b)
        out = MatrixSpec(f"{module}.o_proj", hidden_size, value_width, bias=bias)
        gates = (MatrixSpec(f"{module}.g_proj", value_width, hidden_size),) if output_gate else ()
        self._gate_width = value_width if output_gate else 0
        projected_width = q_a.rows + kv_a.rows + self._gate_width

        # Linears are declared in the order of their use, since that is the order in which they are prefetched.
        self.needs = BlockNeeds(linears={"a": (q_a, kv_a, *gates)})
        self.needs |= q_b_needs
        self._indexer = indexer
        if indexer:
            self.needs |= indexer.needs
        self.needs |= BlockNeeds(linears={"kv_b": (kv_b,), "out": (out,)}, states={"kv": FullAttentionSpec(heads)})
        self.needs |= self._kv_a_norm.needs
        self.needs |= scratch_needs(
            hidden_size,
            activation_widths=(projected_width, query_width, heads.inputs, heads.outputs, value_width),
            widest_matmul_input=max(q_a.rows, nope_dim, kv_rank, value_width),
        )
        if indexer:
            self.needs = self.needs.plus_scratch(indexer.scratch_bytes)

    def __call__(self, x: ops.Activation, forward_context: ForwardContext, weights: LayerWeights) -> ops.Activation:
        projected = weights.linear("a", x)  # [tokens, queries or their latent | KV latent | rotary key | any gate]
        queries = query_source = ops.columns(projected, 0, self._q_a_width)
        latents = ops.columns(projected, self._q_a_width, self._kv_a_width)
        if self._q_a_norm:
            queries = weights.linear("q_b", self._q_a_norm.in_place(queries, weights))
        self._kv_a_norm.in_place(ops.columns(latents, 0, self._kv_rank), weights)
        selection = self._indexer(x, query_source, forward_context, weights) if self._indexer else None

        def attend(queries_and_latents: ops.Activation) -> ops.Activation:
            return forward_context.kv_cache.attend(weights.state("kv"), queries_and_latents, selection=selection)

        attended = weights.latent("kv_b", self._op, queries, latents, attend)
        if self._gate_width:
            gate = ops.columns(projected, self._q_a_width + self._kv_a_width, self._gate_width)
            ops.multiply(attended, ops.activate(gate, ops.GateKind.sigmoid))
        return weights.linear("out", attended)
