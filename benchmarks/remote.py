"""Prints how much of a link's bandwidth cold reads reach, from a throttled mock Hub on loopback. Run it alone.

The time runs from the first request for a shard to the last byte of the answer's last token, computation included.
"""

import argparse
import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks.support.commands import run_tightfit
from benchmarks.support.models import GRANITE, download
from tests.support.hub_server import Hub

REPO = "org/tiny"  # the mock Hub's name for whatever it serves


def cold_run(folder: Path, link_mb_per_s: float, args: argparse.Namespace) -> tuple[int, float]:
    """Answers once with an empty disk cache, and returns the bytes fetched and the seconds that they took."""
    with tempfile.TemporaryDirectory() as home, closing(Hub(folder, home)) as hub:
        run_tightfit("plan", REPO, env=hub.env)  # downloads the tokenizer
        hub.calls = []
        hub.delay = args.delay
        hub.rate = link_mb_per_s * 1e6
        flags = ["--raw", "--max-tokens", args.tokens, "--memory", args.memory, "--disk", args.disk, "--json"]
        stats = run_tightfit("run", REPO, args.prompt, *flags, env=hub.env).json["stats"]
        start = min(call.time for call in hub.calls if call.path.endswith(".safetensors"))
        return stats["bytes_fetched"], hub.last_sent - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--rates", nargs="+", type=float, default=[25, 50, 100], help="MB a second")
    parser.add_argument("--delay", type=float, default=0.05, help="seconds before each response")
    parser.add_argument("--prompt", default="The")
    parser.add_argument("--tokens", type=int, default=1)
    parser.add_argument("--memory", default="600MB")
    parser.add_argument("--disk", default="1GB")
    args = parser.parse_args()

    folder = download(args.model)
    print("| Link, MB/s | Fetched | Reached, MB/s | Of the link |\n|--:|--:|--:|--:|")
    for rate in args.rates:
        fetched_bytes, seconds = cold_run(folder, rate, args)
        reached = fetched_bytes / 1e6 / seconds
        print(f"| {rate:g} | {fetched_bytes / 1e6:,.0f} MB | {reached:.1f} | {reached / rate:.0%} |", flush=True)


if __name__ == "__main__":
    main()
