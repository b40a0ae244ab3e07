"""Masks that are not causal, positions that repeat, and embeddings as input."""

from contextlib import closing

import numpy as np
import pytest
import tiny
from masked_batches import WIDTH, batch_of, final_states, oracle_states, question_mask

from tightfit import TightfitError
from tightfit.kv.masks import MaskRun
from tightfit.kv.options import KVOptions
from tightfit.runtime.batch import Batch, InputEmbeddings, Segment, bidirectional_mask
from tightfit.runtime.offline_batch_planner import LocalOfflinePlanner

SHORT = question_mask(20, [5, 9, 1], 3)
LONG = question_mask(410, [7, 150, 30, 64], 40)


def offline_runner(folder, tokens, longest=0):
    spec = tiny.planner(folder).spec
    planner = LocalOfflinePlanner(spec.decoder, spec.layers, spec.weight_map, spec.device, 0, longest_sequence=longest)
    return planner.load_runner(planner.minimum(tokens), tokens)


@pytest.mark.parametrize("family", ["llama", "sarvam_mla"])
def test_a_mask_matches_transformers(checkpoints, family, float32_activations):
    folder = checkpoints(family)
    both_ways = bidirectional_mask([Segment(sequence=None, position=0, tokens=70)])
    masks = [SHORT, question_mask(100, [7, 90, 30], 10), both_ways]
    with offline_runner(folder, 384) as runner:
        states = final_states(runner, *masks)
    model = tiny.oracle(folder)
    np.testing.assert_allclose(states, np.concatenate([oracle_states(model, mask) for mask in masks]), atol=0.02)


@pytest.mark.parametrize(("family", "precision"), [("llama", "bf16"), ("sarvam_mla", "int4")])
def test_a_long_sequence_has_the_same_bits_in_pieces_and_when_it_spills(checkpoints, family, precision):
    folder = checkpoints(family, precision)
    with offline_runner(folder, 768) as runner:
        expected = final_states(runner, LONG).tobytes()
        assert final_states(runner, SHORT, LONG).tobytes().endswith(expected)
    with offline_runner(folder, 100, longest=768) as runner:
        assert final_states(runner, LONG).tobytes() == expected
        assert runner.store.kv.store.page_count == 0

    planner = tiny.planner(folder)
    with closing(planner.load_runner(tiny.tightest_plan(planner, 768))) as runner:
        spilled_bytes = []
        files = runner.store.kv.store.files
        trim = files.trim
        files.trim = lambda: (spilled_bytes.append(files.file_bytes), trim())
        assert final_states(runner, LONG).tobytes() == expected
        assert max(spilled_bytes) > 0


def test_a_long_sequence_needs_memory_only_for_one_layers_keys_and_values(checkpoints):
    spec = tiny.planner(checkpoints("sarvam_mla")).spec

    def minimum(longest):
        arguments = spec.decoder, spec.layers, spec.weight_map, spec.device, 0
        return LocalOfflinePlanner(*arguments, longest_sequence=longest).minimum(64)

    latent_bytes = 2 * (64 + 8)
    assert minimum(32768) - minimum(0) < 1.05 * 32768 * latent_bytes


def test_embeddings_can_take_the_place_of_ids(checkpoints):
    folder = checkpoints("llama")
    table = tiny.stored_tensors(folder)["model.embed_tokens.weight"].float().numpy()
    ids = tiny.ids(30)

    def hidden(**inputs):
        batch = Batch([Segment(sequence=None, position=0, tokens=30)], [False] * 30, want_hidden=True, **inputs)
        return runner.submit(batch).hidden

    with offline_runner(folder, 64) as runner:
        from_embeddings = hidden(embeddings=InputEmbeddings(table, rows=ids))
        assert from_embeddings.shape == (30, WIDTH)
        assert np.array_equal(from_embeddings, hidden(token_ids=ids))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([MaskRun(9, 0)], "fewer tokens"),
        ([MaskRun(10, 0), MaskRun(1, 0)], "more tokens"),
        ([MaskRun(11, 0)], "does not lie within"),
        ([MaskRun(10, 0, end=11)], "none beyond"),
        ([MaskRun(10, 0, end=9)], "its own tokens"),
        ([MaskRun(5, 0), MaskRun(5, 0, gap=(2, 6))], "its own tokens"),
    ],
)
def test_a_mask_that_does_not_fit_its_batch_is_refused(checkpoints, mask, message):
    batch = batch_of([MaskRun(10, 0)])
    batch.mask = mask
    with offline_runner(checkpoints("llama"), 64) as runner, pytest.raises(ValueError, match=message):
        runner.submit(batch)


@pytest.mark.parametrize(
    ("family", "options", "mask", "message"),
    [
        ("qwen3_5", {}, SHORT, "layers all have full attention"),
        ("mistral", {}, SHORT, "layers all have full attention"),
        ("llama", {"kv": KVOptions.parse("affine4")}, SHORT, "Leave out --kv"),
        ("llama", {}, LONG, "has 701 tokens, and this KV cache holds 256"),
    ],
)
def test_a_state_that_cannot_take_a_mask_is_refused(checkpoints, family, options, mask, message):
    planner = tiny.planner(checkpoints(family), **options)
    with closing(planner.load_runner(planner.plan(256))) as runner, pytest.raises(TightfitError, match=message):
        final_states(runner, mask)
