"""The commands. Each imports the engine itself, so that `--help` does not wait for it."""

from typing import Annotated

import typer

from tightfit.cli.bench import bench
from tightfit.cli.cache import cache
from tightfit.cli.cluster import cluster
from tightfit.cli.decide import decide
from tightfit.cli.evaluate import evaluate
from tightfit.cli.plan import plan
from tightfit.cli.quantize import quantize
from tightfit.cli.run import run
from tightfit.cli.serve import serve
from tightfit.cli.stage import stage

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (run, serve, plan, quantize, decide, bench, stage):
    app.command()(command)
app.command("eval")(evaluate)
app.add_typer(cache, name="cache")
app.add_typer(cluster, name="cluster")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"tightfit {version('tightfit')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run the model you want in the memory you have."""
