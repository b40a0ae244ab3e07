"""XLM-RoBERTa and RoBERTa: BERT, with positions that are counted on from the padding token's id."""

from tightfit.checkpoint.config import Config
from tightfit.models import bert
from tightfit.models.decoder import DecoderModel


def build(config: Config) -> DecoderModel:
    positions = config.integer("max_position_embeddings", 512, least=2)
    return bert.build(config, padding_id=config.integer("pad_token_id", 1, least=0, most=positions - 2))
