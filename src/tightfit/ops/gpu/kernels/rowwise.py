"""Triton kernels for the small operations between matmuls. A program takes one row, or one block of a row."""

import triton
import triton.language as tl


@triton.jit
def _row(x: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Returns the address of this program's row."""
    return x + tl.program_id(0).to(tl.int64) * stride


@triton.jit(do_not_specialize=["x_stride", "out_stride"], do_not_specialize_on_alignment=["x", "out"])
def rms_norm(
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Norms SIZE columns at every STRIDEth column. A program takes one head of one row."""
    at = tl.arange(0, BLOCK)
    column = tl.program_id(1) * STRIDE + at
    values = tl.load(_row(x, x_stride) + column, at < SIZE, 0)
    normed = values * tl.rsqrt(tl.sum(values * values) / SIZE + eps) * tl.load(weight + at, at < SIZE)
    tl.store(_row(out, out_stride) + column, normed, at < SIZE)


@triton.jit
def add(
    y: tl.tensor,
    y_stride: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    scale: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Computes y += scale * x. With `gates`, a row's scale is the sigmoid of its gate."""
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if gates is not None:
        scale = tl.sigmoid(tl.load(_row(gates, gates_stride)))
    total = tl.load(_row(y, y_stride) + at, at < WIDTH) + scale * tl.load(_row(x, x_stride) + at, at < WIDTH)
    tl.store(_row(y, y_stride) + at, total, at < WIDTH)


@triton.jit
def gate(
    x: tl.tensor,
    stride: tl.tensor,
    sharpness: tl.tensor,
    limit: tl.tensor,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Overwrites the left half of `x` with f(gate) * up.

    If INTERLEAVED, results overwrite other columns' inputs, so one program must take the whole row.
    """
    row, at = _row(x, stride), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if INTERLEAVED:
        gate_values, up = tl.load(row + 2 * at, at < WIDTH, 0), tl.load(row + 2 * at + 1, at < WIDTH, 0)
        tl.debug_barrier()
    else:
        gate_values, up = tl.load(row + at, at < WIDTH, 0), tl.load(row + WIDTH + at, at < WIDTH, 0)
    if KIND == "clamped":
        gate_values, up = tl.minimum(gate_values, limit), tl.minimum(tl.maximum(up, -limit), limit) + 1
        inner = sharpness * gate_values
    elif KIND == "gelu":  # the tanh form, by (1 + tanh(x)) / 2 = sigmoid(2x)
        inner = gate_values * (0.0713548163 * gate_values * gate_values + 1.59576912)
    else:
        inner = gate_values
    tl.store(row + at, gate_values * tl.sigmoid(inner) * up, at < WIDTH)


@triton.jit
def _mask_weak_groups(
    selection_scores: tl.tensor, expert: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr
) -> tl.tensor:
    """Sets the scores outside the TOP_GROUPS strongest groups to -inf.

    A group has SIZE experts, and its strength is the sum of their two best scores.
    """
    group, strengths = expert // SIZE, tl.full(selection_scores.shape, -float("inf"), tl.float32)
    for each in range(GROUPS):
        members = tl.where(group == each, selection_scores, -float("inf"))
        second = tl.max(tl.where(expert == tl.argmax(members, 0), -float("inf"), members))
        strengths = tl.where(group == each, tl.max(members) + second, strengths)
    kept = tl.full(selection_scores.shape, -float("inf"), tl.float32)
    for _ in range(TOP_GROUPS):
        best = group == tl.argmax(strengths, 0) // SIZE
        kept, strengths = tl.where(best, selection_scores, kept), tl.where(best, -float("inf"), strengths)
    return kept


@triton.jit
def route(
    logits: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Chooses each token's experts, and fills `experts` and `weights` [tokens, TOP_K].

    Ties go to the lower number.
    """
    expert = tl.arange(0, BLOCK)
    selection_scores = tl.load(_row(logits, EXPERTS) + expert, expert < EXPERTS, -float("inf"))
    if SIGMOID:
        scores = tl.sigmoid(selection_scores)
        selection_scores = tl.where(expert < EXPERTS, scores, selection_scores)
        if bias is not None:
            selection_scores += tl.load(bias + expert, expert < EXPERTS, 0)
    else:
        scores = tl.exp(selection_scores - tl.max(selection_scores))
        scores /= tl.sum(scores)
    if TOP_GROUPS < GROUPS:
        selection_scores = _mask_weak_groups(selection_scores, expert, EXPERTS // GROUPS, GROUPS, TOP_GROUPS)
    chosen, chosen_scores = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.float32)  # by rank
    for rank in range(TOP_K):
        best = tl.minimum(tl.argmax(selection_scores, 0), EXPERTS - 1)  # even if the logits are not numbers
        chosen = tl.where(expert == rank, best, chosen)
        chosen_scores = tl.where(expert == rank, tl.sum(tl.where(expert == best, scores, 0)), chosen_scores)
        selection_scores = tl.where(expert == best, -float("inf"), selection_scores)
    if RENORMALIZE:
        chosen_scores /= tl.sum(chosen_scores) + 1e-20
    tl.store(_row(experts, TOP_K) + expert, chosen, expert < TOP_K)
    tl.store(_row(weights, TOP_K) + expert, chosen_scores * scale, expert < TOP_K)


@triton.jit
def combine(
    expert_outputs: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes each token's weighted sum of its experts' outputs, added in order of rank."""
    at, total = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(TOP_K):
        total += tl.load(_row(weights, TOP_K) + rank) * tl.load(
            _row(expert_outputs, TOP_K * WIDTH) + rank * WIDTH + at, at < WIDTH
        )
    tl.store(_row(out, WIDTH) + at, total, at < WIDTH)
