"""The C++ operations in csrc/. Each checks its shapes and raises ValueError; the long ones release the GIL."""

from collections.abc import Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS: int
"""The tokens in a KV page."""
CARRIED_FLOATS: int
"""What a query carries between two ranges of pages. If the values have a basis, their width is added."""
MAX_HEAD_DIM: int
MAX_STREAMS: int
"""The most residual streams."""
MAX_TAPS: int
"""The widest kernel of a causal convolution."""
ROW_PANEL: int
"""The most rows that one thread quantizes together."""

def instruction_sets() -> list[str]:
    """Returns the instruction sets that this CPU runs, the fastest first."""

def prepared_bytes(columns: int, /) -> int:
    """Returns the scratch that a matmul needs for each row of its input."""

def attention_bytes(max_dim: int, /) -> int:
    """Returns what each thread allocates for attention, when no head or coding is wider than `max_dim`."""

def index_work_floats(top: int, /) -> int:
    """Returns the floats that an indexer works in for each row."""

def adapter_bytes(columns: int, /) -> int:
    """Returns what each thread allocates while it applies an adapter."""

def rounding_bytes(columns: int, group: int, /) -> int:
    """Returns what each thread allocates while it quantizes weights."""

def encoding_bytes(columns: int, /) -> int:
    """Returns what each thread allocates while it encodes GGUF's blocks."""

def draw(scores: NDArray[np.float32], floor: float, seed: int, position: int, /) -> int:
    """Returns the index with the largest score + Gumbel noise, among the scores of at least `floor`."""

def sampling_noise(ids: Sequence[int], seed: int, position: int, /) -> list[float]:
    """Returns the Gumbel noise that `draw` adds to the scores of these tokens."""

class BadGroups(ValueError):
    """The error for a weight whose `group_of` does not divide its columns into its groups."""

class Type(Enum):
    """How the elements of a weight, or its scales, are stored. See csrc/weight_types.h."""

    f32 = 0
    f16 = 1
    bf16 = 2
    e4m3 = 3
    u4 = 4
    u8 = 5
    i8 = 6
    e2m1 = 7
    u2 = 8
    u3 = 9
    u5 = 10
    u6 = 11
    e2m1_by_16 = 12
    q8_0 = 13
    q4_0 = 14
    q4_1 = 15
    q5_0 = 16
    q5_1 = 17
    q2_k = 18
    q3_k = 19
    q4_k = 20
    q5_k = 21
    q6_k = 22
    iq4_nl = 23
    iq4_xs = 24
    mxfp4 = 25
    nvfp4 = 26
    iq3_s = 27
    iq3_xxs = 28
    iq2_s = 29
    iq2_xs = 30
    iq2_xxs = 31
    iq1_s = 32
    iq1_m = 33
    tq1_0 = 34
    tq2_0 = 35
    e8m0 = 36

def block_size(type: Type, /) -> tuple[int, int]:
    """Returns the columns and the bytes of a type's block."""

class Packing(Enum):
    """How a checkpoint lays out a weight's codes. See csrc/slice.h."""

    rows = 0
    split = 1
    columns = 2
    gptq = 3
    gptq_v1 = 4
    awq = 5

class Offset(Enum):
    """How a quantization group's offset is applied. See csrc/kernels.h."""

    none = 0
    bias = 1
    steps = 2

class Grid:
    """A quantization grid: the values that a group's codes can stand for."""

    def __init__(self, bits: int, group: int, offset: Offset, scale_type: Type, /) -> None: ...

class GateKind(Enum):
    """The activation function of an MLP."""

    silu = 0
    gelu = 1
    """The tanh form."""
    sigmoid = 2
    clamped = 3
    exact_gelu = 4
    relu = 5
    relu2 = 6
    """The square of ReLU."""
    signed_sqrt = 7
    """sign(x) * sqrt(max(|x|, 1e-6))"""
    situ = 8
    """sigmoid(gate) times the gate and up, which are softly capped at `sharpness` and at `limit`."""

