"""Translating GGUF's metadata and tensor names. tests/models/test_gguf_families.py checks the results' logits."""

import math
from contextlib import suppress

import numpy as np
import pytest
from gguf_files import quantized, write_gguf
from hypothesis import given
from hypothesis import strategies as st

from tightfit import CheckpointError
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.gguf.architectures import ARCHITECTURES
from tightfit.formats.resolver import WeightResolver
from tightfit.layers.rope import read_rope
from tightfit.models.registry import build_decoder

KEYS = {
    "block_count": 2,
    "context_length": 256,
    "embedding_length": 64,
    "feed_forward_length": 32,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
EXPERTS = {"expert_count": 8, "expert_used_count": 2, "expert_feed_forward_length": 32}
LATENT = {
    **EXPERTS,
    "expert_gating_func": 2,
    "attention.kv_lora_rank": 32,
    "attention.key_length": 24,
    "attention.value_length": 16,
    "rope.dimension_count": 8,
}
DELTA_NET = {f"ssm.{key}": 4 for key in ("conv_kernel", "group_count", "state_size", "time_step_rank", "inner_size")}
HYBRID = {**DELTA_NET, **EXPERTS, "expert_shared_feed_forward_length": 32}
INDEXER = {f"attention.indexer.{key}": 16 for key in ("head_count", "key_length", "top_k")}
INDEXED = {**LATENT, **INDEXER, "attention.q_lora_rank": 32}
MAMBA = {**DELTA_NET, "ssm.inner_size": 128, "attention.head_count_kv": [0, 2]}
KIMI_DELTA = {"attention.head_count_kv": [0, 1], "kda.head_dim": 16, "ssm.conv_kernel": 4}
STREAMS = {
    "hyper_connection.count": 2,
    "hyper_connection.sinkhorn_iterations": 2,
    "hyper_connection.epsilon": 1e-6,
    "swiglu_clamp_exp": [7.0, 7.0],
}
OWN_KEYS = {
    "deepseek2": LATENT,
    "deepseek32": INDEXED,
    "deepseek4": {
        **EXPERTS,
        **INDEXER,
        **STREAMS,
        **{f"attention.{key}": 32 for key in ("key_length", "q_lora_rank", "output_lora_rank", "sliding_window")},
        "attention.head_count_kv": 1,
        "attention.output_group_count": 2,
        "attention.compress_ratios": [0, 4],
        "attention.compress_rope_freq_base": 1e5,
        "rope.dimension_count": 8,
    },
    "glm-dsa": INDEXED,
    "glm5-next": {**INDEXED, **KIMI_DELTA, **STREAMS, "rope.dimension_count": 0, "attention.indexer.kpool": 4},
    "granitehybrid": {**MAMBA, "logit_scale": 2.0},
    "kimi-k3": {
        **LATENT,
        **KIMI_DELTA,
        **dict.fromkeys(("activation.situ_beta", "activation.situ_linear_beta"), 2.0),
        "attn_res.block_size": 2,
    },
    "kimi-linear": {**LATENT, **KIMI_DELTA},
    "mistral4": {**LATENT, "expert_gating_func": 1},
    "nemotron_h": {**MAMBA, "attention.head_count_kv": 0, "feed_forward_length": [0, 32]},
    "nemotron_h_moe": {**HYBRID, "attention.head_count_kv": 0, "feed_forward_length": [0, 32]},
    "qwen3next": HYBRID,
    "qwen4exp": {
        **HYBRID,
        **INDEXER,
        "full_attention_interval": 2,
        "attention.compress_ratios": [0, 4],
        "hyper_connection.count": 2,
        "hyper_connection.low_rank": 32,
    },
    "gemma4": {
        "attention.sliding_window": 8,
        "attention.sliding_window_pattern": [True, False],
        "attention.key_length": 16,
        "attention.key_length_swa": 8,
    },
    "glm4moe": EXPERTS,
    "gpt-oss": {**EXPERTS, "attention.sliding_window": 8},
    "gptoss": {**EXPERTS, "attention.sliding_window": 8},
    "granite": {"logit_scale": 2.0},
    "granitemoe": {**EXPERTS, "logit_scale": 2.0},
    "minimax-m2": EXPERTS,
    "olmoe": EXPERTS,
    "qwen35": DELTA_NET,
    "qwen35moe": HYBRID,
    "qwen3moe": EXPERTS,
    "qwen3vlmoe": EXPERTS,
}
OWN_TENSORS = {"gemma4": {"rope_freqs.weight": np.array([1, 1, *[1e30] * 6], np.float32)}}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
VECTOR = np.ones(8, np.float32)


def opened(folder, architecture, keys=(), tensors=(), metadata=()):
    """Opens a model that has little more than its metadata."""
    keys = KEYS | OWN_KEYS.get(architecture, {}) | dict(keys)
    metadata = {f"{architecture}.{key}": value for key, value in keys.items() if value is not None} | dict(metadata)
    tensors = {"token_embd.weight": np.ones((10, 64), np.float32), **OWN_TENSORS.get(architecture, {}), **dict(tensors)}
    return Checkpoint(write_gguf(folder / "model.gguf", architecture, metadata, tensors))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture_gives_a_config_that_its_family_takes(architecture, tmp_path):
    decoder = build_decoder(opened(tmp_path, architecture).config)
    assert (len(decoder.layers), decoder.vocab_size, decoder.max_context) == (2, 10, 256)
    assert decoder.is_moe == ("expert_count" in OWN_KEYS.get(architecture, {}))


def test_the_first_files_of_glm_5_2_get_its_shared_indexers(tmp_path):
    keys = {"block_count": 8, "context_length": 1 << 20}
    checkpoint = opened(tmp_path, "glm-dsa", keys, tensors={"blk.3.indexer.k_norm.weight": VECTOR})
    assert "".join(kind[0] for kind in checkpoint.config.values["indexer_types"]) == "fffsssfs"
    assert not checkpoint.tensors.has_prefix("model.layers.3.")


def test_an_unknown_architecture_is_named_beside_the_supported_ones(tmp_path):
    with pytest.raises(CheckpointError, match=r"architecture 'mamba', which is not .*: deepseek2, .*llama, .*qwen3moe"):
        opened(tmp_path, "mamba")


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("llama", {"attention.max_alibi_bias": 8.0}),
        ("llama", {"a_later_setting": False}),
        ("llama", {"attention.causal": False}),
        ("llama", {"attention.head_count_kv": [2, 4]}),
        ("llama", {"attention.value_length": 8}),
        ("llama", {"rope.dimension_count": 0}),
        ("gemma4", {"feed_forward_length": [32, 48]}),
        ("gemma4", {"rope.dimension_count_swa": 4}),
        ("deepseek4", {"swiglu_clamp_exp": [7.0, 9.0]}),
        ("qwen4exp", {"attention.compress_ratios": [0, 0]}),
        ("qwen4exp", {"ple.layers": [0, 1]}),
        ("minimax-m2", {"expert_gating_func": 1}),
        ("llama", {"rope.scaling.type": "later"}),
        ("llama", {"rope.scaling.attn_factor": 2.0}),
        ("llama", {"rope.scaling.yarn_attn_factor": 2.0, **YARN}),
        ("llama", {"rope.scaling.yarn_ext_factor": 0.0, **YARN}),
        ("llama", {"nextn_predict_layers": 2}),
        ("llama", {"block_count": None}),
        ("granite", {"rope.scaling.finetuned": False}),
        ("gemma3", {"final_logit_softcapping": 30.0}),
        ("gpt-oss", {"attention.sliding_window_pattern": [True]}),
        ("gpt-oss", {"rope.freq_base_swa": 5.0}),
        ("qwen3moe", {"expert_weights_scale": 2.0}),
        ("qwen35", {"ssm.v_head_reordered": False}),
        ("deepseek2", {"expert_gating_func": None}),
        ("deepseek2", {"attention.temperature_scale": 0.1}),
    ],
)
def test_a_key_that_would_change_the_answer_is_refused_by_name(architecture, keys, tmp_path):
    with pytest.raises(CheckpointError, match=f"model.gguf, {architecture}.* {next(iter(keys))}"):
        opened(tmp_path, architecture, keys)


