"""`tightfit batch` and `Model.batch`: their answers, the files that they read and write, and resuming."""

import csv
import json
import random
import re
import subprocess
import time
from contextlib import closing, nullcontext, suppress
from dataclasses import fields, replace
from itertools import count

import pytest
import tiny
from commands import TIGHTFIT, forked, tightfit
from hypothesis import given
from hypothesis import strategies as st
from openai.types import Completion
from openai.types.chat import ChatCompletion

from tightfit import TightfitError, load
from tightfit.config import EngineConfig, SamplingParams
from tightfit.engine.engine import Engine
from tightfit.jobs.batch.job import BatchJob
from tightfit.jobs.batch.planning import grammar_slots_needed, plan_for_batch
from tightfit.jobs.batch.prompt_records import PromptOptions
from tightfit.jobs.batch.request import BatchRequest, BufferedAnswer
from tightfit.jobs.batch.runner import BatchRunner
from tightfit.jobs.batch.template import PromptTemplate
from tightfit.jobs.records.input_columns import output_name
from tightfit.jobs.records.json_lines import to_json_line
from tightfit.jobs.records.line_reader import MAX_RECORD_CHARS
from tightfit.runtime.model_runner import ModelRunner
from tightfit.server.batch_lines import OpenAiBatchLines

pytestmark = pytest.mark.usefixtures("own_cores")

SEEDED = {"max_tokens": 6, "seed": 3, "temperature": 1.0}
SCHEMA = {
    "type": "object",
    "properties": {"mood": {"enum": ["sad", "glad"]}, "sure": {"type": "boolean"}},
    "required": ["mood", "sure"],
    "additionalProperties": False,
}


