"""What each KV cache costs and what it loses, on one model at several lengths."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from tightfit.api.blueprint import Blueprint
from tightfit.errors import TightfitError, check_integer
from tightfit.jobs.bench import haystack
from tightfit.jobs.bench.trial import Trials
from tightfit.kv.eviction import POLICIES
from tightfit.kv.options import EXACT_KV, KVOptions
from tightfit.platform.folders import TemporaryFile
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
    codecs: Sequence[str],
    policies: Sequence[str],
    limit: int | None,
    window: int | None,
    bands: int | None,
    on_gpu: bool = False,
) -> dict[str, KVOptions]:
    """By their names, the exact one first. If none is asked for, there are some codecs and every policy."""
    limited = any(each is not None for each in (limit, window, bands))
    if not (codecs or policies or limited):
        codecs, limited = _CARD_CODECS if on_gpu else _USUAL_CODECS, not on_gpu
    found = {"exact": EXACT_KV} | {codec.strip().lower(): KVOptions.parse(codec) for codec in codecs}
    limit = _USUAL_LIMIT if limit is None else limit
    policies = [each.strip().lower() for each in policies or POLICIES * limited]
    for policy in policies:
        found[f"{policy} {limit}"] = KVOptions.parse(
            None, limit, policy, window, bands if policy == "spectral" or "spectral" not in policies else None
        )
    return found


class Bench:
    """A job that has been checked in every way that needs no weight, and is ready to `run`."""

    def __init__(
        self,
        model: Blueprint,
        contexts: Sequence[int],
        caches: Mapping[str, KVOptions],
        text: Path | None = None,
        repeats: int = 1,
        afterwards: int = 0,
    ) -> None:
        """`afterwards` is the room that the caller needs once the job has run."""
        model.require_head()
        tokenizer, longest = model.prompts.require_tokenizer(), model.decoder.max_context
        check_integer("--repeats", repeats, 1, max(1, MOST_CONTEXT // max(contexts)))
        if max(contexts) > longest:
            raise TightfitError(
                f"A context of {max(contexts):,} tokens is more than this model's limit of {longest:,}."
            )
        self._blueprints = {name: model.with_kv(options) for name, options in caches.items()}
        stride = max(contexts) + _SEQUEL
        ids = haystack.read(text, tokenizer, repeats * stride)
        check_integer("A token id of the tokenizer", max(ids), 0, model.decoder.vocab_size - 1)

        def fitting(context: int, seed: int) -> haystack.Haystack:
            """What follows the prompt must be inside the model's limit too."""
            whole = haystack.build(part := ids[seed * stride :][:stride], tokenizer, context, _SEQUEL, seed)
            return haystack.build(part, tokenizer, max(2, context - max(0, whole.tokens - longest)), _SEQUEL, seed)

        self._texts = {context: [fitting(context, seed) for seed in range(repeats)] for context in contexts}
        self.steps = len(caches) * sum(each.tokens for texts in self._texts.values() for each in texts)
        most = max(each.tokens for each in self._texts[max(contexts)])
        if gpu := model.device.gpu:
            gpu.require(max(each.gpu_minimum(most) for each in self._blueprints.values()))
        least = max(each.minimum(most) for each in self._blueprints.values())
        if model.budget.bytes < (least := round_up(max(least, model.overhead + max(afterwards, ENCODING_BYTES)), MB)):
            raise model.budget.too_small_error(least)

    def run(self, advance: Callable[[int], None] = lambda steps: None) -> Iterator[Row]:
        for context, texts in self._texts.items():
            with TemporaryFile() as reference:
                for number, (name, blueprint) in enumerate(self._blueprints.items()):
                    reference.seek(0)
                    with closing(blueprint.runner(blueprint.plan(max(text.tokens for text in texts)))) as runner:
                        trials = Trials(runner, blueprint.decoder.hidden_size, reference, not number, advance)
                        for text in texts:
                            trials.run(text)
                    yield _row(context, name, trials)


def _row(context: int, name: str, trials: Trials) -> Row:
    seconds = (fmean(trials.seconds[part]) for part in ("prefill", "first", "token"))
    kl, cosine = trials.logits.scores(1).kl or 0.0, trials.states.scores(1).cosine or 0.0
    recall = {depth: fmean(trials.recalled[depth]) for depth in sorted(trials.recalled)}
    return Row(context, name, *trials.usage, trials.peak, *seconds, kl, cosine, recall)  # type: ignore[call-arg,arg-type]
