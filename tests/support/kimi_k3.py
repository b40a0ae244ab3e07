"""A tiny Kimi K3 in the published layout, and its forward pass in torch, since transformers does not have it."""

import json

import tiny
import torch
from safetensors.torch import save_file
from torch.nn import functional

PREFIX = "language_model."
HIDDEN, LATENT, EXPERT_WIDTH, DENSE_WIDTH, EXPERTS, TOP_K = 96, 64, 32, 160, 8, 3
HEADS, Q_RANK, KV_RANK, NOPE, ROPE, VALUE = 4, 32, 64, 32, 8, 24
DELTA_HEADS, DELTA_DIM, TAPS, PADDED_HEADS = 3, 32, 4, 8
LAYERS, FULL_LAYERS, BLOCK_LAYERS = 5, [3, 5], 2  # the lists of layers count from 1
GATE_CAP, UP_CAP, LOWER_BOUND, ROUTED_SCALE, EPS = 1.5, 2.0, -3.0, 1.7, 1e-2
TEXT_CONFIG = {
    **tiny.BASE,
    "model_type": "kimi_linear",
    "num_hidden_layers": LAYERS,
    "num_key_value_heads": HEADS,
    "rms_norm_eps": EPS,
    "hidden_act": "situ",
    "activation_situ_beta": GATE_CAP,
    "activation_situ_linear_beta": UP_CAP,
    "attn_res_block_size": BLOCK_LAYERS,
    "linear_attn_config": {
        "full_attn_layers": FULL_LAYERS,
        "kda_layers": [1, 2, 4],
        "num_heads": DELTA_HEADS,
        "head_dim": DELTA_DIM,
        "short_conv_kernel_size": TAPS,
        "gate_lower_bound": LOWER_BOUND,
        "use_full_rank_gate": True,
    },
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "q_lora_rank": Q_RANK,
    "kv_lora_rank": KV_RANK,
    "qk_nope_head_dim": NOPE,
    "qk_rope_head_dim": ROPE,
    "v_head_dim": VALUE,
    "first_k_dense_replace": 1,
    "num_experts": EXPERTS,
    "num_experts_per_token": TOP_K,
    "num_shared_experts": 2,
    "moe_intermediate_size": EXPERT_WIDTH,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "routed_scaling_factor": ROUTED_SCALE,
    "routed_expert_hidden_size": LATENT,
    "latent_moe_use_norm": True,
}


def save(folder):
    """Writes a checkpoint in which every tensor is random."""
    torch.manual_seed(0)
    shapes = {"embed_tokens.weight": (tiny.VOCABULARY, HIDDEN), "norm.weight": (HIDDEN,)}
    shapes |= _residual_shapes("output_attn")
    for index in range(LAYERS):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in _layer_shapes(index).items()}
    shapes = {f"model.{name}": shape for name, shape in shapes.items()} | {"lm_head.weight": (tiny.VOCABULARY, HIDDEN)}
    tensors = {}
    for name, shape in shapes.items():
        spread = next((spread for part, spread in tiny.SPREADS.items() if part in name), (0, 0.1))
        tensors[PREFIX + name] = torch.normal(*(1, 0.2) if "norm" in name else spread, shape)

    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps({"model_type": "kimi_k3", "text_config": TEXT_CONFIG}))
    tiny.byte_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": tiny.TEMPLATE}))
    return folder


def _residual_shapes(name):
    return {f"{name}_res_norm.weight": (HIDDEN,), f"{name}_res_proj.weight": (1, HIDDEN)}


def _mlp_shapes(module, names, outer, inner):
    shapes = (inner, outer), (inner, outer), (outer, inner)
    return {f"{module}.{name}": shape for name, shape in zip(names, shapes, strict=True)}


