"""Chooses how a checkpoint decides: by its own decision head, or by the logits of labels."""

from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.engine.prompt_encoder import PromptEncoder
from tightfit.errors import CheckpointError
from tightfit.jobs.decide.interfaces import Decider
from tightfit.jobs.decide.label_decider import LabelDecider
from tightfit.jobs.decide.option_priors import PriorCancellingDecider
from tightfit.memory.workload import Reserve
from tightfit.models.registry import non_generative_architecture
from tightfit.runtime.masked_prompt import MAX_OUTPUT_ROWS
from tightfit.runtime.model_loader import ModelSpec

_FLOAT_BYTES = 4


def choose_decider(spec: ModelSpec, prompts: PromptEncoder, *, in_bulk: bool = False) -> Decider:
    """Returns the decider for a model, or refuses a model that cannot decide.

    `in_bulk` says that all the records are one user's, so that what is learnt of a question may be kept.
    """
    if spec.is_prism:
        from tightfit.jobs.decide.prism.decider import PrismDecider

        return PrismDecider(spec, prompts)
    if spec.decoder.is_encoder:
        spec.require_generation()  # which refuses it by name
    head = spec.weight_map.head
    if head is None or (non_generative_architecture(spec.checkpoint.config) and not spec.has_decision_head):
        raise CheckpointError(f"{spec.name} has no language-model head, and a decision needs some of its rows.")
    if head.unsplittable:
        raise CheckpointError(f"{spec.name}'s head is stored transposed, and a decision needs single rows of it.")
    if spec.has_decision_head:
        from tightfit.jobs.decide.joint.decider import JointHeadDecider

        return JointHeadDecider(spec, prompts)
    if not prompts.expects_chat:
        raise CheckpointError(f"{spec.name} has neither a chat template nor a decision head, so it cannot decide.")
    label_decider = LabelDecider(prompts, spec.decoder.logit_scale, spec.decoder.logit_cap)
    return PriorCancellingDecider(label_decider, keeps_priors=in_bulk)


def calibration_decider(spec: ModelSpec, prompts: PromptEncoder) -> Decider:
    """Returns the decider whose prompts calibrate a quantization. A chat model gets one for each question.

    A second order and the placeholder would only repeat tokens. A stopped job's journal holds a hash of these prompts.
    """
    decider = choose_decider(spec, prompts)
    return decider.label_decider.with_letters() if isinstance(decider, PriorCancellingDecider) else decider


def reserve_for_decision_head(planner: MemoryPlanner) -> MemoryPlanner:
    """Returns a planner that also has memory for the model's decision head, if it has one."""
    if not planner.spec.has_decision_head:
        return planner
    decider = choose_decider(planner.spec, planner.prompts)
    # The final states wait outside the arena until their prompt is done. Prism's head reads one for each option.
    final_state_bytes = _FLOAT_BYTES * planner.spec.decoder.hidden_size
    states = Reserve(per_cached_token=final_state_bytes)
    if planner.spec.is_prism:
        states = Reserve(MAX_OUTPUT_ROWS * final_state_bytes)
    return planner.with_task_reserve(states.plus(Reserve(decider.fixed_bytes, decider.bytes_per_token)))
