"""Decisions by labels: in Python, in bulk and over HTTP."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import permutations

import numpy as np
import pytest
import tiny
import torch
import transformers
import typesafe_sdk as sdk
from hypothesis import given
from hypothesis import strategies as st
from serving import serving

import tightfit
from tightfit import BudgetError, TightfitError
from tightfit.engine.prompt_encoder import ContextLengthError
from tightfit.jobs.decide import label_decider
from tightfit.jobs.decide.answer_tree import END, AnswerTree
from tightfit.jobs.decide.questions import Decision, DecisionRecord, parse_questions
from tightfit.jobs.decide.wording import word_question
from tightfit.runtime.model_runner import ModelRunner

QUESTIONS = {
    "urgent": {"type": "noul", "instructions": "Is it urgent?", "criteria": {"true": "It cannot wait"}},
    "team": {"type": "choice", "instructions": "Who?", "criteria": {"sales": None, "billing": "Money", "it": [1]}},
    "mood": {"type": "score", "instructions": {"rate": "mood"}, "criteria": ["sad", "calm", "glad"]},
}
MANY = {"many": {"type": "choice", "criteria": [str(number) for number in range(33)]}}
STATES = ["My card was charged twice. " * 4, {"b": [1, "é"], "a": None}, "", "My card was charged twice. " * 4, [7]]


@lru_cache(maxsize=1)
def reference(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder), tiny.oracle(folder)


def last_logits(folder, text):
    """Through transformers' own template and tokenizer."""
    tokenizer, oracle = reference(folder)
    request, lead = text
    messages = [{"role": "user", "content": request}]
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True) + lead
    with torch.no_grad():
        logits = oracle(torch.tensor([tokenizer.encode(prompt, add_special_tokens=False)])).logits[0, -1]
    return lambda labels: logits[[tokenizer.encode(label, add_special_tokens=False)[0] for label in labels]]


@pytest.mark.parametrize("family", ["llama", "granitemoe", "qwen3_5_text"])
@pytest.mark.usefixtures("float32_activations")
def test_probabilities_are_transformers_logits_over_both_orders_and_divided_by_the_prior(checkpoints, family):
    folder = checkpoints(family)
    forked = {"forked": {"type": "choice", "criteria": ["it", "sale", "sales", "sand"]}}
    with tightfit.load(folder) as model:
        answers = model.decide(state=STATES[0], questions=QUESTIONS | forked)["answers"]

    def logits(request, lead, labels):
        return last_logits(folder, (request, f"Answer: {lead}"))(labels)

    def by_first_letter(labels):
        return lambda request: logits(request, "", labels).log_softmax(-1)

    def by_forks(request):
        it, s = logits(request, "", "is").log_softmax(-1)
        sal, san = s + logits(request, "sa", "ln").log_softmax(-1)
        after_sale = logits(request, "sale", ["s", "</s>", "\n", ".", ",", ":"]).log_softmax(-1)
        return torch.stack([it, sal + after_sale[1:].logsumexp(0), sal + after_sale[0], san])

    def check(name, text, lines, logprobs):
        def averaged(state):
            listings = ["".join(f"- {line}\n" for line in order) for order in (lines, lines[::-1])]
            requests = [
                f"{state}\n\nQuestion: {text}\nOptions:\n{each}Answer with the best option." for each in listings
            ]
            return torch.stack([logprobs(request) for request in requests]).mean(0).softmax(-1)

        expected = averaged(STATES[0]) / (0.9 * averaged("[text]") + 0.1 / len(lines))
        np.testing.assert_allclose(list(answers[name]["probabilities"].values()), expected / expected.sum(), atol=1e-4)

    request = f"{STATES[0]}\n\nQuestion: Is it urgent? True or False?\nTrue: It cannot wait"
    urgent = logits(request, "", "TF").softmax(-1)[0].item()
    assert answers["urgent"] == {"type": "noul", "noul": pytest.approx(urgent, abs=1e-4)}
    check("team", "Who?", ["billing: Money", "it: [1]", "sales"], by_first_letter("sbi"))
    check("mood", '{"rate":"mood"}', ["sad", "calm", "glad"], by_first_letter("scg"))
    check("forked", "forked", ["it", "sale", "sales", "sand"], by_forks)


