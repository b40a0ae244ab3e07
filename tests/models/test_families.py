"""Compares every family with transformers, in prefill and token by token."""

import json
import re
import shutil

import numpy as np
import pytest
import tiny
import torch
from comparisons import assert_close, assert_tokens_close
from embedding_models import ENCODERS

import tightfit
from tightfit.models.registry import FAMILIES
from tightfit.runtime.batch import Batch, Segment

pytestmark = pytest.mark.usefixtures("own_cores")

TOKENS = tiny.ids(150)  # past two pages, and past every sliding window


def test_every_family_has_a_tiny_model():
    inner_types = {f"{family}_text" for family in tiny.MULTIMODAL}
    assert set(tiny.FAMILIES) <= set(FAMILIES) <= set(tiny.FAMILIES) | inner_types | set(ENCODERS) | {"kimi_k3"}


def with_yarn(family):
    """Returns the settings that give a family's tiny model YaRN scaling."""
    if family.startswith(("gemma3", "gemma4")):
        return {
            "rope_parameters": {
                "full_attention": tiny.YARN,
                "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
            }
        }
    if family.startswith("qwen4"):
        return {"rope_parameters": {**tiny.YARN, "partial_rotary_factor": 0.25}}
    stated = {"head_dim": 24} if family == "mixtral" else {}  # or transformers fails
    return {"rope_parameters": {**tiny.YARN, "mscale": 1.0, "mscale_all_dim": 0.7}, **stated}


# To phi3, "yarn" means longrope. Of the others, the first have no RoPE, and the last two have YaRN already.
WITHOUT_YARN = {"phi3", "nemotron_h", "granitemoehybrid", "kimi_linear", "glm5_next", "ministral3", "mistral4"}


@pytest.mark.parametrize(
    ("family", "yarn"),
    [(family, False) for family in tiny.FAMILIES]
    + [(family, True) for family in tiny.DISTINCT if family not in WITHOUT_YARN],
)
def test_prefill_and_decode_match_transformers(family, yarn, tmp_path):
    folder = tiny.save(tmp_path, family, torch.float32, shard_size="300KB", **with_yarn(family) if yarn else {})
    reference = tiny.oracle_logits(tiny.oracle(folder), TOKENS)
    assert_close(reference, tiny.logits(folder, TOKENS), folder)

    planner = tiny.planner(folder)
    stage = planner.load_runner(planner.plan(256))
    batches = (Batch([Segment(0, at, 1)], [True], [id], logits_for=[0]) for at, id in enumerate(TOKENS))
    assert_close(reference, np.concatenate([stage.submit(batch).logits for batch in batches]), folder)
    stage.store.close()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_each_float_type_on_each_instruction_set(dtype, isa, tmp_path):
    folder = tiny.save(tmp_path, "qwen3", dtype)
    assert tiny.kl(tiny.oracle_logits(tiny.oracle(folder), TOKENS), tiny.logits(folder, TOKENS)).mean() < 1e-4


ORIGINAL = {"original_max_position_embeddings": 64}


@pytest.mark.parametrize("spelling", ["new", "old"])
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
        {"rope_type": "yarn", "factor": 16.0, **ORIGINAL},
        {"rope_type": "yarn", "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 0.5, "truncate": False, **ORIGINAL},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_scaling(rope, spelling, tmp_path):
    folder = tiny.save(tmp_path, "llama", torch.float32, rope_parameters={**rope, "rope_theta": 500.0})
    reference = tiny.oracle_logits(tiny.oracle(folder), TOKENS)
    if spelling == "old":
        scaling = {"type" if key == "rope_type" else key: value for key, value in rope.items()}
        tiny.edit_json(folder / "config.json", rope_parameters=None, rope_scaling=scaling, rope_theta=500)
    assert_close(reference, tiny.logits(folder, TOKENS), folder)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 2}),
        ("qwen3", {**tiny.SLIDING, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}),
        ("qwen3", {"attention_bias": True}),
        ("deepseek_v3", {"rope_interleave": False, "norm_topk_prob": False, "rms_norm_eps": 0.1}),
        ("glm4_moe", {"use_qk_norm": False, "n_group": 2, "first_k_dense_replace": 0}),
        ("olmoe", {"norm_topk_prob": True, "clip_qkv": None, "attention_bias": True}),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 2, "linear_num_value_heads": 2, "attention_bias": True}),
        ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None, "attention_bias": True}),
        ("gemma4_text", {"attention_k_eq_v": True, "attention_bias": True, "use_double_wide_mlp": False}),
        (
            "nemotron_h",
            {"moe_latent_size": None, "use_bias": True, "use_conv_bias": False, "time_step_limit": [0.3, 1.0]},
        ),
        ("granitemoehybrid", {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2}),
        ("mixtral", {"sliding_window": 9}),
        ("mistral", {"sliding_window": None}),
        ("llama", {"num_key_value_heads": 4, "head_dim": 18, "intermediate_size": 101}),
    ],
)
def test_variations(family, settings, tmp_path):
    folder = tiny.save(tmp_path, family, torch.float32, **settings)
    assert_close(tiny.oracle_logits(tiny.oracle(folder), TOKENS), tiny.logits(folder, TOKENS), folder)


