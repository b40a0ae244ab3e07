"""torch is imported only inside functions here, since xdist starts no worker until it has read this file."""

import compileall
import gc
import importlib
import os
import shutil
import signal

import hypothesis
import pytest

import tightfit
from tightfit.config import EngineConfig
from tightfit.engine.loader import Hardware
from tightfit.jobs.quantize.job import QuantizeJob
from tightfit.jobs.quantize.recipe import Recipe
from tightfit.memory.budget import Budget
from tightfit.ops import _native, instruction_set
from tightfit.runtime.speculation.speculator import Speculator
from tightfit.runtime.speculation.step_times import StepTimeModel

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # which a shell's background job inherits as ignored
    if not (shutil.which("nvidia-smi") and importlib.import_module("torch").cuda.is_available()):
        os.environ["TRITON_INTERPRET"] = "1"
    config.addinivalue_line("markers", "threads: is about threads or races, and so is exempt from `own_cores`")
    if hasattr(config, "workerinput"):
        return
    # Or else, under PYTHONDONTWRITEBYTECODE, each of some hundreds of commands compiles the package again.
    compileall.compile_dir(tightfit.__path__[0], quiet=2)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch's large tensors, in huge pages
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # or torch and numpy spin on the other worker's core


@pytest.hookimpl(tryfirst=True)  # before -m deselects
def pytest_collection_modifyitems(items):
    """The longest first. One worker takes them in turn, and the other steals short tests from the end of its queue."""
    for item in items:
        if item.get_closest_marker("real"):
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: item.path.stem not in ("test_full_size", "test_native_check", "test_real_models"))


def pytest_collection_finish():
    gc.freeze()  # so that no collection walks through torch and transformers


def pytest_unconfigure():
    gc.unfreeze()  # or else Triton reports its frozen objects as leaks at exit


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """So that no run leaves its experts' counts or its chats in the user's. The Hub's cache stays where it is."""
    os.environ.setdefault("HF_HOME", os.path.expanduser(os.environ.get("XDG_CACHE_HOME", "~/.cache") + "/huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture
def own_cores(request):
    """Keeps a test and its commands to this worker's share of the cores, which also sets their default threads."""
    worker = getattr(request.config, "workerinput", None)
    if not worker or request.node.get_closest_marker("threads"):
        yield
        return
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[int(worker["workerid"].removeprefix("gw")) % len(cores) :: worker["workercount"]])
    yield
    os.sched_setaffinity(0, cores)


@pytest.fixture(scope="session")
def quantize():
    def run(source, out, memory="4GB", threads=None, progress=(), **recipe):
        hardware = Hardware(Budget(memory, whole_process=False))
        config = EngineConfig(model=source, threads=threads)
        return QuantizeJob(config, hardware, out=out, recipe=Recipe(**recipe)).run(*progress)

    return run


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory, quantize):
    """A family's tiny checkpoint, in bf16, int4 or one of `packers.FORMATS`. They are shared: do not change them.

    llama and mixtral also come as GGUF files in Q4_0, with other weights.
    """
    import gguf_llama
    import packers
    import tiny

    root = tmp_path_factory.mktemp("tiny")

    def get(family, precision="bf16"):
        folder = root / f"{family}-{precision}"
        if folder.exists():
            return folder
        if precision == "gguf":
            experts = {"llama": 0, "mixtral": 5}[family]
            gguf_llama.save_gguf(folder / "Tiny.gguf", "Q4_0", vocab_size=tiny.VOCABULARY, width=128, experts=experts)
            return folder
        if precision in packers.FORMATS:
            source = tiny.save(root / f"{folder.name}-source", family, **packers.shapes(precision))
            return packers.convert(source, folder, precision)
        tiny.save(folder, family) if precision == "bf16" else quantize(get(family), folder)
        return folder

    return get


@pytest.fixture
def llama(checkpoints, tmp_path):
    """A copy to change."""
    return shutil.copytree(checkpoints("llama"), tmp_path / "llama")


@pytest.fixture(params=_native.instruction_sets())
def isa(request, monkeypatch):
    monkeypatch.setenv("TIGHTFIT_ISA", request.param)
    return request.param


@pytest.fixture
def float32_activations(monkeypatch):
    """Or else, where the CPU can, a dense model rounds a prompt's activations to bfloat16."""
    monkeypatch.setenv("TIGHTFIT_ISA", instruction_set(sensitive=True))


@pytest.fixture
def set_step_seconds(monkeypatch):
    """Makes drafts follow from a made-up time for a step of so many tokens, and from no clock."""
    add = StepTimeModel.add
    time_proposal = Speculator._time_proposal

    def set_seconds(step_seconds):
        monkeypatch.setattr(StepTimeModel, "add", lambda self, tokens, _: add(self, tokens, step_seconds(tokens)))
        monkeypatch.setattr(Speculator, "_time_proposal", lambda self, _: time_proposal(self, 0.001))

    return set_seconds


@pytest.fixture
def slow_steps(set_step_seconds):
    """A step seems to take long, for up to 12 tokens alike, as it does when weights stream."""
    set_step_seconds(lambda tokens: 10.0 * max(12, tokens))
