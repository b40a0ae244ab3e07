"""A prompt's progress and time left, in the engine and at the terminal."""

import itertools
import sys
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
import tiny
from serving import until

from tightfit.cli import status_note
from tightfit.config import SamplingParams
from tightfit.engine import prompt_progress
from tightfit.engine.engine import Engine
from tightfit.engine.input_processor import Chat
from tightfit.engine.prompt_progress import PrefillCost, PromptMeter, PromptProgress
from tightfit.kv.eviction import KVLimit
from tightfit.runtime.request import Request

ONE_TOKEN = SamplingParams(max_tokens=1)


@pytest.fixture(scope="module")
def planner(checkpoints):
    return tiny.planner(checkpoints("llama"))


@pytest.fixture
def engine(planner):
    with closing(Engine(planner, planner.plan(1024), step_tokens=256)) as engine:
        yield engine


def readings(engine, task):
    """Runs the engine's tasks, and returns this one's progress after each layer."""
    seen, report = [], engine.runner.on_layer_done

    def on_layer_done(tokens):
        report(tokens)
        seen.append(task.prompt_progress)

    engine.runner.on_layer_done = on_layer_done
    while engine.step():
        pass
    engine.runner.on_layer_done = report
    return seen


def test_progress_advances_with_each_layer_and_counts_cached_tokens(engine):
    layers = len(engine.runner.layers)
    first = [{"role": "user", "content": "a" * 100}]
    task = engine.generate(Chat(first), ONE_TOKEN)
    assert task.prompt_progress is None
    in_one_chunk = [each.processed_tokens for each in readings(engine, task)]
    assert in_one_chunk == [task.prompt_tokens * done // layers for done in range(1, layers + 1)]

    longer = [*first, {"role": "assistant", "content": "b"}, {"role": "user", "content": "c" * 600}]
    task = engine.generate(Chat(longer), ONE_TOKEN)
    seen = readings(engine, task)
    assert {(each.total_tokens, each.cached_tokens) for each in seen} == {(task.prompt_tokens, task.cached_tokens)}
    processed = [task.cached_tokens, *(each.processed_tokens for each in seen)]
    assert task.cached_tokens > 100 and all(before < after for before, after in itertools.pairwise(processed))
    assert (processed[-1], seen[-1].seconds_left) == (task.prompt_tokens, 0) and seen[0].seconds_left > 0


def test_progress_does_not_tell_the_length_of_a_prompt_in_the_same_batch(engine):
    def beside(other_tokens):
        engine.generate(tiny.ids(other_tokens), ONE_TOKEN)
        return [each.processed_tokens for each in readings(engine, engine.generate(tiny.ids(600), ONE_TOKEN))]

    assert beside(5) == beside(6) == beside(60)


def test_a_runner_that_reports_no_layers_advances_by_chunks(engine):
    engine.runner.on_layer_done = lambda tokens: None
    task, processed = engine.generate(tiny.ids(600), ONE_TOKEN), []
    while engine.step():
        processed.append(task.prompt_progress.processed_tokens)
    assert processed == [256, 512, 600]


def test_the_time_left_allows_for_attention_up_to_its_window(planner, monkeypatch):
    def seconds_left_at_half(needs, kv_limit=None):
        request = Request([0] * 16_384)
        request.computed_tokens = request.scheduled_tokens = 8192
        meter = PromptMeter([request])
        meter.update(PrefillCost(needs, kv_limit), layers_share=0, step_began=0)
        return meter.progress.seconds_left

    monkeypatch.setattr(prompt_progress, "time", SimpleNamespace(monotonic=lambda: 10))
    needs = planner.spec.weight_map.needs
    recurrent = replace(needs, layers=tuple(replace(layer, states={}) for layer in needs.layers))
    assert 20 < seconds_left_at_half(needs) < 30
    assert 10 < seconds_left_at_half(needs, KVLimit.from_options(512, "window", None, None)) < 11
    assert seconds_left_at_half(recurrent) == 10


@pytest.mark.parametrize("is_terminal", [True, False])
def test_run_notes_only_a_slow_prompt(planner, is_terminal, monkeypatch, capsys):
    class Task:
        """Its prompt is too young to show, then complete, and then slow."""

        states = iter([None, PromptProgress(9, 0, 1, 1.9, 50), PromptProgress(9, 0, 9, 50, 0)])

        @property
        def prompt_progress(self):
            return next(self.states, PromptProgress(6000, 640, 1500, 2, 72.2))

    def has_printed():
        printed.append(capsys.readouterr().err)
        return "left" in "".join(printed)

    printed = []
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(status_note, "_TERMINAL_SECONDS" if is_terminal else "_LOG_SECONDS", 0.001)
    with status_note.StatusNote(planner.spec.checkpoint) as status:
        status.task = Task()
        until(has_printed)
    text = "".join(printed) + capsys.readouterr().err
    assert "[prompt 1,500 of 6,000 tokens (640 cached), 0:01:12 left]" in text and "of 9" not in text
    assert text.endswith("\x1b[K") if is_terminal else "\x1b" not in text
