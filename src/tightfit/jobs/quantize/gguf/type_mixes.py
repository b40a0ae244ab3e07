"""llama.cpp's named mixes of types, such as Q4_K_M: which type each gives to each tensor of a model.

A mix has one type for most matrices, and rules that give the more sensitive ones another.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Literal, NamedTuple

import numpy as np

from tightfit.checkpoint.gguf.tensor_types import TYPES_BY_NAME
from tightfit.errors import TightfitError
from tightfit.jobs.quantize.gguf.header import Metadata, TensorEntry
from tightfit.ops.block_encoding import ENCODABLE_TYPES

_Role = Literal["head", "embedding", "query", "key", "value", "attention_output", "gate", "up", "down", "other"]


class _Place(NamedTuple):
    """What a rule may ask about a tensor and its model."""

    layer: int
    """The tensor's layer. Value projections are numbered among themselves, since some layers may have none."""
    layers: int
    rank: int
    """The number of tensors with the same role before it. A layer with shared experts has two of a role."""
    queries_per_key: int
    experts: int
    calibrated: bool


_Condition = Callable[[_Place], bool]


def _first(count: int) -> _Condition:
    return lambda place: place.layer < count


def _first_sixteenth(place: _Place) -> bool:
    return place.layer < place.layers // 16


def _first_eighth(place: _Place) -> bool:
    return place.layer < place.layers // 8


def _first_eighth_by_rank(place: _Place) -> bool:
    return place.rank < place.layers // 8


def _middle(place: _Place) -> bool:
    return place.layers // 8 <= place.layer < 7 * place.layers // 8


