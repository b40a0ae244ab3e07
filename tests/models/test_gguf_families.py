"""Compares a tiny model of every family, as llama.cpp's converter writes it, with transformers and with ours."""

import json
import re
import shutil
from functools import cache
from typing import NamedTuple

import gguf
import kimi_k3
import numpy as np
import packers
import pytest
import tiny
import torch
from comparisons import assert_close
from gguf_export import export, open_source
from gguf_files import Blocks, quantized, read_gguf, write_gguf
from gpu_models import DEVICE
from llama_cpp_converter import convert
from peft_adapters import ALL_LINEAR, IDS, trained
from safetensors.torch import load_file, save_file

import tightfit
from tightfit.errors import CheckpointError
from tightfit.models.registry import FAMILIES
from tightfit.runtime.batch import Batch, Segment

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_cores")]

TOKENS = tiny.ids(90)  # past a page, and past every sliding window


class Case(NamedTuple):
    """A family's tiny model. `settings` take away what GGUF cannot state, and `options` are the converter's."""

    family: str
    settings: dict = {}  # noqa: RUF012
    options: dict = {}  # noqa: RUF012
    published: dict = {}  # noqa: RUF012
    """Settings as the published config spells them, where the converter knows no other spelling."""


ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
LONGROPE = {"rope_type": "longrope", "short_factor": [1 + n / 8 for n in range(9)], "long_factor": [*range(1, 19, 2)]}
NO_WINDOW = {"sliding_window": None, "use_sliding_window": False}
SIGMOID = {"scoring_func": "sigmoid"}  # published configs state it, and the converter needs that
GEMMA = {
    "num_hidden_layers": 6,
    "layer_types": None,
    "query_pre_attn_scalar": 32,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 200.0},
    },
}
# There are 2 x 3 value heads, so that tiling is not its own inverse.
HYBRID = {"linear_num_value_heads": 6, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
FOUR_STREAMS = {"hc_mult": 4}
WIDE_INDEXER = {"index_head_dim": 64}
SLIDING, FULL = "sliding_attention", "full_attention"
NO_MTP = {"no_mtp": True}
RAW_CONFIG = {"raw_config": True}
DELTA = {"num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 4}
KIMI_DELTA = {**DELTA, "full_attn_layers": [2], "kda_layers": [1, 3]}
GLM_DELTA = {**DELTA, "gate_lower_bound": -5.0}
KIMI_LINEAR = {"num_shared_experts": 1, "first_k_dense_replace": 1, "moe_router_activation_func": "sigmoid"}
DEEPSEEK_V4 = {
    **{key: tiny.FAMILIES["deepseek_v4"][key] for key in ("qk_rope_head_dim", "compress_ratios", "num_hash_layers")},
    "moe_intermediate_size": 64,
}
CASES = {
    "llama": Case("llama", {"rope_parameters": {**LLAMA3, "rope_theta": 500.0}}),
    "llama-fused": Case("llama", {"rope_parameters": tiny.YARN}, {"fuse_qkv": True}),
    "mistral": Case("mistral", {"sliding_window": None}),
    "mixtral": Case("mixtral"),
    "granite": Case("granite"),
    "granitemoe": Case("granitemoe"),
    "qwen2": Case("qwen2", {**NO_WINDOW, "rope_parameters": {**tiny.YARN, "beta_fast": 4.0}}),
    "qwen2-yarn": Case("qwen2", {**NO_WINDOW, "rope_parameters": tiny.YARN}),
    "qwen3": Case("qwen3"),
    "qwen3_moe": Case("qwen3_moe", {**NO_WINDOW, "norm_topk_prob": True, "mlp_only_layers": []}),
    "olmoe": Case("olmoe", {"clip_qkv": None}),
    "olmoe-ungrouped": Case("olmoe", {"clip_qkv": None, "num_key_value_heads": 4, "num_experts_per_tok": 6}),
    "phi3": Case("phi3", {"rope_parameters": {**LONGROPE, "rope_theta": 500.0}, **ORIGINAL}),
    "phi3-no-window": Case(
        "phi3", {"rope_parameters": {**LONGROPE, "rope_theta": 500.0}, **ORIGINAL, "sliding_window": None}
    ),
    "gemma3": Case("gemma3", GEMMA),
    "gemma3_text": Case("gemma3_text", GEMMA),
    "gpt_oss": Case("gpt_oss", {"swiglu_limit": 7.0}),
    "glm4_moe": Case("glm4_moe", {"num_nextn_predict_layers": 1}),
    "deepseek_v3": Case("deepseek_v3", SIGMOID),
    "deepseek_v3-yarn": Case(
        "deepseek_v3",
        {
            **SIGMOID,
            "q_lora_rank": None,
            "attention_bias": False,
            "rope_parameters": {**tiny.YARN, "mscale": 0.7, "mscale_all_dim": 0.7},
        },
    ),
    "kimi_k2": Case("kimi_k2", SIGMOID),
    "kimi_k25": Case("kimi_k25", SIGMOID),
    "qwen3_5": Case("qwen3_5", HYBRID, NO_MTP),
    "qwen3_5_text": Case("qwen3_5_text", HYBRID),
    "qwen3_5_moe": Case("qwen3_5_moe", HYBRID, {**NO_MTP, "fuse_gate_up_exps": True}),
    "qwen3_5_moe_text": Case("qwen3_5_moe_text", HYBRID, NO_MTP),
    "gemma2": Case("gemma2", {"layer_types": None, "query_pre_attn_scalar": 32}),
    "gemma4": Case("gemma4", {"top_k_experts": 6}),  # all of them, since with fewer one token is a near tie
    "gemma4_text": Case("gemma4_text", {"layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL]}),
    "glm4_moe_lite": Case("glm4_moe_lite", SIGMOID, NO_MTP),
    "minimax_m2": Case("minimax_m2", SIGMOID),
    "ministral3": Case("ministral3"),
    "mistral3": Case("mistral3", {"sliding_window": None}),
    "qwen3_vl": Case("qwen3_vl"),
    "qwen3_vl_moe": Case("qwen3_vl_moe", {"mlp_only_layers": []}),
    "smollm3": Case("smollm3", NO_WINDOW),
    "smollm3-fourth": Case("smollm3", {**NO_WINDOW, "num_hidden_layers": 4, "no_rope_layer_interval": 4}),
    "qwen3_next": Case("qwen3_next", {**HYBRID, "mlp_only_layers": []}, NO_MTP),
    "mistral4": Case(
        "mistral4",
        {"rope_parameters": {**tiny.GROWING, "llama_4_scaling_beta": 0.1}},
        published={"architectures": ["Mistral3ForConditionalGeneration"]},
    ),
    "deepseek_v32": Case("deepseek_v32", SIGMOID | WIDE_INDEXER, NO_MTP),
    "glm_moe_dsa": Case("glm_moe_dsa", SIGMOID | WIDE_INDEXER, NO_MTP),
    "granitemoehybrid": Case(
        "granitemoehybrid",
        options=RAW_CONFIG,
        published={"layer_types": ["mamba", "attention", "mamba"], "mamba_d_head": 24},
    ),
    "nemotron_h": Case(
        "nemotron_h",
        {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]},
        published={
            "hybrid_override_pattern": "ME*E",
            "num_hidden_layers": 4,
            "layers_block_type": None,
            "norm_eps": 1e-5,
        },
    ),
    "kimi_linear": Case("kimi_linear", published={**KIMI_LINEAR, "linear_attn_config": KIMI_DELTA}),
    "glm5_next": Case(
        "glm5_next", SIGMOID | FOUR_STREAMS, NO_MTP, {"mla_use_nope": True, "linear_attn_config": GLM_DELTA}
    ),
    "qwen4_exp": Case(
        "qwen4_exp",
        {**HYBRID, "ple_layer_ids": [3], "hidden_size": 128},
        NO_MTP | RAW_CONFIG,
        {"layer_types": tiny.HYBRID["layer_types"]},
    ),
    "deepseek_v4": Case("deepseek_v4", FOUR_STREAMS | WIDE_INDEXER, published=DEEPSEEK_V4),
}
KIMI_K3_HEADS = {"kimi_k3": kimi_k3.DELTA_HEADS, "kimi_k3-same-heads": kimi_k3.HEADS}
NOT_CONVERTED = {"sarvam_mla", "ministral", "qwen4", "qwen4_text", "qwen4_moe", "qwen4_moe_text"}
NOT_READ = {"bert", "roberta", "xlm-roberta"}
# These convert to the same files as another case does.
ALIASES = {
    "gemma4_unified",
    "gemma4_unified_text",
    "qwen3_vl_text",
    "qwen3_vl_moe_text",
    "glm5_next_text",
    "qwen4_exp_text",
}


def as_published(name, folder, out):
    """Returns a copy of a tiny checkpoint with what the converter expects of the published ones."""
    shutil.copytree(folder, out)
    tensors = load_file(out / "model.safetensors")
    if name.startswith(("gemma3", "gemma4")):  # the converter cuts the embedding to the tokenizer's size
        vocabulary = {"model": {"vocab": list(range(tiny.VOCABULARY))}, "added_tokens": []}
        (out / "tokenizer.json").write_text(json.dumps(vocabulary))
    if name == "qwen3_5_text":
        attention_layer = {key: value for key, value in tensors.items() if ".layers.1." in key}
        tensors |= {"mtp.layers.0." + key.split(".layers.1.")[1]: value * 2 for key, value in attention_layer.items()}
        tensors["mtp.fc.weight"] = torch.ones(96, 192)
    if name == "kimi_linear":
        tensors = {key.replace("layers.0.block_sparse_moe", "layers.0.mlp"): value for key, value in tensors.items()}
    if name == "deepseek_v4":
        tensors = with_fp4_experts(tensors, folder)
    config = json.loads((out / "config.json").read_text())
    config.get("text_config", config).update(CASES[name].published)
    (out / "config.json").write_text(json.dumps(config))
    if name == "qwen3_vl_moe":
        tensors = {key: value.mT.contiguous() if ".experts." in key else value for key, value in tensors.items()}
    if name == "kimi_k25":
        tensors = {key.replace("model.blocks.", "model.layers."): value for key, value in tensors.items()}
        tiny.edit_json(out / "config.json", architectures=["KimiK25ForConditionalGeneration"])
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    return out


def with_fp4_experts(tensors, folder):
    """Returns DeepSeek-V4's tensors as they are published, and puts the experts' values in the checkpoint `folder`."""
    torch.manual_seed(0)
    published = {}
    for key, value in tensors.items():
        name = re.sub(r"^model\.", "", key).replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
        name = name.replace("attn.norm.", "attn.kv_norm.")
        if ".experts." in key:
            stored, tensors[key] = packers.deepseek_fp4(value)
            published |= {name.removesuffix("weight") + kind: tensor for kind, tensor in stored.items()}
        else:
            published[name] = value
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return published


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """For each case, its safetensors folder and its GGUF file."""
    root = tmp_path_factory.mktemp("converted")
    jobs = []
    for name, (family, settings, options, _) in CASES.items():
        folder = tiny.save(root / name, family, torch.float32, **settings)
        jobs.append((as_published(name, folder, root / f"{name}-published"), root / f"{name}.gguf", options))
    for name, heads in KIMI_K3_HEADS.items():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kimi_k3, "DELTA_HEADS", heads)
            patch.setitem(kimi_k3.TEXT_CONFIG["linear_attn_config"], "num_heads", heads)
            tiny.edit_json(kimi_k3.save(root / name) / "config.json", architectures=["KimiK3ForConditionalGeneration"])
    convert([*jobs, *((root / name, root / f"{name}.gguf", RAW_CONFIG) for name in KIMI_K3_HEADS)])
    return {name: (root / name, root / f"{name}.gguf") for name in (*CASES, *KIMI_K3_HEADS)}


def decoded_logits(model):
    """Returns the logits of `TOKENS`, which it feeds in one at a time."""
    planner = tiny.planner(model, context=len(TOKENS))
    runner = planner.load_runner(planner.plan(len(TOKENS)))
    batches = (Batch([Segment(0, at, 1)], [True], [id], logits_for=[0]) for at, id in enumerate(TOKENS))
    logits = np.concatenate([runner.submit(batch).logits for batch in batches])
    runner.store.close()
    return logits


def test_every_family_that_llama_cpp_converts_has_a_case():
    assert {
        "kimi_k3",
        *(case.family for case in CASES.values()),
    } == FAMILIES.keys() - NOT_CONVERTED - NOT_READ - ALIASES


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"deepseek_v4"}))
def test_prefill_and_decode_match_transformers(name, converted):
    folder, file = converted[name]
    reference = tiny.oracle_logits(tiny.oracle(folder), TOKENS)
    assert_close(reference, tiny.logits(file, TOKENS, context=len(TOKENS)), folder)
    assert_close(reference, decoded_logits(file), folder)


