"""A tiny random Llama or Mixtral as a GGUF file, and the same Llama as safetensors. Neither needs torch."""

import json
from itertools import product

import numpy as np
from gguf_files import quantized, write_gguf
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

HEADS, KV_HEADS, LAYERS, CONTEXT = 4, 2, 3, 1024
TEMPLATE = "{% for message in messages %}<s>{{ message.content }}</s>{% endfor %}<s>"
_SPECIAL_TOKENS = ["<s>", "</s>"]
_TRANSFORMERS_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}


def _vocabulary(size):
    """Returns byte-level tokens, and the merges that make them."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens, merges = [*alphabet], []
    for stem in tokens:
        for letter in alphabet:
            if len(_SPECIAL_TOKENS) + len(tokens) == size:
                return _SPECIAL_TOKENS + tokens, merges
            merges.append((stem, letter))
            tokens.append(stem + letter)


def _weights(*, vocab_size, width, experts, seed):
    """Returns float32 tensors by GGUF's names, without `.weight`."""
    kv_width = width // HEADS * KV_HEADS
    layer = {"attn_norm": (width,), "ffn_norm": (width,), "attn_q": (width, width), "attn_output": (width, width)}
    layer |= {"attn_k": (kv_width, width), "attn_v": (kv_width, width)}
    mlp = {"ffn_gate": (2 * width, width), "ffn_up": (2 * width, width), "ffn_down": (width, 2 * width)}
    if experts:
        mlp = {f"{name}_exps": (experts, *shape) for name, shape in mlp.items()} | {"ffn_gate_inp": (experts, width)}
    shapes = {"token_embd": (vocab_size, width), "output_norm": (width,)}
    for number, (name, shape) in product(range(LAYERS), (layer | mlp).items()):
        shapes[f"blk.{number}.{name}"] = shape
    random = np.random.default_rng(seed)
    return {name: 0.1 * random.standard_normal(shape, np.float32) + ("norm" in name) for name, shape in shapes.items()}


def save_gguf(path, type_name="F32", *, vocab_size=300, width=64, experts=0, seed=0, **options):
    """Writes the model with its matrices in one type, and returns its first file. `options` go to `write_gguf`."""
    tokens, merges = _vocabulary(vocab_size)
    metadata = {
        "llama.context_length": CONTEXT,
        "llama.embedding_length": width,
        "llama.block_count": LAYERS,
        "llama.feed_forward_length": 2 * width,
        "llama.attention.head_count": HEADS,
        "llama.attention.head_count_kv": KV_HEADS,
        "llama.attention.layer_norm_rms_epsilon": 1e-6,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in _SPECIAL_TOKENS else 1 for token in tokens],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.chat_template": TEMPLATE,
    }
    if experts:
        metadata |= {"llama.expert_count": experts, "llama.expert_used_count": 2}
    tensors = {}
    for name, values in _weights(vocab_size=vocab_size, width=width, experts=experts, seed=seed).items():
        stays_float = values.ndim == 1 or name.endswith("ffn_gate_inp")
        tensors[f"{name}.weight"] = values if stays_float else quantized(values, type_name)
    return write_gguf(path, "llama", metadata, tensors, **options)


def save_safetensors(folder, *, vocab_size=300, width=64, seed=0):
    """Writes the checkpoint that llama.cpp's converter would turn into `save_gguf`'s dense F32 file."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {}
    for name, values in _weights(vocab_size=vocab_size, width=width, experts=0, seed=seed).items():
        layer, _, module = name.rpartition(".")
        if module in ("attn_q", "attn_k"):  # from adjacent pairs to the two halves of each head
            values = values.reshape(-1, width // HEADS // 2, 2, width).swapaxes(1, 2).reshape(-1, width)
        prefix = layer and f"{layer.replace('blk', 'model.layers')}."
        tensors[f"{prefix}{_TRANSFORMERS_NAMES[module]}.weight"] = values
    save_file(tensors, folder / "model.safetensors")

    config = {
        "model_type": "llama",
        "vocab_size": vocab_size,
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "max_position_embeddings": CONTEXT,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config))
    tokens, merges = _vocabulary(vocab_size)
    tokenizer = Tokenizer(models.BPE({token: token_id for token_id, token in enumerate(tokens)}, merges))
    splitters = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splitters)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": TEMPLATE}))
    return folder
