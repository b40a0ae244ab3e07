"""Several residual streams in place of one, and the connections through which a block reads and writes them.

The streams are the first carried columns. The hidden states then hold only the embedding, before the first layer, and
the streams' combination, after the last.
"""

from typing import NamedTuple, Protocol

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.layers.interfaces import Block, Carried, ForwardContext, Norm
from tightfit.layers.norm import RmsNorm
from tightfit.layers.residual import ResidualBranch, expert_predictor, with_scratch
from tightfit.memory.layer_needs import BlockNeeds, MatrixSpec, VectorSpec
from tightfit.memory.layer_weights import LayerWeights

MAX_STREAMS = 8


class StreamReading(NamedTuple):
    """A block's input, and how its output goes back into the streams."""

    x: ops.Activation
    output_weights: ops.Activation
    """[tokens, streams]"""
    mixing: ops.Activation | None = None
    """[tokens, streams, streams]: the share of each stream that goes into each. None leaves them apart."""


class StreamConnection(Protocol):
    """Learned, input-dependent weights between the streams and one block."""

    needs: BlockNeeds
    activation_widths: tuple[int, ...]
    """Of what it leaves on the stack."""

    def read(self, streams: ops.Activation, weights: LayerWeights) -> StreamReading: ...


class StreamHead(Protocol):
    """Learned, input-dependent weights that combine the streams after the last layer."""

    needs: BlockNeeds
    activation_widths: tuple[int, ...]

    def combine(self, streams: ops.Activation, weights: LayerWeights) -> ops.Activation: ...


class ResidualStreams:
    """`count` residual streams, each as wide as the hidden states. It builds the branches that use them."""

    def __init__(self, hidden_size: int, count: int) -> None:
        self.hidden_size = hidden_size
        self.count = count
        self.width = count * hidden_size
        self.columns = Carried(first=0, width=self.width)

    def enclose(
        self, branches: list[ResidualBranch], layer: int, num_layers: int, *, head: StreamHead | None
    ) -> list[ResidualBranch]:
        """Returns a layer's branches, after the streams' start if it is the first and before their end if the last."""
        before = [self._spread()] if layer == 0 else []
        after = [self._collapse(head)] if layer == num_layers - 1 else []
        return [*before, *branches, *after]

    def _spread(self) -> ResidualBranch:
        """Returns the step that starts each stream as a copy of the embedding."""

        def run(forward_context: ForwardContext, weights: LayerWeights) -> None:
            for first in range(0, self.width, self.hidden_size):
                ops.copy(Carried(first, self.hidden_size).of(forward_context), forward_context.hidden)

        return ResidualBranch(BlockNeeds(), run)

    def branch(self, connection: StreamConnection, block: Block, norm: Norm | None = None) -> ResidualBranch:
        """Returns the branch that gives a block its input from the streams, and adds its output to them."""

        def read(forward_context: ForwardContext, weights: LayerWeights) -> StreamReading:
            reading = connection.read(self.columns.of(forward_context), weights)
            if norm:
                norm.in_place(reading.x, weights)
            return reading

        def run(forward_context: ForwardContext, weights: LayerWeights) -> None:
            x, output_weights, mixing = read(forward_context, weights)
            out = block(x, forward_context, weights)
            ops.add_to_streams(self.columns.of(forward_context), out, output_weights, mixing)

        needs = connection.needs | (norm.needs if norm else BlockNeeds()) | block.needs
        needs = with_scratch(needs, connection.activation_widths, widest_matmul_input=self.width)
        return ResidualBranch(needs, run, expert_predictor(block, lambda context, weights: read(context, weights).x))

    def _collapse(self, head: StreamHead | None) -> ResidualBranch:
        """Returns the step that combines the streams into the hidden states: by `head`, or else as their mean."""

        def run(forward_context: ForwardContext, weights: LayerWeights) -> None:
            streams = self.columns.of(forward_context)
            if head:
                combined = head.combine(streams, weights)
            else:
                combined = ops.sum_streams(streams, self.count, None, scale=1 / self.count)
            ops.copy(forward_context.hidden, combined)
            ops.pop(forward_context.hidden)

        needs = head.needs if head else BlockNeeds()
        widths = (self.hidden_size, *(head.activation_widths if head else ()))
        return ResidualBranch(with_scratch(needs, widths, widest_matmul_input=self.width), run)