def test_deepseek_v4_whose_experts_stay_fp4_matches_its_published_form(converted):
    folder, file = converted["deepseek_v4"]
    published = tiny.logits(folder.with_name("deepseek_v4-published"), TOKENS, context=len(TOKENS))
    assert np.median(tiny.kl(tiny.oracle_logits(tiny.oracle(folder), TOKENS), published)) < 2e-3
    assert np.median(tiny.kl(published, tiny.logits(file, TOKENS, context=len(TOKENS)))) < 2e-4


def test_the_correction_bias_of_deepseek_v4_is_not_added_to_its_routers_logits(converted):
    weight_map = open_source(converted["deepseek_v4"][1]).weight_map
    assert "correction_bias" in weight_map.vectors[1]
    assert [weight.tables.keys() for weight in weight_map.linears[1]["router"]] == [{"data"}]


def test_kimi_k3_which_transformers_lacks_matches_its_safetensors(converted):
    folder, file = converted["kimi_k3"]
    assert_close(tiny.logits(folder, TOKENS), tiny.logits(file, TOKENS), folder)


def test_the_first_files_of_qwen3_next_have_its_fused_projection(converted, tmp_path):
    folder, file = converted["qwen3_next"]
    architecture, metadata, tensors = read_gguf(file)
    original = load_file(folder / "model.safetensors")
    for layer in (0, 2):
        del tensors[f"blk.{layer}.attn_qkv.weight"], tensors[f"blk.{layer}.attn_gate.weight"]
        fused = original[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]
        tensors[f"blk.{layer}.ssm_in.weight"] = fused.numpy()
    older = write_gguf(tmp_path / "older.gguf", architecture, metadata, tensors)
    assert_close(tiny.logits(file, TOKENS), tiny.logits(older, TOKENS), folder)


