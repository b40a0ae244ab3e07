"""A checkpoint's multi-token-prediction head (arXiv 2412.19437), as a decoder of one layer.

It takes the model's final hidden state at a position, with the token that follows, and predicts the token after that.
The state comes in the carried columns. The embedding and the language-model head are the model's own.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from tightfit import ops
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.config import Config
from tightfit.errors import CheckpointError
from tightfit.layers.interfaces import ForwardContext, scratch_needs
from tightfit.layers.norm import RmsNorm
from tightfit.layers.residual import ResidualBranch
from tightfit.memory.layer_needs import BlockNeeds, MatrixSpec
from tightfit.memory.layer_weights import LayerWeights
from tightfit.models.decoder import DecoderLayer, DecoderModel, count_layers
from tightfit.models.registry import FAMILIES


class MtpHead(NamedTuple):
    """The head's decoder, whose layer has the number after the model's last."""

    decoder: DecoderModel
    renamed: Mapping[str, str]
    """Prefixes of its modules that the checkpoint spells otherwise."""


class _Layout(NamedTuple):
    """The names of a head's modules, in which `{}` stands for the number of the model's layers."""

    layer: str
    projection: str
    embedding_norm: str
    hidden_norm: str
    final_norm: str
    plus_one: bool = False
    layer_type: str | None = None
    """That of its layer, if that is not the type of the model's last."""


_DEEPSEEK = _Layout(
    layer="model.layers.{}",
    projection="model.layers.{}.eh_proj",
    embedding_norm="model.layers.{}.enorm",
    hidden_norm="model.layers.{}.hnorm",
    final_norm="model.layers.{}.shared_head.norm",
)
_QWEN = _Layout(
    layer="mtp.layers.0",
    projection="mtp.fc",
    embedding_norm="mtp.pre_fc_norm_embedding",
    hidden_norm="mtp.pre_fc_norm_hidden",
    final_norm="mtp.norm",
    plus_one=True,
    layer_type="full_attention",
)
_LAYOUTS = {
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"), _DEEPSEEK),
    **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_moe"), _QWEN),
}
"""By the family's module."""


def build_mtp_head(
    checkpoint: Checkpoint,
    model: DecoderModel,
    *,
    build_like_model: Callable[[Config], DecoderModel],
    has_module: Callable[[str], bool],
) -> MtpHead:
    """Builds the first head of the checkpoint whose decoder is `model`, or refuses a checkpoint that has none."""
    config = checkpoint.config.text_model()
    model_type = config.text("model_type", checkpoint.config.text("model_type"))
    name = checkpoint.source.name
    remedy = "Give --draft a small model of the same family, or use --draft lookup."
    layout = _LAYOUTS.get(FAMILIES[model_type])
    if layout is None:
        raise CheckpointError(
            f"--draft mtp does not work with {name}, a {model_type} model. It takes the multi-token-prediction heads "
            f"of {', '.join(family for family in _LAYOUTS if family in FAMILIES)}. {remedy}"
        )
    if checkpoint.gguf:  # it has one layout for every family
        layout = _DEEPSEEK._replace(plus_one=layout.plus_one, layer_type=layout.layer_type)
    number = count_layers(config)
    if not has_module(layout.projection.format(number)):
        module = f"blk.{number}.nextn.eh_proj" if checkpoint.gguf else layout.projection.format(number)
        raise CheckpointError(
            f"--draft mtp needs a multi-token-prediction head, and {name} has none "
            f"(no tensor {module}.weight). {remedy}"
        )

    deeper_config = _with_one_more_layer(config, layout).with_values(model_type=model_type)
    deeper = build_like_model(deeper_config)

    def norm(module: str) -> RmsNorm:
        eps = config.number("rms_norm_eps", 1e-6)
        return RmsNorm(module.format(number), model.hidden_size, eps, plus_one=layout.plus_one)

    projection = MatrixSpec(layout.projection.format(number), model.hidden_size, 2 * model.hidden_size)
    join = _join_branch(projection, embedding_norm=norm(layout.embedding_norm), hidden_norm=norm(layout.hidden_norm))
    decoder = DecoderModel(
        config.with_values(num_hidden_layers=1, layer_types=None),
        lambda _: DecoderLayer(join, *deeper.layers[-1].branches),
        embedding=model.embedding,
        final_norm=norm(layout.final_norm),
        carried_width=max(model.hidden_size, deeper.carried_width),
        max_context=model.max_context,
    )
    return MtpHead(decoder, renamed={f"model.layers.{number}.": f"{layout.layer.format(number)}."})


def _with_one_more_layer(config: Config, layout: _Layout) -> Config:
    """Returns the config of a model whose last layer is the head's."""
    count = count_layers(config) + 1
    changes: dict[str, object] = {"num_hidden_layers": count}
    for key in ("layer_types", "mlp_layer_types"):
        if types := config.list_of(key, str):
            changes[key] = [*types, types[-1]]
    if layout.layer_type:
        changes |= {"layer_types": [layout.layer_type] * count, "full_attention_interval": None}
    if "index_topk" in config:  # it has an indexer of its own
        changes["indexer_types"] = ["full"] * count
    return config.with_values(**changes)


def _join_branch(projection: MatrixSpec, *, embedding_norm: RmsNorm, hidden_norm: RmsNorm) -> ResidualBranch:
    """Returns the branch that replaces a token's embedding with a projection of it and of the carried state."""
    hidden_size = projection.rows

    def run(forward_context: ForwardContext, weights: LayerWeights) -> None:
        hidden = forward_context.hidden
        previous = ops.columns(forward_context.carried, 0, hidden_size)
        joined = ops.concatenate([embedding_norm.in_place(hidden, weights), hidden_norm.in_place(previous, weights)])
        ops.copy(hidden, weights.linear("join", joined))
        ops.pop(hidden)

    needs = BlockNeeds(linears={"join": (projection,)}) | embedding_norm.needs | hidden_norm.needs
    needs |= scratch_needs(hidden_size, activation_widths=(projection.columns,), widest_matmul_input=projection.columns)
    return ResidualBranch(needs, run)
