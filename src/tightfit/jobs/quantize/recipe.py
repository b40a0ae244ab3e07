"""The options of a job, checked against each other."""

from dataclasses import dataclass
from pathlib import Path

from tightfit.errors import TightfitError, check_integer
from tightfit.formats.weight import GROUP, LARGEST_RANK

UNCHANGED_BITS = 16
LEAST_TOKENS, _MOST_TOKENS = 64, 1 << 24
_HOW_TO_CALIBRATE = (
    "needs sample text: add --calibration FILE. Use 150 kB or more of what the model will see, as plain text or as "
    'JSONL with a "text" or a "messages" on each line.'
)


@dataclass(frozen=True)
class Recipe:
    """Each field is a flag of `quantize`. None is a default that depends on the others."""

    method: str | None = None
    format: str = "compressed-tensors"
    bits: int = 4
    group_size: int | None = None
    asymmetric: bool = False
    head_bits: int | None = None
    embedding_bits: int | None = None
    only: str | None = None
    size: int | None = None
    rank: int = 0
    calibration: Path | None = None
    calibration_tokens: int = 32768
    chunk_tokens: int = 512
    damp: float = 0.01
    min_expert_tokens: int = 512

    def __post_init__(self) -> None:
        if self.bits not in (4, 8):
            raise TightfitError(f"--bits must be 4 or 8, not {self.bits}.")
        for part, bits in (("head", self.head_bits), ("embedding", self.embedding_bits)):
            if bits not in (None, 4, 8, UNCHANGED_BITS):
                raise TightfitError(f"--{part}-bits must be 4, 8, or 16 to leave the {part} alone, not {bits}.")
        if self.group_size is not None and check_integer("--group-size", self.group_size, GROUP, 1 << 20) % GROUP:
            raise TightfitError(f"--group-size must be a multiple of {GROUP}, not {self.group_size}.")
        check_integer("--rank", self.rank, 0, LARGEST_RANK)
        check_integer("--calibration-tokens", self.calibration_tokens, LEAST_TOKENS, _MOST_TOKENS)
        check_integer("--chunk-tokens", self.chunk_tokens, 2, 1 << 20)
        check_integer("--min-expert-tokens", self.min_expert_tokens, 0)
        if not 0 <= self.damp <= 1:
            raise TightfitError(f"--damp must be from 0 to 1, not {self.damp}.")
        if self.size is not None and self.bits == 8:
            raise TightfitError("--size chooses between 4 and 8 bits for each matrix. Leave out --bits 8.")
        needing = {"--method gptq": self.gptq, "--rank": self.rank > 0, "--size": self.size is not None}
        if self.calibration is None and any(needing.values()):
            raise TightfitError(f"{next(filter(needing.get, needing))} {_HOW_TO_CALIBRATE}")

    def trusts(self, expert: int | None, tokens: int) -> bool:
        """Whether a Hessian of so many tokens may decide anything."""
        return tokens >= (1 if expert is None else max(1, self.min_expert_tokens))

    @property
    def gptq(self) -> bool:
        return self.method == "gptq" if self.method else self.calibration is not None