def test_weights_in_a_hadamard_basis_are_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"prism\.hadamard\.version"):
        opened(tmp_path, "qwen3", metadata={"prism.hadamard.version": 1})


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"cls.output.weight": VECTOR}, "has the tensor cls.output.weight"),
        ({"blk.0.attn_q.later": VECTOR}, "has the tensor blk.0.attn_q.later"),
        ({"blk.0.ssm_out.weight": VECTOR}, "has the tensor blk.0.ssm_out.weight"),
        ({"blk.0.ffn_norm.weight": VECTOR, "blk.0.post_attention_norm.weight": VECTOR}, "has both blk.0.ffn_norm"),
        ({"blk.0.attn_qkv.bias": VECTOR}, "attn_qkv.bias has only 8 rows"),
        ({"rope_factors_long.weight": VECTOR}, "should have rope_factors_short.weight"),
        ({"rope_freqs.weight": VECTOR.astype(np.float16)}, "should have rope_freqs.weight"),
    ],
)
def test_a_tensor_that_has_no_place_is_refused_by_name(tensors, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        opened(tmp_path, "llama", tensors=tensors)


def test_what_has_no_effect_is_accepted(tmp_path):
    keys = {"expert_count": 0, "attention.head_count_kv": [2, 2], "ssm.state_size": 128, "nextn_predict_layers": 1}
    names = ("v.patch_embd.weight", "mtp.fc.weight", "blk.1.nextn.enorm.weight", "blk.0.attn_q.input_scale")
    checkpoint = opened(tmp_path, "granite", keys, dict.fromkeys(names, VECTOR))
    assert [tensor.name for tensor in checkpoint.tensors] == ["model.embed_tokens.weight"]
    assert len(build_decoder(checkpoint.config).layers) == 1


def test_a_fused_tensors_scale_goes_to_each_part_and_a_stacks_to_each_expert(tmp_path):
    tensors = {
        "blk.0.attn_qkv.weight": quantized(np.ones((128, 64)), "Q8_0"),
        "blk.0.attn_qkv.scale": VECTOR[:1],
        "blk.0.ffn_up_exps.weight": quantized(np.ones((8, 32, 64)), "Q8_0"),
        "blk.0.ffn_up_exps.scale": VECTOR,
    }
    checkpoint = opened(tmp_path, "qwen3moe", tensors=tensors)
    stored = {tensor.name: tensor.extent for tensor in checkpoint.gguf.tensors}
    resolver = WeightResolver(checkpoint)

    values = resolver.matrix("model.layers.0.self_attn.v_proj", 32, 64).tables
    assert values["data"].extent.offset == stored["blk.0.attn_qkv.weight"].offset + 96 * 68
    assert values["global_scale"].extent == stored["blk.0.attn_qkv.scale"]
    expert = resolver.matrix("model.layers.0.mlp.experts.up_proj", 32, 64, stack=8).slice_stack(3).tables
    assert expert["global_scale"].extent == (0, stored["blk.0.ffn_up_exps.scale"].offset + 12, 4)


USUAL_AMPLITUDE = 1 + 0.1 * math.log(4)


@pytest.mark.parametrize(("stated", "amplitude"), [(USUAL_AMPLITUDE, USUAL_AMPLITUDE), (1 / USUAL_AMPLITUDE, 1)])
def test_yarns_amplitude_may_be_restated_or_cancelled(stated, amplitude, tmp_path):
    config = opened(tmp_path, "qwen3", {**YARN, "rope.scaling.yarn_attn_factor": stated}).config
    assert read_rope(config, 16).amplitude == pytest.approx(amplitude)


@pytest.mark.parametrize(("layers", "scalar"), [(48, 32), (62, 16)])
def test_only_gemma3_27b_scales_its_scores_by_the_hidden_size(layers, scalar, tmp_path):
    keys = {"block_count": layers, "attention.key_length": 32}
    assert opened(tmp_path, "gemma3", keys).config.values["query_pre_attn_scalar"] == scalar


@pytest.mark.parametrize(
    ("architecture", "stated", "truncate"),
    [("gpt-oss", None, False), ("gptoss", None, False), ("gpt-oss", True, True), ("qwen3", None, True)],
)
def test_only_gpt_oss_has_an_untruncated_ramp_where_the_file_does_not_say(architecture, stated, truncate, tmp_path):
    config = opened(tmp_path, architecture, {**YARN, "rope.scaling.yarn_truncate": stated}).config
    assert config.values["rope_parameters"]["truncate"] is truncate


@pytest.mark.parametrize(
    ("tokens", "stated", "groups"), [(129280, None, (8, 4)), (129280, 1, (1, 1)), (9, None, (1, 1))]
)
def test_deepseek_v3_has_its_expert_groups_where_the_file_does_not_say(tokens, stated, groups, tmp_path):
    keys = {"expert_count": 256, "expert_group_count": stated}
    config = opened(tmp_path, "deepseek2", keys, {"token_embd.weight": np.ones((tokens, 1), np.float32)}).config
    assert (config.values["n_group"], config.values["topk_group"]) == groups


ROUTER = {"expert_shared_count": 1, "expert_weights_scale": 2.5, "expert_weights_norm": True, "expert_gating_func": 2}
ROUTER |= {"leading_dense_block_count": 1, "expert_group_count": 1, "expert_group_used_count": 1}
HEADS = {"attention.key_length": 32, "attention.value_length": 32, "rope.freq_base": 1e6}
ORIGINAL_CONTEXT = {"rope.scaling.original_context_length": 64}
MLA_HALVES = {"attention.key_length": 40, "attention.value_length": 32, "attention.head_count_kv": 1}
MLA_HALVES |= {"attention.key_length_mla": 24, "attention.value_length_mla": 16, "attention.q_lora_rank": 32}
QWEN3_5 = {"rope.dimension_sections": [3, 3, 2, 0], "rope.dimension_count": 16, "full_attention_interval": 4}


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("llama", {**HEADS, "vocab_size": 10, "rope.dimension_count": 32}),
        ("qwen3moe", {**HEADS, "expert_shared_feed_forward_length": 0}),
        ("qwen35moe", {**HEADS, **QWEN3_5, "feed_forward_length": None, "nextn_predict_layers": 1}),
        ("gemma3", {**HEADS, "attention.sliding_window": 8, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0}),
        ("gpt-oss", {**HEADS, **YARN, **ORIGINAL_CONTEXT}),
        ("glm4moe", {**HEADS, **ROUTER, "rope.dimension_count": 16, "nextn_predict_layers": 1}),
        ("deepseek2", {**ROUTER, **MLA_HALVES, **YARN, **ORIGINAL_CONTEXT, "rope.scaling.yarn_log_multiplier": 0.1}),
        ("phi3", {**ORIGINAL_CONTEXT, "rope.dimension_count": 16, "attention.sliding_window": 0}),
    ],
)
def test_the_keys_of_published_files_are_accepted(architecture, keys, tmp_path):
    publishers = {"quantize.imatrix.file": "a.dat", "general.base_model.0.name": "A", "general.tags": ["a"]}
    assert build_decoder(opened(tmp_path, architecture, keys, metadata=publishers).config).layers


@given(st.sampled_from(list(ARCHITECTURES)), st.data())
def test_any_value_of_a_key_gives_a_model_or_a_checkpoint_error(tmp_path_factory, architecture, data):
    names = st.sampled_from([*KEYS, *OWN_KEYS.get(architecture, {}), *YARN, "attention.key_length", "rope.freq_base"])
    values = st.sampled_from([None, 0, 1, 3, -1, 1 << 31, 0.5, math.nan, True, "yarn", [0, 0], [1, 2], ["a"]])
    keys = data.draw(st.dictionaries(names, values, min_size=1, max_size=2))
    with suppress(CheckpointError):
        assert build_decoder(opened(tmp_path_factory.getbasetemp(), architecture, keys).config).layers
