"""The nodes that can run one model, as they come and go."""

import logging
import time
from collections.abc import Mapping
from concurrent.futures import Future

from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.cluster.client import ClusterClient
from tightfit.cluster.identity import Fingerprint, ModelName
from tightfit.cluster.link import Lost, patience
from tightfit.cluster.messages import Offer
from tightfit.errors import TightfitError

_LOOKING_SECONDS, _WAITING_SECONDS = 1.0, 0.25
_QUEUEING = 2  # times the patience, for which another client is waited for

_log = logging.getLogger("tightfit")


class Membership:
    def __init__(self, cluster_client: ClusterClient, checkpoint: Checkpoint) -> None:
        """A node with another model or version is an error now. Later, it is only left out."""
        self.cluster_client, self.naming, self._fingerprint = (
            cluster_client,
            ModelName.of(checkpoint),
            Fingerprint.of(checkpoint),
        )
        self.offers: list[Offer] = []
        self._lost: set[str] = set()
        self._refused: set[str] = set()
        self._looking: Future[Mapping[str, Offer | TightfitError]] | None = None
        self._looked = time.monotonic()
        self.gather(strict=True)

    def gather(self, strict: bool = False) -> None:
        """Renews the offers, once no other client is at work."""
        deadline = time.monotonic() + _QUEUEING * patience()
        while True:
            found = self.cluster_client.run(
                self.cluster_client.survey(self.naming, self._lost | self._refused)
            ).result()
            self.offers = self._sorted_out(found, strict or self.cluster_client.chained)
            if not (busy := [offer for offer in self.offers if offer.busy]):
                break
            if time.monotonic() > deadline:
                raise TightfitError(f"{busy[0].name} is at work for another client. To share, use `tightfit serve`.")
            time.sleep(_WAITING_SECONDS)
        if not self.offers:
            unreachable = [str(each) for each in found.values() if isinstance(each, Lost)]
            if unreachable:
                raise Lost(f"No worker is left. {unreachable[0]}")
            raise Lost("No worker is left." if self._lost else "The cluster has no workers. `cluster join` adds one.")

    def lose(self, error: Lost) -> None:
        """Until it is seen to answer again, nobody waits for that node."""
        if error.address and not self.cluster_client.chained:
            self._lost.add(error.address)

    def has_grown(self) -> bool:
        """Whether a node has joined, or come back. It looks now and then, and never waits."""
        if self._looking is None:
            if not self.cluster_client.chained and time.monotonic() > self._looked + _LOOKING_SECONDS:
                known = {offer.address for offer in self.offers} - self._lost | self._refused
                self._looking = self.cluster_client.run(self.cluster_client.survey(self.naming, known))
            return False
        if not self._looking.done():
            return False
        looked, self._looking, self._looked = self._looking, None, time.monotonic()
        new = [] if looked.exception() else [each for each in self._sorted_out(looked.result()) if not each.busy]
        self._lost -= {offer.address for offer in new}
        return bool(new)

    def _sorted_out(self, found: Mapping[str, Offer | TightfitError], strict: bool = False) -> list[Offer]:
        offers = []
        for address, offer in found.items():
            if isinstance(offer, Offer) and not offer.busy and offer.fingerprint:
                difference = offer.fingerprint.difference(self._fingerprint)
                offer = TightfitError(f"{offer.name}: {difference}.") if difference else offer
            if isinstance(offer, Offer):
                offers.append(offer)
            elif isinstance(offer, Lost):
                if address not in self._lost:
                    _log.warning("A worker is left out. %s", offer)
                self.lose(offer)
            elif strict:
                raise offer
            else:
                self._refused.add(address)
                _log.warning("A worker is left out. %s", offer)
        return offers
