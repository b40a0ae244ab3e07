"""Threads change speed, never a bit: in attention that is split along the keys, in indexers, and in whole models."""

import numpy as np
import pytest
import tiny
from op_cases import KVPages, each_cpu, in_ranges, rig_for

from tightfit import ops
from tightfit.kv.options import KVOptions
from tightfit.ops._native import Machine, instruction_sets
from tightfit.runtime.batch import Batch, Segment

pytestmark = pytest.mark.threads

THREADS = (2, 3, 16, 64)
TOKENS = 1290
SAMPLED = range(1275, TOKENS)  # they cross into a new page, which begins a new split
DIM = 32
HEADS = {
    "grouped": ops.Heads(6, 2, DIM, 0.2, 0, [], 1),
    "several waves": ops.Heads(40, 1, DIM, 0.2, 0, [], 1),
    "sliding": ops.Heads(8, 2, DIM, 0.2, 700, [], 1),
    "gated": ops.Heads(4, 2, DIM, 0.2, 0, [], 1, gated=True),
    "latent": ops.Heads(30, 1, DIM, 0.2, 0, [], 1, latent=24),
}


class History:
    """One layer's random keys and values, with all but the first and the last two pages encoded."""

    def __init__(self, rig, heads, codec):
        self._rig = rig
        self._heads = heads
        sizes = rig.random.choice([0.1, 1, 3], (TOKENS, 1))
        self._qkv = np.float32(rig.random.standard_normal((TOKENS, heads.inputs)) * sizes)
        self._sinks = np.float32(rig.random.normal(4, 2, heads.queries))
        self.pages = KVPages(rig, heads, TOKENS, codec)
        ops.AttentionOp(rig.put(self._qkv), heads).store([self.pages.span(slice(0, TOKENS))])
        stored = self._qkv[:, heads.query_width :].astype(np.float16).astype(float).reshape(TOKENS, -1, heads.kv, DIM)
        self._keys, self._values = stored[:, 0].copy(), stored[:, -1].copy()
        for page in range(1, TOKENS // ops.PAGE_TOKENS - 1) if codec != "exact" else ():
            tokens = slice(page * ops.PAGE_TOKENS, (page + 1) * ops.PAGE_TOKENS)
            self._keys[tokens], self._values[tokens] = self.pages.encode(page)

    def attend(self, positions, *, ranges=None):
        """Returns the outputs of some consecutive tokens in decode."""
        qkv = self._rig.put(self._qkv[positions], decode=True)
        attention = ops.AttentionOp(qkv, self._heads, self._rig.put(self._sinks))
        table, *_ = self.pages.span(slice(0, TOKENS))
        span = (table, 0, len(positions), positions[0])
        if ranges is None:
            attention.attend([span])
        for part in ranges or ():
            attention.attend_range(span, part)
        return ops.export(attention.out)

    def expected(self, position):
        heads = self._heads
        inputs = self._qkv[position, : heads.query_width].astype(float).reshape(heads.queries, -1)
        seen = slice(max(0, position + 1 - heads.window) if heads.window else 0, position + 1)
        keys = self._keys[seen].repeat(heads.queries // heads.kv, axis=1)
        values = self._values[seen, :, : heads.latent or DIM].repeat(heads.queries // heads.kv, axis=1)
        weights = np.exp(np.einsum("hd,khd->hk", inputs[:, :DIM], keys) * heads.scale)
        out = np.einsum("hk,khd->hd", weights, values) / (weights.sum(-1) + np.exp(self._sinks))[:, None]
        return (out / (1 + np.exp(-inputs[:, DIM:])) if heads.gated else out).ravel()


@each_cpu
@pytest.mark.parametrize(
    ("kind", "codec"),
    [
        *((kind, "exact") for kind in HEADS),
        ("sliding", "affine4"),
        ("several waves", "rotated4"),
        ("latent", "rotated4"),
    ],
)
def test_split_attention_is_right_and_depends_on_neither_threads_nor_company_nor_ranges(name, kind, codec):
    heads = HEADS[kind]
    with rig_for(name) as rig:
        history = History(rig, heads, codec)
        singly = np.concatenate([history.attend([position]) for position in SAMPLED])
        np.testing.assert_allclose(singly, [history.expected(position) for position in SAMPLED], atol=1e-2)
        for threads in (1, *THREADS):
            rig.backend.machine = Machine(name, threads)
            assert history.attend(SAMPLED).tobytes() == singly.tobytes()
            assert history.attend(SAMPLED[-1:]).tobytes() == singly[-1].tobytes()

            carried = np.full((len(SAMPLED), 2 * heads.queries * (ops.CARRIED_FLOATS + DIM) + heads.outputs), np.nan)
            ranges = list(in_ranges(rig.random, history.pages.exact, len(history.pages.exact), np.float32(carried)))
            for part in ranges if codec != "exact" else ():
                part.offsets[:] = -1  # the window has copies only of exact pages
            assert history.attend(SAMPLED, ranges=ranges).tobytes() == singly.tobytes()


def test_one_tokens_attention_has_a_task_for_each_split():
    isa = instruction_sets()[0]
    with rig_for(isa, threads=16) as rig:
        history = History(rig, HEADS["grouped"], "exact")
        rig.backend.machine.start_trace()
        history.attend(SAMPLED[-1:])
        splits, merges = rig.backend.machine.stop_trace()
    assert (len(splits), len(merges)) == (2 * 6, 6)


PROMPT, CONTEXT = 762, 1024  # the sampled tokens cross into a new split
IDS = tiny.ids(PROMPT + 12)
MODELS = {
    "llama": "affine4",
    "qwen3_moe": "projected16/rotated3",
    "gpt_oss": "exact",
    "kimi_k2": "rotated4",
    "deepseek_v32": "exact",
    "deepseek_v4": "exact",
}


def sampled_logits(runner, step):
    """Returns the logits of the tokens after the prompt, which go `step` at a time."""
    for first in range(0, PROMPT, runner.chunk_tokens):
        ids = IDS[first : min(PROMPT, first + runner.chunk_tokens)]
        runner.submit(Batch([Segment(0, first, len(ids))], [False] * len(ids), ids))
    logits = []
    for first in range(PROMPT, len(IDS), step):
        batch = Batch([Segment(0, first, step)], [True] * step, IDS[first : first + step], logits_for=range(step))
        logits.append(runner.submit(batch).logits)
    runner.close()
    return np.concatenate(logits)


@pytest.mark.slow
@pytest.mark.parametrize("family", MODELS)
def test_logits_are_identical_from_1_to_64_threads_whether_or_not_pages_spill(family, checkpoints):
    def logits(threads, *, spills=False, step=1):
        planner = tiny.planner(checkpoints(family), threads=threads, kv=KVOptions.parse(MODELS[family]))
        plan = tiny.tightest_plan(planner, CONTEXT) if spills else planner.plan(CONTEXT)
        return sampled_logits(planner.load_runner(plan), step)

    expected = logits(1)
    assert np.isfinite(expected).all()
    assert logits(2, step=4).tobytes() == expected.tobytes()
    assert logits(7, spills=True, step=12).tobytes() == expected.tobytes()
    assert logits(64).tobytes() == expected.tobytes()
