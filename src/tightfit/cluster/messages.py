"""What clients and nodes say to each other, over Dask and over HTTP alike.

A message is safetensors bytes. Its tensor `json` is a `ToolCall` or a `Reply` in UTF-8, and the others are its arrays.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import BaseModel, Field, PositiveFloat, ValidationError

from tightfit.cluster.identity import Fingerprint, ModelName, build
from tightfit.errors import TightfitError
from tightfit.kv.paged_cache import KVUsage
from tightfit.runtime.batch import IOCounters
from tightfit.sizes import KIB, MIB

M = TypeVar("M", bound=BaseModel)
Arrays = Mapping[str, NDArray[Any]]
Number = Annotated[int, Field(ge=0, lt=1 << 62)]
Count = Annotated[int, Field(ge=1, le=1 << 24)]
Span = tuple[Number, Number]
"""A start and a stop."""

SMALL_MESSAGE = 256 * KIB
"""The most JSON in one."""


class Setup(NamedTuple):
    """What a client has every node plan for. It stays the same when layers move."""

    context: Count
    positions: Count | None
    """The context that the user asked for, which some rotary embeddings depend on."""
    pages: Count
    sequences: Count
    chunk_tokens: Count
    max_logits: Number
    """In a batch. With none, the language-model head is read only by the row."""
    depth: Annotated[int, Field(ge=1, le=1024)]
    stateless: bool
    kv: tuple[str, int | None, str | None, int | None, int | None]
    """The arguments of `KVOptions.parse`."""

    def message_bytes(self, width: int, vocabulary: int = 0) -> int:
        """The most in a call or, with the `vocabulary`, in the last node's reply."""
        return SMALL_MESSAGE + self.chunk_tokens * (4 * width + 8) + 4 * self.max_logits * vocabulary

    def transit_bytes(self, width: int, vocabulary: int = 0) -> int:
        """A message that is under way is held as arrays, as bytes and as the transport's frames. More copies come and
        go, and leave holes in the heap: at a depth of 3, a client on a busy machine has grown by 17 messages."""
        return 4 * MIB + (3 * self.depth + 8) * self.message_bytes(width, vocabulary)


class Describe(BaseModel):
    op: Literal["describe"] = "describe"
    model: ModelName | None = None
    """For a node that has none of its own. Without it, the node says what it holds now."""


class Open(BaseModel):
    """Begins a session, and ends any other."""

    op: Literal["open"] = "open"
    model: ModelName
    layers: Span
    """For a node that has none of its own."""
    setup: Setup


class Edit(NamedTuple):
    """A call of the runner's: `other` is the child of a fork, or the length to truncate to."""

    kind: Literal["fork", "truncate", "free"]
    sequence: Number
    other: Number = 0


class Step(BaseModel):
    """Edits, and then a batch. Its arrays are `decode`, and `ids` or `hidden`; the last node's are what was wanted."""

    op: Literal["step"] = "step"
    serial: Number
    edits: list[Edit]
    segments: list[tuple[Number | None, Number, Count, Number]]
    logits_for: list[Number]
    finals: list[Span]
    want_hidden: bool
    tentative: list[Number]


class Rows(BaseModel):
    """Asks the last node for the head's `rows` of the `ids`."""

    op: Literal["rows"] = "rows"


class Close(BaseModel):
    op: Literal["close"] = "close"


Action = Describe | Open | Step | Rows | Close


class Call(BaseModel):
    build: str = Field(default_factory=build)
    client: str
    session: Number = 0
    action: Action = Field(discriminator="op")


class Offer(BaseModel):
    """A node, as it describes itself."""

    name: str
    address: str = ""
    machine: str
    budget_bytes: Number
    overhead_bytes: Number = 0
    opening_bytes: Number = 0
    """What it takes to open the model, with no layers."""
    tolerance_bytes: Number = 0
    """How much more it may measure when it is started again."""
    json_tokens: Number = 0
    """A relay's `--context`, for which its overhead has room."""
    threads: Count
    instruction_set: str = ""
    speeds: tuple[PositiveFloat, PositiveFloat]
    model: str | None = None
    fingerprint: Fingerprint | None = None
    remote: bool = False
    layers: Span | None = None
    """Those that it holds now."""
    busy: bool = False
    """With another client."""
    memory_bytes: Number = 0
    peak_memory_bytes: Number = 0
    load: float = 0.0
    """The share of the last seconds that it has worked."""
    sequences: Number = 0
    work: IOCounters = IOCounters()


class Tally(BaseModel):
    """A node's part in a step."""

    usage: list[KVUsage] = []
    """For each segment."""
    attending: Number = 0
    """Its layers that keep pages."""
    work: IOCounters
    """Since its last tally."""


class Reply(BaseModel):
    """From a node and, in a relay, from those after it."""

    offers: list[Offer] = []
    tallies: list[Tally] = []
    error: str | None = None
    lost: bool = False
    """Whether the error is one that a new session can get past."""

    def then(self, later: "Reply") -> "Reply":
        return Reply(offers=self.offers + later.offers, tallies=self.tallies + later.tallies)


class _Envelope(BaseModel):
    """What every version's calls have."""

    build: str


def encode(message: Call | Reply, arrays: Arrays | None = None) -> bytes:
    text = np.frombuffer(message.model_dump_json().encode(), np.uint8)
    return safetensors.numpy.save({**(arrays or {}), "json": text})


def decode(data: bytes, kind: type[M]) -> tuple[M, Arrays]:
    if int.from_bytes(data[:8], "little") > 4 * KIB:
        raise TightfitError("the message is not safetensors bytes with a header of at most 4 KiB.")
    try:
        arrays = safetensors.numpy.load(data)
        text = arrays.pop("json")[: SMALL_MESSAGE + 1].tobytes()
    except (safetensors.SafetensorError, KeyError, IndexError, TypeError) as error:
        raise TightfitError(f"the message is not safetensors bytes with a tensor `json`: {error}.") from None
    if len(text) > SMALL_MESSAGE:
        raise TightfitError(f"the message has more than {SMALL_MESSAGE:,} bytes of JSON.")
    if kind is Call and (theirs := parse(text, _Envelope).build) != build():
        raise TightfitError(f"it runs tightfit {build()}, and its caller {theirs:.40}. Install the same on both.")
    return parse(text, kind), arrays


def parse(text: bytes, kind: type[M]) -> M:
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        problem = error.errors(include_input=False, include_url=False)[0]
    raise TightfitError(f"{'.'.join(map(str, problem['loc'])) or 'the body':.80}: {problem['msg']}.")
