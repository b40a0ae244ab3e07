"""Measures `tightfit decide` on synthetic customer messages, whose labels follow from the sentences that they join.

The sentences are model-written. Unknown flags go to the command.
"""

import argparse
import json
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from benchmarks.support.commands import run_tightfit
from benchmarks.support.decision_cases import plain_records
from tightfit.jobs.decide.option_priors import PLACEHOLDER_STATE, UNIFORM_SHARE
from tightfit.jobs.decide.questions import parse_questions
from tightfit.jobs.decide.wording import word_question

Json = dict[str, Any]

PRODUCTS = {
    "food": ["a frozen pizza", "a box of cookies", "a jar of honey", "a bag of apples", "a loaf of bread"],
    "clothing": ["a wool sweater", "a pair of jeans", "a rain jacket", "a cotton shirt", "a summer dress"],
    "electronics": ["a laptop", "a smartphone", "a pair of headphones", "a television", "a digital camera"],
    "furniture": ["a dining table", "a leather sofa", "a bookshelf", "an office chair", "a wardrobe"],
}
OPINIONS = [
    ["It is terrible, and I hate it.", "It is awful, the worst I ever had.", "I am very disappointed with it."],
    ["It is okay, nothing special.", "It is average, neither good nor bad.", "It is so-so, I suppose."],
    ["It is wonderful, and I love it.", "It is excellent, the best I ever had.", "I am delighted with it."],
]
DELIVERIES = [
    ["It arrived on time.", "It came a day early.", "The delivery was punctual."],
    ["It arrived a week late.", "It came long after the promised date.", "The delivery was badly delayed."],
]
PAYMENTS = ["I paid in cash.", "I paid by credit card."]
SMALL_TALK = (
    "Hello, I am writing about the order that I placed in your online shop last month. I have been a customer of yours "
    "for some years now, and my account is under the same address as this message. Let me tell you how it went. "
)
QUESTIONS: dict[str, Json] = {
    "late": {"type": "noul", "instructions": "Was the delivery late?"},
    "product": {"type": "choice", "instructions": "What kind of product was bought?", "criteria": [*PRODUCTS]},
    "opinion": {
        "type": "score",
        "instructions": "What is the customer's opinion of the product?",
        "criteria": ["negative", "neutral", "positive"],
    },
    "card": {"type": "noul", "instructions": "Did the customer pay by card?"},
}
OPTION_COUNTS = {"late": 2, "product": 4, "opinion": 3, "card": 2}
SINGLE_QUESTIONS = ["late", "product", "opinion"]  # one of each type
TRANSFORMERS_BATCH = 16


class DecideResult(NamedTuple):
    """Each record's answers, the seconds from start to exit, and the peak resident size."""

    answers: list[Json]
    seconds: float
    peak_bytes: int


class ScoredPrompt(NamedTuple):
    """One wording of a question as transformers gets it."""

    text: str
    option_ids: list[int]
    """The first token of each option's answer, which is enough to tell this benchmark's options apart."""
    record_index: int
    question_id: str


def make_records(count: int, *, every_question: bool = False) -> list[Json]:
    """Returns records that each ask one question, cycling through the types and each question's labels.

    With `every_question`, the records are longer and ask all four.
    """
    rng = random.Random(0)
    records = []
    for number in range(count):
        cycle, index = divmod(number, len(SINGLE_QUESTIONS))
        question = SINGLE_QUESTIONS[index]
        truth = {
            name: cycle % options if name == question else rng.randrange(options)
            for name, options in OPTION_COUNTS.items()
        }
        product = list(PRODUCTS)[truth["product"]]
        sentences = [
            f"I bought {rng.choice(PRODUCTS[product])}.",
            rng.choice(DELIVERIES[truth["late"]]),
            rng.choice(OPINIONS[truth["opinion"]]),
        ]
        opening = f"Order {rng.randrange(10**4)}. {SMALL_TALK}"
        state = " ".join(sentences)
        asked = [question]
        if every_question:
            state = f"{opening}{state} {PAYMENTS[truth['card']]}"
            asked = list(QUESTIONS)
        labels = {**truth, "late": bool(truth["late"]), "card": bool(truth["card"]), "product": product}
        records.append(
            {
                "state": state,
                "questions": {name: QUESTIONS[name] for name in asked},
                "labels": {name: labels[name] for name in asked},
            }
        )
    return records