class HyperConnection:
    """A manifold-constrained hyper-connection (mHC), as in DeepSeek-V4.

    The streams are mixed by a matrix that Sinkhorn's iteration makes doubly stochastic. As the `head`, it only weights
    them. Its tensors are named `{prefix}_fn`, `{prefix}_base` and `{prefix}_scale`.
    """

    def __init__(self, config: Config, prefix: str, streams: ResidualStreams, *, head: bool = False) -> None:
        self._prefix = prefix
        self._count = streams.count
        self._norm_eps = config.number("rms_norm_eps")
        self._eps = config.number("hc_eps", 1e-6)
        self._iterations = config.integer("hc_sinkhorn_iters", 20, most=1000)
        # One weight a stream for the input, one for the output, and then the mixing matrix: each has its own scale.
        logits = streams.count if head else (2 + streams.count) * streams.count
        vectors = {f"{prefix}_base": logits, f"{prefix}_scale": 1 if head else 3}
        self.needs = BlockNeeds(
            linears={prefix: (MatrixSpec(f"{prefix}_fn", logits, streams.width, keep_float=True),)},
            vectors={name: VectorSpec(name, (length,)) for name, length in vectors.items()},
        )
        self.activation_widths: tuple[int, ...] = (streams.width, logits)

    def read(self, streams: ops.Activation, weights: LayerWeights) -> StreamReading:
        input_weights, output_weights, mixing = ops.hyper_weights(
            *self._project(streams, weights), streams=self._count, iterations=self._iterations, eps=self._eps
        )
        return StreamReading(ops.sum_streams(streams, self._count, input_weights), output_weights, mixing)

    def combine(self, streams: ops.Activation, weights: LayerWeights) -> ops.Activation:
        stream_weights = ops.hyper_head_weights(*self._project(streams, weights), eps=self._eps)
        return ops.sum_streams(streams, self._count, stream_weights)

    def _project(
        self, streams: ops.Activation, weights: LayerWeights
    ) -> tuple[ops.Activation, ops.Activation, ops.Activation]:
        """Returns the logits of the connection's weights, with their biases and their scales."""
        logits = weights.linear(self._prefix, ops.rms_norm(streams, None, self._norm_eps))
        return logits, weights.vector(f"{self._prefix}_base"), weights.vector(f"{self._prefix}_scale")


class GatedResidual:
    """Qwen4's connection. A block's input is the mean of the normed streams, with a low-rank gate on each value.

    As the `head`, it has no weights for an output.
    """

    def __init__(self, config: Config, module: str, streams: ResidualStreams, *, head: bool = False) -> None:
        rank = config.integer("hc_lowrank", 320)
        self._down = f"{module}.input_mix_weight_down"
        self._up = f"{module}.input_mix_weight_up"
        self._inject = f"{module}.block_inject_weight"
        self._count = streams.count
        self._norm = stream_norm(config, f"{module}.hc_norm", streams)
        matrices = [MatrixSpec(self._down, rank, streams.width), MatrixSpec(self._up, streams.width, rank)]
        if not head:
            matrices.append(MatrixSpec(self._inject, streams.count, streams.width, keep_float=True))
        self.needs = self._norm.needs | BlockNeeds(linears={matrix.module: (matrix,) for matrix in matrices})
        self.activation_widths: tuple[int, ...] = (streams.width, rank, streams.width, streams.count)

    def read(self, streams: ops.Activation, weights: LayerWeights) -> StreamReading:
        normed = self._norm(streams, weights)
        x = self._gated_mean(normed, weights)
        output_weights = weights.linear(self._inject, normed)
        ops.scale(output_weights, 1 / self._count)
        ops.scale(ops.activate(output_weights, ops.GateKind.sigmoid), 2)
        return StreamReading(x, output_weights)

    def combine(self, streams: ops.Activation, weights: LayerWeights) -> ops.Activation:
        return self._gated_mean(self._norm(streams, weights), weights)

    def _gated_mean(self, normed: ops.Activation, weights: LayerWeights) -> ops.Activation:
        low_rank = weights.linear(self._down, normed)
        ops.scale(low_rank, 1 / self._count)
        gated = weights.linear(self._up, ops.activate(low_rank, ops.GateKind.silu))
        ops.multiply(ops.activate(gated, ops.GateKind.sigmoid), normed)
        return ops.sum_streams(gated, self._count, None, scale=1 / self._count)


def stream_norm(config: Config, module: str, streams: ResidualStreams) -> RmsNorm:
    """Returns Qwen4's norm of each stream alone, which has weights for them all and scales by 1 + weight."""
    return RmsNorm(module, streams.width, config.number("rms_norm_eps"), plus_one=True, group=streams.hidden_size)
