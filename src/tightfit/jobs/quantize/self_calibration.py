"""`--calibration self`: the model writes its own calibration text from built-in prompts, inside the job's budget.

A pass over the weights adds one token to each chunk that runs, and the KV cache limits how many run. So the chunks are
half as long as `--chunk-tokens` allows, which takes half as many passes. Their lengths are fixed before any is written,
so that the job can check its memory and its disk first.
"""

import gc
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import cycle

import numpy as np
import xxhash

from tightfit.config import SamplingParams
from tightfit.engine.engine import Engine
from tightfit.engine.input_processor import Chat, InputProcessor
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.engine.prompt_encoder import PromptEncoder
from tightfit.errors import TightfitError
from tightfit.jobs.batch.planning import plan_for_batch
from tightfit.jobs.quantize.calibration import Chunk
from tightfit.jobs.quantize.self_calibration_prompts import ROTATION, SYSTEM_MESSAGES, TOOLS, TextKind
from tightfit.jobs.quantize.self_calibration_writer import ChunkPlan, ChunkWriter, EncodedPrompt
from tightfit.jobs.quantize.workspace import Workspace
from tightfit.kv.options import EXACT_KV
from tightfit.memory.budget import Budget
from tightfit.platform import process
from tightfit.progress import Progress, no_progress
from tightfit.runtime.model_loader import ModelSpec
from tightfit.text import text_splitter

_VERSION = 1  # of the saved file, and of the rules by which its tokens are chosen
_FILE_NAME = "self-calibration.bin"  # the chunks' int32 ids, end to end
_JOURNAL_KEY = "self_calibration"  # the numbers of the chunks that the file has
_SAVE_SECONDS = 10
_UNWRITTEN = np.iinfo(np.int32).max  # no model has this token

_CHUNK_SHARE = 1 / 2  # of `--chunk-tokens`
_TOOL_CHUNK_SHARE = 3 / 4  # since a tool's declaration is long
_MAX_PROMPT_SHARE = 7 / 8  # of a chunk
_ENCODING_CONTEXT = 1 << 14  # more than any built-in prompt takes
_BYTES_PER_CHUNK = 768  # its plan, and its entry in the journal


