"""The joint head's forward pass, in float32.

Each option attends to the prompt's tokens. Each question becomes a field, which pools its options and then attends to
the other fields. An option's logit is how well it matches its field, plus a prior from how well its tokens' rows of the
language-model head match the question.

Every layer is an operation on a block of rows. The arrays that grow with the prompt are outside the arena, and so are
the means over spans and the cosines, which have no weights.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tightfit import ops
from tightfit.engine.task import HeadRows
from tightfit.jobs.decide.head_runner import HeadModule
from tightfit.jobs.decide.interfaces import Floats
from tightfit.jobs.decide.joint.config import BLOCK_ROWS, JointHeadConfig
from tightfit.jobs.decide.joint.encoding import EncodedField, EncodedOption, EncodedRecord
from tightfit.jobs.decide.joint.layers import decoder_layer, evidence_layer
from tightfit.ops.linalg import blocks

_SpanVectors = Callable[[slice], Floats]
"""Returns a vector for each token of a span, [tokens, hidden_size]. All tokens' vectors are too large to keep."""

_MAX_LOGIT_SCALE = 100
_MIN_NORM_PRODUCT = 1e-24  # keeps a cosine from dividing by zero


def option_logits(
    head: HeadModule, *, config: JointHeadConfig, states: Floats, record: EncodedRecord, head_rows: HeadRows
) -> Floats:
    """Returns a logit for every option of every question, from the backbone's final states [tokens, hidden_size]."""
    field_of_option = np.array([option.field for option in record.options])

    def normed_states(span: slice) -> Floats:
        return _layer_norm(head, "hidden_norm", states[span])

    def lexical_vectors(span: slice) -> Floats:
        return head_rows(record.ids[span])

    memory = np.empty((len(states), config.width), np.float32)  # torch's name for what cross-attention attends to
    for rows in blocks(len(memory), BLOCK_ROWS):
        with head.pushed(states[rows]) as x:
            head.linear("memory_projection", head.layer_norm("hidden_norm", x), into=memory[rows])
    last_state = normed_states(slice(-1, None))
    question_means = _span_means(normed_states, record.fields, config.hidden_size)

    options = np.empty((len(record.options), config.width), np.float32)
    priors = np.empty(len(record.options), np.float32)
    for rows in blocks(len(options), BLOCK_ROWS):
        options[rows], priors[rows] = _embed_options(
            head,
            context_means=_span_means(normed_states, record.options[rows], config.hidden_size),
            lexical_means=_span_means(lexical_vectors, record.options[rows], config.hidden_size),
            question_means=question_means[field_of_option[rows]],
            last_state=last_state,
        )
    for layer in range(config.routing_layers):
        evidence_layer(head.submodule(f"evidence_layers.{layer}"), options, memory, heads=config.heads)

    fields = np.empty((len(record.fields), config.width), np.float32)
    for rows in blocks(len(fields), BLOCK_ROWS):
        fields[rows] = _embed_fields(
            head, record.fields[rows], question_means=question_means[rows], options=options, last_state=last_state
        )
    for layer in range(config.layers):
        decoder_layer(head.submodule(f"layers.{layer}"), fields, memory, heads=config.heads)

    match_scores = np.empty(len(options), np.float32)
    for rows in blocks(len(options), BLOCK_ROWS):
        match_scores[rows] = _match_scores(head, fields=fields[field_of_option[rows]], options=options[rows])
    gate = (1 + math.tanh(head.values("residual_gate").item() / 2)) / 2  # the sigmoid, in a form that cannot overflow
    return np.asarray(priors + gate * match_scores)


def _embed_options(
    head: HeadModule, *, context_means: Floats, lexical_means: Floats, question_means: Floats, last_state: Floats
) -> tuple[Floats, Floats]:
    """Returns the options' initial vectors [options, width] and priors [options]. Means are [options, hidden_size]."""
    options = (
        _linear(head, "option_context_projection", context_means)
        + _linear(head, "option_lexical_projection", lexical_means)
        + _linear(head, "option_question_projection", question_means)
    )
    priors = _logit_scale(head, "prior_logit_scale") * _cosine_similarity(lexical_means, question_means + last_state)
    return options, priors


def _embed_fields(
    head: HeadModule, fields: Sequence[EncodedField], *, question_means: Floats, options: Floats, last_state: Floats
) -> Floats:
    """Returns the fields' initial vectors [questions, width], from `question_means` [questions, hidden_size]."""
    queries = _linear(head, "question_projection", question_means)
    pooled = np.stack(
        [_attention_pool(head, options[field.options], query) for field, query in zip(fields, queries, strict=True)]
    )
    type_embeddings = head.values("type_embedding.weight").reshape(-1, options.shape[1])
    return (
        queries
        + _layer_norm(head, "option_summary_norm", pooled)
        + _linear(head, "global_projection", last_state)
        + type_embeddings[[field.type for field in fields]]
    )


def _attention_pool(head: HeadModule, options: Floats, query: Floats) -> Floats:
    """Returns the mean of one question's options [options, width], weighted by the attention of `query` [width]."""
    keys = ops.Activation(head.backend, options)
    with head.pushed(query[None]) as x:
        pooled: Floats = ops.export(ops.attend_all(x, keys, keys, heads=1, scale=x.width**-0.5))[0]
    return pooled


def _match_scores(head: HeadModule, *, fields: Floats, options: Floats) -> Floats:
    """Returns how well each option matches its field, [options]. Both arguments are [options, width]."""
    fields = _layer_norm(head, "field_norm", fields)
    options = _layer_norm(head, "option_norm", options)
    with head.pushed(np.hstack([fields, options, fields * options, abs(fields - options)])) as features:
        residual = ops.export(head.mlp(features, up="residual_scorer.0", down="residual_scorer.3"))
    return _logit_scale(head, "joint_logit_scale") * _cosine_similarity(fields, options) + residual[:, 0]


def _linear(head: HeadModule, name: str, values: Floats) -> Floats:
    with head.pushed(values) as x:
        return ops.export(head.linear(name, x))


def _layer_norm(head: HeadModule, name: str, values: Floats) -> Floats:
    with head.pushed(values) as x:
        return ops.export(head.layer_norm(name, x))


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


def _cosine_similarity(a: Floats, b: Floats) -> Floats:
    """Returns the cosine between each row of `a` and the same row of `b`. It is 0 if either row is zero."""
    norm_products = np.sqrt(np.square(a).sum(-1)) * np.sqrt(np.square(b).sum(-1))
    return np.asarray((a * b).sum(-1) / np.maximum(norm_products, _MIN_NORM_PRODUCT))


def _logit_scale(head: HeadModule, name: str) -> float:
    """Returns a learned scale, which is stored as its logarithm."""
    return math.exp(min(head.values(name).item(), math.log(_MAX_LOGIT_SCALE)))
