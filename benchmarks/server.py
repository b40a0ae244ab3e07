"""`tightfit serve` under load, through the `openai` package. Flags that this does not know go to the server."""

import argparse
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

sys.path.append(str(Path(__file__).parent.parent / "tests/support"))
from serving import Server, serving

from tightfit.text import sample_text

TOPICS = ["rivers", "bread", "chess", "glaciers", "owls", "trains", "volcanoes", "violins"]
TO_THE_END = {"extra_body": {"ignore_eos": True}}


def prose(characters: int) -> str:
    text, pieces = "", sample_text.pieces()
    while len(text) < characters:
        text += next(pieces)
    return text[:characters]


def throughput(server: Server, tokens: int) -> None:
    """Answer tokens over the whole time, prompts included. No question is asked twice."""

    def answer(question: str) -> str:
        return server.chat(question, max_tokens=tokens, seed=0, **TO_THE_END).choices[0].message.content

    def rate(questions: list[str]) -> tuple[float, list[str]]:
        began = time.perf_counter()
        with ThreadPoolExecutor(len(questions)) as pool:
            answers = list(pool.map(answer, questions))
        return len(questions) * tokens / (time.perf_counter() - began), answers

    server.chat(max_tokens=2)
    ones, eights = [], []
    for verb in ("Describe", "Explain"):
        questions = [f"{topic.title()}: {verb} them to a child." for topic in TOPICS]
        eight, crowded = rate(questions)
        one, alone = rate(questions[:1])
        ones.append(one)
        eights.append(eight)
        print(f"1 client {one:.2f}, 8 clients {eight:.2f} tokens a second; the same answer: {alone[0] == crowded[0]}")
    print(f"ratio of the best turns: {max(eights) / max(ones):.2f}")


def prefix(server: Server, tokens: int) -> None:
    """While the cold prompt is computed, /health is asked every 20 ms."""

    def first_token(messages: list[dict[str, str]]) -> tuple[float, str, object]:
        began = time.perf_counter()
        chunks = server.chat(messages, max_tokens=tokens, seed=0, stream=True, stream_options={"include_usage": True})
        timed = [(time.perf_counter() - began, chunk) for chunk in chunks]
        return timed[1][0], "".join(chunk.choices[0].delta.content or "" for _, chunk in timed[:-1]), timed[-1][1].usage

    server.chat(max_tokens=2)
    messages, waits = [{"role": "user", "content": f"Summarize this.\n{prose(9300)}"}], []
    with ThreadPoolExecutor(1) as pool:
        opening = pool.submit(first_token, messages)
        while not opening.done():
            waits.append(server.http.get("/health").elapsed.total_seconds())
            time.sleep(0.02)
    cold, answer, usage = opening.result()
    messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Now in one sentence."}]
    warm, _, later = first_token(messages)
    print(f"cold: {usage.prompt_tokens} tokens in {cold:.2f} s")
    print(f"follow-up: {later.prompt_tokens_details.cached_tokens} of {later.prompt_tokens} cached, {warm:.2f} s")
    print(f"ratio {cold / warm:.1f}; /health: median {1000 * median(waits):.0f} ms, at most {1000 * max(waits):.0f} ms")


def ceiling(server: Server, tokens: int) -> None:
    """200 conversations of two turns, 32 at a time. Every third is cut off in its first answer."""

    def converse(number: int) -> None:
        messages = [{"role": "user", "content": f"Give me fact {number} about {TOPICS[number % 8]}."}]
        for _ in range(2):
            answer = ""
            with server.chat(messages, max_tokens=tokens, stream=True, **TO_THE_END) as chunks:
                for count, chunk in enumerate(chunks):
                    answer += chunk.choices[0].delta.content or ""
                    if number % 3 == 0 and count == tokens // 2:
                        return
            messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Go on."}]

    with ThreadPoolExecutor(32) as pool:
        for first in range(0, 200, 50):
            list(pool.map(converse, range(first, first + 50)))
            server.idle()
            print(f"after {first + 50}: {server.metrics()['memory_bytes'] / 1e6:.1f} MB, every place and page free")
    print({name: value for name, value in server.metrics().items() if "total" in name})


def main() -> None:
    trials = {trial.__name__: trial for trial in (throughput, prefix, ceiling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=trials)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    arguments, flags = parser.parse_known_args()
    with serving(arguments.model, *flags) as server:
        server.client.timeout = 3600
        print(server.log, end="")
        trials[arguments.trial](server, arguments.tokens)
        print(f"peak {server.peak() / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
