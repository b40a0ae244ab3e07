"""The console's page, in Chromium. The tests share one server, and one browser profile with its cache."""

import json
import re
import shutil
import sys
import time
from contextlib import closing

import httpx2
import paced_tightfit
import pytest
from playwright.sync_api import expect, sync_playwright
from relay import Relay
from serving import serving

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")]

KEY, BUDGET, CONTEXT = "open-sesame", 900 * 10**6, 4096
NAME = """it's <b>"$HOME" `id` \\ \u00e9 ${1 + 1}"""
MARKUP = '<img src="/seen.png"> ![](/seen.png) <b>bold</b> *a* &amp; ${1 + 1} {{value}}\n\n    $$x$$'
QUIET = "--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"
TIMEOUT_MS = 60_000


@pytest.fixture(scope="module")
def brake(tmp_path_factory):
    """While this file exists, the server writes 25 tokens a second at most."""
    return tmp_path_factory.mktemp("pace") / "brake"


@pytest.fixture(scope="module")
def server(checkpoints, brake, tmp_path_factory):
    """A model that never ends an answer by itself, and has a token for each character."""
    import tiny

    model = shutil.copytree(checkpoints("llama"), tmp_path_factory.mktemp("endless") / "llama")
    (model / "generation_config.json").unlink(missing_ok=True)
    tiny.edit_json(model / "config.json", max_position_embeddings=CONTEXT, eos_token_id=None)
    tiny.edit_json(model / "tokenizer_config.json", eos_token=None)
    flags = "--ui", "--api-key", KEY, "--name", NAME, "--memory", BUDGET, "--threads", 1, "--context", CONTEXT
    with serving(model, *flags, before=(sys.executable, paced_tightfit.__file__, brake)) as server:
        yield server
        assert server.peak() < BUDGET


