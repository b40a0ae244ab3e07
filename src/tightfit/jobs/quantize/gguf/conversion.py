"""Turns an opened model into the metadata and the tensors of a GGUF file, for any choice of types."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tightfit.checkpoint.gguf.tensor_types import TYPES_BY_NAME
from tightfit.errors import CheckpointError
from tightfit.formats.weight import FLOATS, Weight
from tightfit.jobs.quantize.gguf import stored_types
from tightfit.jobs.quantize.gguf.architecture_metadata import describe_architecture
from tightfit.jobs.quantize.gguf.architectures import choose_architecture
from tightfit.jobs.quantize.gguf.general_metadata import general_metadata
from tightfit.jobs.quantize.gguf.header import GgufSplits, Metadata, TensorEntry, fingerprint
from tightfit.jobs.quantize.gguf.round_trip import check_round_trip
from tightfit.jobs.quantize.gguf.source_settings import SourceSettings
from tightfit.jobs.quantize.gguf.tensor_plan import PlannedTensor, TensorPlan
from tightfit.jobs.quantize.gguf.type_mixes import fitting_type, mixed_types
from tightfit.jobs.quantize.gguf.vocabulary import describe_tokenizer
from tightfit.jobs.quantize.gguf.writer import GgufWriter, transfer_bytes
from tightfit.jobs.quantize.source_matrices import SourceMatrix, source_matrices
from tightfit.memory.weight_map import WeightMap
from tightfit.runtime.model_loader import ModelSpec

_BYTES_PER_MATRIX = 1536  # its spec, weight, tables and extents, as Python objects


class GgufConversion:
    """A model that llama.cpp can run, and the place of each of its weights in a GGUF file. It reads no matrix.

    It refuses a family that llama.cpp lacks, a setting that llama.cpp would not follow, a tokenizer that GGUF cannot
    describe, and weights below 8 bits that cannot be copied.
    """

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        architecture = choose_architecture(spec.checkpoint, is_moe=spec.decoder.is_moe)
        self.architecture = architecture.name
        _check_parts(spec)
        weight_map = spec.weight_map
        mtp_head = _find_mtp_head(spec)
        source = SourceSettings(spec, mtp_layers=1 if mtp_head else 0)
        if architecture.head == ("untied" if weight_map.tied else "tied"):
            raise source.inexpressible("tie_word_embeddings")

        self._settings = describe_architecture(source, architecture)
        self._plan = TensorPlan(weight_map, mtp_head, source, architecture)
        self.matrices = [matrix for matrix in source_matrices(weight_map) if self._plan.placements(matrix)]
        """The matrices that the solver quantizes and hands to the writer, which itself does all other tensors."""
        self._tensors_of_unit: dict[str, list[str]] = {}
        for name, tensor in self._plan.tensors.items():
            if unit := self._deciding_unit(tensor):
                self._tensors_of_unit.setdefault(unit, []).append(name)
        self.unit_widths = {
            unit: self._plan.tensors[names[0]].shape[-1] for unit, names in self._tensors_of_unit.items()
        }
        """The length of each unit's rows. Beside those of `matrices`, each large table is a unit."""
        self._float_entries = self._entries(dict.fromkeys(self._tensors_of_unit, "F32"))
        check_round_trip(source, architecture, self._settings, self._float_entries)

        self.notes = [*self._settings.notes, *self._copy_notes()]
        """What the user should know about the file."""
        if not mtp_head and _has_mtp_tensors(spec):
            self.notes.append("The multi-token-prediction head is left out, since tightfit cannot read this one.")
        self.tokenizer = describe_tokenizer(
            spec.checkpoint, vocab_size=spec.decoder.vocab_size, architecture=architecture.name
        )

    @property
    def resident_bytes(self) -> int:
        """The memory that it holds."""
        return self.tokenizer.resident_bytes + _BYTES_PER_MATRIX * (len(self.matrices) + len(self._plan.transfers))

    def column_order(self, matrix: SourceMatrix) -> NDArray[np.intp] | None:
        """Returns the source's column for each of GGUF's, or None if they are in the same order."""
        return self._plan.orders.column_order(matrix.spec.module, matrix.spec.columns)

    def types_of_mix(self, name: str, *, calibrated: bool) -> dict[str, str]:
        """Returns each unit's type in one of llama.cpp's mixes, such as Q4_K_M."""
        types = mixed_types(name, self._float_entries, self._settings.metadata, calibrated=calibrated)
        return {unit: types[tensors[0]] for unit, tensors in self._tensors_of_unit.items()}

    def unit_bytes(self, unit: str, type: str) -> int:
        """Returns the size of a unit in a type, together with the draft tensors that take its type."""
        shapes = (self._plan.tensors[name].shape for name in self._tensors_of_unit[unit])
        return sum(TYPES_BY_NAME[fitting_type(type, shape[-1])].size(shape) for shape in shapes)

    def files(self, types: Mapping[str, str], *, file_name: str, type_name: str | None) -> "GgufFiles":
        """Lays out the files in which each unit has its type in `types`. `type_name` is the mix's, if they are one."""
        entries = self._entries(types)
        bytes_by_type: Counter[str] = Counter()
        for entry in entries:
            bytes_by_type[entry.dtype] += entry.size
        general = general_metadata(self._spec.checkpoint, type_name=type_name, types=bytes_by_type)
        architecture = {"general.architecture": self._settings.metadata["general.architecture"]}  # it comes first
        return GgufFiles(
            file_name,
            architecture | general | self._settings.metadata | self.tokenizer.metadata,
            entries,
            plan=self._plan,
            rope_tensors=self._settings.rope_tensors,
            threads=self._spec.device.threads,
        )

    def _entries(self, types: Mapping[str, str]) -> list[TensorEntry]:
        unit_types = set(types.values())
        is_all_floats = len(unit_types) == 1 and unit_types <= FLOATS.keys()
        entries = [TensorEntry(name, "F32", (len(values),)) for name, values in self._settings.rope_tensors.items()]
        for name, tensor in self._plan.tensors.items():
            dtype = tensor.dtype
            if tensor.unit:
                dtype = types[tensor.unit]
            elif unit := self._deciding_unit(tensor):
                dtype = fitting_type(types[unit], tensor.shape[-1])
            elif dtype == stored_types.ROUNDED:
                dtype = min(unit_types) if is_all_floats else fitting_type(dtype, tensor.shape[-1])
            entries.append(TensorEntry(name, dtype, tensor.shape))
        return entries

    def _deciding_unit(self, tensor: PlannedTensor) -> str | None:
        return self._plan.tensors[tensor.like].unit if tensor.like else tensor.unit

    def _copy_notes(self) -> list[str]:
        """Says what is copied, and refuses a source that has little else, since that has been quantized already."""
        layers = self._spec.weight_map.linears[:-1]
        dense = [weight for linears in layers for weights in linears.values() for weight in weights]
        small = [weight for weight in dense if stored_types.copied_type([weight])]
        if 2 * _count_weights(small) > _count_weights(dense) or not self.matrices:
            raise CheckpointError(
                f"{self._spec.name} is already quantized below 8 bits, and quantizing it again would add to its "
                "errors. Start from the original model, or from a GGUF file in BF16, F16 or Q8_0."
            )
        names = {place.tensor for transfer in self._plan.transfers if transfer.is_copy for place in transfer.placements}
        counts = Counter(self._plan.tensors[name].dtype for name in sorted(names))
        return [
            f"The source has {count:,} {'tensor' if count == 1 else 'tensors'} in {type}, copied without change."
            for type, count in counts.items()
            if type != "I32"
        ]