def write(path, content):
    if isinstance(content, list):
        content = "".join(f"{each if isinstance(each, str) else json.dumps(each)}\n" for each in content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


def user(text):
    return [{"role": "user", "content": text}]


def create_job(records, out, *, template=None, system=None, raw=False, id_column=None, **sampling):
    params = SamplingParams(**SEEDED | sampling)
    options = PromptOptions(params, template and PromptTemplate.from_flag(template), system=system, raw=raw)
    return BatchJob(records, out, options, id_column=id_column, openai_lines=lambda: OpenAiBatchLines(params))


@pytest.fixture(scope="module")
def model(checkpoints):
    with load(checkpoints("llama"), threads=1) as loaded:
        yield loaded


@pytest.fixture
def job(checkpoints):
    """What the command does, in this process."""

    def run(records, out, advance=lambda steps: None, **options):
        planner = tiny.planner(checkpoints("llama"), threads=1)
        return create_job(records, out, **options).run(EngineConfig(), planner, lambda *_: nullcontext(advance), print)

    return run


def test_rows_keep_order_ids_and_columns_and_bad_records_cost_no_other(checkpoints, model, tmp_path):
    lines = [
        {"id": "slow", "prompt": "One", "max_tokens": 30.0, "response": "mine"},
        "{oops",
        {"Messages": user("Two"), "source": [1]},
        {"prompt": "x" * 2000},
        {"prompt": "Three", "temperature": "hot"},
        {"prompt": "Four", "logit_bias": {"9999": 1}},
        '"Five"',
    ]
    records, out = write(tmp_path / "r.jsonl", lines), tmp_path / "new" / "out.jsonl"
    flags = "--max-tokens", 6, "--seed", 3, "--temperature", 1, "--ignore-eos", "--json"
    ran = forked("batch", checkpoints("llama"), records, "--out", out, *flags)
    assert ran.status == 1 and "4 of 7 records have error rows. Line 2: It is not JSON" in ran.err
    rows = rows_of(out)
    assert [row["id"] for row in rows] == ["slow", 2, 3, 4, 5, 6, 7]
    assert [row.get("line") for row in rows] == [None, 2, None, 4, 5, 6, None]
    assert "context" in rows[3]["error"] and "temperature" in rows[4]["error"] and "logit_bias" in rows[5]["error"]
    assert (rows[0]["input.response"], rows[2]["source"], rows[4]["prompt"]) == ("mine", [1], "Three")
    for row, text, tokens in ((rows[0], "One", 30), (rows[2], "Two", 6), (rows[6], "Five", 6)):
        assert row["response"] == model.chat(user(text), **SEEDED | {"max_tokens": tokens}, ignore_eos=True).text
    summary = json.loads(ran.out)
    assert (summary["completion_tokens"], summary["cut_off"], summary["this_run"]["passes"]) == (42, 3, 30)
    assert sorted(path.name for path in out.parent.iterdir()) == [".out.jsonl.tightfit-job", "out.jsonl"]


@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen3_5_moe_text"])
def test_python_gives_the_tokens_of_one_at_a_time(checkpoints, family):
    prompts = [user(f"{'Shared start. ' * 6}{number}") for number in range(9)] + ["Once", tiny.ids(70)]
    with load(checkpoints(family), threads=1) as model:
        alone = [model.chat(each, **SEEDED) for each in prompts[:9]]
        alone += [model.generate(each, **SEEDED) for each in prompts[9:]]
        together = model.batch(iter(prompts), **SEEDED)
        assert [(each.token_ids, each.text) for each in together] == [(each.token_ids, each.text) for each in alone]
        assert model._engine.plan.capacity.running >= len(prompts)
        assert model.chat(prompts[0], **SEEDED).token_ids == alone[0].token_ids


def test_python_takes_a_schema_and_refuses_a_bad_prompt_before_any_work(model, monkeypatch):
    options = SEEDED | {"max_tokens": 60, "response_format": SCHEMA}
    answers = model.batch([user(str(number)) for number in range(6)], **options)
    assert all(json.loads(each.text).keys() == {"mood", "sure"} for each in answers)
    assert answers[5].token_ids == model.chat(user("5"), **options).token_ids

    monkeypatch.setattr(ModelRunner, "submit", None)
    assert model.batch([]) == []
    for prompts, cause in ((["a", "x" * 5000], "Prompt 1: .*context"), ("text", "a list"), (user("a"), "each of")):
        with pytest.raises(TightfitError, match=cause):
            model.batch(prompts)


def test_a_table_with_a_template_and_a_schema_gets_a_column_for_each_property(job, model, tmp_path):
    records = write(tmp_path / "r.csv", 'Key,Review Text,line\nk1,"Good, cheap",A\nk2,,B\nk3,=1+1,C\n')
    options = {"max_tokens": 60, "response_format": SCHEMA}
    template = 'Rate {review text} as {"mood": ...}'
    summary = job(records, tmp_path / "out.csv", template=template, id_column="key", system="Be fair.", **options)
    first, empty, formula = rows_of(tmp_path / "out.csv")
    assert list(first)[:7] == ["id", "Key", "Review Text", "input.line", "response", "json.mood", "json.sure"]
    messages = [{"role": "system", "content": "Be fair."}, *user('Rate Good, cheap as {"mood": ...}')]
    assert first["response"] == model.chat(messages, **SEEDED | options).text
    assert json.loads(first["response"]) == {"mood": first["json.mood"], "sure": json.loads(first["json.sure"])}
    assert (empty["id"], empty["line"], empty["error"]) == ("k2", "3", "It has nothing under review text.")
    assert formula["Review Text"] == "'=1+1" and summary.errors.count == 1


CLEAN = 'id,prompt\na,"Hi, you"\nb,"Two\nlines é"\n'
SAVED = {
    "windows.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "typed.csv": "Questions\n\n" + CLEAN.replace("id,prompt", " ID; Prompt ").replace(',"', ';"') + ";\n",
    "lines.txt": ['\ufeff{"ID": "a", "Prompt": "Hi, you"}\r', "", {"id": "b", "messages": user("Two\nlines é")}],
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_they_are_saved_are_answered_alike(job, model, tmp_path, name):
    job(write(tmp_path / name, SAVED[name]), tmp_path / "out.jsonl")
    expected = [(id, model.chat(user(text), **SEEDED).text) for id, text in (("a", "Hi, you"), ("b", "Two\nlines é"))]
    assert [(row["id"], row["response"]) for row in rows_of(tmp_path / "out.jsonl")] == expected


def test_a_folder_is_read_in_the_order_of_its_paths(job, model, tmp_path):
    files = {"b.txt": "\ufeffBee\r\n", "a/z.md": "Zed", ".git/x": "no", "c.pdf": b"%PDF\xff", "d.txt": "x" * 300_000}
    for name, content in files.items():
        write(tmp_path / name, content)
    out = tmp_path / "out.jsonl"
    summary = job(tmp_path, out, template="{id}: {text}", raw=True)
    rows = rows_of(out)
    assert [row["id"] for row in rows] == ["a/z.md", "b.txt", "c.pdf", "d.txt"]
    assert rows[1]["response"] == model.generate("b.txt: Bee", **SEEDED).text
    assert summary.errors.first[0].startswith("'c.pdf': It is not UTF-8") and "250,000" in rows[3]["error"]
    assert job(tmp_path, out, template="{id}: {text}", raw=True).this_run.passes == 0


def test_openai_lines_get_openai_rows(job, model, tmp_path):
    def line(name, url="/v1/chat/completions", **body):
        return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "gpt-4o", **body}}

    lines = [
        line("chat", messages=user("Hi"), max_completion_tokens=4, n=2, logprobs=True),
        line("text", "/v1/completions", prompt="Once"),
        line("long", messages=user("x" * 2000)),
        line("beams", messages=user("Hi"), use_beam_search=True),
        line("vectors", "/v1/embeddings", input="Hi"),
    ]
    job(write(tmp_path / "r.jsonl", lines), tmp_path / "out.jsonl")
    rows = rows_of(tmp_path / "out.jsonl")
    assert all(list(row) == ["id", "custom_id", "response", "error"] for row in rows)
    assert [row["custom_id"] for row in rows] == [each["custom_id"] for each in lines]
    chat = ChatCompletion.model_validate(rows[0]["response"]["body"])
    expected = [model.chat(user("Hi"), max_tokens=4, temperature=1.0, seed=seed).text for seed in (3, 4)]
    assert [choice.message.content for choice in chat.choices] == expected and chat.choices[0].logprobs.content
    assert (
        Completion.model_validate(rows[1]["response"]["body"]).choices[0].text == model.generate("Once", **SEEDED).text
    )
    assert rows[2]["error"]["code"] == "context_length_exceeded" and rows[2]["response"] is None
    assert "use_beam_search" in rows[3]["error"]["message"] and "/v1/embeddings" in rows[4]["error"]["message"]


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("r.csv", "id,text\na,b\n", {}, "--template .* Its columns are: id, text"),
        ("r.csv", "id,text\na,b\n", {"template": "{txet}"}, "no column 'txet'"),
        ("r.csv", "id,text\na,b\n", {"template": "missing.txt"}, "is not a file, and names no column"),
        ("r.jsonl", [{"text": "a"}], {"template": "{body}"}, "has the key 'body'"),
        ("r.jsonl", [{"text": "a"}], {}, "No record .* neither"),
        ("r.jsonl", [{"prompt": "a", "images": ["a.png"]}], {}, "only text"),
        ("r.jsonl", [{"messages": user("a")}], {"raw": True}, "--raw"),
        ("r.jsonl", [{"custom_id": "a", "body": {}}], {"system": "Hi"}, "Leave out --system"),
        ("r.jsonl", "", {}, "no records"),
        ("r.jsonl", [{"prompt": "a"}], {"response_format": {"type": "nonsense"}}, "schema"),
        ("out.jsonl", [{"prompt": "a"}], {}, "which this job reads"),
    ],
)
def test_what_would_fail_every_record_is_refused_at_once(job, tmp_path, name, content, options, cause):
    with pytest.raises(TightfitError, match=cause):
        job(write(tmp_path / name, content), tmp_path / "out.jsonl", **options)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_answers_that_wait_for_a_slow_record_survive_a_stop(job, tmp_path):
    lines = [{"prompt": "Slow", "max_tokens": 40}, *({"prompt": str(number)} for number in range(5))]
    records, out = write(tmp_path / "r.jsonl", lines), tmp_path / "out.jsonl"
    job(records, whole := tmp_path / "whole.jsonl", ignore_eos=True)

    passes = count(1)

    def stop(steps):
        if next(passes) == 10:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        job(records, out, advance=stop, ignore_eos=True)
    assert job(records, out, ignore_eos=True).this_run.completion_tokens == 40
    assert out.read_bytes() == whole.read_bytes()
    with pytest.raises(TightfitError, match="differs in --max-tokens, --system"):
        job(records, out, ignore_eos=True, max_tokens=7, system="Hi")

    write(tmp_path / ".again.jsonl.tightfit-pending", "damaged" * 100)
    job(records, tmp_path / "again.jsonl", ignore_eos=True)
    assert (tmp_path / "again.jsonl").read_bytes() == whole.read_bytes()


