"""The `bench` job: measures the memory, speed and accuracy of several KV caches, on one model at several contexts."""

from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from tightfit.config import EngineConfig
from tightfit.engine.kv_tuner import resolve_auto_kv
from tightfit.engine.loader import parse_kv
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.errors import TightfitError, check_integer
from tightfit.jobs.bench import haystack
from tightfit.jobs.bench.context_lengths import MAX_CONTEXT
from tightfit.jobs.bench.haystack import Haystack
from tightfit.jobs.bench.measurement import KVCacheMeasurement, KVCacheResult
from tightfit.kv.cache_shape import can_evict
from tightfit.kv.eviction import POLICIES
from tightfit.kv.options import EXACT_KV, KVOptions
from tightfit.platform.folders import TemporaryFile
from tightfit.progress import Progress
from tightfit.runtime.model_loader import ModelSpec
from tightfit.sizes import MB, round_up
from tightfit.text.text_splitter import ENCODING_BYTES
from tightfit.text.tokenizer import Tokenizer

_MIN_PROMPT_TOKENS = 2
_CONTINUATION_TOKENS = 64
_DEFAULT_CPU_CODECS = ("int8", "affine4", "rotated3")
_DEFAULT_GPU_CODECS = ("int8", "affine4", "affine3")
_DEFAULT_KV_LIMIT = 512


def caches_to_compare(
    codecs: Sequence[str] = (),
    policies: Sequence[str] = (),
    *,
    limits: EngineConfig | None = None,
    spec: ModelSpec,
) -> dict[str, KVOptions]:
    """Returns the caches to compare by name, the exact one first.

    By default they are a few codecs and, where the model `spec` can have a limit, every eviction policy. `limits` has
    the sizes for the policies.
    """
    limits = limits or EngineConfig()
    has_limits = limits != limits.with_exact_kv()
    if not (codecs or policies or has_limits):
        on_gpu = spec.device.gpu is not None
        codecs = _DEFAULT_GPU_CODECS if on_gpu else _DEFAULT_CPU_CODECS
        has_limits = not on_gpu and can_evict(spec.weight_map.needs.attention_specs)
    if has_limits and not policies:
        policies = list(POLICIES)

    options = {"exact": EXACT_KV}
    for codec in codecs:
        options[codec.strip().lower()] = KVOptions.parse(codec)

    limit = _DEFAULT_KV_LIMIT if limits.kv_limit is None else limits.kv_limit
    policies = [policy.strip().lower() for policy in policies]
    for policy in policies:
        config = replace(limits, kv_limit=limit, kv_policy=policy)
        if policy != "spectral" and "spectral" in policies:  # --kv-bands is meant for that one, and others refuse it
            config = replace(config, kv_bands=None)
        options[f"{policy} {limit}"] = parse_kv(config)
    return options


class KVCacheBenchmark:
    """A benchmark of KV caches that is ready to `run`. Creating it makes every check that needs no weight."""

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
        """The first of `caches` is the reference. `afterwards` is the bytes that the caller needs after the run."""
        model.spec.require_generation()
        tokenizer = model.prompts.require_tokenizer()
        decoder = model.spec.decoder
        longest_context = max(contexts)
        check_integer("--repeats", repeats, 1, max(1, MAX_CONTEXT // longest_context))
        if longest_context > decoder.max_context:
            raise TightfitError(
                f"A context of {longest_context:,} tokens is more than this model's limit of {decoder.max_context:,}."
            )
        self._planners = {
            name: model.with_kv(resolve_auto_kv(model, kv, progress=progress)) for name, kv in caches.items()
        }

        # Each repeat uses its own stretch of the text.
        stride = longest_context + _CONTINUATION_TOKENS
        ids = haystack.read(text, tokenizer, repeats * stride)
        check_integer("A token id of the tokenizer", max(ids), 0, decoder.vocab_size - 1)
        self._haystacks: dict[int, list[Haystack]] = {context: [] for context in contexts}
        for repeat in range(repeats):
            stretch = ids[repeat * stride : (repeat + 1) * stride]
            for context, tests in self._haystacks.items():
                tests.append(_fit_haystack(stretch, tokenizer, context, max_tokens=decoder.max_context, seed=repeat))

        self.steps = len(caches) * sum(test.tokens for tests in self._haystacks.values() for test in tests)
        """The total that `run` reports to `advance`: one step for each token."""
        max_tokens = max(test.tokens for test in self._haystacks[longest_context])
        self._check_budget(model, max_tokens=max_tokens, bytes_afterwards=afterwards)

    def run(self, advance: Callable[[int], None] = lambda steps: None) -> Iterator[KVCacheResult]:
        """Yields a result for each context and cache. The model is loaded anew for each."""
        for context, tests in self._haystacks.items():
            max_tokens = max(test.tokens for test in tests)
            with TemporaryFile() as reference_file:
                for index, (name, planner) in enumerate(self._planners.items()):
                    reference_file.seek(0)
                    with closing(planner.load_runner(planner.plan(max_tokens))) as runner:
                        measurement = KVCacheMeasurement(
                            runner,
                            hidden_size=planner.spec.decoder.hidden_size,
                            reference_file=reference_file,
                            is_reference=index == 0,
                            advance=advance,
                        )
                        for test in tests:
                            measurement.run(test)
                    result = measurement.result(context=context, cache=name)
                    if index == 0:
                        reference = result
                    if result.kv_bytes == reference.kv_bytes:  # no page has been encoded, so the codec's rate is untrue
                        result = replace(result, kv_bits_per_value=reference.kv_bits_per_value)
                    yield result

    def _check_budget(self, model: MemoryPlanner, *, max_tokens: int, bytes_afterwards: int) -> None:
        """Refuses a budget in which some cache cannot hold `max_tokens`."""
        planners = self._planners.values()
        if gpu := model.spec.device.gpu:
            gpu.require(max(planner.gpu_minimum(max_tokens) for planner in planners))
        during_run = max(planner.minimum(max_tokens) for planner in planners)
        outside_run = model.overhead + max(bytes_afterwards, ENCODING_BYTES)
        minimum = round_up(max(during_run, outside_run), MB)
        if model.budget.bytes < minimum:
            raise model.budget.too_small_error(minimum)


def _fit_haystack(text: "array[int]", tokenizer: Tokenizer, context: int, *, max_tokens: int, seed: int) -> Haystack:
    """Builds a test with a prompt of `context` tokens, or a shorter one if the whole test would exceed `max_tokens`."""
    full_size = haystack.build(text, tokenizer, context, _CONTINUATION_TOKENS, seed=seed)
    excess = max(0, full_size.tokens - max_tokens)
    prompt_tokens = max(_MIN_PROMPT_TOKENS, context - excess)
    return haystack.build(text, tokenizer, prompt_tokens, _CONTINUATION_TOKENS, seed=seed)
