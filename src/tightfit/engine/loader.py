"""From an `EngineConfig` to a `MemoryPlanner`: opens the hardware, the model, its tokenizer and any draft."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from tightfit import ops
from tightfit.checkpoint.gguf.variants import SeveralVariantsError
from tightfit.checkpoint.source import AUTO_DISK_CAP
from tightfit.cluster.connect import connect
from tightfit.config import EngineConfig, PathOrRepo
from tightfit.engine.draft import DraftSpec, is_named, open_draft
from tightfit.engine.kv_tuner import resolve_auto_kv
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.engine.mtp_draft import MtpDraftSpec
from tightfit.engine.prompt_cache_options import PromptCacheOptions
from tightfit.engine.prompt_encoder import PromptEncoder
from tightfit.engine.variant_report import describe_variants
from tightfit.errors import CheckpointError, TightfitError
from tightfit.kv.options import EXACT_KV, KVOptions
from tightfit.memory.budget import Budget
from tightfit.progress import Progress
from tightfit.runtime.model_loader import PRISM_MAX_TOKENS, ModelSpec, open_model

if TYPE_CHECKING:
    from tightfit.cluster.client import ClusterClient
    from tightfit.cluster.membership import Membership


class Hardware(NamedTuple):
    """What a job may use. Several models of one job share it."""

    budget: Budget
    gpu: ops.Gpu | None = None
    cluster_client: "ClusterClient | None" = None
    """With one, the layers run on a cluster, and the budget is for this process alone."""


@contextmanager
def open_hardware(config: EngineConfig, *, whole_process: bool) -> Iterator[Hardware]:
    """Sets the budget, and opens any GPU or cluster.

    A command's budget covers its `whole_process`. Inside a user's program, it covers the growth from now on.
    """
    budget = Budget(config.memory, whole_process=whole_process)
    gpu = ops.open_gpu(config.device, config.gpu_memory, config.cluster, whole_process=whole_process)
    with connect(config) as cluster_client:
        yield Hardware(budget=budget, gpu=gpu, cluster_client=cluster_client)


def parse_kv(config: EngineConfig) -> KVOptions:
    """Returns the KV cache's options, checked as far as that needs no model."""
    return KVOptions.parse(
        config.kv, limit=config.kv_limit, policy=config.kv_policy, window=config.kv_window, bands=config.kv_bands
    )


def open_model_on(config: EngineConfig, hardware: Hardware, *, positions: int | None) -> ModelSpec:
    """Opens a model for this hardware. A cluster's client needs few weights, so it fetches them by the range."""
    if hardware.cluster_client and config.disk is None:
        config = replace(config, disk=AUTO_DISK_CAP)
    try:
        return open_model(config, positions=positions, gpu=hardware.gpu)
    except SeveralVariantsError as error:
        if hardware.cluster_client:  # the budget is then not what limits the model
            raise
        raise CheckpointError(_describe_variants(error, config, hardware)) from None


def join_cluster(spec: ModelSpec, hardware: Hardware) -> "Membership | None":
    """Finds the cluster's nodes that have this model. Returns None if the model runs in this process."""
    if hardware.cluster_client is None:
        return None
    from tightfit.cluster.membership import Membership

    return Membership(hardware.cluster_client, spec.base_checkpoint)