def test_a_failing_disk_stops_the_job_and_writes_no_error_row(job, tmp_path, monkeypatch):
    records = write(tmp_path / "r.jsonl", [{"prompt": "a", "max_tokens": 1}, {"prompt": "b"}])
    submit, calls = ModelRunner.submit, count()

    def failing(runner, batch):
        if next(calls) >= 2:
            raise TightfitError("The disk is full.")
        return submit(runner, batch)

    with monkeypatch.context() as patch, pytest.raises(TightfitError, match="disk is full"):
        patch.setattr(ModelRunner, "submit", failing)
        job(records, tmp_path / "out.jsonl", ignore_eos=True)
    summary = job(records, tmp_path / "out.jsonl", ignore_eos=True)
    assert (summary.errors.count, summary.this_run.completion_tokens) == (0, 6)


def test_as_many_run_as_fit_without_spilling_and_a_common_start_counts_once(checkpoints):
    planner = plan_for_batch(tiny.planner(checkpoints("llama"), threads=1), answers=32, min_grammars=0)
    plan = planner.plan()
    heap_bytes = plan.kv._replace(pages=16).max_bytes
    plan = replace(plan, max_heap_bytes=heap_bytes, heap_bytes=min(plan.heap_bytes, heap_bytes), heap_overdraft_bytes=0)
    pages = max(count for count in range(17) if plan.kv._replace(pages=count).max_bytes <= plan.max_unspilled_bytes)
    params = SamplingParams(max_tokens=20, ignore_eos=True)
    requests = [BatchRequest([tiny.ids(128) + tiny.ids(50, seed=number + 1)], params) for number in range(14)]
    with closing(Engine(planner, plan)) as engine:
        runner = BatchRunner(engine, BufferedAnswer)
        answers = []
        for ended in runner.run(enumerate(requests)):
            answers += [answer for _, answer in ended]
            assert not engine.scheduler_stats().spilled_bytes
        assert runner.counts.most_running == (pages - 2) // 2 > 2 and not engine.counters()["preemptions"]
    assert sorted(answer.task.cached_tokens >= 128 for answer in answers) == [False] + [True] * 13


