"""Creates and reads the cluster's secret: one key and self-signed certificate, which every process shows and trusts."""

import datetime
import os
import ssl
from pathlib import Path
from typing import Any

from tightfit.errors import TightfitError

PATH_VARIABLE = "TIGHTFIT_CLUSTER_SECRET"

_BACKDATED_DAYS = 365  # since the machines' clocks may be wrong
_VALID_DAYS = 36500


def default_path() -> Path:
    """Returns the path in TIGHTFIT_CLUSTER_SECRET, or else the one in the user's config folder."""
    config = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    path = os.path.expanduser(os.environ.get(PATH_VARIABLE) or f"{config}/tightfit/cluster.pem")
    if path.startswith("~"):
        raise TightfitError(f"There is no home folder for the cluster's secret. Set {PATH_VARIABLE} to its full path.")
    return Path(path)


def _generate_pem() -> bytes:
    """Returns a new private key, followed by its self-signed certificate."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=tightfit cluster")
    now = datetime.datetime.now(datetime.UTC)
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(days=_BACKDATED_DAYS),
        not_valid_after=now + datetime.timedelta(days=_VALID_DAYS),
    ).sign(key, hashes.SHA256())
    encoding = serialization.Encoding.PEM
    key_pem = key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return key_pem + certificate.public_bytes(encoding)


def write(path: Path) -> None:
    """Writes a new secret that only its owner can read. It never replaces an existing file."""
    pem = _generate_pem()
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise TightfitError(f"{path} is a secret already. To make a new cluster, delete it first.") from None
    try:
        with open(descriptor, "wb") as file:
            file.write(pem)
    except OSError:
        path.unlink()
        raise


def security(path: Path) -> Any:
    """Returns Dask's `Security` for mutual TLS with the secret at `path`."""
    from distributed import Security

    if not path.is_file():
        raise TightfitError(
            f"There is no cluster secret at {path}. Make it with `tightfit cluster init` on one machine, and copy it "
            f"to the others. {PATH_VARIABLE} names another file."
        )
    certificates = dict.fromkeys(("tls_ca_file", "tls_client_cert", "tls_scheduler_cert", "tls_worker_cert"), str(path))
    # The key is in the same file as the certificate, so any key file in Dask's own config is overridden with None.
    keys = dict.fromkeys(("tls_client_key", "tls_scheduler_key", "tls_worker_key"))
    tls: Any = Security(require_encryption=True, tls_min_version=ssl.TLSVersion.TLSv1_3, **certificates, **keys)  # type: ignore[no-untyped-call]
    try:
        tls.get_connection_args("client")
    except ssl.SSLError:
        raise TightfitError(f"{path} is not a secret as `tightfit cluster init` writes it. Copy it again.") from None
    return tls
