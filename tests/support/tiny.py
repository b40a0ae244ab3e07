"""Tiny random checkpoints, written by transformers, and the means to compare with them and to damage them."""

import copy
import json
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import tightfit
from tightfit.config import EngineConfig
from tightfit.engine.engine import Engine
from tightfit.engine.loader import Hardware, create_planner
from tightfit.jobs.decide.decider_factory import choose_decider, reserve_for_decision_head
from tightfit.jobs.decide.memory_planning import plan_in_turn
from tightfit.jobs.evaluate.job import EvalJob
from tightfit.jobs.quantize.job import QuantizeJob
from tightfit.memory.budget import Budget
from tightfit.memory.workload import Workload

transformers.logging.disable_progress_bar()

VOCABULARY = 301
BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1, "logits_scaling": 2.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 70}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 64}
SIGMOID = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.7,
}
LATENT = {
    **SIGMOID,
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
}
GEMMA = {
    "head_dim": 32,
    "query_pre_attn_scalar": 20,
    "sliding_window": 70,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
HYBRID = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 20,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 40,
}
HYBRID_MOE = {
    **HYBRID,
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 32,
}
QWEN_MOE = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "mlp_only_layers": [1]}
GROWING = {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 70,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "final_logit_softcapping": 2.0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
SMALL_GEMMA4 = {
    **GEMMA4,
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"],
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCABULARY,
}
INDEXER = {"index_n_heads": 16, "index_head_dim": 16, "index_topk": 72}
DELTA = {"linear_num_heads": 4, "linear_head_dim": 32, "layer_types": HYBRID["layer_types"]}
QWEN4 = {
    **HYBRID,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.25},
    "hc_count": 3,
    "hc_lowrank": 32,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 72,
    "indexer_compress_ratio": 4,
}
QWEN4_MOE = {
    **HYBRID_MOE,
    **QWEN4,
    "output_gate_type": "sigmoid",
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 128,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "make_ngram_vocab_size_divisible_by": 8,
    "split_ngram_parts": 3,
    "eos_token_id": 190,  # which is among the tests' ids, so that some n-grams are cut short
}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 70, "head_dim": 16},
    "qwen2": {**SLIDING, "max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 40},
    "granite": {**GRANITE, "tie_word_embeddings": True},
    "granitemoe": {**GRANITE, "num_local_experts": 6, "num_experts_per_tok": 3, "tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 5, "num_experts_per_tok": 2},
    "qwen3_moe": {**SLIDING, **QWEN_MOE},
    "deepseek_v3": {**LATENT, "n_group": 4, "topk_group": 2, "q_lora_rank": 64, "attention_bias": True},
    "kimi_k2": {**LATENT, "q_lora_rank": 32, "rope_parameters": {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0}},
    "kimi_k25": {**LATENT, "q_lora_rank": 32},
    "sarvam_mla": {**LATENT, "q_lora_rank": None, "rope_parameters": {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm4_moe": {**SIGMOID, "head_dim": 32, "attention_bias": True, "use_qk_norm": True, "n_shared_experts": 2},
    "olmoe": {"num_experts": 6, "num_experts_per_tok": 3, "clip_qkv": 1.5},
    "phi3": {"partial_rotary_factor": 0.75, "sliding_window": 70},
    "gpt_oss": {
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "head_dim": 16,
        "sliding_window": 70,
        "swiglu_limit": 1.5,
    },
    "gemma3": GEMMA,
    "gemma3_text": GEMMA,
    "qwen3_5": HYBRID,
    "qwen3_5_text": {**HYBRID, "tie_word_embeddings": True},
    "qwen3_5_moe": HYBRID_MOE,
    "qwen3_5_moe_text": HYBRID_MOE,
    "qwen3_next": {**HYBRID_MOE, "mlp_only_layers": [1]},
    "glm4_moe_lite": {**LATENT, "q_lora_rank": 32},
    "minimax_m2": {
        "intermediate_size": 64,
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "head_dim": 32,
        "rotary_dim": 16,
    },
    "ministral": {"head_dim": 16, "sliding_window": 70, "layer_types": GEMMA["layer_types"]},
    "ministral3": {"head_dim": 16, "rope_parameters": GROWING},
    "mistral3": {"model_type": "mistral", "head_dim": 16},
    "mistral4": {**LATENT, "n_group": 4, "topk_group": 2, "q_lora_rank": 32, "rope_parameters": GROWING},
    "qwen3_vl": {"head_dim": 32},
    "qwen3_vl_moe": {**QWEN_MOE, "head_dim": 32, "mlp_only_layers": [0]},
    "smollm3": {**SLIDING, "no_rope_layer_interval": 2},
    "gemma2": {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 2.0},
    "gemma4": {
        **GEMMA4,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 3,
        "moe_intermediate_size": 64,
    },
    "gemma4_text": SMALL_GEMMA4,
    "gemma4_unified": GEMMA4,
    "nemotron_h": {
        **SIGMOID,
        "first_k_dense_replace": None,
        "num_hidden_layers": 4,
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
        "head_dim": 32,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 24,
        "moe_latent_size": 64,
        "moe_shared_expert_intermediate_size": 32,
    },
    "granitemoehybrid": {
        **GRANITE,
        "layer_types": HYBRID["layer_types"],
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "shared_intermediate_size": 32,
        "mamba_n_heads": 8,
        "mamba_d_state": 16,
        "tie_word_embeddings": True,
    },
    "deepseek_v32": {**LATENT, **INDEXER, "q_lora_rank": 32},
    "glm_moe_dsa": {**LATENT, **INDEXER, "q_lora_rank": 32, "indexer_types": ["full", "full", "shared"]},
    "kimi_linear": {**LATENT, **DELTA, "num_local_experts": 8},
    "glm5_next": {
        **LATENT,
        **DELTA,
        **INDEXER,
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "q_lora_rank": 32,
        "qk_rope_head_dim": 0,
        "index_kpool": 4,
        "hc_mult": 3,
        "swiglu_limit": 1.5,
    },
    "qwen4": QWEN4,
    "qwen4_moe": QWEN4_MOE,
    "qwen4_exp": QWEN4_MOE,
    "deepseek_v4": {
        **INDEXER,
        "intermediate_size": 64,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "qk_rope_head_dim": 8,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 32,
        "sliding_window": 20,
        "compress_ratios": [0, 4, 128],
        "index_topk": 18,
        "num_hash_layers": 1,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "hc_mult": 3,
        "swiglu_limit": 1.5,
    },
}
VARIANTS = {"glm4_moe_lite", "ministral", "mistral3", "qwen3_vl", "gemma4_unified", "qwen4_exp"}
"""These run as another family does, so they are only compared with transformers."""
DISTINCT = [family for family in FAMILIES if family not in VARIANTS]
STACKED = {"granitemoe", "granitemoehybrid", "gpt_oss", "gemma4", "mistral4", "qwen3_vl_moe"}
"""These are saved with all of a layer's experts in one tensor."""
# What transformers builds, where that has another name; and the vision towers of multimodal models.
BUILT_AS = {"kimi_k2": "deepseek_v3", "sarvam_mla": "deepseek_v3"}
VISION = {"hidden_size": 32, "intermediate_size": 32}
QWEN_VISION = {**VISION, "depth": 1, "num_heads": 2, "out_hidden_size": 96, "num_position_embeddings": 16}
MULTIMODAL = {
    "gemma3": {**VISION, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 2},
    "kimi_k25": {**VISION, "num_hidden_layers": 1, "num_attention_heads": 2},
    "qwen3_5": QWEN_VISION,
    "qwen3_5_moe": QWEN_VISION,
    "mistral3": {**VISION, "model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32},
    "qwen3_vl": {**QWEN_VISION, "deepstack_visual_indexes": [0]},
    "qwen3_vl_moe": {**QWEN_VISION, "deepstack_visual_indexes": [0]},
    "gemma4": None,
    "gemma4_unified": None,
    "glm5_next": {**VISION, "depth": 1, "num_heads": 2, "out_hidden_size": 96, "projection_intermediate_size": 32},
    "qwen4": QWEN_VISION,
    "qwen4_moe": QWEN_VISION,
    "qwen4_exp": QWEN_VISION,
}
# Rounding the keys to float16 often tips a near tie in these families' routers or indexers, early enough to change most
# tokens. So their oracle rounds what it caches, as we do.
ROUNDED_ORACLES = ("minimax_m2", "deepseek_v32", "glm_moe_dsa")
SPREADS = {
    "sinks": (2, 1),
    "A_log": (-2, 1),
    "dt_bias": (0, 1),
    "conv1d": (0, 0.5),
    "scalar": (1, 0.2),
    "_scale": (1, 0.2),
    ".scale": (1, 0.2),
    "base": (0, 1),
    "position_bias": (0, 1),
    "_ape": (0, 1),
}
TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
LICENCE = Path(__file__).parents[2] / "LICENSE"
CALIBRATED = {"calibration": LICENCE, "calibration_tokens": 768, "chunk_tokens": 96, "min_expert_tokens": 32}


def save(folder, family, dtype=torch.bfloat16, shard_size="1GB", **settings):
    torch.manual_seed(0)
    settings = copy.deepcopy({**BASE, **FAMILIES[family], **settings})
    if family in MULTIMODAL:
        tied = settings.setdefault("tie_word_embeddings", family.startswith("gemma"))
        settings = {"text_config": settings, "vision_config": MULTIMODAL[family], "tie_word_embeddings": tied}
    config = transformers.AutoConfig.for_model(BUILT_AS.get(family, family), **settings)
    model = _maker(config).from_config(config)
    with torch.no_grad():  # left at their defaults, norms, biases and sinks hide mistakes
        for name, weight in model.state_dict().items():
            if name.endswith("tid2eid"):
                weight.copy_(torch.rand(len(weight), config.n_routed_experts).argsort()[:, : weight.shape[1]])
            if not weight.is_floating_point():
                continue
            spread = next((spread for part, spread in SPREADS.items() if part in name), (0, 0.1))
            weight.normal_(*(weight.mean(), 0.2) if "norm" in name else spread)
            if family.startswith("gemma4") and "k_norm" in name:  # where it keeps the scale of its scores
                weight *= weight.numel() ** -0.5
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    if family in BUILT_AS:
        _rename(folder, family)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": TEMPLATE}))
    return folder


def _maker(config):
    multimodal = config.model_type in (*MULTIMODAL, "mistral4")  # which transformers lists only with them
    return transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM


def _rename(folder, family):
    """Spells a deepseek_v3's config as the family does, and keeps the original for the oracle."""
    config = json.loads((folder / "config.json").read_text())
    (folder / "deepseek_v3.json").write_text(json.dumps(config))
    config["model_type"] = family
    if family == "sarvam_mla":
        rope = config.pop("rope_parameters")
        config["rope_theta"], type = rope.pop("rope_theta"), rope.pop("rope_type")
        config["rope_scaling"] = {**rope, "type": type.replace("yarn", "deepseek_yarn")}
        config["num_experts"], config["num_shared_experts"] = map(config.pop, ("n_routed_experts", "n_shared_experts"))
        config = {key: value for key, value in config.items() if key not in ("q_lora_rank", "n_group", "topk_group")}
        config |= {"head_dim": 72, "use_qk_norm": True, "architectures": ["SarvamMLAForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))


def byte_tokenizer():
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:2])
    return tokenizer


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(2, VOCABULARY, count).tolist()


def unseen_ids(count=300):
    """Text of the kind that `CALIBRATED` calibrates on."""
    return byte_tokenizer().encode(LICENCE.read_text()[3000 : 3000 + count]).ids


def oracle(folder):
    original = folder / "deepseek_v3.json"
    config = transformers.AutoConfig.from_pretrained(original if original.exists() else folder)
    options = {"attn_implementation": "eager"} if config.model_type == "gemma2" else {}  # or scores are not capped
    model, report = _maker(config).from_pretrained(
        folder, config=config, dtype=torch.float32, output_loading_info=True, **options
    )
    assert all(key.endswith("embed_scale") for key in report["missing_keys"])  # a constant, which Gemma makes again
    if config.model_type == "gpt_oss":  # transformers 5.17 ignores the config, and always clamps at 7
        for layer in model.model.layers:
            layer.mlp.experts.limit = config.swiglu_limit
    return model.eval()


def layered_oracle(folder):
    """`oracle` for a large model, plain or int4, whose layers are all alike. They take turns in one layer's memory,
    since filling gigabytes with float32 takes longer than running them."""
    config = transformers.AutoConfig.from_pretrained(folder)
    read = decoded_tensors if vars(config).pop("quantization_config", None) else stored_tensors

    def layer(number):
        return {name.split(".", 3)[3]: value for name, value in read(folder, rf"model\.layers\.{number}\.").items()}

    def fill(number):
        stored = layer(number)
        for name, value in shared.items():
            value.copy_(stored[name])

    numbers = range(config.num_hidden_layers)
    shared = {name: torch.empty(value.shape) for name, value in layer(0).items()}
    tensors = {f"model.layers.{number}.{name}": value for number in numbers for name, value in shared.items()}
    tensors |= read(folder, r"(?!model\.layers\.)")
    model, report = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=tensors, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    for number in numbers:
        model.model.layers[number].register_forward_pre_hook(lambda *_, number=number: fill(number))
    return model.eval()


class Float16Cache(transformers.DynamicCache):
    def update(self, keys, values, *arguments, **options):
        return super().update(keys.half().float(), values.half().float(), *arguments, **options)

    def update_compressed_states(self, keys, *arguments, **options):
        return super().update_compressed_states(keys.half().float(), *arguments, **options)


def oracle_logits(model, token_ids):
    options = {"cache": Float16Cache(config=model.config)} if model.config.model_type in ROUNDED_ORACLES else {}
    with torch.no_grad():
        return model(torch.tensor([token_ids]), **options).logits[0].numpy()


def logits(folder, token_ids, **options):
    with tightfit.load(folder, **options) as model:
        return model.logits(token_ids)


def kl(reference, other):
    """Nats, for each token."""
    p, q = (torch.log_softmax(torch.tensor(values, dtype=torch.float64), -1) for values in (reference, other))
    return (p.exp() * (p - q)).sum(-1).numpy()


def hardware(memory="4GB", gpu=None):
    return Hardware(Budget(memory, whole_process=False), gpu)


def planner(folder, memory="4GB", *, gpu=None, logits=True, kv=None, **options):
    """`kv` is a `KVOptions`, and the other options are those of `EngineConfig`."""
    if kv:
        options |= dict(zip(("kv", "kv_limit", "kv_policy", "kv_window", "kv_bands"), kv.arguments(), strict=True))
    found = create_planner(EngineConfig(model=folder, **options), hardware(memory, gpu), computes_logits=logits)
    return reserve_for_decision_head(found) if logits else found


def tightest_plan(planner, context):
    """A plan that streams and spills. The smallest real budget does neither: its reserves hold a whole tiny model."""
    arena_planner = planner.with_workload(Workload(reserves_own_text=True)).arena_planner
    return arena_planner.plan(arena_planner.minimum(context), context)


def decider(planner):
    return choose_decider(planner.spec, planner.prompts)


def deciding_model(folder, memory="4GB", **options):
    return plan_in_turn([planner(folder, memory, logits=False, **options)], reserved=0)[0]


def quantization(source, out, recipe, memory="4GB", *, gpu=None, threads=1):
    return QuantizeJob(EngineConfig(model=source, threads=threads), hardware(memory, gpu), out=out, recipe=recipe)


def evaluation(model, reference=None, *, memory="4GB", gpu=None, threads=None, **options):
    return EvalJob(EngineConfig(model=model, threads=threads), hardware(memory, gpu), reference=reference, **options)


def model_with(planner, plan):
    return tightfit.Model(Engine(planner, plan))


def stopping(label, share):
    """Progress that presses Ctrl-C once a share of some work is done."""

    @contextmanager
    def progress(name, total):
        done = []

        def advance(steps):
            done.append(steps)
            if name == label and sum(done) >= share * total:
                raise KeyboardInterrupt

        yield advance

    return [progress]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def edit_header(path, change):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    change(header)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def cast_experts(folder, *, layer, dtype):
    """Stores one layer's experts in another type, and so in another size."""
    from safetensors.torch import save_file

    tensors = stored_tensors(folder)
    tensors |= {name: value.to(dtype) for name, value in tensors.items() if re.search(rf"\.{layer}\..*experts", name)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def stored_tensors(folder, pattern=""):
    from safetensors.torch import load_file

    files = map(load_file, folder.glob("model*.safetensors"))
    return {name: value for file in files for name, value in file.items() if re.match(pattern, name)}


def decoded_tensors(folder, pattern=""):
    """A compressed-tensors checkpoint's tensors in float32, unpacked by that format's own library, and compensated."""
    from safetensors.torch import load_file

    unpack_from_int32 = pytest.importorskip("compressed_tensors.compressors").unpack_from_int32
    stored, tensors = stored_tensors(folder, pattern), {}
    for name, value in stored.items():
        module, kind = name.rsplit(".", 1)
        if kind == "weight_packed":
            shape = stored[f"{module}.weight_shape"].tolist()
            rows = value.flatten(0, -2)
            bits = 32 * value.shape[-1] // shape[-1]
            value = unpack_from_int32(rows, bits, torch.Size([len(rows), shape[-1]])).reshape(shape)
        if value.dtype == torch.int8:
            scales = stored[f"{module}.weight_scale"].float()
            tensors[f"{module}.weight"] = value * scales.repeat_interleave(value.shape[-1] // scales.shape[-1], -1)
        elif not kind.startswith("weight_"):
            tensors[name] = value.float() if value.is_floating_point() else value
    adapter = {
        name: value.float() for path in folder.glob("compensation/*ors") for name, value in load_file(path).items()
    }
    for name, a in adapter.items():
        if ".lora_A." in name:
            module = name.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            spellings = module, module.replace("model.language_model.", "language_model.model.")
            key = next(f"{each}.weight" for each in spellings if f"{each}.weight" in tensors)
            tensors[key] += adapter[name.replace("lora_A", "lora_B")] @ a
    by_input = json.loads((folder / "config.json").read_text())["model_type"] == "gpt_oss"
    for name in list(tensors):
        if name.endswith((".experts.gate_up_proj.weight", ".experts.down_proj.weight")):  # as floats, these are bare
            stack = tensors.pop(name)
            tensors[name.removesuffix(".weight")] = stack.mT.contiguous() if by_input else stack
    return tensors


def save_decoded(folder, out):
    from safetensors.torch import save_file

    out.mkdir()
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (out / "config.json").write_text(json.dumps(config))
    for original in folder.glob("deepseek_v3.json"):
        shutil.copy(original, out)
    save_file(decoded_tensors(folder), out / "model.safetensors", {"format": "pt"})
    return out
