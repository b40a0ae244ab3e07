"""The budget changes speed, never the answer; and the plan keeps to it."""

import contextlib
import random
import signal
from dataclasses import replace
from itertools import accumulate

import numpy as np
import packers
import pytest
import tiny
import torch
from call_counting import counting
from commands import tightfit as command
from hypothesis import given
from hypothesis import strategies as st

import tightfit
from tightfit.engine.plan_report import build_plan_report
from tightfit.formats.resolver import WeightResolver
from tightfit.kv.options import EXACT_KV
from tightfit.memory.planner import ArenaPlanner
from tightfit.memory.weight_map import WeightMap
from tightfit.memory.weight_source import PrefetchRing
from tightfit.memory.weight_store import WeightStore
from tightfit.memory.weight_streamer import WeightStreamer
from tightfit.runtime.batch import Batch, Segment
from tightfit.runtime.model_runner import ModelRunner

PROMPT, CONTEXT = tiny.ids(200), 256


class Budgets:
    """Plans for a tiny model, whose weights are smaller than the rounding of real budgets."""

    def __init__(self, folder):
        self.planner = tiny.planner(folder)
        self.arena_planner = ArenaPlanner(self.planner.spec.weight_map, self.planner.kv, 0, 0)
        self.least = self.arena_planner.minimum(CONTEXT)
        weight_map = self.planner.spec.weight_map
        self.weights = weight_map.dense_bytes + weight_map.expert_bytes

    def plan(self, share):
        return self.arena_planner.plan(self.least + int(share * self.weights), CONTEXT)

    def stage(self, share, threads=2):
        spec = self.planner.spec
        self.planner.spec = replace(spec, device=spec.device._replace(threads=threads))
        return self.planner.load_runner(self.plan(share))


def replay(stage, prompt=190, sampled=10):
    """Logits of a prompt, in the stage's own chunks, and then of some tokens one at a time."""
    starts = [*range(0, prompt, stage.chunk_tokens), *range(prompt, prompt + sampled)]
    logits = []
    for start, stop in zip(starts, [*starts[1:], prompt + sampled], strict=True):
        count = stop - start
        phases = [start >= prompt] * count
        batch = Batch([Segment(0, start, count)], phases, PROMPT[start:stop], logits_for=range(count))
        logits.append(stage.submit(batch).result().logits)
    stage.free(0)
    return np.concatenate(logits).tobytes()


EVERY_KIND = [
    *((family, "bf16") for family in tiny.DISTINCT),
    *((family, "int4") for family in ("llama", "granitemoe", "kimi_k25", "gpt_oss", "gemma3", "qwen3_5_moe")),
    *((family, format) for format, (family, _, _) in packers.FORMATS.items()),
    ("llama", "gguf"),
    ("mixtral", "gguf"),
]


@pytest.mark.parametrize(("family", "format"), EVERY_KIND)
@pytest.mark.slow
def test_the_ceiling_holds_and_logits_are_identical_at_every_budget(family, format, checkpoints):
    folder = checkpoints(family, format)
    budgets = Budgets(folder)
    minimum = budgets.planner.minimum(CONTEXT)
    ran = command("run", folder, "x" * 200, "--max-tokens", 9, "--context", CONTEXT, "--memory", minimum, "--json")
    assert ran.json["stats"]["prompt_tokens"] > 200 and ran.peak <= minimum

    answers, reads = set(), []
    for share, threads in ((0, 1), (0.1, 2), (0.3, 3), (0.6, 1), (0.9, 2), (1.2, 1), (100, 2)):
        stage = budgets.stage(share, threads)
        answers.add((replay(stage, 170, 30), replay(stage, 20, 2)))  # the second meets what the first left
        reads.append(stage.store.reader.bytes_read)
        if share == 100 and budgets.planner.spec.weight_map.tables:  # their rows are read at every budget
            replay(stage, 170, 30), replay(stage, 20, 2)
            row_bytes = stage.store.reader.bytes_read - reads[-1]
            reads = [total - row_bytes for total in reads]
        stage.store.close()
    [(first, second)] = answers
    assert first.startswith(second[: 20 * 4 * tiny.VOCABULARY])
    assert reads[0] > 10 * reads[-1]  # so the small budgets did stream


