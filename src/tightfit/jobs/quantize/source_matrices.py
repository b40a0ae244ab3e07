"""Lists the matrices of the model that is quantized, each with the point in the forward pass at which it is used."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from tightfit.formats.weight import Weight
from tightfit.memory.layer_needs import MatrixSpec
from tightfit.memory.weight_map import WeightMap

EXPERTS_GATE_UP = "experts.gate_up"
EXPERTS_DOWN = "experts.down"

Role = Literal["layer", "expert", "head", "embedding", "tied"]
"""What a matrix is in the model. "layer" is a dense linear of a layer, and "tied" is both embedding and head."""


class InputSite(NamedTuple):
    """The point in the forward pass at which a matrix takes its input."""

    block: int
    linear: str
    """Its name in the block's needs, or EXPERTS_GATE_UP or EXPERTS_DOWN."""
    expert: int | None = None


class SourceMatrix(NamedTuple):
    """One matrix of the source, as it is stored. Each expert of a stack is a matrix of its own."""

    spec: MatrixSpec
    weight: Weight
    """It has no bias."""
    role: Role
    site: InputSite | None
    """None for an embedding that is not the head too, since it takes no input."""
    unit: str
    """The name under which it is reported and gets its type. All a layer's experts share two: gate_up and down."""

    @property
    def expert(self) -> int | None:
        return self.site.expert if self.site else None


def source_matrices(weight_map: WeightMap) -> Iterator[SourceMatrix]:
    """Yields the embedding, and then every linear's matrices in the order of their use. A tied one comes once, last."""
    embedding_spec = None
    if weight_map.needs.embedding and weight_map.embedding:
        (embedding_spec,) = weight_map.stored_weights((weight_map.needs.embedding,))
        if not weight_map.tied:
            yield SourceMatrix(embedding_spec, weight_map.embedding, "embedding", site=None, unit=embedding_spec.module)

    for block, needs in enumerate(weight_map.needs.blocks):
        for linear, weights in weight_map.linears[block].items():
            site = InputSite(block, linear)
            for spec, weight in zip(weight_map.stored_weights(needs.linears[linear]), weights, strict=True):
                role: Role = "head" if needs is weight_map.needs.head else "layer"
                if embedding_spec and spec.module == embedding_spec.module:
                    role = "tied"
                yield SourceMatrix(spec, without_bias(weight), role, site, unit=spec.module)
        if block in weight_map.experts:
            yield from _expert_matrices(weight_map, block)


def _expert_matrices(weight_map: WeightMap, block: int) -> Iterator[SourceMatrix]:
    experts = weight_map.experts[block]
    for expert in range(experts.count):
        specs = experts.matrices(expert)
        for spec, weight in zip(specs, experts.weights(expert), strict=True):
            linear = EXPERTS_DOWN if spec is specs[-1] else EXPERTS_GATE_UP
            site = InputSite(block, linear, expert)
            yield SourceMatrix(spec, without_bias(weight), "expert", site, unit=f"{experts.needs.module}.{linear}")


def without_bias(weight: Weight) -> Weight:
    return weight._replace(tables={kind: table for kind, table in weight.tables.items() if kind != "bias"})