class Gate:
    """An MLP's activation: f(gate) * up, or f(x) if it is not `gated`.

    The kind `clamped` computes (up + 1) * gate * sigmoid(sharpness * gate).
    """

    kind: GateKind
    sharpness: float
    limit: float
    """Unless it is 0, it first caps the gate, and the magnitude of up."""
    gated: bool
    def __init__(self, kind: GateKind, sharpness: float = 1, limit: float = 0, gated: bool = True) -> None: ...
    @property
    def projections(self) -> int:
        """The matrices that come before it: 2 for gate and up, or 1."""

class Rows:
    """A view of a float32 matrix whose rows are contiguous. It keeps the array alive."""

    def __init__(self, array: NDArray[np.float32]) -> None: ...

class Memory:
    """An arena, in which slices and scratch are found by their offsets."""

    def __init__(self, array: NDArray[np.uint8]) -> None: ...

class Slice:
    """Consecutive rows of a weight, and the first `column` of a matmul's output that they fill.

    `spare`, and each argument that is named for one of a `Weight`'s tables, is an offset in `memory`.
    """

    reordered: bool
    """Whether unpacking has sorted the columns, and left their order at the start of the spare bytes."""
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
        global_scale: int | None = None,
        global_divisor: int | None = None,
        grid: Memory | None = None,
    ) -> None: ...
    def add_adapter(
        self, memory: Memory, rank: int, scale: float, a_type: Type, a: int, b_type: Type, b: int, /
    ) -> None:
        """Makes matmuls with this slice add scale * (x @ A.T) @ B.T. `a` and `b` are offsets in `memory`."""

class RowMap:
    """Which input row goes to which output row of a matmul, in groups that share their weights."""

class Phases:
    """Whether each token of a batch is in prefill or in decode."""

    def __init__(self, decode: Sequence[bool], /) -> None: ...
    @property
    def identity(self) -> RowMap:
        """The map of an ordinary matmul: one group, in which every row keeps its number."""

    def has_decode(self, first: int, end: int, /) -> bool:
        """Returns whether any of the rows [first, end) is in decode."""

class Heads:
    """The shape and settings of a layer's attention heads."""

    queries: int
    """The number of query heads."""
    kv: int
    """The number of KV heads."""
    dim: int
    scale: float
    """The factor on the attention scores."""
    window: int
    """The positions that a query sees, itself included, or 0 for all."""
    frequencies: list[float]
    """RoPE's frequencies, one for each pair of rotated dimensions."""
    amplitude: float
    """The factor on RoPE's cosines and sines."""
    adjacent: bool
    """Whether RoPE pairs neighbouring dimensions, rather than one from each half."""
    gated: bool
    """Whether each query is followed by a gate for its output."""
    latent: int
    """For MLA, the first dimensions of a key that are also its value. Otherwise 0."""
    softcap: float
    """Unless it is 0, scores become softcap * tanh(score / softcap)."""
    query_growth: float
    """Queries are multiplied by 1 + query_growth * ln(1 + position // growth_period)."""
    growth_period: int
    rotated_values: bool
    """Whether a latent's value is its whole rotated key. The outputs are then rotated back."""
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
        softcap: float = 0,
        query_growth: float = 0,
        growth_period: int = 0,
        rotated_values: bool = False,
    ) -> None: ...
    @property
    def query_width(self) -> int:
        """The width of a token's queries, with their gates."""
    @property
    def inputs(self) -> int:
        """The width of a token's queries, keys and values together."""
    @property
    def outputs(self) -> int: ...

class _RecurrentShape:
    @property
    def inputs(self) -> int: ...
    @property
    def outputs(self) -> int: ...
    @property
    def state_bytes(self) -> int:
        """The size of one sequence's state in this layer."""

