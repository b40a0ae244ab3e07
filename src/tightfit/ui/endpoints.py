"""The console's named endpoints, for `gradio_client`. Each yields its result so far, and `predict` returns the last.

The handlers' names, parameter names and docstrings are public: Gradio publishes them in its listing.
"""

from collections.abc import AsyncIterator
from typing import Any

import gradio as gr

from tightfit.engine.async_engine import AsyncEngine
from tightfit.errors import TightfitError
from tightfit.ui.benchmark_runner import BenchmarkRunner, BenchmarkState
from tightfit.ui.benchmark_tabs import DEFAULT_KV_CONTEXTS, DEFAULT_PHASE_CONTEXTS, TICK_SECONDS
from tightfit.ui.generation import LiveGeneration
from tightfit.ui.handler_helpers import PUBLIC_HANDLER, check_text, run_with_ticks

_DEFAULT_MAX_TOKENS = 256


def add_endpoints(engine: AsyncEngine, runner: BenchmarkRunner) -> None:
    """Adds the endpoints to the page that is being built."""

    async def generate(
        prompt: str, max_tokens: int, temperature: float, request: gr.Request
    ) -> AsyncIterator[tuple[str, float, int, int]]:
        """Answers a prompt. Gives the text, the seconds that it took, its bytes of KV cache, and the model's layers."""
        assert request.request
        generation = LiveGeneration(engine, api_key=request.request.state.api_key)

        async def work() -> None:
            if not check_text("prompt", prompt):
                raise TightfitError("The prompt is empty.")
            messages = [{"role": "user", "content": prompt}]
            await generation.submit(messages, max_tokens=max_tokens, temperature=temperature)
            await generation.collect()

        with run_with_ticks(work(), tick_seconds=TICK_SECONDS, escape_errors=False) as ticks:
            async for _ in ticks:
                kv_bytes = generation.task.kv_bytes if generation.task else 0
                yield generation.content, generation.seconds, kv_bytes, len(engine.planner.spec.layers)

    async def run_benchmark(context_lengths_str: str) -> AsyncIterator[dict[str, Any]]:
        """Compares the KV caches at comma-separated lengths, as `tightfit bench --json` does."""
        state = BenchmarkState()
        work = runner.run(runner.compare_kv_caches, state, context_lengths_str, argument_name="context_lengths_str")
        with run_with_ticks(work, tick_seconds=TICK_SECONDS, escape_errors=False) as ticks:
            async for _ in ticks:
                yield {"results": list(state.rows)}

    async def benchmark_phase_attention(ctx_str: str) -> AsyncIterator[dict[str, Any]]:
        """Profiles phase attention at comma-separated lengths, as `tightfit bench --phase --json` does."""
        state = BenchmarkState()
        work = runner.run(runner.profile_phase_attention, state, ctx_str, argument_name="ctx_str")
        with run_with_ticks(work, tick_seconds=TICK_SECONDS, escape_errors=False) as ticks:
            async for _ in ticks:
                yield {"results": list(state.rows)}

    # Components that are never shown give the listing its types and defaults.
    with gr.Column(visible=False):
        trigger = gr.Button()
        results = gr.JSON(label="results")
        generate_inputs = [
            gr.Textbox(),
            gr.Number(_DEFAULT_MAX_TOKENS, precision=0),
            gr.Number(engine.planner.prompts.default_temperature),
        ]
        figures = [gr.Number(label=label) for label in ("latency_seconds", "cache_bytes", "layers")]
        trigger.click(generate, generate_inputs, [gr.Textbox(label="text"), *figures], **PUBLIC_HANDLER)
        trigger.click(run_benchmark, gr.Textbox(DEFAULT_KV_CONTEXTS), results, **PUBLIC_HANDLER)
        trigger.click(benchmark_phase_attention, gr.Textbox(DEFAULT_PHASE_CONTEXTS), results, **PUBLIC_HANDLER)
