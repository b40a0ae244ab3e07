"""The parts of an encoder such as BERT, which sees each text whole and keeps no state."""

from collections.abc import Sequence

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.layers.embedding import TokenEmbedding
from tightfit.layers.interfaces import EmbeddingContext, ForwardContext, Norm, scratch_needs
from tightfit.layers.residual import ResidualBranch
from tightfit.memory.embedding import EmbeddingTable
from tightfit.memory.layer_needs import BlockNeeds, MatrixSpec
from tightfit.memory.layer_weights import LayerWeights

MAX_HEAD_DIM = 128


class BidirectionalAttention:
    """Multi-head attention in which each token sees all of its own text. Each segment of a batch is one whole text."""

    def __init__(self, config: Config, *, qkv_modules: Sequence[str], out_module: str) -> None:
        self._width = width = config.integer("hidden_size")
        self._heads = config.integer("num_attention_heads")
        if width % self._heads or width // self._heads > MAX_HEAD_DIM:
            raise config.unsupported(
                "num_attention_heads", f"It must divide hidden_size, into heads of at most {MAX_HEAD_DIM}."
            )
        qkv = tuple(MatrixSpec(module, width, width, bias=True) for module in qkv_modules)
        self.needs = BlockNeeds(linears={"qkv": qkv, "out": (MatrixSpec(out_module, width, width, bias=True),)})
        self.needs |= scratch_needs(width, activation_widths=(3 * width, width), widest_matmul_input=width)

    def __call__(self, x: ops.Activation, forward_context: ForwardContext, weights: LayerWeights) -> ops.Activation:
        qkv = weights.linear("qkv", x)
        queries, keys, values = (ops.columns(qkv, part * self._width, self._width) for part in range(3))
        scale = (self._width // self._heads) ** -0.5
        attended = ops.attend_all(
            queries, keys, values, heads=self._heads, scale=scale, lengths=forward_context.segment_lengths
        )
        return weights.linear("out", attended)


class EncoderEmbedding(TokenEmbedding):
    """Adds two learned rows to each token's embedding: that of the first token type, and that of its position.

    With a `padding_id`, positions are counted as RoBERTa does: from `padding_id + 1`, and without the padding tokens,
    which take the row `padding_id`.
    """

    def __init__(self, config: Config, module: str, *, padding_id: int | None = None) -> None:
        super().__init__(config, f"{module}.word_embeddings")
        width = self.matrix.columns
        positions = config.integer("max_position_embeddings")
        self.tables = {
            "token_types": MatrixSpec(f"{module}.token_type_embeddings", config.integer("type_vocab_size"), width),
            "positions": MatrixSpec(f"{module}.position_embeddings", positions, width),
        }
        self.max_context = positions if padding_id is None else positions - padding_id - 1
        self._padding_id = padding_id

    def __call__(self, context: EmbeddingContext, table: EmbeddingTable) -> None:
        super().__call__(context, table)
        hidden = context.hidden
        token_type = ops.start(hidden.backend, hidden.width, decode=[False])
        table.extra["token_types"].leading_rows(token_type)
        ops.add(hidden, token_type)

        rows = self._position_rows(context)
        decode = [False] * (max(rows) + 1)
        positions = ops.start(hidden.backend, hidden.width, decode)
        table.extra["positions"].leading_rows(positions)
        ops.add(hidden, ops.select(positions, rows, decode))

    def _position_rows(self, context: EmbeddingContext) -> Sequence[int]:
        if self._padding_id is None:
            return context.positions
        rows = []
        row = self._padding_id
        for token_id, position in zip(context.token_ids, context.positions, strict=True):
            if position == 0:
                row = self._padding_id
            if token_id == self._padding_id:
                rows.append(self._padding_id)
            else:
                row += 1
                rows.append(row)
        return rows


def norm_step(norm: Norm) -> ResidualBranch:
    """Returns the step that only norms the hidden states, as an encoder does with its embeddings."""

    def run(forward_context: ForwardContext, weights: LayerWeights) -> None:
        norm.in_place(forward_context.hidden, weights)

    return ResidualBranch(norm.needs, run)
