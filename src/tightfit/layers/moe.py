"""The mixture-of-experts (MoE) block: a router, routed experts, and perhaps a shared expert."""

from dataclasses import replace
from typing import NamedTuple

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.kv.state_specs import RecurrentSpec
from tightfit.layers.interfaces import Carried, ForwardContext, Norm
from tightfit.layers.mlp import Mlp, layer_module, read_act_fn
from tightfit.memory.layer_needs import BlockNeeds, ExpertsSpec, MatrixSpec, VectorSpec
from tightfit.memory.layer_weights import LayerWeights

STICKY_MARGIN = "the margin that was asked for"
"""The key under which a family's config has `--sticky-experts`, beside the checkpoint's own settings."""


def softmax_router(config: Config, num_experts: int, *, renormalize: bool = True) -> ops.Router:
    """Returns the config's top-k softmax router. `renormalize` is the family's default for `norm_topk_prob`."""
    top_k = config.integer("num_experts_per_tok", most=num_experts)
    return ops.Router(top_k, renormalize=config.flag("norm_topk_prob", renormalize))


def sticky_margin(config: Config, layer: int) -> float:
    """Returns a layer's margin for `--sticky-experts`, or 0 if it keeps the router's own choice.

    A change in an early layer costs the most accuracy, so the margin rises from 0 over the first half of the layers.
    """
    if STICKY_MARGIN not in config:
        return 0.0
    return config.number(STICKY_MARGIN) * min(1.0, 2 * layer / config.integer("num_hidden_layers"))


class ExpertLatent(NamedTuple):
    """The narrower space that routed experts work in. They share a projection to it, and one back."""

    width: int
    projections: tuple[str, str]
    """The names of those two within the MoE's module."""
    norm: Norm | None = None
    """It applies to the sum of the experts' outputs."""


