"""A decoder-only transformer: an embedding, pre-norm residual layers, a final norm and a language-model head."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.layers.interfaces import AttentionBlock, ForwardContext, MlpBlock
from tightfit.layers.moe import MoeBlock
from tightfit.layers.norm import RmsNorm
from tightfit.layers.rope import read_max_context
from tightfit.memory.embedding import EmbeddingTable
from tightfit.memory.layer_needs import BlockNeeds, MatrixSpec, ModelNeeds
from tightfit.memory.layer_weights import LayerWeights

_EMBEDDING_MODULE = "model.embed_tokens"
_HEAD_MODULE = "lm_head"
_MAX_LAYERS = 1024


def hidden_norm(config: Config, name: str, *, plus_one: bool = False) -> RmsNorm:
    """Returns the norm over the hidden size that the checkpoint stores as `model.{name}`."""
    return RmsNorm(f"model.{name}", config.integer("hidden_size"), config.number("rms_norm_eps"), plus_one=plus_one)


class ResidualBranch(NamedTuple):
    """Half of a layer: a norm, a block, and the addition to the hidden states. It can be loaded and run alone."""

    needs: BlockNeeds
    run: Callable[[ForwardContext, LayerWeights], None]


class DecoderLayer:
    """A pre-norm transformer layer: an attention branch, and then an MLP branch.

    Args:
        residual_scale: Multiplies each branch's output before it is added to the hidden states.
        plus_one: The two norms scale by 1 + weight.
        mlp_norm_name: The checkpoint's name for the norm before the MLP.
    """

    def __init__(
        self,
        config: Config,
        index: int,
        attention: AttentionBlock,
        mlp: MlpBlock,
        *,
        residual_scale: float = 1.0,
        plus_one: bool = False,
        mlp_norm_name: str = "post_attention_layernorm",
    ) -> None:
        self.attention_norm = hidden_norm(config, f"layers.{index}.input_layernorm", plus_one=plus_one)
        self.attention = attention
        self.mlp_norm = hidden_norm(config, f"layers.{index}.{mlp_norm_name}", plus_one=plus_one)
        self.mlp = mlp
        self._residual_scale = residual_scale

        attention_branch = ResidualBranch(self.attention_norm.needs | attention.needs, self.run_attention)
        mlp_branch = ResidualBranch(self.mlp_norm.needs | mlp.needs, self.run_mlp)
        self.branches = (attention_branch, mlp_branch)
        self.needs = attention_branch.needs | mlp_branch.needs

    def run_attention(self, forward_context: ForwardContext, weights: LayerWeights) -> None:
        """Adds the attention branch's output to the hidden states."""
        hidden = forward_context.hidden
        normed = self.attention_norm(hidden, weights)
        ops.add(hidden, self.attention(normed, forward_context, weights), self._residual_scale)

    def run_mlp(self, forward_context: ForwardContext, weights: LayerWeights) -> None:
        """Adds the MLP branch's output to the hidden states."""
        hidden = forward_context.hidden
        normed = self.mlp_norm(hidden, weights)
        ops.add(hidden, self.mlp(normed, weights), self._residual_scale)

    def predict_experts(self, forward_context: ForwardContext, weights: LayerWeights) -> list[int]:
        """Returns the experts that this layer would pick for the hidden states as they are now, the likeliest first.

        The runner calls this a layer early, to prefetch them. A dense layer returns none.
        """
        if not isinstance(self.mlp, MoeBlock):
            return []
        hidden = forward_context.hidden
        experts = self.mlp.rank_experts(self.mlp_norm(hidden, weights), weights)
        ops.pop(hidden)
        return experts


class DecoderModel:
    """The structure of a decoder-only model. It holds no weights and no loop: a runner steps through its `layers`.

    Args:
        make_layer: Builds the layer that has a given index.
        embedding_scale: Multiplies the embeddings.
        logit_scale: Multiplies the logits.
        plus_one: The final norm scales by 1 + weight.
        layer_types: The values that the config's `layer_types` may have in this family.
    """

    def __init__(
        self,
        config: Config,
        make_layer: Callable[[int], DecoderLayer],
        *,
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
        plus_one: bool = False,
        layer_types: Sequence[str] = ("full_attention", "sliding_attention"),
    ) -> None:
        num_layers = config.integer("num_hidden_layers", most=_MAX_LAYERS)
        listed_types = config.list_of("layer_types", str)
        if listed_types and (len(listed_types) != num_layers or not set(listed_types) <= set(layer_types)):
            allowed = " or ".join(layer_types)
            raise config.unsupported("layer_types", f"Each of the {num_layers} layers must be {allowed}.")
        self.hidden_size = config.integer("hidden_size")
        self.vocab_size = config.integer("vocab_size")
        self.max_context = read_max_context(config)
        self.layers = [make_layer(index) for index in range(num_layers)]
        self.is_moe = any(layer.needs.experts for layer in self.layers)
        self.final_norm = hidden_norm(config, "norm", plus_one=plus_one)
        self.logit_scale = logit_scale
        self._embedding_scale = embedding_scale
        self._tied_embeddings = config.flag("tie_word_embeddings")

    def embed(self, ids: Sequence[int], hidden: ops.Activation, table: EmbeddingTable) -> None:
        """Writes the embeddings of the token `ids` into `hidden`."""
        table.rows(ids, hidden)
        ops.scale(hidden, self._embedding_scale)

    def compute_logits(self, hidden: ops.Activation, weights: LayerWeights, logits: Any) -> None:
        """Applies the final norm and the head, and fills the caller's array `logits`, [tokens, vocab_size]."""
        normed = self.final_norm(hidden, weights)
        ops.scale(weights.linear("head", normed, logits), self.logit_scale)

    def needs(self, layers: range, logits: bool = True) -> ModelNeeds:
        """Returns what a range of layers needs: with the embedding if it is the first, and the head if it is the last.

        Without `logits`, the head is not loaded as a matrix, and only single rows of it can be read.
        """
        embedding = MatrixSpec(_EMBEDDING_MODULE, self.vocab_size, self.hidden_size)
        lm_head = MatrixSpec(_HEAD_MODULE, self.vocab_size, self.hidden_size, optional=True)
        if self._tied_embeddings:  # the checkpoint may store either one
            embedding, lm_head = embedding._replace(fallback=(lm_head,)), lm_head._replace(fallback=(embedding,))
        head_linears = {"head": (lm_head,)} if logits else {}
        head_needs = self.final_norm.needs | BlockNeeds(linears=head_linears, scratch=(self._head_scratch_bytes,))

        is_first = layers.start == 0
        is_last = layers.stop == len(self.layers)
        return ModelNeeds(
            self.hidden_size,
            embedding=embedding if is_first else None,
            layers=tuple(self.layers[index].needs for index in layers),
            head=head_needs if is_last else None,
            head_rows=lm_head if is_last else None,
        )

    def _head_scratch_bytes(self, tokens: int) -> int:
        """Returns the scratch for a copy of the tokens whose logits are wanted, and for their norm."""
        selected = ops.activation_bytes(tokens, self.hidden_size)
        return selected + ops.matmul_bytes(tokens, self.hidden_size, self.hidden_size)
