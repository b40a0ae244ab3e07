"""`tightfit serve --ui`, through gradio_client and plain HTTP. test_browser.py tests its page."""

import os
import shutil
import subprocess
import time
from types import SimpleNamespace

import httpx2
import psutil
import pytest
from gradio_client import Client
from gradio_client.exceptions import AppError, ValidationError
from serving import PLAIN_COMPLETIONS, serving, until

from tightfit.errors import BudgetError
from tightfit.jobs.bench.report_layouts import KV_CACHE_LAYOUT
from tightfit.memory.budget import Budget
from tightfit.ui import api_tab, benchmark_runner, charts

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_cores"), PLAIN_COMPLETIONS]

KEY, OTHER_KEY, BUDGET = "open-sesame", "shibboleth", 900 * 10**6
NAME = """it's <b>"$HOME" `id` \\ \u00e9"""


@pytest.fixture(scope="module")
def server(checkpoints, tmp_path_factory):
    flags = "--ui", "--api-key", KEY, "--api-key", OTHER_KEY, "--name", NAME, "--memory", BUDGET, "--threads", 1
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("temporary")
        patch.setenv("TMPDIR", str(folder))
        with serving(checkpoints("llama"), *flags) as server:
            patch.undo()
            yield server
            assert server.peak() < BUDGET
            server.process.terminate()
            assert server.process.wait(10) == 0
    assert not list(folder.iterdir())


@pytest.fixture(scope="module")
def client(server, tmp_path_factory):
    headers, folder = {"Authorization": f"Bearer {KEY}"}, tmp_path_factory.mktemp("downloads")
    return Client(server.url, headers=headers, verbose=False, analytics_enabled=False, download_files=folder)


def test_an_idle_console_does_not_poll(server):
    def wakings():
        before = process.num_ctx_switches().voluntary
        time.sleep(0.5)
        return process.num_ctx_switches().voluntary - before

    process = psutil.Process(server.pid)
    until(lambda: wakings() < 10)  # uvicorn looks for a signal ten times a second


def test_the_listing(client):
    listed = client.view_api(return_format="dict")["named_endpoints"]
    assert {name: [each["parameter_name"] for each in about["parameters"]] for name, about in listed.items()} == {
        "/generate": ["prompt", "max_tokens", "temperature"],
        "/run_benchmark": ["context_lengths_str"],
        "/benchmark_phase_attention": ["ctx_str"],
    }


def test_generate_answers_as_the_api_does(server, client):
    jobs = [client.submit(prompt=f"Hi {n}", max_tokens=12, temperature=0, api_name="/generate") for n in range(3)]
    for n, (text, seconds, cache_bytes, layers) in enumerate(job.result() for job in jobs):
        assert text == server.chat(f"Hi {n}", max_tokens=12, temperature=0).choices[0].message.content
        assert seconds > 0 and cache_bytes > 0 and layers > 0
    server.idle()


def test_long_calls_give_their_memory_back(client):
    for _ in range(3):  # no two of them fit the console's reserve together
        with pytest.raises(AppError, match="Shorten the prompt"):
            client.submit("a " * 70_000, 1, 0, api_name="/generate").result(30)


def test_the_consoles_prompts_are_reused_only_under_its_key(server, client):
    def cached(key):
        answer = server.chat(prompt, max_tokens=1, extra_headers={"Authorization": f"Bearer {key}"})
        return answer.usage.prompt_tokens_details.cached_tokens

    client.predict(prompt := "For this key only. " * 8, 1, 0, api_name="/generate")
    assert cached(OTHER_KEY) == 0
    assert cached(KEY) > len(prompt)


def test_the_benchmarks(server, client):
    rows = client.predict(context_lengths_str="32, 16", api_name="/run_benchmark")["results"]
    assert [row["context"] for row in rows if row["cache"] == "exact"] == [16, 32]
    rows = client.predict(ctx_str="100", api_name="/benchmark_phase_attention")["results"]
    assert [(row["context"], row["attention"]) for row in rows] == [(100, "phase"), (100, "standard")]
    assert not any(
        name in each.path for each in psutil.Process(server.pid).memory_maps() for name in ("torch", "matplotlib")
    )


def test_one_benchmark_at_a_time_until_it_is_cancelled(server, client):
    children = psutil.Process(server.pid).children
    job = client.submit("128000,256000,512000", api_name="/benchmark_phase_attention")
    until(children)
    with pytest.raises(AppError, match="already running"):
        client.predict("16", api_name="/run_benchmark")
    job.cancel()
    until(lambda: not children(), 3)
    assert server.chat(max_tokens=1).choices


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("/generate", ("", 4, 0), "prompt is empty"),
        ("/generate", (7, 4, 0), "prompt must be text"),
        ("/generate", ({"a": 1}, 4, 0), "prompt: must be text or a number"),
        ("/generate", ("word " * 300, 4, 0), "the context holds 1,024"),
        ("/generate", ("Hi", 0, 0), "max_tokens must be at least 1"),
        ("/generate", ("Hi", 4, "hot"), "temperature must be a number"),
        ("/run_benchmark", ("<12a>",), "context_lengths_str takes .* not '<12a>'"),
        ("/run_benchmark", ("4096",), "model's limit of 1,024"),
        ("/benchmark_phase_attention", ("",), "ctx_str takes"),
        ("/benchmark_phase_attention", ("8",), "must be from 16"),
    ],
)
def test_bad_input(client, name, arguments, cause):
    with pytest.raises((AppError, ValidationError), match=cause):
        client.predict(*arguments, api_name=name)


