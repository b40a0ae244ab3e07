"""How a relay node divides its budget between parsing JSON requests and running its layers."""

from bisect import bisect_right

from tightfit.cluster.messages import Offer, Setup
from tightfit.cluster.node_model import NodeModel
from tightfit.cluster.placement import Placement, spelled
from tightfit.cluster.planner import least_client_setup
from tightfit.errors import check_integer
from tightfit.kv.eviction import pages_for
from tightfit.kv.options import EXACT_KV
from tightfit.memory.budget import Budget

_BYTES_PER_NUMBER = 144  # at the peak of parsing JSON
_JSON_SHARE = 1 / 10  # of the budget
_LEAST_TOKENS, _MOST_TOKENS = 16, 2048
_CHUNK_TOKENS = 256


def json_setup(tokens: int, *, positions: int | None) -> Setup:
    """Returns the setup that takes JSON requests of so many tokens."""
    return Setup(
        context=tokens,
        positions=positions,
        pages=pages_for(tokens),
        sequences=1,
        chunk_tokens=min(tokens, _CHUNK_TOKENS),
        max_logits=0,
        depth=1,
        stateless=False,
        kv=EXACT_KV.arguments(),
    )


def reserve_for_json(holding: NodeModel, budget: Budget, layers: range, asked_tokens: int | None) -> int:
    """Sets memory aside for JSON requests, and returns the most tokens that one may have.

    What remains must serve a tightfit client with default settings. If it cannot, the budget is refused.
    """
    holding.check_layers(layers)
    weight_map = holding.read_weight_map(positions=None, logits=True)
    decoder = holding.decoder
    token_bytes = decoder.hidden_size * _BYTES_PER_NUMBER
    client = least_client_setup(weight_map, vocabulary=decoder.vocab_size, longest_context=decoder.max_context)

    def offer_with(tokens: int) -> Offer:
        overhead = holding.offer.overhead_bytes + tokens * token_bytes
        return holding.offer.model_copy(update={"json_tokens": tokens, "overhead_bytes": overhead})

    def minimum(tokens: int) -> int:
        setups = client, json_setup(tokens, positions=asked_tokens)
        placements = (Placement(weight_map, decoder.vocab_size, setup) for setup in setups)
        return max(placement.minimum(offer_with(tokens), layers) for placement in placements)

    if asked_tokens is None:
        least = min(_LEAST_TOKENS, decoder.max_context)
        most = min(int(_JSON_SHARE * budget.bytes) // token_bytes, _MOST_TOKENS, decoder.max_context)
    else:
        least = most = check_integer("--context", asked_tokens, 1, decoder.max_context)
    if budget.bytes < minimum(least):
        remedy = f"That is for layers {spelled(layers)}, and a client with a context of {client.context:,} tokens."
        raise budget.too_small_error(minimum(least), remedy)
    tokens = least + bisect_right(range(least + 1, most + 1), budget.bytes, key=minimum)
    holding.offer = offer_with(tokens)
    return tokens
