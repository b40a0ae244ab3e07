"""Connects a client to the cluster that `--cluster` names."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from tightfit.config import EngineConfig
from tightfit.errors import TightfitError
from tightfit.extras import install_command

if TYPE_CHECKING:
    from tightfit.cluster.client import ClusterClient


def require_dask() -> None:
    if not (find_spec("distributed") and find_spec("cryptography")):
        raise TightfitError(f"A cluster needs Dask: {install_command('cluster')}")


@contextmanager
def connect(config: EngineConfig) -> Iterator["ClusterClient | None"]:
    """Connects to `config.cluster`, if it is set. Workers that `local:N` starts get its memory, disk and threads."""
    if config.cluster is None:
        yield None
        return
    address = str(config.cluster).strip()
    scheme, _, rest = address.lower().partition(":")
    cluster_client: ClusterClient
    if scheme in ("http", "https"):
        from tightfit.cluster.relays import Relays

        cluster_client = Relays(address)
    else:
        require_dask()
        from tightfit.cluster.local import LocalWorkers
        from tightfit.cluster.workers import Workers

        cluster_client = (
            LocalWorkers(rest, config.memory, config.disk, config.threads) if scheme == "local" else Workers(address)
        )
    with closing(cluster_client):
        cluster_client.start()
        yield cluster_client
