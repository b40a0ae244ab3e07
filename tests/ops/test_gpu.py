"""Whole models on a card. Without a GPU, the CPU stands in for one, and plain torch does the arithmetic."""

import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import packers
import psutil
import pytest
import tiny
import torch
from call_counting import counting
from commands import tightfit as command
from comparisons import assert_close
from gpu_models import CUDA, DEVICE, TOKENS, logits, on_gpu, peak_bytes

import tightfit
from tightfit import BudgetError, TightfitError, ops
from tightfit.jobs.quantize import gpu_solver
from tightfit.jobs.quantize.recipe import Recipe
from tightfit.memory.host_cache import HostWeightSource
from tightfit.ops.device import WORKSPACE
from tightfit.runtime.batch import Batch, Segment
from tightfit.runtime.decode_replay import DecodeReplay

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_cores")]


def logits_of(planner, *arguments):
    with closing(planner.load_runner(planner.plan(512))) as stage:
        return logits(stage, *arguments)


@pytest.mark.parametrize("family", tiny.DISTINCT)
def test_each_family_matches_transformers(family, tmp_path):
    folder = tiny.save(tmp_path, family, torch.float32)
    assert_close(tiny.oracle_logits(tiny.oracle(folder), TOKENS), logits_of(on_gpu(folder)), folder)


@pytest.mark.parametrize("format", packers.FORMATS)
def test_each_format_matches_transformers_on_its_decoded_weights(format, checkpoints):
    folder = checkpoints(packers.FORMATS[format][0], format)
    reference = tiny.oracle_logits(tiny.oracle(folder.with_name(f"{folder.name}-decoded")), TOKENS[:70])
    assert np.median(tiny.kl(reference, logits_of(on_gpu(folder), TOKENS[:70], 8))) < (2e-4 if CUDA else 1e-5)


@pytest.mark.parametrize(("family", "kv"), [("gpt_oss", "affine4"), ("deepseek_v3", "int8")])
def test_a_compressed_cache_is_the_cpus(family, kv, checkpoints):
    folder, ids = checkpoints(family), tiny.ids(330)
    expected, found = (tiny.logits(folder, ids, kv=kv, device=device) for device in ("cpu", DEVICE))
    assert np.median(tiny.kl(expected, found)[260:]) < 2e-4


def test_an_adapter_is_applied(checkpoints, quantize, tmp_path):
    quantize(checkpoints("deepseek_v3"), tmp_path / "out", rank=8, **tiny.CALIBRATED)
    reference = tiny.oracle_logits(tiny.oracle(tiny.save_decoded(tmp_path / "out", tmp_path / "decoded")), TOKENS)
    assert np.median(tiny.kl(reference, logits_of(on_gpu(tmp_path / "out")))) < 2e-4


