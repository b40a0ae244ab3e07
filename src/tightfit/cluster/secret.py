"""The cluster's secret: one key with its self-signed certificate, which every member both shows and trusts."""

import datetime
import os
import ssl
from pathlib import Path
from typing import Any

from tightfit.errors import TightfitError

VARIABLE = "TIGHTFIT_CLUSTER_SECRET"


def default_path() -> Path:
    config = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    path = os.path.expanduser(os.environ.get(VARIABLE) or f"{config}/tightfit/cluster.pem")
    if path.startswith("~"):
        raise TightfitError(f"There is no home folder for the cluster's secret. Set {VARIABLE} to its full path.")
    return Path(path)


def write(path: Path) -> None:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name.from_rfc4514_string("CN=tightfit cluster")
    first, last = now - datetime.timedelta(days=365), now + datetime.timedelta(days=36500)  # clocks may be wrong
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), first, last)
    pem = serialization.Encoding.PEM
    text = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    text += builder.sign(key, hashes.SHA256()).public_bytes(pem)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise TightfitError(f"{path} is a secret already. To make a new cluster, delete it first.") from None
    try:
        with open(descriptor, "wb") as file:
            file.write(text)
    except OSError:
        path.unlink()
        raise


def security(path: Path) -> Any:
    """Dask's `Security`, for mutual TLS."""
    from distributed import Security

    if not path.is_file():
        raise TightfitError(
            f"There is no cluster secret at {path}. Make it with `tightfit cluster init` on one machine, and copy it "
            f"to the others. {VARIABLE} names another file."
        )
    files = dict.fromkeys(("tls_ca_file", "tls_client_cert", "tls_scheduler_cert", "tls_worker_cert"), str(path))
    keys = dict.fromkeys(("tls_client_key", "tls_scheduler_key", "tls_worker_key"))
    found: Any = Security(require_encryption=True, tls_min_version=ssl.TLSVersion.TLSv1_3, **files, **keys)  # type: ignore[no-untyped-call]
    try:
        found.get_connection_args("client")
    except ssl.SSLError:
        raise TightfitError(f"{path} is not a secret as `tightfit cluster init` writes it. Copy it again.") from None
    return found
