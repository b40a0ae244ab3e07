"""Properties of the kernels of block types, on every instruction set that this CPU runs."""

import gguf
import ml_dtypes
import numpy as np
import pytest
from gguf_files import decode_blocks
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import FLOATS, MACHINES, each_isa, matmul, seeds

from tightfit.formats.gguf import BLOCK_TYPES
from tightfit.ops import _native as native
from tightfit.ops.cpu import native_grid

MLX_TYPES = ["u2", "u3", "u5", "u6"]
TYPES = [*BLOCK_TYPES, *MLX_TYPES, "e2m1_by_16"]
# Sums of these types' codes could pass 16 bits, so some instruction sets round their inputs more coarsely.
LARGE_CODES = {"iq4_nl", "iq4_xs", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs"}
each_type = pytest.mark.parametrize("type", TYPES)


class RandomMatrix:
    """A random matrix at an odd address, with the values that it stands for."""

    def __init__(self, rng, type, rows, blocks):
        self.type = type
        block_columns, block_bytes = native.block_size(native.Type[type])
        self.options = {}
        if type in BLOCK_TYPES:
            self.tables = {"data": self.finite_blocks(rng, rows * blocks, block_bytes).reshape(rows, -1)}
            self.values = decode_blocks(type, self.tables["data"])
        elif type in MLX_TYPES:
            self.draw_mlx(rng, rows, groups=blocks)
        else:
            self.draw_nvfp4(rng, rows, columns=blocks * block_columns)
        self.rows, self.columns = self.values.shape

    def finite_blocks(self, rng, count, block_bytes):
        """Returns blocks of random bytes, drawing again those whose scales are not finite, or nearly so."""
        blocks = np.empty((count, block_bytes), np.uint8)
        redraw = np.ones(count, bool)
        while redraw.any():
            blocks[redraw] = rng.integers(0, 256, (redraw.sum(), block_bytes), np.uint8)
            redraw[redraw] = ~(np.abs(decode_blocks(self.type, blocks[redraw])) < 1e20).all(axis=1)
        return blocks

    def draw_mlx(self, rng, rows, groups):
        bits = int(self.type[1])
        group = int(rng.choice([32, 64, 128]))
        scale_type = str(rng.choice(list(FLOATS)))
        codes = rng.integers(0, 1 << bits, (rows, groups * group))
        stream = (codes[..., None] >> np.arange(bits) & 1).reshape(rows, -1)
        scales, biases = rng.normal(size=(2, rows, groups)).astype(FLOATS[scale_type])
        self.tables = {"data": np.packbits(stream, axis=1, bitorder="little"), "scales": scales, "biases": biases}
        self.options = {"scale_type": native.Type[scale_type], "group": group}
        scales, biases = (table.astype(np.float32).repeat(group, axis=1) for table in (scales, biases))
        self.values = codes.astype(np.float32) * scales + biases

    def draw_nvfp4(self, rng, rows, columns):
        codes = rng.integers(0, 16, (rows, columns), np.uint8)
        scales = rng.integers(0, 127, (rows, columns // 16), np.uint8) | rng.choice(np.uint8([0, 128]), (rows, 1))
        role = str(rng.choice(["global_scale", "global_divisor"]))
        factor = np.float32(rng.uniform(0.001, 1000))
        self.tables = {"data": codes[:, ::2] | codes[:, 1::2] << 4, "scales": scales, role: np.full((rows, 1), factor)}
        self.options = {"scale_type": native.Type.e4m3, "group": 16}
        scales = scales.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        scales = scales * factor if role == "global_scale" else scales / factor
        self.values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * scales.repeat(16, axis=1)

    def slice(self, start=0, stop=None):
        """Returns rows [start, stop) as a slice that fills the same columns of the output."""
        memory = bytearray(b"\xff")
        offsets = {}
        for role, table in self.tables.items():
            offsets[role] = len(memory)
            memory += table[start:stop].tobytes()
        return native.Slice(
            native.Memory(np.frombuffer(memory, np.uint8)),
            native.Type[self.type],
            rows=len(self.values[start:stop]),
            columns=self.columns,
            column=start,
            grid=native_grid(self.type),
            **offsets,
            **self.options,
        )


def test_block_sizes_agree_with_the_gguf_package():
    for type, size in BLOCK_TYPES.items():
        assert size == native.block_size(native.Type[type])
        assert size == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type.upper()]]


@each_type
def test_a_row_decodes_exactly(type):
    """There are enough blocks for every entry of the largest grid, and for every exponent of a scale."""
    w = RandomMatrix(np.random.default_rng(0), type, rows=40, blocks=37)
    for machine, _ in MACHINES.values():
        out = np.full_like(w.values, np.nan)
        machine.dequantize_rows(w.slice(), 0, native.Rows(out))
        np.testing.assert_array_equal(out, w.values)


def exact_inputs(rng, tokens, columns, largest):
    """Returns inputs that int8 holds exactly: each 32 are integers times a power of two, and one of them is 127."""
    groups = rng.integers(-largest, largest + 1, (tokens * columns // 32, 32))
    groups[np.arange(len(groups)), rng.integers(32, size=len(groups))] = rng.choice([-127, 127], len(groups))
    scales = rng.choice([0, 0.125, 1, 64], (len(groups), 1))
    return (groups * scales).astype(np.float32).reshape(tokens, columns)


@each_type
@settings(max_examples=8)
@given(rows=st.integers(2, 70), width=st.integers(1, 1300), tokens=st.integers(1, 15), rng=seeds)
def test_a_matmul_is_right_and_does_not_depend_on_how_it_is_divided(type, rows, width, tokens, rng):
    w = RandomMatrix(rng, type, rows, blocks=-(-width // native.block_size(native.Type[type])[0]))
    x = exact_inputs(rng, tokens, w.columns, largest=7 if type in LARGE_CODES else 127)
    decode = rng.integers(2, size=tokens).astype(bool).tolist()
    values = w.values.astype(np.float64)
    group_peaks = np.abs(values).reshape(rows, -1, 32).max(axis=2).repeat(32, axis=1)
    cut = rng.integers(1, rows)
    token = rng.integers(tokens)
    for one_thread, three_threads in MACHINES.values():
        out = matmul(three_threads, x, decode, [[w.slice()]], rows)
        assert np.all(np.abs(out - x @ values.T) <= 1e-5 * np.abs(x) @ group_peaks.T + 1e-30)

        alone = matmul(one_thread, x[token : token + 1], [not decode[token]], [[w.slice(cut)], [w.slice(0, cut)]], rows)
        assert alone.tobytes() == out[token].tobytes()


@each_type
def test_inputs_that_match_the_weights_signs_do_not_overflow(type):
    """Bytes that are all alike give the extreme codes. Every product then has one sign, and the largest size."""
    rng = np.random.default_rng(0)
    w = RandomMatrix(rng, type, rows=256, blocks=1)
    w.tables["data"][:] = np.arange(256, dtype=np.uint8)[:, None]
    values = np.empty_like(w.values)
    MACHINES["portable"][0].dequantize_rows(w.slice(), 0, native.Rows(values))
    usable = (np.abs(values) < 1e20).all(axis=1) & (np.abs(values) > 1e-20).any(axis=1)
    signs = np.where(values < 0, np.float32(-1), np.float32(1))
    expected = np.abs(values[usable]).sum(axis=1)
    for machine, _ in MACHINES.values():
        for sign in (1, -1):
            out = matmul(machine, sign * signs, [False] * 256, [[w.slice()]], 256).diagonal()
            np.testing.assert_allclose(out[usable], sign * expected, rtol=0.02)


@each_isa
@pytest.mark.parametrize(("type", "limit"), [("q8_0", 0.006), ("q6_k", 0.006), ("iq2_s", 0.006), ("iq4_xs", 0.011)])
def test_rounding_gaussian_inputs_costs_little(name, type, limit):
    rng = np.random.default_rng(0)
    w = RandomMatrix(rng, type, rows=64, blocks=4)
    x = rng.normal(size=(200, w.columns)).astype(np.float32)
    errors = matmul(MACHINES[name][0], x, [False] * 200, [[w.slice()]], 64) - x @ w.values.T
    assert np.sqrt(np.mean((errors / np.linalg.norm(w.values, axis=1)) ** 2)) < limit


def test_a_slice_that_the_kernels_cannot_take_is_refused():
    memory = native.Memory(np.zeros(1000, np.uint8))
    for type, columns, message in [("q4_k", 288, "blocks"), ("iq2_s", 256, "grid"), ("u3", 32, "scales")]:
        with pytest.raises(ValueError, match=message):
            native.Slice(memory, native.Type[type], rows=1, columns=columns, data=0)