class DeltaHeads(_RecurrentShape):
    """The shape of a Gated DeltaNet layer. `taps` is the width of its convolution's kernel."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    eps: float
    tiled: bool
    """Whether the value heads cycle through the key heads. Otherwise those of one key head are consecutive."""
    by_channel: bool
    """Whether each dimension of a head's keys has its own step, and so its own decay."""
    lower_bound: float
    """Unless it is 0, a decay's log is this times a sigmoid of the step, in place of a softplus."""
    output_gate: GateKind
    interleaved: bool
    """Whether the input is [q | k | v | z] for each key head in turn, and then [b | a] for each."""
    def __init__(
        self,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        taps: int,
        eps: float,
        tiled: bool = False,
        by_channel: bool = False,
        lower_bound: float = 0,
        output_gate: GateKind = ...,
        interleaved: bool = False,
    ) -> None: ...

class MambaHeads(_RecurrentShape):
    """The shape of a Mamba-2 layer. The heads of a group share B and C, which have `state_dim` columns."""

    heads: int
    head_dim: int
    groups: int
    state_dim: int
    taps: int
    eps: float
    min_step: float
    max_step: float
    def __init__(
        self,
        heads: int,
        head_dim: int,
        groups: int,
        state_dim: int,
        taps: int,
        eps: float,
        min_step: float = 0,
        max_step: float = ...,
    ) -> None: ...

class Convolution(_RecurrentShape):
    """The shape of a depthwise causal convolution, whose taps are `dilation` tokens apart."""

    channels: int
    taps: int
    dilation: int
    def __init__(self, channels: int, taps: int, dilation: int = 1) -> None: ...

class Pooling(_RecurrentShape):
    """How each group of `ratio` tokens is pooled into one vector."""

    dim: int
    ratio: int
    gated: bool
    """Whether each channel is weighted by a softmax of its gates. Otherwise it is the mean."""
    overlap: bool
    """Whether values and gates are twice as wide, and their first halves count towards the next group."""
    def __init__(self, dim: int, ratio: int, gated: bool = False, overlap: bool = False) -> None: ...

class HeadMatmul:
    """The shape of a small matmul for each head. Head h's weights begin at row first_row + h * row_stride."""

    heads: int
    inputs: int
    outputs: int
    first_row: int
    row_stride: int
    transposed: bool
    """Whether a head's weights are [inputs, outputs]."""
    def __init__(
        self, heads: int, inputs: int, outputs: int, first_row: int, row_stride: int, transposed: bool, /
    ) -> None: ...

class Scoring(Enum):
    """How a router turns logits into scores."""

    softmax = 0
    sigmoid = 1
    sqrt_softplus = 2

class Router:
    """How an MoE router chooses each token's `top` experts from its logits, and weights them."""

    renormalize: bool
    """Whether the chosen experts' scores are scaled to sum to 1."""
    scoring: Scoring
    scale: float
    groups: int
    top_groups: int
    """The number of `groups` that may be chosen from: those whose two best scores sum highest."""
    def __init__(
        self,
        top: int,
        renormalize: bool,
        scoring: Scoring = ...,
        scale: float = 1,
        groups: int = 1,
        top_groups: int = 1,
    ) -> None: ...
    @property
    def top(self) -> int: ...

class States:
    """A batch's recurrent states.

    `pool` is [slots, layers, floats]. Each sequence is (rows, first position, slot or None, tentative rows).
    """

    def __init__(self, pool: NDArray[np.float32], sequences: Sequence[tuple[int, int, int | None, int]], /) -> None: ...

class Coding:
    """How one head's keys or values of a KV page are stored. See csrc/kernels.h."""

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
    """One sequence's KV pages in one layer.

    The pools are [slots, heads, bytes]. The block table has a row of (encoded, slot, shift) for each page. A slot
    of -1 is a page that is in neither pool.
    """

    def __init__(
        self,
        heads: Heads,
        exact: NDArray[np.uint8],
        encoded: NDArray[np.uint8],
        keys: Coding,
        values: Coding,
        table: NDArray[np.int32],
    ) -> None: ...

