"""Compares `tightfit batch` with answering one prompt at a time, on a model whose weights stream.

    python -m benchmarks.batch

The baseline takes over a second a token, so it is timed on a sample of the same prompts. Its time leaves out loading
the model, and a batch's time is that of the whole command.
"""

import argparse
import json
import tempfile
import time
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

import tightfit
from benchmarks.support.commands import run_tightfit
from benchmarks.support.models import SMOLLM2_1_7B, download

_TOPICS = (
    "ocean tides",
    "the printing press",
    "compound interest",
    "volcanoes",
    "sourdough bread",
    "vaccines",
    "the Silk Road",
    "solar panels",
    "chess openings",
    "bird migration",
    "public-key cryptography",
    "jazz",
    "coral reefs",
    "inflation",
    "the Roman aqueducts",
    "black holes",
    "beekeeping",
    "sleep",
    "suspension bridges",
    "photosynthesis",
)
_ASKS = (
    "Explain {} to a curious child.",
    "Write a paragraph about {} for an encyclopedia.",
    "What do people often get wrong about {}?",
    "Give five facts about {}, with a sentence on each.",
    "Why should anyone care about {}?",
    "Write the opening of a lecture on {}.",
    "Describe the history of our knowledge of {}.",
    "Suggest a school project about {}, step by step.",
    "Which questions about {} are still open, and why?",
    "Write a short story that involves {}.",
)
_TEXT = {"type": "string"}
_SCHEMA = {
    "type": "object",
    "properties": {
        "title": _TEXT,
        "answer": _TEXT,
        "key_points": {"type": "array", "items": _TEXT, "minItems": 3},
        "difficulty": {"enum": ["easy", "medium", "hard"]},
    },
    "required": ["title", "answer", "key_points", "difficulty"],
    "additionalProperties": False,
}


class Timing(NamedTuple):
    """One way to answer the prompts, and the token ids of each answer."""

    token_ids: list[list[int]]
    seconds: float
    bytes_read: int
    note: str

    @property
    def tokens(self) -> int:
        return sum(map(len, self.token_ids))

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.seconds


def time_batch(model: Path, records: Path, out: Path, *flags: object) -> Timing:
    """Runs the command. It asks for logprobs, since those hold the tokens' ids."""
    result = run_tightfit("batch", model, records, "--out", out, "--temperature", 0, "--logprobs", 0, "--json", *flags)
    rows = map(json.loads, out.read_text().splitlines())
    run = result.json["this_run"]
    return Timing(
        token_ids=[[token["id"] for token in row["logprobs"]] for row in rows],
        seconds=result.seconds,
        bytes_read=run["bytes_read"],
        note=f"{run['most_running']} at once, {run['passes']} passes, {run['preemptions']} preemptions, "
        f"peak {result.peak_bytes / 1e6:.0f}MB",
    )


def time_one_at_a_time(model: Path, prompts: list[str], *, memory: str, **options: Any) -> Timing:
    with tightfit.load(model, memory=memory) as loaded:
        start = time.perf_counter()
        answers = [loaded.chat([{"role": "user", "content": prompt}], temperature=0, **options) for prompt in prompts]
        seconds = time.perf_counter() - start
    return Timing(
        token_ids=[answer.token_ids for answer in answers],
        seconds=seconds,
        bytes_read=sum(answer.stats.bytes_read for answer in answers),
        note=f"a sample of {len(prompts)} of the prompts",
    )


def report(name: str, timing: Timing) -> None:
    figures = f"{timing.tokens:,} tokens in {timing.seconds:.0f} s, {timing.tokens_per_s:.2f} a second"
    print(
        f"{name}: {figures}, {timing.bytes_read / timing.tokens / 1e6:,.0f}MB read a token; {timing.note}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMOLLM2_1_7B, help="a folder or a Hub id")
    parser.add_argument("--memory", default="1GB")
    parser.add_argument("--prompts", type=int, default=200, help="at most 200")
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    parser.add_argument("--sample", type=int, default=2, help="how many prompts to answer one at a time")
    arguments = parser.parse_args()

    model = Path(arguments.model) if Path(arguments.model).exists() else download(arguments.model)
    prompts = [ask.format(topic) for topic, ask in islice(product(_TOPICS, _ASKS), arguments.prompts)]
    sampled = [(2 * index + 1) * len(prompts) // (2 * arguments.sample) + index for index in range(arguments.sample)]
    sampled = [index % len(prompts) for index in sampled]
    flags = "--memory", arguments.memory, "--max-tokens", arguments.tokens
    with tempfile.TemporaryDirectory() as folder:
        records = Path(folder, "records.jsonl")
        records.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        batch = time_batch(model, records, Path(folder, "text.jsonl"), *flags, "--ignore-eos")
        report("Batch", batch)
        single = time_one_at_a_time(
            model,
            [prompts[index] for index in sampled],
            memory=arguments.memory,
            max_tokens=arguments.tokens,
            ignore_eos=True,
        )
        report("One at a time", single)
        same = sum(batch.token_ids[index] == ids for index, ids in zip(sampled, single.token_ids, strict=True))
        speedup = batch.tokens_per_s / single.tokens_per_s
        print(f"The batch is {speedup:.1f} times as fast. Of {len(sampled)} answers, {same} have the same tokens.")
        schema = time_batch(model, records, Path(folder, "json.jsonl"), *flags, "--schema", json.dumps(_SCHEMA))
        report("Batch with a schema", schema)
        print(f"With a schema, it has {schema.tokens_per_s / batch.tokens_per_s:.0%} of that speed.")


if __name__ == "__main__":
    main()
