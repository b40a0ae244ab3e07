"""A tiny Sarvam Prism in the published layout, and a reference in torch that shares no code with tightfit.

The reference is as literal as it can be: it expands MLA's keys and values, and builds the mask as a matrix.
"""

import json
import math
import shutil

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from torch.nn import functional

HEAD_FILE = "decision_head.safetensors"
HIDDEN, HEAD_WIDTH, HEADS, NOPE, ROPE, VALUE, RANK = 128, 48, 4, 32, 16, 24, 64
LAYERS, EXPERTS, TOP_K, EXPERT_WIDTH, DENSE_WIDTH, VOCABULARY = 3, 8, 3, 128, 160, 270
YARN = {"factor": 40, "original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}
CONFIG = {
    "model_type": "sarvam_mla",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "qk_nope_head_dim": NOPE,
    "qk_rope_head_dim": ROPE,
    "v_head_dim": VALUE,
    "kv_lora_rank": RANK,
    "intermediate_size": DENSE_WIDTH,
    "moe_intermediate_size": EXPERT_WIDTH,
    "num_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "num_shared_experts": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 131072,
    "rope_theta": 10000.0,
    "rope_scaling": {"type": "deepseek_yarn", "mscale": 1.0, "mscale_all_dim": 1.0, **YARN},
}
TYPE_IDS = {"choice": 0, "noul": 1, "score": 2}


# Writing checkpoints


def save(folder, random_routers=False):
    """Writes the FP8 checkpoint. Every norm, bias and scale is random.

    By default the routers are not, since among thousands of random choices, rounding would tip some near tie. The first
    columns of a token's embedding rank the experts. No layer changes them, and each router reads them in its own order.
    """
    torch.manual_seed(0)
    folder.mkdir()
    embedding = torch.randn(VOCABULARY, HIDDEN)
    embedding[:, :EXPERTS] = torch.linspace(-2, 2, EXPERTS)[torch.rand(VOCABULARY, EXPERTS).argsort()]
    ends = {"model.embed_tokens.weight": embedding.bfloat16(), "model.norm.weight": _gain(HIDDEN)}
    shards = {f"model-layer-{index:02}.safetensors": _layer(index) for index in range(LAYERS)}
    for tensors in shards.values() if random_routers else ():
        tensors |= {name: _matrix(*tensors[name].shape) for name in tensors if ".mlp.gate." in name}
    _write_shards(folder, {"model-embed.safetensors": ends, **shards})
    save_file(_head(), folder / HEAD_FILE)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    _tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def save_int4(source, folder):
    """Writes the INT4 package of an FP8 checkpoint, by rounding its routed experts."""
    shutil.copytree(source, folder)
    shards = {path.name: load_file(path) for path in source.glob("model-*.safetensors")}
    for tensors in shards.values():
        for name in [name for name in tensors if ".experts." in name and name.endswith("_proj")]:
            weight = tensors.pop(name).float() * tensors.pop(f"{name}_scale")[..., None]
            groups = weight.unflatten(-1, (-1, 128))
            scales = groups.abs().amax(-1) / 7
            nibbles = ((groups / scales[..., None]).nan_to_num().round() + 8).to(torch.uint8)
            tensors[name.replace("_proj", "_qweight")] = (nibbles[..., :64] | nibbles[..., 64:] << 4).flatten(-2)
            tensors[name.replace("_proj", "_scales")] = scales
    _write_shards(folder, shards)
    config = CONFIG | {"quantization": {"routed_experts": {"bits": 4, "group_size": 128}}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _write_shards(folder, shards):
    for file, tensors in shards.items():
        save_file(tensors, folder / file)
    weight_map = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def _gain(width):
    return (1 + 0.2 * torch.randn(width)).bfloat16()


def _matrix(*shape):
    return torch.randn(shape) / math.sqrt(shape[-1])


def _fp8(name, *shape):
    weight = _matrix(*shape)
    scales = weight.abs().amax(-1) / 448
    return {name: (weight / scales[..., None]).to(torch.float8_e4m3fn), f"{name}_scale": scales}


def _mlp(module, width):
    gate, up = (_fp8(f"{module}.{name}_proj.weight", width, HIDDEN) for name in ("gate", "up"))
    return gate | up | _fp8(f"{module}.down_proj.weight", HIDDEN, width)


def _layer(index):
    tensors = {"input_layernorm.weight": _gain(HIDDEN), "post_attention_layernorm.weight": _gain(HIDDEN)}
    tensors["self_attn.kv_a_layernorm.weight"] = _gain(RANK)
    tensors |= _fp8("self_attn.q_proj.weight", HEADS * (NOPE + ROPE), HIDDEN)
    tensors |= _fp8("self_attn.kv_a_proj_with_mqa.weight", RANK + ROPE, HIDDEN)
    tensors |= _fp8("self_attn.kv_b_proj.weight", HEADS * (NOPE + VALUE), RANK)
    tensors |= _fp8("self_attn.o_proj.weight", HIDDEN, HEADS * VALUE)
    if index == 0:
        tensors |= _mlp("mlp", DENSE_WIDTH)
    else:
        tensors["mlp.gate.weight"] = torch.eye(HIDDEN)[torch.randperm(EXPERTS)]
        tensors["mlp.gate.e_score_correction_bias"] = torch.tensor([1.0, -1.0] + [0.0] * (EXPERTS - 2)).roll(index)
        tensors |= _mlp("mlp.shared_experts", EXPERT_WIDTH)
        tensors |= _fp8("mlp.experts.gate_up_proj", EXPERTS, 2 * EXPERT_WIDTH, HIDDEN)
        tensors |= _fp8("mlp.experts.down_proj", EXPERTS, HIDDEN, EXPERT_WIDTH)
    tensors["post_attention_layernorm.weight"][:EXPERTS] = 1
    for name, tensor in tensors.items():
        if name.endswith("_scale") and ("o_proj" in name or "down_proj" in name):
            tensor[..., :EXPERTS] = 0
    return {f"model.layers.{index}.{name}": tensor for name, tensor in tensors.items()}


def _head_modules(hidden, width):
    """The shape of the weight of each module of the head that also has a bias."""
    shapes = {"norm_in": (hidden,), "norm_out": (hidden,), "pd": (width, hidden), "po": (width, hidden)}
    for block in ("blocks.0", "blocks.1"):
        shapes |= {f"{block}.{name}": (hidden,) for name in ("n1", "n2")}
        shapes |= {f"{block}.{name}": (width, hidden) for name in ("q", "k", "v", "mlp.0")}
        shapes |= {f"{block}.{name}": (hidden, width) for name in ("o", "mlp.2")}
    return shapes


def _head():
    tensors = {"segment_embedding.weight": 0.5 * torch.randn(4, HIDDEN), "head.task.weight": torch.randn(3, HIDDEN)}
    tensors["segment_embedding.weight"][:, :EXPERTS] = 0
    for module, shape in _head_modules(HIDDEN, HEAD_WIDTH).items():
        tensors[f"head.{module}.weight"] = _matrix(*shape) if len(shape) == 2 else _gain(*shape).float()
        tensors[f"head.{module}.bias"] = 0.2 * torch.randn(shape[0])
    return tensors


def _tokenizer():
    """Bytes, and merges that would join neighbouring pieces if those were tokenized together. It adds a start token."""
    merges = [(":", "Ġ"), (">", "n"), ("o", "<"), (">", "Ċ"), ("Ġ", "M"), ("Ġ", "Ċ")]
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(tokens[:2])
    return tokenizer


# The reference


def as_text(value):
    if value in (None, {}, []):
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.replace("<option>", "\u2039option>").replace("</option>", "\u2039/option>")


def option_texts(question):
    """Each option's text, by its name in an answer, and in the order of the sequence."""
    if question["type"] == "noul":
        return {"false": "no", "true": "yes"}
    if question["type"] == "score":
        return {str(level): f"{level}: {as_text(text)}" for level, text in enumerate(question["criteria"])}
    return {
        name: as_text(name) if as_text(text) in ("", as_text(name)) else f"{as_text(name)}: {as_text(text)}"
        for name, text in sorted(question["criteria"].items())
    }


def mask(segments, options):
    """Whether each token, in the rows, sees each token, in the columns."""
    in_same_option = (options[:, None] == options) & (options >= 0)
    is_earlier = torch.ones(len(segments), len(segments), dtype=torch.bool).tril()
    return torch.where((segments == 3)[:, None], is_earlier, (segments < 2) | in_same_option)


class Reference:
    """Prism's decisions, in float64. What a KV cache would hold is rounded to `cache_dtype`."""

    def __init__(self, folder, cache_dtype=torch.float64):
        self.cache_dtype = cache_dtype
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.encode_special_tokens = True
        stored = {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}
        self.weights = {}
        for name, value in stored.items():
            if value.dtype == torch.float8_e4m3fn:
                self.weights[name] = value.double() * stored[f"{name}_scale"][..., None]
            elif name.endswith("_qweight"):
                packed = value.unflatten(-1, (-1, 64))
                codes = torch.cat([packed & 15, packed >> 4], -1).double() - 8
                scales = stored[name.replace("_qweight", "_scales")]
                self.weights[name.replace("_qweight", "_proj")] = (codes * scales[..., None]).flatten(-2)
            else:
                self.weights[name] = value.double()

    def logits(self, state, questions):
        """The logits, by question and by option."""
        return {name: self._question_logits(state, question) for name, question in questions.items()}

    def sequence(self, state, question):
        """The ids, segments, positions and option numbers of a question's tokens. Other tokens have the option -1."""

        def tokenize(*pieces):
            return [id for piece in pieces for id in self.tokenizer.encode(piece, add_special_tokens=False).ids]

        tokens = [(id, 0) for id in tokenize("State:", " " + as_text(state))]
        tokens += [(id, 1) for id in tokenize("\nQuestion:", " " + as_text(question.get("instructions")))]
        tokens = [(id, segment, position, -1) for position, (id, segment) in enumerate(tokens)]
        start = len(tokens)
        options = [tokenize("\n<option>", text, "</option>") for text in option_texts(question).values()]
        for number, ids in enumerate(options):
            tokens += [(id, 2, start + offset, number) for offset, id in enumerate(ids)]
        start += max(map(len, options))
        tokens += [(id, 3, start + offset, -1) for offset, id in enumerate(tokenize("\nAnswer:"))]
        return torch.tensor(tokens).T

    def layer_inputs(self, state, question):
        """The hidden states before each layer, and then those after the last."""
        ids, segments, positions, options = self.sequence(state, question)
        visible = mask(segments, options)

        x = self.weights["model.embed_tokens.weight"][ids] + self.weights["segment_embedding.weight"][segments]
        states = [x]
        for index in range(LAYERS):
            layer = f"model.layers.{index}"
            normed = self._rms_norm(f"{layer}.input_layernorm", x)
            x = x + self._attention(f"{layer}.self_attn", normed, positions, visible)
            normed = self._rms_norm(f"{layer}.post_attention_layernorm", x)
            x = x + (self._moe if index else self._mlp)(f"{layer}.mlp", normed)
            states.append(x)
        return states

    def _question_logits(self, state, question):
        names = list(option_texts(question))
        options = self.sequence(state, question)[3]
        last_tokens = [int((options == number).nonzero().max()) for number in range(len(names))]
        final = self._rms_norm("model.norm", self.layer_inputs(state, question)[-1])

        task = self.weights["head.task.weight"][TYPE_IDS[question["type"]]]
        x = self._layer_norm("head.norm_in", torch.stack([task, *final[last_tokens], final[-1]]))
        for block in ("head.blocks.0", "head.blocks.1"):
            q, k, v = (self._linear(f"{block}.{name}", self._layer_norm(f"{block}.n1", x)) for name in "qkv")
            x = x + self._linear(f"{block}.o", (q @ k.T / math.sqrt(HEAD_WIDTH)).softmax(-1) @ v)
            inner = functional.gelu(self._linear(f"{block}.mlp.0", self._layer_norm(f"{block}.n2", x)))
            x = x + self._linear(f"{block}.mlp.2", inner)
        z = self._layer_norm("head.norm_out", x)
        logits = self._linear("head.po", z[1:-1]) @ self._linear("head.pd", z[-1]) / math.sqrt(HEAD_WIDTH)
        return dict(zip(names, logits.tolist(), strict=True))

    def _linear(self, module, x):
        return functional.linear(x, self.weights[f"{module}.weight"], self.weights.get(f"{module}.bias"))

    def _rms_norm(self, module, x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * self.weights[f"{module}.weight"]

    def _layer_norm(self, module, x):
        return functional.layer_norm(x, (HIDDEN,), self.weights[f"{module}.weight"], self.weights[f"{module}.bias"])

    def _attention(self, module, x, positions, visible):
        queries = self._linear(f"{module}.q_proj", x).unflatten(-1, (HEADS, -1)).transpose(0, 1)
        latent, rotary_key = self._linear(f"{module}.kv_a_proj_with_mqa", x).split([RANK, ROPE], -1)
        latent = self._rms_norm(f"{module}.kv_a_layernorm", latent).to(self.cache_dtype).double()
        rotary_key = _rotate(rotary_key, positions).to(self.cache_dtype).double()
        expanded = self._linear(f"{module}.kv_b_proj", latent)
        keys, values = expanded.unflatten(-1, (HEADS, -1)).transpose(0, 1).split([NOPE, VALUE], -1)
        scores = queries[..., :NOPE] @ keys.mT
        scores += _rotate(queries[..., NOPE:], positions) @ rotary_key.T
        scores *= (1 + 0.1 * math.log(YARN["factor"])) ** 2 / math.sqrt(NOPE + ROPE)
        attended = scores.masked_fill(~visible, -math.inf).softmax(-1) @ values
        return self._linear(f"{module}.o_proj", attended.transpose(0, 1).flatten(1))

    def _mlp(self, module, x):
        gated = functional.silu(self._linear(f"{module}.gate_proj", x)) * self._linear(f"{module}.up_proj", x)
        return self._linear(f"{module}.down_proj", gated)

    def _moe(self, module, x):
        scores = self._linear(f"{module}.gate", x).sigmoid()
        chosen = (scores + self.weights[f"{module}.gate.e_score_correction_bias"]).topk(TOP_K).indices
        shares = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
        shares *= 2.5 / shares.sum(-1, keepdim=True)
        gate, up = (x @ self.weights[f"{module}.experts.gate_up_proj"].mT).chunk(2, -1)
        outputs = (functional.silu(gate) * up) @ self.weights[f"{module}.experts.down_proj"].mT
        return (shares.T[..., None] * outputs).sum(0) + self._mlp(f"{module}.shared_experts", x)


def _rotate(x, positions):
    """Rotates adjacent pairs, with YaRN's frequencies: the slow ones are divided by its factor."""

    def pair_that_turns(times):
        return ROPE * math.log(YARN["original_max_position_embeddings"] / (2 * math.pi * times)) / (2 * math.log(10000))

    low, high = math.floor(pair_that_turns(YARN["beta_fast"])), math.ceil(pair_that_turns(YARN["beta_slow"]))
    pairs = torch.arange(ROPE // 2, dtype=torch.float64)
    slowness = ((pairs - low) / (high - low)).clamp(0, 1)
    angles = positions[:, None] * 10000 ** (-2 * pairs / ROPE) * (1 - slowness + slowness / YARN["factor"])
    turned = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous()) * torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(turned).flatten(-2)
