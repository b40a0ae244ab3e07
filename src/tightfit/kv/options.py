"""The options of the KV cache, parsed from the `--kv` flags and checked as far as is possible without a model."""

import re
from dataclasses import dataclass

from tightfit.errors import TightfitError
from tightfit.kv.codecs import EXACT, CodecPair
from tightfit.kv.eviction import KVLimit
from tightfit.ops import PAGE_TOKENS

_DEFAULT_MAX_KL = 0.01


@dataclass(frozen=True)
class KVOptions:
    """How the user wants the KV cache stored: with which codecs, and within what limit."""

    codecs: tuple[CodecPair, ...] = (EXACT,)
    """One pair for all the layers that attend, or one for each."""
    limit: KVLimit | None = None
    auto_max_kl: float | None = None
    """For `--kv auto`, until the codecs have been chosen: the most KL divergence that they may cause, in nats."""

    @classmethod
    def parse(
        cls,
        kv: str | None = None,
        limit: int | None = None,
        policy: str | None = None,
        window: int | None = None,
        bands: int | None = None,
    ) -> "KVOptions":
        """Parses the values of `--kv`, `--kv-limit`, `--kv-policy`, `--kv-window` and `--kv-bands`."""
        kv_limit = KVLimit.from_options(limit, policy, window, bands)
        text = "exact" if kv is None else str(kv).strip().lower()
        if text.partition(":")[0] == "auto":
            return cls(limit=kv_limit, auto_max_kl=_parse_max_kl(text))
        codecs = tuple(CodecPair.parse(pair) for pair in text.split(","))
        return cls(codecs=codecs, limit=kv_limit)

    def require_gpu_support(self) -> None:
        """Refuses what the GPU's kernels cannot do. They read only exact pages and uniform codes, and never evict."""
        if self.limit:
            raise TightfitError("--kv-limit does not run on a GPU. Use --kv affine4 there, or --device cpu.")
        if self.auto_max_kl:
            unsupported = ["auto"]
        else:
            unsupported = [str(codec) for pair in self.codecs for codec in pair if not codec.runs_on_gpu]
        if unsupported:
            raise TightfitError(
                f"--kv {unsupported[0]} does not run on a GPU. "
                "These do: exact, int8, affine2|3|4|8 and symmetric2|3|4|8. Use one of them, or --device cpu."
            )

    def arguments(self) -> tuple[str, int | None, str | None, int | None, int | None]:
        """Returns the arguments from which `parse` rebuilds these options. The codecs must have been chosen."""
        codecs = ",".join(map(str, self.codecs))
        limit = self.limit
        if limit is None:
            return codecs, None, None, None, None
        window = _optional_tokens(limit.requested_window_pages)
        bands = _optional_tokens(limit.requested_band_pages)
        return codecs, limit.tokens, limit.policy, window, bands


EXACT_KV = KVOptions()


def _parse_max_kl(text: str) -> float:
    """Returns the KL limit of `auto` or `auto:kl=NATS`."""
    if match := re.fullmatch(r"auto(?::\s*kl\s*=\s*(\d*\.?\d+(?:e-\d\d?)?))?", text):
        max_kl = float(match[1] or _DEFAULT_MAX_KL)
        if max_kl > 0:
            return max_kl
    option = text.removeprefix("auto:")
    raise TightfitError(f"auto has no option {option!r:.40}. It takes kl=NATS, as in auto:kl=0.02.")


def _optional_tokens(pages: int | None) -> int | None:
    return None if pages is None else pages * PAGE_TOKENS
