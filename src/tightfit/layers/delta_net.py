"""Gated DeltaNet (arXiv 2412.06464): in place of a cache, each head keeps a matrix that maps keys to values."""

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.layers.block import ForwardContext, branch_needs
from tightfit.memory.layer_weights import LayerWeights
from tightfit.memory.needs import BlockNeeds, MatrixSpec, VectorSpec


class GatedDeltaNet:
    def __init__(self, config: Config, layer: int) -> None:
        module, hidden = f"model.layers.{layer}.linear_attn", config.integer("hidden_size")
        key_heads, value_heads = config.integer("linear_num_key_heads"), config.integer("linear_num_value_heads")
        if value_heads % key_heads:
            raise config.unsupported("linear_num_value_heads", "It must be a multiple of linear_num_key_heads.")
        key_dim, value_dim = (
            config.integer(f"linear_{kind}_head_dim", most=ops.MAX_HEAD_DIM) for kind in ("key", "value")
        )
        taps = config.integer("linear_conv_kernel_dim", most=ops.MAX_TAPS)
        self.heads = ops.DeltaHeads(key_heads, value_heads, key_dim, value_dim, taps, config.number("rms_norm_eps"))

        values = self.heads.outputs
        rows = {"qkv": 2 * key_heads * key_dim + values, "z": values, "b": value_heads, "a": value_heads}
        shapes = {
            "conv1d.weight": (rows["qkv"], 1, taps),
            "A_log": (value_heads,),
            "dt_bias": (value_heads,),
            "norm.weight": (value_dim,),
        }
        self.vectors = list(shapes)
        self.needs = branch_needs(hidden, sum(rows.values()), values, inputs=values) | BlockNeeds(
            linears={
                "in": tuple(
                    MatrixSpec(f"{module}.in_proj_{name}", count, hidden, keep_float=name in ("a", "b"))
                    for name, count in rows.items()
                ),
                "out": (MatrixSpec(f"{module}.out_proj", hidden, values),),
            },
            vectors={name: VectorSpec(f"{module}.{name}", shape) for name, shape in shapes.items()},
            state_bytes=self.heads.state_bytes,
        )

    def __call__(self, x: ops.Activation, forward_context: ForwardContext, weights: LayerWeights) -> ops.Activation:
        vectors = [weights.vector(name) for name in self.vectors]
        recurrence = ops.DeltaNetOp(weights.linear("in", x), self.heads, vectors)
        return weights.linear("out", forward_context.states.mix(weights.state_index, recurrence))
