"""Reads the files in which sentence-transformers says how a model's hidden states become an embedding."""

import json
from typing import NamedTuple

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.config import Config, read_text
from tightfit.checkpoint.safetensors import TensorInfo, read_tensors
from tightfit.checkpoint.tensor_index import SINGLE_FILE, refuse_pickles, stays_inside
from tightfit.errors import CheckpointError

MODULES_FILE = "modules.json"

# In the order in which their results are joined. Older files have a flag for each.
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_TRANSFORMER_FILES = ("sentence_bert_config.json", "sentence_roberta_config.json", "sentence_xlm-roberta_config.json")
_TEXT_MODALITY = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU")
_FLOAT_DTYPES = ("F32", "F16", "BF16")
_SUPPORTED = "tightfit runs a Transformer, then a Pooling, and then any of Dense, Normalize and Dropout."


class DenseModule(NamedTuple):
    """A linear layer and an activation function, which are applied to the pooled vector."""

    file: str
    weight: TensorInfo
    bias: TensorInfo | None
    activation: str
    """The name of torch's class."""


class NormalizeModule:
    """Scales the vector to a length of 1."""


class EmbeddingConfig(NamedTuple):
    """How a text becomes tokens, and their hidden states one vector. The defaults are for an encoder with no files."""

    width: int
    """Of the vector that the last module gives."""
    prompts: dict[str, str]
    pooling_modes: tuple[str, ...] = ("mean",)
    pools_prompt: bool = True
    """Whether the tokens of a prompt that is put before the text count in the pooling."""
    modules: tuple[DenseModule | NormalizeModule, ...] = ()
    default_prompt: str = ""
    max_tokens: int | None = None
    lowers_case: bool = False
    truncated_width: int | None = None
    """How many of the first dimensions are kept, if not all."""


def read_embedding_config(checkpoint: Checkpoint, *, hidden_size: int) -> EmbeddingConfig:
    """Reads a checkpoint's modules.json and the files that it names. What would be ignored is refused by name."""
    listed = _read_modules(checkpoint)
    kinds = [_kind_of(module) for module in listed]
    if kinds[:2] != ["Transformer", "Pooling"]:
        raise CheckpointError(f"{MODULES_FILE} has the modules {', '.join(kinds):.200}. {_SUPPORTED}")
    transformer, pooling, *later = listed
    if transformer.text("path", ""):
        raise transformer.unsupported("path", "The transformer must lie beside modules.json.")

    pooling_modes, pools_prompt = _read_pooling(_module_config(checkpoint, pooling, required=True), hidden_size)
    width = len(pooling_modes) * hidden_size
    modules: list[DenseModule | NormalizeModule] = []
    for kind, module in zip(kinds[2:], later, strict=True):
        if kind == "Dense":
            dense = _read_dense(checkpoint, module, in_features=width)
            width = dense.weight.shape[0]
            modules.append(dense)
        elif kind == "Normalize":
            _require_sentence_embedding(_module_config(checkpoint, module, required=False))
            modules.append(NormalizeModule())
        elif kind != "Dropout":
            raise module.unsupported("type", _SUPPORTED)

    max_tokens, lowers_case = _read_transformer(checkpoint)
    settings = checkpoint.optional_config("config_sentence_transformers.json")
    settings.require(model_type="SentenceTransformer")
    listed_prompts = settings.section("prompts")
    prompts = {name: listed_prompts.text(name, "") for name in listed_prompts.values}
    default_name = settings.text("default_prompt_name", "")
    if default_name and default_name not in prompts:
        raise settings.conflict("default_prompt_name", "prompts", list(prompts))
    return EmbeddingConfig(
        width=width,
        prompts=prompts,
        pooling_modes=pooling_modes,
        pools_prompt=pools_prompt,
        modules=tuple(modules),
        default_prompt=prompts.get(default_name, ""),
        max_tokens=max_tokens,
        lowers_case=lowers_case,
        truncated_width=min(width, settings.integer("truncate_dim")) if "truncate_dim" in settings else None,
    )


def _read_modules(checkpoint: Checkpoint) -> list[Config]:
    (path,) = checkpoint.source.paths([MODULES_FILE])
    try:
        modules = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise CheckpointError(f"{path} should be a list of modules.")
    return [Config(module, MODULES_FILE) for module in modules]


