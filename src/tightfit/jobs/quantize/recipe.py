"""`Recipe`, the options of a quantization job, which are checked against each other."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Final, Literal

from tightfit.errors import TightfitError, check_integer
from tightfit.formats.weight import GROUP, MAX_LORA_RANK

UNCHANGED_BITS = 16
"""As a number of bits, this means that a matrix is copied as it is."""
GGUF = "gguf"
"""The format of an output whose name ends so."""
SELF: Final = "self"
"""In place of a calibration file, this says that the model writes its own text."""
MIN_CALIBRATION_TOKENS = 64
_DEFAULT_BITS = 4
_MAX_CALIBRATION_TOKENS = 1 << 24
_MIN_CHUNK_TOKENS = 2
_MAX_CHUNK_TOKENS = 1 << 20
_MAX_GROUP_SIZE = 1 << 20
_SAFETENSORS_OPTIONS = ("bits", "group_size", "asymmetric", "head_bits", "embedding_bits", "only", "rank")
_HOW_TO_CALIBRATE = (
    "needs sample text: add --calibration FILE. Use 150 kB or more of what the model will see, as plain text or as "
    'JSONL with a "text" or a "messages" on each line. With --calibration self, the model writes its own.'
)


@dataclass(frozen=True)
class Recipe:
    """How to quantize a model. Each field is a flag of `quantize`, and None is a default that depends on the others.

    The journal identifies a job by these fields, so renaming one would keep a stopped job from resuming.
    """

    method: str | None = None
    format: str = "compressed-tensors"
    type: str | None = None
    bits: int | None = None
    group_size: int | None = None
    asymmetric: bool = False
    head_bits: int | None = None
    embedding_bits: int | None = None
    only: str | None = None
    size: int | None = None
    rank: int = 0
    calibration: Path | Literal["self"] | None = None
    calibration_tokens: int = 32768
    chunk_tokens: int = 512
    damp: float = 0.01
    min_expert_tokens: int = 512

    def __post_init__(self) -> None:
        self._check_format()
        if self.bits not in (None, 4, 8):
            raise TightfitError(f"--bits must be 4 or 8, not {self.bits}.")
        for part, bits in (("head", self.head_bits), ("embedding", self.embedding_bits)):
            if bits not in (None, 4, 8, UNCHANGED_BITS):
                raise TightfitError(f"--{part}-bits must be 4, 8, or 16 to leave the {part} alone, not {bits}.")
        if self.group_size is not None:
            check_integer("--group-size", self.group_size, GROUP, _MAX_GROUP_SIZE)
            if self.group_size % GROUP:
                raise TightfitError(f"--group-size must be a multiple of {GROUP}, not {self.group_size}.")
        check_integer("--rank", self.rank, 0, MAX_LORA_RANK)
        check_integer("--calibration-tokens", self.calibration_tokens, MIN_CALIBRATION_TOKENS, _MAX_CALIBRATION_TOKENS)
        check_integer("--chunk-tokens", self.chunk_tokens, _MIN_CHUNK_TOKENS, _MAX_CHUNK_TOKENS)
        check_integer("--min-expert-tokens", self.min_expert_tokens, 0)
        if not 0 <= self.damp <= 1:
            raise TightfitError(f"--damp must be from 0 to 1, not {self.damp}.")
        if self.size is not None and self.bits == 8:
            raise TightfitError("--size chooses between 4 and 8 bits for each matrix. Leave out --bits 8.")
        calibrated_options = {"--method gptq": self.gptq, "--rank": self.rank > 0, "--size": self.size is not None}
        for flag, is_set in calibrated_options.items():
            if is_set and self.calibration is None:
                raise TightfitError(f"{flag} {_HOW_TO_CALIBRATE}")

    def _check_format(self) -> None:
        if self.format != GGUF:
            if self.type is not None:
                raise TightfitError("--type is for a GGUF. Give OUT a name that ends in .gguf, or leave out --type.")
            return
        if self.type is not None and self.size is not None:
            raise TightfitError("--type and --size each choose the tensors' types. Give only one of them.")
        for option in fields(self):
            if option.name in _SAFETENSORS_OPTIONS and getattr(self, option.name) != option.default:
                flag = f"--{option.name.replace('_', '-')}"
                raise TightfitError(f"{flag} is for safetensors. A GGUF's precision is set by --type or --size.")

    @property
    def layer_bits(self) -> int:
        return self.bits or _DEFAULT_BITS

    @property
    def gptq(self) -> bool:
        """Whether the method is GPTQ, which is the default when there is a calibration file."""
        return self.method == "gptq" if self.method else self.calibration is not None

    @property
    def resolved_method(self) -> str:
        return "gptq" if self.gptq else "rtn"

    def has_enough_tokens(self, expert: int | None, tokens: int) -> bool:
        """Returns whether a Hessian of `tokens` tokens may steer GPTQ and the adapter. A dense linear's needs one."""
        min_tokens = 1 if expert is None else max(1, self.min_expert_tokens)
        return tokens >= min_tokens
