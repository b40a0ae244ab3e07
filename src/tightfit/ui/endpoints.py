"""The named endpoints, for `gradio_client`. Each yields its result so far, and `predict` returns the last."""

from collections.abc import AsyncIterator
from typing import Any

import gradio as gr

from tightfit.engine.async_engine import AsyncEngine
from tightfit.errors import TightfitError
from tightfit.ui.answer import Answer
from tightfit.ui.benchmarks import CACHE_CONTEXTS, PHASE_CONTEXTS, TICK_SECONDS
from tightfit.ui.trials import Laboratory, Trial
from tightfit.ui.watching import RAW, text, watching

_USUAL_TOKENS = 256


def add(engine: AsyncEngine, laboratory: Laboratory) -> None:
    async def generate(
        prompt: str, max_tokens: int, temperature: float, request: gr.Request
    ) -> AsyncIterator[tuple[str, float, int, int]]:
        """Answers a prompt. Gives the text, the seconds that it took, its bytes of KV cache, and the model's layers."""
        answer = Answer(engine, request)

        async def ask() -> None:
            if not text("prompt", prompt):
                raise TightfitError("The prompt is empty.")
            await answer.run([("user", prompt)], max_tokens, temperature)

        with watching(ask(), TICK_SECONDS, in_page=False) as ticks:
            async for _ in ticks:
                kv_bytes = answer.job.kv_bytes if answer.job else 0
                yield answer.content, answer.seconds, kv_bytes, len(engine.planner.spec.layers)

    async def run_benchmark(context_lengths_str: str) -> AsyncIterator[dict[str, Any]]:
        """Compares the KV caches at comma-separated lengths, as `tightfit bench --json` does."""
        work = laboratory.run(laboratory.caches, trial := Trial(), "context_lengths_str", context_lengths_str)
        with watching(work, TICK_SECONDS, in_page=False) as ticks:
            async for _ in ticks:
                yield {"results": list(trial.rows)}

    async def benchmark_phase_attention(ctx_str: str) -> AsyncIterator[dict[str, Any]]:
        """Profiles phase attention at comma-separated lengths, as `tightfit bench --phase --json` does."""
        work = laboratory.run(laboratory.phase, trial := Trial(), "ctx_str", ctx_str)
        with watching(work, TICK_SECONDS, in_page=False) as ticks:
            async for _ in ticks:
                yield {"results": list(trial.rows)}

    # Components that are never shown give the listing its types and defaults.
    with gr.Column(visible=False):
        never, results = gr.Button(), gr.JSON(label="results")
        temperature = engine.planner.prompts.default_temperature
        asked = [gr.Textbox(), gr.Number(_USUAL_TOKENS, precision=0), gr.Number(temperature)]
        figures = [gr.Number(label=label) for label in ("latency_seconds", "cache_bytes", "layers")]
        never.click(generate, asked, [gr.Textbox(label="text"), *figures], **RAW)
        never.click(run_benchmark, gr.Textbox(CACHE_CONTEXTS), results, **RAW)
        never.click(benchmark_phase_attention, gr.Textbox(PHASE_CONTEXTS), results, **RAW)
