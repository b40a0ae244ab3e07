"""Kimi K3, which transformers does not have, against a forward pass in torch."""

import json
import shutil

import gpu_models
import kimi_k3
import numpy as np
import pytest
import tiny
from comparisons import assert_close

import tightfit
from tightfit import CheckpointError
from tightfit.runtime.batch import Batch, Segment

pytestmark = pytest.mark.usefixtures("own_cores")

TOKENS = tiny.ids(150)
ANSWER = {"max_tokens": 12, "temperature": 1, "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return kimi_k3.save(tmp_path_factory.mktemp("kimi_k3"))


@pytest.fixture(scope="module")
def reference(folder):
    return kimi_k3.Reference(tiny.stored_tensors(folder)).logits(TOKENS)


def test_prefill_and_decode_match_torch(folder, reference):
    assert_close(reference, tiny.logits(folder, TOKENS), folder)
    planner = tiny.planner(folder)
    runner = planner.load_runner(planner.plan(256))
    batches = (Batch([Segment(0, at, 1)], [True], [id], logits_for=[0]) for at, id in enumerate(TOKENS))
    assert_close(reference, np.concatenate([runner.submit(batch).logits for batch in batches]), folder)
    runner.close()


def test_a_gpu_matches_torch(folder, reference):
    planner = gpu_models.on_gpu(folder)
    runner = planner.load_runner(planner.plan(256))
    assert_close(reference, gpu_models.logits(runner, TOKENS, sampled=4), folder)
    runner.close()


def test_no_bit_depends_on_the_budget_a_draft_or_a_cached_prefix(folder):
    def outputs(model):
        with model:
            chats = [model.chat([{"role": "user", "content": "Tell me a story. " * 5}], **ANSWER) for _ in range(2)]
            return model.logits(TOKENS).tobytes(), [chat.token_ids for chat in chats]

    expected = outputs(tightfit.load(folder, context=256))
    planner = tiny.planner(folder, threads=3, draft="lookup")
    assert outputs(tiny.model_with(planner, tiny.tightest_plan(planner, 256))) == expected


def test_a_calibrated_copy_matches_its_decoded_weights(folder, quantize, tmp_path):
    quantize(folder, out := tmp_path / "out", bits=8, **tiny.CALIBRATED)
    decoded = kimi_k3.Reference(tiny.decoded_tensors(out)).logits(TOKENS)
    planner = gpu_models.on_gpu(out)  # whose stand-in does not round the activations
    runner = planner.load_runner(planner.plan(256))
    assert_close(decoded, gpu_models.logits(runner, TOKENS, sampled=4), out)
    runner.close()
    assert np.median(tiny.kl(decoded, tiny.logits(out, TOKENS))) < 0.005  # the bound for int8 activations
    assert (
        json.loads((out / "config.json").read_text())["quantization_config"]["quantization_status"] == "tightfit-only"
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"attn_res_block_size": None}, "has the tensor .*_res_"),
        ({"mla_use_output_gate": False}, "has the tensor .*g_proj"),
        ({"latent_moe_use_norm": False}, "has the tensor .*routed_expert_norm"),
        ({"activation_situ_beta": -1}, "activation_situ_beta"),
    ],
)
def test_a_config_that_disagrees_with_the_tensors_is_refused(changes, cause, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    tiny.edit_json(copy / "config.json", text_config=kimi_k3.TEXT_CONFIG | changes)
    with pytest.raises(CheckpointError, match=cause):
        tiny.planner(copy)