@pytest.fixture(scope="module")
def relay(server):
    with closing(Relay(httpx2.URL(server.url).port)) as relay:
        yield relay


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture(scope="module")
def profile(browser):
    credentials = {"username": "anyone", "password": KEY}
    context = browser.new_context(http_credentials=credentials, permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(TIMEOUT_MS)
    return context


class Console:
    """One open page, with the requests that it has made."""

    def __init__(self, page, url):
        self.page, self.requests, self.errors = page, [], []
        page.on("request", lambda request: self.requests.append(request))
        page.on("pageerror", lambda error: self.errors.append(error))
        self.box = page.get_by_placeholder("Send a message")
        self.alert = page.locator("#chat-alert")
        self.speed = page.locator("#speed")
        self.messages = page.locator("#conversation [data-testid=user]")
        self.answers = page.locator("#conversation [data-testid=bot]:not(:has(.remark))")
        self.remarks = page.locator("#conversation .remark")
        self.system_prompt = page.get_by_role("textbox", name="System prompt")
        self.temperature = page.get_by_role("spinbutton", name="Temperature")
        self.max_tokens = page.get_by_role("spinbutton", name="Max tokens")
        page.goto(url)
        self.wait_until_ready()

    def wait_until_ready(self):
        self.page.wait_for_function("window.tightfitChat?.isRestored")

    def reload(self):
        self.page.reload()
        self.wait_until_ready()

    def press(self, button):
        self.page.get_by_role("button", name=button, exact=True).click()

    def submit(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def ask(self, text, *, max_tokens=CONTEXT):
        """Sends a message, and returns the body of its request."""
        self.max_tokens.fill(str(max_tokens))
        self.temperature.fill("0")
        with self.page.expect_request("**/console/answers") as sent:
            self.submit(text)
        expect(self.box).to_be_empty()
        return sent.value.post_data_json

    def wait_for_tokens(self, count):
        """Waits until the page has received so many more tokens of the answer that is under way."""
        tokens = r"Number(document.querySelector('#speed').innerText.match(/([\d,]+) out/)?.[1].replace(',', '') ?? 0)"
        self.page.wait_for_function(f"goal => {tokens} >= goal", arg=self.page.evaluate(tokens) + count)

    def storage(self):
        return self.page.evaluate("({...localStorage})")

    def stored_turns(self):
        return json.loads(self.storage()[f"tightfit:chat:{NAME}"])["turns"]

    def benchmark(self, lengths):
        self.page.get_by_role("tab", name="KV benchmark").click()
        self.page.get_by_placeholder("Context lengths").first.fill(lengths)
        self.page.get_by_placeholder("Context lengths").first.press("Enter")


@pytest.fixture(scope="module")
def shared_console(profile, relay):
    return Console(profile.new_page(), relay.url)


@pytest.fixture
def console(shared_console, server, relay, brake):
    """The page, with an empty chat. Loading it anew for each test would take most of their time."""
    console, page = shared_console, shared_console.page
    brake.touch()
    yield console
    brake.unlink(missing_ok=True)
    page.unroute_all()
    page.set_viewport_size({"width": 1280, "height": 720})
    for toast in page.locator(".toast-close").all():
        toast.dispatch_event("click")
    page.get_by_role("tab", name="Chat").click()
    console.press("New chat")
    console.box.fill("")
    console.system_prompt.fill("")
    expect(console.messages).to_have_count(0)
    server.idle()
    urls = [request.url for request in console.requests]
    errors, console.errors = console.errors, []
    console.requests.clear()
    assert not errors
    assert not [url for url in urls if not url.startswith((f"{relay.url}/", "data:")) or "seen" in url]


def test_a_reload_keeps_the_chat_the_settings_and_the_draft(console):
    expect(console.page.locator(".heading")).to_contain_text(NAME)
    console.system_prompt.fill("Be brief.")
    console.ask(MARKUP, max_tokens=9)
    expect(console.remarks).to_have_text("The answer was cut off at Max tokens.")
    answer = console.stored_turns()[0]["content"]
    console.temperature.fill("0.3")
    console.box.fill("A draft")

    console.reload()
    expect(console.messages).to_have_text(MARKUP)
    assert console.messages.locator(".plain").evaluate("e => [e.textContent, e.children.length]") == [MARKUP, 0]
    expect(console.answers).to_have_count(1)
    expect(console.box).to_have_value("A draft")
    expect(console.system_prompt).to_have_value("Be brief.")
    expect(console.temperature).to_have_value("0.3")
    expect(console.max_tokens).to_have_value("9")
    assert [message["content"] for message in console.ask("Next")["messages"]] == ["Be brief.", MARKUP, answer, "Next"]
    assert KEY not in str(console.storage()) and not console.page.context.cookies()


def test_an_answer_outlasts_a_cut_of_five_seconds_and_a_reload(console, server, relay, brake):
    console.ask("Hi")
    console.wait_for_tokens(3)
    with relay.cut():
        expect(console.alert).to_contain_text("Reconnecting")
        console.page.wait_for_timeout(5000)
    expect(console.alert).to_be_hidden()
    console.wait_for_tokens(3)
    console.reload()
    console.wait_for_tokens(3)
    console.press("Stop")
    expect(console.remarks).to_have_text("The answer was stopped.")

    brake.unlink()
    shown = console.stored_turns()[0]["content"]
    tokens = int(re.search(r"([\d,]+) out", console.speed.inner_text())[1].replace(",", ""))
    whole = server.chat("Hi", max_tokens=tokens + 8, temperature=0).choices[0].message.content
    assert len(set(shown)) > 3 and whole.startswith(shown)


def test_a_message_that_cannot_be_sent_returns_to_its_box(console, relay):
    with relay.cut():
        console.submit("Hello?")
        expect(console.alert).to_contain_text("cannot be reached")
    expect(console.box).to_have_value("Hello?")
    expect(console.messages).to_have_count(0)


def test_the_page_recovers_from_a_cut_in_a_benchmark(console, server, relay):
    console.ask("Kept")  # the benchmark waits for this answer
    console.wait_for_tokens(1)
    console.benchmark("16")
    expect(console.page.get_by_text("Waiting for running answers")).to_be_visible()
    with console.page.expect_event("load"), relay.cut():
        expect(console.page.locator(".toast-body").first).to_contain_text("Connection")
    console.wait_until_ready()
    expect(console.messages).to_have_text("Kept")


def test_new_chat_during_an_answer(console, server):
    console.ask("Old")
    console.wait_for_tokens(3)
    console.press("New chat")
    server.idle()
    expect(console.page.locator("#conversation .message")).to_have_count(0)
    expect(console.speed).to_contain_text("No answer yet")
    assert console.ask("New", max_tokens=2)["messages"] == [{"role": "user", "content": "New"}]
    expect(console.speed).to_contain_text("2 out")
    expect(console.messages).to_have_text(["New"])


def test_the_draft_stays_while_a_message_waits(console):
    held = []
    console.page.route("**/console/answers", lambda route: held.append(route))
    console.ask("First", max_tokens=4)
    expect(console.messages).to_have_text("First")
    console.box.press_sequentially("Second")
    held.pop().continue_()
    expect(console.remarks).to_contain_text("Max tokens")
    expect(console.box).to_have_value("Second")

    console.ask("x" * CONTEXT)
    console.box.press_sequentially("Third")
    held.pop().continue_()
    expect(console.alert).to_contain_text("even without the earlier turns")
    expect(console.box).to_have_value("x" * CONTEXT + "\n\nThird")


def test_the_view_follows_an_answer_until_the_reader_scrolls_up(console):
    log = console.page.locator("#conversation [role=log]")
    top = "document.querySelector('#conversation [role=log]').scrollTop"

    def wait_until_at_the_end():
        is_at_end = "log => log.scrollTop > 0 && log.scrollHeight - log.scrollTop - log.clientHeight < 2"
        console.page.wait_for_function(is_at_end, arg=log.element_handle())

    console.ask("line\n" * 60)
    console.wait_for_tokens(3)
    wait_until_at_the_end()
    log.hover()
    with_wheel_at = console.page.evaluate(top)
    console.page.mouse.wheel(0, -300)
    console.page.wait_for_function(f"{top} < {with_wheel_at}")
    console.wait_for_tokens(10)
    stayed_at = console.page.evaluate(top)
    console.wait_for_tokens(15)
    assert console.page.evaluate(top) == stayed_at < with_wheel_at

    console.page.mouse.wheel(0, 5000)
    wait_until_at_the_end()
    resumed_at = console.page.evaluate(top)
    console.page.wait_for_function(f"{top} > {resumed_at}")


def show_answer(console, content, reasoning=""):
    """Has the page receive this text as the model's answer."""

    def replace_text(route):
        update = route.fetch().json()
        texts = {"content": content, "reasoning": reasoning} if update["is_finished"] else {"content": ""}
        route.fulfill(json={**update, **texts})

    console.page.route("**/console/answers/*", replace_text)
    console.ask("Write some code.", max_tokens=1)
    expect(console.remarks).to_have_count(1)
    expect(console.answers.last).to_be_visible()  # so the last read is over, which the remark does not prove
    console.page.unroute_all()  # later, a read might be under way, and its handler would fail


def read_clipboard(page):
    """Waits for an emptied clipboard to be filled. `wait_for_function` would take a first promise for success."""
    deadline = time.monotonic() + TIMEOUT_MS / 1000
    while not (text := page.evaluate("navigator.clipboard.readText()")) and time.monotonic() < deadline:
        page.wait_for_timeout(50)
    return text


def test_code_is_highlighted_and_can_be_copied(console):
    code = 'def tag():\n    return "<img src=a> ![b](c) \\<"'
    markdown = f"**Here** is `List<T>`:\n\n1. Step\n   ```\n   <b>\n   ```\n\n```python\n{code}\n```\n\n|a|\n|-|\n|b|"
    show_answer(console, markdown, reasoning="Let me *think*.")
    answer = console.answers.last
    expect(answer.locator("strong")).to_have_text("Here")
    expect(answer.locator("code")).to_have_text(["List<T>", "<b>", code])
    expect(answer.locator(".token.keyword").first).to_have_text("def")
    expect(answer.locator("td")).to_have_text("b")
    console.page.evaluate("navigator.clipboard.writeText('')")
    answer.locator("pre").last.hover()
    answer.get_by_title("copy", exact=True).last.click()
    assert read_clipboard(console.page) == code

    console.page.locator("#conversation").get_by_text("Reasoning").click()
    expect(console.page.locator(".thought-group em")).to_have_text("think")
    assert console.ask("Thanks")["messages"][1] == {
        "role": "assistant",
        "content": markdown,
        "reasoning_content": "Let me *think*.",
    }


@pytest.mark.parametrize("has_clipboard_api", [True, False])
def test_an_answer_is_copied_as_it_was_written(console, has_clipboard_api):
    """A page that came over plain HTTP from another machine has no clipboard API."""
    page = console.page
    code = '<script src="/file.js"></script>'
    markdown = f"\nA Map<K, V>, ![a](b), \\<i> and &lt; {has_clipboard_api}\n\n```mermaid\n{code}\n```\n"
    show_answer(console, markdown)
    expect(console.answers.locator("code")).to_have_text(code)
    page.evaluate("navigator.clipboard.writeText('')")
    page.evaluate("window.clipboardApi = Object.getOwnPropertyDescriptor(Navigator.prototype, 'clipboard')")
    try:
        if not has_clipboard_api:
            page.evaluate("delete Navigator.prototype.clipboard")
        page.locator("#conversation .message-buttons button:visible").click()
    finally:
        page.evaluate("Object.defineProperty(Navigator.prototype, 'clipboard', clipboardApi) && null")
    assert read_clipboard(page) == markdown


def test_an_answer_loads_and_runs_nothing(console, server):
    elsewhere = f"{server.url}/seen"  # another origin than the page's, which came through the relay
    tags = [
        f'<img src="{elsewhere}" onerror="window.ran = 1">',
        "<script>window.ran = 1</script>",
        f'<link rel="prefetch" href="{elsewhere}">',
        f'<div style="position: fixed; background: url({elsewhere})">a</div>',
        f"<style>@font-face {{ font-family: a; src: url({elsewhere}) }}</style>",
        f'<iframe src="{elsewhere}"></iframe><video poster="{elsewhere}"></video>',
        f'<form action="{elsewhere}"><input name="key"></form>',
        f'{elsewhere}<input name="a">',
        "Map<String, Integer>",
    ]
    markdown = [
        f"![inline]({elsewhere}) \\\\![escaped]({elsewhere}) ![reference][r] [run](javascript:window.ran=1)",
        f"[r]: {elsewhere}",
        f'```mermaid\nflowchart TD\nA@{{ img: "{elsewhere}" }}\n```',
        f"- A list, whose paragraph looks like code\n\n    ![nested]({elsewhere}) <img src='/seen'>",
    ]
    show_answer(console, "\n\n".join(tags + markdown))
    for tag in tags:
        expect(console.answers).to_contain_text(tag)
    expect(console.answers.locator("img, script, link, style, iframe, video, form, input, .mermaid")).to_have_count(0)
    expect(console.answers.locator("[style*=url], [href^=javascript]")).to_have_count(0)
    expect(console.answers.get_by_role("link", name="inline")).to_have_attribute("rel", "noopener noreferrer")
    assert console.page.evaluate("window.ran") is None
    headers = server.http.get("/").headers
    assert headers["content-security-policy"].startswith("default-src 'self'")
    assert headers["x-dns-prefetch-control"] == "off"


def test_a_paste_of_500_kb_gets_a_message(console):
    pasted = "Some words. " * 42_000
    console.submit(pasted)
    expect(console.alert).to_contain_text("The message is too long")
    console.page.wait_for_function("box => box.value", arg=console.box.element_handle())
    assert console.box.input_value() == pasted
    expect(console.messages).to_have_count(0)


def test_sending_during_an_answer_gets_a_message(console):
    console.ask("First")
    console.submit("Second")
    expect(console.alert).to_contain_text("still being written")
    console.wait_for_tokens(3)
    console.press("Stop")
    expect(console.alert).to_be_hidden()
    expect(console.box).to_have_value("Second")
    console.press("Send")
    expect(console.messages).to_have_text(["First", "Second"])


def test_cancelling_the_dialog_for_the_key_gets_a_message(browser, server):
    def cancel(event):
        response = {"requestId": event["requestId"], "authChallengeResponse": {"response": "CancelAuth"}}
        devtools.send("Fetch.continueWithAuth", response)

    with browser.new_context() as stranger:
        page = stranger.new_page()
        devtools = stranger.new_cdp_session(page)
        devtools.on(
            "Fetch.requestPaused",
            lambda event: devtools.send("Fetch.continueRequest", {"requestId": event["requestId"]}),
        )
        devtools.on("Fetch.authRequired", cancel)
        devtools.send("Fetch.enable", {"handleAuthRequests": True, "patterns": [{"resourceType": "Document"}]})
        assert page.goto(server.url).status == 401
        expect(page.get_by_role("heading")).to_contain_text("needs its API key")
        expect(page.get_by_role("link", name="Try again")).to_be_visible()


def test_a_chat_that_outgrows_the_context_drops_its_oldest_turn(console, brake):
    brake.unlink()
    console.ask("Old", max_tokens=16)
    expect(console.remarks).to_have_count(1)
    expect(console.page.locator("#budget .bar .kv div")).to_be_attached()
    console.ask("x" * (CONTEXT - len("<user\n<assistant\n") - 2), max_tokens=16)
    expect(console.remarks).to_contain_text(["Max tokens", "the oldest turn was dropped", "filled the context"])
    expect(console.speed).to_contain_text("2 out: the context is full")
    expect(console.messages.locator(".dropped")).to_have_text("Old")
    assert "Old" not in [message["content"] for message in console.ask("New")["messages"]]


def test_two_tabs_share_one_chat(console, profile, relay):
    with profile.new_page() as page:
        other = Console(page, relay.url)
        console.ask("From one", max_tokens=2)
        expect(other.remarks).to_have_count(1)
        other.ask("From the other", max_tokens=2)
        expect(other.remarks).to_have_count(2)
    expect(console.messages).to_have_text(["From one", "From the other"])


def test_a_benchmark_reads_thousands_and_notes_what_is_not_yet_compressed(console):
    page = console.page
    for lengths, message in [
        ("32,768", "A context of 32,768 tokens is more than this model's limit"),
        ("32,767", "is 32,767 one length or two?"),
        ("<b>16</b>", "not '<b>16</b>'"),
    ]:
        console.benchmark(lengths)
        expect(page.locator(".toast-body", has_text=message)).to_be_visible()
    console.benchmark("128")
    expect(page.get_by_text("Done in")).to_be_visible()
    expect(page.locator(".notice")).to_contain_text("At 128 tokens, nothing is compressed or dropped yet.")
    expect(page.locator(".results td:nth-child(4)")).to_have_text(["16.00"] * 7)
    expect(page.get_by_role("img", name="The cache, MB").locator("circle")).to_have_count(7)


def test_the_api_tab_has_the_address_that_the_browser_uses(console, relay):
    console.page.get_by_role("tab", name="API").click()
    expect(console.page.locator(".cm-content").first).to_contain_text(f"curl {relay.url}/v1/chat/completions")


@pytest.mark.parametrize(("width", "height"), [(375, 553), (320, 454), (667, 331)])
def test_send_and_stop_are_on_a_phones_first_screen(console, width, height):
    """The sizes are what the browser's bars leave of small phones, upright and on their side."""
    console.ask("line\n" * 60 + "w" * 200)
    console.submit("A draft, under a message")
    expect(console.alert).to_be_visible()
    console.page.set_viewport_size({"width": width, "height": height})
    console.page.evaluate("scrollTo(0, 0)")
    for name in ("Send", "Stop"):
        expect(console.page.get_by_role("button", name=name, exact=True)).to_be_in_viewport(ratio=0.99)
    console.page.wait_for_function("width => document.documentElement.scrollWidth <= width", arg=width)
