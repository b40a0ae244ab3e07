"""Finds what each unit costs in KL divergence when it is quantized, which `--size` spends its bytes by."""

from collections.abc import Sequence

from tightfit import ops
from tightfit.jobs.quantize.calibration import Chunk
from tightfit.jobs.quantize.checkpoint_writer import CheckpointWriter
from tightfit.jobs.quantize.probes import SensitivityProbes
from tightfit.jobs.quantize.targets import DraftLayout, QuantTarget
from tightfit.jobs.quantize.workspace import Workspace
from tightfit.models.decoder import DecoderModel
from tightfit.progress import Progress

_DRAFT_TOKENS = 4096
_PROBE_TOKENS = 1024
_PROBE_CHUNK_TOKENS = 256
_COSTS_KEY = "costs"  # in the journal


class SensitivityMeasurement:
    """Measures the units of `targets`, which are some of the draft's.

    GPTQ removes far more of some matrices' error than of others'. So each is judged on a draft: a copy of the model
    that is quickly quantized, on few tokens, and then removed.
    """

    def __init__(
        self,
        draft: DraftLayout,
        targets: Sequence[QuantTarget],
        decoder: DecoderModel,
        device: ops.Device,
        chunks: Sequence[Chunk],
    ) -> None:
        self._draft = draft
        self._draft_writer = CheckpointWriter(
            draft, decoder, device, _take_tokens(chunks, _DRAFT_TOKENS), is_draft=True
        )
        # The probes' tokens come from the end of the text, so that the draft has not been fitted to them.
        last_chunks = [chunk.truncated(_PROBE_CHUNK_TOKENS) for chunk in reversed(chunks)]
        probe_chunks = _take_tokens(last_chunks, _PROBE_TOKENS)
        self._probes = SensitivityProbes(targets, draft.weight_map, decoder, device, probe_chunks)
        self.disk_bytes = self._draft_writer.disk_bytes + self._probes.disk_bytes

    def min_gpu_bytes(self) -> int:
        return max(self._draft_writer.min_gpu_bytes(), self._probes.min_gpu_bytes())

    def min_host_bytes(self) -> int:
        return max(self._draft_writer.min_host_bytes(), self._probes.min_host_bytes())

    def costs(self, workspace: Workspace, available_bytes: int, progress: Progress) -> dict[str, float]:
        """Returns each unit's cost at the draft's precision. It measures them unless the journal has them."""
        if _COSTS_KEY not in workspace.saved:
            folder = workspace.draft
            self._draft_writer.write(
                workspace, folder, available_bytes=available_bytes, progress=progress, label="Drafting"
            )
            with progress("Probing", self._probes.num_steps) as advance:
                draft = self._draft.open_draft(folder)
                costs = self._probes.run(draft, folder.with_suffix(".probes"), available_bytes, advance)
                workspace.save(_COSTS_KEY, costs)
        workspace.remove_draft()
        return dict(workspace.saved[_COSTS_KEY])


def _take_tokens(chunks: Sequence[Chunk], tokens: int) -> list[Chunk]:
    """Returns the first `tokens` tokens, in their chunks."""
    taken = []
    for chunk in chunks:
        if tokens <= 0:
            break
        taken.append(chunk.truncated(tokens))
        tokens -= len(chunk)
    return taken
