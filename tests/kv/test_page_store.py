"""The KV cache without a model: its heap, its reservations, spilling, and what a failure leaves behind."""

import errno
import fcntl
import os
import sys
import tracemalloc
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest

from tightfit import TightfitError, ops
from tightfit.kv.cache_config import KVCacheConfig
from tightfit.kv.cache_shape import CacheShape
from tightfit.kv.options import KVOptions
from tightfit.kv.paged_cache import PagedKVCache
from tightfit.kv.state_specs import attention_spec
from tightfit.platform.arena import ALIGNMENT, Arena, Region

FREQUENCIES = (0.5 ** np.arange(4)).tolist()
FULL = ops.Heads(4, 2, 32, 0.2, 0, FREQUENCIES, 1)
SLIDING = ops.Heads(2, 1, 40, 0.2, 130, FREQUENCIES, 1, gated=True)
LATENT = ops.Heads(3, 1, 40, 0.2, 0, FREQUENCIES, 1, True, latent=32)
CACHES = {
    "exact": ([FULL, FULL], KVOptions()),
    "sliding": ([SLIDING, FULL, SLIDING], KVOptions()),
    "encoded": ([FULL, SLIDING, LATENT], KVOptions.parse("affine4/rotated3,int8,rotated4")),
    "salient": ([FULL, SLIDING], KVOptions.parse("exact,affine4", 448, "salient")),
    "spectral": ([FULL, LATENT], KVOptions.parse("symmetric4,exact", 512, "spectral")),
}
SCRATCH_BYTES = 2 << 20
POISON = 0xFF  # NaN as float16


def config_of(name, pages=64, sequences=4):
    heads, options = CACHES[name]
    return KVCacheConfig(
        CacheShape([attention_spec(each) for each in heads], options), pages=pages, sequences=sequences
    )


class Rig:
    """A cache whose owner overwrites all that is not reserved, and checks that the cache leaves it so."""

    def __init__(self, config, size):
        self.arena = Arena(size + SCRATCH_BYTES)
        self.backend = ops.CpuBackend(self.arena, ops.Device(ops.instruction_set(), 1))
        self.cache = PagedKVCache(self.backend, Region(0, size), config)
        self.size = size
        self.end = 0
        self.arena.bytes[:size] = POISON

    def reserve(self, segments=()):
        lent = self.arena.bytes[self.end : self.size]
        assert (lent == POISON).all()
        self.end = self.cache.reserve(segments)
        assert (lent == POISON).all() and self.end <= self.size and self.end % ALIGNMENT == 0
        self.arena.bytes[self.end : self.size] = POISON
        return self.end

    def run(self, *parts, seed=0):
        """Each part is (sequence, position, tokens). A single token is in decode. Returns every layer's output."""
        segments = [(*part, 0) for part in parts]
        decode = [tokens == 1 for _, _, tokens in parts for _ in range(tokens)]
        self.reserve(segments)
        batch = self.cache.for_batch(segments)
        random = np.random.default_rng(seed)
        outputs = []
        for layer, shape in enumerate(self.cache.config.shape.layers):
            self.backend.begin(Region(self.size, self.size + SCRATCH_BYTES))
            values = random.standard_normal((len(decode), shape.heads.inputs), np.float32)
            qkv = ops.start(self.backend, shape.heads.inputs, decode, values)
            sinks = self.backend.push(1, shape.heads.queries, qkv.phases)
            ops.fill(sinks, 0, np.ones(shape.heads.queries, np.float32))
            outputs.append(ops.export(batch.attend(layer, qkv, sinks if layer == 1 else None)))
        assert not np.isnan(np.hstack(outputs)).any()
        return np.hstack(outputs).tobytes()

    def assert_empty(self):
        assert self.reserve() == 0 and self.cache.store.page_count == 0 and self.cache.spilled_bytes == 0

    def close(self):
        self.cache.close()
        self.backend.close()


@pytest.fixture
def rig():
    rigs = []

    def make(config, size):
        rigs.append(Rig(config, size))
        return rigs[-1]

    yield make
    for each in rigs:
        each.close()


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6))])
@pytest.mark.parametrize("name", CACHES)
def test_any_history_gives_the_same_bits_in_any_heap(name, seed, rig):
    config = config_of(name)
    random = np.random.default_rng(seed)
    between = config.min_bytes + int(random.integers(4, 40)) * ALIGNMENT * 2
    ample, *tight = rigs = [rig(config, size) for size in (config.max_bytes, between, config.min_bytes)]
    lengths = {}
    spilled = 0
    for step in range(40):
        action = random.choice(["run", "fork", "truncate", "free"], p=[0.7, 0.14, 0.08, 0.08])
        sequence, other = random.permutation(4)[:2].tolist()
        if action == "run":
            parts = []
            for each in (sequence, other)[: random.integers(1, 3)]:
                position = lengths.get(each, 0)
                tokens = min(int(random.choice([1, 1, 5, 64, 150, 400])), 1024 - position)
                if tokens:
                    parts.append((each, position, tokens))
                    lengths[each] = position + tokens
            assert not parts or len({each.run(*parts, seed=step) for each in rigs}) == 1
        elif action == "fork" and lengths.get(sequence):
            lengths[other] = lengths[sequence]
            for each in rigs:
                each.cache.fork(sequence, other)
        elif action == "truncate" and lengths.get(sequence) and config.can_truncate:
            lengths[sequence] = int(random.integers(1, lengths[sequence] + 1))
            for each in rigs:
                each.cache.truncate(sequence, lengths[sequence])
        elif action == "free":
            lengths.pop(sequence, None)
            for each in rigs:
                each.cache.free(sequence)
        assert not ample.cache.spilled_bytes
        spilled = max(spilled, tight[-1].cache.spilled_bytes)
    assert spilled
    for each in rigs:
        for sequence in lengths:
            each.cache.free(sequence)
        each.assert_empty()


