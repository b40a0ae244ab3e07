"""DeepSeek-V4's hash routing, in which a table gives each token id its experts."""

from collections.abc import Sequence

from tightfit.checkpoint.config import Config
from tightfit.layers.embedding import TokenEmbedding
from tightfit.layers.interfaces import Carried, EmbeddingContext
from tightfit.memory.embedding import EmbeddingTable
from tightfit.memory.layer_needs import MatrixSpec


class HashRoutingEmbedding(TokenEmbedding):
    """The token embedding, and each token's experts in each of `layers`, as carried columns from `first_column` on."""

    def __init__(self, config: Config, layers: Sequence[int], *, first_column: int) -> None:
        super().__init__(config)
        self._num_experts = config.integer("n_routed_experts")
        top_k = config.integer("num_experts_per_tok", most=self._num_experts)
        self.carried_width = len(layers) * top_k
        self.columns = {layer: Carried(first_column + number * top_k, top_k) for number, layer in enumerate(layers)}
        """By layer."""
        self.tables = {
            str(layer): MatrixSpec(f"model.layers.{layer}.ffn.gate.tid2eid", self.matrix.rows, top_k, integers=True)
            for layer in layers
        }

    def __call__(self, context: EmbeddingContext, table: EmbeddingTable) -> None:
        super().__call__(context, table)
        for layer, columns in self.columns.items():
            table.extra[str(layer)].indices(context.token_ids, columns.of(context), below=self._num_experts)
