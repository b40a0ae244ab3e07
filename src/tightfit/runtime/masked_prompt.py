"""Prompts whose attention is not causal, such as Prism's questions. Each runs whole, and leaves no state behind."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tightfit.kv.masks import MaskRun
from tightfit.runtime.batch import Batch, InputEmbeddings, Segment

MAX_OUTPUT_ROWS = 512
"""The most final hidden states that a scheduler computes in one batch of masked prompts."""


class MaskedPrompt(NamedTuple):
    """A prompt with its own attention mask and positions, and with an embedding to add to each token's."""

    token_ids: Sequence[int]
    mask: Sequence[MaskRun]
    embeddings: InputEmbeddings
    """Prompts that share a batch must have the same table."""
    output_rows: Sequence[int]
    """The indices of the tokens whose final hidden states are wanted."""


def masked_batch(prompts: Sequence[MaskedPrompt], states: Sequence[NDArray[np.float32]] = ()) -> Batch:
    """Returns the batch that runs some prompts. It fills any `states`, each [output rows, hidden_size], for them."""
    final_states = []
    first_row = 0
    for prompt, prompt_states in zip(prompts, states, strict=False):
        for index, row in enumerate(prompt.output_rows):
            final_states.append((first_row + row, prompt_states[index : index + 1]))
        first_row += len(prompt.token_ids)

    token_ids = list(chain.from_iterable(prompt.token_ids for prompt in prompts))
    table_rows = list(chain.from_iterable(prompt.embeddings.rows for prompt in prompts))
    return Batch(
        segments=[Segment(sequence=None, position=0, tokens=len(prompt.token_ids)) for prompt in prompts],
        decode=[False] * len(token_ids),
        token_ids=token_ids,
        mask=[run for prompt in prompts for run in prompt.mask],
        embeddings=InputEmbeddings(prompts[0].embeddings.table, table_rows),
        final_states=final_states,
    )
