"""The attention of DeepSeek-V4: a sliding window of tokens, and compressed entries of everything before."""

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.kv.state_specs import EntriesSpec, SlidingWindowSpec
from tightfit.layers.indexer import GroupPooling, TopEntries
from tightfit.layers.interfaces import ForwardContext, scratch_needs
from tightfit.layers.norm import RmsNorm
from tightfit.layers.rope import Rope
from tightfit.memory.layer_needs import BlockNeeds, MatrixSpec, VectorSpec
from tightfit.memory.layer_weights import LayerWeights

_SOFTMAX_FLOATS = 2  # that each head's output has beside it, while a second cache is still to come


class _Compressor:
    """Makes one normed entry of `dim` from each `ratio` tokens. With `overlap`, the group before counts too."""

    def __init__(self, config: Config, module: str, *, dim: int, ratio: int, rope: Rope, overlap: bool) -> None:
        hidden_size = config.integer("hidden_size")
        width = 2 * dim if overlap else dim
        self.entries = ops.Entries(
            dim, ratio, rope.frequencies, rope.amplitude, adjacent=True, first_rotated=dim - 2 * len(rope.frequencies)
        )
        self.activation_widths = (2 * width, dim)
        self._module = module
        pooling = ops.Pooling(dim, ratio, gated=True, overlap=overlap)
        self._pooling = GroupPooling(f"{module}.ape", pooling, VectorSpec(f"{module}.ape", (ratio, width)))
        self._norm = RmsNorm(f"{module}.norm", dim, config.number("rms_norm_eps"))
        projections = (MatrixSpec(f"{module}.{name}", width, hidden_size, keep_float=True) for name in ("wkv", "wgate"))
        self.needs = BlockNeeds(linears={module: tuple(projections)}) | self._pooling.needs | self._norm.needs

    def __call__(self, x: ops.Activation, forward_context: ForwardContext, weights: LayerWeights) -> ops.Activation:
        pooled = self._pooling(weights.linear(self._module, x), forward_context, weights)
        return self._norm.in_place(pooled, weights)


class _EntryIndexer:
    """Chooses the `index_topk` compressed entries that a token attends to, by compressed keys of its own."""

    def __init__(self, config: Config, module: str, *, ratio: int, rope: Rope) -> None:
        num_heads = config.integer("index_n_heads")
        head_dim = config.integer("index_head_dim", least=2 * len(rope.frequencies), most=ops.MAX_HEAD_DIM)
        self._compressor = _Compressor(
            config, f"{module}.compressor", dim=head_dim, ratio=ratio, rope=rope, overlap=True
        )
        self.top_entries = TopEntries("index_keys", self._compressor.entries, config.integer("index_topk"))
        to_queries = MatrixSpec(f"{module}.wq_b", num_heads * head_dim, config.integer("q_lora_rank"))
        to_weights = MatrixSpec(f"{module}.weights_proj", num_heads, config.integer("hidden_size"), keep_float=True)
        self.needs = BlockNeeds(linears={"index_queries": (to_queries,), "index_weights": (to_weights,)})
        self.needs |= self._compressor.needs | self.top_entries.needs
        self.activation_widths = (to_queries.rows, num_heads, *self._compressor.activation_widths)

    def __call__(
        self, x: ops.Activation, query_latent: ops.Activation, forward_context: ForwardContext, weights: LayerWeights
    ) -> ops.Activation:
        queries = weights.linear("index_queries", query_latent)
        head_weights = weights.linear("index_weights", x)
        keys = self._compressor(x, forward_context, weights)
        return self.top_entries(queries, keys, head_weights, forward_context, weights)


