"""Every setting that could change the arithmetic is used, or refused by name."""

import json
import math
import shutil
from contextlib import suppress

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from tightfit import CheckpointError
from tightfit.checkpoint.config import Config
from tightfit.models.registry import build_decoder

IDS = tiny.ids(100)
FULL, SLIDING = "full_attention", "sliding_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
YARN_AMPLITUDE = 1 + 0.1 * math.log(4)
LONGROPE = {"type": "longrope", "short_factor": [1] * 12, "long_factor": [2] * 12}


def decoder(family, context=None, **settings):
    values = {**tiny.BASE, **tiny.FAMILIES[family], "model_type": family, **settings}
    return build_decoder(Config(values, "config.json"), context)


def heads(family, **settings):
    return [layer.needs.heads for layer in decoder(family, **settings).layers]


def test_mistral_with_layer_types_is_ministral(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints("mistral"), tmp_path / "copy")
    tiny.edit_json(folder / "config.json", layer_types=[FULL, SLIDING, FULL], sliding_window=8)
    ours = tiny.logits(folder, IDS)
    tiny.edit_json(folder / "config.json", model_type="ministral", architectures=["MinistralForCausalLM"])
    assert tiny.kl(tiny.oracle_logits(tiny.oracle(folder), IDS), ours).max() < 1e-3


@pytest.mark.parametrize(
    "family",
    ["llama", "mistral", "mixtral", "phi3", "granite", "granitemoe", "olmoe", "glm4_moe", "qwen3", "qwen3_moe"],
)
def test_layer_types_say_which_layers_slide(family):
    found = heads(family, layer_types=[FULL, SLIDING, FULL], sliding_window=8)
    assert [each.window for each in found] == [0, 8, 0]


@pytest.mark.parametrize(
    ("family", "settings", "windows"),
    [
        ("llama", {"sliding_window": 8}, [8, 8, 8]),
        ("mistral", {"use_sliding_window": False}, [0, 0, 0]),
        ("qwen3", {"sliding_window": 8, "max_window_layers": 0}, [0, 0, 0]),
        ("qwen3_moe", {"max_window_layers": 2}, [0, 0, 70]),
        ("gemma3_text", {"layer_types": None, "_sliding_window_pattern": 3}, [70, 70, 0]),
    ],
)
def test_windows_without_layer_types(family, settings, windows):
    assert [each.window for each in heads(family, **settings)] == windows


def test_attn_factor_multiplies_yarns_amplitude(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints("qwen3"), tmp_path / "copy")
    tiny.edit_json(folder / "config.json", rope_parameters={**YARN, "rope_theta": 500, "attention_factor": 1.0})
    expected = tiny.oracle_logits(tiny.oracle(folder), IDS)
    published = {**YARN, "attn_factor": 0.8782488562869419}  # DeepSeek-R1-0528-Qwen3-8B's, which cancels it
    tiny.edit_json(folder / "config.json", rope_parameters=None, rope_scaling=published, rope_theta=500)
    assert tiny.kl(expected, tiny.logits(folder, IDS)).max() < 1e-3


@pytest.mark.parametrize(
    ("rope", "amplitude"),
    [
        ({**YARN, "attn_factor": 0.5}, YARN_AMPLITUDE / 2),
        ({**YARN, "attn_factor": 0.5, "attention_factor": YARN_AMPLITUDE / 2}, YARN_AMPLITUDE / 2),
        ({**YARN, "attn_factor": 1, "extrapolation_factor": 1, "finetuned": True}, YARN_AMPLITUDE),
        ({**YARN, "mscale": 0.5}, 1 + 0.05 * math.log(4)),
        ({**YARN, "mscale": 1, "mscale_all_dim": 0}, YARN_AMPLITUDE),
        ({**YARN, "mscale_all_dim": 1}, 1),
        ({**LONGROPE, "short_mscale": 1.25, "long_mscale": 1.5}, 1.25),
        ({"type": "mrope", "rope_type": "default", "mrope_section": [4, 4, 4]}, 1),
    ],
)
def test_rope_amplitudes(rope, amplitude):
    assert heads("llama", rope_scaling=rope)[0].amplitude == pytest.approx(amplitude)


