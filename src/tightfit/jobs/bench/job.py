"""What each KV cache costs and what it loses, on one model at several lengths."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from tightfit.config import EngineConfig
from tightfit.engine.kv_tuner import resolve_auto_kv
from tightfit.engine.loader import parse_kv
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.errors import TightfitError, check_integer
from tightfit.jobs.bench import haystack
from tightfit.jobs.bench.trial import Trials
from tightfit.kv.eviction import POLICIES
from tightfit.kv.options import EXACT_KV, KVOptions
from tightfit.platform.folders import TemporaryFile
from tightfit.progress import Progress
from tightfit.sizes import MB, round_up
from tightfit.text.corpus import ENCODING_BYTES

LEAST_CONTEXT, MOST_CONTEXT = 16, 1 << 20
_MOST_CONTEXTS = 32
_SEQUEL = 64
_USUAL_CODECS, _USUAL_LIMIT = ("int8", "affine4", "rotated3"), 512
_CARD_CODECS = "int8", "affine4", "affine3"


@dataclass(frozen=True)
class Row:
    context: int
    cache: str
    kv_bytes: int
    kv_bits_per_value: float
    peak_memory_bytes: int
    prefill_seconds: float
    first_token_seconds: float
    seconds_per_token: float
    kl: float
    cosine: float
    needle_recall: dict[int, float]
    """By depth, in percent."""


def parse_contexts(text: str, name: str = "--contexts") -> list[int]:
    words = text.replace(",", " ").replace(";", " ").split()
    if not 0 < len(words) <= _MOST_CONTEXTS or not all(word.isdecimal() and len(word) < 9 for word in words):
        raise TightfitError(f"{name} takes up to {_MOST_CONTEXTS} lengths, such as 128,512,2048, not {text!r:.60}.")
    return sorted({check_integer("A context", int(word), LEAST_CONTEXT, MOST_CONTEXT) for word in words})


def caches(
    codecs: Sequence[str] = (),
    policies: Sequence[str] = (),
    *,
    limits: EngineConfig | None = None,
    on_gpu: bool = False,
) -> dict[str, KVOptions]:
    """Returns the caches to compare by name, the exact one first. By default they are some codecs and every policy.

    `limits` has the sizes for the policies.
    """
    limits = limits or EngineConfig()
    has_limits = limits != limits.with_exact_kv()
    if not (codecs or policies or has_limits):
        codecs = _CARD_CODECS if on_gpu else _USUAL_CODECS
        has_limits = not on_gpu
    found = {"exact": EXACT_KV} | {codec.strip().lower(): KVOptions.parse(codec) for codec in codecs}

    limit = _USUAL_LIMIT if limits.kv_limit is None else limits.kv_limit
    policies = [policy.strip().lower() for policy in policies or (POLICIES if has_limits else ())]
    for policy in policies:
        config = replace(limits, kv_limit=limit, kv_policy=policy)
        if policy != "spectral" and "spectral" in policies:
            config = replace(config, kv_bands=None)
        found[f"{policy} {limit}"] = parse_kv(config)
    return found


class Bench:
    """A job that has been checked in every way that needs no weight, and is ready to `run`."""

    def __init__(
        self,
        model: MemoryPlanner,
        contexts: Sequence[int],
        caches: Mapping[str, KVOptions],
        text: Path | None = None,
        repeats: int = 1,
        afterwards: int = 0,
        progress: Progress | None = None,
    ) -> None:
        """`afterwards` is the room that the caller needs once the job has run."""
        model.spec.require_generation()
        tokenizer, longest = model.prompts.require_tokenizer(), model.spec.decoder.max_context
        check_integer("--repeats", repeats, 1, max(1, MOST_CONTEXT // max(contexts)))
        if max(contexts) > longest:
            raise TightfitError(
                f"A context of {max(contexts):,} tokens is more than this model's limit of {longest:,}."
            )
        self._planners = {
            name: model.with_kv(resolve_auto_kv(model, kv, progress=progress)) for name, kv in caches.items()
        }
        stride = max(contexts) + _SEQUEL
        ids = haystack.read(text, tokenizer, repeats * stride)
        check_integer("A token id of the tokenizer", max(ids), 0, model.spec.decoder.vocab_size - 1)

        def fitting(context: int, seed: int) -> haystack.Haystack:
            """What follows the prompt must be inside the model's limit too."""
            whole = haystack.build(part := ids[seed * stride :][:stride], tokenizer, context, _SEQUEL, seed)
            return haystack.build(part, tokenizer, max(2, context - max(0, whole.tokens - longest)), _SEQUEL, seed)

        self._texts = {context: [fitting(context, seed) for seed in range(repeats)] for context in contexts}
        self.steps = len(caches) * sum(each.tokens for texts in self._texts.values() for each in texts)
        most = max(each.tokens for each in self._texts[max(contexts)])
        if gpu := model.spec.device.gpu:
            gpu.require(max(each.gpu_minimum(most) for each in self._planners.values()))
        least = max(each.minimum(most) for each in self._planners.values())
        if model.budget.bytes < (least := round_up(max(least, model.overhead + max(afterwards, ENCODING_BYTES)), MB)):
            raise model.budget.too_small_error(least)

    def run(self, advance: Callable[[int], None] = lambda steps: None) -> Iterator[Row]:
        for context, texts in self._texts.items():
            with TemporaryFile() as reference:
                for number, (name, planner) in enumerate(self._planners.items()):
                    reference.seek(0)
                    with closing(planner.load_runner(planner.plan(max(text.tokens for text in texts)))) as runner:
                        trials = Trials(runner, planner.spec.decoder.hidden_size, reference, not number, advance)
                        for text in texts:
                            trials.run(text)
                    yield _row(context, name, trials)


def _row(context: int, name: str, trials: Trials) -> Row:
    seconds = (fmean(trials.seconds[part]) for part in ("prefill", "first", "token"))
    kl, cosine = trials.logits.scores(1).kl or 0.0, trials.states.scores(1).cosine or 0.0
    recall = {depth: fmean(trials.recalled[depth]) for depth in sorted(trials.recalled)}
    return Row(context, name, *trials.usage, trials.peak, *seconds, kl, cosine, recall)  # type: ignore[call-arg,arg-type]
