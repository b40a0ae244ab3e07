"""Residual branches, each of which joins one block to the hidden states."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from tightfit import ops
from tightfit.layers.interfaces import Block, ExpertsBlock, ForwardContext, Norm
from tightfit.memory.layer_needs import BlockNeeds, VectorSpec
from tightfit.memory.layer_weights import LayerWeights

ExpertPredictor = Callable[[ForwardContext, LayerWeights], list[int]]


class ResidualBranch(NamedTuple):
    """One step of a layer, which changes the hidden states in place. It can be loaded and run alone.

    Most are a norm, a block, and the addition of its output.
    """

    needs: BlockNeeds
    run: Callable[[ForwardContext, LayerWeights], None]
    predict_experts: ExpertPredictor | None = None
    """If it has experts: returns those that it would pick for the hidden states as they are, the likeliest first."""


def pre_norm(norm: Norm, block: Block, *, scale: float = 1.0) -> ResidualBranch:
    """Returns the branch that computes hidden += scale * block(norm(hidden))."""

    def block_input(forward_context: ForwardContext, weights: LayerWeights) -> ops.Activation:
        return norm(forward_context.hidden, weights)

    def run(forward_context: ForwardContext, weights: LayerWeights) -> None:
        normed = block_input(forward_context, weights)
        ops.add(forward_context.hidden, block(normed, forward_context, weights), scale)

    return ResidualBranch(norm.needs | block.needs, run, expert_predictor(block, block_input))


def post_norm(block: Block, norm: Norm) -> ResidualBranch:
    """Returns the branch that computes hidden = norm(hidden + block(hidden))."""

    def run(forward_context: ForwardContext, weights: LayerWeights) -> None:
        hidden = forward_context.hidden
        ops.add(hidden, block(hidden, forward_context, weights))
        norm.in_place(hidden, weights)

    return ResidualBranch(block.needs | norm.needs, run)


def scale_hidden(tensor: str) -> ResidualBranch:
    """Returns the step that multiplies the hidden states by a stored number."""

    def run(forward_context: ForwardContext, weights: LayerWeights) -> None:
        ops.multiply(forward_context.hidden, weights.vector(tensor))

    return ResidualBranch(BlockNeeds(vectors={tensor: VectorSpec(tensor, (1,))}), run)


def join(first: ResidualBranch, second: ResidualBranch) -> ResidualBranch:
    """Returns the branch that runs two in turn."""

    def run(forward_context: ForwardContext, weights: LayerWeights) -> None:
        first.run(forward_context, weights)
        second.run(forward_context, weights)

    return ResidualBranch(first.needs | second.needs, run, first.predict_experts or second.predict_experts)


def with_scratch(needs: BlockNeeds, activation_widths: Sequence[int], *, widest_matmul_input: int = 0) -> BlockNeeds:
    """Returns the needs of one branch, whose scratch holds that of all its parts and more activations besides."""

    def scratch_bytes(tokens: int) -> int:
        activations = sum(ops.activation_bytes(tokens, width) for width in activation_widths)
        prepared = ops.matmul_bytes(tokens, widest_matmul_input, 0) if widest_matmul_input else 0
        return sum(part(tokens) for part in needs.scratch) + activations + prepared

    return replace(needs, scratch=(scratch_bytes,))


def expert_predictor(
    block: Block, block_input: Callable[[ForwardContext, LayerWeights], ops.Activation]
) -> ExpertPredictor | None:
    """Returns a branch's `predict_experts`, given the function that computes its block's input."""
    if not block.needs.experts:
        return None

    def predict_experts(forward_context: ForwardContext, weights: LayerWeights) -> list[int]:
        x = block_input(forward_context, weights)
        experts = cast(ExpertsBlock, block).rank_experts(x, forward_context, weights)
        ops.pop(forward_context.hidden)
        return experts

    return predict_experts
