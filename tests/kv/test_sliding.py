"""Sliding layers, which free the pages behind their window."""

from unittest.mock import Mock

import numpy as np
import pytest
import tiny

import tightfit
from tightfit.runtime.batch import Batch, Segment

TOKENS = 8192
WINDOW = 512


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Gemma 3 270M's layers and window, but far narrower."""
    return tiny.save(
        tmp_path_factory.mktemp("gemma"),
        "gemma3_text",
        hidden_size=32,
        intermediate_size=32,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=16,
        num_hidden_layers=18,
        layer_types=(["sliding_attention"] * 5 + ["full_attention"]) * 3,
        sliding_window=WINDOW,
        max_position_embeddings=32768,
    )


def test_gemma_holds_little_more_than_its_windows_and_full_layers(gemma):
    needed_bytes = (3 * TOKENS + 15 * WINDOW) * 2 * 16 * 2
    with tightfit.load(gemma, context=TOKENS) as model:
        answer = model.generate(tiny.ids(TOKENS - 100), max_tokens=100, ignore_eos=True)
    assert needed_bytes <= answer.stats.kv_bytes <= 1.15 * needed_bytes


def test_the_heap_is_no_larger_even_for_a_prompt_in_one_chunk(gemma):
    needed_bytes = (3 * TOKENS + 15 * WINDOW) * 2 * 16 * 2
    planner = tiny.planner(gemma)
    runner = planner.load_runner(planner.plan(TOKENS))
    start = runner.store.kv.reserve()
    assert runner.store.kv.reserve([Segment(0, 0, TOKENS)]) - start <= 1.15 * needed_bytes
    runner.close()


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss", "mistral"])
def test_freeing_pages_changes_no_bit_and_decode_is_still_replayed(family, checkpoints):
    ids = tiny.ids(400)
    decode = [False] * 250 + [True] * 150
    planner = tiny.planner(checkpoints(family))
    runner = planner.load_runner(planner.plan(512))
    keeping_all = runner.submit(Batch([Segment(None, 0, 400)], decode, ids, want_hidden=True)).hidden
    runner.run_layers = Mock(wraps=runner.run_layers)
    steps = [slice(0, 250), *(slice(position, position + 1) for position in range(250, 400))]
    sliding = [
        runner.submit(Batch([Segment(0, step.start, len(ids[step]))], decode[step], ids[step], want_hidden=True)).hidden
        for step in steps
    ]
    assert runner.store.kv.pools[0].block_tables[0].freed_pages == 4
    assert runner.run_layers.call_count == 2  # the prompt, and the first step of four pages
    runner.close()
    assert np.array_equal(np.concatenate(sliding), keeping_all)


def test_a_context_within_the_window_can_still_be_truncated(gemma):
    planner = tiny.planner(gemma)
    assert planner.plan(WINDOW).capacity.can_truncate and not planner.plan(2 * WINDOW).capacity.can_truncate
