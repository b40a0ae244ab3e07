"""A decoder-only transformer: an embedding, pre-norm residual layers, and a head."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.layers.block import AttentionBlock, ForwardContext, MlpBlock, RmsNorm
from tightfit.layers.mlp import MixtureOfExperts
from tightfit.layers.rope import longest_context
from tightfit.memory.embedding import EmbeddingTable
from tightfit.memory.layer_weights import LayerWeights
from tightfit.memory.needs import BlockNeeds, MatrixSpec, ModelNeeds

_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"
_MOST_LAYERS = 1024


def hidden_norm(config: Config, name: str, plus_one: bool = False) -> RmsNorm:
    return RmsNorm(f"model.{name}", config.integer("hidden_size"), config.number("rms_norm_eps"), plus_one)


class ResidualBranch(NamedTuple):
    """Half of a layer, which can run alone."""

    needs: BlockNeeds
    run: Callable[[ForwardContext, LayerWeights], None]


class DecoderLayer:
    def __init__(
        self,
        config: Config,
        index: int,
        mixer: AttentionBlock,
        mlp: MlpBlock,
        branch_scale: float = 1.0,
        *,
        plus_one: bool = False,
        mlp_norm: str = "post_attention_layernorm",
    ) -> None:
        self.attention_norm, self.attention = hidden_norm(config, f"layers.{index}.input_layernorm", plus_one), mixer
        self.mlp_norm, self.mlp = hidden_norm(config, f"layers.{index}.{mlp_norm}", plus_one), mlp
        self.branch_scale = branch_scale
        self.branches = (
            ResidualBranch(self.attention_norm.needs | mixer.needs, self.run_attention),
            ResidualBranch(self.mlp_norm.needs | mlp.needs, self.run_mlp),
        )
        self.needs = self.branches[0].needs | self.branches[1].needs

    def run_attention(self, forward_context: ForwardContext, weights: LayerWeights) -> None:
        ops.add(
            forward_context.hidden,
            self.attention(self.attention_norm(forward_context.hidden, weights), forward_context, weights),
            self.branch_scale,
        )

    def run_mlp(self, forward_context: ForwardContext, weights: LayerWeights) -> None:
        ops.add(
            forward_context.hidden, self.mlp(self.mlp_norm(forward_context.hidden, weights), weights), self.branch_scale
        )

    def route(self, forward_context: ForwardContext, weights: LayerWeights) -> list[int]:
        """The experts that the states would go to as they are now, the likeliest first."""
        mlp = self.mlp
        if not isinstance(mlp, MixtureOfExperts):
            return []
        likely = mlp.route(self.mlp_norm(forward_context.hidden, weights), weights).ranked()
        ops.pop(forward_context.hidden)
        return likely


class DecoderModel:
    def __init__(
        self,
        config: Config,
        layer: Callable[[int], DecoderLayer],
        *,
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
        plus_one: bool = False,
        layer_types: Sequence[str] = ("full_attention", "sliding_attention"),
    ) -> None:
        """`layer_types` are those that the config may list."""
        count = config.integer("num_hidden_layers", most=_MOST_LAYERS)
        listed = config.list_of("layer_types", str)
        if listed and (len(listed) != count or not set(listed) <= set(layer_types)):
            raise config.unsupported("layer_types", f"Each of the {count} layers must be {' or '.join(layer_types)}.")
        self.hidden_size, self.vocab_size = config.integer("hidden_size"), config.integer("vocab_size")
        self.max_context = longest_context(config)
        self.layers = [layer(index) for index in range(count)]
        self.is_moe = any(layer.needs.experts for layer in self.layers)
        self.final_norm = hidden_norm(config, "norm", plus_one)
        self._embedding_scale, self.logit_scale = embedding_scale, logit_scale
        self._tied = config.flag("tie_word_embeddings")

    def embed(self, ids: Sequence[int], hidden: ops.Activation, table: EmbeddingTable) -> None:
        table.rows(ids, hidden)
        ops.scale(hidden, self._embedding_scale)

    def head(self, hidden: ops.Activation, weights: LayerWeights, logits: Any) -> None:
        """Fills `logits` [tokens, vocabulary], which is the caller's."""
        ops.scale(weights.linear("head", self.final_norm(hidden, weights), logits), self.logit_scale)

    def needs(self, layers: range, logits: bool = True) -> ModelNeeds:
        """Without `logits`, the head is read only by the row."""

        def scratch(tokens: int) -> int:  # the tokens whose logits are wanted, and their norm
            return ops.activation_bytes(tokens, self.hidden_size) + ops.matmul_bytes(
                tokens, self.hidden_size, self.hidden_size
            )

        shape = self.vocab_size, self.hidden_size
        embedding, head = MatrixSpec(_EMBEDDING, *shape), MatrixSpec(_HEAD, *shape, optional=True)
        if self._tied:  # either may be the one that is stored
            embedding, head = embedding._replace(fallback=(head,)), head._replace(fallback=(embedding,))
        head_needs = self.final_norm.needs | BlockNeeds(linears={"head": (head,)} if logits else {}, scratch=(scratch,))
        return ModelNeeds(
            self.hidden_size,
            embedding if layers.start == 0 else None,
            tuple(self.layers[index].needs for index in layers),
            *((head_needs, head) if layers.stop == len(self.layers) else (None, None)),
        )
