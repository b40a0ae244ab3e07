"""`tightfit decide`: answers typed questions about each record of a file, and prints a summary."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tightfit.cli.decide_summary import format_summary
from tightfit.cli.options import Flags, Json
from tightfit.cli.progress import print_note, progress_bar, resumable
from tightfit.config import KV_CACHE, EngineConfig
from tightfit.errors import TightfitError

_ENGINE_FLAGS = Flags(
    exclude=(KV_CACHE, "draft", "sticky_experts", "generation_config"),
    help={"context": "Allow this many tokens for a state with a question.  [default: the model's limit]"},
)


def decide(
    config: Annotated[EngineConfig, _ENGINE_FLAGS],
    records: Annotated[Path, Argument(metavar="RECORDS", help="Read the records from this JSONL, CSV or TSV file.")],
    out: Annotated[
        Path, Option(metavar="FILE", help="Write a row for each record here, as JSONL or, in a .csv, as CSV.")
    ],
    questions: Annotated[
        Path | None,
        Option(metavar="FILE", help="Ask the questions in this JSON file of each record that has none of its own."),
    ] = None,
    text_column: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Show the model this column or key. Repeat the flag for several.  [default: the only one]",
        ),
    ] = None,
    id_column: Annotated[
        str | None, Option(metavar="NAME", help="Identify each record by this column or key.  [default: id]")
    ] = None,
    logits: Annotated[bool, Option("--logits", help="Also write each option's logit.")] = False,
    against: Annotated[
        str | None, Option(metavar="REFERENCE", help="Compare with this model, or with this earlier output file.")
    ] = None,
    json: Json = False,
) -> None:
    """Answer typed questions about many records. A stopped job resumes when it is run again."""
    from dataclasses import asdict
    from json import dumps

    from tightfit.checkpoint.locator import is_gguf_file
    from tightfit.engine.loader import create_planner, open_hardware
    from tightfit.jobs.decide.column_roles import ColumnChoice
    from tightfit.jobs.decide.job import DecideJob
    from tightfit.jobs.decide.memory_planning import plan_in_turn

    earlier_output = None
    if against and (os.path.isfile(against) or against.endswith((".jsonl", ".csv"))) and not is_gguf_file(against):
        earlier_output = Path(against)
    columns = ColumnChoice(text=text_column or (), id=id_column)
    job = DecideJob(records, questions, out, logits, earlier_output, columns)
    configs = [config]
    if against is not None and not earlier_output:
        configs.append(config.for_reference(against))
    with open_hardware(config, whole_process=True) as hardware:
        planners = [create_planner(model_config, hardware, computes_logits=False) for model_config in configs]
        with resumable():
            models = plan_in_turn(planners, reserved=job.reserved_bytes)
            summary = job.run(models, config.context, progress_bar, print_note)
    is_chat_model = models[0].bulk.cancels_bias
    print(dumps(asdict(summary)) if json else format_summary(summary, out, is_chat_model=is_chat_model), flush=True)
    if errors := summary.errors:
        raise TightfitError(f"{errors.count:,} of {summary.records:,} records have error rows. {errors.first[0]}")
