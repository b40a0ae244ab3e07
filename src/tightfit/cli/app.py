"""The table of commands. Each imports the engine itself, so that `--help` does not wait for it."""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand

from tightfit.cli.batch import batch
from tightfit.cli.bench import bench
from tightfit.cli.cache import cache
from tightfit.cli.cluster import cluster
from tightfit.cli.decide import decide
from tightfit.cli.evaluate import evaluate
from tightfit.cli.models import list_models, pull, remove
from tightfit.cli.options import expand_flags
from tightfit.cli.plan import plan
from tightfit.cli.quantize import quantize
from tightfit.cli.run import run
from tightfit.cli.serve import serve
from tightfit.cli.stage import stage
from tightfit.cluster.startup_log import STARTUP_LOG

_EXAMPLE_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class _GroupedCommand(TyperCommand):
    """Lists a command's own options first in its help, and then the shared ones under their groups' headings."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = defaultdict(list, Arguments=[], Options=[])
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                usual = "Arguments" if isinstance(parameter, TyperArgument) else "Options"
                sections[getattr(parameter, "rich_help_panel", None) or usual].append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _add(name: str, command: Callable[..., None], *, example: str, **settings: Any) -> None:
    # click does not rewrap a paragraph that begins with \b.
    epilog = f"\b\nExample:\n  tightfit {name} {_EXAMPLE_MODEL} {example}".rstrip()
    app.command(name, cls=_GroupedCommand, epilog=epilog, context_settings=settings)(expand_flags(command))


_add("run", run, example='"Why is the sky blue?" --memory 400MB')
_add("serve", serve, example="--memory 1GB --port 8000")
# With --for, plan also takes the arguments of the command that it plans for.
_add("plan", plan, example="--memory 400MB --for serve", allow_extra_args=True, ignore_unknown_options=True)
_add("pull", pull, example="")
app.command("list")(list_models)
app.command("ls", hidden=True)(list_models)
_add("rm", remove, example="")
_add("quantize", quantize, example="smol-int4 --calibration sample.txt")
_add("batch", batch, example='reviews.csv --template "Summarize: {text}" --out summaries.csv')
_add("decide", decide, example="tickets.csv --questions questions.json --out sorted.csv")
_add("bench", bench, example="--contexts 512,2048 --kv affine4")
_add("stage", stage, example="--layers 0-15 --next http://127.0.0.1:7861")
_add("eval", evaluate, example="--text sample.txt --against smol-int4")
app.add_typer(cache, name="cache")
app.add_typer(cluster, name="cluster")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"tightfit {version('tightfit')}")
        raise typer.Exit


def _show_cluster_startup() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("Cluster: %(message)s"))
    STARTUP_LOG.handlers = [handler]
    STARTUP_LOG.setLevel(logging.INFO)
    STARTUP_LOG.propagate = False  # or else a command that logs would print each line twice


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run the model you want in the memory you have."""
    _show_cluster_startup()