def test_old_scaling_that_is_added_to_a_new_config_keeps_its_theta():
    (both, *_) = heads("qwen3", rope_parameters={"rope_type": "default", "rope_theta": 1e6}, rope_scaling=YARN)
    (new, *_) = heads("qwen3", rope_parameters={**YARN, "rope_theta": 1e6})
    assert (both.frequencies, both.amplitude) == (new.frequencies, new.amplitude)


def test_dual_chunk_attention_limits_the_context_to_one_chunk():
    chunks = {"chunk_size": 512, "local_size": 64, "original_max_position_embeddings": 512}
    assert decoder("qwen2", dual_chunk_attention_config=chunks).max_context == 512


def test_norm_topk_prob_is_used_by_every_softmax_router(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints("mixtral"), tmp_path / "copy")
    tiny.edit_json(folder / "config.json", norm_topk_prob=False)
    assert not np.allclose(tiny.logits(folder, IDS), tiny.logits(checkpoints("mixtral"), IDS), atol=0.01)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "attn_logit_softcapping", 50.0),
        ("llama", "final_logit_softcapping", 30.0),
        ("llama", "attention_chunk_size", 32),
        ("llama", "no_rope_layers", [1, 0, 1]),
        ("llama", "rope_interleaved", True),
        ("llama", "residual_multiplier", 0.5),
        ("llama", "attention_multiplier", 1.0),
        ("llama", "scale_emb", 12),
        ("llama", "clip_qkv", 8.0),
        ("llama", "use_qk_norm", True),
        ("llama", "alibi", True),
        ("llama", "use_rotary", False),
        ("llama", "final_norm", False),
        ("llama", "layer_types", [FULL, "chunked_attention", FULL]),
        ("llama", "layer_types", [FULL]),
        ("mistral", "query_pre_attn_scalar", 7),
        ("qwen2", "is_causal", False),
        ("qwen3", "use_qk_norm", False),
        ("mixtral", "routed_scaling_factor", 2.5),
        ("qwen3_moe", "scoring_func", "sigmoid"),
        ("qwen3_moe", "swiglu_limit", 7.0),
        ("granite", "position_embedding_type", "nope"),
        ("gpt_oss", "hidden_act", "gelu_new"),
        ("deepseek_v3", "index_topk", 2048),
        ("deepseek_v3", "sliding_window", 8),
        ("deepseek_v3", "layer_types", [FULL, SLIDING, FULL]),
        ("qwen3_5_text", "output_gate_type", "sigmoid"),
        ("qwen3_5_text", "sliding_window", 8),
        ("gemma3_text", "rope_parameters", {FULL: {}, SLIDING: {}, "rope_theta": 5.0}),
        ("llama", "hc_mult", 4),
        ("gemma2", "use_bidirectional_attention", True),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "layer_types", [FULL, FULL, SLIDING]),
        ("gemma4", "attn_logit_softcapping", 50.0),
        ("gemma4", "per_layer_config", {"0": {"head_dim": 8}}),
        ("gemma4_text", "num_kv_shared_layers", 4),
        ("minimax_m2", "attn_type_list", [1, 0, 1]),
        ("minimax_m2", "qk_norm_type", "per_head"),
        ("smollm3", "no_rope_layers", [1, 0]),
        ("mistral4", "scoring_func", "sigmoid"),
        ("nemotron_h", "hybrid_override_pattern", "ME*X"),
        ("nemotron_h", "time_step_limit", [1, 0]),
        ("nemotron_h", "mamba_hidden_act", "gelu"),
        ("granitemoehybrid", "position_embedding_type", "alibi"),
        ("granitemoehybrid", "mamba_n_heads", 7),
        ("glm_moe_dsa", "indexer_types", ["shared", "full", "full"]),
        ("kimi_linear", "mla_use_nope", False),
        ("glm5_next", "qk_rope_head_dim", 8),
        ("glm5_next", "linear_lower_bound", 5),
        ("qwen4", "ple_layer_ids", [1]),
        ("qwen4", "indexer_kv_heads", 2),
        ("qwen4_moe", "output_gate_type", "tanh"),
        ("qwen4_moe", "ple_layer_ids", [0]),
        ("qwen4_moe", "ple_embed_dim", 130),
        ("deepseek_v4", "compress_ratios", [0, 4, 16]),
        ("deepseek_v4", "scoring_func", "sigmoid"),
    ],
)
def test_a_setting_that_the_family_lacks_is_refused(family, key, value):
    with pytest.raises(CheckpointError, match=f"config.json: {key} .* is not supported"):
        decoder(family, **{key: value})


