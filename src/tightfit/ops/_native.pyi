"""The C++ operations in csrc/. Each checks its shapes and raises ValueError; the long ones release the GIL."""

from collections.abc import Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS: int
MAX_HEAD_DIM: int
MAX_TAPS: int
ROW_PANEL: int

def instruction_sets() -> list[str]:
    """Those that this CPU runs, the fastest first."""

def prepared_bytes(columns: int, /) -> int:
    """Scratch that a product needs for each row of its input."""

def attention_bytes(room: int, /) -> int:
    """What each thread allocates for heads and codings of at most this width."""

def adapter_bytes(columns: int, /) -> int:
    """What each thread allocates while it applies an adapter."""

def rounding_bytes(columns: int, group: int, /) -> int:
    """What each thread allocates while it rounds."""

def draw(scores: NDArray[np.float32], floor: float, seed: int, position: int, /) -> int:
    """The index with the largest score + Gumbel noise, among scores of at least `floor`."""

class BadGroups(ValueError):
    """A weight's `group_of` does not divide its columns into its groups."""

class Type(Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    e4m3 = 3
    u4 = 4
    u8 = 5
    i8 = 6
    e2m1 = 7
    e8m0 = 8

class Packing(Enum):
    rows = 0
    split = 1
    columns = 2
    gptq = 3
    gptq_v1 = 4
    awq = 5

class Offset(Enum):
    none = 0
    bias = 1
    steps = 2

class Grid:
    def __init__(self, bits: int, group: int, offset: Offset, scale_type: Type, /) -> None: ...

class GateKind(Enum):
    silu = 0
    gelu = 1
    clamped = 3

class Gate:
    """f(gate) * up. `clamped` caps both at `limit`, and is (up + 1) * gate * sigmoid(sharpness * gate)."""

    kind: GateKind
    sharpness: float
    limit: float
    def __init__(self, kind: GateKind, sharpness: float = 1, limit: float = 0) -> None: ...

class Rows:
    """A float32 matrix whose rows are contiguous."""

    def __init__(self, array: NDArray[np.float32]) -> None: ...

class Memory:
    """Bytes that slices and scratch are found in, by offset."""

    def __init__(self, array: NDArray[np.uint8]) -> None: ...

class Slice:
    """Rows of a weight, and the first `column` of a product's output that they fill. See `Weight`."""

    reordered: bool
    """Whether unpacking has sorted the columns, and left their order at the start of the spare room."""
    def __init__(
        self,
        memory: Memory,
        type: Type,
        rows: int,
        columns: int,
        data: int,
        column: int = 0,
        scales: int | None = None,
        scale_type: Type = ...,
        group: int = 1,
        span: int = 1,
        first_row: int = 0,
        biases: int | None = None,
        bias: int | None = None,
        bias_type: Type = ...,
        packing: Packing = ...,
        zero_points: int | None = None,
        group_of: int | None = None,
        spare: int = 0,
    ) -> None: ...
    def add_adapter(
        self, memory: Memory, rank: int, scale: float, a_type: Type, a: int, b_type: Type, b: int, /
    ) -> None:
        """Products with this slice gain scale * (x @ A.T) @ B.T."""

class RowMap:
    """Which input row goes to which output row, in groups that share their weights."""

class Phases:
    """For each token, whether it is in the decode phase."""

    def __init__(self, decode: Sequence[bool], /) -> None: ...
    @property
    def identity(self) -> RowMap: ...

class Heads:
    queries: int
    scale: float
    window: int
    amplitude: float
    gated: bool
    kv: int
    dim: int
    latent: int
    adjacent: bool
    frequencies: list[float]
    def __init__(
        self,
        queries: int,
        kv: int,
        dim: int,
        scale: float,
        window: int,
        frequencies: Sequence[float],
        amplitude: float,
        adjacent: bool = False,
        gated: bool = False,
        latent: int = 0,
    ) -> None: ...
    @property
    def inputs(self) -> int: ...
    @property
    def outputs(self) -> int: ...

class DeltaHeads:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    eps: float
    def __init__(
        self, key_heads: int, value_heads: int, key_dim: int, value_dim: int, taps: int, eps: float, /
    ) -> None: ...
    @property
    def outputs(self) -> int: ...
    @property
    def state_bytes(self) -> int: ...

class HeadProduct:
    """Head h's weights begin at row first_row + h * row_stride."""

    heads: int
    inputs: int
    outputs: int
    first_row: int
    row_stride: int
    transposed: bool
    def __init__(
        self, heads: int, inputs: int, outputs: int, first_row: int, row_stride: int, transposed: bool, /
    ) -> None: ...

class Router:
    renormalize: bool
    sigmoid: bool
    scale: float
    groups: int
    top_groups: int
    def __init__(
        self, top: int, renormalize: bool, sigmoid: bool = False, scale: float = 1, groups: int = 1, top_groups: int = 1
    ) -> None: ...
    @property
    def top(self) -> int: ...

class States:
    """The pool [slots, layers, floats], and each sequence's (rows, first position, slot or None, tentative rows)."""

    def __init__(self, pool: NDArray[np.float32], sequences: Sequence[tuple[int, int, int | None, int]], /) -> None: ...

class Coding:
    """How a head's keys or values of a page are stored. See csrc/kernels.h."""

    bits: int
    width: int
    group: int
    codes: int
    mean: int
    scales: int
    zeros: int
    def __init__(
        self,
        bits: int,
        width: int,
        group: int,
        segments: int,
        codes: int,
        mean: int = -1,
        own_basis: int = -1,
        own_levels: int = -1,
        scales: int = -1,
        zeros: int = -1,
        levels: NDArray[np.float32] | None = None,
        basis: NDArray[np.float32] | None = None,
        back: NDArray[np.float32] | None = None,
    ) -> None: ...

class Pages:
    """A sequence's pages in one layer. Pools are [slots, heads, bytes]; the table, [(encoded, slot, shift)]."""

    def __init__(
        self,
        heads: Heads,
        exact: NDArray[np.uint8],
        encoded: NDArray[np.uint8],
        keys: Coding,
        values: Coding,
        table: NDArray[np.int32],
    ) -> None: ...

class Tape:
    """Operations as they were called. Everything that they were given must outlive it."""

    def play(self, shift: int, /) -> None:
        """Runs them again, on tokens that are so many positions further on in the same pages."""

class Bank:
    """Each expert's slices."""

    def __init__(
        self, gate_up: Sequence[Sequence[Slice]], down: Sequence[Sequence[Slice]], gate: Gate, interleaved: bool, /
    ) -> None: ...

class Machine:
    """An instruction set and a pool of threads, for one caller at a time."""

    def __init__(self, isa: str, threads: int, /) -> None: ...
    def rms_norm(self, x: Rows, weight: Rows, eps: float, stride: int, out: Rows, /) -> None:
        """Norms as many columns as `weight` has, at every `stride`th column."""
    def add(self, y: Rows, x: Rows, scale: float, /) -> None:
        """y += scale * x"""
    def add_gated(self, y: Rows, x: Rows, gate: Rows, /) -> None:
        """y += sigmoid(gate) * x"""
    def gate(self, how: Gate, interleaved: bool, x: Rows, /) -> None:
        """Overwrites the left half with f(gate) * up."""
    def attention(
        self,
        qkv: Rows,
        phases: Phases,
        spans: Sequence[tuple[Pages, int, int, int]],
        out: Rows,
        sinks: Rows | None = None,
    ) -> None:
        """Each span has its pages, its first row, its rows, and the first one's place in the pages."""
    def mixture(
        self,
        bank: Bank,
        router: Router,
        logits: Rows,
        bias: Rows | None,
        phases: Phases,
        x: Rows,
        both: Rows,
        choices: Rows,
        memory: Memory,
        scratch: int,
        size: int,
        out: Rows,
    ) -> None:
        """Routes, runs the experts as one wave, and adds them up."""

    def record(self, tape: Tape | None) -> None:
        """From now on, a layer's operations are also added to the tape."""

    def encode_evenly(self, pages: Pages, page: int, keys: bool, records: NDArray[np.uint8], /) -> float:
        """Encodes an exact page's keys or values as `kv.layout` would, and gives about the squared error."""
    def delta_net(
        self,
        heads: DeltaHeads,
        x: Rows,
        convolution: Rows,
        log_decay: Rows,
        step_bias: Rows,
        norm: Rows,
        states: States,
        layer: int,
        out: Rows,
        /,
    ) -> None: ...
    def multiply_by_head(
        self,
        shape: HeadProduct,
        slice: Slice,
        map: RowMap,
        input: Rows,
        output: Rows,
        memory: Memory,
        scratch: int,
        size: int,
        /,
    ) -> None: ...
    def unpack(self, slice: Slice, memory: Memory, workshop: int, size: int, /) -> None:
        """Rearranges a packed slice where it lies, unless that is done."""
    def expand(self, slice: Slice, row: int, out: Rows, target: int, /) -> None:
        """Decodes one row of a weight."""
    def expand_rows(self, slice: Slice, first: int, out: Rows, /) -> None: ...
    def add_product(self, c: Rows, a: Rows, b: Rows, scale: float, transposed: bool, upper: bool, /) -> None:
        """See csrc/algebra.h, for this and the next two."""
    def factor(self, hessian: Rows, /) -> bool: ...
    def round(
        self,
        grid: Grid,
        clips: Sequence[float],
        weights: Rows,
        factor: Rows | None,
        order: NDArray[np.int32],
        codes: NDArray[np.int8],
        scales: Rows,
        offsets: Rows,
    ) -> bool: ...

class Product:
    """A product under way, which must not outlive its machine, its rows or its scratch."""

    def __init__(
        self, machine: Machine, map: RowMap, input: Rows, output: Rows, memory: Memory, scratch: int, size: int, /
    ) -> None: ...
    def run(self, slices: Sequence[Sequence[Slice]], /) -> None:
        """Takes a list of slices for each group of the map."""

class Routing:
    def __init__(self, router: Router, logits: Rows, phases: Phases, bias: Rows | None = None) -> None: ...
    def loads(self) -> list[tuple[int, int]]:
        """(expert, its number of tokens), for each expert that has any."""
    def choices(self, expert: int, /) -> tuple[list[int], list[float]]:
        """The expert's tokens, in the order of a wave's rows, and the weight of each."""
    def wave(self, experts: Sequence[int], /) -> tuple[RowMap, RowMap]:
        """Maps from tokens to the wave's rows, and from those to rows token * top + rank."""
    def combine(self, machine: Machine, choices: Rows, out: Rows, /) -> None: ...
