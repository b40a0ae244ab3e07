"""The embedding, which is the only part of a model that sees token ids."""

from collections.abc import Mapping

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.layers.interfaces import EmbeddingContext
from tightfit.memory.embedding import EmbeddingTable
from tightfit.memory.layer_needs import MatrixSpec


class TokenEmbedding:
    """Looks up each token's row of the checkpoint's `module`, and multiplies it by `scale`.

    A subclass may read other `tables` too, and leave their rows in the carried columns for the layers that need them.
    """

    lookback = 0
    """How many of the ids before a token it needs."""

    def __init__(self, config: Config, module: str = "model.embed_tokens", *, scale: float = 1.0) -> None:
        self.matrix = MatrixSpec(module, config.integer("vocab_size"), config.integer("hidden_size"))
        self.tables: Mapping[str, MatrixSpec] = {}
        """Other tables, which stay on disk and are read by the row."""
        self._scale = scale

    def __call__(self, context: EmbeddingContext, table: EmbeddingTable) -> None:
        table.rows(context.token_ids, context.hidden)
        ops.scale(context.hidden, self._scale)
