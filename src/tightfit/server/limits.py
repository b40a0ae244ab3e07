"""The limits on what a server accepts at once, and the memory that it reserves for them beside the model's."""

from dataclasses import dataclass

from tightfit.engine import request_memory
from tightfit.engine.grammar_slots import GRAMMAR_SLOT_BYTES
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.engine.request_memory import RequestPools
from tightfit.errors import check_integer
from tightfit.memory.workload import Workload
from tightfit.runtime.block_manager import MAX_CACHED_TOKENS
from tightfit.sizes import KIB, MB

FREE_BODY_BYTES = 16 * KIB
"""A body of this size is read without a loan, into its connection's own memory."""
STANDING_CONNECTIONS = 24
"""The memory of this many connections is set aside. That of the others is borrowed."""
GRACE_SECONDS = 2
"""While others wait for its connection or its loan, a client that falls this far behind in sending is dropped."""
MIN_BYTES_PER_SECOND = 16 * KIB
"""The rate that it must keep up with."""

_MAX_PARALLEL = 64
_MAX_QUEUE = 4096
_CACHED_PREFIXES = 64
_SPARE_CONNECTIONS = 48  # beside one for each queue slot: for requests that arrive or are refused, and for other routes

# Shares of the budget above the minimum, which may be borrowed so that fewer requests wait.
_QUEUE_SHARE = 1 / 8
_CACHED_IDS_SHARE = 1 / 32
_LOGITS_SHARE = 1 / 16
_MIN_GRAMMARS = 2
_GRAMMAR_SLOTS_PER_ANSWER = 2  # the second is for long answers
_SLOTS_OF_LARGEST_GRAMMAR = 34

# Resident bytes, each a little above what was measured.
_LIBRARY_BYTES = 20 * MB  # without pydantic, which the interpreter's share holds
_CL100K_BYTES = 9 * MB  # to fetch and hold the vocabulary of OpenAI's token ids
_CONSOLE_LIBRARY_BYTES = 82 * MB
_CONSOLE_WORKING_BYTES = 32 * MB
_BYTES_PER_CONNECTION = 120_000  # the unread part of a request, and the part of a response that is not yet sent
_BARE_SOCKETS_BYTES = 640_000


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

    @property
    def library_bytes(self) -> int:
        """What is declared for the server's imports."""
        return _LIBRARY_BYTES + (_CONSOLE_LIBRARY_BYTES if self.ui else 0)

    def applied_to(self, planner: MemoryPlanner, imported_bytes: int = 0) -> MemoryPlanner:
        """Returns a planner for a server with these limits. `imported_bytes` is the memory that its libraries took.

        With a budget above the minimum, more requests may follow a grammar at once, more long ones may queue, and
        more prompts stay cached.
        """
        smallest = self._reserve(planner.with_guest_budget(0), imported_bytes=imported_bytes)
        context = smallest.context()
        spare_bytes = max(0, planner.budget.bytes - smallest.minimum(context))
        with_guest = planner.with_guest_budget(spare_bytes)
        spare_bytes -= with_guest.overhead - planner.with_guest_budget(0).overhead
        extra_grammars = int(request_memory.GRAMMAR_SHARE * spare_bytes / GRAMMAR_SLOT_BYTES)
        useful_grammars = max(_GRAMMAR_SLOTS_PER_ANSWER * self.parallel, _SLOTS_OF_LARGEST_GRAMMAR)
        full_queue_bytes = self.queue_slots * context * request_memory.ANSWER_TOKEN_BYTES
        pools = self._smallest_pools(planner)
        full_cached_tokens = min(MAX_CACHED_TOKENS, self._max_sequences * context)
        spare_cached_tokens = int(_CACHED_IDS_SHARE * spare_bytes / request_memory.CACHED_TOKEN_BYTES)
        full_logit_bytes = request_memory.MAX_SCORED_ROWS * request_memory.LOGIT_BYTES * planner.spec.decoder.vocab_size
        return self._reserve(
            with_guest,
            imported_bytes=imported_bytes,
            max_grammars=min(useful_grammars, _MIN_GRAMMARS + extra_grammars),
            pools=pools._replace(
                extra_parsing_bytes=int(request_memory.PARSING_SHARE * spare_bytes),
                extra_queue_bytes=min(full_queue_bytes, int(_QUEUE_SHARE * spare_bytes)),
                extra_logit_bytes=min(full_logit_bytes, int(_LOGITS_SHARE * spare_bytes)) if pools.has_grammars else 0,
                extra_cached_tokens=min(spare_cached_tokens, max(0, full_cached_tokens - pools.cached_tokens(context))),
            ),
        )

    def minimum_bytes(self, planner: MemoryPlanner) -> int:
        """Returns the smallest budget in which a server with these limits runs the model."""
        smallest = self._reserve(planner.with_guest_budget(0), imported_bytes=0)
        return planner.budget.with_tolerance(smallest.minimum(smallest.min_context()))

    def _smallest_pools(self, planner: MemoryPlanner) -> RequestPools:
        return RequestPools(
            self.queue_slots,
            has_console=self.ui,
            embeds=bool(planner.guest or planner.embedder),
            has_grammars=planner.spec.computes_logits or not planner.embedder,
        )

    @property
    def _max_sequences(self) -> int:
        return self.parallel + _CACHED_PREFIXES

    def _reserve(
        self,
        planner: MemoryPlanner,
        *,
        imported_bytes: int,
        max_grammars: int = _MIN_GRAMMARS,
        pools: RequestPools | None = None,
    ) -> MemoryPlanner:
        """Returns a planner that sets aside what the server always holds, and can lend what its requests borrow."""
        planner = planner.with_workload(Workload(self.parallel, self._max_sequences, serving=True))

        pools = pools or self._smallest_pools(planner)
        fixed_bytes = planner.budget.declared_or_measured(self.library_bytes, imported_bytes)
        fixed_bytes += connection_bytes(STANDING_CONNECTIONS) + request_memory.STANDING_BYTES
        if self.ui:
            fixed_bytes += _CONSOLE_WORKING_BYTES
        if pools.embeds:
            fixed_bytes += _CL100K_BYTES
        planner = planner.with_reserve(fixed_bytes)

        planner = planner.with_reserve(borrowed_connection_bytes(self.max_connections), loanable=True)
        planner = planner.with_request_pools(pools)
        return planner.with_grammars(max_grammars) if pools.has_grammars else planner


def connection_bytes(max_connections: int) -> int:
    """Returns the most memory that clients take before their bodies are read, however many of them there are."""
    return _BARE_SOCKETS_BYTES + max_connections * _BYTES_PER_CONNECTION


def borrowed_connection_bytes(max_connections: int) -> int:
    return connection_bytes(max_connections) - connection_bytes(STANDING_CONNECTIONS)