def test_longrope_has_its_short_factors_unless_a_longer_context_is_asked_for(converted):
    folder, file = converted["phi3"]
    with tightfit.load(file) as model:
        assert model.context == 64
        assert_close(tiny.oracle_logits(tiny.oracle(folder), TOKENS[:64]), model.logits(TOKENS[:64]), folder)


def whole_kv_b(metadata, tensors, *, keep_halves=False):
    """As DeepSeek's files were before the converter split `kv_b`."""
    metadata["deepseek2.attention.key_length"] = metadata.pop("deepseek2.attention.key_length_mla")
    metadata["deepseek2.attention.value_length"] = metadata.pop("deepseek2.attention.value_length_mla")
    metadata["deepseek2.attention.head_count_kv"] = 4
    take = tensors.get if keep_halves else tensors.pop
    for layer in range(3):
        keys, values = (take(f"blk.{layer}.attn_{half}_b.weight") for half in "kv")
        tensors[f"blk.{layer}.attn_kv_b.weight"] = np.concatenate([keys.swapaxes(1, 2), values], 1).reshape(-1, 64)


def whole_kv_b_and_halves(metadata, tensors):
    whole_kv_b(metadata, tensors, keep_halves=True)


def single_experts(metadata, tensors):
    """As Mixtral's first files were."""
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{number}"): matrix for number, matrix in enumerate(tensors.pop(name))}


