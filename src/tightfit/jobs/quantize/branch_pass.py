"""Runs the calibration tokens through one residual branch, which is half a layer.

Between passes, the tokens' hidden states wait in a file, so memory holds only one batch of them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tightfit import ops
from tightfit.errors import TightfitError
from tightfit.formats.resolver import WeightResolver
from tightfit.jobs.quantize.calibration import Chunk
from tightfit.jobs.quantize.observer import InputObserver, InputSinks
from tightfit.layers.interfaces import ForwardContext
from tightfit.layers.residual import ResidualBranch
from tightfit.memory.layer_weights import LayerWeights, StoredWeights
from tightfit.memory.weight_map import WeightMap
from tightfit.models.decoder import DecoderModel
from tightfit.ops.linalg import Floats
from tightfit.runtime.batch import Batch, Segment
from tightfit.runtime.masked_prompt import masked_batch
from tightfit.runtime.offline_batch_planner import LocalOfflinePlanner
from tightfit.sizes import MIB, round_up

TABLE_MARGIN_BYTES = 4 * MIB
"""Passes are planned on the source's weights. Quantized ones have more tables, such as scales, which need this."""


def with_margin(planned_bytes: int) -> int:
    """Adds an eighth to the memory of a pass that was planned on the source's weights, but runs on quantized ones."""
    return planned_bytes + planned_bytes // 8


class HiddenStateFile(NamedTuple):
    """A file of float32 hidden states, [tokens, width], seen from its token `base` on."""

    path: Path
    width: int
    """The model's `state_width`, which includes any columns that it carries between layers."""
    base: int = 0

    def read(self, first: int, tokens: int) -> Floats:
        count = tokens * self.width
        values = np.fromfile(self.path, np.float32, count, offset=self._offset(first))
        if len(values) < count:
            raise TightfitError(f"{self.path} was cut short. Remove {self.path.parent} to start over.")
        return values.reshape(tokens, self.width)

    def write(self, first: int, values: Floats) -> None:
        self.path.touch()
        with self.path.open("r+b") as file:
            file.seek(self._offset(first))
            file.write(values.data)

    def _offset(self, token: int) -> int:
        return 4 * self.width * (self.base + token)


def branches_of(decoder: DecoderModel, block: int) -> Sequence[ResidualBranch]:
    """Returns a layer's branches or, for the block after the last layer, one that stands for the head.

    The head's branch can be observed, but not run forward, since it has nowhere to put logits.
    """
    if block < len(decoder.layers):
        return decoder.layers[block].branches

    def run_head(context: ForwardContext, weights: LayerWeights) -> None:
        decoder.compute_logits(context.hidden, weights, None)

    head_needs = decoder.needs(range(block, block)).head
    assert head_needs
    return [ResidualBranch(head_needs, run_head)]


