"""`tightfit cache`: lists and clears the disk cache of weights that were fetched from the Hub."""

from typing import Annotated

from typer import Argument, Typer

from tightfit.cli.options import Json
from tightfit.errors import TightfitError
from tightfit.sizes import format_size

cache = Typer(no_args_is_help=True, rich_markup_mode=None, help="Manage the disk cache that --disk fills.")


@cache.command("list")
def list_models(json: Json = False) -> None:
    """Show what is cached of each model."""
    from datetime import datetime
    from json import dumps

    from tightfit.checkpoint.remote.cache_index import CacheIndex, default_folder

    index = CacheIndex(default_folder())
    models = index.cached_models()
    total_bytes = sum(model.bytes for model in models)
    if json:
        entries = [model._asdict() for model in models]
        print(dumps({"folder": str(index.folder), "bytes": total_bytes, "models": entries}))
    elif not models:
        print(f"The disk cache in {index.folder} is empty.")
    else:
        width = max(len(model.repo) for model in models)
        print(f"{'Model':<{width}}  Commit      Size  Always used  Last used")
        for repo, commit, cached_bytes, always_used_bytes, last_used in models:
            sizes = f"{format_size(cached_bytes):>7}  {format_size(always_used_bytes):>11}"
            print(f"{repo:<{width}}  {commit:.7}  {sizes}  {datetime.fromtimestamp(last_used):%F %R}")
        print(f"\n{format_size(total_bytes)} in {index.folder}")


@cache.command()
def clear(
    model: Annotated[
        str | None, Argument(metavar="MODEL", help="Clear only this Hub id, or this REPO:TYPE.  [default: every model]")
    ] = None,
) -> None:
    """Empty the cache. The Hub's own cache is left alone."""
    from tightfit.checkpoint.locator import hub_name
    from tightfit.checkpoint.remote.cache_index import CacheIndex, default_folder, names_model

    index = CacheIndex(default_folder())
    if model is not None:
        model = hub_name(model)
        if not any(names_model(model, cached.repo) for cached in index.cached_models()):
            raise TightfitError(f"The disk cache has nothing of {model}. `tightfit cache list` shows what it has.")
    print(f"Freed {format_size(index.clear(model))}.")
