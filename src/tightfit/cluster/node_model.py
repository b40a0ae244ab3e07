"""The model that a node has open, and the stage that it runs of it. For one thread."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tightfit.cluster.identity import Fingerprint
from tightfit.cluster.messages import Arrays, Edit, Offer, Setup, Step, Tally
from tightfit.cluster.placement import Placement
from tightfit.errors import TightfitError
from tightfit.kv.paged_cache import KVUsage
from tightfit.memory import bandwidth_probe
from tightfit.memory.budget import Budget, opening_bytes
from tightfit.memory.cost_model import ASSUMED_BANDWIDTH
from tightfit.memory.weight_map import WeightMap
from tightfit.runtime.batch import Batch, IOCounters, Segment
from tightfit.runtime.model_loader import ModelSpec
from tightfit.runtime.model_runner import ModelRunner

_PROBED_SHARE = 1 / 64  # of the model's size, at most, is read to measure the disk


class NodeModel:
    def __init__(self, spec: ModelSpec, budget: Budget, node: Offer, libraries: int) -> None:
        """`libraries` is the memory that the transport takes."""
        self._spec = spec
        self.decoder, self._checkpoint, self._device = spec.decoder, spec.checkpoint, spec.device
        checkpoint = spec.base_checkpoint
        tables, on_hub = self._checkpoint.tensors.own_bytes + libraries, checkpoint.on_hub
        overhead = budget.overhead(threads=node.threads, on_hub=on_hub, remote=checkpoint.is_remote, tables=tables)
        index_bytes = spec.index_bytes
        known = {
            "model": checkpoint.source.name,
            "fingerprint": Fingerprint.of(checkpoint),
            "remote": checkpoint.is_remote,
            "instruction_set": self._device.instruction_set,
            "overhead_bytes": overhead,
            "tolerance_bytes": budget.tolerance,
            "opening_bytes": max(overhead, opening_bytes(on_hub=on_hub, tables=tables, index_bytes=index_bytes)),
        }
        self.offer = node.model_copy(update=known)
        self.stage: ModelRunner | None = None
        self.setup: Setup | None = None
        self.sequences: set[int] = set()
        self.work, self._counted, self._stamp = IOCounters(), IOCounters(), self._stamp_now()

    @property
    def stale(self) -> bool:
        return self._stamp != self._stamp_now()

    def disk_speed(self) -> float:
        source, files = self._checkpoint.source, self._checkpoint.tensors.files
        if self.offer.remote:
            return ASSUMED_BANDWIDTH.disk
        size = _PROBED_SHARE * sum(source.size(file) or 0 for file in files)
        room = max(1, min(int(size), self.offer.budget_bytes - self.offer.overhead_bytes))
        return bandwidth_probe.disk_speed(source.paths(files[-1:])[0], room)

    def check_layers(self, layers: range) -> None:
        if not 0 <= layers.start < layers.stop <= (count := len(self.decoder.layers)):
            raise TightfitError(f"This model has the layers 0-{count - 1}, and not {layers.start}-{layers.stop - 1}.")

    def read_weight_map(self, positions: int | None, *, logits: bool) -> WeightMap:
        """Builds the model for a context of `positions`, and returns where all of its weights are."""
        spec = replace(self._spec.with_positions(positions), computes_logits=logits)
        self.decoder = spec.decoder
        return spec.weight_map

    def open(self, layers: range, setup: Setup) -> ModelRunner:
        """Weights that are in memory for the same purpose stay there."""
        if self.stage and (self.stage.layers, self.setup) == (layers, setup):
            self._edit([Edit("free", sequence) for sequence in self.sequences])
            return self.stage
        self.close()
        self.check_layers(layers)
        whole = self.read_weight_map(setup.positions, logits=setup.max_logits > 0)
        share = Placement(whole, self.decoder.vocab_size, setup).share(self.offer, layers)
        self.stage = ModelRunner.load(
            self.decoder, layers, weight_map=share.weight_map, plan=share.plan, device=self._device
        )
        self.setup = setup
        return self.stage

    def step(self, step: Step, arrays: Arrays) -> tuple[Tally, Arrays]:
        """Gives the next node's arrays, or else the client's."""
        assert self.stage
        stage, out = self.stage, dict[str, NDArray[Any]]()
        self._edit(step.edits)
        if step.segments:
            batch = self._batch(step, arrays)
            self._keep([segment.sequence for segment in batch.segments])
            result = stage.submit(batch)
            if not self.last:
                out["decode"] = arrays["decode"]
            if result.hidden is not None:
                out["hidden"] = finite(result.hidden, "its layers gave")
            if result.logits is not None:
                out["logits"] = result.logits
            if batch.final_states:
                out["finals"] = np.concatenate([states for _, states in batch.final_states])
        usage = [KVUsage() if sequence is None else stage.usage(sequence) for sequence, *_ in step.segments]
        return Tally(usage=usage, attending=len(stage.store.plan.kv.shape.layers), work=self.new_work()), out

    def rows(self, arrays: Arrays) -> Arrays:
        assert self.stage and self.setup
        ids = self._ids(arrays, len(arrays.get("ids", ())))
        if len(ids) > self.setup.chunk_tokens:
            raise TightfitError(f"it gives at most {self.setup.chunk_tokens} rows at once.")
        return {"rows": self.stage.head_rows(ids)} if self.last else arrays

    def process(self, states: NDArray[np.float32], layers: range, held: range, setup: Setup) -> None:
        """Takes whole sequences [sequences, tokens, width] through some of the `held` layers, in place."""
        now = self.setup
        suited = now and not now.stateless and now.kv == setup.kv and now.context >= setup.context
        self.open(held, now if now and suited and now.positions == setup.positions else setup)
        assert self.stage
        for sequence in states:
            self.stage.free(0)
            for position in range(0, len(sequence), self.stage.chunk_tokens):
                chunk = sequence[position : position + self.stage.chunk_tokens]
                batch = Batch([Segment(0, position, len(chunk))], [False] * len(chunk), (), chunk, want_hidden=True)
                chunk[:] = self.stage.submit(batch, layers).hidden
        self.stage.free(0)
        finite(states, "its layers gave")

    @property
    def last(self) -> bool:
        return self.stage is not None and self.stage.layers.stop == len(self.decoder.layers)

    def new_work(self) -> IOCounters:
        """Since it was last asked."""
        assert self.stage
        before, self._counted = self._counted, self.stage.io_counters()
        self.work = self.work.plus(new := self._counted.plus(before, -1))
        return new

    def close(self) -> None:
        stage, self.stage, self.setup, self.sequences = self.stage, None, None, set()
        self._counted = IOCounters(bytes_fetched=self._counted.bytes_fetched)
        if stage:
            stage.close()

    def _stamp_now(self) -> list[str]:
        source, adapters = self._checkpoint.source, self._checkpoint.adapters
        files = [file for file in ("config.json", *self._checkpoint.tensors.files) if source.size(file) is not None]
        return [source.stamp(files), *(each.source.stamp([each.file]) for each in adapters)]

    def _edit(self, edits: Sequence[Edit]) -> None:
        assert self.stage
        for kind, sequence, other in edits:
            if sequence not in self.sequences:
                continue
            if kind == "fork":
                self._keep([other])
                self.stage.fork(sequence, other)
            elif kind == "truncate" and other:
                self.stage.truncate(sequence, other)
            else:
                self.stage.free(sequence)
                self.sequences.remove(sequence)

    def _keep(self, sequences: Sequence[int | None]) -> None:
        assert self.setup
        kept = self.sequences | {each for each in sequences if each is not None}
        if len(kept) > (most := 0 if self.setup.stateless else self.setup.sequences):
            raise TightfitError(f"it was set up to keep {most} sequences, and not {len(kept)}.")
        self.sequences = kept

    def _batch(self, step: Step, arrays: Arrays) -> Batch:
        assert self.stage and self.setup
        setup, width, segments = self.setup, self.decoder.hidden_size, [Segment(*each) for each in step.segments]
        tokens = sum(segment.tokens for segment in segments)
        if tokens > setup.chunk_tokens or any(each.position + each.tokens > setup.context for each in segments):
            raise TightfitError(f"it takes {setup.chunk_tokens} tokens at once, in a context of {setup.context}.")
        rows = [*step.logits_for, *(stop - 1 for _, stop in step.finals)]
        finals = sum(abs(stop - start) for start, stop in step.finals)
        if len(step.logits_for) > setup.max_logits or finals > tokens or max(rows, default=0) >= tokens:
            raise TightfitError("the step wants outputs that it has no tokens or no room for.")
        batch = Batch(segments, _array(arrays, "decode", np.bool_, tokens).tolist(), want_hidden=True)
        batch.tentative = step.tentative
        if self.stage.layers.start:
            batch.hidden = finite(_array(arrays, "hidden", np.float32, tokens, width), "it was sent")
        else:
            batch.token_ids = self._ids(arrays, tokens)
        if self.last:
            batch.logits_for, batch.want_hidden = step.logits_for, step.want_hidden
            batch.final_states = [(start, np.empty((stop - start, width), np.float32)) for start, stop in step.finals]
        return batch

    def _ids(self, arrays: Arrays, count: int) -> list[int]:
        ids: list[int] = _array(arrays, "ids", np.uint32, count).tolist()
        if max(ids, default=0) >= self.decoder.vocab_size:
            raise TightfitError(f"there is no token {max(ids)} in a vocabulary of {self.decoder.vocab_size}.")
        return ids


def finite(states: NDArray[np.float32], whose: str) -> NDArray[np.float32]:
    if not np.isfinite(states).all():
        raise TightfitError(f"the hidden states that {whose} have a NaN or an infinity.")
    return states


def _array(arrays: Arrays, name: str, dtype: type, *shape: int) -> NDArray[Any]:
    found = arrays.get(name)
    if found is None or (found.dtype, found.shape) != (np.dtype(dtype), shape):
        given = "none" if found is None else f"{found.dtype} {list(found.shape)}"
        raise TightfitError(f"`{name}` must be {np.dtype(dtype)} {list(shape)}, and it was sent {given}.")
    return found
