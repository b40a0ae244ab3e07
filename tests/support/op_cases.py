"""Rigs for every back end and instruction set, and a sequence's pages, for the tests of single operations."""

from contextlib import closing, contextmanager
from itertools import pairwise

import numpy as np
import pytest
from gpu_cases import Rig

from tightfit import ops
from tightfit.kv.cache_shape import PageShape
from tightfit.kv.codecs import EXACT, CodecPair
from tightfit.ops import PAGE_TOKENS
from tightfit.ops._native import instruction_sets

each_cpu = pytest.mark.parametrize("name", instruction_sets())
each_backend = pytest.mark.parametrize("name", [*instruction_sets(), "torch"])
each_cpu_and_gpu = pytest.mark.parametrize(
    "name", [*instruction_sets(), "torch", pytest.param("triton", marks=pytest.mark.slow)]
)


@contextmanager
def rig_for(name, threads=1):
    """Opens a rig for an instruction set, for "torch" or for "triton"."""
    if name in instruction_sets():
        rig = Rig(isa=name, threads=threads)
    else:
        import torch

        from tightfit.ops.gpu.torch_backend import TorchBackend

        kind = TorchBackend if name == "torch" else pytest.importorskip("tightfit.ops.gpu.triton_backend").TritonBackend
        rig = Rig(kind, "cuda" if torch.cuda.is_available() else "stand-in")
    with closing(rig):
        yield rig


def random_chunks(rng, tokens):
    """Returns a few slices that cover the tokens."""
    cuts = sorted({0, tokens, *rng.integers(0, tokens, 4).tolist()})
    return [slice(start, stop) for start, stop in pairwise(cuts)]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def as_float16(x):
    return x.astype(np.float16).astype(np.float64)


def rotated(x, rope, positions, start):
    """Applies the RoPE of `rope`, a `Heads` or an `Entries`, to `x` [tokens, heads, dim]."""
    pairs = np.arange(len(rope.frequencies))
    first, second = (2 * pairs, 2 * pairs + 1) if rope.adjacent else (pairs, pairs + len(pairs))
    angles = np.float32(positions)[:, None, None] * np.float32(rope.frequencies)
    turned = (x[..., start + first] + 1j * x[..., start + second]) * np.exp(1j * angles.astype(float)) * rope.amplitude
    out = x.astype(np.float64)
    out[..., start + first] = turned.real
    out[..., start + second] = turned.imag
    return out


def full_of_nan(rig, shape):
    """Returns bytes of the back end's, outside its stack."""
    array = rig.backend.array(rig.arena.allocate(int(np.prod(shape))).start, shape, "uint8")
    rig.backend.write(array, np.full(shape, 255, np.uint8))
    return array


def in_ranges(rng, pool, pages, carried):
    """Yields the first `pages` of a CPU's pool as random ranges, in each of which some pages lie in the window."""
    for part in random_chunks(rng, pages):
        window = pool[part].copy()
        offsets = np.arange(len(window)) * window[0].nbytes
        offsets[rng.random(len(window)) < 0.3] = -1
        yield ops.SpilledRange(part.start, offsets, window.ravel(), carried)


class KVPages:
    """One sequence's pages in one layer, each in the slot of its own number."""

    def __init__(self, rig, heads, tokens, codec="exact"):
        self._rig = rig
        self._heads = heads
        self._count = -(-tokens // PAGE_TOKENS)
        self._exact_shape = PageShape(heads.kv, heads.dim, heads.latent > 0, EXACT)
        self._encoded_shape = PageShape(heads.kv, heads.dim, heads.latent > 0, CodecPair.parse(codec))
        self.exact = full_of_nan(rig, (self._count, heads.kv, self._exact_shape.dtype.itemsize))
        self._encoded = full_of_nan(rig, (self._count, heads.kv, self._encoded_shape.dtype.itemsize))
        self._table = np.zeros((self._count, 3), np.int32)
        self._table[:, 1] = range(self._count)

    def span(self, rows):
        pages = self._rig.backend.pages(
            self._heads, self.exact, self._encoded, *self._encoded_shape.codings, self._table
        )
        return pages, rows.start, rows.stop - rows.start, rows.start

    def encode(self, page):
        """Encodes a full page, and returns the keys and the values that it then stands for, [tokens, heads, dim]."""
        exact = self._rig.backend.read(self.exact[page]).view(self._exact_shape.dtype)[:, 0]
        encoded = np.zeros(self._heads.kv, self._encoded_shape.dtype)
        decoded = []
        for kind, layout in self._encoded_shape.layouts.items():
            halves = exact[kind]["codes"] if kind == "keys" else exact[kind]["codes"].mT
            layout.encode(halves[:, : self._heads.dim].astype(np.float32), encoded[kind])
            decoded.append(layout.decode(encoded[kind]).transpose(2, 0, 1))
        self._rig.backend.write(self._encoded[page], encoded.view(np.uint8).reshape(self._heads.kv, -1))
        self._table[page, 0] = 1
        return decoded[0], decoded[-1]
