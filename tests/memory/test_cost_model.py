"""What makes decoding faster changes no bit: decode graphs, experts that are read ahead, and remembered use counts."""

import random
from contextlib import closing

import gguf_llama
import numpy as np
import pytest
import tiny
from call_counting import counting
from commands import forked

from tightfit import ops
from tightfit.engine.speed_estimate import estimate_speed
from tightfit.errors import CheckpointError
from tightfit.formats.gguf import BLOCK_TYPES
from tightfit.memory import bandwidth_probe, expert_predictions
from tightfit.memory.cost_model import (
    Bandwidth,
    Overheads,
    matmuls_per_token,
    routed_bytes,
    streamed_bytes,
    token_bytes_by_type,
    token_seconds,
)
from tightfit.memory.expert_cache import ExpertCache
from tightfit.memory.expert_stats import ExpertStats
from tightfit.memory.planner import ArenaPlanner
from tightfit.models.decoder import DecoderLayer
from tightfit.platform.async_reader import AsyncReader
from tightfit.platform.files import ReadPriority
from tightfit.runtime.batch import Batch, Segment
from tightfit.runtime.decode_replay import DecodeReplay

IDS = tiny.ids(140)


def decode(stage, between=lambda at: None):
    stage.submit(Batch([Segment(0, 0, 50), Segment(1, 0, 9)], [False] * 59, IDS[:59]))
    found = []
    for at, id in enumerate(IDS[59:]):
        batch = Batch([Segment(0, 50 + at, 1), Segment(1, 9 + at, 1)], [True] * 2, [id, id], logits_for=[0, 1])
        found.append(stage.submit(batch).logits.tobytes())
        between(at)
    stage.close()
    return found


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "glm4_moe", "qwen3_5_moe", "gemma3_text"])
def test_a_decode_graph_gives_the_bits_that_python_does(family, checkpoints, monkeypatch):
    planner, played = tiny.planner(checkpoints(family)), counting(monkeypatch, DecodeReplay, "replay")
    stage = planner.load_runner(planner.plan(512))
    replayed = decode(stage, lambda at: at == 20 and stage.fork(0, 2))
    assert len(played) > 70
    monkeypatch.setattr(DecodeReplay, "can_capture", staticmethod(lambda batch: False))
    assert decode(planner.load_runner(planner.plan(512))) == replayed


def plan_with_some_experts(planner):
    weight_map = planner.spec.weight_map
    arena_planner = ArenaPlanner(weight_map, planner.kv, overhead_bytes=0, vocab_size=0)
    budget = arena_planner.minimum(512) + weight_map.dense_bytes + 9 * max(weight_map.slot_bytes.values())
    return arena_planner.plan(budget, 512)


def with_some_experts(planner):
    return planner.load_runner(plan_with_some_experts(planner))


def test_experts_that_are_read_ahead_change_nothing(checkpoints, monkeypatch):
    planner, reads = tiny.planner(checkpoints("granitemoe")), counting(monkeypatch, ExpertCache, "_read")
    expected = decode(planner.load_runner(planner.plan(512)))
    reads.clear()
    assert decode(with_some_experts(planner)) == expected
    assert any(len(arguments) == 5 for arguments in reads)  # with a priority


def test_experts_are_read_ahead_during_a_layer_that_has_none(tmp_path, monkeypatch):
    layers = ["linear_attention", "moe", "full_attention", "moe", "mlp", "moe"]
    planner = tiny.planner(tiny.save(tmp_path, "nemotron_h", num_hidden_layers=6, layers_block_type=layers))
    expected = decode(planner.load_runner(planner.plan(512)))
    reads = counting(monkeypatch, ExpertCache, "_read")
    assert decode(with_some_experts(planner)) == expected
    assert {layer for _, layer, _, _, *priority in reads if priority == [ReadPriority.LIKELY]} == {1, 3, 5}


@pytest.mark.parametrize("fails", [False, True])
def test_wrong_prefetches_change_nothing_and_keep_no_slot(fails, checkpoints, monkeypatch):
    planner = tiny.planner(checkpoints("granitemoe"))
    expected = decode(planner.load_runner(planner.plan(512)))
    choices = random.Random(0)
    monkeypatch.setattr(DecoderLayer, "predict_experts", lambda *_: choices.sample(range(6), 6))
    monkeypatch.setattr(expert_predictions, "_MIN_ACCURACY", 0)
    stage = with_some_experts(planner)
    cache = stage.store.experts
    prefetched_for_next_token = []

    def between_tokens(_):
        prefetched_for_next_token.extend(cache._prefetched)
        held_slots = np.isinf(cache._policy._priorities).sum() - cache._lent_slots
        assert held_slots == len(cache._prefetched) + len(cache._cancelled)
        if fails:
            stage.store.reader.wait_idle()
            for key, contents in cache._prefetched.items():
                contents.pending.future.error = CheckpointError("The disk was unplugged.")
                stage.store._host_arena.bytes[cache._slot_addresses[cache._policy.slot_of[key]] :][:8192] = 255

    assert decode(stage, between_tokens) == expected
    assert prefetched_for_next_token and max(prefetched_for_next_token) < 6  # they are the first layer's


