"""A guess at Qwen4-35B-A3B, for lack of its config: 70 GB of bf16, and an n-gram table of 82 GB.

The sizes are Qwen3.5-35B-A3B's. What Qwen4 adds has the sizes that transformers gives `qwen4_moe` by default, and the
n-gram table is in the second layer, as in Qwen3.8-Flash-Next.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from benchmarks.standin import tensors
from benchmarks.standin.tensors import Tensor, mlp_shapes, modules, norms, touched
from benchmarks.standin.tokenizer import token_settings
from tightfit.sizes import round_up

LAYERS = 40
ATTENTION_INTERVAL = 4
HIDDEN = 2048
STREAMS = 4
MIXER_RANK = 320
VOCABULARY = 248320
HEADS = 16
KV_HEADS = 2
HEAD_DIM = 256
INDEX_HEADS = 4
INDEX_DIM = 256
LINEAR_KEY_HEADS = 16
LINEAR_VALUE_HEADS = 32
LINEAR_DIM = 128
KERNEL = 4
EXPERTS = 256
TOP_K = 8
EXPERT_WIDTH = 512
NGRAM_LAYER = 1
NGRAM_SIZE = 3
HEADS_PER_NGRAM = 8
NGRAM_HEADS = (NGRAM_SIZE - 1) * HEADS_PER_NGRAM
NGRAM_HEAD_ROWS = 20_000_000  # each head has a prime number of rows, from this on
NGRAM_PARTS = 128

CONFIG = {
    **token_settings(VOCABULARY),
    "architectures": ["Qwen4MoeForCausalLM"],
    "model_type": "qwen4_moe_text",
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": False,
    "num_hidden_layers": LAYERS,
    "full_attention_interval": ATTENTION_INTERVAL,
    "hidden_size": HIDDEN,
    "rms_norm_eps": 1e-6,
    "hc_count": STREAMS,
    "hc_lowrank": MIXER_RANK,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "indexer_n_heads": INDEX_HEADS,
    "indexer_kv_heads": 1,
    "indexer_head_dim": INDEX_DIM,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "linear_num_key_heads": LINEAR_KEY_HEADS,
    "linear_num_value_heads": LINEAR_VALUE_HEADS,
    "linear_key_head_dim": LINEAR_DIM,
    "linear_value_head_dim": LINEAR_DIM,
    "linear_conv_kernel_dim": KERNEL,
    "output_gate_type": "sigmoid",
    "num_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "moe_intermediate_size": EXPERT_WIDTH,
    "shared_expert_intermediate_size": EXPERT_WIDTH,
    "ple_layer_ids": [NGRAM_LAYER + 1],
    "ple_embed_dim": HIDDEN,
    "ple_conv_kernel_size": KERNEL,
    "ngram_size": NGRAM_SIZE,
    "heads_per_ngram": HEADS_PER_NGRAM,
    "ngram_vocab_size_base": NGRAM_HEAD_ROWS,
    "make_ngram_vocab_size_divisible_by": NGRAM_PARTS,
    "split_ngram_parts": NGRAM_PARTS,
}


def stream_mixer(prefix: str) -> Iterator[Tensor]:
    width = STREAMS * HIDDEN
    yield from norms(prefix, {"hc_norm": width})
    yield from modules(
        prefix, {"input_mix_weight_down": (MIXER_RANK, width), "input_mix_weight_up": (width, MIXER_RANK)}
    )


def attention(prefix: str) -> Iterator[Tensor]:
    shapes = {
        "q_proj": (2 * HEADS * HEAD_DIM, HIDDEN),  # with the output's gates
        "k_proj": (KV_HEADS * HEAD_DIM, HIDDEN),
        "v_proj": (KV_HEADS * HEAD_DIM, HIDDEN),
        "o_proj": (HIDDEN, HEADS * HEAD_DIM),
        "indexer.index_qk_proj": ((INDEX_HEADS + 1) * INDEX_DIM, HIDDEN),
    }
    yield from modules(prefix, shapes)
    yield from norms(prefix, {"q_norm": HEAD_DIM, "k_norm": HEAD_DIM})
    yield from norms(f"{prefix}.indexer", {"q_layernorm": INDEX_DIM, "k_layernorm": INDEX_DIM})


def linear_attention(prefix: str) -> Iterator[Tensor]:
    value_width = LINEAR_VALUE_HEADS * LINEAR_DIM
    qkv_width = 2 * LINEAR_KEY_HEADS * LINEAR_DIM + value_width
    shapes = {
        "in_proj_qkv": (qkv_width, HIDDEN),
        "in_proj_z": (value_width, HIDDEN),
        "in_proj_a": (LINEAR_VALUE_HEADS, HIDDEN),
        "in_proj_b": (LINEAR_VALUE_HEADS, HIDDEN),
        "conv1d": (qkv_width, 1, KERNEL),
        "out_proj": (HIDDEN, value_width),
    }
    yield from modules(prefix, shapes)
    yield from norms(prefix, {"norm": LINEAR_DIM})
    yield Tensor(f"{prefix}.A_log", "BF16", (LINEAR_VALUE_HEADS,))
    yield Tensor(f"{prefix}.dt_bias", "BF16", (LINEAR_VALUE_HEADS,))


def integers(name: str, values: Sequence[int]) -> Tensor:
    return Tensor(name, "I64", (len(values),), fill=lambda random: {0: np.array(values)})


def ngram_table(prefix: str) -> Iterator[Tensor]:
    primes = (n for n in itertools.count(NGRAM_HEAD_ROWS) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))
    head_rows = list(itertools.islice(primes, NGRAM_HEADS))
    yield integers(f"{prefix}.ngram_heads_vocab_sizes", head_rows)
    yield integers(f"{prefix}.ngram_heads_offsets", [0, *itertools.accumulate(head_rows[:-1])])
    yield integers(f"{prefix}.layer_multipliers", [3**order * 10**12 + 1 for order in range(NGRAM_SIZE)])
    rows = round_up(sum(head_rows), NGRAM_PARTS)
    parts = {f"shard_{part}": (rows // NGRAM_PARTS, HIDDEN // NGRAM_HEADS) for part in range(NGRAM_PARTS)}
    yield from touched(NGRAM_HEADS / rows, modules(f"{prefix}.ngram_embedding", parts))


def ngram_block(prefix: str) -> Iterator[Tensor]:
    width = STREAMS * HIDDEN
    yield from modules(
        prefix, {"key_proj": (width, HIDDEN), "value_proj": (HIDDEN, HIDDEN), "conv1d": (width, 1, KERNEL)}
    )
    yield from norms(prefix, {"norm_key": width, "norm_query": width, "norm_conv": width})
    yield from ngram_table(f"{prefix}.ple_embedding")


def moe(prefix: str) -> Iterator[Tensor]:
    share = TOP_K / EXPERTS
    yield tensors.router(f"{prefix}.gate.weight", EXPERTS, HIDDEN)
    yield from modules(f"{prefix}.shared_expert", mlp_shapes(HIDDEN, EXPERT_WIDTH))
    yield from modules(prefix, {"shared_expert_gate": (1, HIDDEN)})
    yield Tensor(f"{prefix}.experts.gate_up_proj", "BF16", (EXPERTS, 2 * EXPERT_WIDTH, HIDDEN), touched_share=share)
    yield Tensor(f"{prefix}.experts.down_proj", "BF16", (EXPERTS, HIDDEN, EXPERT_WIDTH), touched_share=share)


def layer(index: int) -> Iterator[Tensor]:
    prefix = f"model.layers.{index}"
    for block in ("attn", "mlp"):
        connection = f"{prefix}.{block}_hyper_connection"
        yield from stream_mixer(connection)
        yield from modules(connection, {"block_inject_weight": (STREAMS, STREAMS * HIDDEN)})
    if index == NGRAM_LAYER:
        yield from ngram_block(f"{prefix}.ple")
    if (index + 1) % ATTENTION_INTERVAL:
        yield from linear_attention(f"{prefix}.linear_attn")
    else:
        yield from attention(f"{prefix}.self_attn")
    yield from moe(f"{prefix}.mlp")


def shards() -> list[Iterable[Tensor]]:
    ends = [
        tensors.embedding("model.embed_tokens.weight", VOCABULARY, HIDDEN),
        *stream_mixer("model.hyper_connection_mixer"),
        tensors.head("lm_head.weight", VOCABULARY, HIDDEN),
    ]
    return [*map(layer, range(LAYERS)), ends]
