"""The operations that models are made of. Python decides what to do, and each call does it whole.

Activations live on a stack. Operations push their results, and `add` pops all that is newer than its target, so a
residual branch cleans up after itself. Shapes are [tokens, width] unless given.
"""

from tightfit.ops._native import (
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
from tightfit.ops.backend import (
    Activation,
    Array,
    Backend,
    DecodeGraph,
    Fused,
    Pages,
    Parts,
    Slice,
    Span,
    States,
    activation_bytes,
)
from tightfit.ops.cpu import CpuBackend
from tightfit.ops.device import Card, Device, instruction_set, open_card
from tightfit.ops.experts import Bank, Mixture, Routing
from tightfit.ops.mixers import Attention, Latent, Recurrence
from tightfit.ops.products import linear, product_bytes
from tightfit.ops.rowwise import (
    add,
    add_gated,
    clip,
    columns,
    expand,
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
    "MAX_HEAD_DIM", "MAX_TAPS", "PAGE_TOKENS", "Activation", "Array", "Attention", "Backend", "Bank", "Card", "Coding",
    "CpuBackend", "DecodeGraph", "DeltaHeads", "Device", "Fused", "Gate", "GateKind", "Heads", "Latent", "Mixture",
    "Pages", "Parts", "Recurrence", "Router", "Routing", "Slice", "Span", "States", "activation_bytes", "adapter_bytes",
    "add", "add_gated", "attention_bytes", "clip", "columns", "draw", "expand", "export", "fill", "gate",
    "instruction_set", "linear", "norm_in_place", "open_card", "pop", "product_bytes", "rms_norm", "rows", "scale",
    "select", "start",
]  # fmt: skip
