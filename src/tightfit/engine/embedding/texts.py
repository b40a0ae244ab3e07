"""Embeds any number of texts for a synchronous caller, in a bounded amount of memory."""

from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from itertools import islice

import numpy as np

from tightfit.engine.embedding.pooler import Floats
from tightfit.engine.embedding.task import EmbeddingTask, queued_bytes
from tightfit.engine.engine import Engine
from tightfit.engine.prompt_encoder import Prompt
from tightfit.errors import TightfitError
from tightfit.sizes import KIB

_GROUP_BYTES = 128 * KIB  # of token ids, which are held until their texts have run

Group = list["array[int]"]


def embed_texts(engine: Engine, texts: Sequence[Prompt], *, prompt: str, dimensions: int | None = None) -> Floats:
    """Returns [texts, width]. A text that is too long is refused before any is computed."""
    embedder = engine.planner.require_embedder()
    if isinstance(texts, bytes | Mapping | Set) or not isinstance(texts, Collection):
        raise TightfitError(f"texts must be a text or a list of them, not {type(texts).__name__}.")
    vectors = np.empty((len(texts), embedder.check_dimensions(dimensions)), np.float32)
    rows = iter(vectors)
    with engine.encoding(prompt):
        prompt_tokens = embedder.count_prompt_tokens(prompt)

    for group in _checked_groups(engine, texts, prompt):
        task = EmbeddingTask(
            engine,
            group,
            on_embedding=lambda vector: np.copyto(next(rows), vector),
            prompt_tokens=prompt_tokens,
            dimensions=dimensions,
        )
        engine.run(task)
    return vectors


def _checked_groups(engine: Engine, texts: Sequence[Prompt], prompt: str) -> Iterable[Group]:
    """Checks all the texts, and returns their ids. If those are too many to hold, they are encoded a second time."""
    groups = _encode_in_groups(engine, texts, prompt)
    first_groups = list(islice(groups, 2))
    if len(first_groups) < 2:
        return first_groups
    for _ in groups:
        pass
    return _encode_in_groups(engine, texts, prompt)


def _encode_in_groups(engine: Engine, texts: Sequence[Prompt], prompt: str) -> Iterator[Group]:
    embedder = engine.planner.require_embedder()
    group = []
    group_bytes = 0
    for number, text in enumerate(texts):
        with engine.encoding(prompt, text):
            ids = embedder.encode(text, prompt=prompt, number=number)
        group.append(ids)
        group_bytes += queued_bytes(ids)
        if group_bytes >= _GROUP_BYTES:
            yield group
            group = []
            group_bytes = 0
    if group:
        yield group