@pytest.mark.parametrize("given_by", ["flag", "record"])
def test_a_large_schema_is_in_the_plan_from_the_start(job, tmp_path, given_by, monkeypatch):
    monkeypatch.setattr(Engine, "_reserve_grammar_memory", None)  # which could fail at the smallest budget
    properties = {f"field_{number}": {"type": "boolean"} for number in range(600)}
    large = {"response_format": {"type": "object", "properties": properties, "required": list(properties)}}
    records = write(tmp_path / "r.jsonl", [{"prompt": "b"}, {"prompt": "a"} | (large if given_by == "record" else {})])
    job(records, tmp_path / "out.jsonl", **(large if given_by == "flag" else {}))
    assert rows_of(tmp_path / "out.jsonl")[1]["response"] == '{"fiel'


def test_a_large_tool_needs_grammar_slots_only_if_it_is_enforced():
    schema = {"type": "object", "properties": {f"field_{number}": {"type": "boolean"} for number in range(300)}}
    tools = [{"type": "function", "function": {"name": name, "parameters": schema}} for name in ("one", "other")]
    assert grammar_slots_needed(SamplingParams(tools=tools)) == 0
    assert grammar_slots_needed(SamplingParams(tools=tools[:1], tool_choice="required")) == 1
    assert grammar_slots_needed(SamplingParams(tools=tools, tool_choice="required")) > 1


