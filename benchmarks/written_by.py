"""Prints how closely tightfit runs SmolLM2-135M as other tools quantize it: the mean KL from its decoded weights.

Each tool writes the checkpoint, and its format's own library decodes it for transformers in float32. The text is
scored as in accuracy.py. llm-compressor needs an older transformers than the tests, so it has a Python of its own.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.support.divergence import mean_kl
from benchmarks.support.models import SMOLLM2_135M, download, read_chunks
from tests.support import packers

# The model is 576 wide, which groups and blocks of 128 do not divide. MLX's are (bits, group size, mode).
MLX = {"affine-4": (4, 64, "affine"), "affine-8": (8, 32, "affine"), "mxfp4": (4, 32, "mxfp4")}
SCHEMES = ["W4A16", "W4A16_ASYM", "W8A16", "FP8_DYNAMIC", "MXFP4A16"]
COMPRESS = """
import sys, torch
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoConfig, AutoModelForCausalLM, CompressedTensorsConfig

source, name, out, decoded = sys.argv[1:]
scheme = preset_name_to_scheme(name, ["Linear"])
if scheme.weights.group_size == 128:
    scheme.weights.group_size = 64
model = AutoModelForCausalLM.from_pretrained(source)
oneshot(model=model, recipe=QuantizationModifier(config_groups={"all": scheme}, ignore=["lm_head"]))
model.save_pretrained(out)
unpacked = CompressedTensorsConfig(run_compressed=False)
weights = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32, quantization_config=unpacked).state_dict()
floats = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
floats.load_state_dict({key: weights[key] for key in floats.state_dict()})
floats.save_pretrained(decoded)
"""


def quantize_with_mlx(source: Path, scheme: str, *, out: Path, decoded: Path) -> None:
    """Writes the quantized checkpoint to `out`, and the float32 weights that it stands for to `decoded`."""
    bits, group, mode = MLX[scheme]
    options = ["--quantize", "--q-bits", str(bits), "--q-group-size", str(group), "--q-mode", mode]
    command = [sys.executable, "-m", "mlx_lm", "convert", "--hf-path", str(source), "--mlx-path", str(out), *options]
    subprocess.run(command, check=True, stdout=sys.stderr)
    packers.save_mlx_decoded(out, decoded)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--llm-compressor", metavar="PYTHON", help="a Python that has it; without, it is left out")
    parser.add_argument("--only", nargs="+", choices=[*MLX, *SCHEMES])
    args = parser.parse_args()

    source = download(SMOLLM2_135M)
    chunks = read_chunks(args.text, source, args.chunks)
    print("| Written by | Scheme | KL |\n|---|---|--:|")
    for scheme in args.only or [*MLX, *(SCHEMES if args.llm_compressor else [])]:
        with tempfile.TemporaryDirectory() as work:
            out = Path(work, "out")
            decoded = Path(work, "decoded")
            if scheme in MLX:
                quantize_with_mlx(source, scheme, out=out, decoded=decoded)
            else:
                command = [args.llm_compressor, "-c", COMPRESS, source, scheme, out, decoded]
                subprocess.run(command, check=True, stdout=sys.stderr)
            tool = "mlx-lm" if scheme in MLX else "llm-compressor"
            print(f"| {tool} | {scheme} | {mean_kl(decoded, out, chunks):.5f} |", flush=True)


if __name__ == "__main__":
    main()
