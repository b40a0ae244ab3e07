"""`tightfit run`."""

from contextlib import ExitStack
from typing import Annotated

from typer import Argument, Option

from tightfit.cli.options import (
    Adapter,
    Cluster,
    Context,
    Device,
    Disk,
    Draft,
    GpuMemory,
    Json,
    Kv,
    KvBands,
    KvLimit,
    KvPolicy,
    KvWindow,
    Memory,
    ModelName,
    Revision,
    Subfolder,
    Threads,
)
from tightfit.cli.progress import progress_bar


def run(
    model: ModelName,
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="It follows any text on standard input. Without either, chat.")
    ] = None,
    memory: Memory = None,
    device: Device = None,
    gpu_memory: GpuMemory = None,
    disk: Disk = None,
    context: Context = None,
    max_tokens: Annotated[int | None, Option(metavar="N", help="End the answer after this many tokens.")] = None,
    temperature: Annotated[
        float | None, Option(metavar="T", help="0 always takes the likeliest token.  [default: the model's, or 0.7]")
    ] = None,
    top_k: Annotated[int | None, Option(metavar="K", help="Sample from the K likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, Option(metavar="P", help="Sample from the likeliest tokens that add up to P.")
    ] = None,
    min_p: Annotated[float | None, Option(metavar="P", help="Skip tokens under P times as likely as the best.")] = None,
    repetition_penalty: Annotated[
        float | None, Option(metavar="R", help="Above 1, tokens seen before are less likely.")
    ] = None,
    presence_penalty: Annotated[
        float | None, Option(metavar="P", help="Taken off the logit of each token that the answer has.")
    ] = None,
    frequency_penalty: Annotated[
        float | None, Option(metavar="P", help="Likewise, for each time that the answer has it.")
    ] = None,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End the answer at this text. May be repeated.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="The same seed gives the same answer.")] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the model's end token.")] = False,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, without the chat template.")] = False,
    kv: Kv = None,
    kv_limit: KvLimit = None,
    kv_policy: KvPolicy = None,
    kv_window: KvWindow = None,
    kv_bands: KvBands = None,
    adapter: Adapter = None,
    draft: Draft = None,
    cluster: Cluster = None,
    json: Json = False,
    threads: Threads = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
) -> None:
    """Answer a prompt, or chat."""
    from tightfit.api.blueprint import Blueprint
    from tightfit.api.model import Options
    from tightfit.cli.chat import Talk
    from tightfit.cli.prompt_input import reading_prompt
    from tightfit.cluster.connect import connect
    from tightfit.kv.options import KVOptions
    from tightfit.memory.budget import Budget
    from tightfit.ops import open_gpu

    options = Options(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        stop=stop or None,
        seed=seed,
        ignore_eos=ignore_eos,
    )
    cache = KVOptions.parse(kv, kv_limit, kv_policy, kv_window, kv_bands)
    talk = Talk(options, system=system, raw=raw, as_json=json, plain_cache=cache == KVOptions())
    budget = Budget(memory, whole_process=True)
    with ExitStack() as stack:
        prompt = stack.enter_context(reading_prompt(prompt))
        gpu = open_gpu(device, gpu_memory, cluster, whole_process=True)
        cluster_client = stack.enter_context(connect(cluster, memory, disk, threads))
        naming = model, budget, threads, revision, subfolder
        blueprint = Blueprint(
            *naming, context, disk, adapter, cache, progress_bar, cluster_client=cluster_client, draft=draft, gpu=gpu
        )
        blueprint.require_head()
        if prompt is None:
            talk.converse(blueprint)
        else:
            talk.answer(blueprint, prompt)