def ollama_gemma3(metadata, tensors):
    metadata["gemma3.rope.global.freq_base"] = metadata.pop("gemma3.rope.freq_base")
    metadata["gemma3.rope.local.freq_base"] = metadata.pop("gemma3.rope.freq_base_swa")
    for key in ("rope.scaling.type", "rope.scaling.factor", "attention.layer_norm_rms_epsilon"):
        del metadata[f"gemma3.{key}"]
    metadata |= {"gemma3.context_length": 131072, "gemma3.final_logit_softcapping": 30.0, "gemma3.vision.patch_size": 2}
    tensors |= dict.fromkeys(("v.blk.0.attn_q.weight", "mm.mm_soft_emb_norm.weight"), np.ones((2, 2), np.float32))


def ollama_qwen3_5(metadata, tensors):
    del metadata["qwen35.attention.recurrent_layers"]
    metadata |= {"qwen35.full_attention_interval": 2, "qwen35.attention.head_count_kv": [0, 2, 0]}
    metadata |= {"qwen35.ssm.v_head_reordered": True, "qwen35.rope.mrope_interleaved": True, "qwen35.image_token_id": 7}
    for name in list(tensors):
        tensors[name.replace("ssm_dt.bias", "ssm_dt")] = tensors.pop(name)
    tensors["mtp.fc.weight"] = np.ones((2, 2), np.float32)


