"""A decoder-only transformer: an embedding, pre-norm residual layers, and a head."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.memory.embedding import EmbeddingTable
from tightfit.memory.needs import BlockNeeds, Matrix, Needs
from tightfit.memory.weights import LayerWeights
from tightfit.models.block import FeedForward, Flow, Mixer, RmsNorm
from tightfit.models.mlp import MixtureOfExperts
from tightfit.models.rope import longest_context

_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"
_MOST_LAYERS = 1024


def hidden_norm(config: Config, name: str, plus_one: bool = False) -> RmsNorm:
    return RmsNorm(f"model.{name}", config.count("hidden_size"), config.number("rms_norm_eps"), plus_one)


class Branch(NamedTuple):
    """Half of a layer, which can run alone."""

    needs: BlockNeeds
    run: Callable[[Flow, LayerWeights], None]


class Layer:
    def __init__(
        self,
        config: Config,
        index: int,
        mixer: Mixer,
        mlp: FeedForward,
        branch_scale: float = 1.0,
        *,
        plus_one: bool = False,
        mlp_norm: str = "post_attention_layernorm",
    ) -> None:
        self.mixer_norm, self.mixer = hidden_norm(config, f"layers.{index}.input_layernorm", plus_one), mixer
        self.mlp_norm, self.mlp = hidden_norm(config, f"layers.{index}.{mlp_norm}", plus_one), mlp
        self.branch_scale = branch_scale
        self.branches = (
            Branch(self.mixer_norm.needs | mixer.needs, self.mix),
            Branch(self.mlp_norm.needs | mlp.needs, self.feed),
        )
        self.needs = self.branches[0].needs | self.branches[1].needs

    def mix(self, flow: Flow, weights: LayerWeights) -> None:
        ops.add(flow.hidden, self.mixer(self.mixer_norm(flow.hidden, weights), flow, weights), self.branch_scale)

    def feed(self, flow: Flow, weights: LayerWeights) -> None:
        ops.add(flow.hidden, self.mlp(self.mlp_norm(flow.hidden, weights), weights), self.branch_scale)

    def route(self, flow: Flow, weights: LayerWeights) -> list[int]:
        """The experts that the states would go to as they are now, the likeliest first."""
        mlp = self.mlp
        if not isinstance(mlp, MixtureOfExperts):
            return []
        likely = mlp.route(self.mlp_norm(flow.hidden, weights), weights).ranked()
        ops.pop(flow.hidden)
        return likely


class Network:
    def __init__(
        self,
        config: Config,
        layer: Callable[[int], Layer],
        *,
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
        plus_one: bool = False,
        layer_types: Sequence[str] = ("full_attention", "sliding_attention"),
    ) -> None:
        """`layer_types` are those that the config may list."""
        count = config.count("num_hidden_layers", most=_MOST_LAYERS)
        listed = config.several("layer_types", str)
        if listed and (len(listed) != count or not set(listed) <= set(layer_types)):
            raise config.unsupported("layer_types", f"Each of the {count} layers must be {' or '.join(layer_types)}.")
        self.width, self.vocabulary = config.count("hidden_size"), config.count("vocab_size")
        self.longest_context = longest_context(config)
        self.layers = [layer(index) for index in range(count)]
        self.routed = any(layer.needs.experts for layer in self.layers)
        self.final_norm = hidden_norm(config, "norm", plus_one)
        self._embedding_scale, self.logit_scale = embedding_scale, logit_scale
        self._tied = config.flag("tie_word_embeddings")

    def embed(self, ids: Sequence[int], hidden: ops.Activation, table: EmbeddingTable) -> None:
        table.rows(ids, hidden)
        ops.scale(hidden, self._embedding_scale)

    def head(self, hidden: ops.Activation, weights: LayerWeights, logits: Any) -> None:
        """Fills `logits` [tokens, vocabulary], which is the caller's."""
        ops.scale(weights.linear("head", self.final_norm(hidden, weights), logits), self.logit_scale)

    def needs(self, layers: range, logits: bool = True) -> Needs:
        """Without `logits`, the head is read only by the row."""

        def scratch(tokens: int) -> int:  # the tokens whose logits are wanted, and their norm
            return ops.activation_bytes(tokens, self.width) + ops.product_bytes(tokens, self.width, self.width)

        shape = self.vocabulary, self.width
        embedding, head = Matrix(_EMBEDDING, *shape), Matrix(_HEAD, *shape, optional=True)
        if self._tied:  # either may be the one that is stored
            embedding, head = embedding._replace(otherwise=(head,)), head._replace(otherwise=(embedding,))
        head_needs = self.final_norm.needs | BlockNeeds(linears={"head": (head,)} if logits else {}, scratch=(scratch,))
        return Needs(
            self.width,
            embedding if layers.start == 0 else None,
            tuple(self.layers[index].needs for index in layers),
            *((head_needs, head) if layers.stop == len(self.layers) else (None, None)),
        )
