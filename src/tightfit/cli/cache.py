"""`tightfit cache`."""

from typing import Annotated

from typer import Argument, Typer

from tightfit.cli.options import Json
from tightfit.errors import TightfitError
from tightfit.sizes import format_size

cache = Typer(no_args_is_help=True, rich_markup_mode=None, help="Look after the disk cache that --disk fills.")


@cache.command("list")
def show(json: Json = False) -> None:
    """Show what is cached of each model."""
    from datetime import datetime
    from json import dumps

    from tightfit.checkpoint.remote.cache_index import CacheIndex, default_folder

    ledger = CacheIndex(default_folder())
    holdings = ledger.holdings()
    total = sum(holding.bytes for holding in holdings)
    if json:
        print(dumps({"folder": str(ledger.folder), "bytes": total, "models": [each._asdict() for each in holdings]}))
    elif not holdings:
        print(f"The disk cache in {ledger.folder} is empty.")
    else:
        width = max(len(holding.repo) for holding in holdings)
        print(f"{'Model':<{width}}  Commit      Size  Always used  Last used")
        for repo, commit, size, always, used in holdings:
            when = datetime.fromtimestamp(used)
            print(f"{repo:<{width}}  {commit:.7}  {format_size(size):>7}  {format_size(always):>11}  {when:%F %R}")
        print(f"\n{format_size(total)} in {ledger.folder}")


@cache.command()
def clear(
    model: Annotated[str | None, Argument(metavar="MODEL", help="A Hub id.  [default: every model]")] = None,
) -> None:
    """Empty the cache. The Hub's own cache is left alone."""
    from tightfit.checkpoint.remote.cache_index import CacheIndex, default_folder

    ledger = CacheIndex(default_folder())
    if model is not None and model.lower() not in {holding.repo.lower() for holding in ledger.holdings()}:
        raise TightfitError(f"The disk cache has nothing of {model}. `tightfit cache list` shows what it has.")
    print(f"Freed {format_size(ledger.clear(model))}.")
