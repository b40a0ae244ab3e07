"""The calibration text that a model writes for itself."""

from contextlib import contextmanager, suppress
from itertools import count

import numpy as np
import pytest
import tiny

from tightfit import TightfitError
from tightfit.config import EngineConfig
from tightfit.engine.engine import Engine
from tightfit.jobs.quantize import self_calibration
from tightfit.jobs.quantize.self_calibration import SelfCalibration
from tightfit.jobs.quantize.self_calibration_prompts import CODE, PROSE, ROTATION
from tightfit.jobs.quantize.self_calibration_writer import LOOP_TOKENS
from tightfit.jobs.quantize.workspace import Workspace
from tightfit.memory.budget import Budget
from tightfit.runtime.model_loader import open_model
from tightfit.runtime.sampler import Sampler

END_TOKEN = 1


def plan(folder, *, tokens=744, chunk_tokens=96, memory="4GB", threads=1):
    spec = open_model(EngineConfig(model=folder, threads=threads), positions=chunk_tokens)
    return SelfCalibration(spec, Budget(memory, whole_process=False), tokens=tokens, chunk_tokens=chunk_tokens), spec


@pytest.fixture
def write(tmp_path):
    """Returns the chunks' ids, and the steps of progress. It is interrupted after `stop_after` of those."""
    numbers = count()

    def run(folder, *, out=None, stop_after=None, **options):
        calibration, spec = plan(folder, **options)
        workspace = Workspace(tmp_path / (out or str(next(numbers))), spec.checkpoint)
        workspace.check({"--calibration": calibration.identity}, calibration.disk_bytes)
        steps = []

        @contextmanager
        def progress(label, total):
            def advance(tokens):
                steps.append(tokens)
                if stop_after and sum(steps) >= stop_after:
                    raise KeyboardInterrupt

            yield advance
            assert sum(steps) == total

        with suppress(KeyboardInterrupt), workspace.building():
            calibration.write(workspace, progress)
            if out:  # so that the job stays unfinished
                raise KeyboardInterrupt
        return [chunk.ids.tolist() for chunk in calibration.chunks], sum(steps)

    return run


def text(ids):
    return tiny.byte_tokenizer().decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_5_text"])
def test_neither_the_budget_nor_the_threads_change_a_token(family, checkpoints, write, monkeypatch):
    most_tasks = []
    step = Engine.step
    monkeypatch.setattr(Engine, "step", lambda self: most_tasks.append(len(self.tasks)) or step(self))
    folder = checkpoints(family)
    chunks, _ = write(folder, threads=2)
    assert max(most_tasks) == len(chunks) == 15
    assert len(most_tasks) <= 48  # one pass for each token of a chunk

    most_tasks.clear()
    minimum = plan(folder)[0].min_budget()
    assert write(folder, memory=minimum)[0] == chunks
    assert max(most_tasks) < len(chunks)


@pytest.mark.parametrize(("tokens", "chunk_tokens"), [(64, 2), (97, 96), (200, 7), (300, 5000)])
def test_the_chunks_have_the_tokens_that_were_asked_for(tokens, chunk_tokens, checkpoints, write):
    chunks, steps = write(checkpoints("llama"), tokens=tokens, chunk_tokens=chunk_tokens)
    assert sum(map(len, chunks)) == steps == tokens
    assert all(0 < len(chunk) <= chunk_tokens and max(chunk) < tiny.VOCABULARY for chunk in chunks)


def test_the_kinds_take_turns_as_documents_and_as_chats(checkpoints, write):
    chunks, _ = write(checkpoints("llama"), tokens=10 * 512 + 256, chunk_tokens=1024)
    for kind, chunk in zip(ROTATION, map(text, chunks), strict=True):
        is_document = chunk.startswith(kind.openings)
        assert is_document or any(f"<s>user\n{chat.message}</s><s>assistant\n" in chunk for chat in kind.chats)
    assert sum(text(chunk).startswith("<s>system") for chunk in chunks) == 5
    assert "get_forecast" in text(chunks[9])


def test_a_base_model_continues_documents_whatever_its_own_settings(llama, write):
    (llama / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    chunks, _ = write(llama, tokens=400, chunk_tokens=400)
    assert text(chunks[0]).startswith(PROSE.openings[0])
    assert text(chunks[1]).startswith(CODE.openings)
    (llama / "generation_config.json").write_text('{"do_sample": false, "num_beams": 4}')
    assert write(llama, tokens=400, chunk_tokens=400)[0] == chunks


@pytest.mark.parametrize(("token", "sample"), [(END_TOKEN, "</s>"), (2, "!" * (LOOP_TOKENS + 1))], ids=["end", "loop"])
def test_another_prompt_follows_a_sample_that_ends_or_loops(token, sample, checkpoints, write, monkeypatch):
    monkeypatch.setattr(Sampler, "__call__", lambda *arguments: token)
    (chunk,), _ = write(checkpoints("llama"), tokens=400, chunk_tokens=800)
    assert text(chunk) == text(tiny.byte_tokenizer().encode(sample.join(PROSE.openings)).ids[:400])


def test_a_stopped_job_writes_only_what_it_has_not_saved(checkpoints, write, monkeypatch, tmp_path):
    monkeypatch.setattr(self_calibration, "_SAVE_SECONDS", 0)
    folder = checkpoints("llama")
    expected, _ = write(folder)
    write(folder, out="job", stop_after=743)
    chunks, steps = write(folder, out="job")
    assert chunks == expected and 0 < steps < 744

    monkeypatch.delattr(Engine, "load")
    assert write(folder, out="job") == (expected, 0)
    (tmp_path / ".job.tightfit-partial/self-calibration.bin").write_bytes(np.int32(7).tobytes())
    with pytest.raises(TightfitError, match=r"missing or damaged\. Remove .* to start over"):
        write(folder, out="job")


def test_a_model_that_cannot_write_is_refused(llama, tmp_path):
    tiny.oracle(llama).model.save_pretrained(tmp_path / "body")
    with pytest.raises(TightfitError, match=r"--calibration self needs a model that can write.*hidden states"):
        plan(tmp_path / "body")
    (llama / "tokenizer.json").unlink()
    with pytest.raises(TightfitError, match=r"--calibration self needs a model that can write.*has no tokenizer"):
        plan(llama)
