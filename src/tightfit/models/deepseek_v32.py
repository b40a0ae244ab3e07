"""DeepSeek-V3.2: DeepSeek-V3 with an indexer, which chooses the tokens that each token attends to."""

from tightfit.checkpoint.config import Config
from tightfit.layers.indexer import LightningIndexer, SharedIndexer, read_selection_width
from tightfit.layers.interfaces import Carried
from tightfit.layers.mla import LatentAttention
from tightfit.models import deepseek_v3
from tightfit.models.decoder import DecoderLayer, DecoderModel, count_layers, read_per_layer, transformer_layer
from tightfit.models.spellings import respell, with_current_layer_types

_DEFAULTS = deepseek_v3.DEFAULTS | {
    "max_position_embeddings": 163840,
    "index_topk": 2048,
    "index_head_dim": 128,
    "index_n_heads": 64,
}
_INDEXER_OF_LETTER = {"F": "full", "S": "shared"}


def build(config: Config) -> DecoderModel:
    config = with_current_layer_types(respell(config.with_defaults(**_DEFAULTS), n_routed_experts="num_experts"))
    adjacent_rope = config.flag("indexer_rope_interleave")
    borrowers = read_indexer_borrowers(config)
    choices = Carried(first=0, width=read_selection_width(config) if borrowers else 0)

    def layer(index: int) -> DecoderLayer:
        indexer: LightningIndexer | SharedIndexer
        if index in borrowers:
            indexer = SharedIndexer(config, choices)
        else:
            shares_in = choices if index + 1 in borrowers else None
            indexer = LightningIndexer(config, index, adjacent_rope=adjacent_rope, shares_in=shares_in)
        attention = LatentAttention(config, index, indexer=indexer)
        return transformer_layer(config, index, attention, deepseek_v3.mlp(config, index))

    return DecoderModel(
        config, layer, layer_types=("indexed_attention",), carried_width=choices.width, selection_columns=choices
    )


def read_indexer_borrowers(config: Config) -> set[int]:
    """Returns the layers that have no indexer, and take the choice of the last layer that has one.

    `indexer_types` says which, or else `index_topk_pattern`, or else `index_topk_freq`.
    """
    key = "indexer_types" if "indexer_types" in config else "index_topk_pattern"
    config.ignore("index_topk_pattern")
    if isinstance(letters := config.values.get(key), str):
        config = config.with_values(**{key: [_INDEXER_OF_LETTER.get(letter, letter) for letter in letters]})
    listed = read_per_layer(config, key, list(_INDEXER_OF_LETTER.values()))
    period = config.integer("index_topk_freq", 1)
    offset = config.integer("index_skip_topk_offset", 2, least=0)
    if listed:
        borrowers = {index for index, indexer in enumerate(listed) if indexer == "shared"}
    else:
        key = "index_skip_topk_offset"
        borrowers = {index for index in range(count_layers(config)) if max(index - offset + 1, 0) % period}
    if 0 in borrowers:
        raise config.unsupported(key, "The first layer must have an indexer of its own.")
    return borrowers
