"""`tightfit cache`: lists and clears the weights that `--disk` has fetched, and the prompts of `--prompt-cache`."""

import os
from typing import Annotated

from typer import Argument, Option, Typer

from tightfit.cli.options import Json
from tightfit.cli.tables import format_time
from tightfit.errors import TightfitError
from tightfit.sizes import format_size

cache = Typer(
    no_args_is_help=True, rich_markup_mode=None, help="Manage the caches that --disk and --prompt-cache fill."
)


@cache.command("list")
def list_models(json: Json = False) -> None:
    """Show what --disk and --prompt-cache keep of each model. `tightfit list` shows the downloaded models."""
    from json import dumps

    from tightfit.checkpoint.remote.cache_index import CacheIndex, default_folder
    from tightfit.runtime.prompt_cache import store

    index = CacheIndex(default_folder())
    models = index.cached_models()
    total_bytes = sum(model.bytes for model in models)
    prompt_folder = store.default_folder()
    prompts = store.list_prompts(prompt_folder) if prompt_folder else []
    prompt_bytes = sum(model.bytes for model in prompts)
    if json:
        weights = {"folder": str(index.folder), "bytes": total_bytes, "models": [each._asdict() for each in models]}
        prompt_cache = {
            "folder": str(prompt_folder) if prompt_folder else None,
            "bytes": prompt_bytes,
            "models": [each._asdict() for each in prompts],
        }
        print(dumps({**weights, "prompts": prompt_cache}))
        return

    if not models:
        print(f"The cache that --disk fills, in {index.folder}, is empty.")
    else:
        width = max(len(model.repo) for model in models)
        print(f"{'Model':<{width}}  Commit      Size  Always used  Last used")
        for repo, commit, cached_bytes, always_used_bytes, last_used in models:
            sizes = f"{format_size(cached_bytes):>7}  {format_size(always_used_bytes):>11}"
            print(f"{repo:<{width}}  {commit:.7}  {sizes}  {format_time(last_used)}")
        print(f"\n{format_size(total_bytes)} in {index.folder}")
    if prompts:
        heading = "Prompts of"
        width = max(len(heading), *(len(each.model) for each in prompts))
        print(f"\n{heading:<{width}}     Size  Last used")
        for model, cached_bytes, last_used in prompts:
            print(f"{model:<{width}}  {format_size(cached_bytes):>7}  {format_time(last_used)}")
        print(f"\n{format_size(prompt_bytes)} in {prompt_folder}")
    _mention_downloads()


@cache.command()
def clear(
    model: Annotated[
        str | None, Argument(metavar="MODEL", help="Clear only this model, or this REPO:TYPE.  [default: every model]")
    ] = None,
    prompts: Annotated[bool, Option("--prompts", help="Clear only prompts, and keep the weights.")] = False,
) -> None:
    """Empty the caches. Downloaded models stay: `tightfit rm` deletes those."""
    freed = [_clear_prompts(model)]
    if not prompts:
        freed.append(_clear_weights(model))
    if model is not None and all(size is None for size in freed):
        raise TightfitError(
            f"The cache has nothing of {model}. `tightfit cache list` shows what it has, and `tightfit rm` deletes a "
            "downloaded model."
        )
    print(f"Freed {format_size(sum(size or 0 for size in freed))}.")
    if model is None and not prompts:
        _mention_downloads()


def _mention_downloads() -> None:
    """Says what the downloaded models take, since they are in neither cache."""
    from tightfit.checkpoint.downloaded import downloads_folder, find_downloaded_models

    models = [model for model in find_downloaded_models() if model.is_complete or model.partial_files]
    if models:
        size = format_size(sum(model.bytes - model.cached_bytes for model in models))
        print(f"\nDownloaded models take {size} more, in {downloads_folder()}.")
        print("`tightfit list` shows them, and `tightfit rm` deletes them.")


def _clear_weights(model: str | None) -> int | None:
    """Returns the bytes that it freed, or None if the disk cache has nothing of `model`."""
    from tightfit.checkpoint.locator import hub_name
    from tightfit.checkpoint.remote.cache_index import CacheIndex, default_folder, names_model

    index = CacheIndex(default_folder())
    if model is not None:
        model = hub_name(model)
        if not any(names_model(model, cached.repo) for cached in index.cached_models()):
            return None
    return index.clear(model)


def _clear_prompts(model: str | None) -> int | None:
    """Returns the bytes that it freed, or None if the prompt cache has nothing of `model`."""
    from tightfit.checkpoint.locator import hub_name
    from tightfit.checkpoint.remote.cache_index import names_model
    from tightfit.runtime.prompt_cache.store import clear_prompts, default_folder, list_prompts

    folder = default_folder()
    if folder is None:
        return None
    if model is None:
        return clear_prompts(folder)
    path = os.path.abspath(os.path.expanduser(model))
    cached_names = [each.model for each in list_prompts(folder)]
    names = [name for name in cached_names if names_model(hub_name(model), name) or names_model(path, name)]
    return clear_prompts(folder, names) if names else None