def test_the_budgets_above_cover_every_way_of_holding_experts(checkpoints):
    budgets = Budgets(checkpoints("granitemoe"))
    plans = [budgets.plan(share) for share in (0, 0.1, 0.3, 0.6, 0.9, 1.2, 100)]
    assert (
        plans[0].expert_ring_bytes
        and plans[0].weight_chunk_bytes < budgets.planner.spec.weight_map.largest_matrix_bytes
    )
    assert any(plan.spare_slots and plan.chunk_tokens > plans[0].chunk_tokens for plan in plans)
    assert plans[-1].expert_slots == budgets.planner.spec.weight_map.expert_count and not plans[-1].ring_bytes


@pytest.mark.parametrize("family", ["llama", "granitemoe", "qwen3_moe"])
def test_any_plan_keeps_its_budget_and_can_be_built(family, checkpoints):
    budgets = Budgets(checkpoints(family))
    expected, built = replay(budgets.stage(100)), []

    @given(st.floats(0, 2))
    def check(share):
        plan = budgets.plan(share)
        assert plan.peak_bytes <= budgets.least + share * budgets.weights
        if plan not in built:  # many of the shares are all but 0
            stage = budgets.stage(share)
            assert replay(stage) == expected
            stage.store.close()
            built.append(plan)

    check()


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """The budgets of a model whose middle layer has experts twice as large as the others'."""
    folder = tiny.save(tmp_path_factory.mktemp("uneven"), "mixtral", hidden_size=128, intermediate_size=512)
    tiny.cast_experts(folder, layer=1, dtype=torch.float32)
    return Budgets(folder)


def test_experts_take_only_their_own_size(uneven):
    weight_map = uneven.planner.spec.weight_map
    assert weight_map.expert_bytes < uneven.plan(100).slots.bytes < 1.04 * weight_map.expert_bytes
    half = uneven.plan(0.6).slots
    assert half.count > half.bytes // half.largest_bytes


def test_experts_of_different_sizes_give_the_same_bits_at_every_budget(uneven):
    answers, sizes = set(), set()
    for share in (0, 0.26, 0.35, 0.5, 0.7, 0.9, 100):
        plan = uneven.plan(share)
        assert plan.peak_bytes <= uneven.least + share * uneven.weights
        sizes.add(len(plan.slots.classes))
        with contextlib.closing(uneven.stage(share)) as stage:
            answers.add((replay(stage), replay(stage, 2, 30)))
    assert len(answers) == 1 and sizes == {0, 1, 2}


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_prompt_in_one_chunk_reads_each_weight_once(family, tmp_path):
    budgets = Budgets(tiny.save(tmp_path, family, hidden_size=256, intermediate_size=1024, num_hidden_layers=6))
    plan = budgets.plan(0.5)
    assert plan.chunk_tokens >= len(PROMPT) > 64
    with tiny.model_with(budgets.planner, plan) as model:
        read = model.generate(PROMPT, max_tokens=1).stats.bytes_read
    assert 0.9 * budgets.weights < read < 1.15 * budgets.weights + plan.ring_bytes + 200 * 8192


def test_decoding_reads_what_the_plan_says(tmp_path):
    tiny.save(tmp_path, "llama", hidden_size=512, intermediate_size=2048, num_hidden_layers=4)
    planner = tiny.planner(tmp_path, context=CONTEXT, draft="none")
    planner.budget.bytes = planner.minimum(CONTEXT) + 10**7
    expected = build_plan_report(planner).read_bytes_per_token
    with tiny.model_with(planner, planner.plan(CONTEXT)) as model:
        model.generate(PROMPT, max_tokens=2, ignore_eos=True)  # borrows the pinned weights' room, and gives it back
        read = model.generate([5], max_tokens=20, ignore_eos=True).stats.bytes_read
    assert read / 20 == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("share", [0.4, 0.8, 1.0])