class Entries:
    """The shape of a cache that has one vector for each `ratio` tokens, and its RoPE. See csrc/entries.h."""

    dim: int
    ratio: int
    frequencies: list[float]
    amplitude: float
    adjacent: bool
    first_rotated: int
    """The first dimension that RoPE rotates."""
    def __init__(
        self,
        dim: int,
        ratio: int,
        frequencies: Sequence[float] = (),
        amplitude: float = 1,
        adjacent: bool = False,
        first_rotated: int = 0,
    ) -> None: ...
    @property
    def page_bytes(self) -> int:
        """The size of the entries whose groups end in one page of tokens."""

class CpuEntryPages:
    """One sequence's pages of entries in one layer. `pool` is [slots, 1, bytes], and a slot of -1 is not in it."""

    def __init__(self, entries: Entries, pool: NDArray[np.uint8], slots: NDArray[np.int32]) -> None: ...

class CpuAttentionOptions:
    """The CPU's `AttentionOptions`. See `AttentionBatch` in csrc/attention.h."""

    def __init__(
        self,
        mask: NDArray[np.int32] | None = None,
        selection: Rows | None = None,
        ratio: int = 1,
        tail: bool = False,
        prior: Rows | None = None,
        stores: bool = True,
        attends: bool = True,
    ) -> None: ...

class CpuDecodeGraph:
    """The captured operations of a decode step. Everything that they were given must outlive it."""

    def __call__(self, shift: int, /) -> None:
        """Runs them again, for tokens that are `shift` positions further on in the same pages."""

    def rebind(self, changes: Sequence[tuple[Pages | CpuEntryPages, Pages | CpuEntryPages, int]], /) -> None:
        """Replaces all the graph's tables. Each change is (a table, its successor, the position at a shift of 0).

        Every span in the graph must be a single token.
        """

class CpuExpertBank:
    """The weights of all of a layer's experts, as a list of slices for each expert."""

    def __init__(
        self, gate_up: Sequence[Sequence[Slice]], down: Sequence[Sequence[Slice]], gate: Gate, interleaved: bool, /
    ) -> None: ...

