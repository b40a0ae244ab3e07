"""Gated DeltaNet (arXiv 2412.06464), the linear attention of Qwen3-Next, Qwen3.5 and Qwen4."""

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.checkpoint.conventions import Conventions
from tightfit.kv.state_specs import RecurrentSpec
from tightfit.layers.interfaces import ForwardContext, scratch_needs
from tightfit.memory.layer_needs import BlockNeeds, Linear, MatrixSpec, VectorSpec
from tightfit.memory.layer_weights import LayerWeights


class GatedDeltaNet:
    """A recurrent block. In place of a KV cache, each head keeps a matrix of fixed size that maps keys to values.

    Args:
        interleaved: The checkpoint has `in_proj_qkvz` and `in_proj_ba`, whose rows are grouped by key head.
        sigmoid_gate: The output gate is a sigmoid, and not SiLU.
    """

    def __init__(self, config: Config, layer: int, *, interleaved: bool = False, sigmoid_gate: bool = False) -> None:
        module = f"model.layers.{layer}.linear_attn"
        hidden_size = config.integer("hidden_size")
        key_heads = config.integer("linear_num_key_heads")
        value_heads = config.integer("linear_num_value_heads")
        if value_heads % key_heads:
            raise config.unsupported("linear_num_value_heads", "It must be a multiple of linear_num_key_heads.")
        key_dim = config.integer("linear_key_head_dim", most=ops.MAX_HEAD_DIM)
        value_dim = config.integer("linear_value_head_dim", most=ops.MAX_HEAD_DIM)
        conv_kernel_size = config.integer("linear_conv_kernel_dim", most=ops.MAX_TAPS)
        self._heads = ops.DeltaHeads(
            key_heads=key_heads,
            value_heads=value_heads,
            key_dim=key_dim,
            value_dim=value_dim,
            taps=conv_kernel_size,
            eps=config.number("rms_norm_eps"),
            tiled=Conventions.of(config).tiled_value_heads,
            interleaved=interleaved,
            output_gate=ops.GateKind.sigmoid if sigmoid_gate else ops.GateKind.silu,
        )

        value_width = self._heads.outputs
        qkv_width = 2 * key_heads * key_dim + value_width
        # `DeltaNetOp` takes the projections and the vectors in these orders.
        in_proj: Linear = (
            MatrixSpec(f"{module}.in_proj_qkv", qkv_width, hidden_size),
            MatrixSpec(f"{module}.in_proj_z", value_width, hidden_size),  # the output gate
            MatrixSpec(f"{module}.in_proj_b", value_heads, hidden_size, keep_float=True),  # the update's strength
            MatrixSpec(f"{module}.in_proj_a", value_heads, hidden_size, keep_float=True),  # the state's decay
        )
        if interleaved:
            in_proj = (
                MatrixSpec(f"{module}.in_proj_qkvz", qkv_width + value_width, hidden_size),
                MatrixSpec(f"{module}.in_proj_ba", 2 * value_heads, hidden_size, keep_float=True),
            )
        vector_shapes = {
            "conv1d.weight": (qkv_width, 1, conv_kernel_size),
            "A_log": (value_heads,),
            "dt_bias": (value_heads,),
            "norm.weight": (value_dim,),
        }
        self._vector_names = list(vector_shapes)

        self.needs = BlockNeeds(
            linears={"in": in_proj, "out": (MatrixSpec(f"{module}.out_proj", hidden_size, value_width),)},
            vectors={name: VectorSpec(f"{module}.{name}", shape) for name, shape in vector_shapes.items()},
            states={"delta": RecurrentSpec(self._heads.state_bytes)},
        )
        projected_width = sum(matrix.rows for matrix in in_proj)
        self.needs |= scratch_needs(
            hidden_size, activation_widths=(projected_width, value_width), widest_matmul_input=value_width
        )

    def __call__(self, x: ops.Activation, forward_context: ForwardContext, weights: LayerWeights) -> ops.Activation:
        vectors = [weights.vector(name) for name in self._vector_names]
        recurrence = ops.DeltaNetOp(weights.linear("in", x), self._heads, vectors)
        attended = forward_context.states.run_recurrence(weights.state("delta"), recurrence)
        return weights.linear("out", attended)
