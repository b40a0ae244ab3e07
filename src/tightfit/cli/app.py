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
app.command()(run)
app.command()(serve)
# With --for, plan also takes the arguments of the command that it plans for.
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(plan)
app.command()(quantize)
app.command()(decide)
app.command()(bench)
app.command()(stage)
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