class Machine:
    """One instruction set's kernels and a thread pool, for one caller at a time."""

    def __init__(self, isa: str, threads: int, /) -> None: ...
    def capture(self, graph: CpuDecodeGraph | None) -> None:
        """Starts adding operations to `graph` as they run, or stops if it is None.

        Those captured are `Matmul.run`, `matmul_by_head`, and the methods from `rms_norm` to `recur` below,
        except those that take a range of pages. No others are.
        """

    def start_trace(self) -> None:
        """From now on, the caller runs each of the smallest tasks of every parallel job itself, and times it."""

    def stop_trace(self) -> list[list[float]] | None:
        """Ends that, and returns the CPU seconds of each task of each job."""

    def rms_norm(self, x: Rows, weight: Rows | None, eps: float, stride: int, out: Rows, size: int) -> None:
        """Norms `size` columns at every `stride`th column. `weight` has `size` columns, or as many as `x`."""

    def layer_norm(self, x: Rows, weight: Rows, bias: Rows | None, eps: float, out: Rows) -> None: ...
    def copy(self, y: Rows, x: Rows, /) -> None:
        """Computes y = x. Here and in the next two, `x` may have one row."""

    def multiply(self, y: Rows, x: Rows, /) -> None:
        """Computes y *= x. Each column of `x` serves an equal run of those of `y`."""

    def add(self, y: Rows, x: Rows, scale: float, /) -> None:
        """Computes y += scale * x."""

    def add_gated(self, y: Rows, x: Rows, gate: Rows, /) -> None:
        """Computes y += sigmoid(gate) * x."""

    def scale(self, x: Rows, factor: float, /) -> None:
        """Computes x *= factor, with `factor` rounded to float32."""

    def soft_cap(self, x: Rows, cap: float, /) -> None:
        """Computes x = cap * tanh(x / cap)."""

    def softmax(self, x: Rows, /) -> None: ...
    def gate(self, how: Gate, interleaved: bool, x: Rows, /) -> None:
        """Overwrites the left half of `x` with f(gate) * up, or all of it with f(x)."""

    # csrc/streams.h describes these four.
    def sum_streams(self, x: Rows, weights: Rows | None, scale: float, out: Rows) -> None: ...
    def dot_streams(self, a: Rows, b: Rows, scale: float, out: Rows, /) -> None: ...
    def add_to_streams(self, y: Rows, x: Rows, weights: Rows, mixing: Rows | None) -> None: ...
    def hyper_weights(
        self, x: Rows, base: Rows, scales: Rows, streams: int, iterations: int, eps: float, /
    ) -> None: ...
    def attention(
        self,
        qkv: Rows,
        phases: Phases,
        spans: Sequence[tuple[Pages, int, int, int]],
        out: Rows,
        sinks: Rows | None = None,
        options: CpuAttentionOptions | None = None,
    ) -> None:
        """Applies RoPE, appends keys and values, and attends.

        A span is (pages, first row, rows, position of the first row in the pages).
        """

    def attention_in_range(
        self,
        qkv: Rows,
        phases: Phases,
        span: tuple[Pages, int, int, int],
        first_page: int,
        offsets: NDArray[np.int64],
        window: NDArray[np.uint8],
        carried: Rows,
        out: Rows,
        sinks: Rows | None = None,
        options: CpuAttentionOptions | None = None,
    ) -> None:
        """Does the part of `attention` that concerns one range of pages. See csrc/attention.h."""

    def index_entries(
        self,
        queries: Rows,
        keys: Rows,
        head_weights: Rows | None,
        work: Rows,
        out: Rows,
        spans: Sequence[tuple[CpuEntryPages, int, int, int]],
        pages: tuple[int, NDArray[np.int64], NDArray[np.uint8]] | None,
    ) -> None:
        """Stores entries and chooses the best. `pages` is a range: (first page, offsets, window)."""

    def attend_entries(
        self,
        queries: Rows,
        keys: Rows,
        scale: float,
        sinks: Rows | None,
        selection: Rows | None,
        out: Rows,
        spans: Sequence[tuple[CpuEntryPages, int, int, int]],
        pages: tuple[int, NDArray[np.int64], NDArray[np.uint8]] | None,
    ) -> None:
        """Stores entries and attends to them."""

    def fused_moe(
        self,
        bank: CpuExpertBank,
        router: Router,
        logits: Rows,
        bias: Rows | None,
        phases: Phases,
        x: Rows,
        gate_up: Rows,
        choices: Rows,
        memory: Memory,
        scratch: int,
        size: int,
        out: Rows,
        expert_scales: Rows | None = None,
        experts: Rows | None = None,
    ) -> None:
        """Routes, runs the experts as one wave through `gate_up` into `choices`, and adds up their outputs."""

    def recur(
        self, shape: _RecurrentShape, x: Rows, vectors: Sequence[Rows], states: States, layer: int, out: Rows, /
    ) -> None:
        """Runs a recurrent layer, and advances the states. It may overwrite `x`. See csrc/recurrence.h."""

    def attend_all(
        self, queries: Rows, keys: Rows, values: Rows, heads: int, scale: float, lengths: Sequence[int], out: Rows, /
    ) -> None:
        """Attends with no cache and no positions. See csrc/attention.h."""

    def encode_evenly(self, pages: Pages, page: int, keys: bool, records: NDArray[np.uint8], /) -> float:
        """Encodes an exact page's keys or values as `kv.page_layout` would, and returns about the squared error."""

    def matmul_by_head(
        self,
        shape: HeadMatmul,
        slice: Slice,
        map: RowMap,
        input: Rows,
        output: Rows,
        memory: Memory,
        scratch: int,
        size: int,
        /,
    ) -> None:
        """Multiplies each head's columns of `input` by that head's rows of `slice`."""

    def unpack(self, slice: Slice, memory: Memory, repack_buffer: int, size: int, /) -> None:
        """Repacks a packed slice in place, unless that is done."""

    def dequantize(self, slice: Slice, row: int, out: Rows, target: int, /) -> None:
        """Dequantizes one row of a weight into row `target` of `out`."""

    def dequantize_rows(self, slice: Slice, first: int, out: Rows, /) -> None:
        """Dequantizes as many rows as `out` has, from row `first` on."""

    def add_matmul(self, c: Rows, a: Rows, b: Rows, scale: float, transposed: bool, upper: bool, /) -> None:
        """Computes c += scale * a b, or scale * a' b. With `upper`, only the upper triangle is right afterwards."""

    def factor(self, hessian: Rows, /) -> bool:
        """Factors H = U' D U in place, and returns False if it is not positive definite. See csrc/linalg.h."""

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
    ) -> bool:
        """Quantizes `weights`, and returns False if any is not finite. See csrc/linalg.h."""

    def encode_blocks(
        self,
        code: BlockCode,
        grid: GridIndex | None,
        search: EncodingSearch,
        weights: Rows,
        factor: Rows | None,
        order: NDArray[np.int32],
        codes: NDArray[np.uint16],
        multipliers: NDArray[np.float32],
        block_scales: NDArray[np.float32],
    ) -> bool:
        """Encodes `weights`, and returns False if any is not finite. See csrc/block_encoding.h."""