def _ends_and_every_third(place: _Place) -> bool:
    return not _middle(place) or (place.layer - place.layers // 8) % 3 == 2


def _few_keys(place: _Place) -> bool:
    """Where many queries share a key, the values are small enough to get more bits cheaply."""
    return place.queries_per_key >= 4


def _few_keys_or_experts(place: _Place) -> bool:
    return _few_keys(place) or place.experts >= 4


def _eight_experts(place: _Place) -> bool:
    """In a model like Mixtral, attention is a small part of the whole."""
    return place.experts == 8


def _calibrated(place: _Place) -> bool:
    return place.calibrated


def _uncalibrated(place: _Place) -> bool:
    return not place.calibrated


class _Rule:
    """The tensors with this `role` get this `type`, where all the `conditions` hold."""

    def __init__(self, role: _Role, type: str, *conditions: _Condition) -> None:
        self.role = role
        self.type = type
        self.conditions = conditions


class _Mix(NamedTuple):
    """`id` is the mix's `general.file_type`. A tensor gets the type of the first rule that applies, or else `type`."""

    id: int
    type: str
    rules: Sequence[_Rule] = ()


_COMMON_RULES = (_Rule("value", "Q8_0", _eight_experts), _Rule("key", "Q8_0", _eight_experts), _Rule("head", "Q6_K"))
_LOW_BIT_RULES = (*_COMMON_RULES, _Rule("attention_output", "Q5_K", _eight_experts))
_IQ4_RULES = (*_LOW_BIT_RULES, _Rule("value", "Q5_K", _few_keys), _Rule("down", "Q5_K", _first_eighth, _uncalibrated))


def _iq2_rules(larger: str) -> list[_Rule]:
    """Returns the rules of a mix of about two bits, whose sensitive tensors get the type `larger`."""
    return [
        _Rule("head", "Q5_K"),
        _Rule("embedding", larger),
        _Rule("value", "Q4_K", _few_keys_or_experts),
        _Rule("value", larger),
        _Rule("key", "Q4_K", _eight_experts),
        _Rule("down", larger, _first_eighth_by_rank),
        _Rule("attention_output", "Q5_K", _eight_experts),
    ]


# fmt: off
_MIXES = {
    "F32": _Mix(0, "F32"),
    "F16": _Mix(1, "F16"),
    "BF16": _Mix(32, "BF16"),
    "Q8_0": _Mix(7, "Q8_0"),
    "Q6_K": _Mix(18, "Q6_K", _COMMON_RULES),
    "Q5_1": _Mix(9, "Q5_1", _COMMON_RULES),
    "Q5_K_M": _Mix(17, "Q5_K", [
        *_COMMON_RULES,
        _Rule("value", "Q6_K", _ends_and_every_third),
        _Rule("down", "Q6_K", _ends_and_every_third),
    ]),
    "Q5_K_S": _Mix(16, "Q5_K", _COMMON_RULES),
    "Q5_0": _Mix(8, "Q5_0", [*_COMMON_RULES, _Rule("down", "Q5_1", _first_eighth, _calibrated)]),
    "Q4_1": _Mix(3, "Q4_1", _COMMON_RULES),
    "Q4_K_M": _Mix(15, "Q4_K", [
        *_LOW_BIT_RULES,
        _Rule("value", "Q6_K", _ends_and_every_third),
        _Rule("down", "Q6_K", _ends_and_every_third),
    ]),
    "Q4_K_S": _Mix(14, "Q4_K", [
        *_LOW_BIT_RULES,
        _Rule("value", "Q5_K", _first(4)),
        _Rule("down", "Q5_K", _first_eighth),
    ]),
    "Q4_0": _Mix(2, "Q4_0", [*_COMMON_RULES, _Rule("down", "Q4_1", _first_eighth, _calibrated)]),
    "IQ4_NL": _Mix(25, "IQ4_NL", _IQ4_RULES),
    "IQ4_XS": _Mix(30, "IQ4_XS", _IQ4_RULES),
    "Q3_K_L": _Mix(13, "Q3_K", [
        *_COMMON_RULES,
        _Rule("value", "Q5_K"),
        _Rule("attention_output", "Q3_K", _eight_experts),
        _Rule("attention_output", "Q5_K"),
        _Rule("down", "Q5_K"),
    ]),
    "Q3_K_M": _Mix(12, "Q3_K", [
        *_LOW_BIT_RULES,
        _Rule("value", "Q5_K", _first(2)),
        _Rule("value", "Q4_K"),
        _Rule("attention_output", "Q4_K"),
        _Rule("down", "Q5_K", _first_sixteenth),
        _Rule("down", "Q4_K"),
    ]),
    "Q3_K_S": _Mix(11, "Q3_K", _LOW_BIT_RULES),
    "IQ3_M": _Mix(27, "IQ3_S", [
        *_LOW_BIT_RULES,
        _Rule("value", "Q4_K"),
        _Rule("attention_output", "Q4_K"),
        _Rule("down", "Q4_K", _first_eighth),
        _Rule("down", "Q4_K", _eight_experts, _ends_and_every_third),
    ]),
    "IQ3_S": _Mix(26, "IQ3_S", [*_LOW_BIT_RULES, _Rule("value", "Q4_K", _few_keys)]),
    "IQ3_XS": _Mix(22, "IQ3_S", [
        *_LOW_BIT_RULES,
        _Rule("query", "IQ3_XXS"),
        _Rule("key", "IQ3_XXS"),
        _Rule("value", "Q4_K", _few_keys),
        _Rule("gate", "IQ3_XXS", _middle),
        _Rule("up", "IQ3_XXS", _middle),
    ]),
    "IQ3_XXS": _Mix(23, "IQ3_XXS", [
        _Rule("head", "Q5_K"),
        *_LOW_BIT_RULES,
        _Rule("embedding", "IQ3_S"),
        _Rule("query", "IQ2_S"),
        _Rule("key", "IQ2_S"),
        _Rule("value", "Q4_K", _few_keys),
        _Rule("value", "IQ3_S", _uncalibrated),
        _Rule("attention_output", "IQ3_S"),
        _Rule("down", "Q4_K", _first_eighth, _uncalibrated),
        _Rule("down", "Q3_K", _uncalibrated),
    ]),
    "Q2_K": _Mix(10, "Q2_K", [
        *_LOW_BIT_RULES,
        _Rule("value", "Q4_K", _few_keys),
        _Rule("value", "Q3_K"),
        _Rule("attention_output", "Q3_K"),
        _Rule("down", "Q3_K"),
    ]),
    "Q2_K_S": _Mix(21, "Q2_K", [
        *_COMMON_RULES,
        _Rule("value", "Q4_K", _few_keys),
        _Rule("down", "Q4_K", _first_eighth),
    ]),
    "IQ2_M": _Mix(29, "IQ2_S", [*_iq2_rules("IQ3_S"), _Rule("attention_output", "IQ3_S")]),
    "IQ2_S": _Mix(28, "IQ2_XS", [*_iq2_rules("IQ3_S"), _Rule("attention_output", "IQ3_S")]),
    "IQ2_XS": _Mix(20, "IQ2_XS", _iq2_rules("Q2_K")),
    "IQ2_XXS": _Mix(19, "IQ2_XXS", _iq2_rules("Q2_K")),
}
# fmt: on
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
_FLOAT_TYPES = ("F32", "F16", "BF16")
_MXFP4_FILE_TYPE = 38

# For rows that are no multiple of 256, a type with blocks of 32 and at least as many bits.
_SMALL_BLOCK_TYPES = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_SMALL_BLOCK_I_QUANT = "IQ4_NL"

# The first that occurs in a tensor's name gives its role.
_ROLES: dict[str, _Role] = {
    "attn_qkv.weight": "value",
    "attn_kv_b.weight": "value",
    "attn_v.weight": "value",
    "attn_k.weight": "key",
    "attn_q.weight": "query",
    "attn_output.weight": "attention_output",
    "ffn_up": "up",
    "ffn_gate": "gate",
    "ffn_down": "down",
}
_HEAD = "output.weight"
_EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
_LAYER = re.compile(r"blk\.(\d+)\.")

# Matrices that stay in floats: they are small, or choose among experts or tokens, or are not used in a matmul.
_NEVER_QUANTIZED = re.compile(
    r"(_norm|ffn_gate_inp|ffn_gate_tid2eid|engram_gate|indexer\.[kq]_proj)\.weight|per_layer_model_proj|ssm_conv1d"
)
_GLM5_NEXT = "glm5-next"
_GLM5_NEXT_NEVER_QUANTIZED = re.compile(
    r"hc_|indexer\.(attn_q_b|attn_k|proj)|indexer_compressor_(gate|ape)|"
    r"(ssm_[fg]_[ab]|ssm_beta|attn_kv_a_mqa|attn_[kv]_b)\.weight"
)
_GLM5_NEXT_IN_Q8_0 = re.compile(r"attn_q_[ab]|nextn\.eh_proj")


def _can_be_written(mix: _Mix) -> bool:
    types = {mix.type, *(rule.type for rule in mix.rules)}
    return types <= ENCODABLE_TYPES.keys()


TYPE_NAMES = tuple(name for name, mix in _MIXES.items() if _can_be_written(mix))
"""The mixes that can be written, from the largest to the smallest."""


def mix_name(text: str) -> str:
    """Returns the name in `TYPE_NAMES` that a user means, who may use any letter case or one of llama.cpp's aliases."""
    name = text.strip().upper().replace("-", "_")
    name = _ALIASES.get(name, name)
    if name not in TYPE_NAMES:
        raise TightfitError(f"{text!r:.40} is not a type that can be written. Choose from: {', '.join(TYPE_NAMES)}.")
    return name


def is_quantizable(tensor: TensorEntry, architecture: str) -> bool:
    """Returns whether llama.cpp ever quantizes a tensor."""
    is_matrix = prod(tensor.shape[:-1]) > 1
    if architecture == _GLM5_NEXT and _GLM5_NEXT_NEVER_QUANTIZED.search(tensor.name):
        return False
    return is_matrix and tensor.name.endswith("weight") and not _NEVER_QUANTIZED.search(tensor.name)


def fitting_type(type: str, columns: int) -> str:
    """Returns `type` if its blocks divide a row, and otherwise the type that llama.cpp takes in its place."""
    small_block_type = _SMALL_BLOCK_I_QUANT if type.startswith("IQ") else _SMALL_BLOCK_TYPES.get(type, type)
    fitting = (each for each in (type, small_block_type) if columns % TYPES_BY_NAME[each].block_weights == 0)
    return next(fitting, "F16")


def mixed_types(name: str, tensors: Sequence[TensorEntry], metadata: Metadata, *, calibrated: bool) -> dict[str, str]:
    """Returns the type of each of a model's tensors, by name. Those that are never quantized keep the type they have.

    Args:
        metadata: `general.architecture` and the architecture's settings.
        calibrated: Whether to choose as llama.cpp does when it has an importance matrix.
    """
    mix = _MIXES[mix_name(name)]
    model = _ModelShape(metadata, tensors)
    types = {tensor.name: tensor.dtype for tensor in tensors}
    ranks: Counter[_Role] = Counter()
    for tensor in sorted(tensors, key=lambda tensor: (_layer_of(tensor), tensor.name)):
        if is_quantizable(tensor, model.architecture):
            role = model.role_of(tensor)
            place = model.place_of(tensor, role=role, rank=ranks[role], calibrated=calibrated)
            ranks[role] += 1
            types[tensor.name] = fitting_type(_choose_type(mix, model, tensor, role, place), tensor.shape[-1])
    return types


def file_type_id(name: str | None, bytes_by_type: Mapping[str, int]) -> int:
    """Returns `general.file_type` for a mix or, without a `name`, for the mix whose main type has the most bytes.

    Programs only show it, since each tensor states its own type.
    """
    if name is not None:
        return _MIXES[mix_name(name)].id
    main_type = max(sorted(bytes_by_type), key=bytes_by_type.__getitem__, default="F32")
    if main_type == "MXFP4":
        return _MXFP4_FILE_TYPE
    named_alike = _MIXES.get(_ALIASES.get(main_type, main_type), _MIXES["F32"])
    candidates = [named_alike, *_MIXES.values()]
    return next((mix for mix in candidates if mix.type == main_type), named_alike).id


class _ModelShape:
    """What the rules depend on in a model as a whole."""

    def __init__(self, metadata: Metadata, tensors: Sequence[TensorEntry]) -> None:
        self.architecture = str(metadata["general.architecture"].value)

        def setting(key: str, default: int) -> int:
            """Of a setting that is given for each layer, llama.cpp looks at the first."""
            value = metadata.get(f"{self.architecture}.{key}")
            return default if value is None else int(np.asarray(value.value).flat[0])

        self._layers = setting("block_count", 0)
        self._experts = setting("expert_count", 0)
        heads = setting("attention.head_count", 0)
        key_heads = setting("attention.head_count_kv", heads)
        self._queries_per_key = heads // key_heads if key_heads else 0
        self._is_tied = all(tensor.name != _HEAD for tensor in tensors)
        self._value_count = sum(self.role_of(tensor) == "value" for tensor in tensors)
        is_grouped_llama = self.architecture == "llama" and heads != key_heads
        self.is_70b = self._layers == 80 and (is_grouped_llama or self.architecture == "qwen2")
        """Whether llama.cpp takes it for one of the models of about 70B, whose values get at least five bits."""

    def role_of(self, tensor: TensorEntry) -> _Role:
        if tensor.name in _EMBEDDINGS:
            return "head" if self._is_tied else "embedding"
        if tensor.name == _HEAD:
            return "head"
        return next((role for part, role in _ROLES.items() if part in tensor.name), "other")

    def place_of(self, tensor: TensorEntry, *, role: _Role, rank: int, calibrated: bool) -> _Place:
        return _Place(
            layer=_layer_of(tensor) if self._experts > 1 and role != "value" else rank,
            layers=self._value_count if role == "value" else self._layers,
            rank=rank,
            queries_per_key=self._queries_per_key,
            experts=self._experts,
            calibrated=calibrated,
        )


def _layer_of(tensor: TensorEntry) -> int:
    match = _LAYER.match(tensor.name)
    return int(match[1]) if match else -1


def _choose_type(mix: _Mix, model: _ModelShape, tensor: TensorEntry, role: _Role, place: _Place) -> str:
    if mix.type in _FLOAT_TYPES:
        return mix.type
    if model.architecture == _GLM5_NEXT and _GLM5_NEXT_IN_Q8_0.search(tensor.name):
        return "Q8_0"
    if role == "head" and tensor.shape[-1] % TYPES_BY_NAME[mix.type].block_weights:
        return "Q8_0"
    applying = (rule for rule in mix.rules if rule.role == role and all(holds(place) for holds in rule.conditions))
    type = next((rule.type for rule in applying), mix.type)
    if role == "value" and model.is_70b and type in ("Q3_K", "Q4_K") and not mix.type.startswith("IQ2"):
        return "Q5_K"
    return type
