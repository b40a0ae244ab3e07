"""What a process that has opened one or two models takes outside their arenas."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from tightfit import ops
from tightfit.engine.draft import DraftSpec
from tightfit.memory.budget import Budget, thread_overhead_bytes
from tightfit.platform.files import LocalFiles
from tightfit.runtime.model_loader import ModelSpec
from tightfit.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tightfit.cluster.membership import Membership


class OpenedModel(NamedTuple):
    """The parts of a model that take memory before any weight is read."""

    spec: ModelSpec
    tokenizer: Tokenizer | None
    draft: DraftSpec | None
    membership: "Membership | None"

    @property
    def uses_hub(self) -> bool:
        return self.spec.checkpoint.on_hub or bool(self.draft and self.draft.on_hub)

    @property
    def table_bytes(self) -> int:
        """The tensor index, and a cluster's libraries."""
        library_bytes = self.membership.cluster_client.library_bytes if self.membership else 0
        return self.spec.checkpoint.tensors.own_bytes + library_bytes

    @property
    def tokenizer_bytes(self) -> int:
        return self.tokenizer.resident_bytes if self.tokenizer else 0

    @property
    def working_bytes(self) -> int:
        """What its kernels and its draft take."""
        spec = self.spec
        thread_bytes = spec.weight_map.thread_bytes
        if spec.decoder.is_encoder:
            from tightfit.layers.encoder import MAX_HEAD_DIM

            thread_bytes += ops.attention_bytes(MAX_HEAD_DIM)
        threads = spec.device.threads
        size = threads * thread_bytes
        if self.draft:
            size += self.draft.host_bytes
        if self.draft and self.draft.weight_bytes:  # it has a runner, whose threads are its own
            size += threads * self.draft.thread_bytes + thread_overhead_bytes(threads + LocalFiles.threads)
        return size


def guest_overhead(guest: OpenedModel) -> int:
    """Returns what a second model adds once it runs. Its tables are in the `measure_overhead` of the process."""
    return guest.working_bytes + thread_overhead_bytes(guest.spec.device.threads + LocalFiles.threads)


def measure_overhead(budget: Budget, models: Sequence[OpenedModel]) -> int:
    """Returns the overhead of a process that has opened `models`, and runs the last of them."""
    main = models[-1]
    process_bytes = budget.overhead_bytes(
        threads=main.spec.device.threads,
        on_hub=any(model.uses_hub for model in models),
        remote=main.spec.checkpoint.is_remote,
        tables=sum(model.table_bytes + model.tokenizer_bytes for model in models),
        gpu=main.spec.device.gpu,
    )
    return process_bytes + main.working_bytes


def measure_opening_peak(budget: Budget, models: Sequence[OpenedModel]) -> int:
    """Returns the peak of opening `models` in their order. Each tokenizer is parsed while the earlier ones are held."""
    held_bytes = 0
    parsing_bytes = 0
    for model in models:
        if model.tokenizer:
            parsing_bytes = max(parsing_bytes, held_bytes + model.tokenizer.parsing_bytes)
        held_bytes += model.tokenizer_bytes
        if model.draft and model.draft.parsing_bytes:
            parsing_bytes = max(parsing_bytes, held_bytes + model.draft.parsing_bytes)
    return budget.opening_peak_bytes(
        on_hub=any(model.uses_hub for model in models),
        tokenizer=parsing_bytes,
        tables=sum(model.table_bytes for model in models),
        index_bytes=max(model.spec.index_bytes for model in models),
    )