def test_the_ring_outlasts_changes_of_the_batch_size(share, tmp_path, monkeypatch):
    budgets = Budgets(tiny.save(tmp_path, "llama", hidden_size=256, intermediate_size=1024, num_hidden_layers=6))
    sizes = [1, 60, 2, 30, 64, 1, 40, 3]

    def run(stage):
        logits = []
        for position, count in zip(accumulate(sizes, initial=0), sizes, strict=False):
            batch = Batch([Segment(0, position, count)], [True] * count, tiny.ids(count), logits_for=[count - 1])
            logits.append(stage.submit(batch).logits.tobytes())
        return logits

    with contextlib.closing(budgets.stage(100)) as stage:
        expected = run(stage)
    with contextlib.closing(budgets.stage(share)) as stage:
        resets = counting(monkeypatch, PrefetchRing, "clear")
        limit_changes = counting(monkeypatch, WeightStreamer, "_truncate_queue")
        assert run(stage) == expected
        if stage.store.plan.ring_bytes:
            assert len(limit_changes) > 4 and len(resets) == 1  # which starts the first pass


def test_the_minimum_is_exact(llama):
    folder = llama
    tiny.edit_json(folder / "config.json", max_position_embeddings=10**6)
    with pytest.raises(tightfit.BudgetError, match=r"smallest that works is --memory \d+MB.*--context 128") as refusal:
        tightfit.load(folder, memory="10MB")
    minimum = refusal.value.minimum_bytes
    tightfit.load(folder, memory=minimum).close()
    with pytest.raises(tightfit.BudgetError):
        tightfit.load(folder, memory=minimum - 1)


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_an_interrupt_anywhere_leaves_the_stage_usable(family, share, checkpoints, monkeypatch):
    stage = Budgets(checkpoints(family)).stage(share)
    expected, read = replay(stage), stage.store.reader.read
    for fatal in range(1, 90, 7):
        calls = iter(range(1, 10**6))

        def interrupted(*arguments, calls=calls, fatal=fatal):
            ticket = read(*arguments)
            if next(calls) == fatal:
                raise KeyboardInterrupt
            return ticket

        monkeypatch.setattr(stage.store.reader, "read", interrupted)
        with pytest.raises(KeyboardInterrupt):
            for _ in range(10):
                replay(stage)
        stage.free(0)
        assert replay(stage) == expected
    stage.store.close()


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # an interrupt inside a finalizer
@pytest.mark.slow
def test_ctrl_c_at_random_moments_leaves_the_model_usable(family, checkpoints):
    budgets, moments = Budgets(checkpoints(family)), random.Random(0)
    model = tiny.model_with(budgets.planner, budgets.plan(0.5))

    def answer():
        return model.chat([{"role": "user", "content": "x" * 150}], max_tokens=3, seed=0, ignore_eos=True).token_ids

    expected, handler = answer(), signal.signal(signal.SIGALRM, signal.default_int_handler)
    for _ in range(200):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-5, 0.005))
            answer()
            signal.setitimer(signal.ITIMER_REAL, 0)
        assert answer() == expected
    signal.signal(signal.SIGALRM, handler)
    model.close()


def test_a_read_ahead_that_failed_while_idle_is_tried_again(checkpoints):
    stage = Budgets(checkpoints("llama")).stage(0)
    expected = replay(stage)
    stage.store.reader.wait_idle()
    for queued in stage.store._weights._dense._ring.queue:
        queued.pending.future.error = tightfit.CheckpointError("The network was down.")
    assert stage.store._weights._dense.failed and replay(stage) == expected
    stage.store.close()


def test_two_stages_in_a_row_are_one(checkpoints):
    planner = tiny.planner(checkpoints("granitemoe"))
    decoder, result = planner.spec.decoder, None
    for layers in (range(1), range(1, 3)):
        weight_map = WeightMap(decoder.needs(layers), WeightResolver(planner.spec.checkpoint))
        arena_planner = ArenaPlanner(weight_map, EXACT_KV, 0, 0)
        store = WeightStore(
            weight_map,
            arena_planner.plan(arena_planner.minimum(64), 64),
            planner.spec.checkpoint.open_shards(),
            planner.spec.device,
        )
        batch = Batch(
            [Segment(0, 0, 50)],
            [False] * 50,
            PROMPT[:50],
            hidden=result and result.hidden,
            logits_for=range(50),
            want_hidden=True,
        )
        result = ModelRunner(decoder, layers, store).submit(batch).result()
        store.close()
    assert np.array_equal(result.logits, tiny.logits(checkpoints("granitemoe"), PROMPT[:50]))
