"""The small operations between products. A program has one row, or a block of it."""

import triton
import triton.language as tl


@triton.jit
def _row(x: tl.tensor, stride: tl.tensor) -> tl.tensor:
    return x + tl.program_id(0).to(tl.int64) * stride


@triton.jit(do_not_specialize=["x_stride", "out_stride"], do_not_specialize_on_alignment=["x", "out"])
def rms_norm(
    x: tl.tensor, x_stride: tl.tensor, weight: tl.tensor, eps: tl.tensor, out: tl.tensor, out_stride: tl.tensor,
    SIZE: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.arange(0, BLOCK)
    column = tl.program_id(1) * STRIDE + at
    values = tl.load(_row(x, x_stride) + column, at < SIZE, 0)
    normed = values * tl.rsqrt(tl.sum(values * values) / SIZE + eps) * tl.load(weight + at, at < SIZE)
    tl.store(_row(out, out_stride) + column, normed, at < SIZE)


@triton.jit
def add(
    y: tl.tensor, y_stride: tl.tensor, x: tl.tensor, x_stride: tl.tensor, scale: tl.tensor, gates: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if gates is not None:
        scale = tl.sigmoid(tl.load(gates + tl.program_id(0)))
    total = tl.load(_row(y, y_stride) + at, at < WIDTH) + scale * tl.load(_row(x, x_stride) + at, at < WIDTH)
    tl.store(_row(y, y_stride) + at, total, at < WIDTH)


@triton.jit
def gate(
    x: tl.tensor, stride: tl.tensor, sharpness: tl.tensor, limit: tl.tensor, KIND: tl.constexpr, WIDTH: tl.constexpr,
    INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Interleaved halves are overwritten by others' results, so one program must have the whole row."""
    row, at = _row(x, stride), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if INTERLEAVED:
        opening, up = tl.load(row + 2 * at, at < WIDTH, 0), tl.load(row + 2 * at + 1, at < WIDTH, 0)
        tl.debug_barrier()
    else:
        opening, up = tl.load(row + at, at < WIDTH, 0), tl.load(row + WIDTH + at, at < WIDTH, 0)
    if KIND == "clamped":
        opening, up = tl.minimum(opening, limit), tl.minimum(tl.maximum(up, -limit), limit) + 1
        inner = sharpness * opening
    elif KIND == "gelu":  # the tanh form, by (1 + tanh(x)) / 2 = sigmoid(2x)
        inner = opening * (0.0713548163 * opening * opening + 1.59576912)
    else:
        inner = opening
    tl.store(row + at, opening * tl.sigmoid(inner) * up, at < WIDTH)


@triton.jit
def _without_weak_groups(
    merits: tl.tensor, expert: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr
) -> tl.tensor:
    """A group's strength is the sum of its two best."""
    group, strengths = expert // SIZE, tl.full(merits.shape, -float("inf"), tl.float32)
    for each in range(GROUPS):
        members = tl.where(group == each, merits, -float("inf"))
        second = tl.max(tl.where(expert == tl.argmax(members, 0), -float("inf"), members))
        strengths = tl.where(group == each, tl.max(members) + second, strengths)
    kept = tl.full(merits.shape, -float("inf"), tl.float32)
    for _ in range(KEPT):
        best = group == tl.argmax(strengths, 0) // SIZE
        kept, strengths = tl.where(best, merits, kept), tl.where(best, -float("inf"), strengths)
    return kept


@triton.jit
def route(
    logits: tl.tensor, bias: tl.tensor, scale: tl.tensor, experts: tl.tensor, weights: tl.tensor, COUNT: tl.constexpr,
    TOP: tl.constexpr, SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Fills `experts` and `weights` [tokens, top]. Ties go to the lower number."""
    expert = tl.arange(0, BLOCK)
    merits = tl.load(_row(logits, COUNT) + expert, expert < COUNT, -float("inf"))
    if SIGMOID:
        scores = tl.sigmoid(merits)
        merits = tl.where(expert < COUNT, scores, merits)
        if bias is not None:
            merits += tl.load(bias + expert, expert < COUNT, 0)
    else:
        scores = tl.exp(merits - tl.max(merits))
        scores /= tl.sum(scores)
    if KEPT < GROUPS:
        merits = _without_weak_groups(merits, expert, COUNT // GROUPS, GROUPS, KEPT)
    chosen, shares = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.float32)  # by rank
    for rank in range(TOP):
        best = tl.minimum(tl.argmax(merits, 0), COUNT - 1)  # even if the logits are not numbers
        chosen = tl.where(expert == rank, best, chosen)
        shares = tl.where(expert == rank, tl.sum(tl.where(expert == best, scores, 0)), shares)
        merits = tl.where(expert == best, -float("inf"), merits)
    if RENORMALIZE:
        shares /= tl.sum(shares) + 1e-20
    tl.store(_row(experts, TOP) + expert, chosen, expert < TOP)
    tl.store(_row(weights, TOP) + expert, shares * scale, expert < TOP)


@triton.jit
def combine(
    choices: tl.tensor, weights: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, TOP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at, total = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(TOP):
        total += tl.load(_row(weights, TOP) + rank) * tl.load(
            _row(choices, TOP * WIDTH) + rank * WIDTH + at, at < WIDTH
        )
    tl.store(_row(out, WIDTH) + at, total, at < WIDTH)
