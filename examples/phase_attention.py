"""Trains phase attention on associative recall: it reads some keys with their values, and is then asked for the values.

    python examples/phase_attention.py

It trains with the chunked form, and is tested on new sequences with the recurrent form, a token at a time.
"""

import time

import torch
from torch import Tensor, nn

from tightfit.integrations import PhaseAttention

KEYS = 32
VALUES = 16
PAIRS = 8
HIDDEN_SIZE = 64
HEADS = 2
STEPS = 800
BATCH = 64


def sequences(count: int) -> tuple[Tensor, Tensor]:
    """Returns tokens [count, 2 * PAIRS, (key, value)] whose second half hide their values, and those values."""
    keys = torch.rand(count, KEYS).argsort()[:, :PAIRS]
    values = torch.randint(VALUES, (count, PAIRS))
    asked = torch.rand(count, PAIRS).argsort()
    facts = torch.stack([keys, values], dim=-1)
    questions = torch.stack([keys.gather(1, asked), torch.full_like(values, VALUES)], dim=-1)
    return torch.cat([facts, questions], dim=1), values.gather(1, asked)


class Recaller(nn.Module):
    """Embeddings, one layer of phase attention, and a head that names a value."""

    def __init__(self) -> None:
        super().__init__()
        self.keys = nn.Embedding(KEYS, HIDDEN_SIZE)
        self.values = nn.Embedding(VALUES + 1, HIDDEN_SIZE)  # the last stands for a hidden value
        self.attention = PhaseAttention(HIDDEN_SIZE, HEADS)
        self.head = nn.Linear(HIDDEN_SIZE, VALUES)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.keys(tokens[..., 0]) + self.values(tokens[..., 1])


def main() -> None:
    torch.manual_seed(0)
    model = Recaller()
    start = time.perf_counter()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=STEPS)
    for step in range(1, STEPS + 1):
        tokens, answers = sequences(BATCH)
        hidden, _ = model.attention(model.embed(tokens))
        loss = nn.functional.cross_entropy(model.head(hidden[:, PAIRS:]).mT, answers)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f} after {time.perf_counter() - start:.0f} s")

    tokens, answers = sequences(1000)
    state = None
    predictions = []
    with torch.no_grad():
        for token in tokens.unbind(1):
            hidden, state = model.attention.step(model.embed(token), state)
            predictions.append(model.head(hidden).argmax(-1))
    accuracy = (torch.stack(predictions[PAIRS:], 1) == answers).float().mean()
    print(f"accuracy {accuracy:.1%}, where chance is {1 / VALUES:.1%}")


if __name__ == "__main__":
    main()
