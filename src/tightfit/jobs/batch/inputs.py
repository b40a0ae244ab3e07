"""Works out what kind of records a path holds, and refuses flags that do not go with that kind."""

from collections.abc import Callable
from itertools import islice
from pathlib import Path

from tightfit.errors import TightfitError
from tightfit.jobs.batch.prompt_records import CsvPromptRecords, PromptOptions, PromptRecords
from tightfit.jobs.batch.record_format import RecordFormat
from tightfit.jobs.batch.sources import TEXT_COLUMN, FolderSource, JsonlSource, RecordSource, TableSource
from tightfit.jobs.batch.template import PromptTemplate
from tightfit.jobs.records.csv_cells import is_csv_output
from tightfit.jobs.records.line_reader import is_jsonl, normalize_name, require_keys

_SAMPLED_LINES = 20
_FOLDER_COLUMNS = ("id", TEXT_COLUMN)


def open_records(
    path: Path, out: Path, options: PromptOptions, *, id_column: str | None, openai_lines: Callable[[], RecordFormat]
) -> tuple[RecordSource, RecordFormat]:
    """Returns the records at `path` and their format. `openai_lines` creates the format of OpenAI's Batch API."""
    id_name = normalize_name("id" if id_column is None else id_column)
    if not id_name:
        raise TightfitError("--id-column needs the name of a column.")
    named = [*(options.template.names if options.template else ()), *([id_column] if id_column else ())]

    source: RecordSource
    if path.is_dir():
        if unknown := [name for name in named if normalize_name(name) not in _FOLDER_COLUMNS]:
            raise TightfitError(f"A file in a folder has {{text}} and its path as {{id}}, and no {unknown[0]!r:.60}.")
        if id_name != "id":
            raise TightfitError("A file in a folder is identified by its path. Leave out --id-column.")
        source = FolderSource(path, excluding=out)
        options = options._replace(template=options.template or PromptTemplate(f"{{{TEXT_COLUMN}}}"))
    elif is_jsonl(path):
        source = JsonlSource(path, id_name=id_name, bare_text_key=TEXT_COLUMN if options.template else "prompt")
        if not options.template and _has_openai_lines(source):
            _refuse_flags_for_openai_lines(path, out, options, id_column=id_column)
            return source, openai_lines()
        require_keys(path, [name for name in named if normalize_name(name) != TEXT_COLUMN])  # a bare string has that
    else:
        source = TableSource(path, id_name=id_name, required=named)
        if not options.template and "prompt" not in source.table.indices:
            columns = ", ".join(source.table.indices)
            raise TightfitError(
                f'{path} is read as a table, and has no column "prompt". '
                f'Say what to ask, as in --template "Summarize: {{COLUMN}}". Its columns are: {columns:.300}. '
                'If each line is a whole prompt, put a line with the word "prompt" above them.'
            )
    format_type = CsvPromptRecords if is_csv_output(out) else PromptRecords
    return source, format_type(options, is_table=isinstance(source, TableSource))


def _has_openai_lines(source: JsonlSource) -> bool:
    sample = islice(source, _SAMPLED_LINES)
    return any("custom_id" in record.columns and isinstance(record.columns.get("body"), dict) for record in sample)


def _refuse_flags_for_openai_lines(path: Path, out: Path, options: PromptOptions, *, id_column: str | None) -> None:
    kind = f"{path} has lines of OpenAI's Batch API"
    if is_csv_output(out):
        raise TightfitError(f"{kind}, whose output is JSONL. Choose an --out that does not end in .csv.")
    conflicts = {"--system": options.system is not None, "--raw": options.raw, "--id-column": id_column is not None}
    for flag, is_set in conflicts.items():
        if is_set:
            raise TightfitError(f"{kind}, each of which is a whole request. Leave out {flag}.")
