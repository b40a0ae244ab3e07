"""Converts tiny checkpoints with llama.cpp's own converter, many in one process, since its imports take seconds.

It runs as a script, because the converter needs the `gguf` package that lies beside it, and not the installed one.
"""

import json
import subprocess
import sys
from pathlib import Path

from llama_cpp_source import llama_cpp_source


def convert(jobs):
    """Takes (folder, GGUF file, the converter's keyword arguments) for each model. `ftype` is F32 by default."""
    listed = json.dumps([(str(folder), str(out), options) for folder, out, options in jobs])
    subprocess.run([sys.executable, __file__, llama_cpp_source()], input=listed, text=True, check=True)


def _convert_here(source, jobs):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    import conversion
    import gguf
    import torch

    for folder, out, options in jobs:
        folder = Path(folder)
        settings = conversion.ModelBase.load_hparams(folder, is_mistral_format=False)
        model_class = conversion.get_model_class(conversion.get_model_architecture(settings, conversion.ModelType.TEXT))
        if options.pop("no_mtp", False):
            model_class = type(model_class.__name__, (model_class,), {"model_arch": model_class.model_arch})
            model_class.no_mtp = True
        if options.pop("raw_config", False):  # transformers would rename layer types that the converter looks for
            options["hparams"] = json.loads((folder / "config.json").read_text())
        file_type = gguf.LlamaFileType[options.pop("ftype", "ALL_F32")]
        with torch.inference_mode():
            model = model_class(folder, file_type, Path(out), eager=True, **options)
            # The converter knows only published tokenizers. For Mistral's wrappers, `impl` does the work.
            getattr(model, "impl", model).set_vocab = lambda: None
            model.write()


if __name__ == "__main__":
    _convert_here(sys.argv[1], json.load(sys.stdin))
