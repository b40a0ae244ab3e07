"""Prints what drafts gain for a streamed model, on ten chats, and what a draft that is always wrong costs.

Run it with nothing else running. Each chat is timed with the draft and then without one, so that both meet the same
disk. Without a draft every token reads the same bytes, so only a few are timed, and a resident model gives the tokens
to compare. If llama.cpp is installed, it is timed too, with 1 GiB of memory left on the machine.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import mean
from typing import NamedTuple
from unittest.mock import patch

import psutil

import tightfit
from benchmarks.support.engines import measure, prepare_checkpoints
from benchmarks.support.models import SMOLLM2_1_7B, SMOLLM2_135M, download, read_prompt
from benchmarks.support.paths import CONVERTED_MODELS, DEFAULT_TEXT
from benchmarks.support.timed_run import TimedRun
from tightfit.runtime.speculation import proposers, speculator
from tightfit.runtime.speculation.candidates import likely_tokens

CHATS = [
    "Explain how a bicycle pump works.",
    "Write a SQL query that finds the three customers who spent the most last year.",
    "Write a short poem about the first snow in a city.",
    "Why did the Roman Empire split in two?",
    "What can I cook with eggs, spinach and rice?",
    "A shop sells pens at 3 for $2. How much do 27 pens cost? Show your steps.",
    "Write a polite email that moves tomorrow's meeting to Friday.",
    "Tell me a story about a lighthouse keeper who finds a message in a bottle.",
    "I get nervous before job interviews. What should I do?",
    "Compare trains and planes for a trip of 600 km.",
]
EDIT = (
    "Correct the spelling, and repeat the whole text: The comittee met on Tuesday to discuss the new libary. Most "
    "members agreed that the old building is to small, but nobody could say were the money for a larger one would come "
    "from. They will meet again next month, when the treasurer has recieved the report."
)
MEMORY = "950MB"
CONTEXT = 512
UNDRAFTED_TOKENS = 6
PEER_FREE_BYTES = 1 << 30


class Answer(NamedTuple):
    """A greedy answer, and its decode speed in tokens a second."""

    token_ids: list[int]
    speed: float
    stats: tightfit.Stats


def conversation(chat: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": chat}]


def answer(model: tightfit.Model, chat: str, tokens: int) -> Answer:
    completion = model.chat(conversation(chat), max_tokens=tokens, temperature=0)
    return Answer(completion.token_ids, completion.stats.decode_tokens_per_s, completion.stats)


def load(args: argparse.Namespace, *, draft: str | Path | None, memory: str = MEMORY) -> tightfit.Model:
    return tightfit.load(download(SMOLLM2_1_7B), memory=memory, context=CONTEXT, threads=args.threads, draft=draft)


def peer_speed(args: argparse.Namespace) -> float:
    """Returns llama.cpp's decode speed, which does not depend on the prompt either."""
    checkpoints = prepare_checkpoints("SmolLM2-1.7B", args.work)["bf16"]
    prompt = read_prompt(DEFAULT_TEXT, checkpoints["tightfit"], 32)
    run = TimedRun("llama.cpp", str(checkpoints["llama.cpp"]), [prompt], decode_tokens=8, threads=args.threads)
    return measure(run, free_bytes=PEER_FREE_BYTES, python=args.peer_python or sys.executable).decode