def _kind_of(module: Config) -> str:
    """Returns the name of a module's class. The library has kept those names, and moved them between its packages."""
    package, _, name = module.text("type").rpartition(".")
    if package.partition(".")[0] != "sentence_transformers":
        raise module.unsupported("type", f"No code from a checkpoint is run. {_SUPPORTED}")
    return name


def _module_file(module: Config, name: str) -> str:
    folder = module.text("path")
    if not folder or not folder.isprintable() or not stays_inside(folder):
        raise module.unsupported("path", "It must be a folder inside the checkpoint.")
    return f"{folder.rstrip('/')}/{name}"


def _module_config(checkpoint: Checkpoint, module: Config, *, required: bool) -> Config:
    file = _module_file(module, "config.json")
    if required and checkpoint.source.size(file) is None:
        raise CheckpointError(f"{checkpoint.source.name} has no {file}, which its {MODULES_FILE} calls for.")
    return Config(checkpoint.optional_config(file).values, file)


def _read_transformer(checkpoint: Checkpoint) -> tuple[int | None, bool]:
    """Returns the most tokens in a text, if that is stated, and whether texts are put in lower case."""
    file = next((name for name in _TRANSFORMER_FILES if checkpoint.source.size(name)), _TRANSFORMER_FILES[0])
    config = checkpoint.optional_config(file)
    config.require(
        transformer_task="feature-extraction", module_output_name="token_embeddings", modality_config=_TEXT_MODALITY
    )
    config.ignore("unpad_inputs")
    max_tokens = config.integer("max_seq_length") if "max_seq_length" in config else None
    lowers_case = config.flag("do_lower_case")
    _refuse_unread(config)
    return max_tokens, lowers_case


def _read_pooling(config: Config, hidden_size: int) -> tuple[tuple[str, ...], bool]:
    """Returns the modes of pooling, and whether a prompt's tokens count in them."""
    config.require(word_embedding_dimension=hidden_size, embedding_dimension=hidden_size)
    flagged = [mode for mode, flag in _POOLING_FLAGS.items() if config.flag(flag)]
    modes = config.list_of("pooling_mode", str) or flagged or ["mean"]
    if not set(modes) <= _POOLING_FLAGS.keys():
        raise config.unsupported("pooling_mode", f"The supported modes are: {', '.join(_POOLING_FLAGS)}.")
    pools_prompt = config.flag("include_prompt", default=True)
    _refuse_unread(config)
    return tuple(modes), pools_prompt


def _read_dense(checkpoint: Checkpoint, module: Config, *, in_features: int) -> DenseModule:
    config = _module_config(checkpoint, module, required=True)
    config.require(in_features=in_features)
    shapes: dict[str, tuple[int, ...]] = {"linear.weight": (config.integer("out_features"), in_features)}
    if config.flag("bias", default=True):
        shapes["linear.bias"] = (config.integer("out_features"),)
    package, _, activation = config.text("activation_function", "torch.nn.Tanh").rpartition(".")
    if not package.startswith("torch.nn") or activation not in _ACTIVATIONS:
        raise config.unsupported("activation_function", f"The supported functions are: {', '.join(_ACTIVATIONS)}.")
    _require_sentence_embedding(config)

    source = checkpoint.source
    file = _module_file(module, SINGLE_FILE)
    if source.size(file) is None and source.size(_module_file(module, "pytorch_model.bin")) is not None:
        refuse_pickles(source.location(module.text("path")), {".bin"})
    tensors = {tensor.name: tensor for tensor in read_tensors(source, file)}
    are_floats = all(tensor.dtype in _FLOAT_DTYPES for tensor in tensors.values())
    if not are_floats or {name: tensor.shape for name, tensor in tensors.items()} != shapes:
        expected = " and ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
        raise CheckpointError(f"{source.location(file)} should have only {expected}, as floats.")
    return DenseModule(file, tensors["linear.weight"], tensors.get("linear.bias"), activation)


def _require_sentence_embedding(config: Config) -> None:
    """Refuses a module that works on anything but the pooled vector, or that has a setting which was not read."""
    config.require(module_input_name="sentence_embedding", module_output_name="sentence_embedding")
    _refuse_unread(config)


def _refuse_unread(config: Config) -> None:
    for key, value in config.values.items():
        if value and key not in config.used:
            raise config.unsupported(key, "tightfit has no such setting.")
