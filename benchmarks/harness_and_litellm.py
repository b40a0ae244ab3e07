"""Checks the server with two clients that are too heavy for the tests: lm-evaluation-harness and LiteLLM.

The harness scores a small multiple-choice task through `/v1/completions`, and through its own transformers back end.
The server's log-likelihoods must be as close to those of float32 as that back end's are in the checkpoint's own type.
LiteLLM is sent a prompt that is longer than the context. It needs `pip install "lm-eval[api]" accelerate litellm`.
"""

import argparse
import json
import os
import random
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.support.models import SMOLLM2_135M, download
from benchmarks.support.server_process import start_server

NAME = "model"
CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Peru": "Lima",
    "Iceland": "Reykjavík",
    "Australia": "Canberra",
    "Mongolia": "Ulaanbaatar",
    "Burkina Faso": "Ouagadougou",
}


def build_documents() -> list[dict[str, Any]]:
    """Asks for each capital in two ways: by a letter, as MMLU does, and as a sentence's end, as HellaSwag does."""
    chance = random.Random(0)
    documents = []
    for country, capital in CAPITALS.items():
        cities = [capital, *chance.sample(sorted(set(CAPITALS.values()) - {capital}), 3)]
        chance.shuffle(cities)
        options = "".join(f"{letter}. {city}\n" for letter, city in zip("ABCD", cities, strict=True))
        question = f"What is the capital of {country}?\n{options}Answer:"
        documents.append({"text": question, "choices": list("ABCD"), "answer": cities.index(capital)})
        endings = [f"{city}, where its government sits." for city in cities]
        documents.append({"text": f"The capital of {country} is", "choices": endings, "answer": cities.index(capital)})
    return documents


def score(back_end: str, model_args: dict[str, Any], folder: Path) -> tuple[np.ndarray, float]:
    """Returns each continuation's log-likelihood, and the accuracy."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    task = {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "task.jsonl")}, "cache_dir": str(folder)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    manager = TaskManager(include_defaults=False)
    results = simple_evaluate(
        model=back_end, model_args=model_args, tasks=[task], batch_size=8, task_manager=manager, bootstrap_iters=0
    )
    samples = sorted(results["samples"]["capitals"], key=lambda sample: sample["doc_id"])
    likelihoods = [likelihood for sample in samples for likelihood, _ in sample["filtered_resps"]]
    return np.array(likelihoods), results["results"]["capitals"]["acc,none"]


def litellm_error(url: str) -> str:
    """Returns the name of the error that LiteLLM raises for a prompt that is too long."""
    import litellm

    messages = [{"role": "user", "content": "word " * 3000}]
    try:
        litellm.completion(model=f"openai/{NAME}", api_base=url, api_key="unused", messages=messages)
    except litellm.BadRequestError as error:
        return type(error).__name__
    return "none"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2_135M)
    parser.add_argument("--memory", default="1GB")
    arguments = parser.parse_args()
    model = str(download(arguments.model))
    os.environ.update(LITELLM_LOCAL_MODEL_COST_MAP="True", HF_DATASETS_OFFLINE="1")  # neither may use the network

    flags = ["--name", NAME, "--memory", arguments.memory, "--context", "2048"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "task.jsonl").write_text("\n".join(map(json.dumps, build_documents())))
        with start_server(model, flags) as server:
            url = str(server.client.base_url).rstrip("/")
            error = litellm_error(url)
            print(f"LiteLLM raises {error}.")
            ours, our_accuracy = score("local-completions", {"model": NAME, "base_url": f"{url}/completions"}, folder)
            print(f"The server's peak is {server.peak_bytes() / 1e6:.0f} MB of {arguments.memory}.")
        exact, exact_accuracy = score("hf", {"pretrained": model, "dtype": "float32", "device": "cpu"}, folder)
        default = score("hf", {"pretrained": model, "device": "cpu"}, folder)

    print(f"Transformers in float32: accuracy {exact_accuracy:.4f} on {len(exact)} continuations.")
    for label, likelihoods, accuracy in (("The server", ours, our_accuracy), ("Transformers by default", *default)):
        difference = np.abs(likelihoods - exact)
        print(f"{label}: accuracy {accuracy:.4f}, mean error {difference.mean():.3f}, largest {difference.max():.3f}.")
    is_as_close = np.abs(ours - exact).max() <= np.abs(default[0] - exact).max()
    if error != "ContextWindowExceededError" or our_accuracy != exact_accuracy or not is_as_close:
        raise SystemExit("A client does not get what it should.")


if __name__ == "__main__":
    main()
