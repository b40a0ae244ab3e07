"""Properties of the arithmetic of quantizing, on every instruction set that this CPU runs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import FLOATS, MACHINES, each_isa, seeds

from tightfit.jobs.quantize.hessian import Hessian
from tightfit.jobs.quantize.lora_compensation import compensate
from tightfit.ops.linalg import LinearAlgebra, QuantGrid

CLIPS = (1, 0.96, 0.92, 0.88, 0.84, 0.8)
sizes = st.integers(1, 300)
few = settings(max_examples=20)


def grids(offsets=("none", "bias", "steps")):
    return st.builds(QuantGrid, *map(st.sampled_from, ((4, 8), (32, 96), offsets, list(FLOATS))))


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def decoded(codes, grid):
    scales, offsets = (each.astype(float).repeat(grid.group, 1) for each in codes[1:])
    return (codes.codes.astype(int) + 2 ** (grid.bits - 1)) * scales + offsets


def hessian_of(x, damp=0.01):
    hessian = Hessian(x.shape[1])
    hessian.sums[:], hessian.tokens = np.triu(x.T @ x), len(x)
    assert hessian.finish(damp, len(x))
    return hessian


def correlated(rng, tokens, columns):
    return normal(rng, tokens, 8) @ normal(rng, 8, columns) + normal(rng, tokens, columns) * normal(rng, columns)


@each_isa
@few
@given(sizes, sizes, sizes, st.booleans(), seeds)
def test_products_are_right_on_any_threads(name, rows, depth, columns, transposed, rng):
    a, b = normal(rng, rows, depth), normal(rng, depth, columns)
    one, three = (LinearAlgebra(each).matmul(a.T.copy() if transposed else a, b, transposed) for each in MACHINES[name])
    np.testing.assert_allclose(one, a.astype(float) @ b, atol=2e-4)
    assert np.array_equal(one, three)


@each_isa
@few
@given(grids(["none"]), st.integers(1, 80), st.integers(1, 4), seeds)
def test_rounding_is_as_good_as_the_best_clip(name, grid, rows, count, rng):
    weights, half = normal(rng, rows, count * grid.group), 2 ** (grid.bits - 1)
    weights[0] = 0
    values = decoded(LinearAlgebra(MACHINES[name][1]).round(weights.copy(), grid, CLIPS), grid)
    groups, errors = weights.reshape(rows, count, -1), []
    extreme = np.take_along_axis(groups, np.abs(groups).argmax(-1)[..., None], -1)
    for clip in CLIPS:
        scale = (extreme / -half * clip).astype(FLOATS[grid.scale_type]).astype(float) + 1e-300
        errors.append(((np.clip(np.rint(groups / scale), -half, half - 1) * scale - groups) ** 2).sum(-1))
    assert ((values - weights) ** 2).sum() <= 1.001 * np.min(errors, 0).sum()
    assert not values[0].any()


@each_isa
@few
@given(grids(), st.integers(1, 80), st.integers(1, 3), seeds)
def test_gptq_is_the_papers_on_the_scales_that_it_chose(name, grid, rows, count, rng):
    """The paper goes through the Cholesky factor of the inverse. Each code must be the nearest to its target there."""
    weights, algebra = normal(rng, rows, count * grid.group), LinearAlgebra(MACHINES[name][1])
    hessian = hessian_of(correlated(rng, 400, weights.shape[1]))
    factor, order = hessian.factor(algebra, [grid.group])
    codes = algebra.round(errors := weights.copy(), grid, CLIPS, factor, order)
    values = decoded(codes, grid)
    np.testing.assert_allclose(errors, weights - values, atol=1e-5)
    assert np.array_equal(codes.scales, codes.scales.astype(FLOATS[grid.scale_type]))

    visited = order[::-1]
    damped = (hessian.sums + np.diag(hessian.ridge)).astype(float)[visited][:, visited]
    upper, targets = np.linalg.cholesky(np.linalg.inv(damped)).T, weights[:, visited].astype(float)
    for step, column in enumerate(visited):
        scale, offset = codes.scales[:, column // grid.group], codes.offsets[:, column // grid.group]
        wanted = np.clip((targets[:, step] - offset) / scale, 0, 2**grid.bits - 1)
        assert np.abs(wanted - codes.codes[:, column] - 2 ** (grid.bits - 1)).max() < 0.51
        targets[:, step:] -= np.outer((targets[:, step] - values[:, column]) / upper[step, step], upper[step, step:])
    alone = LinearAlgebra(MACHINES[name][0]).round(weights[-1:].copy(), grid, CLIPS, factor, order)
    assert np.array_equal(alone.codes[0], codes.codes[-1])


@pytest.mark.parametrize("kind", ["zeros", "one token", "twin columns", "dead columns"])
def test_a_singular_hessian_without_damping(kind):
    rng, algebra, grid = (
        np.random.default_rng(0),
        LinearAlgebra(MACHINES["portable"][0]),
        QuantGrid(4, 32, "none", "f32"),
    )
    x, weights = normal(rng, 5000, 32), normal(rng, 40, 64)
    x = {"zeros": [0 * x] * 2, "one token": [x[:1], x[1:2]], "twin columns": [x, x], "dead columns": [x, 0 * x]}[kind]
    x, plain, fed = np.hstack(x), weights.copy(), weights.copy()
    algebra.round(plain, grid, CLIPS)
    algebra.round(fed, grid, CLIPS, *hessian_of(x, damp=0).factor(algebra, [32]))
    assert np.linalg.norm(fed @ x.T) <= 1.02 * np.linalg.norm(plain @ x.T)
    assert np.linalg.norm(fed) <= 1.5 * np.linalg.norm(plain)


@few
@given(st.integers(1, 100), st.integers(1, 300), st.integers(1, 20), seeds)
def test_compensation_is_nearly_the_best_of_its_rank(rows, columns, rank, rng):
    algebra = LinearAlgebra(next(iter(MACHINES.values()))[1])
    errors, hessian = normal(rng, rows, columns), hessian_of(correlated(rng, 600, columns))
    a, b = compensate(errors, hessian, rank, algebra)
    assert (a.shape, b.shape) == ((rank, columns), (rows, rank))
    damped = hessian.sums + np.diag(hessian.ridge)
    spectrum = np.linalg.eigvalsh(errors.astype(float) @ damped @ errors.T)
    assert algebra.quadratic(errors, damped) == pytest.approx(spectrum.sum(), rel=1e-4)
    assert algebra.quadratic(errors - b @ a, damped) <= spectrum[:-rank].sum() + 0.002 * spectrum.sum()