def decide(model: str, records: Sequence[Json], flags: Sequence[str]) -> DecideResult:
    """Runs the command on these records, and prints its report."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in.jsonl")
        out = Path(folder, "out.jsonl")
        source.write_text("".join(f"{json.dumps(record)}\n" for record in records))
        result = run_tightfit("decide", model, source, "--out", out, *flags)
        answers = [json.loads(line)["answers"] for line in out.read_text().splitlines()]
    print(f"{len(records)} records {' '.join(flags)}: {result.seconds:.1f} s, peak {result.peak_bytes / 1e6:.0f} MB")
    print(result.stdout)
    return DecideResult(answers, result.seconds, result.peak_bytes)


def accuracy(model: str, count: int, flags: list[str]) -> None:
    """Prints the scores on `count` customer messages, and on some plain choices."""
    decide(model, [*make_records(count), *plain_records()], flags)


def streaming(model: str, count: int, flags: list[str]) -> None:
    """Compares a run with the flags, such as a small --memory, with one without them."""
    records = make_records(count)
    unlimited = decide(model, records, [])
    limited = decide(model, records, flags)
    same = unlimited.answers == limited.answers
    print(f"{unlimited.seconds / limited.seconds:.0%} of the unlimited speed; the same answers: {same}")


def option_order(model: str, count: int, flags: list[str]) -> None:
    """Prints how far the answers to choices and scores move when their options are reversed."""
    records = [record for record in make_records(count) if "late" not in record["questions"]]
    reversed_records = []
    for record in records:
        [(name, question)] = record["questions"].items()
        reversed_question = {**question, "criteria": question["criteria"][::-1]}
        reversed_records.append({"state": record["state"], "questions": {name: reversed_question}})
    answers = decide(model, records, flags).answers
    reversed_answers = decide(model, reversed_records, flags).answers

    for name in ("product", "opinion"):
        top_changed = []
        distances = []
        for answer, reversed_answer in zip(answers, reversed_answers, strict=True):
            if name in answer:
                p = list(answer[name]["probabilities"].values())
                q = list(reversed_answer[name]["probabilities"].values())[::-1]
                top_changed.append(p.index(max(p)) != q.index(max(q)))
                distances.append(sum(abs(x - y) for x, y in zip(p, q, strict=True)) / 2)
        print(
            f"{name}: reversing changes {fmean(top_changed):.0%} of the top answers, "
            f"and moves {fmean(distances):.2f} of the probability"
        )


def scale(model: str, count: int, flags: list[str]) -> None:
    """Prints how time and memory grow with ten times the records."""
    few = decide(model, make_records(count), flags)
    many = decide(model, make_records(10 * count), flags)
    growth_mb = (many.peak_bytes - few.peak_bytes) / 1e6
    print(f"ten times the records: {many.seconds / few.seconds:.1f} times the time, {growth_mb:+.1f} MB")


def scored_prompts(tokenizer: Any, records: list[Json]) -> list[ScoredPrompt]:
    """Returns the prompts that tightfit answered, the shortest first."""
    prompts = []
    for record_index, record in enumerate(records):
        for question in parse_questions(record["questions"]):
            for wording in word_question(question):
                messages = [{"role": "user", "content": f"{record['state']}\n\n{wording.text}"}]
                text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True) + "Answer:"
                option_ids = [tokenizer.encode(f" {each}", add_special_tokens=False)[0] for each in wording.answers]
                prompts.append(ScoredPrompt(text, option_ids, record_index, question.id))
    return sorted(prompts, key=lambda prompt: len(prompt.text))


def first_probability(answer: Json) -> float:
    return float(answer["noul"] if answer["type"] == "noul" else next(iter(answer["probabilities"].values())))


def speed(model: str, count: int, flags: list[str]) -> None:
    """Compares with transformers, which gets the same prompts in batches. Its loading is not timed, and ours is."""
    records = make_records(count, every_question=True)
    ours = decide(model, records, flags)

    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    corrected = {name: question for name, question in QUESTIONS.items() if question["type"] != "noul"}
    placeholder = {"state": PLACEHOLDER_STATE, "questions": corrected}
    prompts = scored_prompts(tokenizer, [*records, placeholder])

    @torch.inference_mode()
    def score(decoder: Any, batch: Sequence[ScoredPrompt]) -> tuple[float, list[Any]]:
        """Returns a batch's seconds, and the logits of each prompt's options."""
        start = time.perf_counter()
        inputs = tokenizer([prompt.text for prompt in batch], return_tensors="pt", padding=True)
        positions = (inputs.attention_mask.cumsum(1) - 1).clamp(0)
        logits = decoder(**inputs, position_ids=positions, logits_to_keep=1, use_cache=False).logits[:, 0].float()
        option_logits = [row[prompt.option_ids] for row, prompt in zip(logits, batch, strict=True)]
        return time.perf_counter() - start, option_logits

    def seconds_for_one_prompt(decoder: Any) -> float:
        return min(score(decoder, prompts[:1])[0] for _ in range(2))

    # transformers gets whichever dtype is faster on this CPU.
    decoders = [transformers.AutoModelForCausalLM.from_pretrained(model, dtype=t) for t in ("float32", "bfloat16")]
    decoder = min(decoders, key=seconds_for_one_prompt)
    seconds = 0.0
    logits_by_question = defaultdict(list)
    for first in range(0, len(prompts), TRANSFORMERS_BATCH):
        batch = prompts[first : first + TRANSFORMERS_BATCH]
        batch_seconds, batch_logits = score(decoder, batch)
        seconds += batch_seconds
        for prompt, logits in zip(batch, batch_logits, strict=True):
            logits_by_question[prompt.record_index, prompt.question_id].append(logits)
    averaged = {key: torch.stack(logits).mean(0).softmax(0) for key, logits in logits_by_question.items()}
    largest_error = 0.0
    for index, answers in enumerate(ours.answers):
        for name, answer in answers.items():
            weights = averaged[index, name]
            if name in corrected:
                weights = weights / ((1 - UNIFORM_SHARE) * averaged[len(records), name] + UNIFORM_SHARE / len(weights))
            largest_error = max(largest_error, abs((weights[0] / weights.sum()).item() - first_probability(answer)))
    print(f"transformers in {decoder.dtype}: {seconds:.1f} s; ratio {seconds / ours.seconds:.2f}")
    print(f"its probabilities differ from ours by at most {largest_error:.4f}")


def main() -> None:
    trials = {"accuracy": accuracy, "streaming": streaming, "order": option_order, "scale": scale, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=trials)
    parser.add_argument("model")
    parser.add_argument("--records", type=int, default=200)
    args, flags = parser.parse_known_args()
    trials[args.trial](args.model, args.records, flags)


if __name__ == "__main__":
    main()
