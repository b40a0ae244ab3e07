"""Prints how much of a link's speed cold reads reach, from a Hub on loopback that is slowed down. Run it alone.

The time runs from the first request for a shard to the last byte of the answer's last token, arithmetic included.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

sys.path.append(str(Path(__file__).parent.parent / "tests/support"))
from commands import tightfit
from hub_server import Hub


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--rates", nargs="+", type=float, default=[25, 50, 100], help="MB a second")
    parser.add_argument("--delay", type=float, default=0.05, help="seconds before each reply")
    parser.add_argument("--prompt", default="The")
    parser.add_argument("--tokens", type=int, default=1)
    parser.add_argument("--memory", default="600MB")
    parser.add_argument("--disk", default="1GB")
    args = parser.parse_args()
    folder = Path(snapshot_download(args.model, allow_patterns=["*.json", "model*.safetensors"]))
    print("| Link, MB/s | Fetched | Reached, MB/s | Of the link |\n|--:|--:|--:|--:|")
    for rate in args.rates:
        with tempfile.TemporaryDirectory() as home:
            hub = Hub(folder, home)
            tightfit("plan", "org/tiny", env=hub.env)  # downloads the tokenizer
            hub.calls, hub.delay, hub.rate = [], args.delay, rate * 1e6
            options = ["--raw", "--max-tokens", args.tokens, "--memory", args.memory, "--disk", args.disk, "--json"]
            fetched = tightfit("run", "org/tiny", args.prompt, *options, env=hub.env).json["stats"]["bytes_fetched"]
            start = min(call.time for call in hub.calls if call.path.endswith(".safetensors"))
            reached = fetched / 1e6 / (hub.last_sent - start)
            print(f"| {rate:g} | {fetched / 1e6:,.0f} MB | {reached:.1f} | {reached / rate:.0%} |", flush=True)
            hub.close()


if __name__ == "__main__":
    main()
