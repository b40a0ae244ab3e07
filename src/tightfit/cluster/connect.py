"""Connects a client to the cluster that `--cluster` names."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from tightfit.config import EngineConfig
from tightfit.errors import TightfitError
from tightfit.optional_dependencies import install_command

if TYPE_CHECKING:
    from tightfit.cluster.client import ClusterClient


def require_dask() -> None:
    """Refuses to go on unless the `cluster` extra is installed."""
    if not (find_spec("distributed") and find_spec("cryptography")):
        raise TightfitError(f"A cluster needs Dask: {install_command('cluster')}")


@contextmanager
def connect(config: EngineConfig) -> Iterator["ClusterClient | None"]:
    """Yields a client of `config.cluster`, or None if that is not set."""
    if config.cluster is None:
        yield None
        return
    with closing(_create_client(config)) as cluster_client:
        cluster_client.start()
        yield cluster_client


def _create_client(config: EngineConfig) -> "ClusterClient":
    """Returns the kind of client that the address asks for. Only its own libraries are imported."""
    address = str(config.cluster).strip()
    scheme, _, after_scheme = address.lower().partition(":")
    if scheme in ("http", "https"):
        from tightfit.cluster.http_transport import RelayClusterClient

        return RelayClusterClient(address)

    require_dask()
    from tightfit.cluster.dask_transport import DaskClusterClient
    from tightfit.cluster.local import LocalClusterClient

    if scheme == "local":
        return LocalClusterClient(after_scheme, memory=config.memory, disk=config.disk, threads=config.threads)
    return DaskClusterClient(address)