class CompressedAttention:
    """Attention in which all heads share one vector a token, which is both key and value.

    One softmax covers the window, the compressed entries and a learned sink.

    Args:
        rope: It rotates the last dimensions of a head, and the outputs are rotated back.
        ratio: The tokens in one compressed entry. With 0, the layer has only its window.
        sparse: An indexer chooses among the entries, and each entry overlaps with the one before.
    """

    def __init__(self, config: Config, layer: int, *, rope: Rope, ratio: int = 0, sparse: bool = False) -> None:
        module = f"model.layers.{layer}.attn"
        hidden_size = config.integer("hidden_size")
        num_heads = config.integer("num_attention_heads")
        head_dim = config.integer("head_dim", least=2 * len(rope.frequencies) + 1, most=ops.MAX_HEAD_DIM)
        q_rank = config.integer("q_lora_rank")
        self._groups = config.integer("o_groups")
        query_width = num_heads * head_dim
        if query_width % self._groups:
            raise config.unsupported("o_groups", f"It must divide the heads' {query_width} outputs.")
        o_width = self._groups * config.integer("o_lora_rank")
        self._heads = ops.Heads(
            queries=num_heads,
            kv=1,
            dim=head_dim,
            scale=head_dim**-0.5,
            window=config.integer("sliding_window"),
            frequencies=rope.frequencies,
            amplitude=rope.amplitude,
            adjacent=True,
            latent=head_dim - 2 * len(rope.frequencies),
            rotated_values=True,
        )
        self._q_rank = q_rank
        self._query_width = query_width
        self._eps = config.number("rms_norm_eps")
        self._q_norm = RmsNorm(f"{module}.q_norm", q_rank, self._eps)
        self._kv_norm = RmsNorm(f"{module}.kv_norm", head_dim, self._eps)

        # Linears are declared in the order of their use, since that is the order in which they are prefetched.
        latents = (
            MatrixSpec(f"{module}.wq_a", q_rank, hidden_size),
            MatrixSpec(f"{module}.wkv", head_dim, hidden_size),
        )
        self.needs = BlockNeeds(
            linears={"a": latents, "q_b": (MatrixSpec(f"{module}.wq_b", query_width, q_rank),)},
            vectors={"sinks": VectorSpec(f"{module}.attn_sink", (num_heads,))},
            states={"kv": SlidingWindowSpec(self._heads)},
        )
        self.needs |= self._q_norm.needs | self._kv_norm.needs
        widths = [q_rank + head_dim, self._heads.inputs, query_width, o_width]

        self._indexer = _EntryIndexer(config, f"{module}.indexer", ratio=ratio, rope=rope) if sparse else None
        if self._indexer:
            self.needs |= self._indexer.needs
            widths += self._indexer.activation_widths
        self._compressor: _Compressor | None = None
        if ratio:
            compressor = _Compressor(
                config, f"{module}.compressor", dim=head_dim, ratio=ratio, rope=rope, overlap=sparse
            )
            self.needs |= compressor.needs | BlockNeeds(states={"entries": EntriesSpec(compressor.entries)})
            widths += (*compressor.activation_widths, num_heads * (head_dim + _SOFTMAX_FLOATS))
            self._compressor = compressor

        o_a = MatrixSpec(f"{module}.wo_a", o_width, query_width // self._groups, unsplittable=True, keep_float=True)
        o_b = MatrixSpec(f"{module}.wo_b", hidden_size, o_width)
        self.needs |= BlockNeeds(linears={"o_a": (o_a,), "out": (o_b,)})
        scratch = scratch_needs(
            hidden_size, activation_widths=tuple(widths), widest_matmul_input=max(q_rank, o_a.columns, o_width)
        )
        self.needs |= scratch.plus_scratch(self._indexer.top_entries.scratch_bytes) if self._indexer else scratch

    def __call__(self, x: ops.Activation, forward_context: ForwardContext, weights: LayerWeights) -> ops.Activation:
        heads = self._heads
        latents = weights.linear("a", x)  # [tokens, the queries' latent | the key]
        query_latent = self._q_norm.in_place(ops.columns(latents, 0, self._q_rank), weights)
        key = self._kv_norm.in_place(ops.columns(latents, self._q_rank, heads.dim), weights)
        queries_and_key = ops.empty(x, heads.inputs)
        queries = ops.columns(queries_and_key, 0, self._query_width)
        weights.linear("q_b", query_latent, queries)
        ops.norm_in_place(queries, None, self._eps, group=heads.dim)
        ops.copy(ops.columns(queries_and_key, self._query_width, heads.dim), key)

        sinks = weights.vector("sinks")
        if self._compressor:
            chosen = self._indexer(x, query_latent, forward_context, weights) if self._indexer else None
            new_entries = self._compressor(x, forward_context, weights)
            operation = ops.EntryAttentionOp(
                queries, new_entries, self._compressor.entries, scale=heads.scale, sinks=sinks, selection=chosen
            )
            over_entries = forward_context.kv_cache.run(weights.state("entries"), operation)
            attended = forward_context.kv_cache.attend(weights.state("kv"), queries_and_key, prior=over_entries)
        else:
            attended = forward_context.kv_cache.attend(weights.state("kv"), queries_and_key, sinks)
        return weights.linear("out", weights.grouped_linear("o_a", attended, groups=self._groups))
