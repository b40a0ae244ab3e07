"""Measures `tightfit serve` under load, through the `openai` package. Unknown flags go to the server."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any, NamedTuple

from benchmarks.support.server_process import ServerProcess, start_server
from tightfit.text import sample_text

TOPICS = ["rivers", "bread", "chess", "glaciers", "owls", "trains", "volcanoes", "violins"]
IGNORE_EOS = {"ignore_eos": True}
LONG_PROMPT_CHARACTERS = 9300
CONVERSATIONS = 200
CONVERSATIONS_PER_REPORT = 50
CLIENTS = 32
LONG_CONVERSATION_EVERY = 25
LONGEST_CONVERSATION_TOKENS = 4096
CHARACTERS_PER_TOKEN = 3  # the sample text has more, so a prompt always fits


class StreamedAnswer(NamedTuple):
    """An answer's time to its first token, its text, and the `usage` of its last chunk."""

    first_token_seconds: float
    text: str
    usage: Any


def user(content: str) -> dict[str, str]:
    return {"role": "user", "content": content}


def assistant(content: str) -> dict[str, str]:
    return {"role": "assistant", "content": content}


def sample_prose(characters: int) -> str:
    pieces = sample_text.pieces()
    text = ""
    while len(text) < characters:
        text += next(pieces)
    return text[:characters]


def throughput(server: ServerProcess, tokens: int) -> None:
    """Prints answer tokens a second for one client and for eight, with the prompts' time included."""

    def answer(question: str) -> str:
        completion = server.chat([user(question)], max_tokens=tokens, seed=0, extra_body=IGNORE_EOS)
        return str(completion.choices[0].message.content)

    def answer_together(questions: list[str]) -> tuple[float, list[str]]:
        start = time.perf_counter()
        with ThreadPoolExecutor(len(questions)) as pool:
            answers = list(pool.map(answer, questions))
        return len(questions) * tokens / (time.perf_counter() - start), answers

    server.chat([user("Hi")], max_tokens=2)  # warms up
    single_rates = []
    batched_rates = []
    for verb in ("Describe", "Explain"):  # so that the second round's prompts are new too
        questions = [f"{topic.title()}: {verb} them to a child." for topic in TOPICS]
        batched_rate, batched_answers = answer_together(questions)
        single_rate, single_answers = answer_together(questions[:1])
        single_rates.append(single_rate)
        batched_rates.append(batched_rate)
        same = single_answers[0] == batched_answers[0]
        print(f"1 client {single_rate:.2f}, 8 clients {batched_rate:.2f} tokens a second; the same answer: {same}")
    print(f"ratio of the best rounds: {max(batched_rates) / max(single_rates):.2f}")


def prefix_cache(server: ServerProcess, tokens: int) -> None:
    """Prints the time to the first token for a long prompt, and for a follow-up that finds it in the prefix cache.

    While the long prompt is computed, /health is requested every 20 ms.
    """

    def stream(messages: list[dict[str, str]]) -> StreamedAnswer:
        start = time.perf_counter()
        seconds = []
        chunks = []
        usage = {"include_usage": True}
        for chunk in server.chat(messages, max_tokens=tokens, seed=0, stream=True, stream_options=usage):
            seconds.append(time.perf_counter() - start)
            chunks.append(chunk)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1])
        return StreamedAnswer(seconds[1], text, chunks[-1].usage)  # the first chunk has only the role

    server.chat([user("Hi")], max_tokens=2)  # warms up
    messages = [user(f"Summarize this.\n{sample_prose(LONG_PROMPT_CHARACTERS)}")]
    health_ms = []
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(stream, messages)
        while not pending.done():
            health_ms.append(1000 * server.http.get("/health").elapsed.total_seconds())
            time.sleep(0.02)
    cold = pending.result()
    warm = stream([*messages, assistant(cold.text), user("Now in one sentence.")])

    cached_tokens = warm.usage.prompt_tokens_details.cached_tokens
    ratio = cold.first_token_seconds / warm.first_token_seconds
    print(f"cold: {cold.usage.prompt_tokens} tokens in {cold.first_token_seconds:.2f} s")
    print(f"follow-up: {cached_tokens} of {warm.usage.prompt_tokens} cached, {warm.first_token_seconds:.2f} s")
    print(f"ratio {ratio:.1f}; /health: median {median(health_ms):.0f} ms, at most {max(health_ms):.0f} ms")


def memory_ceiling(server: ServerProcess, tokens: int) -> None:
    """Prints memory over many conversations of two turns and mixed lengths, and fails if it passes the budget.

    Every third client hangs up in its first answer, and every tenth asks for a schema. With a `--context` that the
    longest prompts nearly fill and a budget near the smallest, requests are preempted and KV pages spill.
    """
    context = server.http.get("/v1/models").json()["data"][0]["max_model_len"]
    longest_tokens = min(context, LONGEST_CONVERSATION_TOKENS) - 4 * tokens
    prose = sample_prose(longest_tokens * CHARACTERS_PER_TOKEN)
    spilled_bytes = []

    def converse(number: int) -> None:
        is_long = number % LONG_CONVERSATION_EVERY == 1
        characters = len(prose) if is_long else number % 8 * len(prose) // 100
        messages = [user(f"Give me fact {number} about {TOPICS[number % len(TOPICS)]}.\n{prose[:characters]}")]
        options: dict[str, Any] = {"max_tokens": 2 * tokens if number % 4 == 2 else tokens // 2}
        if number % 10 == 5:
            options["response_format"] = {"type": "json_object"}
        for _ in range(2):
            answer = ""
            with server.chat(messages, stream=True, extra_body=IGNORE_EOS, **options) as chunks:
                for count, chunk in enumerate(chunks):
                    answer += chunk.choices[0].delta.content or ""
                    if number % 3 == 0 and count == tokens // 4:
                        return
            spilled_bytes.append(server.metrics()["kv_spilled_bytes"])
            messages += [assistant(answer), user("Go on.")]

    with ThreadPoolExecutor(CLIENTS) as pool:
        for first in range(0, CONVERSATIONS, CONVERSATIONS_PER_REPORT):
            stop = first + CONVERSATIONS_PER_REPORT
            list(pool.map(converse, range(first, stop)))
            server.wait_until_idle()
            print(f"after {stop}: {server.metrics()['memory_bytes'] / 1e6:.1f} MB, with every slot and KV page free")
    metrics = server.metrics()
    print({name: value for name, value in metrics.items() if "total" in name})
    print(f"{metrics['preemptions_total']:.0f} preemptions, and up to {max(spilled_bytes) / 1e6:.0f} MB spilled")
    if server.peak_bytes() > metrics["memory_budget_bytes"]:
        raise SystemExit(f"The peak of {server.peak_bytes() / 1e6:.1f} MB has passed the budget.")


def main() -> None:
    trials = {"throughput": throughput, "prefix": prefix_cache, "ceiling": memory_ceiling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=trials)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    args, flags = parser.parse_known_args()
    with start_server(args.model, flags) as server:
        print(server.log, end="")
        trials[args.trial](server, args.tokens)
        print(f"peak {server.peak_bytes() / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
