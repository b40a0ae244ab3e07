"""Measures the time to the first token with an empty prompt cache, and again after a restart. Compares the logits.

Each run is a new process, and the cache is a temporary folder. Loading the model is timed apart.
"""

import argparse
import hashlib
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.config import EngineConfig
from tightfit.engine.engine import Engine
from tightfit.engine.loader import create_planner, open_hardware
from tightfit.engine.task import PrefillTask
from tightfit.platform.folders import temporary_directory
from tightfit.runtime.prompt_cache.store import default_folder, list_prompts
from tightfit.runtime.request import Request
from tightfit.sizes import format_size
from tightfit.text import sample_text


class FirstToken(NamedTuple):
    """What one process measured."""

    load_seconds: float
    seconds: float
    cached_tokens: int
    logits_digest: str


def first_token(config: EngineConfig, tokens: int) -> FirstToken:
    """Loads the model, and computes the logits after `tokens` tokens of English prose."""
    digests = []

    def record(logits: NDArray[np.float32], *_: object) -> int:
        digests.append(hashlib.sha256(logits.tobytes()).hexdigest())
        return int(logits.argmax())

    with open_hardware(config, whole_process=False) as hardware:
        planner = create_planner(config, hardware)
        ids: list[int] = []
        pieces = sample_text.pieces()
        while len(ids) < tokens:
            ids += planner.prompts.require_tokenizer().encode_ordinary(next(pieces))
        request = Request(
            ids[:tokens], max_tokens=1, select_token=record, use_prefix_cache=True, snapshot_lengths={tokens - 1}
        )

        began = time.perf_counter()
        with closing(Engine(planner, planner.plan())) as engine:
            loaded = time.perf_counter()
            engine.run(PrefillTask(request))
            seconds = time.perf_counter() - loaded
    return FirstToken(loaded - began, seconds, request.cached_tokens, digests[0])


def in_new_process(config: EngineConfig, tokens: int) -> FirstToken:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(first_token, config, tokens).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--tokens", type=int, default=4000, help="the prompt's length")
    parser.add_argument("--memory", help="the budget")
    parser.add_argument("--kv", help="the KV cache's codec")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    config = EngineConfig(model=args.model, memory=args.memory, kv=args.kv, threads=args.threads, prompt_cache="100GB")

    from huggingface_hub import constants

    os.environ["HF_HOME"] = constants.HF_HOME  # so that the models stay where they are
    with temporary_directory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        cold = in_new_process(config, args.tokens)
        warm = in_new_process(config, args.tokens)
        stored_bytes = sum(model.bytes for model in list_prompts(default_folder()))

    print("| Run | Load | First token | Cached tokens |\n|---|--:|--:|--:|")
    for label, run in (("Cold", cold), ("After a restart", warm)):
        print(f"| {label} | {run.load_seconds:.2f} s | {run.seconds:.2f} s | {run.cached_tokens:,} |")
    print(f"\n{cold.seconds / warm.seconds:.1f} times sooner, from {format_size(stored_bytes)} on disk.")
    if cold.logits_digest != warm.logits_digest:
        raise SystemExit("The logits differ.")
    print("The logits are bit-identical.")


if __name__ == "__main__":
    main()