def create_planner(
    config: EngineConfig,
    hardware: Hardware,
    *,
    computes_logits: bool = True,
    progress: Progress | None = None,
    guest: MemoryPlanner | None = None,
) -> MemoryPlanner:
    """Opens all that an engine needs but its weights. A `guest` from `open_embedding_model` shares its budget.

    Only `--kv auto` reads weights here, once for a model, and only if there is a `progress` to report to.
    """
    kv = parse_kv(config)
    prompt_cache = PromptCacheOptions.from_config(config)
    if hardware.gpu:
        kv.require_gpu_support()

    # With a limit, positions count within the cache, and so the text may be longer than the model's own limit.
    positions = min(kv.limit.tokens, config.context or kv.limit.tokens) if kv.limit else config.context
    spec = open_model_on(config, hardware, positions=positions)
    if spec.is_prism:
        _refuse_generation_options(spec, config, kv, kind="Sarvam Prism")
        _check_prism_context(config)
    if spec.decoder.is_encoder:
        _refuse_generation_options(spec, config, kv, kind="an encoder")
    _check_positions(spec, has_kv_limit=kv.limit is not None)
    if spec.is_prism or spec.decoder.is_encoder or not computes_logits:
        spec = replace(spec, computes_logits=False)
    membership = join_cluster(spec, hardware)
    _ = spec.weight_map  # a damaged checkpoint is refused before its tokenizer is parsed

    prompts = PromptEncoder(
        spec.checkpoint,
        spec.decoder.vocab_size,
        use_generation_config=config.uses_generation_config,
        chat_template=config.chat_template,
    )
    draft: DraftSpec | None = None
    if is_named(config.draft, "mtp"):
        draft = MtpDraftSpec(spec, budget=hardware.budget.bytes, on_cluster=membership is not None)
    elif config.draft is not None or membership is None:
        draft = open_draft(config.draft, target=spec, prompts=prompts, kv=kv)
    planner = MemoryPlanner(
        spec,
        budget=hardware.budget,
        prompts=prompts,
        kv=KVOptions(limit=kv.limit) if kv.auto_max_kl else kv,
        asked_context=config.context,
        draft=draft,
        membership=membership,
        guest=guest,
    )
    if prompt_cache:
        planner = planner.with_prompt_cache(prompt_cache)
    if kv.auto_max_kl:
        return planner.with_kv(resolve_auto_kv(planner, kv, progress=None if membership else progress))
    return planner


def open_embedding_model(
    model: PathOrRepo | None, budget: Budget, *, context: int | None, threads: int | None
) -> MemoryPlanner | None:
    """Opens what `--embedding-model` names, if anything. It runs on this process's CPU, wherever MODEL runs."""
    if model is None:
        if context is not None:
            raise TightfitError("--embedding-context needs --embedding-model. For MODEL itself, use --context.")
        return None
    config = EngineConfig(model=model, context=context, threads=threads)
    spec = replace(open_model_on(config, Hardware(budget), positions=context), computes_logits=False)
    _check_positions(spec, has_kv_limit=False)
    _ = spec.weight_map
    prompts = PromptEncoder(spec.checkpoint, spec.decoder.vocab_size, use_generation_config=False)
    prompts.require_tokenizer()
    guest = MemoryPlanner(
        spec,
        budget=budget,
        prompts=prompts,
        kv=EXACT_KV,
        asked_context=context,
        draft=None,
        membership=None,
        is_guest=True,
    )
    guest.require_embedder()
    return guest


def _describe_variants(choice: SeveralVariantsError, config: EngineConfig, hardware: Hardware) -> str:
    """Returns the message that lists the GGUF models of a folder or a repo, with what each would do in the budget."""
    on_hub = not os.path.isdir(choice.repo)
    if not on_hub:
        config = replace(config, subfolder=None)  # the folder's name includes it

    def plan_variant(name: str) -> MemoryPlanner:
        return create_planner(replace(config, model=name), hardware)

    return describe_variants(choice, hardware.budget, on_hub=on_hub, create_planner=plan_variant)


def _refuse_generation_options(spec: ModelSpec, config: EngineConfig, kv: KVOptions, *, kind: str) -> None:
    """Refuses the options that are for a causal model's KV cache or its answers. The model is of another `kind`."""
    conflicts = {
        "--kv-limit": kv.limit is not None,
        "--kv": kv != EXACT_KV,
        "--prompt-cache": config.prompt_cache is not None,
        "--draft": config.draft is not None and not is_named(config.draft, "none"),
        "--sticky-experts": config.sticky_experts is not None,
    }
    for flag, is_set in conflicts.items():
        if is_set:
            raise TightfitError(
                f"{spec.name} is {kind}, which generates no text and keeps no KV cache. Leave out {flag}."
            )


def _check_prism_context(config: EngineConfig) -> None:
    if config.context and config.context > PRISM_MAX_TOKENS:
        raise TightfitError(
            f"A context of {config.context:,} tokens is more than Sarvam Prism's limit of {PRISM_MAX_TOKENS:,}."
        )


def _check_positions(spec: ModelSpec, *, has_kv_limit: bool) -> None:
    if spec.positions is None or spec.positions <= spec.decoder.max_context:
        return
    excess = f"of {spec.positions:,} tokens is more than this model's limit of {spec.decoder.max_context:,}."
    if has_kv_limit:
        raise TightfitError(f"A --kv-limit {excess}")
    if spec.decoder.is_encoder:
        raise TightfitError(f"A context {excess}")
    raise TightfitError(f"A context {excess} With --kv-limit, a text may be longer.")
