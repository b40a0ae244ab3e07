"""The messages between clients and nodes, which are the same over Dask and over HTTP.

A message is safetensors bytes. Its tensor `json` is a `NodeRequest` or a `NodeResponse` in UTF-8, and the other tensors
are its arrays. Errors from this module start in lower case, since they are shown after the name of a node.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import BaseModel, Field, PositiveFloat, ValidationError

from tightfit.cluster.fingerprints import Fingerprint, ModelName, build_id
from tightfit.errors import TightfitError
from tightfit.kv.paged_cache import KVUsage
from tightfit.runtime.batch import IOCounters
from tightfit.sizes import KIB, MIB

M = TypeVar("M", bound=BaseModel)
Arrays = Mapping[str, NDArray[Any]]
Unsigned = Annotated[int, Field(ge=0, lt=1 << 62)]
Count = Annotated[int, Field(ge=1, le=1 << 24)]
Position = Annotated[int, Field(ge=0, le=1 << 24)]
Span = tuple[Unsigned, Unsigned]
"""A range's start and stop."""

MAX_JSON_BYTES = 256 * KIB
"""The most bytes of JSON in one message."""

FLOAT_BYTES = 4

_MAX_HEADER_BYTES = 4 * KIB
_TOKEN_METADATA_BYTES = 12  # a token's id, its row of the embeddings and its phase, rounded up


class SessionConfig(NamedTuple):
    """The workload for which a client has every node plan its memory. It stays the same when layers move."""

    context: Count
    positions: Count | None
    """The context that the user asked for, which some rotary embeddings depend on."""
    pages: Count
    """The size of the KV cache."""
    sequences: Count
    chunk_tokens: Count
    """The most tokens in a batch."""
    max_logits: Unsigned
    """The most rows of logits in a batch. If 0, only single rows of the language-model head are read."""
    pipeline_depth: Annotated[int, Field(ge=1, le=1024)]
    """The most batches that are in flight at once."""
    stateless: bool
    """Whether no batch continues an earlier one, so that nodes keep no sequences."""
    kv: tuple[str, int | None, str | None, int | None, int | None]
    """The arguments of `KVOptions.parse`."""
    sticky_experts: Annotated[float, Field(gt=0, le=1)] | None = None
    """The margin of `--sticky-experts`."""

    def max_message_bytes(self, state_width: int, vocab_size: int = 0) -> int:
        """Returns the size of the largest request or, with `vocab_size`, of the last node's largest response."""
        token_bytes = FLOAT_BYTES * state_width + _TOKEN_METADATA_BYTES
        logits_bytes = FLOAT_BYTES * self.max_logits * vocab_size
        return MAX_JSON_BYTES + self.chunk_tokens * token_bytes + logits_bytes

    def in_flight_bytes(self, state_width: int, vocab_size: int = 0) -> int:
        """Returns the memory to set aside for the messages that are in flight.

        Each is held three times: as arrays, as bytes and as the transport's frames. Further short-lived copies leave
        holes in the heap: at a pipeline depth of 3, a client on a busy machine has grown by 17 messages.
        """
        copies = 3 * self.pipeline_depth + 8
        return 4 * MIB + copies * self.max_message_bytes(state_width, vocab_size)


class DescribeAction(BaseModel):
    """Asks a node for its `NodeInfo`."""

    op: Literal["describe"] = "describe"
    model: ModelName | None = None
    """The model that a worker opens first. If None, it describes the one that it has open. A relay ignores it."""


class OpenAction(BaseModel):
    """Has a node load its layers and begin a session, which ends any other session."""

    op: Literal["open"] = "open"
    model: ModelName
    layers: Span
    """A relay ignores these and the model, since it has its own."""
    config: SessionConfig


class SequenceEdit(NamedTuple):
    """One call of `Runner.fork`, `Runner.truncate` or `Runner.free`, as data."""

    kind: Literal["fork", "truncate", "free"]
    sequence: Unsigned
    argument: Unsigned = 0
    """The child of a fork, or the length to truncate to."""


class StepAction(BaseModel):
    """Has a node apply some edits and then run a batch. The fields after `edits` are those of `Batch`.

    The request's arrays are `decode`, and `ids` for the first node or `hidden` for the others. The first may also get
    `embeddings` and `embedding_rows`, with or without `ids`. The last node responds with those of `logits`, `hidden`
    and `final_states` that were asked for.
    """

    op: Literal["step"] = "step"
    serial: Unsigned
    """The step's number in its session. Steps may arrive in any order, and run in this one."""
    edits: list[SequenceEdit]
    segments: list[tuple[Unsigned | None, Unsigned, Count, Unsigned]]
    logits_for: list[Unsigned]
    final_spans: list[Span]
    """The ranges of the batch's tokens whose states after the final norm are wanted."""
    want_hidden: bool
    tentative: list[Unsigned]
    mask: list[tuple[Count, Position, Count | None, Span]] = []
    boundary: Unsigned | None = None
    """Makes the batch a piece of a long sequence, which only moves to the node whose first layer this is.

    That node keeps it. The node before gives it, and runs its layers over the whole sequence when it is asked for the
    first piece. The other nodes pass the arrays on. With the number of the model's layers, it moves to the client.
    """


