"""`tightfit eval`: measures a model's perplexity on some texts, and its divergence from a reference model."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from tightfit.cli import terminal_text
from tightfit.cli.options import Flags, Json
from tightfit.cli.progress import progress_bar
from tightfit.config import EngineConfig

_UNUSED_FLAGS = ("chat_template", "context", "draft", "generation_config", "prompt_cache")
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
# What a KL below each limit means. The types that they name are measured in docs/performance.md.
_KL_VERDICTS = (
    (0.01, "Below 0.01, as here, the difference is negligible: that is typical of 8 bits."),
    (0.06, "From 0.01 to 0.06, as here, the loss is small: that is typical of a good 4-bit copy."),
    (0.25, "From 0.06 to 0.25, as here, the loss is noticeable: that is typical of plain rounding to 4 bits."),
)
_LARGE_KL_VERDICT = "Above 0.25, as here, the difference is large: expect other answers, and from a copy worse ones."
_EXPLANATION_COLUMNS = 100


def evaluate(
    config: Annotated[EngineConfig, Flags(exclude=_UNUSED_FLAGS)],
    text: Annotated[
        list[Path], Option(metavar="FILE", help="Score the text in this file. Repeat it to score several, each apart.")
    ],
    against: Annotated[
        str | None, Option(metavar="REFERENCE", help="Compare with this model, such as the unquantized original.")
    ] = None,
    chunks: Annotated[int, Option(metavar="N", help="Take at most this many chunks from the start of each text.")] = 16,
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
            texts=text,
            chunks=chunks,
            chunk_tokens=chunk_tokens,
            progress=progress_bar,
        )
        job.download()
        with progress_bar("Evaluating", job.steps) as advance:
            scores_by_text = [asdict(scores) for scores in job.run(advance)]
    reports = [{"text": str(path)} | scores for path, scores in zip(text, scores_by_text, strict=True)]
    if json:
        print(dumps({"texts": reports} if len(reports) > 1 else scores_by_text[0]))
        return
    for report in reports:
        if len(reports) > 1:
            print(f"{'Text':<23}{terminal_text.without_controls(report['text'])}")
        for key, (label, template) in _SCORE_LINES.items():
            if report[key] is not None:
                print(f"{label:<23}{template.format(report[key])}")
        print(f"{'Tokens scored':<23}{report['tokens']:,}, from {report['chunks']:,} x {chunk_tokens:,}\n")
    print(textwrap.fill(_explain(reports), _EXPLANATION_COLUMNS))


def _explain(reports: Sequence[Mapping[str, Any]]) -> str:
    """Returns what the scores mean, for a reader who has no others. Of several KLs, it describes the largest."""
    scores = max(reports, key=lambda report: report["kl"] or 0)
    if scores["kl"] is None:
        if scores["perplexity"] is None:
            return "A cosine of 1 and an error of 0 would mean that the two models compute the same states."
        return (
            "A lower perplexity means that the model predicts this text better. It compares only models that have the "
            "same tokenizer. To see what quantizing has cost, add --against with the original."
        )
    verdict = next((verdict for limit, verdict in _KL_VERDICTS if scores["kl"] < limit), _LARGE_KL_VERDICT)
    if len(reports) > 1:
        verdict = f"It is largest on {terminal_text.without_controls(scores['text'])}. {verdict}"
    return (
        "KL divergence is how far this model's predictions of the next token are from the reference's, and 0 means "
        f"that they are the same. {verdict} The likeliest token differs at {1 - scores['top1']:.1%} of the positions."
    )