@pytest.mark.parametrize("spelling", ["longrope", "su"])
def test_longrope_is_chosen_by_the_context_that_is_asked_for(spelling, tmp_path):
    factors = {"short_factor": np.linspace(1, 2, 9).tolist(), "long_factor": np.linspace(1, 20, 9).tolist()}
    rope = {"rope_type": "longrope", "rope_theta": 500.0, **factors}
    folder = tiny.save(tmp_path, "phi3", torch.float32, rope_parameters=rope, original_max_position_embeddings=100)
    oracle = tiny.oracle(folder)
    old = {"rope_parameters": None, "rope_scaling": {"type": spelling, **factors}, "rope_theta": 500}
    tiny.edit_json(folder / "config.json", **old, partial_rotary_factor=0.75)
    assert_close(tiny.oracle_logits(oracle, TOKENS), tiny.logits(folder, TOKENS, context=150), folder)
    with tightfit.load(folder, memory="4GB") as model:  # however large the budget, it does not choose the long ones
        assert model.context == 100
        assert_close(tiny.oracle_logits(oracle, TOKENS[:100]), model.logits(TOKENS[:100]), folder)


def test_gemma3_in_its_published_spelling(tmp_path):
    folder = tiny.save(tmp_path, "gemma3_text", torch.float32)
    scaling = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_theta": 900, "rope_local_base_freq": 200}
    tiny.edit_json(folder / "config.json", rope_parameters=None, layer_types=None, sliding_window_pattern=3, **scaling)
    assert_close(tiny.oracle_logits(tiny.oracle(folder), TOKENS), tiny.logits(folder, TOKENS), folder)


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa", "glm5_next", "qwen4", "qwen4_moe", "deepseek_v4"])
def test_the_comparisons_above_would_notice_an_indexer_that_chose_every_token(family, checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints(family), tmp_path / "copy")
    config = (folder / "config.json").read_text()
    (folder / "config.json").write_text(re.sub(r'("index_topk"|"indexer_budget"): \d+', r"\1: 256", config))
    sparse, dense = tiny.logits(checkpoints(family), TOKENS), tiny.logits(folder, TOKENS)
    errors = np.abs(sparse - dense).max(axis=1) / sparse.std()
    assert errors[:72].max() < 0.001 and np.median(errors[76:]) > 0.02


def test_latent_attention_caches_the_latent_only(checkpoints):
    plan = tiny.planner(checkpoints("deepseek_v3")).plan(1024)
    assert plan.kv.max_bytes == 1024 * 3 * (64 + 8) * 2


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text", "sarvam_mla"])
def test_a_checkpoint_without_a_head_gives_hidden_states(family, tmp_path):
    oracle = tiny.oracle(tiny.save(tmp_path / "whole", family, torch.float32)).model
    oracle.config.tie_word_embeddings = False
    oracle.save_pretrained(tmp_path / "body")
    with torch.no_grad():
        expected = oracle(torch.tensor([TOKENS])).last_hidden_state[0].numpy()
    with tightfit.load(tmp_path / "body") as body, tightfit.load(tmp_path / "whole") as whole:
        states = body.hidden_states(TOKENS)
        assert_tokens_close(expected, states, tmp_path / "whole")
        assert np.array_equal(states, whole.hidden_states(TOKENS))
        for call in (body.logits, body.generate):
            with pytest.raises(tightfit.CheckpointError, match=r"no language-model head.*hidden_states"):
                call(TOKENS)


@pytest.mark.parametrize("family", sorted(tiny.FAMILIES.keys() - tiny.MULTIMODAL.keys() - tiny.BUILT_AS.keys()))
def test_omitted_settings_take_transformers_defaults(family, tmp_path):
    folder = tiny.save(tmp_path, family, torch.float32)
    config = json.loads((folder / "config.json").read_text())
    omitted = (
        "rope_parameters",
        "rms_norm_eps",
        "layer_norm_epsilon",
        "max_position_embeddings",
        "hidden_act",
        "layer_types",
        "sliding_window",
    )
    omitted += ("hidden_activation", "partial_rotary_factor", "query_pre_attn_scalar", "routed_scaling_factor")
    omitted += ("norm_topk_prob", "rope_interleave", "swiglu_limit", "swiglu_alpha", "linear_conv_kernel_dim")
    if family.startswith(("qwen3_5", "qwen3_next")):  # so that the default pattern has a layer of each type
        config["full_attention_interval"] = 2
    if family in ("gemma4_text", "granitemoehybrid", "kimi_linear", "deepseek_v4"):  # whose tensors depend on it
        omitted = tuple(key for key in omitted if key != "layer_types")
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in omitted}))
    oracle = tiny.oracle(folder)
    assert_close(tiny.oracle_logits(oracle, TOKENS), tiny.logits(folder, TOKENS), folder)
    decoder = tiny.planner(folder).spec.decoder
    assert decoder.max_context == oracle.config.max_position_embeddings
    eps_key = "layer_norm_epsilon" if family == "nemotron_h" else "rms_norm_eps"
    assert decoder.final_norm.eps == getattr(oracle.config, eps_key)


def test_greedy_tokens_match_transformers(tmp_path):
    folder = tiny.save(tmp_path, "mixtral", torch.float32)
    prompt = tiny.ids(20)
    options = {"max_new_tokens": 20, "do_sample": False, "repetition_penalty": 1.3, "eos_token_id": None}
    expected = tiny.oracle(folder).generate(torch.tensor([prompt]), **options)[0, 20:].tolist()
    with tightfit.load(folder) as model:
        made = model.generate(prompt, max_tokens=20, temperature=0, repetition_penalty=1.3, ignore_eos=True)
    assert made.token_ids == expected
