"""A decoder: an embedding, layers of residual branches, a final norm and a language-model head."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import Any

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.layers.embedding import TokenEmbedding
from tightfit.layers.interfaces import Block, Carried, EmbeddingContext, ForwardContext, Norm
from tightfit.layers.norm import RmsNorm
from tightfit.layers.residual import ResidualBranch, join, pre_norm
from tightfit.layers.rope import read_max_context
from tightfit.memory.embedding import EmbeddingTable
from tightfit.memory.layer_needs import BlockNeeds, MatrixSpec, ModelNeeds
from tightfit.memory.layer_weights import LayerWeights

ATTENTION_TYPES = ("full_attention", "sliding_attention")

_HEAD_MODULE = "lm_head"
_MAX_LAYERS = 1024


def hidden_norm(config: Config, name: str, *, plus_one: bool = False) -> RmsNorm:
    """Returns the norm over the hidden size that the checkpoint stores as `model.{name}`."""
    return RmsNorm(f"model.{name}", config.integer("hidden_size"), config.number("rms_norm_eps"), plus_one=plus_one)


def count_layers(config: Config) -> int:
    return config.integer("num_hidden_layers", most=_MAX_LAYERS)


def read_per_layer(config: Config, key: str, allowed: Sequence[Any]) -> list[Any]:
    """Returns the list `key`, which has one of the `allowed` values for each layer. It is empty if it is absent."""
    num_layers = count_layers(config)
    values = config.list_of(key, type(allowed[0]))
    if values and (len(values) != num_layers or not set(values) <= set(allowed)):
        raise config.unsupported(key, f"Each of the {num_layers} layers must be {' or '.join(map(str, allowed))}.")
    return values


class DecoderLayer:
    """A layer: residual branches that run in turn. They share one `LayerWeights`, so their weights' names differ."""

    def __init__(self, *branches: ResidualBranch) -> None:
        self.branches: list[ResidualBranch] = []
        """Each has a matrix: a step without one is joined to its neighbour, since it is not worth running alone."""
        for branch in branches:
            if self.branches and not (branch.needs.linears and self.branches[-1].needs.linears):
                self.branches[-1] = join(self.branches[-1], branch)
            else:
                self.branches.append(branch)
        self.needs = reduce(or_, (branch.needs for branch in branches))
        self._experts_branch = next((branch for branch in self.branches if branch.predict_experts), None)

    def run(
        self, forward_context: ForwardContext, weights: LayerWeights, prefetch: Callable[[], None] | None = None
    ) -> None:
        """Runs the branches. It calls `prefetch` before the one that has experts, or else before the last."""
        prefetch_before = self._experts_branch or self.branches[-1]
        for branch in self.branches:
            if prefetch and branch is prefetch_before:
                prefetch()
            branch.run(forward_context, weights)

    def predict_experts(self, forward_context: ForwardContext, weights: LayerWeights) -> list[int]:
        """Returns the experts that this layer would pick for the hidden states as they are now, the likeliest first.

        The runner calls this a layer early, to prefetch them. A dense layer returns none.
        """
        predict = self._experts_branch.predict_experts if self._experts_branch else None
        return predict(forward_context, weights) if predict else []


def transformer_layer(
    config: Config,
    index: int,
    attention: Block,
    mlp: Block,
    *,
    residual_scale: float = 1.0,
    plus_one: bool = False,
    mlp_norm_name: str = "post_attention_layernorm",
) -> DecoderLayer:
    """Returns the usual pre-norm layer: an attention branch, and then an MLP branch.

    Args:
        residual_scale: Multiplies each branch's output before it is added to the hidden states.
        plus_one: The two norms scale by 1 + weight.
        mlp_norm_name: The checkpoint's name for the norm before the MLP.
    """
    attention_norm = hidden_norm(config, f"layers.{index}.input_layernorm", plus_one=plus_one)
    mlp_norm = hidden_norm(config, f"layers.{index}.{mlp_norm_name}", plus_one=plus_one)
    return DecoderLayer(
        pre_norm(attention_norm, attention, scale=residual_scale), pre_norm(mlp_norm, mlp, scale=residual_scale)
    )


