"""The model that a node has open, and the runner for its range of layers.

Requests come from the network, so they are all checked here against the limits that the memory was planned for. Those
errors start in lower case, since they are shown after the name of the node.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tightfit.cluster.fingerprints import Fingerprint
from tightfit.cluster.messages import Arrays, NodeInfo, SequenceEdit, SessionConfig, StageStats, StepAction
from tightfit.cluster.placement import Placement, format_layers
from tightfit.errors import TightfitError
from tightfit.kv.masks import MaskRun
from tightfit.kv.paged_cache import KVUsage
from tightfit.memory import bandwidth_probe
from tightfit.memory.budget import Budget, opening_bytes
from tightfit.memory.cost_model import ASSUMED_BANDWIDTH
from tightfit.memory.weight_map import WeightMap
from tightfit.runtime.batch import Batch, BatchResult, InputEmbeddings, IOCounters, Segment
from tightfit.runtime.long_sequence import LongSequence
from tightfit.runtime.model_loader import ModelSpec
from tightfit.runtime.model_runner import ModelRunner

_DISK_PROBE_FRACTION = 1 / 64  # of the model's size, at most, is read to measure the disk
_JSON_SEQUENCE = 0  # the one sequence in which a relay runs JSON requests


class NodeModel:
    """An open model, of which one range of layers at a time is loaded. It is not thread-safe."""

    def __init__(self, spec: ModelSpec, *, budget: Budget, node: NodeInfo, library_bytes: int) -> None:
        """`library_bytes` is the memory that the transport takes."""
        self._spec = spec
        self._checkpoint = spec.checkpoint
        self.decoder = spec.decoder
        self.info = _describe_with_model(node, spec, budget=budget, library_bytes=library_bytes)
        self.runner: ModelRunner | None = None
        self.session_config: SessionConfig | None = None
        """The config that `runner` was loaded for."""
        self.sequences: set[int] = set()
        """The sequences whose state the runner holds."""
        self.io_counters = IOCounters()
        """The I/O of all runners since the model was opened."""
        self._reported_io = IOCounters()
        self._long_sequence: LongSequence | None = None
        self._file_stamps = self._read_file_stamps()

    @property
    def is_stale(self) -> bool:
        """Whether the model's files have changed since it was opened."""
        return self._file_stamps != self._read_file_stamps()

    @property
    def is_last_stage(self) -> bool:
        return self.runner is not None and self.runner.layers.stop == len(self.decoder.layers)

    def measure_disk_speed(self) -> float:
        """Returns the bytes a second at which the weights are read. For a model on the Hub, it is only assumed."""
        if self.info.remote:
            return ASSUMED_BANDWIDTH.disk_bytes_per_s
        source = self._checkpoint.source
        files = self._checkpoint.tensors.files
        model_bytes = sum(source.size(file) or 0 for file in files)
        free_bytes = self.info.budget_bytes - self.info.overhead_bytes
        probe_bytes = max(1, min(int(_DISK_PROBE_FRACTION * model_bytes), free_bytes))
        last_file = source.paths(files[-1:])[0]
        return bandwidth_probe.disk_speed(last_file, probe_bytes)

    def check_layers(self, layers: range) -> None:
        count = len(self.decoder.layers)
        if not 0 <= layers.start < layers.stop <= count:
            raise TightfitError(f"This model has the layers 0-{count - 1}, and not {format_layers(layers)}.")

    def read_weight_map(self, positions: int | None, *, logits: bool, sticky_experts: float | None = None) -> WeightMap:
        """Builds the model for a context of `positions`, and returns where all of its weights are."""
        spec = replace(self._spec.rebuilt(positions=positions, sticky_experts=sticky_experts), computes_logits=logits)
        self.decoder = spec.decoder
        return spec.weight_map

    def load_layers(self, layers: range, config: SessionConfig) -> ModelRunner:
        """Loads layers for a session. If they are loaded with that config already, it only frees the sequences."""
        if self.runner and self.runner.layers == layers and self.session_config == config:
            self._apply_edits([SequenceEdit("free", sequence) for sequence in self.sequences])
            return self.runner
        self.close()
        self.check_layers(layers)
        weight_map = self.read_weight_map(
            config.positions, logits=config.max_logits > 0, sticky_experts=config.sticky_experts
        )
        stage = Placement(weight_map, self.decoder.vocab_size, config).plan_stage(self.info, layers)
        self.runner = ModelRunner.load(
            self.decoder, layers, weight_map=stage.weight_map, plan=stage.plan, device=self._spec.device
        )
        self.session_config = config
        return self.runner

    def step(self, step: StepAction, arrays: Arrays) -> tuple[StageStats, Arrays]:
        """Runs a step. The arrays that it returns are for the next node or, from the last node, for the client."""
        runner = self.runner
        assert runner
        self._apply_edits(step.edits)
        outputs: Arrays = {}
        if step.boundary is not None:
            outputs = self._move_piece(step, arrays)
        elif step.segments:
            batch = self._build_batch(step, arrays)
            self._add_inputs(batch, arrays)
            self._admit([segment.sequence for segment in batch.segments])
            outputs = self._output_arrays(batch, runner.submit(batch))
        stats = StageStats(
            kv_usage=[KVUsage() if sequence is None else runner.usage(sequence) for sequence, *_ in step.segments],
            kv_layers=len(runner.store.plan.kv.shape.layers),
            io_counters=self.take_new_io(),
        )
        return stats, outputs

    def head_rows(self, arrays: Arrays) -> Arrays:
        """Returns the language-model head's rows for the array `ids`. Any node but the last passes the ids on."""
        assert self.runner and self.session_config
        ids = self._token_ids(arrays, count=len(arrays.get("ids", ())))
        if len(ids) > self.session_config.chunk_tokens:
            raise TightfitError(f"it gives at most {self.session_config.chunk_tokens} rows at once.")
        if not self.is_last_stage:
            return arrays
        return {"rows": self.runner.head_rows(ids)}

    def run_hidden_states(self, states: NDArray[np.float32], layers: range, held: range, config: SessionConfig) -> None:
        """Runs whole sequences, `states` [sequences, tokens, state_width], through `layers` in place.

        `held` is all of the node's layers. They are loaded anew with `config`, unless their present config will do.
        """
        if self.session_config and _can_serve(self.session_config, config):
            config = self.session_config
        runner = self.load_layers(held, config)
        for sequence in states:
            runner.free(_JSON_SEQUENCE)
            for position in range(0, len(sequence), runner.chunk_tokens):
                chunk = sequence[position : position + runner.chunk_tokens]
                segment = Segment(_JSON_SEQUENCE, position, len(chunk))
                batch = Batch([segment], decode=[False] * len(chunk), hidden=chunk, want_hidden=True)
                chunk[:] = runner.submit(batch, layers).hidden
        runner.free(_JSON_SEQUENCE)
        require_finite(states, "its layers gave")

    def take_new_io(self) -> IOCounters:
        """Returns the I/O since the last call, and adds it to `io_counters`."""
        assert self.runner
        runner_io = self.runner.io_counters()
        new_io = runner_io.plus(self._reported_io, times=-1)
        self._reported_io = runner_io
        self.io_counters = self.io_counters.plus(new_io)
        return new_io

    def close(self) -> None:
        """Unloads the layers. Others may be loaded afterwards."""
        self._close_long_sequence()
        runner = self.runner
        self.runner = None
        self.session_config = None
        self.sequences = set()
        # The next runner counts from zero, except for the bytes fetched, which the checkpoint counts.
        self._reported_io = IOCounters(bytes_fetched=self._reported_io.bytes_fetched)
        if runner:
            runner.close()

    def _read_file_stamps(self) -> list[str]:
        """Returns values that change whenever the config, the weights or an adapter does."""
        source = self._checkpoint.source
        files = [file for file in ("config.json", *self._checkpoint.tensors.files) if source.size(file) is not None]
        adapter_stamps = [adapter.source.fingerprint([adapter.file]) for adapter in self._checkpoint.adapters]
        return [source.fingerprint(files), *adapter_stamps]

    def _apply_edits(self, edits: Sequence[SequenceEdit]) -> None:
        assert self.runner
        for kind, sequence, argument in edits:
            if sequence not in self.sequences:
                continue
            if kind == "fork":
                self._admit([argument])
                self.runner.fork(sequence, argument)
            elif kind == "truncate" and argument > 0:
                self.runner.truncate(sequence, argument)
            else:
                self.runner.free(sequence)
                self.sequences.remove(sequence)

    def _admit(self, sequences: Sequence[int | None]) -> None:
        """Adds to `self.sequences`, and refuses more than the memory was planned for."""
        assert self.session_config
        admitted = self.sequences | {sequence for sequence in sequences if sequence is not None}
        max_sequences = 0 if self.session_config.stateless else self.session_config.sequences
        if len(admitted) > max_sequences:
            raise TightfitError(f"it was set up to keep {max_sequences} sequences, and not {len(admitted)}.")
        self.sequences = admitted

    def _move_piece(self, step: StepAction, arrays: Arrays) -> Arrays:
        """Takes, gives or passes on a piece of a long sequence. See `StepAction.boundary`."""
        runner = self.runner
        assert runner
        if step.boundary not in (runner.layers.start, runner.layers.stop):
            return arrays
        piece = self._build_batch(step, arrays)
        position = piece.segments[0].position
        if step.boundary == runner.layers.start:
            if position == 0:
                self._close_long_sequence()
                self._long_sequence = LongSequence(self.decoder, runner.store)
            if not self._long_sequence or position != self._long_sequence.tokens:
                raise TightfitError("the pieces of a long sequence must come in order.")
            self._add_inputs(piece, arrays)
            runner.append_piece(self._long_sequence, piece)
            return {}

        sequence = self._long_sequence
        if sequence is None:
            raise TightfitError("it has no long sequence to give a piece of.")
        if position == 0:
            runner.run_pieces(sequence, runner.layers)
        outputs = self._output_arrays(piece, runner.finish_piece(sequence, piece))
        if position + len(piece.decode) == sequence.tokens:
            self._close_long_sequence()
        return outputs

    def _close_long_sequence(self) -> None:
        if self._long_sequence:
            self._long_sequence.close()
        self._long_sequence = None

    def _output_arrays(self, batch: Batch, result: BatchResult) -> Arrays:
        outputs: dict[str, NDArray[Any]] = {}
        if not self.is_last_stage:
            outputs["decode"] = np.array(batch.decode, np.bool_)
        if result.hidden is not None:
            outputs["hidden"] = require_finite(result.hidden, "its layers gave")
        if result.logits is not None:
            outputs["logits"] = result.logits
        if batch.final_states:
            outputs["final_states"] = np.concatenate([states for _, states in batch.final_states])
        return outputs

    def _build_batch(self, step: StepAction, arrays: Arrays) -> Batch:
        """Checks a step, and returns it as a batch for this node's runner, which still lacks its inputs."""
        assert self.runner and self.session_config
        config = self.session_config
        hidden_size = self.decoder.hidden_size
        segments = [Segment(*fields) for fields in step.segments]
        tokens = sum(segment.tokens for segment in segments)
        exceeds_context = any(segment.position + segment.tokens > config.context for segment in segments)
        if tokens > config.chunk_tokens or exceeds_context:
            raise TightfitError(f"it takes {config.chunk_tokens} tokens at once, in a context of {config.context}.")

        output_rows = [*step.logits_for, *(stop - 1 for _, stop in step.final_spans)]
        final_tokens = sum(abs(stop - start) for start, stop in step.final_spans)
        too_many_outputs = len(step.logits_for) > config.max_logits or final_tokens > tokens
        if too_many_outputs or max(output_rows, default=0) >= tokens:
            raise TightfitError("the step asks for more outputs than were planned for, or for tokens that it lacks.")

        is_decode = _require_array(arrays, "decode", np.bool_, shape=(tokens,)).tolist()
        batch = Batch(segments, decode=is_decode, want_hidden=True, tentative=step.tentative)
        batch.mask = [MaskRun(*fields) for fields in step.mask]
        if self.is_last_stage:
            batch.logits_for = step.logits_for
            batch.want_hidden = step.want_hidden
            batch.final_states = [
                (start, np.empty((stop - start, hidden_size), np.float32)) for start, stop in step.final_spans
            ]
        return batch

    def _add_inputs(self, batch: Batch, arrays: Arrays) -> None:
        assert self.runner
        tokens = len(batch.decode)
        if self.runner.layers.start == 0:
            if "embeddings" in arrays:
                batch.embeddings = self._embeddings(arrays, tokens=tokens)
            if not batch.embeddings or np.size(arrays.get("ids", ())):
                batch.token_ids = self._token_ids(arrays, count=tokens)
        else:
            hidden = _require_array(arrays, "hidden", np.float32, shape=(tokens, self.decoder.state_width))
            batch.hidden = require_finite(hidden, "it was sent")

    def _embeddings(self, arrays: Arrays, *, tokens: int) -> InputEmbeddings:
        rows = _require_array(arrays, "embedding_rows", np.uint32, shape=(tokens,)).tolist()
        table_rows = max(arrays["embeddings"].size // self.decoder.hidden_size, max(rows) + 1)
        table = _require_array(arrays, "embeddings", np.float32, shape=(table_rows, self.decoder.hidden_size))
        return InputEmbeddings(require_finite(table, "it was sent"), rows)

    def _token_ids(self, arrays: Arrays, *, count: int) -> list[int]:
        ids: list[int] = _require_array(arrays, "ids", np.uint32, shape=(count,)).tolist()
        if max(ids, default=0) >= self.decoder.vocab_size:
            raise TightfitError(f"there is no token {max(ids)} in a vocabulary of {self.decoder.vocab_size}.")
        return ids


def require_finite(states: NDArray[np.float32], origin: str) -> NDArray[np.float32]:
    """Returns hidden states, or refuses them if any is not finite. `origin` completes "the hidden states that ..."."""
    if not np.isfinite(states).all():
        raise TightfitError(f"the hidden states that {origin} have a NaN or an infinity.")
    return states


def _describe_with_model(node: NodeInfo, spec: ModelSpec, *, budget: Budget, library_bytes: int) -> NodeInfo:
    """Returns a node's description, with the fields that depend on its model filled in."""
    checkpoint = spec.base_checkpoint
    on_hub = checkpoint.on_hub
    table_bytes = spec.checkpoint.tensors.own_bytes + library_bytes
    overhead = budget.overhead_bytes(
        threads=node.threads, on_hub=on_hub, remote=checkpoint.is_remote, tables=table_bytes
    )
    index_bytes = spec.index_bytes
    fields = {
        "model": checkpoint.source.name,
        "fingerprint": Fingerprint.of(checkpoint),
        "remote": checkpoint.is_remote,
        "instruction_set": spec.device.instruction_set,
        "overhead_bytes": overhead,
        "tolerance_bytes": budget.tolerance_bytes,
        "opening_bytes": max(overhead, opening_bytes(on_hub=on_hub, tables=table_bytes, index_bytes=index_bytes)),
    }
    return node.model_copy(update=fields)


def _can_serve(loaded: SessionConfig, needed: SessionConfig) -> bool:
    """Returns whether layers that are `loaded` with one config give the results that the `needed` one would."""
    same_results = loaded.kv == needed.kv and loaded.positions == needed.positions
    return same_results and not loaded.stateless and loaded.context >= needed.context


def _require_array(arrays: Arrays, name: str, dtype: type, *, shape: tuple[int, ...]) -> NDArray[Any]:
    found = arrays.get(name)
    if found is None or found.dtype != np.dtype(dtype) or found.shape != shape:
        given = "none" if found is None else f"{found.dtype} {list(found.shape)}"
        raise TightfitError(f"`{name}` must be {np.dtype(dtype)} {list(shape)}, and it was sent {given}.")
    return found
