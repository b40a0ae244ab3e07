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
    Pages,
    Router,
    Slice,
    States,
    adapter_bytes,
    attention_bytes,
    draw,
)
from tightfit.ops.cpu import Activation, Backend, Cpu, activation_bytes, instruction_set
from tightfit.ops.experts import Bank, Mixture, Routing
from tightfit.ops.mixers import Attention, Latent, Recurrence
from tightfit.ops.products import Parts, linear, product_bytes
from tightfit.ops.rowwise import (
    add,
    add_gated,
    clip,
    columns,
    expand,
    export,
    gate,
    norm_in_place,
    pop,
    rms_norm,
    rows,
    scale,
    select,
    shift,
    start,
)

__all__ = [
    "MAX_HEAD_DIM", "MAX_TAPS", "PAGE_TOKENS", "Activation", "Attention", "Backend", "Bank", "Coding", "Cpu",
    "DeltaHeads", "Gate", "GateKind", "Heads", "Latent", "Mixture", "Pages", "Parts", "Recurrence", "Router", "Routing",
    "Slice", "States", "activation_bytes", "adapter_bytes", "add", "add_gated", "attention_bytes", "clip", "columns",
    "draw", "expand", "export", "gate", "instruction_set", "linear", "norm_in_place", "pop", "product_bytes",
    "rms_norm", "rows", "scale", "select", "shift", "start",
]  # fmt: skip
