"""What the `--kv` flags ask for, checked as far as that needs no model."""

import re
from dataclasses import dataclass

from tightfit.errors import TightfitError
from tightfit.kv.codecs import EXACT, CodecPair
from tightfit.kv.eviction import KVLimit
from tightfit.ops import PAGE_TOKENS

_USUAL_KL = 0.01


@dataclass(frozen=True)
class KVOptions:
    codecs: tuple[CodecPair, ...] = (EXACT,)
    """One for all the layers that attend, or one for each."""
    limit: KVLimit | None = None
    auto: float | None = None
    """The most KL, while the codecs are still to be chosen."""

    @classmethod
    def parse(
        cls,
        kv: str | None = None,
        limit: int | None = None,
        policy: str | None = None,
        window: int | None = None,
        bands: int | None = None,
    ) -> "KVOptions":
        bounded, text = KVLimit.of(limit, policy, window, bands), "exact" if kv is None else str(kv).strip().lower()
        if text.partition(":")[0] != "auto":
            return cls(tuple(map(CodecPair.parse, text.split(","))), bounded)
        match = re.fullmatch(r"auto(?::\s*kl\s*=\s*(\d*\.?\d+(?:e-\d\d?)?))?", text)
        if not match or not (most := float(match[1] or _USUAL_KL)):
            raise TightfitError(f"auto has no option {text[5:]!r:.40}. It takes kl=NATS, as in auto:kl=0.02.")
        return cls(limit=bounded, auto=most)

    def require_gpu_support(self) -> None:
        """A card's kernels read exact pages and evenly spaced codes, which stay where they were written."""
        if self.limit:
            raise TightfitError("--kv-limit does not run on a GPU. Use --kv affine4 there, or --device cpu.")
        others = ["auto"] if self.auto else [str(each) for pair in self.codecs for each in pair if not each.on_gpu]
        if others:
            raise TightfitError(
                f"--kv {others[0]} does not run on a GPU. These do: exact, int8, affine2|3|4|8 and symmetric2|3|4|8. "
                "Use one of them, or --device cpu."
            )

    def arguments(self) -> tuple[str, int | None, str | None, int | None, int | None]:
        """From which `parse` makes it again, once the codecs are chosen."""
        codecs, limit = ",".join(map(str, self.codecs)), self.limit
        if limit is None:
            return codecs, None, None, None, None
        window, bands = (pages and pages * PAGE_TOKENS for pages in (limit.asked_window, limit.asked_bands))
        return codecs, limit.tokens, limit.policy, window, bands


EXACT_KV = KVOptions()