def test_a_record_that_cannot_be_sampled_gets_an_error_row(job, tmp_path):
    banned = {"prompt": "a", "response_format": {"const": 7}, "bad_words": ["7"]}
    summary = job(write(tmp_path / "r.jsonl", [banned, {"prompt": "b"}]), tmp_path / "out.jsonl")
    assert summary.errors.count == 1 and "banned" in summary.errors.first[0]


def test_an_option_or_a_message_of_any_type_gets_a_row(job, tmp_path):
    values = [True, -1, 1.5, "x", "\ud800", [], [1], [[]], ["x"], [{}], {}, {"type": []}, {"1": "x"}, 10**30]
    names = [each.name for each in fields(SamplingParams)] + ["system", "prompt"]
    lines = [{"prompt": "a", "max_tokens": 1, name: value} for name in names for value in values]
    lines = [line for line in lines if line["max_tokens"] != 10**30]
    lines += [{"messages": value} for value in values]
    for key in ("role", "content", "tool_calls", "reasoning_content"):
        lines += [
            {"messages": [{"role": "assistant", "content": "a", key: value}], "max_tokens": 1} for value in values
        ]
    summary = job(write(tmp_path / "r.jsonl", lines), tmp_path / "out.csv")
    assert summary.records == len(lines) > summary.errors.count > len(lines) // 2


