"""Decode graphs, and the cache of experts that the GPU keeps by itself. Without a GPU, Triton's interpreter runs them.

It is slow, so the models are the smallest that have every kind of launch.
"""

from contextlib import closing
from dataclasses import replace

import gpu_cases as cases
import numpy as np
import pytest
import tiny
import torch
from call_counting import counting
from gpu_models import CUDA, DEVICE, logits, on_gpu
from hypothesis import given, settings
from hypothesis import strategies as st

from tightfit.kv.options import KVOptions
from tightfit.memory.expert_cache import ExpertCache
from tightfit.runtime.batch import Batch, Segment
from tightfit.runtime.decode_graph import DecodeGraphCache

pytest.importorskip("triton")
from tightfit.memory.offloaded_experts import OffloadedExperts
from tightfit.ops.gpu import triton_backend
from tightfit.ops.gpu.expert_slots import ExpertLayer
from tightfit.ops.gpu.triton_backend import TritonBackend

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("own_cores"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

SMALL = {"hidden_size": 32, "head_dim": 16, "num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": 64}
DENSE = SMALL | {"intermediate_size": 8, "num_hidden_layers": 2 if CUDA else 1}
HYBRID = SMALL | {
    "intermediate_size": 8,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
SPARSE = SMALL | {"moe_intermediate_size": 40, "num_hidden_layers": 2, "mlp_only_layers": [], "num_experts": 8}


@pytest.fixture(autouse=True)
def with_kernels(monkeypatch):
    monkeypatch.setattr("tightfit.ops.gpu.discovery.open_backend", TritonBackend)


def run_steps(planner, prompts, steps):
    """Each step gives some sequences so many sampled tokens. Returns the logits of all those tokens."""
    draw, lengths, found = np.random.default_rng(0), dict(enumerate(prompts)), []
    with closing(planner.load_runner(planner.plan(1024))) as stage:
        for sequence, length in lengths.items():
            stage.submit(
                Batch([Segment(sequence, 0, length)], [False] * length, draw.integers(64, size=length).tolist())
            )
        for step in steps:
            segments = [Segment(sequence, lengths[sequence], tokens) for sequence, tokens in step.items()]
            count = sum(step.values())
            ids = draw.integers(64, size=count).tolist()
            found.append(stage.submit(Batch(segments, [True] * count, ids, logits_for=range(count))).logits)
            lengths |= {sequence: lengths[sequence] + tokens for sequence, tokens in step.items()}
    return np.concatenate(found)


def check_graphs(monkeypatch, planner, prompts, steps):
    """Checks that graphs change no bit, and returns how many were recorded."""
    captures = counting(monkeypatch, TritonBackend, "capture")
    replayed = run_steps(planner, prompts, steps)
    monkeypatch.setattr(DecodeGraphCache, "can_capture", lambda self, batch: False)
    np.testing.assert_array_equal(replayed, run_steps(planner, prompts, steps))
    return len(captures)


def test_one_graph_serves_every_batch_of_its_size(monkeypatch, tmp_path):
    """Across the end of a page, for other sequences, in another order, and for a draft of two tokens."""
    planner = on_gpu(tiny.save(tmp_path, "llama", torch.float32, **DENSE))
    steps = [{0: 1, 1: 1}] * 3 + [{2: 1}, {2: 1, 0: 1}, {1: 2}, {0: 1}]
    assert check_graphs(monkeypatch, planner, [62, 2, 1], steps) == 2


def test_a_graph_is_recorded_again_for_more_pages_than_its_tables_hold(monkeypatch, tmp_path):
    monkeypatch.setattr(triton_backend, "_LEAST_GRAPH_PAGES", 1)
    monkeypatch.setattr(triton_backend, "_GRAPH_PAGES_MARGIN", 1)
    planner = on_gpu(tiny.save(tmp_path, "llama", torch.float32, **DENSE))
    assert check_graphs(monkeypatch, planner, [63], [{0: 1}] * 3) == 2


def test_a_graph_keeps_to_its_own_recurrent_states(monkeypatch, tmp_path):
    planner = on_gpu(tiny.save(tmp_path, "qwen3_5_text", torch.float32, **HYBRID))
    assert check_graphs(monkeypatch, planner, [2, 1], [{0: 1}, {1: 1}, {0: 1}, {1: 1}]) == 2


@pytest.mark.skipif(not CUDA, reason="a prompt that has pages to encode takes the interpreter minutes")
def test_a_graph_sees_the_pages_that_are_encoded_between_steps(monkeypatch, checkpoints):
    planner = on_gpu(checkpoints("llama"), kv=KVOptions.parse("affine4"))
    assert check_graphs(monkeypatch, planner, [250, 300], [{0: 1, 1: 1}] * 140) == 1


def test_offloaded_experts_give_the_bits_of_resident_ones(monkeypatch, tmp_path):
    """The layers' experts differ in size, and the prompt wants more in a layer than there are slots.

    A copy that fails leaves the cache sound.
    """
    folder = tiny.save(tmp_path, "qwen3_moe", torch.float32, **SPARSE, num_experts_per_tok=2)
    tiny.cast_experts(folder, layer=1, dtype=torch.bfloat16)
    ample, ids = on_gpu(folder), [each % 64 for each in tiny.ids(12)]
    plan = ample.plan(64)
    with closing(ample.load_runner(plan)) as stage:
        assert isinstance(stage.store.experts, ExpertCache)
        expected = logits(stage, ids, 4)
    assert len(plan.slots.classes) == 2
    tight = replace(plan, slots=plan.slots.scaled(5, min_largest=2), host=plan.host._replace(slots=plan.slots))
    captures = counting(monkeypatch, TritonBackend, "capture")
    with closing(ample.load_runner(tight)) as stage:
        experts = stage.store.experts
        assert isinstance(experts, OffloadedExperts)
        np.testing.assert_array_equal(logits(stage, ids, 4), expected)
        assert len(captures) == 1 and experts.hits > 0 and experts.misses > 12

        with monkeypatch.context() as failing, pytest.raises(ZeroDivisionError):
            failing.setattr(stage.store.backend.transfers, "upload", lambda runs: 1 / 0)
            logits(stage, ids, 4)
        stage.free(0)
        np.testing.assert_array_equal(logits(stage, ids, 4), expected)


EXPERT_BYTES, LAYERS, EXPERTS = 4096 * 5, 3, 5


@settings(max_examples=40 if CUDA else 6)
@given(
    st.integers(3, 9),
    st.lists(
        st.tuples(
            st.integers(0, LAYERS - 1), st.lists(st.integers(0, EXPERTS - 1), min_size=1, max_size=3), st.integers()
        ),
        min_size=4,
        max_size=12,
    ),
)
def test_the_cache_has_what_was_chosen_and_evicts_the_least_used(count, calls):
    with closing(cases.Rig(TritonBackend, DEVICE)) as rig:
        backend, keys = rig.backend, LAYERS * EXPERTS
        on_host = rig.arena.bytes[: keys * EXPERT_BYTES].reshape(keys, -1)
        on_host[:] = rig.random.integers(256, size=on_host.shape)
        counts = rig.random.random(keys)  # so that no two are equal
        slots = backend.expert_slots(
            slot_starts=range(0, count * EXPERT_BYTES, EXPERT_BYTES),
            host_starts=range(0, keys * EXPERT_BYTES, EXPERT_BYTES),
            counts=counts,
            most_experts=EXPERTS,
        )
        cached, hits, misses = {}, 0, 0  # each cached key's place
        for layer, chosen, lent in calls:
            slots.lend(lent := lent % (count - 2))
            slots.begin(decay=0.9, amount=1.0)
            own = ExpertLayer(layer * EXPERTS, EXPERTS, top_k=1, largest_bytes=EXPERT_BYTES)
            starts = slots.fetch(own, torch.tensor(chosen, dtype=torch.int32, device=backend.device)).tolist()

            wanted = {own.first_key + expert: starts[expert] for expert in chosen}
            for key, start in wanted.items():
                assert start >= lent * EXPERT_BYTES
                np.testing.assert_array_equal(
                    backend.read(backend.array(start, (EXPERT_BYTES,), "uint8")), on_host[key]
                )
            cached = {key: start for key, start in cached.items() if start >= lent * EXPERT_BYTES}
            hits += len(wanted.keys() & cached.keys())
            misses += len(wanted.keys() - cached.keys())
            others = sorted(cached.keys() - wanted.keys(), key=lambda key: -counts[key])
            cached = {key: cached[key] for key in others[: count - lent - len(wanted)]} | wanted
            counts *= 0.9
            np.add.at(counts, np.add(chosen, own.first_key), 1)
            assert slots.hits_and_misses() == [hits, misses]