def test_the_kernels_replay_a_step(monkeypatch, tmp_path):
    """Under the interpreter, which is slow, the model is the smallest that has every kind of launch."""
    from tightfit.ops.gpu.triton_backend import TritonBackend

    sizes = {"hidden_size": 32, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_key_head_dim": 4, "linear_value_head_dim": 4}
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    folder = tiny.save(tmp_path, "qwen3_5_moe_text", torch.float32, **sizes, **layers)
    played, play = [], DecodeReplay.replay
    monkeypatch.setattr(DecodeReplay, "replay", lambda *arguments: played.append(play(*arguments)))
    monkeypatch.setattr("tightfit.ops.gpu.discovery.open_backend", TritonBackend)
    assert_close(tiny.oracle_logits(tiny.oracle(folder), TOKENS[:5]), logits_of(on_gpu(folder), TOKENS[:5], 3), folder)
    assert len(played) == 2


@pytest.mark.parametrize(("family", "format"), [("granitemoe", "int4"), ("llama", "gptq"), ("qwen3_moe", "bf16")])
def test_neither_budget_changes_the_answer(family, format, checkpoints, monkeypatch):
    """To the bit with the kernels. Plain torch's sums depend on how many rows they share a call with."""
    folder, ids = checkpoints(family, format), TOKENS[:90]
    ample, loads = on_gpu(folder), counting(monkeypatch, HostWeightSource, "load")
    expected, tiers = logits_of(ample, ids, 8), set()
    least, most = ample.arena_planner.gpu_minimum(512) - ample.spec.device.gpu.overhead, ample.plan(512).arena_bytes
    for share, spare in [(0, 0), (0, 10**8), (0.1, 10**5), (0.3, 3 * 10**5), (0.3, 10**8)]:
        planner = on_gpu(folder, room := least + int(share * (most - least)))
        plan = planner.arena_planner.plan(budget := planner.arena_planner.minimum(512) + spare, 512)
        assert plan.arena_bytes <= room and plan.host.peak_bytes <= budget
        with closing(planner.load_runner(plan)) as stage:
            for _ in range(2):
                loads.clear()
                found = logits(stage, ids, 8)
                np.testing.assert_allclose(found, expected, rtol=0, atol=0 if CUDA else 5e-3)
            tiers.add((bool(plan.host.dense_bytes or plan.host.slots.count), not loads))
    assert {(False, False), (True, True)} <= tiers  # with room on the host, nothing is read twice


def test_both_tiers_cache_experts_of_different_sizes(tmp_path):
    folder = tiny.save(tmp_path, "mixtral", hidden_size=128, intermediate_size=256)
    tiny.cast_experts(folder, layer=1, dtype=torch.float32)
    ample, ids = on_gpu(folder), TOKENS[:20]
    plan = ample.plan(64)
    host = plan.host._replace(slots=plan.slots.scaled(9, min_largest=1))
    with closing(ample.load_runner(replace(plan, slots=plan.slots.scaled(5, min_largest=2), host=host))) as stage:
        found = logits(stage, ids, 12)
    np.testing.assert_allclose(found, logits_of(ample, ids, 12), rtol=0, atol=0 if CUDA else 5e-3)


def test_a_failed_read_leaves_the_tiers_sound(checkpoints, monkeypatch):
    ample, draw = on_gpu(checkpoints("granitemoe")), random.Random(0)
    expected = logits_of(ample, TOKENS[:20], 4)
    planner = on_gpu(checkpoints("granitemoe"), ample.plan(512).arena_bytes // 2)
    with closing(
        planner.load_runner(planner.arena_planner.plan(planner.arena_planner.minimum(64) + 2 * 10**5, 64))
    ) as stage:
        files, failures = stage.store.reader._files, 0
        read = files.read

        def flaky(*arguments):
            if draw.random() < 0.03:
                raise TightfitError("The network was down.")
            read(*arguments)

        for _ in range(4):
            monkeypatch.setattr(files, "read", flaky)
            try:
                logits(stage, TOKENS[:20], 4)
            except TightfitError:
                failures += 1
            monkeypatch.setattr(files, "read", read)
            stage.store.reader.wait_idle()
            stage.free(0)
            np.testing.assert_allclose(logits(stage, TOKENS[:20], 4), expected, rtol=0, atol=5e-3)
    assert failures


@pytest.fixture(scope="module")
def larger(tmp_path_factory):
    sizes = {"hidden_size": 768, "moe_intermediate_size": 768, "num_experts": 20, "mlp_only_layers": []}
    return tiny.save(tmp_path_factory.mktemp("larger"), "qwen3_moe", **sizes)


@contextmanager
def watching_the_driver():
    """Gives a list that fills with the GPU memory of this process's descendants, as nvidia-smi reads it."""
    readings = []
    if not CUDA:
        yield readings
        return

    def read():
        for line in watcher.stdout:
            pid, _, mebibytes = line.strip().partition(", ")
            if mebibytes.isdigit() and int(pid) in {each.pid for each in psutil.Process().children(recursive=True)}:
                readings.append(int(mebibytes) << 20)

    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits", "--loop-ms=50"]
    with subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as watcher, ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read)
        try:
            yield readings
        finally:
            watcher.terminate()
        reading.result()


def test_a_command_keeps_both_ceilings(larger):
    """The stand-in's card is in the process, so there the two are measured together."""
    asked = larger, "--device", DEVICE, "--context", 256
    least = command("plan", *asked, "--json").json
    memory, gpu = least["minimum_bytes"] + 50 * 10**6, least["gpu"]["minimum_bytes"] + 60 * 10**6
    assert least["weight_bytes"] > 200e6
    with watching_the_driver() as readings:
        ran = command("run", *asked, "Hi " * 50, "--memory", memory, "--gpu-memory", gpu, "--max-tokens", 8, "--json")
    stats = ran.json["stats"]
    assert 0 < stats["expert_hit_rate"] < 1
    if not CUDA:
        assert ran.peak <= memory + gpu - WORKSPACE
        return
    assert ran.peak <= memory
    if not readings:
        pytest.skip("nvidia-smi does not name processes here, so the driver's figure is unknown")
    assert max(readings) <= stats["peak_gpu_memory_bytes"] <= gpu


@pytest.mark.skipif(not CUDA, reason="needs an NVIDIA GPU")
def test_a_command_cannot_allocate_past_its_gpu_budget():
    program = """
import torch
from tightfit import ops
from tightfit.ops.gpu.arena import explain_out_of_memory
card = ops.open_gpu("cuda", "2GB", whole_process=True)
with explain_out_of_memory(card):
    held = torch.empty(card.budget - card.overhead, dtype=torch.uint8, device="cuda")
    print("the arena fits")
    torch.empty(card.overhead - card.driver + 10**7, dtype=torch.uint8, device="cuda")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "the arena fits\n"
    assert "has run out of memory, with a budget of 2GB" in done.stderr


def test_temporaries_fit_the_workspace(tmp_path):
    """With matrices, a prompt and logits that are each larger than a block."""
    sizes = {"hidden_size": 256, "intermediate_size": 8192, "vocab_size": 40000, "num_hidden_layers": 1}
    planner = on_gpu(tiny.save(tmp_path, "llama", **sizes, max_position_embeddings=2048))
    batch = Batch([Segment(0, 0, 1500)], [False] * 1500, tiny.ids(1500), logits_for=range(500))
    with (
        closing(planner.load_runner(planner.plan(1500))) as stage,
        torch.profiler.profile(profile_memory=True) as profile,
    ):
        stage.submit(batch)
    assert 1 << 24 < peak_bytes(profile) < WORKSPACE / 2


@pytest.mark.usefixtures("slow_steps")
def test_a_draft_shares_the_card(checkpoints):
    def answer(**options):
        with tightfit.load(checkpoints("llama"), device=DEVICE, context=256, **options) as model:
            return model.generate(TOKENS[:20], max_tokens=30, temperature=0, ignore_eos=True)

    drafted = answer(draft=checkpoints("llama", "int4"))
    assert drafted.token_ids == answer().token_ids and drafted.stats.drafted_tokens


def test_eval_and_decide_agree_with_the_cpu(checkpoints):
    def scores(gpu):
        both = [checkpoints("qwen3_5_moe", each) for each in ("int4", "bf16")]
        return tiny.evaluation(
            *both, memory="8GB", gpu=gpu, threads=1, texts=[tiny.LICENCE], chunks=3, chunk_tokens=100
        ).run()[0]

    ours, theirs = scores(ops.open_gpu(DEVICE, None)), scores(None)
    assert ours.reference_perplexity == pytest.approx(theirs.reference_perplexity, rel=5e-3)
    assert ours.kl == pytest.approx(theirs.kl, rel=0.1)

    def answers(device):
        questions = {"a": {"type": "noul", "instructions": "Good?"}, "b": {"type": "noul", "instructions": "Bad?"}}
        with tightfit.load(checkpoints("qwen3_5_moe"), device=device) as model:
            return [each["noul"] for each in model.decide("It rained.", questions)["answers"].values()]

    np.testing.assert_allclose(answers(DEVICE), answers("cpu"), atol=0.02)


@pytest.mark.parametrize(
    ("family", "recipe", "together"),
    [("mixtral", {}, 256), ("granitemoe", {"asymmetric": True, "rank": 4}, 4), ("llama", {"format": "mlx"}, 256)],
    ids=str,
)
def test_gptq_does_as_well_as_on_the_cpu(family, recipe, together, checkpoints, tmp_path, monkeypatch):
    """A GPU does not run the source beside the output, so here the CPU makes no use of that either."""
    monkeypatch.setattr("tightfit.jobs.quantize.drift.STRENGTH", 0)
    monkeypatch.setattr("tightfit.jobs.quantize.hessian.Hessian.shrink_toward", lambda hessian, prior: None)
    monkeypatch.setattr(gpu_solver, "_MAX_EXPERTS_PER_BATCH", together)
    recipe, source = Recipe(**tiny.CALIBRATED | {"min_expert_tokens": 280} | recipe), checkpoints(family)

    def quantized(gpu):
        out = tmp_path / str(bool(gpu))
        report = tiny.quantization(source, out, recipe, "8GB", gpu=gpu).run()
        errors = [(each.error, each.rounding_error, each.compensated_error) for each in report.layers]
        ids = tiny.unseen_ids()
        return errors, report.layers[0].fallbacks, tiny.kl(tiny.logits(source, ids), tiny.logits(out, ids)).mean()

    (ours, fell_back, kl), (theirs, expected, cpu_kl) = quantized(ops.open_gpu(DEVICE, None)), quantized(None)
    np.testing.assert_allclose(ours, theirs, rtol=0.15)
    assert fell_back == expected and kl < 1.4 * cpu_kl


def test_gptq_runs_at_the_smallest_budget_that_it_names(checkpoints, tmp_path):
    def job(size):
        gpu = ops.open_gpu(DEVICE, size)
        return tiny.quantization(checkpoints("llama"), tmp_path / "out", Recipe(**tiny.CALIBRATED), "8GB", gpu=gpu)

    with pytest.raises(BudgetError, match="--gpu-memory") as refusal:
        job("1MB")
    assert all(layer.error < layer.rounding_error for layer in job(refusal.value.minimum_bytes).run().layers)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "no device 'gpu'.*cuda"),
        ({"gpu_memory": "8GB"}, "Add --device cuda"),
        ({"device": DEVICE, "gpu_memory": "1MB"}, "smallest that works is --gpu-memory"),
        ({"device": DEVICE, "memory": "1MB"}, "smallest that works is --memory"),
        ({"device": DEVICE, "kv": "rotated3"}, "rotated3 does not run on a GPU.*affine2"),
        ({"device": DEVICE, "kv": "auto"}, "auto does not run on a GPU"),
        ({"device": DEVICE, "kv_limit": 512}, "--kv-limit does not run on a GPU"),
        ({"device": DEVICE, "cluster": "local:2"}, "Leave out --device"),
        pytest.param({"device": "mps"}, "needs a Mac", marks=pytest.mark.skipif(sys.platform == "darwin", reason="")),
    ],
    ids=lambda each: json.dumps(each) if isinstance(each, dict) else "",
)
def test_what_cannot_run_is_refused_with_the_remedy(options, message, checkpoints):
    with pytest.raises(TightfitError, match=message):
        tightfit.load(checkpoints("llama"), **options)


def test_a_missing_or_unfit_card_is_named(checkpoints, monkeypatch):
    class Properties:
        name, major, minor, multi_processor_count, max_threads_per_multi_processor = "GTX", 7, 5, 20, 1024

    def refusal(device="cuda"):
        with pytest.raises(TightfitError) as caught:
            tightfit.load(checkpoints("llama"), device=device)
        return str(caught.value)

    monkeypatch.setattr(torch.version, "cuda", None)
    assert "built without CUDA. Install a CUDA build" in refusal()
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "finds no NVIDIA GPU. See that nvidia-smi" in refusal()
    fakes = {"is_available": True, "device_count": 1, "get_device_properties": Properties}
    for name, value in (fakes | {"memory_reserved": 0, "memory_allocated": 0}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    assert "no cuda:1. There are: cuda:0" in refusal("cuda:1")
    assert "GTX is too old" in refusal()
    Properties.major = 8
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10**8, 8 * 10**9))
    assert "of its 8GB free" in (full := refusal()) and "Stop the other programs" in full
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (6 * 10**9, 8 * 10**9))
    fractions = []
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda share, _: fractions.append(share))
    ops.open_gpu("cuda", "4GB")
    gpu = ops.open_gpu("cuda", "4GB", whole_process=True)
    assert fractions == [(4 * 10**9 - gpu.driver) / (8 * 10**9)]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10**8, 6 * 10**8))
    assert "GTX is too small" in refusal()
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "needs triton: pip install triton" in refusal()
