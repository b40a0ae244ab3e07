"""The Python interface."""

import os
from contextlib import ExitStack

from tightfit.api.blueprint import Blueprint
from tightfit.api.model import Model
from tightfit.api.stream import Completion, Stats, Stream, Token
from tightfit.cluster.connect import connect
from tightfit.kv.options import KVOptions
from tightfit.memory.budget import Budget
from tightfit.ops import open_gpu
from tightfit.progress import no_progress

__all__ = ["Completion", "Model", "Stats", "Stream", "Token", "load"]


def load(
    path_or_repo: str | os.PathLike[str],
    *,
    memory: int | str | None = None,
    context: int | None = None,
    threads: int | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    disk: int | str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    kv: str | None = None,
    kv_limit: int | None = None,
    kv_policy: str | None = None,
    kv_window: int | None = None,
    kv_bands: int | None = None,
    cluster: str | None = None,
    draft: str | os.PathLike[str] | None = None,
    device: str | None = None,
    gpu_memory: int | str | None = None,
) -> Model:
    """Opens a checkpoint, from a folder or the Hub.

    `memory` bounds how much the process grows from here on: bytes, or a size such as "1GB". The default is 80% of
    what is available. `context` is the most tokens in a prompt and its answer; by default the budget decides.
    With `disk`, a Hub model is not downloaded: what is used of it is fetched, into a cache of at most that size.
    `adapter` is the folder or Hub id of a LoRA in PEFT's format. `kv` names a codec for the KV cache, such as
    "affine4", and `kv_limit` holds the cache to so many tokens, however long the text. `cluster` runs the layers
    elsewhere: it is a head's address, the URL of a relay's first node, or "local:3". `draft` is a small model with the
    same vocabulary, or "lookup", whose guesses make decoding faster and change no token. `device` is "cuda",
    "cuda:N" or "mps" for a GPU, of whose memory at most `gpu_memory` is used.
    """
    budget = Budget(memory, whole_process=False)
    cache = KVOptions.parse(kv, kv_limit, kv_policy, kv_window, kv_bands)
    gpu = open_gpu(device, gpu_memory, cluster)
    with ExitStack() as owned:
        cluster_client = owned.enter_context(connect(cluster, memory, disk, threads))
        naming = path_or_repo, budget, threads, revision, subfolder
        blueprint = Blueprint(
            *naming, context, disk, adapter, cache, no_progress, cluster_client=cluster_client, draft=draft, gpu=gpu
        )
        return Model(blueprint, blueprint.plan(blueprint.context()), owned)
