"""`tightfit decide` on made-up customer messages, whose labels follow from the sentences that they are put together of.

The sentences are model-written. Flags that this does not know go to the command.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

sys.path.append(str(Path(__file__).parent.parent / "tests/support"))
import commands

from tightfit.jobs.decide.labels import wording
from tightfit.jobs.decide.questions import parse_questions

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
PAYMENTS = [["I paid in cash."], ["I paid by credit card."]]
SMALL_TALK = (
    "Hello, I am writing about the order that I placed in your online shop last month. I have been a customer of yours "
    "for some years now, and my account is under the same address as this message. Let me tell you how it went. "
)
QUESTIONS = {
    "late": {"type": "noul", "instructions": "Was the delivery late?"},
    "product": {"type": "choice", "instructions": "What kind of product was bought?", "criteria": [*PRODUCTS]},
    "opinion": {
        "type": "score",
        "instructions": "What is the customer's opinion of the product?",
        "criteria": ["negative", "neutral", "positive"],
    },
    "card": {"type": "noul", "instructions": "Did the customer pay by card?"},
}


def cases(count: int, every_question: bool = False) -> Iterator[Json]:
    """Each has one question, of the three types in turn, with its labels in turn. Or it is longer, and has all four."""
    draw = random.Random(0)
    for number in range(count):
        id, sizes = [*QUESTIONS][number % 3], {"late": 2, "product": 4, "opinion": 3, "card": 2}
        truth = {name: number // 3 % size if name == id else draw.randrange(size) for name, size in sizes.items()}
        product = [*PRODUCTS][truth["product"]]
        parts = [f"I bought {draw.choice(PRODUCTS[product])}.", draw.choice(DELIVERIES[truth["late"]])]
        parts += [draw.choice(OPINIONS[truth["opinion"]]), *PAYMENTS[truth["card"]] * every_question]
        labels = {**truth, "late": bool(truth["late"]), "card": bool(truth["card"]), "product": product}
        asked = [*QUESTIONS] if every_question else [id]
        yield {
            "state": f"Order {draw.randrange(10**4)}. {SMALL_TALK}" * every_question + " ".join(parts),
            "questions": {name: QUESTIONS[name] for name in asked},
            "labels": {name: labels[name] for name in asked},
        }


def decide(model: str, records: Sequence[Json], flags: Sequence[str]) -> tuple[list[Json], float, int]:
    """The answers, the seconds from start to exit, and the peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        source.write_text("".join(f"{json.dumps(record)}\n" for record in records))
        began = time.perf_counter()
        ran = commands.tightfit("decide", model, source, "--out", out, *flags, timeout=None)
        seconds = time.perf_counter() - began
        assert ran.status == 0, ran.err
        print(f"{len(records)} records {' '.join(flags)}: {seconds:.1f} s, peak {ran.peak / 1e6:.0f} MB\n{ran.out}")
        return [json.loads(line)["answers"] for line in out.read_text().splitlines()], seconds, ran.peak


def streaming(model: str, count: int, flags: list[str]) -> None:
    (free, fast, _), (bound, slow, _) = (decide(model, [*cases(count)], each) for each in ([], flags))
    print(f"{fast / slow:.0%} of the unlimited speed; the same answers: {free == bound}")


def order(model: str, count: int, flags: list[str]) -> None:
    """Choices and scores, with their options as given and reversed."""
    given = [case for case in cases(count) if "late" not in case["questions"]]
    turned = [
        {"state": case["state"], "questions": {id: {**asked, "criteria": asked["criteria"][::-1]}}}
        for case in given
        for id, asked in case["questions"].items()
    ]
    one, other = (decide(model, records, flags)[0] for records in (given, turned))
    for id in ("product", "opinion"):
        pairs = [
            ([*a[id]["probabilities"].values()], [*b[id]["probabilities"].values()][::-1])
            for a, b in zip(one, other, strict=True)
            if id in a
        ]
        changed = fmean(p.index(max(p)) != q.index(max(q)) for p, q in pairs)
        moved = fmean(sum(abs(x - y) for x, y in zip(p, q, strict=True)) / 2 for p, q in pairs)
        print(f"{id}: reversing changes {changed:.0%} of the top answers, and moves {moved:.2f} of the probability")


def scale(model: str, count: int, flags: list[str]) -> None:
    (_, few, small), (_, many, large) = (decide(model, [*cases(each)], flags) for each in (count, 10 * count))
    print(f"ten times the records: {many / few:.1f} times the time, {(large - small) / 1e6:+.1f} MB")


def speed(model: str, count: int, flags: list[str]) -> None:
    """transformers gets the same prompts sorted by length, in batches of 16. Its loading is not timed, and ours is."""
    records = [*cases(count, every_question=True)]
    answers, ours, _ = decide(model, records, flags)

    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    prompts = []
    for record, answer in zip(records, answers, strict=True):
        for question in parse_questions(record["questions"]):
            messages = [{"role": "user", "content": f"{record['state']}\n\n{wording(question)}"}]
            text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True) + "Answer:"
            labels = (
                [" True", " False"] if question.type == "noul" else [" A", " B", " C", " D"][: len(question.options)]
            )
            own = answer[question.id]
            first = own["noul"] if question.type == "noul" else next(iter(own["probabilities"].values()))
            prompts.append((text, [tokenizer.encode(label, add_special_tokens=False)[0] for label in labels], first))
    prompts.sort(key=lambda prompt: len(prompt[0]))

    @torch.inference_mode()
    def score(decoder: Any, batch: Sequence[Any]) -> tuple[float, float]:
        began, inputs = time.perf_counter(), tokenizer([each[0] for each in batch], return_tensors="pt", padding=True)
        positions = (inputs.attention_mask.cumsum(1) - 1).clamp(0)
        logits = decoder(**inputs, position_ids=positions, logits_to_keep=1, use_cache=False).logits[:, 0].float()
        errors = [
            abs(row[ids].softmax(0)[0].item() - first) for row, (_, ids, first) in zip(logits, batch, strict=True)
        ]
        return time.perf_counter() - began, max(errors)

    networks = [transformers.AutoModelForCausalLM.from_pretrained(model, dtype=t) for t in ("float32", "bfloat16")]
    decoder = min(networks, key=lambda each: min(score(each, prompts[:1])[0] for _ in range(2)))
    seconds, errors = zip(*(score(decoder, prompts[at : at + 16]) for at in range(0, len(prompts), 16)), strict=True)
    print(f"transformers in {decoder.dtype}: {sum(seconds):.1f} s; ratio {sum(seconds) / ours:.2f}")
    print(f"its probabilities differ from ours by at most {max(errors):.4f}")


def main() -> None:
    trials = {trial.__name__: trial for trial in (streaming, order, scale, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=trials)
    parser.add_argument("model")
    parser.add_argument("--records", type=int, default=200)
    arguments, flags = parser.parse_known_args()
    trials[arguments.trial](arguments.model, arguments.records, flags)


if __name__ == "__main__":
    main()