def test_streaming_costs_more_than_the_slower_of_arithmetic_and_reading(checkpoints):
    planner = tiny.planner(checkpoints("llama"))
    weight_map = planner.spec.weight_map
    arena_planner = ArenaPlanner(weight_map, planner.kv, overhead_bytes=0, vocab_size=0)
    plan = arena_planner.plan(arena_planner.minimum(64), 64)
    a_second_each = Bandwidth(weight_map.dense_bytes, streamed_bytes(weight_map, plan))

    def seconds(**overheads):
        return token_seconds(weight_map, plan, a_second_each, Overheads(**overheads))

    assert seconds() == pytest.approx(1)
    assert seconds(compute_share=0.5, disk_share=0.5) == pytest.approx(2)
    assert seconds(compute_share=0.5) == pytest.approx(1.5)
    assert seconds(operation_seconds=0.01) > 1 + 0.01 * matmuls_per_token(weight_map, plan)


@pytest.mark.parametrize(("family", "priority"), [("llama", ReadPriority.AHEAD), ("granitemoe", ReadPriority.LIKELY)])
def test_the_forecast_probes_the_disk_as_the_plan_will_read_it(family, priority, checkpoints, monkeypatch):
    planner = tiny.planner(checkpoints(family))
    plan = plan_with_some_experts(planner) if family == "granitemoe" else tiny.tightest_plan(planner, 512)
    monkeypatch.setattr(bandwidth_probe, "_DISK_SECONDS", 0)
    reads = counting(monkeypatch, AsyncReader, "read")
    assert estimate_speed(planner, plan).tokens_per_s > 0
    assert {arguments[-1] for arguments in reads} == {priority}


def test_use_counts_outlive_a_run_and_damage_counts_as_none(checkpoints, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    planner = tiny.planner(checkpoints("granitemoe"))
    decode(with_some_experts(planner))
    np.testing.assert_allclose(ExpertStats(planner.spec.weight_map).shares.reshape(3, 6).sum(1), 3, rtol=0.05)
    (path,) = (tmp_path / "tightfit/experts").iterdir()
    whole = path.read_bytes()
    for damaged in (b"", whole[:-4], whole + whole, b"\0\0\0\x40" + whole[4:], whole[:4] + b"\xff" * 72):
        path.write_bytes(damaged)
        assert not ExpertStats(planner.spec.weight_map).shares.any()


def test_plan_names_what_limits_the_speed(tmp_path):
    folder = tiny.save(tmp_path, "llama", hidden_size=768, intermediate_size=2048)
    ample = forked("plan", folder, "--context", 64, "--json").json
    assert ample["limited_by"] == "memory" and ample["disk_bytes_per_s"] is None
    assert ample["tokens_per_s"] == pytest.approx(ample["memory_bytes_per_s"] / ample["resident_bytes"], rel=0.05)
    least = forked("plan", folder, "--context", 64, "--memory", ample["minimum_bytes"], "--json").json
    assert 0 < least["tokens_per_s"] <= 1.001 * least["disk_bytes_per_s"] / least["streamed_bytes"]


def test_every_weight_type_can_be_probed():
    device = ops.Device(ops.instruction_set(), 1)
    for weight_type in (*BLOCK_TYPES, "u2", "u3", "u4", "u5", "u6", "u8", "e2m1", "e4m3", "f32"):
        assert bandwidth_probe.memory_speed(device, 1_200_000, weight_type) > 0


def test_plan_times_and_names_a_gguf_files_types(tmp_path):
    path = gguf_llama.save_gguf(tmp_path / "model.gguf", "Q5_1", experts=4)
    weight_map = tiny.planner(path).spec.weight_map
    token_bytes = token_bytes_by_type(weight_map)
    assert token_bytes.total() == weight_map.dense_bytes + routed_bytes(weight_map)
    assert max(token_bytes, key=token_bytes.get) == "q5_1"
    plan = forked("plan", path, "--json").json
    assert next(iter(plan["gguf_types"])) == "Q5_1" and sum(plan["gguf_types"].values()) == plan["weight_bytes"]


def test_a_resident_linear_is_one_product(checkpoints):
    planner = tiny.planner(checkpoints("llama"))
    with closing(planner.load_runner(planner.plan(64))) as stage:
        linears = [list(block._parts(name)) for block in stage.store.blocks for name in block._chunks]
    assert {len(parts) for parts in linears} == {1} and max(len(slices) for ((slices,),) in linears) == 3
