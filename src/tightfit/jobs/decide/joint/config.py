"""The joint head's config, the tensors that it implies, and the memory that a forward pass takes."""

from typing import NamedTuple

from tightfit import ops
from tightfit.checkpoint.config import Config
from tightfit.jobs.decide.head_runner import TensorShapes, weight_and_bias
from tightfit.jobs.decide.questions import MAX_QUESTIONS, QUESTION_TYPES
from tightfit.sizes import MIB

BLOCK_ROWS = 128
"""How many rows are processed at once, whether they are tokens, options or questions.

It does not depend on the budget, so the budget cannot change the order of any sum.
"""

_MAX_LAYERS = 256
_MAX_WIDTH = 1024  # of the largest attention head, which is the one that pools a question's options
_SCALARS = ("prior_logit_scale", "joint_logit_scale", "residual_gate")
_PROJECTIONS = ("memory", "question", "global", "option_question", "option_context", "option_lexical")
_MIN_OPTION_TOKENS = 3  # its number, its JSON and the end of its line
_FLOAT_BYTES = 4
# These three are a little above what was measured at Clef's size.
_LIVE_WIDE_BLOCKS = 6
_HEAP_SLACK_BYTES = 2 * MIB
_SLACK_BYTES_PER_TOKEN = 256


class JointHeadConfig(NamedTuple):
    """The sizes of a joint head. The field names are the keys of joint_head_config.json."""

    hidden_size: int
    """The backbone's hidden size."""
    width: int
    """The head's own hidden size."""
    routing_layers: int
    """The number of evidence layers, in which options attend to tokens."""
    layers: int
    """The number of decoder layers, in which fields attend to each other and to tokens."""
    heads: int
    feedforward: int

    @classmethod
    def parse(cls, config: Config, *, backbone_hidden_size: int) -> "JointHeadConfig":
        """Validates the head's config, and refuses any key that it does not know."""
        unknown = config.values.keys() - {*cls._fields, "dropout"}
        if unknown:
            raise config.unsupported(min(unknown), f"The keys are {', '.join(cls._fields)} and dropout.")
        head = cls(
            routing_layers=config.integer("routing_layers", least=0, most=_MAX_LAYERS),
            layers=config.integer("layers", least=0, most=_MAX_LAYERS),
            hidden_size=config.integer("hidden_size"),
            width=config.integer("width"),
            heads=config.integer("heads"),
            feedforward=config.integer("feedforward"),
        )
        if head.hidden_size != backbone_hidden_size:
            raise config.unsupported("hidden_size", f"The backbone's is {backbone_hidden_size:,}.")
        if head.width > _MAX_WIDTH:
            raise config.unsupported("width", f"At most {_MAX_WIDTH:,} is supported.")
        if head.width % head.heads:
            raise config.unsupported("heads", f"It must divide the width, {head.width:,}.")
        return head

    @property
    def scratch_bytes(self) -> int:
        """The arena's scratch for one block of rows: an input and its norm, an MLP's inner layer, and a matmul."""
        widest_input = max(self.hidden_size, 4 * self.width)
        projecting = ops.activation_bytes(BLOCK_ROWS, 2 * widest_input)
        transforming = ops.activation_bytes(BLOCK_ROWS, 4 * self.width + self.feedforward)
        matmul_bytes = ops.matmul_bytes(BLOCK_ROWS, max(widest_input, self.feedforward), self.width)
        return max(projecting, transforming) + matmul_bytes

    @property
    def fixed_bytes(self) -> int:
        """The memory that a forward pass takes outside the arena, however long the prompt is."""
        question_floats = MAX_QUESTIONS * (self.hidden_size + 3 * self.width)  # a mean, a field, a key and a value
        block_floats = _LIVE_WIDE_BLOCKS * BLOCK_ROWS * max(self.hidden_size, 4 * self.width)
        return _FLOAT_BYTES * (question_floats + block_floats) + _HEAP_SLACK_BYTES

    @property
    def bytes_per_token(self) -> int:
        """The further memory that a forward pass takes for each token of the prompt."""
        own_floats = 3 * self.width  # its projection, its key and its value
        option_floats = self.width // _MIN_OPTION_TOKENS  # its share of an option's vector
        return _FLOAT_BYTES * (own_floats + option_floats) + _SLACK_BYTES_PER_TOKEN

    def tensors(self) -> TensorShapes:
        """Returns the shape of every tensor of the head, by the name that torch gives it."""
        width = self.width
        shapes: TensorShapes = dict.fromkeys(_SCALARS, ())
        shapes |= {f"{name}_projection.weight": (width, self.hidden_size) for name in _PROJECTIONS}
        shapes["type_embedding.weight"] = (len(QUESTION_TYPES), width)
        shapes |= weight_and_bias("hidden_norm.", (self.hidden_size,))
        for layer in range(self.routing_layers):
            shapes |= self._layer_tensors(
                f"evidence_layers.{layer}",
                norms=("query_norm", "memory_norm", "feedforward_norm"),
                attentions=("attention",),
                up="feedforward.0",
                down="feedforward.3",
            )
        for layer in range(self.layers):
            shapes |= self._layer_tensors(
                f"layers.{layer}",
                norms=("norm1", "norm2", "norm3"),
                attentions=("self_attn", "multihead_attn"),
                up="linear1",
                down="linear2",
            )
        for norm in ("option_summary_norm", "field_norm", "option_norm"):
            shapes |= weight_and_bias(f"{norm}.", (width,))
        shapes |= weight_and_bias("residual_scorer.0.", (width, 4 * width))
        shapes |= weight_and_bias("residual_scorer.3.", (1, width))
        return shapes

    def _layer_tensors(
        self, layer: str, *, norms: tuple[str, ...], attentions: tuple[str, ...], up: str, down: str
    ) -> TensorShapes:
        width = self.width
        shapes: TensorShapes = {}
        for norm in norms:
            shapes |= weight_and_bias(f"{layer}.{norm}.", (width,))
        for attention in attentions:
            shapes |= weight_and_bias(f"{layer}.{attention}.in_proj_", (3 * width, width))
            shapes |= weight_and_bias(f"{layer}.{attention}.out_proj.", (width, width))
        shapes |= weight_and_bias(f"{layer}.{up}.", (self.feedforward, width))
        shapes |= weight_and_bias(f"{layer}.{down}.", (width, self.feedforward))
        return shapes
