"""Runs `tightfit plan` on the configs and tensor lists of published checkpoints, without their weights.

FOLDER has a subfolder for each checkpoint, with its config.json and perhaps a tensors.json, which maps each tensor's
name to its `dtype` and `shape` as a safetensors header does. Without that file, the tensors are the unquantized ones
that transformers would save for the config. A plan fails if a tensor is missing or would go unread, or if a setting is
refused.
"""

import argparse
import json
import math
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.support.commands import TIGHTFIT
from tightfit.checkpoint.safetensors import DTYPE_BYTES
from tightfit.models.registry import FAMILIES
from tightfit.sizes import format_size

TensorList = dict[str, dict[str, Any]]


def tensors_from_transformers(config_file: Path) -> TensorList:
    """Returns what `save_pretrained` would write, from a model that has no storage."""
    import torch
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    values = json.loads(config_file.read_text())
    config = transformers.AutoConfig.for_model(values.pop("model_type"), **values)
    is_wrapper = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto_class = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = auto_class.from_config(config)
    state = {name: tensor for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys}
    return {
        name: {"dtype": "BF16" if tensor.is_floating_point() else "I64", "shape": list(tensor.shape)}
        for name, tensor in revert_weight_conversion(model, state).items()
    }


def write_hollow_checkpoint(path: Path, tensors: TensorList) -> None:
    """Writes a safetensors file whose data is one hole, which takes no space."""
    header = {}
    end = 0
    for name, tensor in tensors.items():
        start = end
        end += math.prod(tensor["shape"]) * DTYPE_BYTES[tensor["dtype"]]
        header[name] = {"dtype": tensor["dtype"], "shape": tensor["shape"], "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def plan(config_file: Path, tensors: TensorList) -> tuple[bool, str]:
    """Returns whether `plan` accepts the checkpoint, and its smallest budget or the reason for its refusal."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(config_file, folder)
        write_hollow_checkpoint(Path(folder, "model.safetensors"), tensors)
        done = subprocess.run([*TIGHTFIT, "plan", folder, "--json"], capture_output=True, text=True)
    if not done.stdout:
        return False, done.stderr.strip().replace(folder, "It").splitlines()[-1]
    return True, f"needs {format_size(json.loads(done.stdout)['minimum_bytes'])}"


def check(folder: Path) -> tuple[bool, str]:
    """Returns whether one checkpoint passes, and the rest of its row in the table."""
    config_file = folder / "config.json"
    model_type = json.loads(config_file.read_text()).get("model_type")
    if model_type not in FAMILIES:
        return False, f"{model_type} | | no such family"
    if (folder / "tensors.json").exists():
        origin = "published"
        tensors = json.loads((folder / "tensors.json").read_text())
    else:
        origin = "from transformers"
        try:
            tensors = tensors_from_transformers(config_file)
        except Exception as error:  # a config can fail there in any way
            return False, f"{model_type} | | transformers cannot build it: {error!r:.200}"
    passed, result = plan(config_file, tensors)
    return passed, f"{model_type} | {len(tensors):,} {origin} | {result}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="the subfolders to check")
    arguments = parser.parse_args()
    folders = sorted({path.parent for glob in arguments.only for path in arguments.folder.glob(f"{glob}/config.json")})

    print("| Checkpoint | model_type | Tensors | Result |\n|---|---|---|---|")
    passes = 0
    for folder in folders:
        passed, row = check(folder)
        passes += passed
        print(f"| {folder.name} | {row} |", flush=True)
    print(f"\n{passes} of {len(folders)} pass.")


if __name__ == "__main__":
    main()
