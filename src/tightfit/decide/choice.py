"""Which way a checkpoint decides, if it can."""

from tightfit.base.errors import CheckpointError
from tightfit.decide.case import JOINT_HEAD_CONFIG, Decider
from tightfit.decide.labels import Labels
from tightfit.engine.prompts import Prompts
from tightfit.memory.catalog import Catalog
from tightfit.models import other_task
from tightfit.models.decoder import Network


def refuse_prism(catalog: Catalog) -> None:
    checkpoint = catalog.formats.checkpoint
    if catalog.head is None and checkpoint.config.text("model_type") == "sarvam_mla":
        name = checkpoint.source.name
        raise CheckpointError(f"{name} is Sarvam Prism. Its decision head is not supported, so it cannot decide.")


def choose_decider(network: Network, catalog: Catalog, prompts: Prompts) -> Decider:
    """By its joint-schema head if it has one, and else by labels."""
    checkpoint, head = catalog.formats.checkpoint, catalog.head
    name, joint = checkpoint.source.name, checkpoint.source.size(JOINT_HEAD_CONFIG) is not None
    refuse_prism(catalog)
    if head is None or (other_task(checkpoint.config) and not joint):
        raise CheckpointError(f"{name} has no language-model head, and a decision needs some of its rows.")
    if head.whole:
        raise CheckpointError(f"{name}'s head is stored by input, and a decision needs single rows of it.")
    if joint:
        from tightfit.decide.joint import Joint

        return Joint(checkpoint, prompts, network.width)
    if prompts.template is None:
        raise CheckpointError(f"{name} has neither a chat template nor a decision head, so it cannot decide.")
    return Labels(prompts, network.logit_scale)