def chats(args: argparse.Namespace) -> None:
    """Prints each chat's speed with the draft model, beside that without a draft."""
    asked: Sequence[str] = CHATS[args.first : args.first + args.chats]
    with load(args, draft="none", memory="5GB") as resident:
        expected = resident.batch(list(map(conversation, asked)), max_tokens=args.tokens, temperature=0)

    print("| Chat | Tokens a pass | Checked a pass | With the draft | Without | Ratio | Same tokens |")
    print("|---|--:|--:|--:|--:|--:|---|")
    speeds = []
    ratios = []
    with load(args, draft=download(SMOLLM2_135M)) as drafting, load(args, draft="none") as alone:
        for chat, reference in zip(asked, expected, strict=True):
            drafted = answer(drafting, chat, args.tokens)
            undrafted = answer(alone, chat, UNDRAFTED_TOKENS)
            speeds.append(drafted.speed)
            ratios.append(drafted.speed / undrafted.speed)
            decoded_tokens = len(drafted.token_ids) - 1
            passes = max(1, decoded_tokens - drafted.stats.accepted_tokens)
            print(
                f"| {chat} | {decoded_tokens / passes:.1f} | {drafted.stats.drafted_tokens / passes:.0f} "
                f"| {drafted.speed:.2f} | {undrafted.speed:.2f} | {ratios[-1]:.2f}x "
                f"| {'yes' if drafted.token_ids == reference.token_ids else 'NO'} |",
                flush=True,
            )
    print(f"Against no draft: {mean(ratios):.2f}x on average, and {min(ratios):.2f}x at worst.", flush=True)
    if not args.no_peer and (args.peer_python or find_spec("llama_cpp")):
        theirs = peer_speed(args)
        print(
            f"Against llama.cpp's {theirs:.2f} tokens a second: "
            f"{mean(speeds) / theirs:.2f}x on average, and {min(speeds) / theirs:.2f}x at worst."
        )


def compare(args: argparse.Namespace, model: tightfit.Model, chat: str) -> float:
    """Returns a model's speed on one chat, as a multiple of that without a draft just before and after."""
    with load(args, draft="none") as alone:
        before = answer(alone, chat, UNDRAFTED_TOKENS)
        drafted = answer(model, chat, args.tokens)
        after = answer(alone, chat, UNDRAFTED_TOKENS)
    return drafted.speed / mean([before.speed, after.speed])


def lookup(args: argparse.Namespace) -> None:
    """Prints what the default gains where the answer repeats the prompt."""
    with load(args, draft=None) as model:
        print(f"Lookup, correcting a text: {compare(args, model, EDIT):.2f}x no draft.", flush=True)


def wrong(args: argparse.Namespace) -> None:
    """Prints the cost of a draft model that does all its work and is then made wrong, with no lookup to help it.

    A disk's speed drifts by more than that cost. So the two answers have the same length, and take their steps in turn.
    """

    def wrong_tokens(*arguments: object) -> dict[int, float]:
        probabilities = likely_tokens(*arguments).values()  # type: ignore[arg-type]
        return dict(enumerate(probabilities, start=3))  # special tokens, which no chat's answer has

    with (
        load(args, draft=download(SMOLLM2_135M)) as drafting,
        load(args, draft="none") as alone,
        patch.object(proposers, "likely_tokens", wrong_tokens),
        patch.object(speculator, "look_up", lambda *_: {}),
    ):
        streams = [
            model.stream_chat(conversation(CHATS[0]), max_tokens=args.tokens, temperature=0)
            for model in (drafting, alone)
        ]
        is_same = [one.id == other.id for one, other in zip(*streams, strict=True)]
        drafted, undrafted = (stream.summary().stats for stream in streams)
    print(
        f"A draft that is always wrong: {drafted.decode_tokens_per_s / undrafted.decode_tokens_per_s:.0%} of the speed "
        f"without one, {drafted.bytes_read / undrafted.bytes_read:.1%} of the reads, "
        f"and {'the same' if all(is_same) else 'OTHER'} tokens."
    )


def main() -> None:
    trials = {trial.__name__: trial for trial in (chats, lookup, wrong)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=trials, default=list(trials))
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    parser.add_argument("--first", type=int, default=0, help="the number of the first chat")
    parser.add_argument("--chats", type=int, default=len(CHATS), help="how many to run")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--work", type=Path, default=CONVERTED_MODELS, help="for llama.cpp's copy of the model")
    parser.add_argument("--peer-python", help="a Python with another build of llama.cpp")
    parser.add_argument("--no-peer", action="store_true", help="leave llama.cpp out")
    args = parser.parse_args()
    for name in args.only:
        trials[name](args)


if __name__ == "__main__":
    main()
