"""Indexers, which choose the few earlier tokens that a token attends to (arXiv 2512.02556).

An indexer scores small keys of its own, which it keeps in a second cache. Some pool each group of tokens into one key,
and choose whole groups.
"""

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.checkpoint.conventions import Conventions
from tightfit.kv.state_specs import EntriesSpec, RecurrentSpec
from tightfit.layers.interfaces import Carried, ForwardContext
from tightfit.layers.norm import LayerNorm, RmsNorm
from tightfit.layers.rope import read_rope
from tightfit.memory.layer_needs import BlockNeeds, MatrixSpec, VectorSpec
from tightfit.memory.layer_weights import LayerWeights

_KEY_NORM_EPS = 1e-6  # whatever the config's rms_norm_eps is
_MAX_RATIO = 1024


class TopEntries:
    """The cache of an indexer's keys, and the choice of the `top` that score best. `name` is the cache's."""

    def __init__(self, name: str, entries: ops.Entries, top: int) -> None:
        self.needs = BlockNeeds(states={name: EntriesSpec(entries)})
        self._name = name
        self._entries = entries
        self._top = top

    def scratch_bytes(self, tokens: int) -> int:
        return ops.IndexerOp.scratch_bytes(tokens, self._top)

    def __call__(
        self,
        queries: ops.Activation,
        keys: ops.Activation,
        head_weights: ops.Activation | None,
        forward_context: ForwardContext,
        weights: LayerWeights,
    ) -> ops.Activation:
        operation = ops.IndexerOp(queries, keys, head_weights, self._entries, self._top)
        return forward_context.kv_cache.run(weights.state(self._name), operation)


class GroupPooling:
    """Pools each group of tokens into one vector, which is in the row of the group's last token.

    The unfinished group is recurrent state, under `name`. A gated pooling adds `position_bias` to its gates.
    """

    def __init__(self, name: str, pooling: ops.Pooling, position_bias: VectorSpec | None = None) -> None:
        vectors = {name: position_bias} if position_bias else {}
        self.needs = BlockNeeds(vectors=vectors, states={name: RecurrentSpec(pooling.state_bytes)})
        self._name = name
        self._pooling = pooling

    def __call__(self, x: ops.Activation, forward_context: ForwardContext, weights: LayerWeights) -> ops.Activation:
        position_bias = weights.vector(self._name) if self.needs.vectors else None
        recurrence = ops.PoolOp(x, self._pooling, position_bias)
        return forward_context.states.run_recurrence(weights.state(self._name), recurrence)


def read_selection_width(config: Config, *, pooled: bool = False) -> int:
    """Returns how many choices a `LightningIndexer` makes for each token: of tokens, or if `pooled`, of groups."""
    ratio = _read_pool_ratio(config, pooled=pooled)
    return config.integer("index_topk", least=ratio) // ratio


class LightningIndexer:
    """The indexer of DeepSeek-V3.2 and GLM-5, beside MLA. Its queries come from the latent of MLA's own.

    Args:
        adjacent_rope: RoPE pairs neighbouring dimensions.
        pooled: It has no RoPE, and chooses groups of `index_kpool` tokens, whose keys are pooled by a learned gate.
        shares_in: Where it leaves its choice for later layers. That needs `read_selection_width` columns.
    """

    def __init__(
        self,
        config: Config,
        layer: int,
        *,
        adjacent_rope: bool = False,
        pooled: bool = False,
        shares_in: Carried | None = None,
    ) -> None:
        module = f"model.layers.{layer}.self_attn.indexer"
        hidden_size = config.integer("hidden_size")
        num_heads = config.integer("index_n_heads")
        head_dim = config.integer("index_head_dim", most=ops.MAX_HEAD_DIM)
        ratio = _read_pool_ratio(config, pooled=pooled)
        self._num_heads = num_heads
        self._head_dim = head_dim
        self._selection = _SelectionSettings(config, pooled=pooled)
        self._shares_in = shares_in

        from_input = [MatrixSpec(f"{module}.wk", head_dim, hidden_size, keep_float=True)]
        self._pooling: GroupPooling | None = None
        if pooled:
            from_input.append(MatrixSpec(f"{module}.index_kpool_compress_gate", head_dim, hidden_size, keep_float=True))
            position_bias = VectorSpec(f"{module}.index_kpool_compress_ape", (ratio, head_dim))
            self._pooling = GroupPooling("index_pooling", ops.Pooling(head_dim, ratio, gated=True), position_bias)
            entries = ops.Entries(head_dim, ratio)
        else:
            rope = read_rope(config, config.integer("qk_rope_head_dim", most=head_dim))
            entries = ops.Entries(head_dim, ratio, rope.frequencies, rope.amplitude, adjacent=adjacent_rope)
        from_input.append(MatrixSpec(f"{module}.weights_proj", num_heads, hidden_size, keep_float=True))
        to_queries = MatrixSpec(f"{module}.wq_b", num_heads * head_dim, config.integer("q_lora_rank"))

        self._key_norm = LayerNorm(f"{module}.k_norm", head_dim, _KEY_NORM_EPS)
        self._top_entries = TopEntries("index_keys", entries, read_selection_width(config, pooled=pooled))
        self.needs = BlockNeeds(linears={"index_queries": (to_queries,), "index_keys": tuple(from_input)})
        self.needs |= self._key_norm.needs | self._top_entries.needs
        if self._pooling:
            self.needs |= self._pooling.needs
        self._widths = (to_queries.rows, sum(matrix.rows for matrix in from_input), head_dim)

    def scratch_bytes(self, tokens: int) -> int:
        activations = sum(ops.activation_bytes(tokens, width) for width in self._widths)
        return activations + self._top_entries.scratch_bytes(tokens)

    def __call__(
        self, x: ops.Activation, query_source: ops.Activation, forward_context: ForwardContext, weights: LayerWeights
    ) -> ops.Selection:
        queries = weights.linear("index_queries", query_source)
        projected = weights.linear("index_keys", x)  # [tokens, key | its gate, if pooled | a weight for each head]
        head_weights = ops.columns(projected, projected.width - self._num_heads, self._num_heads)
        keys = self._key_norm.in_place(ops.columns(projected, 0, self._head_dim), weights)
        if self._pooling:
            keys = self._pooling(ops.columns(projected, 0, 2 * self._head_dim), forward_context, weights)
        chosen = self._top_entries(queries, keys, head_weights, forward_context, weights)
        if self._shares_in:
            ops.copy(self._shares_in.of(forward_context), chosen)
        return self._selection.of(chosen)


