"""`tightfit serve --ui`, through gradio_client and through Chromium."""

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
from playwright.sync_api import expect, sync_playwright
from serving import PLAIN_COMPLETIONS, serving, until

from tightfit.errors import BudgetError
from tightfit.jobs.bench.report_layouts import KV_CACHE_LAYOUT
from tightfit.memory.budget import Budget
from tightfit.ui import api_tab, benchmark_runner, charts, conversation_html

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_cores"), PLAIN_COMPLETIONS]

KEY, OTHER_KEY, BUDGET = "open-sesame", "shibboleth", 900 * 10**6
NAME = """it's <b>"$HOME" `id` \\ \u00e9"""
MARKUP = '<img src="/seen.png"> ![](/seen.png) <b>bold</b> &amp; ${1 + 1} {{value}}'
QUIET = "--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"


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
        for path in ("/", "/config", "/gauges", "/theme.css", "/gradio_api/info", "/openapi.json"):
            assert stranger.get(path).status_code == 401
            assert (response := server.http.get(path)).status_code == 200 and KEY not in response.text
        assert stranger.post("/gradio_api/queue/join", json={}).status_code == 401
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


def fill_the_context(page, message, *, context):
    """Goes on with a chat of one turn, in which each character is a token."""
    notices = page.locator("#conversation .notice")
    expect(page.locator("#speed")).to_contain_text("Max tokens reached")
    expect(notices).to_have_count(0)

    message.fill("x" * context)
    message.press("Enter")
    expect(page.locator(".toast-body")).to_contain_text("even without the earlier turns")
    page.locator(".toast-close").click()
    expect(message).to_have_value("x" * context)

    message.fill("x" * (context - len("<user\n><assistant\n") - 2))
    message.press("Enter")
    expect(notices).to_contain_text(["the oldest turn was dropped", "filled the context"])
    expect(page.locator("#speed")).to_contain_text("2 out: the context is full")
    expect(page.locator("#conversation .user.dropped")).to_have_text(MARKUP)
    expect(message).to_be_empty()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser(server):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(http_credentials={"username": "anyone", "password": KEY})
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        expect.set_options(timeout=20_000)
        page.goto(server.url)
        expect(page.locator(".heading")).to_contain_text(NAME)

        page.get_by_label("Max tokens").fill("16")
        page.get_by_label("Temperature").fill("0")
        (message := page.get_by_placeholder("Send a message")).fill(MARKUP)
        message.press("Enter")
        expect(page.locator("#speed")).to_contain_text("16 out")
        expect(message).to_be_empty()
        expect(page.locator("#conversation .user")).to_have_text(MARKUP)
        expect(page.locator("#conversation .assistant")).not_to_be_empty()
        expect(page.locator("#conversation p *")).to_have_count(0)
        expect(page.locator("#budget .bar .kv div")).to_be_attached()
        fill_the_context(page, message, context=server.client.models.list().data[0].max_model_len)

        page.get_by_role("tab", name="KV benchmark").click()
        (lengths := page.locator("input:visible")).fill("<b>16</b>")
        lengths.press("Enter")
        expect(page.locator(".toast-body")).to_contain_text("not '<b>16</b>'")
        lengths.fill("16,32")
        lengths.press("Enter")
        expect(page.get_by_text("Done in")).to_be_visible()
        expect(page.locator(".results tr")).to_have_count(15)
        expect(page.get_by_role("img", name="The cache, MB").locator("circle")).to_have_count(14)

        page.get_by_role("tab", name="API").click()
        expect(page.locator(".cm-content").first).to_contain_text(f"curl {server.url}/v1/chat/completions")
        assert all(url.startswith(f"{server.url}/") and "seen" not in url for url in requests) and not errors


def test_a_conversation_is_read_back_with_its_reasoning_apart():
    shown = conversation_html.paragraphs(user=MARKUP, reasoning="Hmm.")
    shown += conversation_html.paragraphs(user="a", reasoning="1 < 2", assistant="<p>")
    shown += conversation_html.paragraphs(user="b", assistant="c")
    assert conversation_html.parse_history(shown) == [
        {"role": "user", "content": MARKUP},
        {"role": "assistant", "content": "", "reasoning_content": "Hmm."},
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "<p>", "reasoning_content": "1 < 2"},
        {"role": "user", "content": "b"},
        {"role": "assistant", "content": "c"},
    ]


def test_dropped_turns_stay_in_view_for_a_while_and_are_not_read_back():
    shown = ""
    for turn in range(100):
        shown += conversation_html.paragraphs(user=f"{turn}{MARKUP}", reasoning="r", assistant="a" * 1000)
        shown += conversation_html.notice("Cut off.")
        if turn % 2 and turn > 1:
            shown = conversation_html.drop_turns(shown, 2)
    contents = [message["content"] for message in conversation_html.parse_history(shown)]
    assert contents == [f"98{MARKUP}", "a" * 1000, f"99{MARKUP}", "a" * 1000]
    assert shown.startswith("<p ") and '<p class="user dropped">97' in shown and len(shown) < 35_000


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
