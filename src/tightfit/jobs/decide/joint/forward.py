"""The head's forward pass, in float32.

Each option gathers evidence from the tokens. Each question becomes a field, which sums up its options and then sees the
other fields. An option's logit is how well it suits its field, plus a prior from how its words suit the question.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tightfit.engine.task import HeadRows
from tightfit.jobs.decide.case import Floats
from tightfit.jobs.decide.joint.encoding import Field, Option, Schema
from tightfit.jobs.decide.joint.layers import cosine, decoder_layer, evidence_layer, mlp, softmax
from tightfit.jobs.decide.joint.shape import BLOCK
from tightfit.jobs.decide.joint.weights import Weights
from tightfit.ops.linalg import blocks

Tokens = Callable[[slice], Floats]
"""A vector for each token of a span, [tokens, hidden_size]. They are made when asked for, being too large to keep."""

_LARGEST_SCALE = 100


def option_logits(states: Floats, schema: Schema, lm_head: HeadRows, weights: Weights) -> Floats:
    """From the backbone's final states [tokens, hidden_size] to a logit for every option of every question."""
    shape, owners = weights.shape, np.array([option.field for option in schema.options])

    def hidden(span: slice) -> Floats:
        return weights.norm("hidden_norm", states[span])

    def lexical(span: slice) -> Floats:
        return lm_head(schema.ids[span])

    memory = np.empty((len(states), shape.width), np.float32)
    for rows in blocks(len(memory), BLOCK):
        memory[rows] = weights.linear("memory_projection", hidden(rows))
    last = hidden(slice(-1, None))
    questions = _means(hidden, schema.fields, shape.hidden_size)

    options, priors = np.empty((len(owners), shape.width), np.float32), np.empty(len(owners), np.float32)
    for rows in blocks(len(options), BLOCK):
        contexts, words = (_means(tokens, schema.options[rows], shape.hidden_size) for tokens in (hidden, lexical))
        options[rows], priors[rows] = _first_options(contexts, words, questions[owners[rows]], last, weights)
        del contexts, words
    for number in range(shape.routing_layers):
        evidence_layer(options, memory, weights.inside(f"evidence_layers.{number}"))

    fields = np.empty((len(questions), shape.width), np.float32)
    for rows in blocks(len(fields), BLOCK):
        fields[rows] = _first_fields(schema.fields[rows], questions[rows], options, last, weights)
    for number in range(shape.layers):
        decoder_layer(fields, memory, weights.inside(f"layers.{number}"))

    fits = np.concatenate([_fits(fields[owners[rows]], options[rows], weights) for rows in blocks(len(options), BLOCK)])
    gate = (1 + math.tanh(weights.read("residual_gate") / 2)) / 2  # the sigmoid, in a form that cannot overflow
    return np.asarray(priors + gate * fits)


def _first_options(
    contexts: Floats, words: Floats, questions: Floats, last: Floats, weights: Weights
) -> tuple[Floats, Floats]:
    """From three of [options, hidden_size] to the options [options, width] and their priors [options]."""
    options = (
        weights.linear("option_context_projection", contexts)
        + weights.linear("option_lexical_projection", words)
        + weights.linear("option_question_projection", questions)
    )
    return options, _scale("prior_logit_scale", weights) * cosine(words, questions + last)


def _first_fields(
    fields: Sequence[Field], questions: Floats, options: Floats, last: Floats, weights: Weights
) -> Floats:
    """[questions, hidden_size] to [questions, width]."""
    projected = weights.linear("question_projection", questions)
    pooled = np.stack([_pool(options[field.options], query) for field, query in zip(fields, projected, strict=True)])
    return (
        projected
        + weights.norm("option_summary_norm", pooled)
        + weights.linear("global_projection", last)
        + weights.read("type_embedding.weight")[[field.type for field in fields]]
    )


def _pool(options: Floats, query: Floats) -> Floats:
    """The mean of one question's options [options, width], weighted by how well each suits the `query` [width]."""
    shares = softmax((options * query).sum(-1) / math.sqrt(len(query)))
    return np.asarray((shares[:, None] * options).sum(0))


def _fits(fields: Floats, options: Floats, weights: Weights) -> Floats:
    """How well each option suits its field: two of [options, width] to [options]."""
    f, u = weights.norm("field_norm", fields), weights.norm("option_norm", options)
    residual = mlp(weights, "residual_scorer.0", "residual_scorer.3", np.hstack([f, u, f * u, abs(f - u)]))
    return _scale("joint_logit_scale", weights) * cosine(f, u) + residual[:, 0]


def _means(tokens: Tokens, parts: Sequence[Field] | Sequence[Option], hidden_size: int) -> Floats:
    """Over the span of each: [parts, hidden_size]. A span that the tokenizer left empty gives zeros."""
    means = np.zeros((len(parts), hidden_size), np.float32)
    for mean, span in zip(means, (part.span for part in parts), strict=True):
        for first in range(span.start, span.stop, BLOCK):
            mean += tokens(slice(first, min(first + BLOCK, span.stop))).sum(0) / (span.stop - span.start)
    return means


def _scale(name: str, weights: Weights) -> float:
    return math.exp(min(float(weights.read(name)), math.log(_LARGEST_SCALE)))