class DecoderModel:
    """The structure of a model. It holds no weights and no loop: a runner steps through its `layers`.

    Args:
        make_layer: Builds the layer that has a given index.
        embedding: The default is `model.embed_tokens`, unscaled.
        final_norm: The default is the RMSNorm `model.norm`.
        logit_scale: Multiplies the logits.
        logit_cap: Then squashes them to this magnitude with a tanh, unless it is 0.
        layer_types: The values that the config's `layer_types` may have in this family.
        carried_width: The columns that each token takes from layer to layer beside its hidden state. They hold whatever
            the embedding or a layer leaves for a later layer.
        selection_columns: Those of them in which an indexer leaves the numbers of the tokens that it chose.
        max_context: The default is what the config's RoPE allows.
        is_encoder: Each token sees its whole text, so a text must run in one batch, and the model generates nothing.
    """

    def __init__(
        self,
        config: Config,
        make_layer: Callable[[int], DecoderLayer],
        *,
        embedding: TokenEmbedding | None = None,
        final_norm: Norm | None = None,
        logit_scale: float = 1.0,
        logit_cap: float = 0,
        layer_types: Sequence[str] = ATTENTION_TYPES,
        carried_width: int = 0,
        selection_columns: Carried | None = None,
        max_context: int | None = None,
        is_encoder: bool = False,
    ) -> None:
        read_per_layer(config, "layer_types", layer_types)
        self.config = config
        """The text model's settings, with the family's defaults and in the spellings that the blocks read."""
        self.hidden_size = config.integer("hidden_size")
        self.carried_width = carried_width
        self.selection_columns = selection_columns
        self.state_width = self.hidden_size + carried_width
        """The floats that pass between two layers for each token."""
        self.vocab_size = config.integer("vocab_size")
        self.max_context = max_context or read_max_context(config)
        self.embedding = embedding or TokenEmbedding(config)
        self.layers = [make_layer(index) for index in range(count_layers(config))]
        self.is_encoder = is_encoder
        self.is_moe = any(layer.needs.experts for layer in self.layers)
        self.final_norm = final_norm or hidden_norm(config, "norm")
        self.logit_scale = logit_scale
        self.logit_cap = logit_cap
        self._tied_embeddings = config.flag("tie_word_embeddings")

    def embed(self, context: EmbeddingContext, table: EmbeddingTable) -> None:
        """Writes the embeddings of a batch's tokens into its hidden states and its carried columns."""
        self.embedding(context, table)

    def compute_logits(self, hidden: ops.Activation, weights: LayerWeights, logits: Any) -> None:
        """Applies the final norm and the head, and fills the caller's array `logits`, [tokens, vocab_size]."""
        self.apply_head(self.final_norm(hidden, weights), weights, logits)

    def apply_head(self, normed: ops.Activation, weights: LayerWeights, logits: Any) -> None:
        """Does the part of `compute_logits` that follows the final norm."""
        out = weights.linear("head", normed, logits)
        ops.scale(out, self.logit_scale)
        if self.logit_cap:
            ops.soft_cap(out, self.logit_cap)

    def needs(self, layers: range, logits: bool = True) -> ModelNeeds:
        """Returns what a range of layers needs: with the embedding if it is the first, and the head if it is the last.

        Without `logits`, the head is not loaded as a matrix, and only single rows of it can be read.
        """
        embedding = self.embedding.matrix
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
            carried_width=self.carried_width,
            tables=self.embedding.tables if is_first else {},
        )

    def _head_scratch_bytes(self, tokens: int) -> int:
        """Returns the scratch for a copy of the tokens whose logits are wanted, and for their norm."""
        selected = ops.activation_bytes(tokens, self.hidden_size)
        return selected + ops.matmul_bytes(tokens, self.hidden_size, self.hidden_size)