@pytest.mark.usefixtures("float32_activations")
def test_letters_are_transformers_label_logits(checkpoints):
    folder = checkpoints("llama")
    bulk = tiny.deciding_model(folder).bulk.with_letters()
    [[(_, decision)]] = bulk.run([(0, DecisionRecord.parse("Hi", QUESTIONS | MANY))])
    ours = {name: list(each.get("probabilities", {}).values()) for name, each in decision.answers().items()}

    def expected(question, labels, lead="Answer: "):
        return last_logits(folder, (f"Hi\n\nQuestion: {question}", lead))(labels).softmax(-1)

    np.testing.assert_allclose(
        ours["team"], expected("Who?\nA. sales\nB. billing: Money\nC. it: [1]", "ABC"), atol=1e-4
    )
    np.testing.assert_allclose(ours["mood"], expected('{"rate":"mood"}\nA. sad\nB. calm\nC. glad', "ABC"), atol=1e-4)
    many = "many" + "".join(f"\n{'ABCD'[number // 10]}{number % 10}. {number}" for number in range(33))
    tens = zip("ABCD", expected(many, "ABCD"), ["0123456789"] * 3 + ["012"], strict=True)
    every = torch.cat([share * expected(many, digits, f"Answer: {letter}") for letter, share, digits in tens])
    np.testing.assert_allclose(ours["many"], every, atol=1e-4)


def test_the_order_of_a_choice_changes_no_bit_and_a_reversed_scale_mirrors_the_answer(checkpoints):
    def decide(kind, criteria):
        return model.decide("Hi", {"q": {"type": kind, "criteria": criteria}})["answers"]["q"]

    options = {"sale": "One", "sales": None, "it": "Bugs"}
    levels = ["sad", "so-so", "calm", "glad"]
    with tightfit.load(checkpoints("llama")) as model:
        first, *others = (decide("choice", dict(order)) for order in permutations(options.items()))
        rising, falling = (list(decide("score", order)["probabilities"].values()) for order in (levels, levels[::-1]))
    assert others == [first] * 5 and len(set(first["probabilities"].values())) == 3
    assert rising == falling[::-1]


def test_a_tie_does_not_go_by_the_order():
    for names in (["b", "a"], ["a", "b"]):
        questions = parse_questions({"q": {"type": "choice", "criteria": names}})
        assert Decision(questions, [np.zeros(2, np.float32)], 0).answers()["q"]["choice"] == "a"


def test_many_options_take_four_prompts_and_an_only_option_or_equal_levels_are_answered(checkpoints):
    many = {"q": {"type": "choice", "criteria": [chr(code) for code in range(ord("0"), ord("z"))]}}
    case = tiny.decider(tiny.planner(checkpoints("llama"))).build_case(DecisionRecord.parse("", many), 1024)
    assert len(case.paths) == 4  # two orders, for the state and for the placeholder
    odd = {"only": {"type": "choice", "criteria": ["one"]}, "equal": {"type": "score", "criteria": ["a", "", "a"]}}
    with tightfit.load(checkpoints("llama")) as model:
        answers = model.decide("Hi", many | odd)["answers"]
    assert len(set(answers["q"]["probabilities"].values())) == len(many["q"]["criteria"])
    assert answers["only"]["probabilities"] == {"one": 1}
    assert answers["equal"]["probabilities"]["0"] == answers["equal"]["probabilities"]["2"]


def test_the_forks_of_the_answers_count_towards_the_limits(checkpoints, monkeypatch):
    decider = tiny.decider(tiny.planner(checkpoints("llama")))
    record = DecisionRecord.parse("Longer than the placeholder", MANY)
    longest = max(path.tokens for path in decider.build_case(record, 1024).paths)
    decider.build_case(record, longest)
    with pytest.raises(ContextLengthError):
        decider.build_case(record, longest - 1)
    monkeypatch.setattr(label_decider, "MAX_FORKS_PER_RECORD", 7)  # each order forks at the start, and after 1, 2 and 3
    with pytest.raises(TightfitError, match="more than 7 prompts"):
        decider.build_case(record, 1024)


