"""`tightfit batch`: answers each record of a file or a folder, and prints a summary."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tightfit.cli.options import Flags, Json, read_json
from tightfit.cli.progress import print_note, progress_bar, resumable
from tightfit.config import EngineConfig, SamplingParams
from tightfit.errors import TightfitError
from tightfit.sizes import format_size

if TYPE_CHECKING:
    from tightfit.jobs.batch.record_format import RecordFormat
    from tightfit.jobs.batch.summary import BatchSummary


def batch(
    config: Annotated[EngineConfig, Flags()],
    params: Annotated[SamplingParams, Flags()],
    records: Annotated[
        Path, Argument(metavar="RECORDS", help="Read the records from this JSONL, CSV or TSV file, or folder of texts.")
    ],
    out: Annotated[
        Path, Option(metavar="FILE", help="Write a row for each record here, as JSONL or, in a .csv, as CSV.")
    ],
    template: Annotated[
        str | None,
        Option(metavar="TEXT|FILE", help='Make each prompt from the record\'s columns, as in "Summarize: {text}".'),
    ] = None,
    schema: Annotated[str | None, Option(metavar="FILE|JSON", help="A JSON schema that each answer must fit.")] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message for records that have none.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue each prompt as it is, without the chat template.")] = False,
    id_column: Annotated[
        str | None, Option(metavar="NAME", help="Identify each record by this column or key.  [default: id]")
    ] = None,
    json: Json = False,
) -> None:
    """Answer many prompts, which share each pass over the weights. A stopped job resumes when it is run again."""
    from dataclasses import asdict, replace
    from json import dumps

    from tightfit.engine.loader import create_planner, open_hardware
    from tightfit.jobs.batch.job import BatchJob
    from tightfit.jobs.batch.prompt_records import PromptOptions
    from tightfit.jobs.batch.template import PromptTemplate

    if raw and system is not None:
        raise TightfitError("--system goes through the chat template, which --raw leaves out. Use one of them.")
    if schema is not None:
        if params.response_format is not None:
            raise TightfitError("--schema is another name for --response-format. Use one of them.")
        params = replace(params, response_format=read_json("--schema", schema))

    def openai_lines() -> "RecordFormat":
        from tightfit.server.batch_lines import OpenAiBatchLines

        return OpenAiBatchLines(params)

    prompt_template = None if template is None else PromptTemplate.from_flag(template)
    options = PromptOptions(params, template=prompt_template, system=system, raw=raw)
    job = BatchJob(records, out, options, id_column=id_column, openai_lines=openai_lines)
    with open_hardware(config, whole_process=True) as hardware:
        planner = create_planner(config, hardware, progress=progress_bar)
        with resumable():
            summary = job.run(config, planner, progress_bar, print_note)
    print(dumps(asdict(summary)) if json else _format_summary(summary, out), flush=True)
    if errors := summary.errors:
        raise TightfitError(f"{errors.count:,} of {summary.records:,} records have error rows. {errors.first[0]}")


def _format_summary(summary: "BatchSummary", out: Path) -> str:
    answered = summary.records - summary.errors.count
    lines = [f"Answered {answered:,} of {summary.records:,} records in {out}."]
    if summary.cut_off:
        lines.append(f'Cut off by --max-tokens or the context: {summary.cut_off:,}. Their finish_reason is "length".')
    run = summary.this_run
    if run.completion_tokens:
        figures = [
            f"{run.completion_tokens:,} tokens at {run.completion_tokens / run.seconds:,.1f}/s",
            f"up to {run.most_running:,} at once",
            f"{run.passes:,} passes",
        ]
        if run.bytes_read:
            figures.append(f"read {format_size(run.bytes_read)}")
        lines.append(f"[{' | '.join(figures)}]")
    return "\n".join(lines)
