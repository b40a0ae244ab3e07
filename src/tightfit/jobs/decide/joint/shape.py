"""The head's config, the tensors that it implies, and the memory that a pass takes."""

from typing import NamedTuple

from tightfit.checkpoint.config import Config
from tightfit.jobs.decide.questions import MOST_QUESTIONS, TYPES
from tightfit.sizes import MIB

Shapes = dict[str, tuple[int, ...]]

BLOCK = 128
"""The rows in hand at once: tokens, options, questions, or those of a weight. No budget changes it, so none changes a
sum."""

_MOST_LAYERS = 256
_PROJECTIONS = ("memory", "question", "global", "option_question", "option_context", "option_lexical")
_OPTION_TOKENS = 3  # at the least: its number, its JSON and the end of its line
_WIDE_BLOCKS, _HEAP_SLACK, _PER_TOKEN = 8, 2 * MIB, 256  # a little above what was measured at Clef's shape


class Shape(NamedTuple):
    """The keys of joint_head_config.json."""

    hidden_size: int
    width: int
    routing_layers: int
    layers: int
    heads: int
    feedforward: int

    @classmethod
    def of(cls, config: Config, backbone_width: int) -> "Shape":
        for key in sorted(config.values.keys() - {*cls._fields, "dropout"}):
            raise config.unsupported(key, f"The keys are {', '.join(cls._fields)} and dropout.")
        depths = {key: config.integer(key, least=0, most=_MOST_LAYERS) for key in ("routing_layers", "layers")}
        shape = cls(**{key: config.integer(key) for key in cls._fields if key not in depths}, **depths)
        if shape.hidden_size != backbone_width:
            raise config.unsupported("hidden_size", f"The backbone's is {backbone_width:,}.")
        if shape.width % shape.heads:
            raise config.unsupported("heads", f"It must divide the width, {shape.width:,}.")
        return shape

    @property
    def own_bytes(self) -> int:
        """Each question's mean, field, key and value, and a few blocks of the widest activations and weights."""
        widest = max(self.hidden_size, self.feedforward, 4 * self.width)
        return 4 * (MOST_QUESTIONS * (self.hidden_size + 3 * self.width) + _WIDE_BLOCKS * BLOCK * widest) + _HEAP_SLACK

    @property
    def token_bytes(self) -> int:
        """Its memory, key and value, its share of an option, and a block of attention's scores."""
        return 4 * (3 * self.width + self.width // _OPTION_TOKENS + BLOCK) + _PER_TOKEN

    def tensors(self) -> Shapes:
        """By the names that torch gives them."""
        width, wide = self.width, self.feedforward
        shapes: Shapes = dict.fromkeys(("prior_logit_scale", "joint_logit_scale", "residual_gate"), ())
        shapes |= {f"{name}_projection.weight": (width, self.hidden_size) for name in _PROJECTIONS}
        shapes["type_embedding.weight"] = (len(TYPES), width)

        def biased(prefix: str, *weight: int) -> None:
            shapes.update({f"{prefix}weight": weight, f"{prefix}bias": weight[:1]})

        def layer(name: str, norms: tuple[str, ...], attentions: tuple[str, ...], up: str, down: str) -> None:
            for norm in norms:
                biased(f"{name}.{norm}.", width)
            for attention in attentions:
                biased(f"{name}.{attention}.in_proj_", 3 * width, width)
                biased(f"{name}.{attention}.out_proj.", width, width)
            biased(f"{name}.{up}.", wide, width)
            biased(f"{name}.{down}.", width, wide)

        biased("hidden_norm.", self.hidden_size)
        for number in range(self.routing_layers):
            norms = "query_norm", "memory_norm", "feedforward_norm"
            layer(f"evidence_layers.{number}", norms, ("attention",), "feedforward.0", "feedforward.3")
        for number in range(self.layers):
            norms = "norm1", "norm2", "norm3"
            layer(f"layers.{number}", norms, ("self_attn", "multihead_attn"), "linear1", "linear2")
        for name in ("option_summary_norm", "field_norm", "option_norm"):
            biased(f"{name}.", width)
        biased("residual_scorer.0.", width, 4 * width)
        biased("residual_scorer.3.", 1, width)
        return shapes
