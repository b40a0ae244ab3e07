"""Arguments that several commands share. They mirror those of `tightfit.load`."""

from typing import Annotated

from typer import Argument, Option

ModelName = Annotated[str, Argument(metavar="MODEL", help="A checkpoint's folder, or its id on the Hugging Face Hub.")]
Memory = Annotated[
    str | None,
    Option(metavar="SIZE", help="The most memory to use, such as 600MB or 2GiB.  [default: 80% of what is available]"),
]
Context = Annotated[
    int | None,
    Option(metavar="TOKENS", help="The most tokens in a prompt and its answer.  [default: chosen from the budget]"),
]
Disk = Annotated[
    str | None,
    Option(metavar="SIZE", help="Fetch only what is used of a Hub model, into a disk cache of at most this size."),
]
NodeDisk = Annotated[
    str | None,
    Option(metavar="SIZE", help="The most to keep of what is fetched from the Hub.  [default: 80% of the free disk]"),
]
Host = Annotated[str, Option(metavar="ADDRESS", help="Where to listen. Beyond loopback, with a key.")]
Port = Annotated[int, Option(metavar="N", help="0 takes any that is free.")]
ApiKey = Annotated[str | None, Option(metavar="KEY", envvar="TIGHTFIT_API_KEY", help="What clients must send.")]
NoApiKey = Annotated[bool, Option("--no-api-key", help="Answer anyone who can reach --host.")]
Adapter = Annotated[
    str | None,
    Option(metavar="LORA", help="A LoRA in PEFT's format: its folder or Hub id, or none if the weights include it."),
]
Cluster = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Run the layers elsewhere: a head's address, a relay's URL, or local:3."),
]
Device = Annotated[
    str | None,
    Option(
        metavar="cpu|cuda|cuda:N|mps",
        help="Where to compute. The GPU path has not run on real hardware.  [default: cpu]",
    ),
]
GpuMemory = Annotated[
    str | None, Option(metavar="SIZE", help="The most of the GPU's memory to use.  [default: what is free]")
]
Threads = Annotated[int | None, Option(metavar="N", help="Threads for arithmetic.  [default: one for each core]")]
Revision = Annotated[str | None, Option(metavar="NAME", help="A branch, tag or commit on the Hub.")]
Subfolder = Annotated[str | None, Option(metavar="PATH", help="Where the checkpoint is inside MODEL.")]
Draft = Annotated[
    str | None,
    Option(metavar="MODEL|lookup", help="Guess tokens with a small model, or from the context. It changes no token."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Kv = Annotated[
    str | None,
    Option(
        metavar="CODEC", help="Compress the KV cache: affine4, rotated3, int8, KEYS/VALUES, auto.  [default: exact]"
    ),
]
KvLimit = Annotated[int | None, Option(metavar="TOKENS", help="Hold the cache to this size, however long the text.")]
KvPolicy = Annotated[
    str | None, Option(metavar="window|salient|spectral", help="What a limit keeps of older tokens.  [default: window]")
]
KvWindow = Annotated[int | None, Option(metavar="TOKENS", help="The newest tokens, which a limit keeps exact.")]
KvBands = Annotated[int | None, Option(metavar="N", help="The bands that spectral merges older tokens into.")]
