"""A sequence whose mask has every kind of run, as a batch and as transformers takes it."""

import numpy as np
import tiny
import torch

from tightfit.kv.masks import MaskRun
from tightfit.runtime.batch import Batch, InputEmbeddings, Segment

WIDTH = tiny.BASE["hidden_size"]
TABLE = np.random.default_rng(0).normal(0, 0.1, (4, WIDTH)).astype(np.float32)


def question_mask(shared, options, answer):
    """A start that sees itself both ways, options that see that and themselves, and a causal answer that sees all."""
    mask = [MaskRun(shared, position=0, end=shared)]
    start = shared
    for tokens in options:
        mask.append(MaskRun(tokens, position=shared, end=start + tokens, gap=(shared, start)))
        start += tokens
    return [*mask, MaskRun(answer, position=shared + max(options))]


def batch_of(*masks):
    """Returns a batch with a sequence for each mask, which asks for all its final states. Ids depend on the length."""
    lengths = [sum(run.tokens for run in mask) for mask in masks]
    ids = [token for length in lengths for token in tiny.ids(length, seed=length)]
    return Batch(
        [Segment(sequence=None, position=0, tokens=length) for length in lengths],
        decode=[False] * len(ids),
        token_ids=ids,
        embeddings=InputEmbeddings(TABLE, rows=[token % len(TABLE) for token in ids]),
        mask=[run for mask in masks for run in mask],
        final_states=[(0, np.zeros((len(ids), WIDTH), np.float32))],
    )


def final_states(runner, *masks):
    batch = batch_of(*masks)
    runner.submit(batch).result()
    return batch.final_states[0][1]


@torch.no_grad()
def oracle_states(model, mask):
    batch = batch_of(mask)
    tokens = len(batch.token_ids)
    sees = torch.zeros(tokens, tokens, dtype=torch.bool)
    positions = []
    for run in mask:
        for offset in range(run.tokens):
            row = len(positions)
            positions.append(run.position + offset)
            sees[row, : run.end or row + 1] = True
            sees[row, slice(*run.gap)] = False
    inputs = model.get_input_embeddings()(torch.tensor(batch.token_ids)) + torch.tensor(TABLE[batch.embeddings.rows])
    bias = torch.zeros(tokens, tokens).masked_fill(~sees, -torch.inf)
    outputs = model.model(
        inputs_embeds=inputs[None], attention_mask=bias[None, None], position_ids=torch.tensor([positions])
    )
    return outputs.last_hidden_state[0].numpy()
