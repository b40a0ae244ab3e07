"""Publishers spell settings and store tensors in other ways than transformers saves them. Both give the same logits."""

import json
import re
import shutil

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import save_file

import tightfit
from tightfit import CheckpointError

pytestmark = pytest.mark.usefixtures("own_cores")

IDS = tiny.ids(100)
YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 64}
DELTA_SECTION = {"num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 4}
DELTA_KEYS = ["layer_types", "linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim"]


def respell(folder, removed, added):
    """Changes the text model's settings."""
    config = json.loads((folder / "config.json").read_text())
    text_config = config.get("text_config", config)
    for key in removed:
        del text_config[key]
    text_config.update(added)
    (folder / "config.json").write_text(json.dumps(config))


def restore(folder, change):
    """Stores what `change` makes of the checkpoint's tensors."""
    tensors = {name: value.contiguous().clone() for name, value in change(tiny.stored_tensors(folder)).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("family", "removed", "added"),
    [
        ("minimax_m2", ["rope_parameters"], {"rope_theta": 5e6, "attn_type_list": [1] * 3, "use_routing_bias": True}),
        ("gemma2", ["layer_types"], {"sliding_window_size": 70, "hidden_act": "gelu_pytorch_tanh"}),
        ("gemma4", ["per_layer_config"], {"global_head_dim": 32, "num_global_key_value_heads": 1}),
        ("smollm3", ["layer_types", "no_rope_layers"], {"max_window_layers": 28}),
        ("nemotron_h", ["layers_block_type"], {"hybrid_override_pattern": "ME*-", "time_step_limit": [0, 1e308]}),
        ("granitemoehybrid", [], {"layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "nope"}),
        ("glm_moe_dsa", ["indexer_types"], {"index_topk_freq": 4, "layer_types": ["deepseek_sparse_attention"] * 3}),
        ("glm_moe_dsa", ["indexer_types", "mlp_layer_types"], {"index_topk_pattern": "FFS"}),
        ("qwen4_exp", [], {"layer_types": tiny.HYBRID["layer_types"], "full_attention_interval": 2}),
        (
            "kimi_linear",
            DELTA_KEYS,
            {"linear_attn_config": {**DELTA_SECTION, "kda_layers": [1, 3], "full_attn_layers": [2]}, "rope_theta": 1e4},
        ),
        (
            "glm5_next",
            [*DELTA_KEYS, "linear_lower_bound"],
            {"linear_attn_config": {**DELTA_SECTION, "kda_layers": [0, 2], "full_attn_layers": [1]}, "mhc": True},
        ),
    ],
)
def test_published_settings(family, removed, added, checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints(family), tmp_path / "copy")
    respell(folder, removed, added)
    assert np.array_equal(tiny.logits(folder, IDS), tiny.logits(checkpoints(family), IDS))


def test_deepseek_v4_as_it_is_published(tmp_path):
    folder = tiny.save(tmp_path, "deepseek_v4", rope_scaling=YARN)
    expected = tiny.logits(folder, IDS)
    removed = ["rope_parameters", "layer_types", "mlp_layer_types", "compress_rates", "partial_rotary_factor"]
    added = {"rope_scaling": YARN, "compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1, "qk_rope_head_dim": 8}
    respell(folder, removed, added)

    def published(name):
        name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
        return name.replace(".attn.norm.", ".attn.kv_norm.")

    restore(folder, lambda tensors: {published(name): value for name, value in tensors.items()})
    assert np.array_equal(tiny.logits(folder, IDS), expected)


def experts_by_input(tensors):
    return {name: value.mT if ".experts." in name else value for name, value in tensors.items()}


def dense_layer_as_mlp(tensors):
    return {name.replace("layers.0.block_sparse_moe", "layers.0.mlp"): value for name, value in tensors.items()}


def with_unused_keys(tensors):
    return tensors | {"model.layers.4.self_attn.k_proj.weight": tensors["model.layers.1.self_attn.k_proj.weight"]}


def ngram_tables_whole(tensors):
    whole = {}
    for name in sorted(tensors):
        table = re.sub(r"shard_\d\.", "", name)
        whole[table] = torch.cat([whole[table], tensors[name]]) if table in whole else tensors[name]
    assert len(whole) < len(tensors)
    return whole


@pytest.mark.parametrize(
    ("family", "change"),
    [("kimi_linear", dense_layer_as_mlp), ("gemma4_text", with_unused_keys), ("qwen4_moe", ngram_tables_whole)],
)
def test_published_tensors(family, change, checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints(family), tmp_path / "copy")
    restore(folder, change)
    assert np.array_equal(tiny.logits(folder, IDS), tiny.logits(checkpoints(family), IDS))


@pytest.mark.parametrize("width", [48, 64, 96])  # at the first and the last, one of an expert's matrices is square
def test_experts_that_are_stored_by_input(width, quantize, tmp_path):
    saved = tiny.save(tmp_path / "saved", "qwen3_vl_moe", moe_intermediate_size=width)
    published = shutil.copytree(saved, tmp_path / "published")
    restore(published, experts_by_input)
    assert np.array_equal(tiny.logits(published, IDS), tiny.logits(saved, IDS))
    quantize(saved, tmp_path / "one")
    quantize(published, tmp_path / "other")
    assert np.array_equal(tiny.logits(tmp_path / "one", IDS), tiny.logits(tmp_path / "other", IDS))


def test_ngram_tables_stay_on_disk(checkpoints, tmp_path):
    small = tiny.planner(checkpoints("qwen4_moe"))
    large = tiny.planner(tiny.save(tmp_path, "qwen4_moe", ngram_vocab_size_base=50_000))
    table_bytes = sum(part.size for part in large.spec.weight_map.table_parts())
    assert table_bytes > 25_000_000
    assert large.plan(256).arena_bytes == small.plan(256).arena_bytes
    with tightfit.load(tmp_path) as model:
        assert model.generate(IDS[:20], max_tokens=4, ignore_eos=True).stats.bytes_read < table_bytes / 5


@pytest.mark.parametrize(
    ("family", "suffix", "change", "message"),
    [
        ("deepseek_v4", "tid2eid", lambda values: values + 1, r"tid2eid has \[.*8.*0 to 7"),
        ("deepseek_v4", "tid2eid", lambda values: values * 0, r"tid2eid has \[0, 0, 0\].*must be distinct"),
        ("deepseek_v4", "tid2eid", lambda values: values.float(), "tid2eid is F32 .* implies I32 or I64"),
        ("qwen4_moe", "ngram_heads_offsets", lambda values: values + 99, "shard_0.weight .* need row"),
        ("qwen4_moe", "ngram_heads_vocab_sizes", lambda values: values * 0, "vocab_sizes has 0"),
    ],
)
def test_a_damaged_table_of_indices_is_refused(family, suffix, change, message, checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints(family), tmp_path / "copy")
    restore(
        folder,
        lambda tensors: {name: change(each) if name.endswith(suffix) else each for name, each in tensors.items()},
    )
    with pytest.raises(CheckpointError, match=message):
        tiny.logits(folder, IDS)