def ollama_gpt_oss(metadata, tensors):
    del metadata["gpt-oss.rope.scaling.type"], metadata["gpt-oss.expert_feed_forward_length"]
    del metadata["gpt-oss.rope.scaling.yarn_truncate"]
    for key in list(metadata):
        metadata[key.replace("gpt-oss.", "gptoss.")] = metadata.pop(key)
    for name in list(tensors):
        renamed = name.replace("attn_output", "attn_out").replace("post_attention_norm", "ffn_norm")
        tensors[renamed.replace("attn_sinks.weight", "attn_sinks")] = tensors.pop(name)
    return "gptoss"


@pytest.mark.parametrize(
    ("name", "respell"),
    [
        ("kimi_k2", whole_kv_b),
        ("kimi_k2", whole_kv_b_and_halves),
        ("mixtral", single_experts),
        ("gemma3", ollama_gemma3),
        ("qwen3_5", ollama_qwen3_5),
        ("gpt_oss", ollama_gpt_oss),
    ],
)
def test_older_files_and_those_of_ollama_give_the_same_logits(name, respell, converted, tmp_path):
    folder, file = converted[name]
    architecture, metadata, tensors = read_gguf(file)
    architecture = respell(metadata, tensors) or architecture
    respelled = write_gguf(tmp_path / "model.gguf", architecture, metadata, tensors)
    assert_close(tiny.logits(file, TOKENS), tiny.logits(respelled, TOKENS, context=128), folder)


