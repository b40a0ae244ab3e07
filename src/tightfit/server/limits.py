"""What a server takes on at once, and the memory that this needs beside the model's."""

from dataclasses import dataclass

from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.errors import check_integer
from tightfit.jobs.decide.labels import CONTEXTS
from tightfit.memory.planner import Workload
from tightfit.sizes import KIB, MB
from tightfit.text.grammar import MATCHER_BYTES, MATCHER_TOKEN_BYTES

BODIES = 16
"""All the bodies that are on their way in may add up to so many of the largest."""

_MOST_PARALLEL, _MOST_QUEUED, _KEPT_PROMPTS = 64, 4096, 64
_SPARE_CONNECTIONS = 48  # beside one for each place: for requests that arrive or are refused, and for other routes
_LEAST_GUIDES, _GUIDES_SHARE = 2, 1 / 50  # of the room above the minimum
_BODY, _BODY_PER_TOKEN = 256 * KIB, 24  # escaped in JSON, a letter of most alphabets takes 6 bytes

# Resident bytes, each a little above what was measured.
_LIBRARIES, _CONSOLE_LIBRARIES = 28 * MB, 82 * MB
_CONSOLE_USE = 32 * MB
_PER_CONNECTION = 120_000  # the part of a request that nobody has read yet, and of a response that its client has not
_BARE_SOCKETS = 640_000
_PER_PLACE = 96 * KIB  # its events, and the log-probabilities that have not yet gone to a file
_PER_PARSED_BYTE = 48
_PER_ID, _PER_ANSWER_TOKEN = 4, 32


@dataclass(frozen=True)
class ServerLimits:
    parallel: int
    queue: int
    ui: bool

    def __post_init__(self) -> None:
        check_integer("--parallel", self.parallel, 1, _MOST_PARALLEL)
        check_integer("--queue", self.queue, 0, _MOST_QUEUED)

    @property
    def places(self) -> int:
        return self.parallel + self.queue

    @property
    def connections(self) -> int:
        return self.places + _SPARE_CONNECTIONS

    def applied_to(self, planner: MemoryPlanner, imported: int = 0) -> MemoryPlanner:
        """Returns a planner for a server with these limits. `imported` is the memory that its libraries took."""
        least = self._applied(planner, imported, _LEAST_GUIDES)
        context = least.context()
        spare_bytes = max(0, planner.budget.bytes - least.minimum(context))
        more = int(_GUIDES_SHARE * spare_bytes / (MATCHER_BYTES + context * MATCHER_TOKEN_BYTES))
        return self._applied(planner, imported, min(self.parallel, _LEAST_GUIDES + more))

    def minimum(self, planner: MemoryPlanner) -> int:
        """Returns the smallest budget in which a server with these limits runs the model."""
        least = self._applied(planner, 0, _LEAST_GUIDES)
        return planner.budget.with_tolerance(least.minimum(least.min_context()))

    def _applied(self, planner: MemoryPlanner, imported: int, grammars: int) -> MemoryPlanner:
        bodies, sequences = BODIES + _PER_PARSED_BYTE, self.parallel + _KEPT_PROMPTS
        reserved = planner.budget.declared_or_measured(_LIBRARIES + self.ui * _CONSOLE_LIBRARIES, imported)
        reserved += connection_bytes(self.connections)
        reserved += self.ui * _CONSOLE_USE + self.places * _PER_PLACE + bodies * _BODY
        per_token = bodies * _BODY_PER_TOKEN + (self.places * CONTEXTS + sequences) * _PER_ID
        per_token += self.parallel * _PER_ANSWER_TOKEN
        planner = planner.with_workload(Workload(self.parallel, sequences, serving=True))
        return planner.with_reserve(reserved, per_context_token=per_token).with_grammars(grammars)


def connection_bytes(connections: int) -> int:
    """The most memory that clients take before their bodies are read, however many there are."""
    return _BARE_SOCKETS + connections * _PER_CONNECTION


def body_limit(context: int) -> int:
    return _BODY + context * _BODY_PER_TOKEN
