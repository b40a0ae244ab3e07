"""Divides a relay node's budget between parsing JSON requests and running its layers."""

from bisect import bisect_right

from tightfit.cluster.messages import NodeInfo, SessionConfig
from tightfit.cluster.node_model import NodeModel
from tightfit.cluster.placement import Placement, format_layers
from tightfit.cluster.planner import min_client_config
from tightfit.errors import check_integer
from tightfit.kv.eviction import pages_for
from tightfit.kv.options import EXACT_KV
from tightfit.memory.budget import Budget

_BYTES_PER_NUMBER = 144  # at the peak of parsing JSON
_JSON_BUDGET_FRACTION = 1 / 10
_MIN_DEFAULT_TOKENS = 16
_MAX_DEFAULT_TOKENS = 2048
_CHUNK_TOKENS = 256


def json_session_config(tokens: int, *, positions: int | None) -> SessionConfig:
    """Returns the config for JSON requests of up to `tokens` tokens."""
    return SessionConfig(
        context=tokens,
        positions=positions,
        pages=pages_for(tokens),
        sequences=1,
        chunk_tokens=min(tokens, _CHUNK_TOKENS),
        max_logits=0,
        pipeline_depth=1,
        stateless=False,
        kv=EXACT_KV.arguments(),
    )


def reserve_for_json(model: NodeModel, budget: Budget, layers: range, asked_tokens: int | None) -> int:
    """Sets memory aside for JSON requests, and returns the most tokens that one may have.

    What remains must serve a tightfit client with default settings. If it cannot, the budget is refused.
    """
    model.check_layers(layers)
    weight_map = model.read_weight_map(positions=None, logits=True)
    decoder = model.decoder
    token_bytes = decoder.state_width * _BYTES_PER_NUMBER
    client_config = min_client_config(weight_map, vocab_size=decoder.vocab_size, max_context=decoder.max_context)

    def info_with(tokens: int) -> NodeInfo:
        overhead_bytes = model.info.overhead_bytes + tokens * token_bytes
        return model.info.model_copy(update={"json_tokens": tokens, "overhead_bytes": overhead_bytes})

    def min_budget(tokens: int) -> int:
        info = info_with(tokens)
        configs = (client_config, json_session_config(tokens, positions=asked_tokens))
        return max(Placement(weight_map, decoder.vocab_size, config).min_budget(info, layers) for config in configs)

    if asked_tokens is None:
        min_tokens = min(_MIN_DEFAULT_TOKENS, decoder.max_context)
        affordable_tokens = int(_JSON_BUDGET_FRACTION * budget.bytes) // token_bytes
        max_tokens = min(affordable_tokens, _MAX_DEFAULT_TOKENS, decoder.max_context)
    else:
        min_tokens = max_tokens = check_integer("--context", asked_tokens, 1, decoder.max_context)
    if budget.bytes < min_budget(min_tokens):
        context = client_config.context
        remedy = f"That is for layers {format_layers(layers)}, and a client with a context of {context:,} tokens."
        raise budget.too_small_error(min_budget(min_tokens), remedy)
    tokens = min_tokens + bisect_right(range(min_tokens + 1, max_tokens + 1), budget.bytes, key=min_budget)
    model.info = info_with(tokens)
    return tokens
