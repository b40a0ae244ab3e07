"""Python and `run` have the server's features, since all three are clients of one engine."""

import json
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import tiny
from commands import forked
from commands import tightfit as measured
from serving import serving

import tightfit
from tightfit import BudgetError, TightfitError
from tightfit.cli.run import run
from tightfit.cli.status_note import StatusNote
from tightfit.cli.terminal_chat import TerminalChat
from tightfit.config import EngineConfig, SamplingParams
from tightfit.engine.engine import Engine
from tightfit.ops import CpuBackend

pytestmark = pytest.mark.usefixtures("own_cores")

USER = [{"role": "user", "content": "Hi"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
LETTERS = dict.fromkeys(tiny.byte_tokenizer().encode("ab").ids, 100)
REASONING_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}<s>assistant\n{{ greeting }}"
    "{% if enable_thinking is false %}<think></think>{% else %}<think>{% endif %}"
)


@pytest.fixture
def reasoner(llama):
    (llama / "chat_template.jinja").write_text(REASONING_TEMPLATE)
    return llama


def test_every_face_gives_the_same_answer(checkpoints):
    folder = checkpoints("llama")
    options = {"seed": 3, "max_tokens": 200, "presence_penalty": 0.5, "tool_choice": "required"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with tightfit.load(folder) as model:
        answer = model.chat(USER, tools=TOOLS, logit_bias={5: 2}, logprobs=2, **options)
    more_flags = ["--tools", json.dumps(TOOLS), "--logit-bias", '{"5": 2}', "--logprobs", 2, "--json"]
    printed = forked("run", folder, "Hi", *flags, *more_flags).json
    with serving(folder) as server:
        served = server.chat(USER, tools=TOOLS, logit_bias={"5": 2}, logprobs=True, top_logprobs=2, **options)

    functions = [call["function"] for call in answer.tool_calls]
    assert functions and all(json.loads(function["arguments"])["city"] in ("Oslo", "Lima") for function in functions)
    assert [call["function"] for call in printed["tool_calls"]] == functions
    assert [call.function.model_dump() for call in served.choices[0].message.tool_calls] == functions
    assert answer.finish_reason == printed["finish_reason"] == served.choices[0].finish_reason
    logprobs = [entry.logprob for entry in answer.logprobs]
    assert [entry["logprob"] for entry in printed["logprobs"]] == logprobs
    assert [entry.logprob for entry in served.choices[0].logprobs.content] == logprobs


def test_a_tool_call_can_be_sent_back(checkpoints):
    with tightfit.load(checkpoints("llama")) as model:
        first = model.chat(USER, tools=TOOLS, tool_choice=TOOLS[0], seed=0)
        (call,) = first.tool_calls
        result = {"role": "tool", "tool_call_id": call["id"], "content": "Rain"}
        second = model.chat([*USER, first.message, result], tools=TOOLS, max_tokens=1)
    assert first.finish_reason == "tool_calls" and first.text == ""
    assert second.stats.cached_tokens >= first.stats.prompt_tokens - 1


@pytest.mark.parametrize(
    "response_format", [CITY, {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}]
)
def test_a_schema_is_enforced(response_format, checkpoints):
    with tightfit.load(checkpoints("llama")) as model:
        for answer in (model.chat(USER, response_format=response_format), model.generate("A", response_format=CITY)):
            assert json.loads(answer.text)["city"] in ("Oslo", "Lima")


def test_logprobs_are_the_models_own(checkpoints):
    ids = tiny.ids(9)
    with tightfit.load(checkpoints("llama")) as model:
        (entry,) = model.generate(ids, max_tokens=1, logprobs=3, logit_bias={7: 100}).logprobs
        logits = model.logits(ids)[-1].astype(float)
    expected = logits - np.log(np.exp(logits).sum())
    assert (entry.id, entry.logprob) == (7, pytest.approx(expected[7], abs=1e-4))
    assert [each.id for each in entry.top_logprobs] == np.argsort(-expected)[:3].tolist()


def test_reasoning_is_kept_apart_and_can_be_turned_off(reasoner):
    options = {"max_tokens": 5, "logit_bias": LETTERS, "seed": 0}
    with tightfit.load(reasoner) as model:
        thinking = model.chat(USER, **options)
        direct = model.chat(USER, reasoning_effort="none", **options)
        greeted = model.chat(USER, chat_template_kwargs={"greeting": "Yo"}, **options)
    assert (thinking.text, len(thinking.reasoning)) == ("", 5)
    assert (len(direct.text), direct.reasoning) == (5, "")
    assert greeted.stats.prompt_tokens == thinking.stats.prompt_tokens + 2

    printed = forked("run", reasoner, "Hi", "--max-tokens", 5, "--logit-bias", json.dumps(LETTERS), "--seed", 0)
    assert printed.out == "\n" and printed.err.startswith(thinking.reasoning)


def test_run_does_not_feed_reasoning_back_as_the_answer(reasoner, capfd):
    planner = tiny.planner(reasoner)
    chat = TerminalChat(
        planner, SamplingParams(max_tokens=30, logit_bias=LETTERS), system=None, raw=False, as_json=True
    )
    with closing(Engine(planner, planner.plan(256))) as engine:
        for _ in range(2):
            turn = chat.print_answer(engine, "Hi", StatusNote(planner.spec.checkpoint))
            chat.conversation.add_turn(turn)
    first, second = map(json.loads, capfd.readouterr().out.splitlines())
    assert len(first["reasoning"]) == 30
    assert second["stats"]["prompt_tokens"] == first["stats"]["prompt_tokens"] + len("<assistant\n><user\nHi>")


def test_the_first_schema_takes_its_memory_from_the_weights_and_changes_no_answer(tmp_path):
    folder = tiny.save(tmp_path, "llama", hidden_size=768, intermediate_size=3072)
    planner = tiny.planner(folder, context=128)
    memory = planner.with_grammars(1).minimum(128)
    options = {"max_tokens": 8, "seed": 0, "ignore_eos": True}
    planner.budget.bytes = memory
    with tiny.model_with(planner, planner.plan()) as model:
        expected = model.generate("Hi", **options).token_ids
        before = model._engine.plan
        under_way = model.stream("Hi", **options)
        next(under_way)
        assert "city" in json.loads(model.chat(USER, response_format=CITY).text)
        assert model._engine.plan.loanable_bytes > before.loanable_bytes and model._engine.plan.peak_bytes <= memory
        assert under_way.completion().token_ids == expected

    planner.budget.bytes = planner.minimum(128)
    with tiny.model_with(planner, planner.plan()) as model:
        with pytest.raises(BudgetError, match="A schema or a forced tool needs more memory") as refusal:
            model.chat(USER, response_format=CITY)
        assert refusal.value.minimum_bytes == memory
        assert model.generate("Hi", **options).token_ids == expected


def test_run_keeps_its_smallest_budget_under_a_schema(checkpoints, tmp_path):
    (tmp_path / "city.json").write_bytes(b"\xef\xbb\xbf" + json.dumps(CITY, indent=1).replace("\n", "\r\n").encode())
    command = "run", checkpoints("llama"), "Hi", "--response-format", tmp_path / "city.json", "--context", 256
    memory = int(measured(*command, "--memory", 1).refusal.split("--memory ")[1].split("MB")[0]) * 10**6
    ran = measured(*command, "--memory", memory)
    assert json.loads(ran.out)["city"] in ("Oslo", "Lima") and ran.peak <= memory


def test_a_stream_that_another_thread_closes_ends(checkpoints, monkeypatch):
    step = Engine.step
    with tightfit.load(checkpoints("llama")) as model:
        stream = model.stream("Hi", seed=np.int64(3))
        monkeypatch.setattr(Engine, "step", lambda engine: stream.close() or step(engine))
        assert list(stream) == [] and stream.completion().finish_reason == "cancelled"


def test_a_role_is_refused_only_if_the_template_would_drop_it(llama):
    messages = [{"role": "ipython", "content": "3"}]
    with tightfit.load(llama) as model:
        assert model.chat(messages, max_tokens=1).stats.prompt_tokens > len("ipython")
    (llama / "chat_template.jinja").write_text(
        "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}>"
    )
    with tightfit.load(llama) as model, pytest.raises(TightfitError, match="role must be one of"):
        model.chat(messages)


def test_statistics_belong_to_their_own_request(checkpoints):
    planner = tiny.planner(checkpoints("llama"), draft="none")  # so that each token is one pass
    with tiny.model_with(planner, tiny.tightest_plan(planner, 256)) as model:  # which streams its weights
        model.generate([1], max_tokens=1)
        waiting = model.stream([2], max_tokens=20, ignore_eos=True)
        alone = model.generate([3], max_tokens=200, ignore_eos=True).stats
        short = waiting.completion().stats  # all of its steps were run by the other call
        with ThreadPoolExecutor(2) as pool:
            threaded = pool.map(lambda count: model.generate([4], max_tokens=count, ignore_eos=True).stats, (20, 200))
    for few, many in ((short, alone), threaded):
        assert few.prefill_tokens_per_s > 0 and few.decode_tokens_per_s > 0
        assert many.bytes_read == pytest.approx(10 * few.bytes_read, rel=0.3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"response_format": "json"}, "response_format must be a JSON object"),
        ({"response_format": {"type": "json_schema"}}, "no json_schema.schema"),
        ({"tools": TOOLS[0]}, "tools must be a list"),
        ({"logit_bias": {"the": 1}}, "must be token ids"),
        ({"logit_bias": {10**6: 1}}, "A token id in logit_bias"),
        ({"logit_bias": {1: 1000}}, "from -100 to 100"),
        ({"logprobs": 21}, "logprobs"),
        ({"min_tokens": 2, "response_format": CITY}, "min_tokens cannot be kept"),
    ],
    ids=str,
)
def test_bad_options_are_named(options, message, checkpoints):
    with tightfit.load(checkpoints("llama")) as model, pytest.raises(TightfitError, match=message):
        model.chat(USER, **options)


@pytest.mark.parametrize(("value", "message"), [("{oops", "not valid JSON"), ("absent.json", "cannot read absent")])
def test_a_json_flag_that_cannot_be_read_is_named(value, message, checkpoints):
    refusal = forked("run", checkpoints("llama"), "Hi", "--tools", value).refusal
    assert "--tools" in refusal and message in refusal


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_the_path_from_run_to_a_matmul_is_short(family, checkpoints, monkeypatch, capfd):
    depths = []
    matmul = CpuBackend.matmul

    def counted(*arguments, **keywords):
        names = [frame.name for frame in traceback.extract_stack()]
        depths.append(len(names) - max(index for index, name in enumerate(names) if name == "run"))
        return matmul(*arguments, **keywords)

    monkeypatch.setattr(CpuBackend, "matmul", counted)
    monkeypatch.setattr(sys, "stdin", None)
    run(EngineConfig(model=checkpoints(family)), SamplingParams(max_tokens=3, ignore_eos=True), prompt="Hi")
    assert 0 < max(depths) <= 13
