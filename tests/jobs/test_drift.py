"""Fitting to the original model's outputs, and probes whose time is linear in the depth."""

from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from tiny import CALIBRATED

from tightfit import ops
from tightfit.jobs.quantize import drift
from tightfit.jobs.quantize.branch_pass import BranchPass
from tightfit.jobs.quantize.hessian import Hessian, activation_order
from tightfit.jobs.quantize.probes import SensitivityProbes
from tightfit.jobs.quantize.recorded_inputs import RecordedInput
from tightfit.ops.linalg import LinearAlgebra, blocks

pytestmark = pytest.mark.usefixtures("own_cores")


def observed(tokens, values, weights=None):
    def host_blocks(columns):
        return ((block, values[block]) for block in blocks(len(values), 50))

    return SimpleNamespace(tokens=np.array(tokens, np.int32), weights=weights, host_blocks=host_blocks)


@pytest.mark.parametrize(("seed", "columns"), [(0, 32), (1, 96), (2, 300)])
def test_the_correction_is_the_ridge_regression_of_the_drift(seed, columns, tmp_path):
    """The original model routed other tokens to this expert, in part."""
    random = np.random.default_rng(seed)
    original = random.standard_normal((2000, columns), np.float32) * random.lognormal(0, 1, columns).astype(np.float32)
    drifted = original + 0.3 * random.standard_normal(original.shape, np.float32)
    recorded_tokens, tokens = np.flatnonzero(random.random(2000) < 0.8), np.flatnonzero(random.random(2000) < 0.3)
    weights = random.uniform(0.2, 1, len(tokens)).astype(np.float32)

    recording = RecordedInput(tmp_path / "inputs", columns)
    for part in np.array_split(recorded_tokens, 3):
        recording.add(observed(part, original[part]))
    estimate = drift.Drift(recording, LinearAlgebra.on(ops.Device(ops.instruction_set(), 1)))
    estimate.add(observed(tokens, drifted[tokens], weights.tolist()))
    inputs = drifted[tokens] * weights[:, None]
    hessian = Hessian(columns)
    hessian.sums[:], hessian.tokens = np.triu(inputs.T @ inputs), len(tokens)
    assert hessian.finish(0.01, len(tokens))

    drifts = (original - drifted)[tokens] * (weights * np.isin(tokens, recorded_tokens))[:, None]
    expected = np.linalg.solve(hessian.sums.astype(float) + np.diag(hessian.ridge), inputs.T @ drifts).T
    np.testing.assert_allclose(estimate.regress(hessian), drift.STRENGTH * expected, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_the_correction_lowers_the_kl_on_unseen_text(family, checkpoints, quantize, tmp_path, monkeypatch):
    source, ids = checkpoints(family), tiny.unseen_ids(900)
    recipe = CALIBRATED | {"calibration_tokens": 2880}
    quantize(source, tmp_path / "corrected", **recipe)
    monkeypatch.setattr(drift, "STRENGTH", 0)
    quantize(source, tmp_path / "uncorrected", **recipe)
    exact, corrected, uncorrected = (
        np.concatenate([tiny.logits(folder, ids[chunk]) for chunk in blocks(len(ids), 90)])
        for folder in (source, tmp_path / "corrected", tmp_path / "uncorrected")
    )
    assert np.median(tiny.kl(exact, corrected)) < np.median(tiny.kl(exact, uncorrected))


@pytest.mark.slow
def test_probes_keep_a_shared_indexers_choices_valid(quantize, tmp_path, monkeypatch):
    """Layers 1 and 3 share their probes, and each leaves its choices for the next layer."""
    disturb, selections = SensitivityProbes._disturb, []

    def watched_disturb(probes, probe, **files):
        size = disturb(probes, probe, **files)
        choices = probe.states.read(0, 96)[:, tiny.BASE["hidden_size"] :]
        selections.append(choices)
        assert (choices >= -1).all() and (choices <= np.arange(96)[:, None]).all()
        assert (np.diff(choices[8:]) >= 0).all()
        return size

    monkeypatch.setattr(SensitivityProbes, "_disturb", watched_disturb)
    monkeypatch.setattr("tightfit.jobs.quantize.probes._MIDDLE_SPANS", 1)
    indexers = {"num_hidden_layers": 5, "indexer_types": ["full", "full", "shared", "full", "shared"], "index_topk": 8}
    source = tiny.save(tmp_path / "source", "glm_moe_dsa", **indexers, first_k_dense_replace=5)
    size = quantize(source, tmp_path / "rounded").output_bytes * 5 // 4
    quantize(source, tmp_path / "out", size=size, **CALIBRATED | {"calibration_tokens": 96})
    assert selections


@pytest.mark.parametrize("groups", [(32,), (256, 16), (256, 32, 8, 4)])
def test_the_order_keeps_each_group_together_and_ends_at_the_largest(groups):
    diagonal = np.random.default_rng(0).integers(0, 50, 768).astype(np.float32)  # with ties
    order = activation_order(diagonal, groups)
    assert sorted(order) == list(range(768)) and diagonal[order[-1]] == diagonal.max()
    for size in groups:
        assert not np.ptp(order.reshape(-1, size) // size, axis=1).any()
    assert (np.diff(diagonal[order].reshape(-1, groups[0]).max(axis=1)) >= 0).all()


@pytest.mark.slow
def test_twice_the_layers_take_twice_the_passes(quantize, tmp_path, monkeypatch):
    run, tokens = BranchPass._run, []

    def counted_run(branch_pass, *arguments, **options):
        tokens[-1] += sum(map(len, branch_pass._chunks))
        run(branch_pass, *arguments, **options)

    monkeypatch.setattr(BranchPass, "_run", counted_run)
    for layers in (8, 16):
        source = tiny.save(tmp_path / f"source-{layers}", "llama", num_hidden_layers=layers)
        tokens.append(0)
        quantize(
            source,
            tmp_path / f"out-{layers}",
            size=layers * 70_000 + 100_000,
            **CALIBRATED | {"calibration_tokens": 96},
        )
    assert 1.8 < tokens[1] / tokens[0] <= 2.2
