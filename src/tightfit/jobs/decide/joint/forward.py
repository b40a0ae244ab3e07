"""The joint head's forward pass, in float32.

Each option attends to the prompt's tokens. Each question becomes a field, which pools its options and then attends to
the other fields. An option's logit is how well it matches its field, plus a prior from how well its tokens' rows of the
language-model head match the question.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tightfit.engine.task import HeadRows
from tightfit.jobs.decide.interfaces import Floats
from tightfit.jobs.decide.joint.config import BLOCK_ROWS
from tightfit.jobs.decide.joint.encoding import EncodedField, EncodedOption, EncodedRecord
from tightfit.jobs.decide.joint.layers import cosine_similarity, decoder_layer, evidence_layer, mlp, softmax
from tightfit.jobs.decide.joint.weights import JointHeadWeights
from tightfit.ops.linalg import blocks

_SpanVectors = Callable[[slice], Floats]
"""Returns a vector for each token of a span, [tokens, hidden_size]. All tokens' vectors are too large to keep."""

_MAX_LOGIT_SCALE = 100


def option_logits(states: Floats, record: EncodedRecord, head_rows: HeadRows, weights: JointHeadWeights) -> Floats:
    """Returns a logit for every option of every question, from the backbone's final states [tokens, hidden_size]."""
    config = weights.config
    field_of_option = np.array([option.field for option in record.options])

    def normed_states(span: slice) -> Floats:
        return weights.layer_norm("hidden_norm", states[span])

    def lexical_vectors(span: slice) -> Floats:
        return head_rows(record.ids[span])

    memory = np.empty((len(states), config.width), np.float32)  # torch's name for what cross-attention attends to
    for rows in blocks(len(memory), BLOCK_ROWS):
        memory[rows] = weights.linear("memory_projection", normed_states(rows))
    last_state = normed_states(slice(-1, None))
    question_means = _span_means(normed_states, record.fields, config.hidden_size)

    options = np.empty((len(record.options), config.width), np.float32)
    priors = np.empty(len(record.options), np.float32)
    for rows in blocks(len(options), BLOCK_ROWS):
        options[rows], priors[rows] = _embed_options(
            weights,
            context_means=_span_means(normed_states, record.options[rows], config.hidden_size),
            lexical_means=_span_means(lexical_vectors, record.options[rows], config.hidden_size),
            question_means=question_means[field_of_option[rows]],
            last_state=last_state,
        )
    for layer in range(config.routing_layers):
        evidence_layer(options, memory, weights.submodule(f"evidence_layers.{layer}"))

    fields = np.empty((len(record.fields), config.width), np.float32)
    for rows in blocks(len(fields), BLOCK_ROWS):
        fields[rows] = _embed_fields(
            weights, record.fields[rows], question_means=question_means[rows], options=options, last_state=last_state
        )
    for layer in range(config.layers):
        decoder_layer(fields, memory, weights.submodule(f"layers.{layer}"))

    match_scores = np.empty(len(options), np.float32)
    for rows in blocks(len(options), BLOCK_ROWS):
        match_scores[rows] = _match_scores(weights, fields=fields[field_of_option[rows]], options=options[rows])
    gate = (1 + math.tanh(weights.read("residual_gate") / 2)) / 2  # the sigmoid, in a form that cannot overflow
    return np.asarray(priors + gate * match_scores)


def _embed_options(
    weights: JointHeadWeights,
    *,
    context_means: Floats,
    lexical_means: Floats,
    question_means: Floats,
    last_state: Floats,
) -> tuple[Floats, Floats]:
    """Returns the options' initial vectors [options, width] and priors [options]. Means are [options, hidden_size]."""
    options = (
        weights.linear("option_context_projection", context_means)
        + weights.linear("option_lexical_projection", lexical_means)
        + weights.linear("option_question_projection", question_means)
    )
    priors = _logit_scale(weights, "prior_logit_scale") * cosine_similarity(lexical_means, question_means + last_state)
    return options, priors


def _embed_fields(
    weights: JointHeadWeights,
    fields: Sequence[EncodedField],
    *,
    question_means: Floats,
    options: Floats,
    last_state: Floats,
) -> Floats:
    """Returns the fields' initial vectors [questions, width], from `question_means` [questions, hidden_size]."""
    queries = weights.linear("question_projection", question_means)
    pooled = np.stack(
        [_attention_pool(options[field.options], query) for field, query in zip(fields, queries, strict=True)]
    )
    return (
        queries
        + weights.layer_norm("option_summary_norm", pooled)
        + weights.linear("global_projection", last_state)
        + weights.read("type_embedding.weight")[[field.type for field in fields]]
    )


def _attention_pool(options: Floats, query: Floats) -> Floats:
    """Returns the mean of one question's options [options, width], weighted by the attention of `query` [width]."""
    attention = softmax((options * query).sum(-1) / math.sqrt(len(query)))
    return np.asarray((attention[:, None] * options).sum(0))


def _match_scores(weights: JointHeadWeights, *, fields: Floats, options: Floats) -> Floats:
    """Returns how well each option matches its field, [options]. Both arguments are [options, width]."""
    fields = weights.layer_norm("field_norm", fields)
    options = weights.layer_norm("option_norm", options)
    features = np.hstack([fields, options, fields * options, abs(fields - options)])
    residual = mlp(features, weights, up="residual_scorer.0", down="residual_scorer.3")
    return _logit_scale(weights, "joint_logit_scale") * cosine_similarity(fields, options) + residual[:, 0]


def _span_means(
    vectors: _SpanVectors, items: Sequence[EncodedField] | Sequence[EncodedOption], hidden_size: int
) -> Floats:
    """Returns the mean vector over each item's span, [items, hidden_size]. An empty span gives zeros."""
    means = np.zeros((len(items), hidden_size), np.float32)
    for index in range(len(items)):
        span = items[index].span
        for start in range(span.start, span.stop, BLOCK_ROWS):
            block = slice(start, min(start + BLOCK_ROWS, span.stop))
            means[index] += vectors(block).sum(0) / (span.stop - span.start)
    return means


def _logit_scale(weights: JointHeadWeights, name: str) -> float:
    """Returns a learned scale, which is stored as its logarithm."""
    return math.exp(min(float(weights.read(name)), math.log(_MAX_LOGIT_SCALE)))