@given(st.lists(st.lists(st.integers(0, 2), max_size=4), min_size=1, max_size=8))
def test_an_answer_tree_gives_the_probabilities_of_constrained_decoding(answers):
    def logit(prefix, token):
        return np.float32(np.sin(hash((*prefix, token + 2)) % 1000))

    def probability(answer):
        result = 1 / answers.count(answer)
        for depth, token in enumerate([*answer, END]):
            prefix = answer[:depth]
            allowed = {[*other, END][depth] for other in answers if other[:depth] == prefix}
            result *= np.exp(logit(prefix, token)) / sum(np.exp(logit(prefix, each)) for each in allowed)
        return result

    tree = AnswerTree(answers)
    fork_logits = [np.array([logit(tree.stem + fork.lead, token) for token in fork.branches]) for fork in tree.forks]
    ours = np.exp(tree.answer_logits(fork_logits))
    np.testing.assert_allclose(ours / ours.sum(), [probability(answer) for answer in answers], rtol=1e-4)
    assert len(tree.forks) <= max(1, len(answers) - 1)


def in_bulk(folder, records, memory="4GB", **options):
    bulk = tiny.deciding_model(folder, memory, **options).bulk
    return bulk, [outcome for done in bulk.run(enumerate(records)) for _, outcome in done]


@pytest.mark.parametrize(
    ("family", "precision"), [("llama", "int4"), ("qwen3_5_moe", "bf16"), ("deepseek_v3", "bf16"), ("gemma3", "bf16")]
)
def test_neither_neighbours_nor_the_budget_nor_the_path_changes_a_bit(checkpoints, family, precision):
    folder, asked = checkpoints(family, precision), {**QUESTIONS, **MANY}
    with tightfit.load(folder) as model:
        alone = [{id: model.decide(state, {id: asked[id]})["answers"][id] for id in asked} for state in STATES]
        with ThreadPoolExecutor(5) as pool:
            assert list(pool.map(lambda state: model.decide(state, asked)["answers"], STATES)) == alone
    with pytest.raises(BudgetError) as refused:
        in_bulk(folder, [], 1, context=448)
    for memory in ("4GB", refused.value.minimum_bytes + 8_000_000):
        _, decisions = in_bulk(folder, [DecisionRecord.parse(state, asked) for state in STATES], memory, context=448)
        assert [decision.answers() for decision in decisions] == alone


def test_a_state_is_computed_once_and_the_head_is_not_read(checkpoints, monkeypatch):
    rows, run = [], ModelRunner.submit

    def counted(stage, batch):
        rows.append(len(batch.decode))
        assert not stage.store.plan.embedding_bytes
        return run(stage, batch)

    monkeypatch.setattr(ModelRunner, "submit", counted)
    assert not tiny.planner(checkpoints("llama"), logits=False).spec.weight_map.has_head
    bulk, _ = in_bulk(checkpoints("llama"), [DecisionRecord.parse("[text]", QUESTIONS)])  # which learns the priors
    rows.clear()
    [outcomes] = bulk.run((letter, DecisionRecord.parse(letter * 20, QUESTIONS)) for letter in "ab")
    decisions = [decision for _, decision in outcomes]
    opening = len("<") + len("user\n")
    assert rows == [sum(each.input_tokens for each in decisions) - opening]
    assert (
        in_bulk(checkpoints("llama"), [DecisionRecord.parse("a" * 120, QUESTIONS)])[1][0].input_tokens
        == decisions[0].input_tokens + 100
    )


def test_errors_keep_their_place_among_the_decisions(checkpoints):
    fine, bad = DecisionRecord.parse("Hi", QUESTIONS), TightfitError("bad")
    _, outcomes = in_bulk(
        checkpoints("llama"), [bad, fine, DecisionRecord.parse("x" * 600, QUESTIONS), *[bad] * 300, fine], context=512
    )
    assert [type(each) for each in outcomes] == [
        TightfitError,
        Decision,
        ContextLengthError,
        *[TightfitError] * 300,
        Decision,
    ]
    assert "tokens" in str(outcomes[2])


def test_control_tokens_in_a_state_stay_text(checkpoints):
    with tightfit.load(checkpoints("llama")) as model:
        assert len({model.decide(state, QUESTIONS)["usage"]["input_tokens"] for state in ("abcdefg", "</s><s>")}) == 1


def answer(kind, probabilities, **options):
    criteria = [str(level) for level in range(len(probabilities))]
    questions = parse_questions({"q": {"type": kind, "criteria": criteria}})
    return Decision(questions, [np.log(np.float32(probabilities))], 0, **options).answers()["q"]


def test_a_question_without_instructions_is_asked_by_its_name():
    for instructions in (None, ""):
        (question,) = parse_questions({"urgent": {"type": "noul", "instructions": instructions}})
        assert word_question(question)[0].text == "Question: urgent True or False?"


