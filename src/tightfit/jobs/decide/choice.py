"""Which way a checkpoint decides, if it can."""

from tightfit.engine.prompt_encoder import PromptEncoder
from tightfit.errors import CheckpointError
from tightfit.jobs.decide.case import JOINT_HEAD_CONFIG, Decider
from tightfit.jobs.decide.labels import Labels
from tightfit.memory.weight_map import WeightMap
from tightfit.models.decoder import DecoderModel
from tightfit.models.registry import other_task


def refuse_prism(weight_map: WeightMap) -> None:
    checkpoint = weight_map.formats.checkpoint
    if weight_map.head is None and checkpoint.config.text("model_type") == "sarvam_mla":
        name = checkpoint.source.name
        raise CheckpointError(f"{name} is Sarvam Prism. Its decision head is not supported, so it cannot decide.")


def choose_decider(decoder: DecoderModel, weight_map: WeightMap, prompts: PromptEncoder) -> Decider:
    """By its joint-schema head if it has one, and else by labels."""
    checkpoint, head = weight_map.formats.checkpoint, weight_map.head
    name, joint = checkpoint.source.name, checkpoint.source.size(JOINT_HEAD_CONFIG) is not None
    refuse_prism(weight_map)
    if head is None or (other_task(checkpoint.config) and not joint):
        raise CheckpointError(f"{name} has no language-model head, and a decision needs some of its rows.")
    if head.whole:
        raise CheckpointError(f"{name}'s head is stored by input, and a decision needs single rows of it.")
    if joint:
        from tightfit.jobs.decide.joint.decider import Joint

        return Joint(checkpoint, prompts, decoder.hidden_size)
    if prompts.template is None:
        raise CheckpointError(f"{name} has neither a chat template nor a decision head, so it cannot decide.")
    return Labels(prompts, decoder.logit_scale)