@pytest.mark.parametrize(
    ("rope", "key"),
    [
        ({**YARN, "llama_4_scaling_beta": 0.1}, "llama_4_scaling_beta"),
        ({**YARN, "extrapolation_factor": 0}, "extrapolation_factor"),
        ({**YARN, "apply_yarn_scaling": False}, "apply_yarn_scaling"),
        ({"type": "dynamic", "factor": 1.0, "alpha": 1000.0}, "alpha"),
        ({"type": "linear", "factor": 2.0, "attention_factor": 2.0}, "attention_factor"),
        ({"factor": 8.0}, "factor"),
    ],
)
def test_a_rope_setting_that_its_type_lacks_is_refused(rope, key):
    with pytest.raises(CheckpointError, match=f"rope_scaling: {key} .* is not supported"):
        decoder("llama", rope_scaling=rope)


@pytest.mark.parametrize(
    ("family", "settings", "names"),
    [
        ("llama", {"rope_theta": 5e5, "rope_parameters": {"rope_theta": 1e4}}, "rope_theta.*rope_parameters"),
        ("llama", {"rope_scaling": YARN, "rope_parameters": {**YARN, "factor": 2}}, "factor 2.*factor 4"),
        ("llama", {"rope_scaling": {**YARN, "type": "linear"}}, "type 'linear'.*rope_type 'yarn'"),
        ("llama", {"rope_scaling": YARN, "original_max_position_embeddings": 64}, "embeddings 64.*embeddings 256"),
        ("llama", {"rope_scaling": {**YARN, "attn_factor": 0.5, "attention_factor": 1}}, "attention_f.*attn_factor"),
        ("llama", {"hidden_act": "silu", "hidden_activation": "gelu_new"}, "hidden_activation.*hidden_act"),
        ("llama", {"layer_norm_eps": 1e-3}, "layer_norm_eps.*rms_norm_eps"),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "factor 0.75.*factor 0.5"),
        ("gpt_oss", {"experts_per_token": 2}, "experts_per_token 2.*num_experts_per_tok 3"),
        ("glm4_moe", {"score_function": "softmax"}, "score_function.*scoring_func"),
        ("qwen3", {"layer_types": [SLIDING] * 3, "use_sliding_window": False}, "use_sliding_window.*layer_types"),
        ("qwen2", {"layer_types": [SLIDING] * 3, "max_window_layers": 3}, "max_window_layers.*layer_types"),
        ("gemma3_text", {"layer_types": [SLIDING] * 3, "sliding_window_pattern": 3}, "pattern.*layer_types"),
        ("minimax_m2", {"partial_rotary_factor": 1.0}, "partial_rotary_factor 1.0.*rotary_dim 16"),
        ("nemotron_h", {"hybrid_override_pattern": "M*E-"}, "layer_types.*hybrid_override_pattern"),
        ("kimi_linear", {"linear_attn_config": {"num_heads": 2}}, "linear_num_heads 4.*linear_attn_config"),
        ("deepseek_v4", {"compress_rope_parameters": {"rope_theta": 5}}, "compress_rope_parameters.*rope_parameters"),
        ("mistral", {"layer_types": [SLIDING] * 3, "sliding_window": None}, "sliding_window.*layer_types"),
        (
            "gemma3_text",
            {"rope_local_base_freq": 200, "rope_parameters": {SLIDING: {"rope_theta": 300}}},
            "rope_local_base_freq.*rope_theta",
        ),
    ],
)
def test_two_spellings_that_disagree_are_both_named(family, settings, names):
    with pytest.raises(CheckpointError, match=f"{names}.*Correct the one that is wrong"):
        decoder(family, **settings)


