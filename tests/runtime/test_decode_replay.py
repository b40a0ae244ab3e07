"""A decode graph outlives the pages that it was captured on, and gives the bits that the layers' Python does."""

from contextlib import closing
from unittest.mock import Mock

import pytest
import tiny

from tightfit.kv.options import KVOptions
from tightfit.runtime.batch import Batch, Segment
from tightfit.runtime.decode_replay import DecodeReplay

PROMPTS = (380, 250, 182, 113)  # each begins a page at another step
STEPS = 20
IDS = tiny.ids(max(PROMPTS) + STEPS)


def decode(planner):
    """Returns each step's logits, and how many of the steps ran the layers' Python."""
    with closing(planner.load_runner(planner.plan(4096))) as runner:
        for sequence, length in enumerate(PROMPTS):
            runner.submit(Batch([Segment(sequence, 0, length)], [False] * length, IDS[:length]))
        runner.run_layers = Mock(wraps=runner.run_layers)
        logits = []
        for step in range(STEPS):
            segments = [Segment(sequence, length + step, 1) for sequence, length in enumerate(PROMPTS)]
            ids = [IDS[segment.position] for segment in segments]
            batch = Batch(segments, [True] * len(ids), ids, logits_for=range(len(ids)))
            logits.append(runner.submit(batch).logits.tobytes())
        return logits, runner.run_layers.call_count


@pytest.mark.parametrize(
    ("family", "kv"),
    [
        ("llama", KVOptions()),
        ("llama", KVOptions.parse("projected16/rotated3")),
        ("llama", KVOptions.parse("affine4", 320)),
        ("gpt_oss", KVOptions.parse("int8")),
        ("gemma4_text", KVOptions()),
        ("qwen3_5_moe", KVOptions()),
        ("deepseek_v3", KVOptions()),
        ("deepseek_v32", KVOptions()),
        ("deepseek_v4", KVOptions()),
    ],
)
def test_sequences_that_begin_pages_keep_the_batchs_graph(family, kv, checkpoints, monkeypatch):
    planner = tiny.planner(checkpoints(family), kv=kv)
    replayed, captures = decode(planner)
    assert captures == 1
    monkeypatch.setattr(DecodeReplay, "can_capture", staticmethod(lambda batch: False))
    assert decode(planner) == (replayed, STEPS)