@pytest.mark.parametrize(
    ("name", "type_name"),
    [
        ("granitemoe", "Q8_0"),
        ("qwen3_5_moe", "Q4_0"),
        ("qwen3_5_text", "Q8_0"),
        ("deepseek_v3", "Q4_0"),
        ("deepseek_v3-yarn", "Q8_0"),
        ("gpt_oss", "MXFP4"),
        ("qwen3_next", "Q8_0"),
    ],
)
def test_a_quantized_file_matches_its_decoded_weights_at_every_budget(name, type_name, converted, tmp_path):
    architecture, metadata, tensors = read_gguf(converted[name][1])
    blocks = {
        key: quantized(values, type_name)
        for key, values in tensors.items()
        if key.endswith(".weight") and values.ndim > 1 and values.shape[-1] % 32 == 0 and "gate_inp" not in key
    }
    block_type = gguf.GGMLQuantizationType[type_name]
    decoded = {key: gguf.quants.dequantize(tensor.data, block_type) for key, tensor in blocks.items()}
    file = write_gguf(tmp_path / "blocks.gguf", architecture, metadata, tensors | blocks)
    reference = tiny.logits(write_gguf(tmp_path / "decoded.gguf", architecture, metadata, tensors | decoded), TOKENS)

    assert np.median(tiny.kl(reference, tiny.logits(file, TOKENS, device=DEVICE))) < 2e-4
    logits = tiny.logits(file, TOKENS, context=128)
    for on_cpu in (logits, decoded_logits(file)):  # its kernels round activations to int8, which tips some routers
        assert np.median(tiny.kl(reference, on_cpu)) < 1e-2
    assert np.array_equal(logits, tiny.logits(file, TOKENS, context=128, memory=tiny.planner(file).minimum(128)))


def test_nvfp4_takes_a_scale_for_each_matrix_and_for_each_expert(converted, tmp_path):
    architecture, metadata, tensors = read_gguf(converted["glm4_moe"][1])
    random = np.random.default_rng(0)
    stored, decoded = {}, {}
    for module in ("blk.0.attn_output", "blk.1.ffn_down_exps"):
        *rows, columns = tensors[f"{module}.weight"].shape
        blocks = random.integers(0, 256, (*rows, columns // 64, 36), np.uint8)
        blocks[..., :4] = random.integers(0x30, 0x40, blocks[..., :4].shape)  # E4M3 scales from 0.5 to 2
        blocks = blocks.reshape(*rows, -1)
        scales = random.uniform(0.01, 0.05, rows[:-1] or 1).astype(np.float32)
        stored |= {f"{module}.weight": Blocks("NVFP4", blocks), f"{module}.scale": scales}
        unscaled = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4)
        decoded[f"{module}.weight"] = (unscaled.T * scales).T
    reference = tiny.logits(write_gguf(tmp_path / "decoded.gguf", architecture, metadata, tensors | decoded), TOKENS)
    logits = tiny.logits(write_gguf(tmp_path / "blocks.gguf", architecture, metadata, tensors | stored), TOKENS)
    assert np.median(tiny.kl(reference, logits)) < 1e-3


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama-fused", ALL_LINEAR),
        ("granite", {"target_modules": ["k_proj", "lm_head"], "modules_to_save": ["q_proj"]}),
        ("gemma3_text", {"target_modules": ["q_proj"], "modules_to_save": ["input_layernorm"]}),
        ("qwen3_5", ALL_LINEAR),
        ("qwen3_5_text", {"target_modules": ["q_proj"], "modules_to_save": ["linear_attn"]}),
        ("deepseek_v3", {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]}),
        ("kimi_k2", {"target_modules": ["kv_b_proj"], "r": 40, "lora_alpha": 80}),
    ],
)
def test_a_peft_adapter_gives_what_it_does_in_peft_at_every_budget(name, settings, converted, tmp_path):
    folder, file = converted[name]
    expected = trained(folder, tmp_path, **settings)
    logits = tiny.logits(file, IDS, adapter=tmp_path, context=128)
    assert tiny.kl(expected, tiny.logits(file, IDS)).mean() > 0.005
    assert np.median(tiny.kl(expected, logits)) < 1e-4
    least = tiny.planner(file, adapter=tmp_path).minimum(128)
    assert np.array_equal(logits, tiny.logits(file, IDS, adapter=tmp_path, context=128, memory=least))