class SelfCalibration:
    """The calibration text that a model will write. Creating it makes every check that needs no weight."""

    def __init__(self, spec: ModelSpec, budget: Budget, *, tokens: int, chunk_tokens: int) -> None:
        self._context = min(chunk_tokens, spec.decoder.max_context)
        self._ids = np.full(tokens, _UNWRITTEN, np.int32)
        try:
            spec.require_generation()
            prompts = PromptEncoder(spec.checkpoint, spec.decoder.vocab_size, use_generation_config=False)
            tokenizer = prompts.require_tokenizer()
            self._plans = list(self._plan_chunks(prompts))
        except TightfitError as error:
            raise TightfitError(f"--calibration self needs a model that can write, so give a file. {error}") from error

        self.chunks = [Chunk(plan.ids) for plan in self._plans]
        """They have their lengths from the start, and `write` fills in their ids. Each ten in a row are varied."""
        self.start_id = text_splitter.start_token_id(tokenizer)
        self.tokenizer_bytes = tokenizer.resident_bytes
        self.tokenizer_parsing_bytes = max(tokenizer.parsing_bytes, text_splitter.ENCODING_BYTES)
        self.disk_bytes = self._ids.nbytes
        planner = MemoryPlanner(
            spec, budget=budget, prompts=prompts, kv=EXACT_KV, asked_context=self._context, draft=None, membership=None
        )
        self._planner = planner.with_reserve(self._ids.nbytes + _BYTES_PER_CHUNK * len(self.chunks))

    @property
    def identity(self) -> str:
        """What decides the text, together with the source and the numbers of tokens."""
        prompts_hash = xxhash.xxh3_64_hexdigest(repr((ROTATION, SYSTEM_MESSAGES)).encode())
        return f"self, version {_VERSION}, prompts {prompts_hash}"

    def min_budget(self, *, held_bytes: int = 0) -> int:
        """Returns the smallest budget for `write`, while the caller holds `held_bytes` besides the opened model."""
        return self._batch_planner(answers=1, held_bytes=held_bytes).minimum(self._context)

    def min_gpu_bytes(self) -> int:
        return self._batch_planner(answers=1, held_bytes=0).gpu_minimum(self._context)

    def write(self, workspace: Workspace, progress: Progress = no_progress, *, held_bytes: int = 0) -> None:
        """Fills `chunks`, with what a stopped job has saved and then from the model. The `workspace` must be building.

        It gives back the memory of the engine and of the tokenizer, so it can be called only once.
        """
        saved = self._load(workspace)
        plans = [plan for plan in self._plans if plan.number not in saved]
        if plans:
            planner = self._batch_planner(answers=len(plans), held_bytes=held_bytes)
            self._generate(planner, plans, workspace=workspace, progress=progress)
            del planner
        del self._planner
        gc.collect()  # the engine's requests are in reference cycles, which hold the tokenizer
        process.return_freed_memory()

    def _generate(
        self, planner: MemoryPlanner, plans: Sequence[ChunkPlan], *, workspace: Workspace, progress: Progress
    ) -> None:
        unsaved: list[int] = []
        saved_at = time.monotonic()
        with (
            closing(Engine(planner, planner.plan())) as engine,
            progress("Writing calibration text", sum(len(plan.ids) for plan in plans)) as advance,
        ):
            for filled in ChunkWriter(engine, plans, advance).run():
                unsaved += filled
                if unsaved and time.monotonic() - saved_at >= _SAVE_SECONDS:
                    self._save(workspace, unsaved)
                    unsaved = []
                    saved_at = time.monotonic()
        self._save(workspace, unsaved)

    def _batch_planner(self, *, answers: int, held_bytes: int) -> MemoryPlanner:
        return plan_for_batch(self._planner.with_reserve(held_bytes), answers=answers, min_grammars=0)

    def _plan_chunks(self, prompts: PromptEncoder) -> Iterator[ChunkPlan]:
        """Divides the tokens into chunks. Those of a kind begin in turn with a document's opening and with a chat."""
        kinds = {kind.name: kind for kind in ROTATION}
        openings = {name: _encode_openings(kind, prompts) for name, kind in kinds.items()}
        chats = {name: _encode_chats(kind, prompts) for name, kind in kinds.items()}
        uses = Counter({name: index % 2 for index, name in enumerate(kinds)})  # so half the kinds begin with a chat
        start = 0
        for number, kind in enumerate(cycle(ROTATION)):
            turn, is_chat = divmod(uses[kind.name], 2)
            if not chats[kind.name]:
                turn, is_chat = uses[kind.name], False
            uses[kind.name] += 1

            share = _TOOL_CHUNK_SHARE if is_chat and kind is TOOLS else _CHUNK_SHARE
            length = max(2, int(share * self._context))
            max_prompt_tokens = int(_MAX_PROMPT_SHARE * length)
            opening = openings[kind.name][turn % len(openings[kind.name])]
            prompt = EncodedPrompt(opening.ids[:max_prompt_tokens])
            if is_chat:
                chat = chats[kind.name][turn % len(chats[kind.name])]
                if len(chat.ids) <= max_prompt_tokens:
                    prompt = chat
            yield ChunkPlan(
                number=number,
                start=start,
                ids=self._ids[start : start + length],
                first_prompt=prompt,
                later_prompts=openings[kind.name],
            )
            start += length
            if start >= len(self._ids):
                return

    def _save(self, workspace: Workspace, numbers: Sequence[int]) -> None:
        """Adds these chunks to the file, and then to the journal."""
        path = workspace.folder / _FILE_NAME
        path.touch()
        with path.open("r+b") as file:
            file.truncate(self._ids.nbytes)
            for number in numbers:
                plan = self._plans[number]
                file.seek(plan.start * self._ids.itemsize)
                file.write(plan.ids.data)
        workspace.save(_JOURNAL_KEY, [*workspace.saved.get(_JOURNAL_KEY, []), *numbers], written=[path])

    def _load(self, workspace: Workspace) -> set[int]:
        """Reads the chunks that a stopped job has saved, and returns their numbers."""
        numbers = set(workspace.saved.get(_JOURNAL_KEY, []))
        if numbers:
            path = workspace.folder / _FILE_NAME
            if not path.exists() or path.stat().st_size != self._ids.nbytes:
                raise TightfitError(f"{path} is missing or damaged. Remove {workspace.folder} to start over.")
            with path.open("rb") as file:
                file.readinto(self._ids.data)
        return numbers


def _encode_openings(kind: TextKind, prompts: PromptEncoder) -> list[EncodedPrompt]:
    tokenizer = prompts.require_tokenizer()
    start_token = text_splitter.start_token_id(tokenizer)
    start_ids = [] if start_token is None else [start_token]
    return [EncodedPrompt(prompts.check_ids(start_ids + tokenizer.encode_ordinary(text))) for text in kind.openings]


def _encode_chats(kind: TextKind, prompts: PromptEncoder) -> list[EncodedPrompt]:
    """Returns none for a model without a chat template. One that reasons answers every second chat without that."""
    if prompts.template is None:
        return []
    inputs = InputProcessor(prompts, context=_ENCODING_CONTEXT, wants_snapshots=False)
    encoded = []
    for chat, system_message, effort in zip(kind.chats, cycle(SYSTEM_MESSAGES), cycle(("none", None))):
        messages = [{"role": "system", "content": system_message}, {"role": "user", "content": chat.message}]
        params = SamplingParams(tools=[chat.tool] if chat.tool else None, reasoning_effort=effort)
        processed = inputs.process(Chat(messages), params)
        encoded.append(EncodedPrompt(processed.ids, tuple(processed.stop_ids - prompts.stop_ids)))
    return encoded
