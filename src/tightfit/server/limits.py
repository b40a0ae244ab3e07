"""The limits on what a server accepts at once, and the memory that it reserves for them beside the model's."""

from dataclasses import dataclass

from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.errors import check_integer
from tightfit.jobs.decide.label_decider import MAX_CONTEXTS_PER_RECORD
from tightfit.memory.planner import Workload
from tightfit.sizes import KIB, MB
from tightfit.text.structured_output import MATCHER_BYTES, MATCHER_TOKEN_BYTES

MAX_BUFFERED_BODIES = 16
"""The request bodies that are being received may together take as many bytes as this many of the largest size."""

_MAX_PARALLEL = 64
_MAX_QUEUE = 4096
_CACHED_PREFIXES = 64
_SPARE_CONNECTIONS = 48  # beside one for each queue slot: for requests that arrive or are refused, and for other routes
_MIN_GRAMMARS = 2
_GRAMMAR_MEMORY_FRACTION = 1 / 50  # of the budget above the minimum
_BASE_BODY_BYTES = 256 * KIB
_BODY_BYTES_PER_TOKEN = 24  # escaped in JSON, a letter of most alphabets takes 6 bytes

# Resident bytes, each a little above what was measured.
_LIBRARY_BYTES = 28 * MB
_CONSOLE_LIBRARY_BYTES = 82 * MB
_CONSOLE_WORKING_BYTES = 32 * MB
_BYTES_PER_CONNECTION = 120_000  # the unread part of a request, and the part of a response that is not yet sent
_BARE_SOCKETS_BYTES = 640_000
_BYTES_PER_QUEUE_SLOT = 96 * KIB  # its outputs, and the logprobs that have not yet gone to a file
_BYTES_PER_PARSED_BYTE = 48
_BYTES_PER_TOKEN_ID = 4
_BYTES_PER_GENERATED_TOKEN = 32


@dataclass(frozen=True)
class ServerLimits:
    """The flags of `tightfit serve` that decide how much memory the server itself takes."""

    parallel: int
    """The most sequences in one batch."""
    queue: int
    """How many more sequences may wait."""
    ui: bool
    """Whether the console is served too."""

    def __post_init__(self) -> None:
        check_integer("--parallel", self.parallel, 1, _MAX_PARALLEL)
        check_integer("--queue", self.queue, 0, _MAX_QUEUE)

    @property
    def queue_slots(self) -> int:
        """The most sequences that may be running or waiting."""
        return self.parallel + self.queue

    @property
    def max_connections(self) -> int:
        return self.queue_slots + _SPARE_CONNECTIONS

    def applied_to(self, planner: MemoryPlanner, imported_bytes: int = 0) -> MemoryPlanner:
        """Returns a planner for a server with these limits. `imported_bytes` is the memory that its libraries took.

        A small fraction of the budget above the minimum lets more requests use a grammar at once.
        """
        smallest = self._reserve(planner, imported_bytes=imported_bytes, max_grammars=_MIN_GRAMMARS)
        context = smallest.context()
        spare_bytes = max(0, planner.budget.bytes - smallest.minimum(context))
        bytes_per_grammar = MATCHER_BYTES + context * MATCHER_TOKEN_BYTES
        extra_grammars = int(_GRAMMAR_MEMORY_FRACTION * spare_bytes / bytes_per_grammar)
        max_grammars = min(self.parallel, _MIN_GRAMMARS + extra_grammars)
        return self._reserve(planner, imported_bytes=imported_bytes, max_grammars=max_grammars)

    def minimum_bytes(self, planner: MemoryPlanner) -> int:
        """Returns the smallest budget in which a server with these limits runs the model."""
        smallest = self._reserve(planner, imported_bytes=0, max_grammars=_MIN_GRAMMARS)
        return planner.budget.with_tolerance(smallest.minimum(smallest.min_context()))

    def _reserve(self, planner: MemoryPlanner, *, imported_bytes: int, max_grammars: int) -> MemoryPlanner:
        """Returns a planner that sets the server's own memory aside: a fixed part, and one that grows with context."""
        max_sequences = self.parallel + _CACHED_PREFIXES
        body_copies = MAX_BUFFERED_BODIES + _BYTES_PER_PARSED_BYTE  # those being received, and the one being parsed

        library_bytes = _LIBRARY_BYTES
        if self.ui:
            library_bytes += _CONSOLE_LIBRARY_BYTES
        fixed_bytes = planner.budget.declared_or_measured(library_bytes, imported_bytes)
        fixed_bytes += connection_bytes(self.max_connections)
        fixed_bytes += self.queue_slots * _BYTES_PER_QUEUE_SLOT
        fixed_bytes += body_copies * _BASE_BODY_BYTES
        if self.ui:
            fixed_bytes += _CONSOLE_WORKING_BYTES

        bytes_per_token = body_copies * _BODY_BYTES_PER_TOKEN
        bytes_per_token += (self.queue_slots * MAX_CONTEXTS_PER_RECORD + max_sequences) * _BYTES_PER_TOKEN_ID
        bytes_per_token += self.parallel * _BYTES_PER_GENERATED_TOKEN

        planner = planner.with_workload(Workload(self.parallel, max_sequences, serving=True))
        planner = planner.with_reserve(fixed_bytes, per_context_token=bytes_per_token)
        return planner.with_grammars(max_grammars)


def connection_bytes(max_connections: int) -> int:
    """Returns the most memory that clients take before their bodies are read, however many of them there are."""
    return _BARE_SOCKETS_BYTES + max_connections * _BYTES_PER_CONNECTION


def max_request_bytes(context: int) -> int:
    """Returns the most bytes that a request's body may have, on a server with a context of this many tokens."""
    return _BASE_BODY_BYTES + context * _BODY_BYTES_PER_TOKEN