class LmHeadRowsAction(BaseModel):
    """Asks the last node for rows of the language-model head. The array `ids` selects them, and `rows` returns them."""

    op: Literal["head_rows"] = "head_rows"


class CloseAction(BaseModel):
    """Ends the client's session. The node keeps its weights."""

    op: Literal["close"] = "close"


Action = DescribeAction | OpenAction | StepAction | LmHeadRowsAction | CloseAction


class NodeRequest(BaseModel):
    """A request to a node: an action, and the client and session that it belongs to."""

    build: str = Field(default_factory=build_id)
    client: str
    session: Unsigned = 0
    action: Action = Field(discriminator="op")


class NodeInfo(BaseModel):
    """A node's description of itself: its memory, its speed, its model and its present state.

    `cluster status --json` prints several of these fields under their own names.
    """

    name: str
    address: str = ""
    machine: str
    """Equal for nodes that share their cores."""
    budget_bytes: Unsigned
    overhead_bytes: Unsigned = 0
    opening_bytes: Unsigned = 0
    """The peak memory of opening the model, with no layers loaded."""
    tolerance_bytes: Unsigned = 0
    """How much more memory the node may measure when it is restarted."""
    json_tokens: Unsigned = 0
    """A relay's `--context`. Its overhead includes the memory to parse a JSON request of that size."""
    threads: Count
    instruction_set: str = ""
    bandwidth: tuple[PositiveFloat, PositiveFloat]
    """The bytes a second that it reads from memory, and from disk."""
    model: str | None = None
    fingerprint: Fingerprint | None = None
    remote: bool = False
    """Whether it fetches its weights from the Hub."""
    layers: Span | None = None
    """The layers that it holds now."""
    busy: bool = False
    """Whether it is working for another client."""
    memory_bytes: Unsigned = 0
    peak_memory_bytes: Unsigned = 0
    load: float = 0.0
    """The fraction of the last few seconds that it spent working."""
    sequences: Unsigned = 0
    io_counters: IOCounters = IOCounters()
    """Its I/O since it opened the model."""


class StageStats(BaseModel):
    """What one node reports about a step, or about loading its layers."""

    kv_usage: list[KVUsage] = []
    """One entry for each segment."""
    kv_layers: Unsigned = 0
    """How many of its layers have a paged KV cache."""
    io_counters: IOCounters
    """Its I/O since its last report."""


class NodeResponse(BaseModel):
    """A node's response. A relay's also covers the nodes after it."""

    nodes: list[NodeInfo] = []
    stats: list[StageStats] = []
    error: str | None = None
    recoverable: bool = False
    """Whether a new session can get past the error."""

    def followed_by(self, later: "NodeResponse") -> "NodeResponse":
        """Returns this response joined with that of the nodes later in the pipeline."""
        return NodeResponse(nodes=self.nodes + later.nodes, stats=self.stats + later.stats)


class _Envelope(BaseModel):
    """The part of a request that every version of tightfit can read."""

    build: str


def encode(message: NodeRequest | NodeResponse, arrays: Arrays | None = None) -> bytes:
    text = np.frombuffer(message.model_dump_json().encode(), np.uint8)
    return safetensors.numpy.save({**(arrays or {}), "json": text})


def decode(data: bytes, kind: type[M]) -> tuple[M, Arrays]:
    """Returns the message and the arrays in untrusted bytes. A request from another build is refused."""
    header_bytes = int.from_bytes(data[:8], "little")
    if header_bytes > _MAX_HEADER_BYTES:
        raise TightfitError("the message is not safetensors bytes with a header of at most 4 KiB.")
    try:
        arrays = safetensors.numpy.load(data)
        text = arrays.pop("json")[: MAX_JSON_BYTES + 1].tobytes()
    except (safetensors.SafetensorError, KeyError, IndexError, TypeError) as error:
        raise TightfitError(f"the message is not safetensors bytes with a tensor `json`: {error}.") from None
    if len(text) > MAX_JSON_BYTES:
        raise TightfitError(f"the message has more than {MAX_JSON_BYTES:,} bytes of JSON.")
    if kind is NodeRequest:
        caller_build = parse_json(text, _Envelope).build
        if caller_build != build_id():
            raise TightfitError(
                f"it runs tightfit {build_id()}, and its caller {caller_build:.40}. Install the same commit on both."
            )
    return parse_json(text, kind), arrays


def parse_json(text: bytes, kind: type[M]) -> M:
    """Validates JSON against a pydantic model. The error names the first bad field, and never quotes the input."""
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        problem = error.errors(include_input=False, include_url=False)[0]
    location = ".".join(map(str, problem["loc"])) or "the body"
    raise TightfitError(f"{location:.80}: {problem['msg']}.")
