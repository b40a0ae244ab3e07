"""Qwen4's n-gram embeddings: huge hashed tables that stay on disk, and the branch that adds their rows."""

from collections.abc import Iterator, Sequence
from itertools import count, islice
from math import isqrt

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.errors import CheckpointError
from tightfit.kv.state_specs import RecurrentSpec
from tightfit.layers.embedding import TokenEmbedding
from tightfit.layers.interfaces import Carried, EmbeddingContext, ForwardContext
from tightfit.layers.residual import ResidualBranch, with_scratch
from tightfit.layers.residual_streams import ResidualStreams, stream_norm
from tightfit.memory.embedding import EmbeddingTable
from tightfit.memory.layer_needs import BlockNeeds, MatrixSpec, VectorSpec
from tightfit.memory.layer_weights import LayerWeights
from tightfit.sizes import round_up

_MAX_NGRAM = 8
_MAX_HEADS_PER_NGRAM = 64
_MAX_HEAD_ROWS = 1 << 31
_MAX_SHARDS = 4096


class NgramEmbedding(TokenEmbedding):
    """The token embedding, and for each of `layers` the rows of the n-grams that end at each token.

    Each n-gram, from two tokens up, is hashed by several heads. A head has a prime number of rows in its layer's table.
    The heads' rows lie side by side in the carried columns, from `first_column` on.
    """

    def __init__(self, config: Config, layers: Sequence[int], *, first_column: int) -> None:
        super().__init__(config)
        ngram_size = read_ngram_size(config)
        self.lookback = ngram_size - 1
        heads = self.lookback * config.integer("heads_per_ngram", 8, most=_MAX_HEADS_PER_NGRAM)
        width = config.integer("ple_embed_dim", config.integer("hidden_size"))
        if width % heads:
            raise config.unsupported("ple_embed_dim", f"It must be a multiple of the {heads} n-gram heads.")
        end_ids = config.list_of("eos_token_id", int)
        if not end_ids:
            raise CheckpointError(f"{config.name} has no eos_token_id, which n-grams need to tell texts apart.")
        self._end_id = end_ids[0]
        self.carried_width = len(layers) * width
        self.columns = {layer: Carried(first_column + number * width, width) for number, layer in enumerate(layers)}
        """By layer."""

        head_sizes = _primes_from(config.integer("ngram_vocab_size_base", 20_000_000, most=_MAX_HEAD_ROWS))
        multiple = config.integer("make_ngram_vocab_size_divisible_by", 128)
        shards = config.integer("split_ngram_parts", 512, most=_MAX_SHARDS)
        hash_lengths = {"layer_multipliers": ngram_size, "ngram_heads_vocab_sizes": heads, "ngram_heads_offsets": heads}
        tables = {}
        for layer in layers:
            module = f"model.layers.{layer}.ple.ple_embedding"
            rows = round_up(sum(islice(head_sizes, heads)), multiple)
            tables[f"{layer}.rows"] = _sharded(MatrixSpec(f"{module}.ngram_embedding", rows, width // heads), shards)
            for name, length in hash_lengths.items():
                tables[f"{layer}.{name}"] = MatrixSpec(f"{module}.{name}", rows=1, columns=length, integers=True)
        self.tables = tables

    def __call__(self, context: EmbeddingContext, table: EmbeddingTable) -> None:
        super().__call__(context, table)
        for layer, columns in self.columns.items():
            sizes = table.extra[f"{layer}.ngram_heads_vocab_sizes"]
            if min(sizes.first_integers) < 1:
                raise CheckpointError(f"{sizes.name} has {min(sizes.first_integers)}, but each head needs rows.")
            rows = ops.ngram_rows(
                context.token_ids,
                context.preceding_ids,
                multipliers=table.extra[f"{layer}.layer_multipliers"].first_integers,
                sizes=sizes.first_integers,
                offsets=table.extra[f"{layer}.ngram_heads_offsets"].first_integers,
                eos=self._end_id,
            )
            table.extra[f"{layer}.rows"].rows(rows, columns.of(context))


def ngram_branch(config: Config, layer: int, streams: ResidualStreams, embeddings: Carried) -> ResidualBranch:
    """Returns the branch that adds a value made from the n-grams' `embeddings` to each stream.

    A stream takes as much of it as it agrees with a key that is made from them too. A convolution over the tokens
    before adds more.
    """
    module = f"model.layers.{layer}.ple"
    hidden_size = streams.hidden_size
    key_norm = stream_norm(config, f"{module}.norm_key", streams)
    query_norm = stream_norm(config, f"{module}.norm_query", streams)
    conv_norm = stream_norm(config, f"{module}.norm_conv", streams)
    taps = config.integer("ple_conv_kernel_size", 4, most=ops.MAX_TAPS)
    convolution = ops.Convolution(streams.width, taps, read_ngram_size(config))
    key = MatrixSpec(f"{module}.key_proj", streams.width, embeddings.width)
    value = MatrixSpec(f"{module}.value_proj", hidden_size, embeddings.width)
    needs = BlockNeeds(
        linears={"ngram": (key, value)},
        vectors={"ngram_conv": VectorSpec(f"{module}.conv1d.weight", (streams.width, 1, taps))},
        states={"ngram_conv": RecurrentSpec(convolution.state_bytes)},
    )
    needs |= key_norm.needs | query_norm.needs | conv_norm.needs

    def run(forward_context: ForwardContext, weights: LayerWeights) -> None:
        residual = streams.columns.of(forward_context)
        projected = weights.linear("ngram", embeddings.of(forward_context))
        keys = key_norm.in_place(ops.columns(projected, 0, streams.width), weights)
        gates = ops.dot_streams(keys, query_norm(residual, weights), streams.count, hidden_size**-0.5)
        ops.activate(ops.activate(gates, ops.GateKind.signed_sqrt), ops.GateKind.sigmoid)

        values = ops.concatenate([ops.columns(projected, streams.width, hidden_size)] * streams.count)
        ops.multiply(values, gates)
        ops.accumulate(residual, values)
        recurrence = ops.ConvolutionOp(conv_norm.in_place(values, weights), convolution, weights.vector("ngram_conv"))
        ops.add(residual, forward_context.states.run_recurrence(weights.state("ngram_conv"), recurrence))

    widths = (streams.width + hidden_size, streams.width, streams.count, streams.width)
    return ResidualBranch(with_scratch(needs, widths, widest_matmul_input=embeddings.width), run)


def read_ngram_size(config: Config) -> int:
    return config.integer("ngram_size", 3, least=2, most=_MAX_NGRAM)


def _sharded(table: MatrixSpec, shards: int) -> MatrixSpec:
    """Returns the table with the other way to store it: as `shards` matrices, of which the last may be shorter."""
    shard_rows = -(-table.rows // shards)
    parts = (
        MatrixSpec(f"{table.module}.shard_{number}", min(shard_rows, table.rows - first), table.columns)
        for number, first in enumerate(range(0, table.rows, shard_rows))
    )
    return table._replace(fallback=tuple(parts))


def _primes_from(least: int) -> Iterator[int]:
    for number in count(max(least, 2)):
        if all(number % divisor for divisor in range(2, isqrt(number) + 1)):
            yield number