class BranchPass:
    """A pass of all the calibration chunks through one branch. Its weights are loaded only while it runs.

    Args:
        embeds: The embedding is loaded too, so that the pass can start from token ids.
    """

    def __init__(
        self,
        decoder: DecoderModel,
        branch: ResidualBranch,
        *,
        weights: WeightResolver,
        device: ops.Device,
        chunks: Sequence[Chunk],
        embeds: bool = False,
    ) -> None:
        no_layers = range(0) if embeds else range(1, 1)  # only a range that starts at 0 has the embedding
        needs = replace(decoder.needs(no_layers), layers=(branch.needs,), head=None, head_rows=None)
        floats_per_token = 2 * decoder.state_width  # the states that are read, and those that are written
        weight_map = WeightMap(needs, weights)
        self._planner = LocalOfflinePlanner(decoder, range(0), weight_map, device, floats_per_token, lazy=not embeds)
        self._branch = branch
        self._chunks = chunks
        self._padded_lengths = [round_up(len(chunk), ops.PAGE_TOKENS) for chunk in chunks]  # each begins a KV page

    @classmethod
    def for_embedding(
        cls, decoder: DecoderModel, *, weights: WeightResolver, device: ops.Device, chunks: Sequence[Chunk]
    ) -> "BranchPass":
        """Returns a pass that only embeds the token ids."""
        idle_branch = decoder.layers[0].branches[0]._replace(run=lambda context, weights: None)
        return cls(decoder, idle_branch, weights=weights, device=device, chunks=chunks, embeds=True)

    @cached_property
    def min_host_bytes(self) -> int:
        return self._planner.minimum(max(self._padded_lengths))

    @property
    def min_gpu_bytes(self) -> int:
        return self._planner.gpu_minimum(max(self._padded_lengths)) + TABLE_MARGIN_BYTES

    def forward(
        self,
        available_bytes: int,
        *,
        inputs: HiddenStateFile | None,
        outputs: HiddenStateFile,
        sinks: InputSinks | None = None,
    ) -> None:
        """Runs the branch on `inputs`, or else on the token ids, and writes `outputs`. The two may be the same file."""
        self._run(available_bytes, inputs=inputs, outputs=outputs, sinks=sinks, stop_at=None)

    def observe(self, available_bytes: int, *, inputs: HiddenStateFile, linear: str, sinks: InputSinks) -> None:
        """Runs the branch only as far as `linear`, whose input the `sinks` take."""
        self._run(available_bytes, inputs=inputs, outputs=None, sinks=sinks, stop_at=linear)

    def _run(
        self,
        available_bytes: int,
        *,
        inputs: HiddenStateFile | None,
        outputs: HiddenStateFile | None,
        sinks: InputSinks | None,
        stop_at: str | None,
    ) -> None:
        def run_batch(context: ForwardContext, weights: StoredWeights) -> None:
            used_weights: LayerWeights = weights
            if sinks:
                used_weights = InputObserver(
                    weights, context, needs=self._branch.needs, sinks=sinks, first_token=first, stop_at=stop_at
                )
            self._branch.run(context, used_weights)

        available_bytes = max(available_bytes, self.min_host_bytes)
        batch_sizes = range(max(self._padded_lengths), sum(self._padded_lengths) + 1, ops.PAGE_TOKENS)
        batch_tokens = self._planner.best_batch_size(available_bytes, batch_sizes)
        first = 0
        with self._planner.load_runner(available_bytes, batch_tokens) as runner:
            for chunks in self._split_into_batches(batch_tokens):
                tokens = sum(map(len, chunks))
                batch = replace(_batch_of(chunks), want_hidden=outputs is not None)
                if inputs:
                    batch = replace(batch, token_ids=(), embeddings=None, hidden=inputs.read(first, tokens))
                hidden = runner.run_branch(batch, run_batch).hidden
                if outputs and hidden is not None:
                    outputs.write(first, hidden)
                first += tokens
                del batch, hidden  # frees them before the next batch is read

    def _split_into_batches(self, batch_tokens: int) -> Iterator[Sequence[Chunk]]:
        """Yields runs of consecutive chunks whose padded lengths add up to at most `batch_tokens`."""
        first = 0
        tokens = 0
        for index, length in enumerate(self._padded_lengths):
            if tokens + length > batch_tokens:
                yield self._chunks[first:index]
                first = index
                tokens = 0
            tokens += length
        yield self._chunks[first:]


def _batch_of(chunks: Sequence[Chunk]) -> Batch:
    """Returns the batch that runs some chunks from their token ids, as the model would in use."""
    if masked_prompts := [chunk.masked_prompt for chunk in chunks if chunk.masked_prompt]:
        return masked_batch(masked_prompts)
    token_ids = np.concatenate([chunk.ids for chunk in chunks]).tolist()
    segments = [Segment(sequence=None, position=0, tokens=len(chunk)) for chunk in chunks]
    return Batch(segments, decode=[False] * len(token_ids), token_ids=token_ids)
