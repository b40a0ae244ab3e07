"""`tightfit decide`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tightfit.cli.options import Flags, Json
from tightfit.cli.progress import progress_bar
from tightfit.cli.tables import table
from tightfit.config import KV_CACHE, EngineConfig
from tightfit.errors import TightfitError

if TYPE_CHECKING:
    from tightfit.jobs.decide.summary import Summary

_LABELLED = {"labelled": "{:,}", "accuracy": "{:.1%}", "brier": "{:.3f}", "calibration_error": "{:.3f}"}
_COMPARED = {"compared": "{:,}", "agreement": "{:.1%}", "distance": "{:.4f}"}
_ENGINE_FLAGS = Flags(
    exclude=(KV_CACHE, "draft", "generation_config"),
    help={"context": "The most tokens in a state with a question.  [default: chosen from the budget]"},
)


def decide(
    config: Annotated[EngineConfig, _ENGINE_FLAGS],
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
    json: Json = False,
) -> None:
    """Answer typed questions about many records. A stopped job resumes when it is run again."""
    from dataclasses import asdict
    from json import dumps

    from tightfit.engine.loader import create_planner, open_hardware
    from tightfit.jobs.decide.columns import Columns
    from tightfit.jobs.decide.job import DecideJob
    from tightfit.jobs.decide.planning import plan_in_turn

    earlier = Path(against) if against and (os.path.isfile(against) or against.endswith((".jsonl", ".csv"))) else None
    job = DecideJob(records, questions, out, logits, earlier, Columns(text=text_column or (), id=id_column))
    configs = [config]
    if against is not None and not earlier:
        configs.append(config.for_reference(against))
    with open_hardware(config, whole_process=True) as hardware:
        planners = [create_planner(each, hardware, computes_logits=False) for each in configs]
        try:
            summary = job.run(plan_in_turn(planners, reserved=job.reserved), config.context, progress_bar, _tell)
        except (KeyboardInterrupt, SystemExit):
            _tell("Stopped. Run the same command to go on.")
            raise
    print(dumps(asdict(summary)) if json else _report(summary, out), flush=True)
    if errors := summary.errors:
        raise TightfitError(f"{errors.count:,} of {summary.records:,} records have error rows. {errors.first[0]}")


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