def test_only_the_routes_that_are_needed_and_only_with_the_key(server):
    with httpx2.Client(base_url=server.url, trust_env=False) as stranger:
        assert stranger.get("/health").status_code == 200
        for path in (
            "/",
            "/config",
            "/gauges",
            "/theme.css",
            "/gradio_api/info",
            "/gradio_api/app_id",
            "/openapi.json",
        ):
            assert stranger.get(path).status_code == 401
            assert (response := server.http.get(path)).status_code == 200 and KEY not in response.text
        for path in ("/gradio_api/queue/join", "/console/answers"):
            assert stranger.post(path, json={}).status_code == 401
    for path in ("/login", "/monitoring", "/gradio_api/upload", "/gradio_api/file=a", "/gradio_api/proxy=a"):
        assert server.http.get(path).status_code == server.http.post(path).status_code == 404
    assert server.http.get(f"/assets/{'a' * 300}").status_code == 404
    for body in ({}, {"fn_index": 99, "session_hash": "a"}, {"fn_index": 0, "session_hash": "a", "data": [1]}):
        assert server.http.post("/gradio_api/queue/join", json=body).status_code == 400
    assert "expired" in server.http.get("/gradio_api/queue/data?session_hash=a").text


@pytest.mark.parametrize("chats", [True, False])
def test_the_examples_run(server, chats):
    code, env = api_tab.render_examples(server.url, NAME, True, chats), {**os.environ, "TIGHTFIT_API_KEY": KEY}
    if shutil.which("curl"):
        assert b'"choices"' in subprocess.run(["sh", "-c", code["curl"]], env=env, capture_output=True).stdout
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIGHTFIT_API_KEY", KEY)
        exec(code["Python"], {})
    assert """model = 'it''s <b>"$HOME" `id` \\ \u00e9'""" in code["PowerShell"]


def start_answer(server, content="Hi", **changes):
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 8, "temperature": 0, **changes}
    return server.http.post("/console/answers", json=body)


def finished_answer(server, started):
    path = f"/console/answers/{started.json()['id']}"
    until(lambda: server.http.get(path).json()["is_finished"])
    return server.http.get(path).json()


def test_finished_answers_of_the_chat_make_space_for_new_ones(server):
    first = start_answer(server)
    expected = server.chat("Hi", max_tokens=8, temperature=0).choices[0].message.content
    assert finished_answer(server, first)["content"] == expected
    for _ in range(32):
        assert finished_answer(server, start_answer(server, max_tokens=1))["is_accepted"]
    assert server.http.get(f"/console/answers/{first.json()['id']}").status_code == 404


def test_bad_input_to_the_chat(server):
    for changes in ({"messages": []}, {"messages": [{"role": "tool", "content": "a"}]}, {"max_tokens": "many"}):
        assert start_answer(server, **changes).status_code == 400
    assert "at least 1" in finished_answer(server, start_answer(server, max_tokens=0))["error"]
    for _ in range(3):  # no two of them fit the console's reserve together
        answer = finished_answer(server, start_answer(server, "a " * 70_000))
        assert "Shorten the prompt" in answer["error"] and not answer["is_accepted"]


def test_charts_leave_out_what_their_scale_cannot_show():
    row = {"context": 16, "cache": "exact", "kv_bytes": 10**6, "seconds_per_token": 0.0, "kl": 0.0, "needle_recall": {}}
    drawn = list(charts.build_charts([row], KV_CACHE_LAYOUT))
    assert [chart.lines for chart in drawn] == [{"exact": [(16, 1.0)]}, {"exact": [(16, 0.0)]}]
    assert all(0 <= chart.y.place(tick) <= 1 for chart in drawn for tick in chart.y.ticks)


def test_a_refusal_of_the_profile_counts_the_server_too():
    spec = SimpleNamespace(device=SimpleNamespace(threads=1))
    planner = SimpleNamespace(budget=Budget("400MB", whole_process=True), spec=spec)
    plan = SimpleNamespace(peak_bytes=400 * 10**6, arena_bytes=100 * 10**6, context=512, host=None)
    with pytest.raises(BudgetError, match="400MB is too small") as refusal:
        benchmark_runner.BenchmarkRunner(
            SimpleNamespace(planner=planner, plan=plan, is_closing=False)
        ).profile_phase_attention(benchmark_runner.BenchmarkState(), [100])
    assert refusal.value.minimum_bytes > 600 * 10**6