@pytest.mark.parametrize(("name", "module"), [("mistral", "k_proj"), ("qwen3_5", "out_proj"), ("kimi_k2", "kv_b_proj")])
def test_the_gpu_back_end_follows_the_stored_order_too(name, module, converted, tmp_path):
    folder, file = converted[name]
    expected = trained(folder, tmp_path, target_modules=[module], lora_alpha=40)
    assert np.median(tiny.kl(expected, tiny.logits(file, IDS, adapter=tmp_path, device=DEVICE))) < 2e-4


@pytest.mark.parametrize("name", ["mixtral", "qwen3_5_moe"])
def test_an_adapter_of_single_experts_applies_to_their_stacks(name, converted, tmp_path):
    folder, file = converted[name]
    torch.manual_seed(0)
    factors = {}
    for key, matrix in tiny.stored_tensors(folder, r".*\.experts\.[1-3]\.").items():
        module = f"base_model.model.{key.removesuffix('.weight')}"
        factors[f"{module}.lora_A.weight"] = 0.1 * torch.randn(4, matrix.shape[1])
        factors[f"{module}.lora_B.weight"] = 0.1 * torch.randn(matrix.shape[0], 4)
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text("{}")
    expected = tiny.logits(folder, TOKENS, adapter=tmp_path)
    assert tiny.kl(expected, tiny.logits(file, TOKENS)).mean() > 0.005
    assert_close(expected, tiny.logits(file, TOKENS, adapter=tmp_path), folder)


@pytest.mark.parametrize("policy", ["window", "salient", "spectral"])
def test_a_kv_limit_rotates_adjacent_pairs_as_it_does_halves(policy, converted):
    folder, file = converted["granite"]
    text = tiny.ids(600)
    options = {"kv_limit": 320, "kv_policy": policy, "context": 640}
    expected = tiny.logits(folder, text, **options)
    assert tiny.kl(expected, tiny.logits(file, text))[-100:].mean() > 1e-3
    assert_close(expected, tiny.logits(file, text, **options), folder)


@pytest.mark.parametrize("codec", ["int8", "affine4", "rotated3"])
def test_a_kv_codec_loses_no_more_with_adjacent_pairs(codec, converted):
    text = tiny.ids(400)
    from_safetensors, from_gguf = (
        tiny.kl(tiny.logits(model, text), tiny.logits(model, text, kv=codec)).mean() for model in converted["mistral"]
    )
    assert 0 < from_gguf < 1.3 * from_safetensors


# The setting that llama.cpp would not follow in each of these, although its converter writes the file.
INEXPRESSIBLE = {
    "deepseek_v3": "q_a_proj.bias",
    "kimi_k3": "linear_num_heads",
    "olmoe": "num_key_value_heads",
    "qwen2": "rope_parameters",
    "smollm3": "no_rope_layers",
}
EXPORTED = sorted({*CASES, *KIMI_K3_HEADS} - INEXPRESSIBLE.keys())
# llama.cpp also takes the parts of these tensors, and we write the parts.
FUSED_TENSORS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    **{f"hc_{block}_down_inject": (f"hc_{block}_down", f"hc_{block}_inject") for block in ("attn", "ffn")},
}
# The converter's keys that llama.cpp does not read, or that only restate its defaults.
NEEDLESS_KEYS = {
    "gpt_oss": {"rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"},
    "smollm3-fourth": {"attention.rope_pattern"},
    "kimi_linear": {"attention.value_length"},
    "glm5_next": {"attention.indexer.types"},
    "granitemoehybrid": {"rope.freq_base", "rope.dimension_count", "context_length"},  # it has no RoPE
    "nemotron_h": {"rope.dimension_count", "context_length"},
    "phi3": {"context_length"},  # ours ends with the window
}
# The converter counts an MTP block for these, of which the checkpoints have none or only a part.
MTP_KEYS = {"block_count", "nextn_predict_layers", "attention.recurrent_layers"}
WITHOUT_MTP_HEAD = {"glm4_moe", "qwen3_5_text"}


