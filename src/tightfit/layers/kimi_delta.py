"""Kimi Delta Attention (arXiv 2510.26692): a Gated DeltaNet in which each channel of a key has its own decay."""

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.kv.state_specs import RecurrentSpec
from tightfit.layers.interfaces import ForwardContext, scratch_needs
from tightfit.memory.layer_needs import BlockNeeds, MatrixSpec, VectorSpec
from tightfit.memory.layer_weights import LayerWeights

_CONVOLUTIONS = ("q_conv1d.weight", "k_conv1d.weight", "v_conv1d.weight")
_OTHER_VECTORS = ("A_log", "dt_bias", "o_norm.weight")  # in the order that `DeltaNetOp` takes them


class KimiDeltaAttention:
    """A recurrent block, whose decay comes through a low-rank projection, as by default does its output gate.

    Args:
        lower_bound: If it is negative, the log of the decay is this times a sigmoid, and not a negated softplus.
        full_rank_gate: The output gate has one matrix, `g_proj`.
    """

    def __init__(self, config: Config, layer: int, *, lower_bound: float = 0.0, full_rank_gate: bool = False) -> None:
        module = f"model.layers.{layer}.self_attn"
        hidden_size = config.integer("hidden_size")
        num_heads = config.integer("linear_num_heads")
        head_dim = config.integer("linear_head_dim", most=ops.MAX_HEAD_DIM)
        conv_kernel_size = config.integer("linear_conv_kernel_dim", most=ops.MAX_TAPS)
        self._heads = ops.DeltaHeads(
            key_heads=num_heads,
            value_heads=num_heads,
            key_dim=head_dim,
            value_dim=head_dim,
            taps=conv_kernel_size,
            eps=config.number("rms_norm_eps"),
            by_channel=True,
            lower_bound=lower_bound,
            output_gate=ops.GateKind.sigmoid,
        )
        width = num_heads * head_dim
        self._num_heads = num_heads
        self._rank = head_dim
        self._width = width

        def matrix(name: str, rows: int, columns: int = hidden_size, *, keep_float: bool = False) -> MatrixSpec:
            return MatrixSpec(f"{module}.{name}_proj", rows, columns, keep_float=keep_float)

        self._has_full_rank_gate = full_rank_gate
        wide = [matrix(name, width) for name in ("qkvg" if full_rank_gate else "qkv")]
        narrow = [
            matrix("b", num_heads, keep_float=True),  # the update's strength
            matrix("f_a", head_dim, keep_float=True),  # towards the state's decay
        ]
        widening = {"f_b": (matrix("f_b", width, head_dim, keep_float=True),)}
        if not full_rank_gate:
            narrow.append(matrix("g_a", head_dim, keep_float=True))  # towards the output gate
            widening["g_b"] = (matrix("g_b", width, head_dim, keep_float=True),)
        linears = {"wide": tuple(wide), "narrow": tuple(narrow), **widening, "out": (matrix("o", hidden_size, width),)}
        vector_shapes: dict[str, tuple[int, ...]] = dict.fromkeys(_CONVOLUTIONS, (width, 1, conv_kernel_size))
        vector_shapes["dt_bias"] = (width,)
        vector_shapes["o_norm.weight"] = (head_dim,)
        vectors = {name: VectorSpec(f"{module}.{name}", shape) for name, shape in vector_shapes.items()}
        vectors["A_log"] = VectorSpec(f"{module}.A_log", (num_heads,), may_be_padded=True)
        self.needs = BlockNeeds(
            linears=linears,
            vectors=vectors,
            states={"delta": RecurrentSpec(self._heads.state_bytes)},
        )
        narrow_width = sum(part.rows for part in narrow)
        scratch = scratch_needs(
            hidden_size, activation_widths=(self._heads.inputs, narrow_width, width), widest_matmul_input=width
        )
        joined_convolution_bytes = ops.activation_bytes(1, 3 * width * conv_kernel_size)
        self.needs |= scratch.plus_scratch(lambda tokens: joined_convolution_bytes)

    def __call__(self, x: ops.Activation, forward_context: ForwardContext, weights: LayerWeights) -> ops.Activation:
        width = self._width
        num_heads = self._num_heads
        inputs = ops.empty(x, self._heads.inputs)  # [tokens, q | k | v | output gate | strength | decay]
        weights.linear("wide", x, ops.columns(inputs, 0, 4 * width if self._has_full_rank_gate else 3 * width))
        narrow = weights.linear("narrow", x)
        ops.copy(ops.columns(inputs, 4 * width, num_heads), ops.columns(narrow, 0, num_heads))
        decay_latent = ops.columns(narrow, num_heads, self._rank)
        weights.linear("f_b", decay_latent, ops.columns(inputs, 4 * width + num_heads, width))
        if not self._has_full_rank_gate:
            gate_latent = ops.columns(narrow, num_heads + self._rank, self._rank)
            weights.linear("g_b", gate_latent, ops.columns(inputs, 3 * width, width))

        filters = [weights.vector(name) for name in _CONVOLUTIONS]
        convolution = ops.start(x.backend, sum(part.width for part in filters), decode=[False])  # one row
        for number, part in enumerate(filters):
            ops.copy(ops.columns(convolution, number * part.width, part.width), part)
        vectors = [convolution, *(weights.vector(name) for name in _OTHER_VECTORS)]
        recurrence = ops.DeltaNetOp(inputs, self._heads, vectors)
        attended = forward_context.states.run_recurrence(weights.state("delta"), recurrence)
        return weights.linear("out", attended)
