"""Runs tiny models on a GPU, or on the CPU standing in for one."""

import numpy as np
import tiny
import torch

from tightfit import ops
from tightfit.runtime.batch import Batch, Segment

CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "stand-in"
TOKENS = tiny.ids(150)


def on_gpu(folder, room=None, memory="8GB", **options):
    """`room` is for the arena."""
    gpu = ops.open_gpu(DEVICE, None)
    return tiny.planner(folder, memory, gpu=gpu._replace(requested_bytes=room and gpu.overhead + room), **options)


def logits(stage, ids=TOKENS, sampled=24):
    """Of a prompt, in as many chunks as it takes, and then of sampled tokens."""
    prompt, found = len(ids) - sampled, []
    starts = [*range(0, prompt, stage.chunk_tokens), *range(prompt, len(ids))]
    for start, end in zip(starts, [*starts[1:], len(ids)], strict=True):
        batch = Batch([Segment(0, start, end - start)], [start >= prompt] * (end - start), ids[start:end])
        batch.logits_for = range(end - start)
        found.append(stage.submit(batch).logits)
    stage.free(0)
    return np.concatenate(found)


def peak_bytes(profile):
    """The most that torch's tensors held at once while its profiler ran."""
    events = (each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]")
    return np.cumsum([each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]).max()