def _layer_shapes(index):
    width = DELTA_HEADS * DELTA_DIM
    parameters = {}
    if index + 1 in FULL_LAYERS:
        attention = {"q_a_proj": (Q_RANK, HIDDEN), "q_b_proj": (HEADS * (NOPE + ROPE), Q_RANK)}
        attention |= {"kv_a_proj_with_mqa": (KV_RANK + ROPE, HIDDEN), "kv_b_proj": (HEADS * (NOPE + VALUE), KV_RANK)}
        attention |= {"q_a_layernorm": (Q_RANK,), "kv_a_layernorm": (KV_RANK,)}
        attention |= {"g_proj": (HEADS * VALUE, HIDDEN), "o_proj": (HIDDEN, HEADS * VALUE)}
    else:
        attention = {f"{name}_proj": (width, HIDDEN) for name in "qkvg"}
        attention |= {f"{name}_conv1d": (width, 1, TAPS) for name in "qkv"}
        attention |= {"f_a_proj": (DELTA_DIM, HIDDEN), "f_b_proj": (width, DELTA_DIM), "b_proj": (DELTA_HEADS, HIDDEN)}
        attention |= {"o_norm": (DELTA_DIM,), "o_proj": (HIDDEN, width)}
        parameters = {"self_attn.A_log": (PADDED_HEADS,), "self_attn.dt_bias": (width,)}
    modules = {f"self_attn.{name}": shape for name, shape in attention.items()}
    modules |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}

    dense_names = "gate_proj", "up_proj", "down_proj"
    if index == 0:
        modules |= _mlp_shapes("mlp", dense_names, HIDDEN, DENSE_WIDTH)
    else:
        moe = {"gate": (EXPERTS, HIDDEN), "routed_expert_norm": (LATENT,)}
        moe |= {"routed_expert_down_proj": (LATENT, HIDDEN), "routed_expert_up_proj": (HIDDEN, LATENT)}
        moe |= _mlp_shapes("shared_experts", dense_names, HIDDEN, 2 * EXPERT_WIDTH)
        for expert in range(EXPERTS):
            moe |= _mlp_shapes(f"experts.{expert}", ("w1", "w3", "w2"), LATENT, EXPERT_WIDTH)
        modules |= {f"block_sparse_moe.{name}": shape for name, shape in moe.items()}
        parameters["block_sparse_moe.gate.e_score_correction_bias"] = (EXPERTS,)
    parameters |= _residual_shapes("self_attention") | _residual_shapes("mlp")
    return {f"{name}.weight": shape for name, shape in modules.items()} | parameters


