"""`tightfit eval`: measures a model's perplexity on a text, and its divergence from a reference model."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tightfit.cli.options import Flags, Json
from tightfit.cli.progress import progress_bar
from tightfit.config import EngineConfig

# The label and the format of each score that is printed.
_SCORE_LINES = {
    "perplexity": ("Perplexity", "{:.3f}"),
    "reference_perplexity": ("The reference's", "{:.3f}"),
    "kl": ("KL divergence", "{:.5f} nats"),
    "kl_standard_error": ("Its standard error", "{:.5f}"),
    "top1": ("Same top token", "{:.1%}"),
    "cosine": ("Hidden states' cosine", "{:.5f}"),
    "relative_error": ("Their relative error", "{:.5f}"),
}


def evaluate(
    config: Annotated[EngineConfig, Flags(exclude=("context", "draft", "generation_config", "prompt_cache"))],
    text: Annotated[Path, Option(metavar="FILE", help="Score the text in this file.")],
    against: Annotated[
        str | None, Option(metavar="REFERENCE", help="Compare with this model, such as the unquantized original.")
    ] = None,
    chunks: Annotated[int, Option(metavar="N", help="Take at most this many chunks from the start of the text.")] = 16,
    chunk_tokens: Annotated[
        int, Option(metavar="N", help="Put this many tokens in a chunk. Its second half is scored.")
    ] = 512,
    json: Json = False,
) -> None:
    """Measure perplexity, and the distance from another model."""
    from dataclasses import asdict
    from json import dumps

    from tightfit.engine.loader import open_hardware
    from tightfit.jobs.evaluate.job import EvalJob

    with open_hardware(config, whole_process=True) as hardware:
        job = EvalJob(
            config,
            hardware,
            reference=against,
            text=text,
            chunks=chunks,
            chunk_tokens=chunk_tokens,
            progress=progress_bar,
        )
        job.download()
        with progress_bar("Evaluating", job.steps) as advance:
            scores = asdict(job.run(advance))
    if json:
        print(dumps(scores))
        return
    for key, (label, template) in _SCORE_LINES.items():
        if scores[key] is not None:
            print(f"{label:<23}{template.format(scores[key])}")
    print(f"{'Tokens scored':<23}{scores['tokens']:,}, from {scores['chunks']:,} x {chunk_tokens:,}")