class Codebook(Enum):
    """What a code stands for. csrc/encoder_kernels.h describes this and the next six classes."""

    integers = 0
    iq4 = 1
    grid = 2

class BlockCode:
    """One of GGUF's block types, apart from how its bits are laid out."""

    def __init__(
        self,
        block: int,
        group: int,
        codebook: Codebook,
        lowest: int,
        highest: int,
        has_offset: bool,
        lowest_multiplier: int,
        highest_multiplier: int,
        unit: float,
        half: float,
    ) -> None: ...

class GridIndex:
    """Finds the entries of an I-quant's grid that are near a vector."""

    def __init__(
        self, width: int, even_signs: bool, cells: int, pitch: float, lists: NDArray[np.uint32], magnitudes: list[int]
    ) -> None: ...

class Origin(Enum):
    """Where a `Trial` starts from."""

    covering = 0
    mirrored = 1
    best = 2

class Trial:
    """A scale and an offset to try on a group."""

    def __init__(
        self, origin: Origin, share: float, scale_steps: float, scale_step: float, shift_steps: float, shift_step: float
    ) -> None: ...

class BlockTrial:
    """A scale and a minimum to try on a block."""

    def __init__(self, scale_share: float, minimum_share: float, /) -> None: ...

class EncodingSearch:
    """How hard an encoder looks."""

    def __init__(self, trials: Sequence[Trial], block_trials: Sequence[BlockTrial], neighbors: int) -> None: ...

class Matmul:
    """A matmul in progress, whose weights may come in parts. It must not outlive its machine, rows or scratch."""

    def __init__(
        self, machine: Machine, map: RowMap, input: Rows, output: Rows, memory: Memory, scratch: int, size: int, /
    ) -> None: ...
    def run(self, slices: Sequence[Sequence[Slice]], /) -> None:
        """Multiplies by more of the weights: a list of slices for each group of the map."""

class CpuRouting:
    """The experts that a router chose for each token. It is the CPU's `ExpertChoices`."""

    def __init__(
        self,
        router: Router,
        logits: Rows,
        phases: Phases,
        bias: Rows | None = None,
        expert_scales: Rows | None = None,
        experts: Rows | None = None,
    ) -> None: ...
    def loads(self) -> list[tuple[int, int]]:
        """Returns (expert, its number of tokens) for each expert that has any."""

    def choices(self, expert: int, /) -> tuple[list[int], list[float]]:
        """Returns the expert's tokens, in the order of a wave's rows, and the weight of each."""

    def wave(self, experts: Sequence[int], /) -> tuple[RowMap, RowMap]:
        """Returns maps from tokens to the wave's rows, and from those to the rows token * top + rank."""

    def combine(self, machine: Machine, choices: Rows, out: Rows, /) -> None:
        """Writes each token's weighted sum of its rows of `choices`, added in order of rank."""
