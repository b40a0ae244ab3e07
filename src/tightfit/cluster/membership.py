"""Tracks which of a cluster's nodes can run one model, as they join and leave."""

import logging
import time
from concurrent.futures import Future

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.cluster.client import ClusterClient, Discovery
from tightfit.cluster.fingerprints import Fingerprint, ModelName
from tightfit.cluster.messages import NodeInfo
from tightfit.cluster.node_connection import NodeLostError, heartbeat_timeout
from tightfit.cluster.startup_log import STARTUP_LOG
from tightfit.errors import TightfitError

_DISCOVERY_INTERVAL_SECONDS = 1.0
_BUSY_POLL_SECONDS = 0.25
_BUSY_WAIT_TIMEOUTS = 2  # how many heartbeat timeouts a client waits for another client to finish

_log = logging.getLogger("tightfit")


class Membership:
    """The nodes that are reachable, run the same build as this client, and have the same model."""

    def __init__(self, cluster_client: ClusterClient, checkpoint: Checkpoint) -> None:
        """Finds the nodes. One with another model or build is an error now; one that joins later is only left out."""
        self.cluster_client = cluster_client
        self.model_name = ModelName.of(checkpoint)
        self._fingerprint = Fingerprint.of(checkpoint)
        self.nodes: list[NodeInfo] = []
        self._lost: set[str] = set()
        """The addresses of nodes that stopped answering. They may come back."""
        self._rejected: set[str] = set()
        """The addresses of nodes that cannot run this model. They are not asked again."""
        self._pending_discovery: Future[Discovery] | None = None
        self._last_discovery = time.monotonic()
        STARTUP_LOG.info("asking the workers to open %s.", checkpoint.source.name)
        self.refresh(strict=True)

    def refresh(self, *, strict: bool = False) -> None:
        """Updates `nodes`, after waiting for any other client to finish. If `strict`, an unusable node is an error."""
        client = self.cluster_client
        deadline = time.monotonic() + _BUSY_WAIT_TIMEOUTS * heartbeat_timeout()
        while True:
            found = client.run(client.discover(self.model_name, exclude=self._lost | self._rejected)).result()
            self.nodes = self._usable_nodes(found, strict=strict or client.is_relay_chain)
            busy = [node for node in self.nodes if node.busy]
            if not busy:
                break
            if time.monotonic() > deadline:
                raise TightfitError(
                    f"{busy[0].name} is at work for another client. To share a cluster, use `tightfit serve`."
                )
            time.sleep(_BUSY_POLL_SECONDS)
        if not self.nodes:
            raise self._no_nodes_error(found)

    def mark_lost(self, error: NodeLostError) -> None:
        """Leaves out the worker that an error names, so that nothing waits for it until it answers again."""
        if error.address and not self.cluster_client.is_relay_chain:
            self._lost.add(error.address)

    def poll_for_new_nodes(self) -> bool:
        """Returns whether a node has joined or come back. It asks in the background now and then, and never blocks."""
        client = self.cluster_client
        if self._pending_discovery is None:
            if not client.is_relay_chain and time.monotonic() > self._last_discovery + _DISCOVERY_INTERVAL_SECONDS:
                alive = {node.address for node in self.nodes} - self._lost
                self._pending_discovery = client.run(client.discover(self.model_name, exclude=alive | self._rejected))
            return False
        if not self._pending_discovery.done():
            return False

        discovery = self._pending_discovery
        self._pending_discovery = None
        self._last_discovery = time.monotonic()
        if discovery.exception():
            return False
        new_nodes = [node for node in self._usable_nodes(discovery.result(), strict=False) if not node.busy]
        self._lost -= {node.address for node in new_nodes}
        return bool(new_nodes)

    def _usable_nodes(self, found: Discovery, *, strict: bool) -> list[NodeInfo]:
        """Returns the nodes that can run the model, and records the others as lost or rejected."""
        usable = []
        for address, outcome in found.items():
            if isinstance(outcome, NodeInfo):
                outcome = self._model_mismatch(outcome) or outcome
            if isinstance(outcome, NodeInfo):
                usable.append(outcome)
            elif isinstance(outcome, NodeLostError):
                if address not in self._lost:
                    _log.warning("A worker is left out. %s", outcome)
                self.mark_lost(outcome)
            elif strict:
                raise outcome
            else:
                self._rejected.add(address)
                _log.warning("A worker is left out. %s", outcome)
        return usable

    def _model_mismatch(self, node: NodeInfo) -> TightfitError | None:
        if node.busy or not node.fingerprint:  # a busy node describes another client's model
            return None
        difference = node.fingerprint.difference(self._fingerprint)
        return TightfitError(f"{node.name}: {difference}.") if difference else None

    def _no_nodes_error(self, found: Discovery) -> NodeLostError:
        for outcome in found.values():
            if isinstance(outcome, NodeLostError):
                return NodeLostError(f"No worker is left. {outcome}")
        if self._lost:
            return NodeLostError("No worker is left.")
        return NodeLostError("The cluster has no workers. Add one with `tightfit cluster join`.")
