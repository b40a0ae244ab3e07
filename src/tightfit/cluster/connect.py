"""One model over several machines. A client schedules and samples; each node runs a `ModelRunner` of some layers.

For the client, from the top down:

split.py      a model on a cluster: what to plan for, and the setup that the nodes are given
chain.py      the `Runner`, which recovers from a lost node
session.py    one placement of the layers, until a node is lost
history.py    what the sequences hold, and how to compute it again
placement.py  which node runs which layers
crew.py       the nodes that have the model, as they come and go
peers.py      a cluster as a client reaches it, through `workers.py` (Dask) or `relays.py` (HTTP)
local.py      workers that it starts itself; and `paper.py` has some that do not exist

For a node, which `daemons.py` puts in a Dask worker and `server/relay.py` behind HTTP:

node.py       takes calls, in their order
holding.py    the model and the stage that it holds

Between them are `messages.py`, `identity.py` and `link.py`.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from tightfit.errors import TightfitError
from tightfit.extras import install_command

if TYPE_CHECKING:
    from tightfit.cluster.client import ClusterClient


def require_dask() -> None:
    if not (find_spec("distributed") and find_spec("cryptography")):
        raise TightfitError(f"A cluster needs Dask: {install_command('cluster')}")


@contextmanager
def connect(
    address: str | None, memory: int | str | None = None, disk: int | str | None = None, threads: int | None = None
) -> Iterator["ClusterClient | None"]:
    """The other arguments are for each worker that `local:N` starts."""
    if address is None:
        yield None
        return
    address = str(address).strip()
    scheme, _, rest = address.lower().partition(":")
    cluster_client: ClusterClient
    if scheme in ("http", "https"):
        from tightfit.cluster.relays import Relays

        cluster_client = Relays(address)
    else:
        require_dask()
        from tightfit.cluster.local import LocalWorkers
        from tightfit.cluster.workers import Workers

        cluster_client = LocalWorkers(rest, memory, disk, threads) if scheme == "local" else Workers(address)
    with closing(cluster_client):
        cluster_client.start()
        yield cluster_client