class GgufFiles:
    """The layout of a model's file, or of its splits, for one choice of types. Nothing is written until `create`."""

    def __init__(
        self,
        file_name: str,
        metadata: Metadata,
        entries: list[TensorEntry],
        *,
        plan: TensorPlan,
        rope_tensors: Mapping[str, list[float]],
        threads: int,
    ) -> None:
        self._splits = GgufSplits(file_name, metadata, entries)
        self._metadata = metadata
        self._plan = plan
        self._rope_tensors = rope_tensors
        self._threads = threads
        self.entries = entries
        self._types = {entry.name: entry.dtype for entry in entries}
        self.names = self._splits.files
        self.total_bytes = self._splits.total_bytes

    @property
    def fingerprint(self) -> str:
        """A hash of the metadata. A job can resume only with the same, since the data lies after it."""
        return fingerprint(self._metadata)

    @property
    def other_weights(self) -> list[Weight]:
        """One of each kind of the weights that `write_others` reads as floats."""
        transfers = (transfer for transfer in self._plan.transfers if not transfer.is_copy)
        weights = (weight for transfer in transfers for weight in (transfer.weight, *transfer.operands))
        return list({(weight.size, weight.rows, weight.columns, weight.packing): weight for weight in weights}.values())

    @property
    def other_bytes(self) -> int:
        """The bytes of the source that `write_others` reports in all."""
        return sum(transfer.weight.size for transfer in self._plan.transfers)

    @property
    def min_host_bytes(self) -> int:
        """The memory that `write_others` takes, beside the buffers of its `SourceReader`."""
        return max(
            transfer_bytes(transfer, self._types[transfer.placements[0].tensor], self._threads)
            for transfer in self._plan.transfers
        )

    def create(self, folder: Path) -> GgufWriter:
        """Creates the files with their headers and at their full size. Data that a stopped job wrote is kept."""
        return GgufWriter(self._splits.create(folder), self._plan, self._types, self._rope_tensors)


def _check_parts(spec: ModelSpec) -> None:
    """Refuses a model that has parts which a GGUF file of its architecture would lose."""
    if spec.has_decision_head:
        raise CheckpointError(
            f"{spec.name} has a decision head ({spec.decision_head_file}), which its GGUF file would lose. "
            "Quantize it to a folder instead."
        )
    if spec.checkpoint.adapters:
        raise CheckpointError(
            f"{spec.name} has an adapter that corrects its quantized weights. Start from the original model."
        )
    spec.require_generation()


def _find_mtp_head(spec: ModelSpec) -> WeightMap | None:
    """Returns the multi-token-prediction head, with which llama.cpp and tightfit can draft, if there is one."""
    try:
        decoder, resolver = spec.mtp_head()
        return WeightMap(decoder.needs(range(1), logits=False), resolver, is_part=True)
    except CheckpointError:
        return None


def _has_mtp_tensors(spec: ModelSpec) -> bool:
    checkpoint = spec.checkpoint
    if checkpoint.gguf:
        return any(".nextn." in tensor.name or tensor.name.startswith("mtp.") for tensor in checkpoint.gguf.tensors)
    after_last_layer = spec.resolver.stored_name(f"model.layers.{len(spec.layers)}.")
    return checkpoint.tensors.has_prefix("mtp.") or checkpoint.tensors.has_prefix(after_last_layer)


def _count_weights(weights: list[Weight]) -> int:
    return sum(weight.rows * weight.columns for weight in weights)
