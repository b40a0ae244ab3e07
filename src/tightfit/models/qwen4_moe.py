"""Qwen4-MoE and Qwen3.8-Flash-Next: Qwen4 with Qwen3.5's MoE, and n-gram embeddings in a few layers."""

from tightfit.checkpoint.config import Config
from tightfit.models import qwen3_5_moe, qwen4
from tightfit.models.decoder import DecoderModel, count_layers


def build(config: Config) -> DecoderModel:
    config = config.with_defaults(num_experts=512, num_experts_per_tok=10, indexer_n_heads=4)
    config.ignore("ple_embed_dim", "ple_conv_kernel_size")  # unless a layer has n-grams
    numbers = config.list_of("ple_layer_ids", int)
    if not all(1 <= number <= count_layers(config) for number in numbers):
        raise config.unsupported("ple_layer_ids", f"Each must be a layer's number, from 1 to {count_layers(config)}.")
    ngram_layers = tuple(number - 1 for number in sorted(set(numbers)))
    return qwen4.build_with_mlp(config, lambda index: qwen3_5_moe.moe(config, index), ngram_layers)
