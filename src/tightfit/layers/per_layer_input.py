"""The per-layer inputs of the small Gemma 4 models: a second, narrow embedding of each token for each layer."""

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.layers.embedding import TokenEmbedding
from tightfit.layers.interfaces import Carried, EmbeddingContext, ForwardContext
from tightfit.layers.norm import RmsNorm
from tightfit.layers.residual import ResidualBranch, with_scratch
from tightfit.memory.embedding import EmbeddingTable
from tightfit.memory.layer_needs import BlockNeeds, MatrixSpec
from tightfit.memory.layer_weights import LayerWeights


class PerLayerEmbedding(TokenEmbedding):
    """Gemma's scaled token embedding, and `width` more columns for each layer, which are the first carried ones."""

    def __init__(self, config: Config, *, layers: int, width: int) -> None:
        self._hidden_size = config.integer("hidden_size")
        super().__init__(config, scale=self._hidden_size**0.5)
        self._width = width
        self._eps = config.number("rms_norm_eps")
        self.columns = Carried(first=0, width=layers * width)
        rows = config.integer("vocab_size_per_layer_input", 262144, least=self.matrix.rows)
        self.tables = {"per_layer": MatrixSpec("model.embed_tokens_per_layer", rows, self.columns.width)}

    def __call__(self, context: EmbeddingContext, table: EmbeddingTable) -> None:
        super().__call__(context, table)
        inputs = self.columns.of(context)
        table.extra["per_layer"].rows(context.token_ids, inputs)
        ops.scale(inputs, self._width**0.5)

    def projection_branch(self) -> ResidualBranch:
        """Returns the branch before the first layer, which blends a projection of the embedding into the inputs."""
        matrix = MatrixSpec("model.per_layer_model_projection", self.columns.width, self._hidden_size)
        norm = RmsNorm("model.per_layer_projection_norm", self._width, self._eps)

        def run(forward_context: ForwardContext, weights: LayerWeights) -> None:
            projected = weights.linear("per_layer_inputs", forward_context.hidden)
            ops.scale(projected, self._hidden_size**-0.5)
            inputs = self.columns.of(forward_context)
            ops.add(inputs, norm.in_place(projected, weights))
            ops.scale(inputs, 2**-0.5)

        needs = BlockNeeds(linears={"per_layer_inputs": (matrix,)}) | norm.needs
        return ResidualBranch(with_scratch(needs, (matrix.rows,), widest_matmul_input=matrix.columns), run)

    def input_branch(self, layer: int, act_fn: ops.GateKind) -> ResidualBranch:
        """Returns the branch that gates a layer's input by the hidden states, and adds its projection to them."""
        module = f"model.layers.{layer}"
        layer_input = Carried(layer * self._width, self._width)
        gate = MatrixSpec(f"{module}.per_layer_input_gate", self._width, self._hidden_size)
        out = MatrixSpec(f"{module}.per_layer_projection", self._hidden_size, self._width)
        norm = RmsNorm(f"{module}.post_per_layer_input_norm", self._hidden_size, self._eps)

        def run(forward_context: ForwardContext, weights: LayerWeights) -> None:
            gated = ops.activate(weights.linear("per_layer_gate", forward_context.hidden), act_fn)
            ops.multiply(gated, layer_input.of(forward_context))
            ops.add(forward_context.hidden, norm.in_place(weights.linear("per_layer_out", gated), weights))

        needs = BlockNeeds(linears={"per_layer_gate": (gate,), "per_layer_out": (out,)}) | norm.needs
        widths = (self._width, self._hidden_size)
        return ResidualBranch(with_scratch(needs, widths, widest_matmul_input=max(widths)), run)