class Reference:
    """The forward pass, in float64, on a checkpoint's tensors."""

    def __init__(self, tensors):
        self._tensors = {name.removeprefix(PREFIX): value.double() for name, value in tensors.items()}

    def logits(self, ids):
        running_sum = self._tensors["model.embed_tokens.weight"][ids]
        finished_sums = []
        for index in range(LAYERS):
            layer = f"model.layers.{index}"
            x = self._attend_over_depth(f"{layer}.self_attention", [*finished_sums, running_sum])
            if index % BLOCK_LAYERS == 0:
                finished_sums.append(running_sum)
                running_sum = 0
            attention = self._latent_attention if index + 1 in FULL_LAYERS else self._delta_attention
            running_sum = running_sum + attention(f"{layer}.self_attn", self._norm(f"{layer}.input_layernorm", x))

            x = self._attend_over_depth(f"{layer}.mlp", [*finished_sums, running_sum])
            x = self._norm(f"{layer}.post_attention_layernorm", x)
            out = self._moe(f"{layer}.block_sparse_moe", x) if index else self._mlp(f"{layer}.mlp", x)
            running_sum = running_sum + out
        x = self._attend_over_depth("model.output_attn", [*finished_sums, running_sum])
        return self._linear("lm_head", self._norm("model.norm", x)).float().numpy()

    def _linear(self, module, x):
        return x @ self._tensors[f"{module}.weight"].T

    def _norm(self, module, x, eps=EPS):
        return functional.rms_norm(x, x.shape[-1:], self._tensors[f"{module}.weight"], eps)

    def _attend_over_depth(self, name, sums):
        values = torch.stack(sums)
        return (self._linear(f"{name}_res_proj", self._norm(f"{name}_res_norm", values)).softmax(0) * values).sum(0)

    def _mlp(self, module, x, names=("gate_proj", "up_proj", "down_proj")):
        gate, up = (self._linear(f"{module}.{name}", x) for name in names[:2])
        activated = GATE_CAP * (gate / GATE_CAP).tanh() * gate.sigmoid() * UP_CAP * (up / UP_CAP).tanh()
        return self._linear(f"{module}.{names[2]}", activated)

    def _moe(self, module, x):
        scores = self._linear(f"{module}.gate", x).sigmoid()
        chosen = (scores + self._tensors[f"{module}.gate.e_score_correction_bias"]).topk(TOP_K).indices
        shares = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
        shares *= ROUTED_SCALE / shares.sum(-1, keepdim=True)
        latent = self._linear(f"{module}.routed_expert_down_proj", x)
        outputs = [self._mlp(f"{module}.experts.{expert}", latent, ("w1", "w3", "w2")) for expert in range(EXPERTS)]
        routed = self._norm(f"{module}.routed_expert_norm", (shares.T[..., None] * torch.stack(outputs)).sum(0))
        return self._linear(f"{module}.routed_expert_up_proj", routed) + self._mlp(f"{module}.shared_experts", x)

    def _latent_attention(self, module, x):
        def by_head(name, latent):
            normed = self._norm(f"{module}.{name}_a_layernorm", latent, eps=1e-6)
            return self._linear(f"{module}.{name}_b_proj", normed).unflatten(-1, (HEADS, -1)).transpose(0, 1)

        queries = by_head("q", self._linear(f"{module}.q_a_proj", x))
        latent, shared_key = self._linear(f"{module}.kv_a_proj_with_mqa", x).split([KV_RANK, ROPE], -1)
        keys, values = by_head("kv", latent).split([NOPE, VALUE], -1)
        keys = torch.cat([keys, shared_key.expand(HEADS, -1, -1)], -1)
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        gated = attended.transpose(0, 1).flatten(1) * self._linear(f"{module}.g_proj", x).sigmoid()
        return self._linear(f"{module}.o_proj", gated)

    def _delta_attention(self, module, x):
        def by_head(values):
            return values.unflatten(-1, (DELTA_HEADS, DELTA_DIM))

        def convolved(name):
            padded = functional.pad(self._linear(f"{module}.{name}_proj", x).T, (TAPS - 1, 0))
            mixed = functional.conv1d(padded, self._tensors[f"{module}.{name}_conv1d.weight"], groups=len(padded))
            return by_head(functional.silu(mixed.T))

        queries, keys = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in map(convolved, "qk"))
        steps = self._linear(f"{module}.f_b_proj", self._linear(f"{module}.f_a_proj", x))
        rates = self._tensors[f"{module}.A_log"][:DELTA_HEADS, None].exp()
        decays = (LOWER_BOUND * (rates * by_head(steps + self._tensors[f"{module}.dt_bias"])).sigmoid()).exp()
        strengths = self._linear(f"{module}.b_proj", x).sigmoid()

        state = torch.zeros(DELTA_HEADS, DELTA_DIM, DELTA_DIM, dtype=torch.float64)  # by key, and then by value
        outputs = []
        for query, key, value, decay, strength in zip(queries, keys, convolved("v"), decays, strengths, strict=True):
            state = state * decay[..., None]
            correction = strength[:, None] * (value - torch.einsum("hk,hkv->hv", key, state))
            state = state + key[..., None] * correction[:, None]
            outputs.append(torch.einsum("hk,hkv->hv", query, state) / DELTA_DIM**0.5)
        gates = by_head(self._linear(f"{module}.g_proj", x)).sigmoid()
        gated = self._norm(f"{module}.o_norm", torch.stack(outputs)) * gates
        return self._linear(f"{module}.o_proj", gated.flatten(1))