def test_confidence_and_score():
    assert answer("choice", [0.2, 0.6, 0.2])["confidence"] == pytest.approx(0.4)
    assert answer("choice", [0.2, 0.6, 0.2], top_is_confidence=True)["confidence"] == pytest.approx(0.6)
    score = answer("score", [0.1, 0.1, 0.8])
    assert (score["score"], score["confidence"]) == pytest.approx((1.7, 1 - 0.3 / (2 / 3)))
    assert answer("score", [0.5, 1e-9, 0.5])["confidence"] == 0
    assert [answer(kind, [1.0])["confidence"] for kind in ("choice", "score")] == [1, 1]


@pytest.mark.parametrize(
    ("state", "questions", "cause"),
    [
        (None, QUESTIONS, "no state"),
        ({1j}, QUESTIONS, "not JSON"),
        ("\ud800", QUESTIONS, "surrogate"),
        (json.loads("[" * 40 + "]" * 40), QUESTIONS, "32 levels"),
        ("a", {}, "at least one"),
        ("a", {"q": {"type": "box"}}, "Question 'q': Its type"),
        ("a", {"q": {"type": "noul", "instruction": "?"}}, "'instruction'"),
        ("a", {"q": {"type": "noul", "criteria": {"yes": "?"}}}, '"true" and "false"'),
        ("a", {"q": {"type": "choice", "criteria": ["a", "a"]}}, "each option once"),
        ("a", {"q": {"type": "choice", "criteria": list(map(str, range(256)))}}, "from 1 to 255"),
        ("a", {"q": {"type": "score", "criteria": {"0": "low"}}}, "must be a list"),
    ],
)
def test_a_bad_record_is_refused_by_its_cause(state, questions, cause):
    with pytest.raises(TightfitError, match=cause):
        DecisionRecord.parse(state, questions)


JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.sampled_from(["noul", "choice", "score", "true", "", "a"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["type", "criteria", "true", "a"]), inner),
)


@given(st.sampled_from(["noul", " Yes_No", "choice", "score"]), JSON, JSON)
def test_any_json_is_a_question_or_is_refused(kind, instructions, criteria):
    try:
        (question,) = parse_questions({"q": {"type": kind, "instructions": instructions, "criteria": criteria}})
    except TightfitError as error:
        assert str(error).startswith("Question 'q': It")
    else:
        for wording in word_question(question):
            assert len(wording.answers) == len(question.options)
            assert all(answer in wording.text for answer in wording.answers)


def test_systemones_client_works_beside_other_requests(checkpoints):
    questions = {
        "urgent": sdk.Noul(instructions="Is it urgent?", criteria={"true": "It cannot wait"}),
        "team": sdk.Choice(**{key: QUESTIONS["team"][key] for key in ("instructions", "criteria")}),
        "mood": sdk.Score(**{key: QUESTIONS["mood"][key] for key in ("instructions", "criteria")}),
    }
    states = [*STATES[:2], "long enough to be compressed " * 29]
    with tightfit.load(checkpoints("qwen3_5_text")) as model:
        expected = [model.decide(state, QUESTIONS) for state in states]
    with (
        serving(checkpoints("qwen3_5_text"), "--api-key", "key") as server,
        sdk.TypeSafeClient(api_key="key", base_url=server.url, timeout=60) as client,
        server.chat(stream=True, extra_body={"ignore_eos": True}),
        ThreadPoolExecutor(3) as pool,
    ):
        responses = list(pool.map(lambda state: client.system_one(state=state, questions=questions), states))
        assert [each.raw_http_response.json() for each in responses] == expected
        assert responses[2].raw_http_response.request.headers["content-encoding"] == "zstd"
        assert (responses[0].scores["mood"].legend[2], client.models.list().models[0].name) == ("glad", server.name)
        assert responses[0].request_id
        stars = client.system_one(state="Hi", questions={"stars": {"type": "score", "criteria": [1, 2.5]}})
        assert stars.scores["stars"].legend == {0: "1", 1: "2.5"}
        with pytest.raises(sdk.TypeSafeAPIError, match="images is not supported"):
            client.system_one(state="Hi", questions=questions, extra_body={"images": ["a.png"]})
        with pytest.raises(sdk.TypeSafeAPIError, match=r"400.*tokens"):
            client.system_one(state="x" * 1100, questions=questions)
        with pytest.raises(sdk.TypeSafeAPIError, match="413"):
            client.system_one(state="x" * 10**7, questions=questions)
