"""BERT: an encoder with learned positions, post-norm layers and no gate in its MLP. It gives only hidden states."""

from tightfit.checkpoint.config import Config
from tightfit.layers.encoder import BidirectionalAttention, EncoderEmbedding, norm_step
from tightfit.layers.mlp import Mlp, layer_module, read_act_fn
from tightfit.layers.norm import LayerNorm, NoNorm
from tightfit.layers.residual import post_norm
from tightfit.models.decoder import DecoderLayer, DecoderModel


def build(config: Config, *, padding_id: int | None = None) -> DecoderModel:
    """With a `padding_id`, positions are counted as RoBERTa does."""
    config = config.with_defaults(
        max_position_embeddings=512, type_vocab_size=2, layer_norm_eps=1e-12, hidden_act="gelu"
    )
    config = config.with_values(tie_word_embeddings=False)  # which concerns only a head for masked tokens
    config.require(position_embedding_type="absolute", is_decoder=False, add_cross_attention=False, is_causal=False)
    config.ignore("pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers", "pooler_size_per_head")

    def norm(module: str) -> LayerNorm:
        return LayerNorm(f"{module}.LayerNorm", config.integer("hidden_size"), config.number("layer_norm_eps"))

    def layer(index: int) -> DecoderLayer:
        attention = BidirectionalAttention(
            config,
            qkv_modules=[layer_module(index, "attention.self", name) for name in ("query", "key", "value")],
            out_module=layer_module(index, "attention.output.dense"),
        )
        act_fn = read_act_fn(config, gated=False)
        mlp = Mlp(config, index, "", bias=True, projections=("intermediate.dense", "output.dense"), act_fn=act_fn)
        branches = [
            post_norm(attention, norm(layer_module(index, "attention.output"))),
            post_norm(mlp, norm(layer_module(index, "output"))),
        ]
        if index == 0:
            branches.insert(0, norm_step(norm("model.embeddings")))
        return DecoderLayer(*branches)

    embedding = EncoderEmbedding(config, "model.embeddings", padding_id=padding_id)
    return DecoderModel(
        config, layer, embedding=embedding, final_norm=NoNorm(), max_context=embedding.max_context, is_encoder=True
    )
