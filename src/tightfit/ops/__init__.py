"""The operations that models are made of. Python decides what to run, and a back end runs each operation whole.

Activations live on a stack. Operations push their results, and `add` pops everything that is newer than its target, so
a residual branch cleans up after itself. Shapes are [tokens, width] unless stated.

This module only re-exports. Modules inside the package import from one another, never from here.
"""

from tightfit.ops._native import (
    CARRIED_FLOATS,
    MAX_HEAD_DIM,
    MAX_TAPS,
    PAGE_TOKENS,
    Coding,
    DeltaHeads,
    Gate,
    GateKind,
    Heads,
    Router,
    adapter_bytes,
    attention_bytes,
    draw,
)
from tightfit.ops.attention import AttentionOp, DeltaNetOp, MlaOp
from tightfit.ops.backend import (
    Activation,
    Array,
    Backend,
    DecodeGraph,
    FusedMoe,
    Pages,
    Parts,
    Slice,
    Span,
    SpilledRange,
    States,
    activation_bytes,
)
from tightfit.ops.cpu import CpuBackend
from tightfit.ops.device import Device, Gpu, instruction_set
from tightfit.ops.device_options import open_gpu
from tightfit.ops.matmul import linear, matmul_bytes
from tightfit.ops.moe import ExpertBank, MoeOp, Routing
from tightfit.ops.rowwise import (
    add,
    add_gated,
    clip,
    columns,
    dequantize_rows,
    export,
    fill,
    gate,
    norm_in_place,
    pop,
    rms_norm,
    rows,
    scale,
    select,
    start,
)

__all__ = [
    "CARRIED_FLOATS",
    "MAX_HEAD_DIM",
    "MAX_TAPS",
    "PAGE_TOKENS",
    "Activation",
    "Array",
    "AttentionOp",
    "Backend",
    "Coding",
    "CpuBackend",
    "DecodeGraph",
    "DeltaHeads",
    "DeltaNetOp",
    "Device",
    "ExpertBank",
    "FusedMoe",
    "Gate",
    "GateKind",
    "Gpu",
    "Heads",
    "MlaOp",
    "MoeOp",
    "Pages",
    "Parts",
    "Router",
    "Routing",
    "Slice",
    "Span",
    "SpilledRange",
    "States",
    "activation_bytes",
    "adapter_bytes",
    "add",
    "add_gated",
    "attention_bytes",
    "clip",
    "columns",
    "dequantize_rows",
    "draw",
    "export",
    "fill",
    "gate",
    "instruction_set",
    "linear",
    "matmul_bytes",
    "norm_in_place",
    "open_gpu",
    "pop",
    "rms_norm",
    "rows",
    "scale",
    "select",
    "start",
]
