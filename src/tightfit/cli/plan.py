"""`tightfit plan`."""

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from tightfit.cli.options import Flags, Json
from tightfit.config import EngineConfig
from tightfit.sizes import MB, format_size

if TYPE_CHECKING:
    from tightfit.engine.plan_report import Report
    from tightfit.engine.speed_estimate import Forecast


def plan(
    invocation: typer.Context,
    config: Annotated[EngineConfig, Flags()],
    command: Annotated[
        str,
        Option(
            "--for",
            metavar="COMMAND",
            help="run, serve, decide, eval, quantize, bench or stage. Add that command's own arguments.",
        ),
    ] = "run",
    workers: Annotated[
        str | None,
        Option(metavar="16x48GB", help="Place the layers on such workers, on paper. Or list them: 8GB,16GB."),
    ] = None,
    json: Json = False,
) -> None:
    """Show how a budget would be spent, and how fast that will be. Loads no weights."""
    from dataclasses import asdict, replace
    from json import dumps

    from tightfit.cli import plan_for
    from tightfit.engine.loader import Hardware, create_planner
    from tightfit.engine.plan_report import report, shown_plan
    from tightfit.engine.speed_estimate import forecast
    from tightfit.jobs.decide.choice import reserve_for_decision_head
    from tightfit.memory.budget import DEFAULT_SHARE
    from tightfit.ops import open_gpu

    command = plan_for.checked_command(invocation, command)
    budget = plan_for.planned_budget(config.memory)
    if command not in ("run", "serve"):
        plan_for.show_minimum(invocation, command, budget, as_json=json)
        return
    serving = command == "serve"
    limits = plan_for.server_limits(invocation)
    model = str(config.model)

    gpu = open_gpu(config.device, config.gpu_memory, workers or config.cluster, whole_process=True)
    if workers is not None or config.cluster is not None:
        from tightfit.cli.placement import connect_or_simulate, show

        with connect_or_simulate(config, workers) as cluster_client:
            planner = reserve_for_decision_head(create_planner(config, Hardware(budget, cluster_client=cluster_client)))
            show(model, limits.applied_to(planner) if serving else planner, json)
        return
    planner = reserve_for_decision_head(create_planner(config, Hardware(budget, gpu=gpu)))
    planned = limits.applied_to(planner) if serving else planner
    found = report(planned)
    speed = forecast(planned, shown_plan(planned))
    if serving:
        found = replace(found, minimum_bytes=limits.minimum(planner))
    if json:
        print(dumps(asdict(found) | speed._asdict()))
        return

    size = format_size(found.budget_bytes)
    size += "" if budget.is_explicit else f" ({DEFAULT_SHARE:.0%} of the available memory)"
    print(f"{model} has {format_size(found.weight_bytes)} of weights.")
    size = f"{format_size(on_gpu.budget_bytes)} of {on_gpu.name}, and {size}" if (on_gpu := found.gpu) else size
    print(f"It fits in {size}:" if found.fits else f"It does not fit in {size}. At the smallest budget:")
    print(f"\n{_table(found)}\n")
    if on_gpu and on_gpu.copy_bytes_per_token:
        print(f"Each token copies about {format_size(on_gpu.copy_bytes_per_token)} to the GPU.")
    streamed = 0 if on_gpu else found.streamed_bytes
    reads = [f"{format_size(streamed)} of streamed weights"] * bool(streamed)
    if missed := found.read_bytes_per_token - streamed:
        reads.append(f"about {format_size(missed)} of {'weights' if on_gpu else 'experts'}")
    nothing = "Nothing is read from disk twice." if on_gpu and on_gpu.copy_bytes_per_token else "Nothing is streamed."
    print(f"Each token reads {' and '.join(reads)} from disk." if reads else nothing)
    if found.kv_spilled_bytes:
        print(f"{format_size(found.kv_spilled_bytes)} of a full KV cache is on disk, and is read for each token too.")
    if found.remote_bytes:
        print(_fetching(found))
    if not on_gpu:
        print(_expecting(found, speed))
    least = f"--memory {found.minimum_bytes // MB}MB" + (
        f" --gpu-memory {on_gpu.minimum_bytes // MB}MB" if on_gpu else ""
    )
    print(f"The smallest budget is {least}, with --context {found.minimum_context}.")
    if not serving:
        needed = limits.minimum(planner) // MB
        print(f"That is for `run`, and `serve` needs {needed}MB. --for plans for it, or for another command.")


def _table(found: "Report") -> str:
    gpu = found.gpu
    arena = [
        ("Resident weights", found.resident_bytes, ""),
        ("Expert cache", found.expert_cache_bytes, f"{found.cached_experts:,} of {found.experts:,} experts"),
        ("KV cache", found.kv_bytes, f"a context of {found.context:,} tokens"),
        ("Buffers", found.buffer_bytes, f"prompts run {found.chunk_tokens:,} tokens at a time"),
        ("Draft", found.draft_bytes, ""),
    ]
    kernels = "with torch" if gpu else f"threads: {found.threads}, kernels: {found.instruction_set}"
    process = [("Python, libraries", found.overhead_bytes, kernels), ("Peak, at most", found.peak_bytes, "")]

    def lines(*rows: tuple[str, int, str]) -> str:
        shown = (row for row in rows if {"Expert cache": found.experts, "Draft": row[1]}.get(row[0], True))
        return "\n".join(f"  {name:<18}{format_size(size):>8}   {remark}".rstrip() for name, size, remark in shown)

    if not gpu:
        return lines(*arena, *process)
    on_gpu = lines(*arena, ("Driver, torch", gpu.overhead_bytes, ""), ("Peak, at most", gpu.peak_bytes, ""))
    kept = ("Weights", gpu.host_weight_bytes, "that the GPU has no room for"), ("Buffers", gpu.host_buffer_bytes, "")
    return f"On the GPU:\n{on_gpu}\n\nIn memory:\n{lines(*kept, *process)}"


def _expecting(found: "Report", speed: "Forecast") -> str:
    from tightfit.memory.cost_model import ASSUMED_BANDWIDTH

    assert speed.tokens_per_s and speed.memory_bytes_per_s
    rate = f"{speed.tokens_per_s:,.0f}" if speed.tokens_per_s >= 10 else f"{speed.tokens_per_s:.2g}"
    lead = f"Expect about {rate} tokens a second{' without the draft' * bool(found.draft_bytes)}"
    if speed.limited_by == "memory":
        return f"{lead}. The limit is memory, which gives {format_size(speed.memory_bytes_per_s)}/s of weights."
    disk = format_size(speed.disk_bytes_per_s or ASSUMED_BANDWIDTH.disk)
    verb = "reads" if speed.disk_bytes_per_s else "is assumed to read"
    helps = "More --memory or a quantized model" if found.experts else "More --memory, a quantized model or --draft"
    return f"{lead}. The limit is the disk, which {verb} {disk}/s. {helps} would help."


def _fetching(found: "Report") -> str:
    cold, warm = map(format_size, (found.cold_fetch_bytes_per_token, found.warm_fetch_bytes_per_token))
    if found.disk_bytes is None:
        download = f"The first run downloads {format_size(found.remote_bytes)}"
        download += "." if found.fits_disk else ", which the disk has no room for."
        return f"{download} With --disk, a cold token would fetch about {cold}."
    cap, later = format_size(found.disk_bytes), f"about {warm}" if found.warm_fetch_bytes_per_token else "nothing"
    fetches = f"With --disk {cap}, a cold token fetches about {cold} from the Hub, and a warm one {later}."
    return fetches if found.fits_disk else f"{fetches} But the disk has no room for that cache."
