"""`OutputPlan`, which is all that a job knows of its output's format, and the plan of a safetensors checkpoint."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tightfit.errors import TightfitError
from tightfit.formats.weight import FLOATS
from tightfit.jobs.quantize.bit_allocation import BitAllocator
from tightfit.jobs.quantize.output_layout import OutputLayout, side_files
from tightfit.jobs.quantize.recipe import Recipe
from tightfit.jobs.quantize.targets import Allocator, FinalLayout
from tightfit.runtime.model_loader import ModelSpec

_SOURCE_TYPES = {*FLOATS.values(), "e4m3"}


class OutputPlan(NamedTuple):
    """An output that has passed the checks of its format."""

    largest_layout: FinalLayout
    """With `--size`, the layout is not known until the job runs, so the job is planned for the largest."""
    allocator: Allocator | None
    """For `--size`: chooses the real layout."""
    identity: Mapping[str, object]
    """What else decides its bytes, beside the source's weights and the recipe as it was given."""
    side_files: Sequence[str] = ()
    """The source's files that are copied whole."""
    held_bytes: int = 0
    """The memory that it holds, apart from its layouts."""
    parsing_bytes: int = 0
    """The most memory that describing the tokenizer took."""


def plan_safetensors(spec: ModelSpec, recipe: Recipe) -> OutputPlan:
    if spec.base_checkpoint.gguf:
        raise TightfitError(f"{spec.name} is GGUF, so it can only become a GGUF. Give OUT a name that ends in .gguf.")
    if spec.weight_map.types - _SOURCE_TYPES:
        raise TightfitError(f"{spec.name} is already quantized. Start from the original model.")
    layout = OutputLayout(spec.weight_map, recipe)
    allocator = None if recipe.size is None else BitAllocator(layout, target_bytes=recipe.size)
    return OutputPlan(
        largest_layout=allocator.largest_layout if allocator else layout,
        allocator=allocator,
        identity={"--group-size": layout.writer.group_size},
        side_files=side_files(spec.base_checkpoint),
    )