def test_the_top_falls_when_a_lower_sequence_ends(rig):
    config = config_of("exact")
    row_bytes = 2 * config.shape.layers[0].exact.bytes
    moved, unmoved = rig(config, config.max_bytes), rig(config, config.max_bytes)
    for each in (moved, unmoved):
        each.run((0, 0, 640))
        each.run((1, 0, 100))
    assert moved.reserve() == 12 * row_bytes
    version = moved.cache.version
    moved.cache.free(0)
    assert moved.reserve() == 2 * row_bytes and moved.cache.version > version
    assert moved.run((1, 100, 1)) == unmoved.run((1, 100, 1))


def test_the_least_heap_does_not_depend_on_the_capacity():
    for name in ("exact", "sliding", "encoded"):
        assert config_of(name, pages=128).min_bytes == config_of(name, pages=16384, sequences=64).min_bytes


def test_idle_sequences_spill_first_and_come_back_when_they_run(rig):
    config = config_of("exact")
    tight = rig(config, config.min_bytes + 24 * config.shape.largest_page_bytes)

    def spilled_pages(sequence):
        pools = tight.cache.pools
        return sum(len(tight.cache.store.spilled(pool.block_tables[sequence].held_pages())) for pool in pools)

    tight.run((0, 0, 600))
    tight.run((1, 0, 600))
    assert spilled_pages(0) and not spilled_pages(1)
    tight.run((0, 600, 1))
    assert spilled_pages(1) and not spilled_pages(0)
    tight.run((0, 601, 1))
    assert not tight.cache.is_spilling


def test_the_spill_file_is_direct_reuses_its_space_and_shrinks(rig, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    config = config_of("exact")
    tight = rig(config, config.min_bytes)
    tight.run((0, 0, 640))
    (file,) = (path for path in Path("/proc/self/fd").iterdir() if str(tmp_path) in os.path.realpath(path))
    assert fcntl.fcntl(int(file.name), fcntl.F_GETFL) & os.O_DIRECT
    tight.run((1, 0, 640))
    size = file.stat().st_size
    assert size == tight.cache.spilled_bytes <= 40 * config.shape.largest_page_bytes
    tight.cache.free(0)
    tight.run((2, 0, 640))
    assert file.stat().st_size <= size
    tight.cache.free(1)
    tight.cache.free(2)
    assert file.stat().st_size == 0


def test_a_full_disk_loses_no_page_of_another_sequence(rig, monkeypatch):
    config = config_of("encoded")
    ample, tight = rig(config, config.max_bytes), rig(config, config.min_bytes)
    assert ample.run((0, 0, 500)) == tight.run((0, 0, 500))

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(TightfitError, match="No space left"):
        patch.setattr(os, "pwritev", full)
        tight.run((1, 0, 500))
    tight.cache.free(1)
    assert ample.run((0, 500, 1)) == tight.run((0, 500, 1))
    tight.cache.free(0)
    tight.assert_empty()


@pytest.mark.parametrize("name", ["sliding", pytest.param("encoded", marks=pytest.mark.slow)])
def test_an_interruption_at_any_line_leaks_nothing_and_harms_no_other_sequence(name, rig):
    config = config_of(name)
    tight = rig(config, config.min_bytes + 8 * ALIGNMENT)
    tight.run((0, 0, 300))
    pages = tight.cache.store.page_count

    def continue_a_fork():
        tight.cache.fork(0, 1)
        output = tight.run((1, 300, 90), (None, 0, 70))
        tight.cache.free(1)
        return output

    def interrupt_after(lines):
        """Returns how many lines of the cache's code ran."""
        count = 0

        def trace(frame, event, _):
            nonlocal count
            if "/tightfit/kv/" not in frame.f_code.co_filename:
                return None
            count += event == "line"
            if count == lines:
                raise KeyboardInterrupt
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        with suppress(KeyboardInterrupt):
            continue_a_fork()
        sys.settrace(previous)
        return count

    expected = continue_a_fork()
    for lines in np.random.default_rng(0).integers(1, interrupt_after(-1), 15):
        interrupt_after(lines)
        tight.cache.free(1)
        assert tight.cache.store.page_count == pages
    assert continue_a_fork() == expected
    tight.cache.free(0)
    tight.assert_empty()


def test_the_declared_overhead_covers_a_full_cache_and_its_forks():
    narrow = ops.Heads(1, 1, 2, 1.0, 0, [], 1)
    config = KVCacheConfig(CacheShape([attention_spec(narrow)] * 4, KVOptions()), pages=2048, sequences=8)
    with closing(ops.CpuBackend(Arena(config.max_bytes), ops.Device("portable", 1))) as backend:
        tracemalloc.start()
        cache = PagedKVCache(backend, Region(0, config.max_bytes), config)
        cache.reserve([(0, 0, 64 * config.pages, 0)])
        with cache.importing(0, 64 * config.pages) as tables:
            for pool, table in zip(cache.pools, tables, strict=True):
                pool.append_pages(table, config.pages)
        for child in range(1, config.sequences):
            cache.fork(0, child)
        for sequence in range(config.sequences):
            cache.free(sequence)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak <= config.overhead_bytes() and peak < 96 * config.max_pages