class MoeBlock:
    """An MoE block. Each token gets the weighted sum of the top-k experts that the router picks for it.

    Args:
        name: The module's name within the layer.
        width: The intermediate size of one expert.
        router_name: The name of the router's matrix within the module.
        correction_bias: The name within the module of a vector that is added to the router's scores. It affects which
            experts are picked, but not how they are weighted.
        expert_scales: The name within the module of a vector with a factor on each expert's output.
        fixed_experts: The columns that hold each token's experts, if the router only weights them.
        latent: Without one, the experts take the block's input as it is.
        bias: The router's and the experts' matrices have biases.
        interleaved: A tensor that holds both gate and up alternates between them, as in gpt-oss.
        act_fn: The default is the config's `hidden_act`.
        shared_expert: An MLP that every token goes through. Its output is added to that of the routed experts.
        shared_expert_gate: The shared expert's output is weighted by the sigmoid of a projection of its own.
    """

    def __init__(
        self,
        config: Config,
        layer: int,
        name: str = "mlp",
        *,
        num_experts: int,
        width: int,
        router: ops.Router,
        router_name: str = "gate",
        correction_bias: str | None = None,
        expert_scales: str | None = None,
        fixed_experts: Carried | None = None,
        latent: ExpertLatent | None = None,
        bias: bool = False,
        interleaved: bool = False,
        act_fn: ops.Gate | None = None,
        shared_expert: Mlp | None = None,
        shared_expert_gate: bool = False,
    ) -> None:
        module = layer_module(layer, name)
        hidden_size = config.integer("hidden_size")
        expert_input = latent.width if latent else hidden_size
        self._router = router
        self._fixed_experts = fixed_experts
        self._sticky_margin = 0.0 if fixed_experts else sticky_margin(config, layer)
        self._latent = latent
        self._act_fn = act_fn or read_act_fn(config)
        self._shared_expert = shared_expert
        self._has_shared_expert_gate = shared_expert_gate
        projections = self._act_fn.projections

        router_matrix = MatrixSpec(f"{module}.{router_name}", num_experts, hidden_size, bias=bias, keep_float=True)
        router_vectors = {"correction_bias": correction_bias, "expert_scales": expert_scales}
        needs = BlockNeeds(
            linears={"router": (router_matrix,)},
            vectors={
                key: VectorSpec(f"{module}.{tensor}", (num_experts,))
                for key, tensor in router_vectors.items()
                if tensor
            },
            experts=ExpertsSpec(
                module,
                count=num_experts,
                top_k=router.top,
                hidden_size=expert_input,
                intermediate_size=width,
                bias=bias,
                interleaved=interleaved,
                projections=projections,
            ),
        )
        if latent:
            to_name, from_name = latent.projections
            to_latent = MatrixSpec(f"{module}.{to_name}", latent.width, hidden_size)
            from_latent = MatrixSpec(f"{module}.{from_name}", hidden_size, latent.width, keep_float=True)
            needs |= BlockNeeds(linears={"to_latent": (to_latent,), "from_latent": (from_latent,)})
        if latent and latent.norm:
            needs |= latent.norm.needs
        if shared_expert_gate:
            gate_matrix = MatrixSpec(f"{module}.shared_expert_gate", rows=1, columns=hidden_size, keep_float=True)
            needs |= BlockNeeds(linears={"shared_gate": (gate_matrix,)})
        if shared_expert:
            needs |= shared_expert.needs
        if self._sticky_margin:
            needs |= BlockNeeds(states={"use_rates": RecurrentSpec(ops.StickyChoiceOp.state_bytes(num_experts))})

        def scratch_bytes(tokens: int) -> int:
            normed_input = ops.activation_bytes(tokens, hidden_size)
            router_logits = ops.activation_bytes(tokens, num_experts)
            sticky_choices = ops.activation_bytes(tokens, router.top) if self._sticky_margin else 0
            latent_input = ops.matmul_bytes(tokens, hidden_size, latent.width) if latent else 0
            # The shared expert's scratch counts a normed input too, which it does not make. Its gate fits there.
            after = shared_expert.needs.scratch[0](tokens) if shared_expert else 0
            if latent:
                after += ops.matmul_bytes(tokens, latent.width, hidden_size)
            experts = ops.MoeOp.scratch_bytes(tokens, router.top, expert_input, width, after, projections=projections)
            return normed_input + router_logits + sticky_choices + latent_input + experts

        self.needs = replace(needs, scratch=(scratch_bytes,))

    def __call__(self, x: ops.Activation, forward_context: ForwardContext, weights: LayerWeights) -> ops.Activation:
        out = self.run_experts(x, self.route(x, forward_context, weights), weights)
        if self._shared_expert and self._has_shared_expert_gate:
            gate = weights.linear("shared_gate", x)
            ops.add_gated(out, self._shared_expert(x, forward_context, weights), gate)
        elif self._shared_expert:
            ops.add(out, self._shared_expert(x, forward_context, weights))
        return out

    def route(
        self, x: ops.Activation, forward_context: ForwardContext, weights: LayerWeights, *, is_prediction: bool = False
    ) -> ops.Routing:
        """Runs the router on `x`. A prediction leaves the sequences' state as it was."""
        vectors = self.needs.vectors
        logits = weights.linear("router", x)
        bias = weights.vector("correction_bias") if "correction_bias" in vectors else None
        experts = None
        if self._fixed_experts:
            experts = self._fixed_experts.of(forward_context)
        elif self._sticky_margin:
            choice = ops.StickyChoiceOp(
                ops.RouterInputs(self._router, logits, bias),
                forward_context.decode,
                margin=self._sticky_margin,
                is_prediction=is_prediction,
            )
            experts = forward_context.states.run_recurrence(weights.state("use_rates"), choice)
        expert_scales = weights.vector("expert_scales") if "expert_scales" in vectors else None
        return ops.Routing(self._router, logits, bias, expert_scales=expert_scales, experts=experts)

    def run_experts(self, x: ops.Activation, routing: ops.Routing, weights: LayerWeights) -> ops.Activation:
        """Returns the weighted sum of the routed experts' outputs for `x`."""
        if not self._latent:
            return weights.experts(x, routing, self._act_fn)
        latent = weights.experts(weights.linear("to_latent", x), routing, self._act_fn)
        if self._latent.norm:
            self._latent.norm.in_place(latent, weights)
        return weights.linear("from_latent", latent)

    def rank_experts(self, x: ops.Activation, forward_context: ForwardContext, weights: LayerWeights) -> list[int]:
        return self.route(x, forward_context, weights, is_prediction=True).ranked()