@pytest.fixture(scope="module")
def exported(converted):
    """Returns a function that gives a case's source and our file of it in F32."""

    @cache
    def export_case(name):
        folder, _ = converted[name]
        source = folder.with_name("deepseek_v4-published") if name == "deepseek_v4" else folder
        return source, export(source, folder.with_name(f"{name}-ours.gguf"))

    return export_case


def own_keys(architecture, metadata):
    return {key.split(".", 1)[1]: value for key, value in metadata.items() if key.startswith(f"{architecture}.")}


@pytest.mark.parametrize("name", EXPORTED)
def test_our_file_has_the_metadata_and_the_tensors_that_the_converter_writes(name, converted, exported):
    their_architecture, their_metadata, theirs = read_gguf(converted[name][1])
    architecture, metadata, ours = read_gguf(exported(name)[1])
    assert architecture == ("llama" if name == "mistral3" else their_architecture)

    expected = own_keys(their_architecture, their_metadata)
    keys = own_keys(architecture, metadata)
    for key in ("full_attention_interval", "rope.dimension_sections"):  # its defaults are for full-size models
        expected.pop(key, None)
    for key in expected.keys() - NEEDLESS_KEYS.get(name, set()) - (MTP_KEYS if name in WITHOUT_MTP_HEAD else set()):
        assert keys.get(key) == pytest.approx(expected[key]), key

    for tensor, values in theirs.items():
        if name in WITHOUT_MTP_HEAD and tensor.startswith("blk.3."):
            continue
        if tensor in ours:
            found = ours.pop(tensor)
        else:
            module = tensor.split(".")[2]
            parts = [ours.pop(tensor.replace(module, part)) for part in FUSED_TENSORS[module]]
            found = np.concatenate(parts, axis=max(0, values.ndim - 2))
        if name == "nemotron_h" and re.search(
            r"attn_[qk]\.", tensor
        ):  # it pairs their rows, for a RoPE that is not there
            found, values = np.sort(found, axis=0), np.sort(values, axis=0)
        np.testing.assert_allclose(found, values, rtol=1e-5, strict=True, err_msg=tensor)
    assert not ours


@pytest.mark.parametrize("name", EXPORTED)
def test_our_file_gives_the_logits_of_its_source(name, exported):
    source, file = exported(name)
    tokens = TOKENS[:70] if name == "phi3" else TOKENS
    expected, found = (tiny.logits(model, tokens, context=len(tokens)) for model in (source, file))
    assert np.median(tiny.kl(expected, found)) < (2e-4 if name == "deepseek_v4" else 1e-5)  # FP4 rounds its inputs


@pytest.mark.parametrize("name", EXPORTED)
def test_a_gguf_source_carries_over(name, exported):
    _, file = exported(name)
    *_, metadata, tensors = read_gguf(file)
    *_, new_metadata, new_tensors = read_gguf(export(file, file.with_name(f"{name}-again.gguf")))
    for key in metadata.keys() | new_metadata.keys():
        assert key.startswith("general.") or new_metadata.get(key) == pytest.approx(metadata.get(key)), key
    assert new_tensors.keys() == tensors.keys()
    for tensor, values in tensors.items():
        np.testing.assert_allclose(new_tensors[tensor], values, rtol=1e-5, strict=True, err_msg=tensor)


@pytest.mark.parametrize(("name", "setting"), INEXPRESSIBLE.items())
def test_what_llama_cpp_would_not_follow_is_refused_by_name(name, setting, exported):
    with pytest.raises(CheckpointError, match=setting):
        exported(name)
