"""Plans a GGUF output, for `--type` or for `--size`."""

from tightfit.checkpoint.gguf.variants import type_in_name
from tightfit.errors import TightfitError
from tightfit.jobs.quantize.gguf.allocation import TypeAllocator
from tightfit.jobs.quantize.gguf.conversion import GgufConversion
from tightfit.jobs.quantize.gguf.layout import GgufLayout
from tightfit.jobs.quantize.gguf.type_mixes import mix_name
from tightfit.jobs.quantize.output_plan import OutputPlan
from tightfit.jobs.quantize.recipe import Recipe
from tightfit.jobs.quantize.workspace import Workspace
from tightfit.runtime.model_loader import ModelSpec
from tightfit.sizes import MB

_DEFAULT_MIX = "Q4_K_M"
_ENCODER_BYTES = 16 * MB  # the `gguf` package, which has the I-quants' grids, and an index of each grid


def plan_gguf(spec: ModelSpec, recipe: Recipe, workspace: Workspace) -> OutputPlan:
    if spec.device.gpu:
        raise TightfitError("A GGUF's blocks are solved on the CPU alone. Leave out --device.")
    file_name = workspace.out.name
    mix = None
    if recipe.size is None:
        mix = mix_name(recipe.type or type_in_name(file_name) or _DEFAULT_MIX)
    conversion = GgufConversion(spec)

    allocator = None
    if mix:
        types = conversion.types_of_mix(mix, calibrated=recipe.gptq)
        layout = GgufLayout(conversion, spec.weight_map, recipe, types=types, file_name=file_name, mix=mix)
        workspace.require_new_files(layout.weight_files)
    else:
        assert recipe.size is not None
        allocator = TypeAllocator(conversion, spec.weight_map, recipe, file_name=file_name, target_bytes=recipe.size)
        layout = allocator.largest_layout
    return OutputPlan(
        largest_layout=layout,
        allocator=allocator,
        identity={"--type": mix, "the tokenizer or the model card": layout.files.fingerprint},
        held_bytes=conversion.resident_bytes + _ENCODER_BYTES,
        parsing_bytes=conversion.tokenizer.peak_bytes,
    )