@pytest.mark.slow
def test_killed_at_random_every_record_is_there_once(checkpoints, tmp_path):
    chance, out, whole = random.Random(0), tmp_path / "out.jsonl", tmp_path / "whole.jsonl"
    lines = [{"id": f"r{at}", "prompt": f"{at}", "max_tokens": chance.randrange(1, 60)} for at in range(450)]
    lines[::9] = ["bad"] * 50
    records = write(tmp_path / "r.jsonl", lines)
    command = "batch", checkpoints("llama"), records, "--seed", "1", "--ignore-eos", "--threads", "1", "--out"
    forked(*command, whole)
    for _ in range(2):
        size = out.stat().st_size if out.exists() else 0
        with subprocess.Popen([*TIGHTFIT, *command, out], stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and (out.stat().st_size if out.exists() else 0) <= size:
                time.sleep(0.002)
            time.sleep(chance.uniform(0, 0.2))
            process.kill()
    assert "Answered 400 of 450" in forked(*command, out).out
    assert out.read_bytes() == whole.read_bytes()
    assert [row["id"] for row in rows_of(out)] == [f"r{at}" if at % 9 else at + 1 for at in range(450)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["prompts", "openai"])
def test_the_peak_is_under_the_planned_minimum(checkpoints, tmp_path, kind):
    lines = [{"prompt": "a", "max_tokens": 300, "logprobs": 20}, {"prompt": "b", "response_format": SCHEMA}]
    lines += [*[{"prompt": "c", "note": "é" * 40_000}] * 60, "x" * 30_000_000, *["bad"] * 3000]
    lines += [{"prompt": "d", "nested": [[[]]] * (MAX_RECORD_CHARS // 7)}] * 2
    if kind == "openai":
        lines = [{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a", "n": 8, "logprobs": 5}}]
    arguments = write(tmp_path / "r.jsonl", lines), "--out", tmp_path / "out.jsonl", "--max-tokens", 4, "--threads", 1
    minimum = tightfit("plan", checkpoints("llama"), "--for", "batch", *arguments, "--json").json["minimum_bytes"]
    assert not (tmp_path / "out.jsonl").exists()
    ran = tightfit("batch", checkpoints("llama"), *arguments, "--memory", minimum)
    assert re.match("Answered (64|1) of", ran.out) and ran.peak <= minimum, ran.err


@pytest.mark.slow
def test_a_cluster_and_the_prompt_cache_give_the_same_rows(checkpoints, tmp_path):
    records = write(tmp_path / "r.jsonl", [{"prompt": f"{'A long start. ' * 8}{number}"} for number in range(8)])
    command = "batch", checkpoints("llama"), records, "--max-tokens", 8, "--seed", 1, "--json", "--out"
    forked(*command, tmp_path / "local.jsonl")
    for name, flags in {"cluster": ("--cluster", "local:2"), "cached": ("--prompt-cache", "50MB")}.items():
        assert forked(*command, tmp_path / name, *flags).json["this_run"]["most_running"] == 8
        assert (tmp_path / name).read_bytes() == (tmp_path / "local.jsonl").read_bytes()


@given(st.text(st.sampled_from('{}\\ a":,\n')), st.text(min_size=1).filter(str.isprintable))
def test_a_value_is_put_into_any_template_as_it_is(text, value):
    value = f"<{value}{{a}}>"
    with suppress(TightfitError):
        assert PromptTemplate(f"{{a}}.{text}").render({"a": value}).startswith(f"{value}.")


@given(st.text(st.sampled_from('aé猫😀\n\x1b\x85\x9b\u2028\ud800\\"')))
def test_a_row_of_jsonl_is_one_line_with_its_letters_as_they_are(text):
    (line,) = to_json_line({"text": text}).encode().decode().splitlines()
    assert json.loads(line) == {"text": text}
    assert line.isprintable() and line.count("猫") == text.count("猫")


def test_a_columns_name_cannot_control_the_terminal(checkpoints, tmp_path):
    records = write(tmp_path / "r.csv", "a\x1b[31m,b\nc,d\n")
    ran = forked("batch", checkpoints("llama"), records, "--out", tmp_path / "out.csv")
    assert "Its columns are: a[31m, b." in ran.err


def test_only_names_in_braces_are_placeholders():
    template = PromptTemplate(r'{A b} {{ a_b }} \{a b} {"k": {n}} {yes|no} {}')
    assert template.render({"a-b": "x", "n": [1]}) == 'x x {a b} {"k": [1]} {yes|no} {}'


@given(st.sets(st.lists(st.sampled_from(["input.", "error", "a"]), max_size=4).map("".join)))
def test_kept_columns_never_share_a_name(names):
    written = {output_name(name, taken=["error"]) for name in names}
    assert len(written) == len(names) and "error" not in written


@pytest.mark.slow
def test_a_draft_gives_the_same_rows_and_a_gpu_answers_them_together(checkpoints, tmp_path):
    records = write(tmp_path / "r.jsonl", [{"prompt": f"Count from {number}"} for number in range(8)])
    flags = "--max-tokens", 8, "--seed", 1, "--ignore-eos", "--json"
    command = "batch", checkpoints("llama"), records, *flags, "--out"
    forked(*command, tmp_path / "plain.jsonl")
    drafted = forked(*command, tmp_path / "drafted.jsonl", "--draft", checkpoints("llama"))
    assert drafted.status == 0, drafted.err
    assert (tmp_path / "drafted.jsonl").read_bytes() == (tmp_path / "plain.jsonl").read_bytes()

    on_gpu = tightfit(*command, tmp_path / "gpu.jsonl", "--device", "stand-in", "--gpu-memory", "1GB")
    assert on_gpu.status == 0, on_gpu.err
    assert (on_gpu.json["completion_tokens"], on_gpu.json["this_run"]["most_running"]) == (64, 8)