class SharedIndexer:
    """Stands in for a `LightningIndexer`, with the choice that an earlier layer's left in the columns `shared_in`."""

    def __init__(self, config: Config, shared_in: Carried) -> None:
        self.needs = BlockNeeds()
        self._shared_in = shared_in
        self._selection = _SelectionSettings(config, pooled=False)

    def scratch_bytes(self, tokens: int) -> int:
        return 0

    def __call__(
        self, x: ops.Activation, query_source: ops.Activation, forward_context: ForwardContext, weights: LayerWeights
    ) -> ops.Selection:
        return self._selection.of(self._shared_in.of(forward_context))


class MeanPoolIndexer:
    """The indexer of Qwen4. A group's key is the mean of its tokens', and a token also sees its own unfinished group.

    It rotates as much of its heads as attention does of heads of `attention_head_dim`.
    """

    def __init__(self, config: Config, layer: int, *, attention_head_dim: int) -> None:
        module = f"model.layers.{layer}.self_attn.indexer"
        config.require(indexer_kv_heads=1)
        rope = read_rope(config, attention_head_dim, partial=True)
        head_dim = config.integer("indexer_head_dim", least=2 * len(rope.frequencies), most=ops.MAX_HEAD_DIM)
        self._ratio = config.integer("indexer_compress_ratio", most=_MAX_RATIO)
        top = config.integer("indexer_budget", least=self._ratio) // self._ratio
        self._head_dim = head_dim
        self._query_width = config.integer("indexer_n_heads") * head_dim

        eps = config.number("rms_norm_eps")
        self._query_norm = RmsNorm(f"{module}.q_layernorm", head_dim, eps, plus_one=True)
        self._key_norm = RmsNorm(f"{module}.k_layernorm", head_dim, eps, plus_one=True)
        self._pooling = GroupPooling("index_pooling", ops.Pooling(head_dim, self._ratio))
        entries = ops.Entries(head_dim, self._ratio, rope.frequencies, rope.amplitude)
        self._top_entries = TopEntries("index_keys", entries, top)
        widths = {"index_qk_proj": self._query_width + head_dim}
        if Conventions.of(config).split_projections:
            widths = {"q_proj": self._query_width, "k_proj": head_dim}
        projections = tuple(
            MatrixSpec(f"{module}.{name}", width, config.integer("hidden_size"), keep_float=True)
            for name, width in widths.items()
        )
        self.needs = BlockNeeds(linears={"index": projections})
        self.needs |= self._query_norm.needs | self._key_norm.needs | self._pooling.needs | self._top_entries.needs

    def scratch_bytes(self, tokens: int) -> int:
        projected_bytes = ops.activation_bytes(tokens, self._query_width + self._head_dim)
        return projected_bytes + ops.activation_bytes(tokens, self._head_dim) + self._top_entries.scratch_bytes(tokens)

    def __call__(
        self, x: ops.Activation, query_source: ops.Activation, forward_context: ForwardContext, weights: LayerWeights
    ) -> ops.Selection:
        projected = weights.linear("index", x)
        queries = self._query_norm.in_place(ops.columns(projected, 0, self._query_width), weights)
        pooled = self._pooling(ops.columns(projected, self._query_width, self._head_dim), forward_context, weights)
        keys = self._key_norm.in_place(pooled, weights)
        chosen = self._top_entries(queries, keys, None, forward_context, weights)
        return ops.Selection(chosen, ratio=self._ratio, tail=True)


class _SelectionSettings:
    """How attention reads the choices of a `LightningIndexer`."""

    def __init__(self, config: Config, *, pooled: bool) -> None:
        self._ratio = _read_pool_ratio(config, pooled=pooled)
        self._tail = pooled and config.flag("index_kpool_always_select_tail", default=True)

    def of(self, chosen: ops.Activation) -> ops.Selection:
        return ops.Selection(chosen, ratio=self._ratio, tail=self._tail)


def _read_pool_ratio(config: Config, *, pooled: bool) -> int:
    return config.integer("index_kpool", most=_MAX_RATIO) if pooled else 1
