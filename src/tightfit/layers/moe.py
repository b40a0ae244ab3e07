"""The mixture-of-experts (MoE) block: a router, routed experts, and perhaps a shared expert."""

from dataclasses import replace

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.layers.interfaces import ForwardContext
from tightfit.layers.mlp import GatedMlp, read_act_fn
from tightfit.memory.layer_needs import BlockNeeds, ExpertsSpec, MatrixSpec, VectorSpec
from tightfit.memory.layer_weights import LayerWeights


def softmax_router(config: Config, num_experts: int, *, renormalize: bool = True) -> ops.Router:
    """Returns the config's top-k softmax router. `renormalize` is the family's default for `norm_topk_prob`."""
    top_k = config.integer("num_experts_per_tok", most=num_experts)
    return ops.Router(top_k, renormalize=config.flag("norm_topk_prob", renormalize))


class MoeBlock:
    """An MoE block. Each token gets the weighted sum of the top-k experts that the router picks for it.

    Args:
        name: The module's name within the layer.
        width: The intermediate size of one expert.
        router_name: The name of the router's matrix within the module.
        correction_bias: The router has an `e_score_correction_bias`, which affects which experts are picked, but not
            how they are weighted.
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
        correction_bias: bool = False,
        bias: bool = False,
        interleaved: bool = False,
        act_fn: ops.Gate | None = None,
        shared_expert: GatedMlp | None = None,
        shared_expert_gate: bool = False,
    ) -> None:
        module = f"model.layers.{layer}.{name}"
        hidden_size = config.integer("hidden_size")
        self._router = router
        self._has_correction_bias = correction_bias
        self._act_fn = act_fn or read_act_fn(config)
        self._shared_expert = shared_expert
        self._has_shared_expert_gate = shared_expert_gate

        router_matrix = MatrixSpec(f"{module}.{router_name}", num_experts, hidden_size, bias=bias, keep_float=True)
        experts = ExpertsSpec(module, num_experts, router.top, hidden_size, width, bias=bias, interleaved=interleaved)
        needs = BlockNeeds(linears={"router": (router_matrix,)}, experts=experts)
        if correction_bias:
            correction = VectorSpec(f"{module}.{router_name}.e_score_correction_bias", (num_experts,))
            needs |= BlockNeeds(vectors={"choice": correction})
        if shared_expert_gate:
            gate_matrix = MatrixSpec(f"{module}.shared_expert_gate", rows=1, columns=hidden_size, keep_float=True)
            needs |= BlockNeeds(linears={"shared_gate": (gate_matrix,)})
        if shared_expert:
            needs |= shared_expert.needs

        def scratch_bytes(tokens: int) -> int:
            normed_input = ops.activation_bytes(tokens, hidden_size)
            router_logits = ops.activation_bytes(tokens, num_experts)
            # The shared expert's scratch counts a normed input too, which it does not make. Its gate fits there.
            shared = shared_expert.needs.scratch[0](tokens) if shared_expert else 0
            all_experts = ops.MoeOp.scratch_bytes(tokens, router.top, hidden_size, width, shared)
            return normed_input + router_logits + all_experts

        self.needs = replace(needs, scratch=(scratch_bytes,))

    def __call__(self, x: ops.Activation, forward_context: ForwardContext, weights: LayerWeights) -> ops.Activation:
        router_logits = weights.linear("router", x)
        out = weights.experts(x, self._route(router_logits, weights), self._act_fn)
        if self._shared_expert and self._has_shared_expert_gate:
            gate = weights.linear("shared_gate", x)
            ops.add_gated(out, self._shared_expert(x, forward_context, weights), gate)
        elif self._shared_expert:
            ops.add(out, self._shared_expert(x, forward_context, weights))
        return out

    def rank_experts(self, x: ops.Activation, forward_context: ForwardContext, weights: LayerWeights) -> list[int]:
        """Runs only the router, and returns the experts that it picks for `x`, the most heavily weighted first."""
        router_logits = weights.linear("router", x)
        return self._route(router_logits, weights).ranked()

    def _route(self, router_logits: ops.Activation, weights: LayerWeights) -> ops.Routing:
        correction_bias = weights.vector("choice") if self._has_correction_bias else None
        return ops.Routing(self._router, router_logits, correction_bias)
