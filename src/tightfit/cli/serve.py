"""`tightfit serve`."""

import os
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tightfit.cli.options import (
    Adapter,
    Cluster,
    Context,
    Device,
    Disk,
    Draft,
    GpuMemory,
    Host,
    Kv,
    KvBands,
    KvLimit,
    KvPolicy,
    KvWindow,
    Memory,
    ModelName,
    NoApiKey,
    Port,
    Revision,
    Subfolder,
    Threads,
)
from tightfit.cli.progress import logger, progress_bar
from tightfit.errors import TightfitError
from tightfit.sizes import format_size

if TYPE_CHECKING:
    from tightfit.api.service import Service


def serve(
    model: ModelName,
    memory: Memory = None,
    device: Device = None,
    gpu_memory: GpuMemory = None,
    disk: Disk = None,
    context: Context = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    api_key: Annotated[
        list[str] | None,
        Option(
            metavar="KEY",
            envvar="TIGHTFIT_API_KEY",
            help="What clients must send. May be repeated: clients with different keys share no cached prompt.",
        ),
    ] = None,
    no_api_key: NoApiKey = False,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="Let pages from this origin call the API. May be repeated.")
    ] = None,
    ui: Annotated[bool, Option("--ui", help="Serve a web console too.")] = False,
    name: Annotated[str | None, Option(metavar="TEXT", help="The model's name in the API.  [default: MODEL]")] = None,
    parallel: Annotated[int, Option(metavar="N", help="The most answers in one batch.")] = 16,
    queue: Annotated[int, Option(metavar="N", help="How many more may wait. The next gets a 429.")] = 64,
    kv: Kv = None,
    kv_limit: KvLimit = None,
    kv_policy: KvPolicy = None,
    kv_window: KvWindow = None,
    kv_bands: KvBands = None,
    adapter: Adapter = None,
    draft: Draft = None,
    cluster: Cluster = None,
    threads: Threads = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
) -> None:
    """Serve the OpenAI API, to many clients at once."""
    from tightfit.api.blueprint import Blueprint
    from tightfit.cluster.connect import connect
    from tightfit.kv.options import KVOptions
    from tightfit.memory.budget import Budget
    from tightfit.memory.cost_model import read_bytes_per_token
    from tightfit.ops import PAGE_TOKENS, open_gpu
    from tightfit.server import startup as server

    if not api_key and os.environ.get("TIGHTFIT_API_KEY", "").isspace():  # which would be read as a list of none
        raise TightfitError("TIGHTFIT_API_KEY has only spaces. Set it to a key, or unset it.")
    access = server.Access(host, port, api_key or [], no_api_key, allow_origin or [])
    limits, cache = (
        server.ServerLimits(parallel, queue, ui),
        KVOptions.parse(kv, kv_limit, kv_policy, kv_window, kv_bands),
    )
    budget = Budget(memory, whole_process=True)
    log = logger()

    def announce(service: "Service", url: str) -> None:
        plan = service.plan
        shared = "" if blueprint.kv.limit else f", which share {plan.capacity.pages * PAGE_TOKENS:,} tokens of KV cache"
        log.info("%s in %s, with a context of %s tokens.", service.name, format_size(budget.bytes), f"{plan.context:,}")
        log.info("Answers at once: up to %d%s.", plan.capacity.running, shared)
        if not cluster and (read := read_bytes_per_token(blueprint.weight_map, plan)):
            log.info("The weights do not all fit: a step reads about %s from disk.", format_size(read))
        if ui:
            login = " (any user name, with a key as its password)" if access.keys else ""
            log.info("The console is at %s%s", url, login)
        log.info("The OpenAI API is at %s/v1", url)

    gpu = open_gpu(device, gpu_memory, cluster, whole_process=True)
    with connect(cluster, memory, disk, threads) as cluster_client:
        naming = model, budget, threads, revision, subfolder
        blueprint = Blueprint(
            *naming, context, disk, adapter, cache, progress_bar, cluster_client=cluster_client, draft=draft, gpu=gpu
        )
        server.serve(name or model, blueprint, access, limits, announce)