def test_an_unknown_model_type_lists_the_families():
    with pytest.raises(CheckpointError, match=r"model_type 'mimo' is not supported.* deepseek_v4, .* smollm3"):
        decoder("llama", model_type="mimo")


def test_a_text_setting_outside_text_config_is_refused(checkpoints):
    values = json.loads((checkpoints("qwen3_5") / "config.json").read_text())
    with pytest.raises(CheckpointError, match=r"rope_scaling .* is outside text_config"):
        build_decoder(Config({**values, "rope_scaling": YARN}, "config.json"))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_interleaved": False, "is_llama_config": True, "pretraining_tp": 2, "unsloth_fixed": True}),
        ("llama", {"_attn_implementation_autoset": True, "attention_dropout": 0.1, "num_experts_per_tok": 2}),
        ("qwen2", {"use_mrope": False, "attention_bias": True, "layer_norm_eps": 1e-6}),
        ("phi3", {"full_attn_mod": 1, "interpolate_factor": 1, "embd_pdrop": 0.1, "lm_head_bias": False}),
        ("granitemoe", {"activation_function": "swish", "router_jitter_noise": 0.1, "output_router_logits": True}),
        ("qwen3_moe", {"use_qk_norm": True, "qkv_bias": False, "shared_expert_intermediate_size": 0}),
        ("kimi_k2", {"num_beam_groups": 1, "seq_aux": True, "aux_loss_alpha": 0.001, "num_shared_experts": 1}),
        ("sarvam_mla", {"default_theta": 500.0, "moe_router_enable_expert_bias": True, "q_head_dim": 40}),
        ("gpt_oss", {"experts_per_token": 3, "initial_context_length": 4096, "hidden_act": "silu"}),
        ("qwen3_5_text", {"output_gate_type": "swish", "mtp_num_hidden_layers": 1, "mamba_ssm_dtype": "float32"}),
    ],
)
def test_published_settings_that_change_nothing_are_accepted(family, settings):
    def attention(found):
        return [each and (each.scale, each.window, each.amplitude, each.frequencies) for each in found]

    assert attention(heads(family, **settings)) == attention(heads(family))


ROPE_KEYS = st.sampled_from([*YARN, "type", "rope_theta", "mscale", "mscale_all_dim", "attn_factor", "beta_fast"])
VALUES = st.sampled_from([None, True, False, 0, -1, 0.5, 2, 256, 1e40, "yarn", "linear", "default", [], [1], {}])


@given(
    family=st.sampled_from(["llama", "phi3", "deepseek_v3", "gemma3_text", "gpt_oss"]),
    old=st.dictionaries(ROPE_KEYS, VALUES, max_size=2),
    new=st.dictionaries(ROPE_KEYS, VALUES, max_size=2),
)
def test_any_rope_settings_give_finite_numbers_or_a_refusal(family, old, new):
    try:
        found = heads(family, rope_scaling=YARN | old, rope_parameters=new)
    except CheckpointError as error:
        message = str(error)
        assert message.startswith("config.json")
    else:
        assert all(np.isfinite([each.scale, each.amplitude, *each.frequencies]).all() for each in found)


@pytest.mark.parametrize("family", tiny.DISTINCT)
def test_any_value_of_a_setting_gives_a_model_or_a_refusal(family):
    config = Config({**tiny.BASE, **tiny.FAMILIES[family], "model_type": family}, "config.json")
    keys = {*config.values, "layer_types", "linear_attn_config", "per_layer_config", "time_step_limit"} - {"model_type"}
    for key in sorted(keys):
        for value in (None, True, 0, 7, 1e40, "x", [1], ["x"], {"x": 1}):
            with suppress(CheckpointError):
                assert decoder(family, **{key: value}).layers
