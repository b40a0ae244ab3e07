"""`tightfit plan`: prints how a memory budget would be spent and the speed to expect, without loading weights."""

from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer
from typer import Option

from tightfit.cli.options import Flags, Json
from tightfit.config import EngineConfig
from tightfit.sizes import MB, format_size

if TYPE_CHECKING:
    from tightfit.engine.plan_report import PlanReport
    from tightfit.engine.speed_estimate import SpeedEstimate

_PRISM_READS = "Sarvam Prism only decides. A batch of questions shares one read of the weights that are not resident."


class _ResidentBudgets(NamedTuple):
    """The budgets in which nothing streams: in a short chat, and until the context is full. They are JSON keys."""

    resident_budget_bytes: int | None
    full_context_budget_bytes: int | None


def plan(
    cli_context: typer.Context,
    config: Annotated[EngineConfig, Flags()],
    command: Annotated[
        str,
        Option(
            "--for",
            metavar="COMMAND",
            help="Plan for run, serve, batch, decide, eval, quantize, bench or stage. Add its own arguments.",
        ),
    ] = "run",
    workers: Annotated[
        str | None,
        Option(
            metavar="16x48GB",
            help="Plan for simulated workers of this number and size, or for a list such as 8GB,16GB.",
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Show how a budget would be spent, and how fast that will be. No weights are loaded."""
    from dataclasses import asdict, replace
    from json import dumps

    from tightfit.cli import command_budget
    from tightfit.engine.loader import Hardware, create_planner
    from tightfit.engine.plan_report import build_plan_report, plan_to_report
    from tightfit.engine.resident_budget import find_resident_budget, with_highlighting
    from tightfit.engine.speed_estimate import estimate_speed
    from tightfit.jobs.decide.decider_factory import reserve_for_decision_head
    from tightfit.ops import open_gpu

    command = command_budget.check_command(cli_context, command)
    budget = command_budget.planned_budget(config.memory)
    if command not in ("run", "serve"):
        command_budget.print_minimum(cli_context, command, budget, as_json=json)
        return
    is_serving = command == "serve"
    limits = command_budget.server_limits(cli_context)
    model = str(config.model)
    guest = command_budget.server_guest(cli_context, budget)

    gpu = open_gpu(config.device, config.gpu_memory, workers or config.cluster, whole_process=True)
    if workers is not None or config.cluster is not None:
        from tightfit.cli.cluster_plan import connect_or_simulate, print_placement

        with connect_or_simulate(config, workers) as cluster_client:
            hardware = Hardware(budget, cluster_client=cluster_client)
            planner = reserve_for_decision_head(create_planner(config, hardware, guest=guest))
            print_placement(model, limits.applied_to(planner) if is_serving else planner, as_json=json)
        return

    planner = reserve_for_decision_head(create_planner(config, Hardware(budget, gpu=gpu), guest=guest))
    command_planner = limits.applied_to(planner) if is_serving else planner
    summary = build_plan_report(command_planner)
    speed = estimate_speed(command_planner, plan_to_report(command_planner))
    if is_serving:
        summary = replace(summary, minimum_bytes=limits.minimum_bytes(planner))
    reserves = limits.applied_to if is_serving else with_highlighting
    resident = _ResidentBudgets(
        resident_budget_bytes=find_resident_budget(planner, reserves=reserves),
        full_context_budget_bytes=find_resident_budget(planner, tokens=summary.context, reserves=reserves),
    )
    if json:
        print(dumps(asdict(summary) | speed._asdict() | resident._asdict()))
        return

    print(_describe_weights(model, summary))
    print(_describe_fit(summary, is_explicit_budget=budget.is_explicit))
    print(f"\n{_format_memory_table(summary)}\n")
    is_prism = planner.spec.is_prism
    generates = not is_prism and not planner.spec.decoder.is_encoder
    print(_PRISM_READS if is_prism else _describe_reads(summary))
    if summary.remote_bytes:
        print(_describe_fetching(summary))
    if command_planner.guest:
        share = format_size(command_planner.guest.budget.bytes)
        print(f"The embedding model takes {share} of what is listed for Python and libraries.")
    if not summary.gpu and generates:
        print(_describe_speed(summary, speed))
    if resident.resident_budget_bytes:
        print(_describe_resident_budgets(summary, resident))
    print(_describe_minimum(summary))
    if not is_serving:
        serving_mb = limits.minimum_bytes(planner) // MB
        use = "`run`" if generates else "`tightfit.load`"
        print(f"That is for {use}, and `serve` needs {serving_mb}MB. --for plans for it, or for another command.")


def _describe_weights(model: str, summary: "PlanReport") -> str:
    """Returns the size of the weights and, for GGUF, the share of each type that has at least 1%."""
    text = f"{model} has {format_size(summary.weight_bytes)} of weights"
    if not summary.gguf_types:
        return f"{text}."
    total_bytes = sum(summary.gguf_types.values())
    shares = {name: size / total_bytes for name, size in summary.gguf_types.items()}
    listed = ", ".join(f"{share:.0%} {name}" for name, share in shares.items() if share >= 0.01)
    return f"{text}: {listed}."


def _describe_fit(summary: "PlanReport", *, is_explicit_budget: bool) -> str:
    from tightfit.memory.budget import DEFAULT_SHARE

    budget = format_size(summary.budget_bytes)
    if not is_explicit_budget:
        budget += f" ({DEFAULT_SHARE:.0%} of the available memory)"
    if summary.gpu:
        budget = f"{format_size(summary.gpu.budget_bytes)} of {summary.gpu.name}, and {budget}"
    if not summary.fits:
        return f"It cannot run in {budget}. At the smallest budget:"
    if summary.gpu and summary.gpu.copy_bytes_per_token and not summary.read_bytes_per_token:
        return f"In {budget}, it runs with some of its weights streamed from memory to the GPU:"
    if not summary.read_bytes_per_token:
        return f"In {budget}, it runs with all its weights in memory:"
    if summary.experts and not summary.streamed_bytes:
        return f"In {budget}, it runs, but not all its experts fit. The others are read from disk when needed:"
    return f"In {budget}, it runs, but not all its weights fit. The rest stream from disk, which is slower:"


def _format_memory_table(summary: "PlanReport") -> str:
    """Returns the parts of the budget. With a GPU, there is one table for it and another for the host's memory."""
    arena_rows = [("Resident weights", summary.resident_bytes, "")]
    if summary.experts:
        cached_experts = f"{summary.cached_experts:,} of {summary.experts:,} experts"
        arena_rows.append(("Expert cache", summary.expert_cache_bytes, cached_experts))
    context = f"a context of {summary.context:,} tokens"
    arena_rows.append(
        ("KV cache", summary.kv_bytes, context if summary.gpu else f"in a short chat; it grows to {context}")
    )
    if summary.spare_bytes >= MB:
        arena_rows.append(("Spare", summary.spare_bytes, "for longer texts"))
    arena_rows.append(("Buffers", summary.buffer_bytes, f"prompts run {summary.chunk_tokens:,} tokens at a time"))
    if summary.draft_bytes:
        arena_rows.append(("Draft", summary.draft_bytes, ""))

    gpu = summary.gpu
    backend = "with torch" if gpu else f"threads: {summary.threads}, kernels: {summary.instruction_set}"
    process_rows = [("Python, libraries", summary.overhead_bytes, backend), ("Peak, at most", summary.peak_bytes, "")]
    if not gpu:
        return _format_rows(arena_rows + process_rows)

    gpu_rows = [*arena_rows, ("Driver, torch", gpu.overhead_bytes, ""), ("Peak, at most", gpu.peak_bytes, "")]
    host_rows = [
        ("Weights", gpu.host_weight_bytes, "that the GPU has no room for"),
        ("Buffers", gpu.host_buffer_bytes, ""),
        *process_rows,
    ]
    return f"On the GPU:\n{_format_rows(gpu_rows)}\n\nIn memory:\n{_format_rows(host_rows)}"


def _format_rows(rows: list[tuple[str, int, str]]) -> str:
    return "\n".join(f"  {name:<18}{format_size(size):>8}   {remark}".rstrip() for name, size, remark in rows)


def _describe_reads(summary: "PlanReport") -> str:
    """Returns the lines that say what each token copies to the GPU and reads from disk."""
    lines = []
    copied_bytes = summary.gpu.copy_bytes_per_token if summary.gpu else 0
    if copied_bytes:
        lines.append(f"Each token copies about {format_size(copied_bytes)} to the GPU.")

    streamed_bytes = 0 if summary.gpu else summary.streamed_bytes
    missed_bytes = summary.read_bytes_per_token - streamed_bytes
    reads = []
    if streamed_bytes:
        reads.append(f"{format_size(streamed_bytes)} of streamed weights")
    if missed_bytes:
        reads.append(f"about {format_size(missed_bytes)} of {'weights' if summary.gpu else 'experts'}")
    if reads:
        lines.append(f"Each token reads {' and '.join(reads)} from disk.")
    elif copied_bytes:
        lines.append("Nothing is read from disk twice.")
    else:
        lines.append("Nothing is streamed.")

    if summary.streams_from_tokens:
        outcome = "more of them are read" if reads else "they begin to stream"
        lines.append(f"From {summary.streams_from_tokens:,} tokens on, the KV cache displaces weights, and {outcome}.")
    if summary.spills_from_tokens:
        spilled = format_size(summary.kv_spilled_bytes)
        lines.append(f"From {summary.spills_from_tokens:,} tokens on, the KV cache spills to disk, up to {spilled}.")
    return "\n".join(lines)


def _describe_fetching(summary: "PlanReport") -> str:
    """Returns what a model on the Hub would download: all of it, or with `--disk` a part for each token."""
    cold = format_size(summary.cold_fetch_bytes_per_token)
    if summary.disk_bytes is None:
        download = f"The first run downloads {format_size(summary.remote_bytes)}"
        if not summary.fits_disk:
            download += ", which the disk has no room for"
        return f"{download}. With --disk, a cold token would fetch about {cold}."

    warm_bytes = summary.warm_fetch_bytes_per_token
    warm = f"about {format_size(warm_bytes)}" if warm_bytes else "nothing"
    disk = format_size(summary.disk_bytes)
    text = f"With --disk {disk}, a cold token fetches about {cold} from the Hub, and a warm one {warm}."
    if not summary.fits_disk:
        text += " But the disk has no room for that cache."
    return text


def _describe_speed(summary: "PlanReport", speed: "SpeedEstimate") -> str:
    """Returns the speed to expect, what limits it, and what would help."""
    from tightfit.memory.cost_model import ASSUMED_BANDWIDTH

    assert speed.tokens_per_s and speed.memory_bytes_per_s
    rate = f"{speed.tokens_per_s:,.0f}" if speed.tokens_per_s >= 10 else f"{speed.tokens_per_s:.2g}"
    estimate = f"Expect about {rate} tokens a second"
    if summary.draft_bytes:
        estimate += " without the draft"
    if speed.limited_by == "memory":
        bandwidth = format_size(speed.memory_bytes_per_s)
        return f"{estimate}. The limit is the speed of the CPU and its RAM: {bandwidth}/s of these weights."
    disk = format_size(speed.disk_bytes_per_s or ASSUMED_BANDWIDTH.disk_bytes_per_s)
    verb = "reads" if speed.disk_bytes_per_s else "is assumed to read"
    remedy = "More --memory or smaller weights" if summary.experts else "More --memory, smaller weights or --draft"
    return f"{estimate}. The limit is the speed of the disk, which {verb} {disk}/s. {remedy} would help."


def _describe_resident_budgets(summary: "PlanReport", budgets: _ResidentBudgets) -> str:
    from tightfit.memory.plan import SHORT_CHAT_TOKENS

    short_bytes, full_bytes = budgets
    assert short_bytes
    text = f"From --memory {short_bytes // MB}MB on, nothing streams"
    if summary.gpu:
        return f"{text} from disk."
    if short_bytes == full_bytes:
        return f"{text}."
    text += f" in a chat of up to {SHORT_CHAT_TOKENS} tokens."
    if full_bytes:
        text += f" For all {summary.context:,} tokens, that takes {full_bytes // MB}MB."
    return text


def _describe_minimum(summary: "PlanReport") -> str:
    flags = f"--memory {summary.minimum_bytes // MB}MB"
    if summary.gpu:
        flags += f" --gpu-memory {summary.gpu.minimum_bytes // MB}MB"
    if summary.minimum_context == summary.context:
        return f"The smallest budget is {flags}."
    return f"The smallest budget is {flags}, with --context {summary.minimum_context}."
