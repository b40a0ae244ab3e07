"""Measures what `--sticky-experts` gains in decode speed on ten chat prompts, and what it costs in perplexity.

Each side answers all the prompts in a model of its own, so that its expert cache follows its own routing. The experts'
use counts start empty on both sides. Perplexity is measured only if there is a `--text`, with the weights resident.
"""

import argparse
import os
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from huggingface_hub import constants

import tightfit
from benchmarks.support.models import CHUNK_TOKENS, GRANITE
from tightfit.config import EngineConfig
from tightfit.engine.loader import open_hardware
from tightfit.jobs.evaluate.job import EvalJob
from tightfit.platform.folders import temporary_directory
from tightfit.sizes import MB

PROMPTS = (
    "Why does bread go stale faster in the fridge?",
    "Write a Python function that merges two sorted lists.",
    "Tell a short story about a night train that stops in a forest.",
    "A tank fills at 12 litres a minute and drains at 5. How long until it holds 91 litres? Show your steps.",
    "Draft a polite email that asks my landlord to repair the heating.",
    "Erkläre mir bitte, wie ein Regenbogen entsteht.",
    "Plan a weekend in Lisbon for someone who dislikes museums.",
    "What led to the fall of the Western Roman Empire?",
    "Compare renting and buying a home, as a list of pros and cons.",
    "Write a poem about the first frost.",
)


class Decoding(NamedTuple):
    """What one answer cost after its first token."""

    tokens_per_second: float
    bytes_per_token: float


def decode(model: tightfit.Model, prompt: str, tokens: int) -> Decoding:
    stream = model.stream_chat([{"role": "user", "content": prompt}], max_tokens=tokens, seed=0)
    next(stream)
    bytes_before = model._engine.runner.io_counters().bytes_read
    completion = stream.completion()
    bytes_read = model._engine.runner.io_counters().bytes_read - bytes_before
    return Decoding(completion.stats.decode_tokens_per_s, bytes_read / (len(completion.token_ids) - 1))


def decode_all(args: argparse.Namespace, margin: float | None) -> list[Decoding]:
    with temporary_directory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        with tightfit.load(args.model, memory=args.memory, sticky_experts=margin) as model:
            return [decode(model, prompt, args.tokens) for prompt in PROMPTS]


def compare_speed(args: argparse.Namespace) -> None:
    own, sticky = decode_all(args, margin=None), decode_all(args, args.margin)
    print("tokens a second       MB a token")
    speedups = []
    savings = []
    for prompt, before, after in zip(PROMPTS, own, sticky, strict=True):
        speedups.append(after.tokens_per_second / before.tokens_per_second)
        savings.append(before.bytes_per_token / max(1, after.bytes_per_token))
        print(
            f"{before.tokens_per_second:5.1f} to {after.tokens_per_second:5.1f}, {speedups[-1]:.2f}x"
            f"{before.bytes_per_token / MB:5.0f} to {after.bytes_per_token / MB:3.0f}  {prompt:.50}"
        )
    print(f"speed: {fmean(speedups):.2f}x on average, and {min(speedups):.2f}x at worst")
    print(f"fewer bytes read: {fmean(savings):.2f}x on average, and {min(savings):.2f}x at worst")


def compare_perplexity(args: argparse.Namespace) -> None:
    config = EngineConfig(model=args.model, sticky_experts=args.margin)
    with open_hardware(config, whole_process=False) as hardware:
        job = EvalJob(
            config, hardware, reference=args.model, texts=[args.text], chunks=args.chunks, chunk_tokens=CHUNK_TOKENS
        )
        (scores,) = job.run()
    assert scores.perplexity and scores.reference_perplexity
    print(
        f"perplexity: {scores.reference_perplexity:.3f} to {scores.perplexity:.3f}, "
        f"{scores.perplexity / scores.reference_perplexity - 1:+.1%}, with a KL of {scores.kl:.4f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=GRANITE)
    parser.add_argument("--margin", type=float, default=0.35)
    parser.add_argument("--memory", default="950MB")
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--chunks", type=int, default=8)
    args = parser.parse_args()
    os.environ["HF_HOME"] = constants.HF_HOME  # so that the models stay where they are
    compare_speed(args)
    if args.text:
        compare_perplexity(args)


if __name__ == "__main__":
    main()
