"""`tightfit decide`."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tightfit.cli.options import (
    Adapter,
    Cluster,
    Device,
    Disk,
    GpuMemory,
    Json,
    Memory,
    ModelName,
    Revision,
    Subfolder,
    Threads,
)
from tightfit.cli.progress import progress_bar
from tightfit.cli.tables import table
from tightfit.errors import BudgetError, TightfitError
from tightfit.sizes import MB

if TYPE_CHECKING:
    from tightfit.api.blueprint import Blueprint
    from tightfit.jobs.decide.job import DecidingModel
    from tightfit.jobs.decide.summary import Summary

_LEFT_BEHIND = 16 * MB  # by the model that has run, such as its threads' buffers and its connections
_LABELLED = {"labelled": "{:,}", "accuracy": "{:.1%}", "brier": "{:.3f}", "calibration_error": "{:.3f}"}
_COMPARED = {"compared": "{:,}", "agreement": "{:.1%}", "distance": "{:.4f}"}


def decide(
    model: ModelName,
    records: Annotated[Path, Argument(metavar="RECORDS", help="JSONL, a record on each line, or CSV or TSV.")],
    out: Annotated[Path, Option(metavar="FILE", help="A row for each record: JSONL, or CSV if it is a .csv.")],
    questions: Annotated[
        Path | None, Option(metavar="FILE", help="JSON: the questions for records that have none of their own.")
    ] = None,
    text_column: Annotated[
        list[str] | None,
        Option(
            metavar="NAME", help="A column or key that the model sees. Repeat it for several.  [default: the only one]"
        ),
    ] = None,
    id_column: Annotated[
        str | None, Option(metavar="NAME", help="The column or key that identifies a record.  [default: id]")
    ] = None,
    logits: Annotated[bool, Option("--logits", help="Also write each option's logit.")] = False,
    against: Annotated[
        str | None, Option(metavar="REFERENCE", help="A model to compare with, or an earlier output file.")
    ] = None,
    memory: Memory = None,
    device: Device = None,
    gpu_memory: GpuMemory = None,
    disk: Disk = None,
    context: Annotated[
        int | None,
        Option(metavar="TOKENS", help="The most tokens in a state with a question.  [default: chosen from the budget]"),
    ] = None,
    adapter: Adapter = None,
    cluster: Cluster = None,
    json: Json = False,
    threads: Threads = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
) -> None:
    """Answer typed questions about many records. A stopped job resumes when it is run again."""
    from dataclasses import asdict
    from json import dumps

    from tightfit.api.blueprint import Blueprint
    from tightfit.cluster.connect import connect
    from tightfit.jobs.decide.columns import Columns
    from tightfit.jobs.decide.job import DecideJob
    from tightfit.memory.budget import Budget
    from tightfit.ops import open_gpu

    budget = Budget(memory, whole_process=True)
    earlier = Path(against) if against and (os.path.isfile(against) or against.endswith((".jsonl", ".csv"))) else None
    job = DecideJob(records, questions, out, logits, earlier, Columns(text=text_column or (), id=id_column))
    gpu = open_gpu(device, gpu_memory, cluster, whole_process=True)
    with connect(cluster, memory, disk, threads) as cluster_client:
        shared: dict[str, Any] = {
            "context": context,
            "disk": disk,
            "logits": False,
            "peers": cluster_client,
            "card": gpu,
        }
        blueprints = [Blueprint(model, budget, threads, revision, subfolder, adapter=adapter, **shared)]
        if against is not None and not earlier:
            blueprints.append(Blueprint(against, budget, threads, **shared))
        try:
            summary = job.run(_subjects(blueprints, job.reserved), context, progress_bar, _tell)
        except (KeyboardInterrupt, SystemExit):
            _tell("Stopped. Run the same command to go on.")
            raise
    print(dumps(asdict(summary)) if json else _report(summary, out), flush=True)
    if errors := summary.errors:
        raise TightfitError(f"{errors.count:,} of {summary.records:,} records have error rows. {errors.first[0]}")


def _subjects(blueprints: Sequence["Blueprint"], reserved: int) -> list["DecidingModel"]:
    """The models run in turn, each with the other's tokenizer and tables still in memory."""
    from tightfit.jobs.decide.job import DecidingModel

    overhead = reserved + max(each.overhead for each in blueprints)  # the later one measured both
    overhead += sum(_LEFT_BEHIND + each.decider.own_bytes for each in blueprints[:-1])
    subjects, refusals = [], []
    for each in blueprints:
        try:
            subjects.append(DecidingModel(each.checkpoint, each.bulk(overhead - each.overhead)))
        except BudgetError as refusal:
            refusals.append(refusal)
    if refusals:
        raise max(refusals, key=lambda refusal: refusal.minimum_bytes)
    return subjects


def _tell(note: str) -> None:
    print(note, file=sys.stderr)


def _report(summary: "Summary", out: Path) -> str:
    lines = [f"Answered {summary.records - summary.errors.count:,} of {summary.records:,} records in {out}."]
    columns = (_LABELLED if summary.overall["labelled"] else {}) | (_COMPARED if summary.overall["compared"] else {})
    if columns:
        rows = [
            [name, *("-" if scores[key] is None else form.format(scores[key]) for key, form in columns.items())]
            for name, scores in [*summary.questions.items(), ("Overall", summary.overall)]
        ]
        lines += ["", table(["Question", *(key.replace("_", " ").capitalize() for key in columns)], rows)]
    left_out = {"Labels left out": summary.bad_labels, "Records that the reference failed": summary.reference_errors}
    for what, faults in left_out.items():
        lines += ["", f"{what}: {faults.count:,}", *faults.first] if faults else []
    return "\n".join(lines)
