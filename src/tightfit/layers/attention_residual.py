"""Attention residuals, as in Kimi K3: a block's input is not the sum of all earlier outputs, but attends over depth.

The layers form groups, and the hidden states are the sum of the current group's outputs so far. When a group begins,
the finished sum moves to the carried columns. The first such sum is the embedding.
"""

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.checkpoint.conventions import Conventions
from tightfit.layers.interfaces import Block, Carried, ForwardContext, Norm
from tightfit.layers.mlp import layer_module
from tightfit.layers.norm import RmsNorm
from tightfit.layers.residual import ResidualBranch, expert_predictor, with_scratch
from tightfit.memory.layer_needs import BlockNeeds, VectorSpec
from tightfit.memory.layer_weights import LayerWeights


class AttentionResiduals:
    """Builds the branches of a model whose layers form groups of `group_layers`."""

    def __init__(self, config: Config, *, group_layers: int) -> None:
        self._config = config
        self._group_layers = group_layers
        self._num_layers = config.integer("num_hidden_layers")
        self.carried_width = self._groups_in(self._num_layers) * config.integer("hidden_size")

    def branches(self, layer: int, attention: Block, mlp: Block) -> list[ResidualBranch]:
        """Returns a layer's branches. The last layer's end with the step that makes the final norm's input."""
        config = self._config
        before = self._groups_in(layer)
        after = self._groups_in(layer + 1)

        def norm(name: str) -> RmsNorm:
            return RmsNorm(layer_module(layer, name), config.integer("hidden_size"), config.number("rms_norm_eps"))

        attention_depth = _DepthAttention(config, layer_module(layer, "self_attention"), finished=before)
        mlp_depth = _DepthAttention(config, layer_module(layer, "mlp"), finished=after)
        branches = [
            _depth_branch(attention_depth, norm("input_layernorm"), attention, begins_group=after > before),
            _depth_branch(mlp_depth, norm("post_attention_layernorm"), mlp),
        ]
        if layer == self._num_layers - 1:
            branches.append(_depth_output(_DepthAttention(config, "model.output_attn", finished=after)))
        return branches

    def _groups_in(self, layers: int) -> int:
        """Returns how many groups begin among the first `layers`."""
        return -(-layers // self._group_layers)


class _DepthAttention:
    """A learned query, which takes a softmax-weighted mean of the hidden states and `finished` earlier sums.

    Its tensors are named `{prefix}_res_norm` and `{prefix}_res_proj`.
    """

    def __init__(self, config: Config, prefix: str, *, finished: int) -> None:
        hidden_size = config.integer("hidden_size")
        self._eps = config.number("rms_norm_eps")
        has_norm_weight = not Conventions.of(config).residual_queries_include_norms
        self._norm = RmsNorm(f"{prefix}_res_norm", hidden_size, self._eps) if has_norm_weight else None
        self._query = f"{prefix}_res_proj.weight"
        self._finished = finished
        self.next_sum = Carried(first=finished * hidden_size, width=hidden_size)
        """Where the next finished sum goes."""
        self.needs = BlockNeeds(vectors={self._query: VectorSpec(self._query, (1, hidden_size))})
        if self._norm:
            self.needs = self._norm.needs | self.needs
        self.activation_widths = (finished + 1, hidden_size, hidden_size, 1)  # the scores, the query, a key, its score

    def __call__(self, forward_context: ForwardContext, weights: LayerWeights) -> ops.Activation:
        hidden = forward_context.hidden
        finished = self._finished
        if not finished:
            return ops.duplicate(hidden)
        earlier = Carried(first=0, width=finished * hidden.width).of(forward_context)
        values = [ops.columns(earlier, index * hidden.width, hidden.width) for index in range(finished)]

        scores = ops.empty(hidden, finished + 1)
        query = ops.empty(hidden, hidden.width)
        ops.copy(query, weights.vector(self._query))
        for index, value in enumerate([*values, hidden]):
            key = self._norm(value, weights) if self._norm else ops.rms_norm(value, None, self._eps)
            ops.copy(ops.columns(scores, index, 1), ops.dot_streams(key, query, streams=1))
            ops.pop(query)
        ops.pop(scores)
        ops.softmax(scores)

        mean = ops.sum_streams(earlier, finished, ops.columns(scores, 0, finished))
        ops.add_to_streams(mean, hidden, ops.columns(scores, finished, 1))
        return mean


def _depth_branch(depth: _DepthAttention, norm: Norm, block: Block, *, begins_group: bool = False) -> ResidualBranch:
    """Returns the branch that adds block(norm(depth())) to the current group's sum, or begins a new sum with it."""

    def block_input(forward_context: ForwardContext, weights: LayerWeights) -> ops.Activation:
        return norm.in_place(depth(forward_context, weights), weights)

    def run(forward_context: ForwardContext, weights: LayerWeights) -> None:
        hidden = forward_context.hidden
        out = block(block_input(forward_context, weights), forward_context, weights)
        if begins_group:
            ops.copy(depth.next_sum.of(forward_context), hidden)
            ops.copy(hidden, out)
            ops.pop(hidden)
        else:
            ops.add(hidden, out)

    needs = with_scratch(depth.needs | norm.needs | block.needs, depth.activation_widths)
    return ResidualBranch(needs, run, expert_predictor(block, block_input))


def _depth_output(depth: _DepthAttention) -> ResidualBranch:
    """Returns the last step, which replaces the hidden states with `depth`'s mean."""

    def run(forward_context: ForwardContext, weights: LayerWeights) -> None:
        ops.copy(forward_context.hidden, depth(forward_context, weights))
        ops.pop(forward_context.hidden)

    return ResidualBranch(with_scratch(depth.needs, depth.activation_widths), run)
