"""Qwen4: Qwen3.5 with gated residual streams in place of its norms, and an indexer in its attention layers."""

from collections.abc import Callable

from tightfit.checkpoint.config import Config
from tightfit.layers.attention import is_full_attention
from tightfit.layers.delta_net import GatedDeltaNet
from tightfit.layers.indexer import MeanPoolIndexer
from tightfit.layers.interfaces import Block
from tightfit.layers.mlp import Mlp
from tightfit.layers.ngram_embedding import NgramEmbedding, ngram_branch
from tightfit.layers.norm import NoNorm
from tightfit.layers.residual_streams import MAX_STREAMS, GatedResidual, ResidualStreams
from tightfit.models import qwen3_5
from tightfit.models.decoder import DecoderLayer, DecoderModel, count_layers
from tightfit.models.spellings import with_current_layer_types

_INDEXED = "indexed_attention"
_DEFAULTS = qwen3_5.DEFAULTS | {
    "num_key_value_heads": 2,
    "partial_rotary_factor": 1.0,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}


def build(config: Config) -> DecoderModel:
    return build_with_mlp(config.with_defaults(indexer_n_heads=16), lambda index: Mlp(config, index))


def build_with_mlp(config: Config, mlp: Callable[[int], Block], ngram_layers: tuple[int, ...] = ()) -> DecoderModel:
    """Builds Qwen4 with the MLP block that `mlp` returns for each layer's index, and n-grams in `ngram_layers`."""
    config = with_current_layer_types(config.with_defaults(**_DEFAULTS), full_attention=_INDEXED)
    config.require(hidden_act="silu", attn_output_gate=True, sliding_window=None)
    output_gate = config.text("output_gate_type", "silu")
    if output_gate not in ("silu", "swish", "sigmoid"):
        raise config.unsupported("output_gate_type", "It must be silu or sigmoid.")
    streams = ResidualStreams(config.integer("hidden_size"), config.integer("hc_count", 4, least=2, most=MAX_STREAMS))
    head = GatedResidual(config, "model.hyper_connection_mixer", streams, head=True)
    ngrams = NgramEmbedding(config, ngram_layers, first_column=streams.width) if ngram_layers else None

    def attention(index: int) -> Block:
        if not is_full_attention(config, index, period=4, period_key="full_attention_interval"):
            return GatedDeltaNet(config, index, sigmoid_gate=output_gate == "sigmoid")
        indexer = MeanPoolIndexer(config, index, attention_head_dim=config.integer("head_dim"))
        return qwen3_5.gated_attention(config, index, indexer)

    def layer(index: int) -> DecoderLayer:
        branches = []
        if ngrams and index in ngrams.columns:
            branches.append(ngram_branch(config, index, streams, ngrams.columns[index]))
        for name, block in (("attn", attention(index)), ("mlp", mlp(index))):
            connection = GatedResidual(config, f"model.layers.{index}.{name}_hyper_connection", streams)
            branches.append(streams.branch(connection, block))
        return DecoderLayer(*streams.enclose(branches, index, count_layers(config), head=head))

    return DecoderModel(
        config,
        layer,
        embedding=ngrams,
        final_norm=NoNorm(),
        layer_types=("linear_attention", _INDEXED),
        carried_width=streams.width + (ngrams.carried_width if ngrams else 0),
    )
