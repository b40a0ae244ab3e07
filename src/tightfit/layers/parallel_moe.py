"""Gemma 4's MoE, whose routed experts run beside a dense MLP."""

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.layers.interfaces import ForwardContext
from tightfit.layers.mlp import Mlp
from tightfit.layers.moe import MoeBlock, softmax_router
from tightfit.layers.norm import RmsNorm
from tightfit.layers.residual import ResidualBranch, with_scratch
from tightfit.memory.layer_weights import LayerWeights


def parallel_moe_branch(config: Config, layer: int, mlp: Mlp, act_fn: ops.Gate) -> ResidualBranch:
    """Returns the branch that adds the normed sum of `mlp` and the experts.

    Each of the two has norms of its own before and after it, and the router has one too.
    """
    hidden_size = config.integer("hidden_size")
    num_experts = config.integer("num_experts")
    moe = MoeBlock(
        config,
        layer,
        name="",
        num_experts=num_experts,
        width=config.integer("moe_intermediate_size"),
        router=softmax_router(config, num_experts),
        router_name="router.proj",
        expert_scales="router.per_expert_scale",
        act_fn=act_fn,
    )

    def norm(name: str, tensor: str = "weight") -> RmsNorm:
        return RmsNorm(f"model.layers.{layer}.{name}", hidden_size, config.number("rms_norm_eps"), tensor=tensor)

    before_mlp = norm("pre_feedforward_layernorm")
    after_mlp = norm("post_feedforward_layernorm_1")
    before_router = norm("router", tensor="scale")
    before_experts = norm("pre_feedforward_layernorm_2")
    after_experts = norm("post_feedforward_layernorm_2")
    after_both = norm("post_feedforward_layernorm")

    def route(forward_context: ForwardContext, weights: LayerWeights, *, is_prediction: bool = False) -> ops.Routing:
        x = before_router(forward_context.hidden, weights)
        ops.scale(x, hidden_size**-0.5)
        return moe.route(x, forward_context, weights, is_prediction=is_prediction)

    def run(forward_context: ForwardContext, weights: LayerWeights) -> None:
        hidden = forward_context.hidden
        out = after_mlp.in_place(mlp(before_mlp(hidden, weights), forward_context, weights), weights)
        routing = route(forward_context, weights)
        routed = moe.run_experts(before_experts(hidden, weights), routing, weights)
        ops.add(out, after_experts.in_place(routed, weights))
        ops.add(hidden, after_both.in_place(out, weights))

    def predict_experts(forward_context: ForwardContext, weights: LayerWeights) -> list[int]:
        experts = route(forward_context, weights, is_prediction=True).ranked()
        ops.pop(forward_context.hidden)
        return experts

    needs = mlp.needs | moe.needs
    for each in (before_mlp, after_mlp, before_router, before_experts, after_experts, after_both):
        needs |= each.needs
    return ResidualBranch(with_scratch(needs, (hidden_size,)), run, predict_experts)
