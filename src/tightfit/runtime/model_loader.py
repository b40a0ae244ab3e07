"""Opens a model: its config, its tensors' headers and its kernels. No weight is read here.

`open_model` is the only place that does so. The engine, a draft, a cluster's node and every job all call it, so they
choose the same kernels and make the same checks.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from tightfit import ops
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.gguf.tensor_names import mtp_tensors
from tightfit.checkpoint.tensor_index import INDEX_FILE
from tightfit.config import EngineConfig
from tightfit.errors import CheckpointError, TightfitError
from tightfit.formats.resolver import WeightResolver
from tightfit.memory.weight_map import WeightMap
from tightfit.models.decoder import DecoderModel
from tightfit.models.mtp import build_mtp_head
from tightfit.models.registry import build_decoder, non_generative_architecture
from tightfit.platform import process

JOINT_HEAD_CONFIG = "joint_head_config.json"
JOINT_HEAD_WEIGHTS = "joint_head.safetensors"
PRISM_HEAD_WEIGHTS = "decision_head.safetensors"
PRISM_MAX_TOKENS = 32768
"""The most tokens in one of Prism's questions, which is the limit of Sarvam's hosted API."""


@dataclass(frozen=True)
class ModelSpec:
    """All that is known of a model before its weights are read."""

    base_checkpoint: Checkpoint
    """The model's own files, by which a cluster identifies it."""
    resolver: WeightResolver
    decoder: DecoderModel
    device: ops.Device
    positions: int | None
    """The context that the user asked for, if any. Some rotary embeddings depend on it."""
    computes_logits: bool = True
    """If false, the language-model head takes no memory, and only single rows of it are read."""
    sticky_experts: float | None = None
    """The margin within which an answer prefers the experts that it has used lately, if it does."""

    @property
    def name(self) -> str:
        return self.checkpoint.source.name

    @property
    def checkpoint(self) -> Checkpoint:
        """The model's files together with those of its adapters."""
        return self.resolver.checkpoint

    @property
    def layers(self) -> range:
        return range(len(self.decoder.layers))

    @cached_property
    def weight_map(self) -> WeightMap:
        """Where each weight of the whole model is stored. Building it checks every tensor."""
        return WeightMap(self.decoder.needs(self.layers, self.computes_logits), self.resolver)

    @property
    def decision_head_file(self) -> str | None:
        """The file that holds the weights of the model's decision head, if it has one."""
        return _decision_head_file(self.checkpoint)

    @property
    def has_decision_head(self) -> bool:
        return self.decision_head_file is not None

    @property
    def is_prism(self) -> bool:
        """Whether it is Sarvam Prism, which can only decide."""
        return self.decision_head_file == PRISM_HEAD_WEIGHTS

    @property
    def index_bytes(self) -> int:
        """The size of the index of shards, whose parsing sets the peak memory of opening a large model."""
        return self.checkpoint.source.size(INDEX_FILE) or 0

    def rebuilt(self, *, positions: int | None, sticky_experts: float | None) -> "ModelSpec":
        """Returns the same model, built for another context and margin."""
        decoder = build_decoder(self.checkpoint.config, positions, sticky_experts=sticky_experts)
        return replace(self, decoder=decoder, positions=positions, sticky_experts=sticky_experts)

    def mtp_head(self) -> tuple[DecoderModel, WeightResolver]:
        """Returns the checkpoint's multi-token-prediction head and its weights, or refuses one that has none."""
        checkpoint = self.base_checkpoint
        resolver = self.resolver
        if checkpoint.gguf:
            resolver = WeightResolver(checkpoint.with_changes(mtp_tensors(checkpoint.gguf, checkpoint.config), ()))
        head = build_mtp_head(
            checkpoint,
            self.decoder,
            build_like_model=lambda config: build_decoder(config, self.positions),
            has_module=resolver.has,
        )
        return head.decoder, resolver.with_renamed(head.renamed)

    def require_generation(self) -> None:
        """Refuses a checkpoint that cannot give logits."""
        remedy = "It gives only hidden states: model.hidden_states(token_ids)."
        if self.is_prism:
            raise CheckpointError(f"{self.name} is Sarvam Prism, which does not generate text. Ask it with `decide`.")
        if self.decoder.is_encoder:
            raise CheckpointError(
                f"{self.name} is an encoder, which does not generate text. It gives embeddings: model.embed(texts), "
                "or /v1/embeddings from `serve`."
            )
        if architecture := non_generative_architecture(self.checkpoint.config):
            raise CheckpointError(f"{self.name} is a {architecture:.80}, which does not generate text. {remedy}")
        if not self.weight_map.has_head:
            raise CheckpointError(f"{self.name} has no language-model head (no tensor lm_head.weight). {remedy}")


def open_model(
    config: EngineConfig, *, positions: int | None = None, gpu: ops.Gpu | None = None, layers_only: bool = False
) -> ModelSpec:
    """Opens the model that `config` names, built for a context of `positions`.

    A decision head is downloaded together with the weights, unless the caller runs `layers_only`.
    """
    base_checkpoint = Checkpoint(
        config.model, revision=config.revision, subfolder=config.subfolder, disk=config.disk, adapter=config.adapter
    )
    sticky_experts = None if config.sticky_experts is None else float(config.sticky_experts)
    decoder = build_decoder(base_checkpoint.config, positions, sticky_experts=sticky_experts)
    if sticky_experts and not decoder.is_moe:
        raise TightfitError(
            f"{base_checkpoint.source.name} is a dense model, which has no experts. Leave out --sticky-experts."
        )

    # Rounding can tip a router to another expert, and shows in a decision head's probabilities.
    head_file = _decision_head_file(base_checkpoint)
    instruction_set = ops.instruction_set(decoder.is_moe or head_file is not None)
    device = ops.Device(instruction_set, process.thread_count(config.threads), gpu)

    checkpoint = base_checkpoint
    if head_file and not layers_only:
        checkpoint = checkpoint.with_overlay((), checkpoint.source, [head_file])
    return ModelSpec(
        base_checkpoint=base_checkpoint,
        resolver=WeightResolver(checkpoint),
        decoder=decoder,
        device=device,
        positions=positions,
        sticky_experts=sticky_experts,
    )


def _decision_head_file(checkpoint: Checkpoint) -> str | None:
    if checkpoint.source.size(JOINT_HEAD_CONFIG) is not None:
        return JOINT_HEAD_WEIGHTS
    return None if checkpoint.source.size(PRISM_HEAD_WEIGHTS) is None else PRISM_HEAD_WEIGHTS
