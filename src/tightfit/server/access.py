"""The server's access policy: the address that it listens on, its API keys and its allowed origins."""

import ipaddress
import re
import socket
from collections.abc import Sequence
from contextlib import suppress

from tightfit.errors import TightfitError, check_integer

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*://(?:[\w.-]+|\[[0-9a-f:]+\]))(:\d{1,5})?/?", re.ASCII)
_API_KEY = re.compile(r"[!-~]+")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_MAX_PORT = 65535


class AccessPolicy:
    """The validated values of `--host`, `--port`, `--api-key` and `--allow-origin`. The middleware enforces them."""

    def __init__(
        self, host: str, port: int, *, api_keys: Sequence[str], allow_no_key: bool, origins: Sequence[str]
    ) -> None:
        """A host other than loopback needs an API key, unless `allow_no_key` is set."""
        self.host = host.strip().strip("[]")
        self.port = check_integer("--port", port, 0, _MAX_PORT)
        self.api_keys = [key.strip() for key in api_keys]
        self.origins = [_normalize_origin(origin) for listed in origins for origin in listed.split(",")]
        if not all(_API_KEY.fullmatch(key) for key in self.api_keys):
            raise TightfitError("The API key must be ASCII without spaces, and not empty.")

        try:
            candidates = socket.getaddrinfo(self.host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise TightfitError(f"--host {host!r:.80} is not an address, or a name that has one.") from error
        ipv4_candidates = [candidate for candidate in candidates if candidate[0] == socket.AF_INET]
        family, _, _, _, address = ipv4_candidates[0] if ipv4_candidates else candidates[0]
        self._family = family
        self._address = address

        self.is_loopback = is_loopback(str(self._address[0]))
        if not (self.is_loopback or self.api_keys or allow_no_key):
            raise TightfitError(
                f"On {self.host}, other machines could use this server. Give it a key with --api-key or "
                "TIGHTFIT_API_KEY, or say --no-api-key."
            )

    def bind(self) -> socket.socket:
        """Returns a socket that is bound but does not listen yet.

        A port that is in use is thus reported before the model loads, and no client is kept waiting while it loads.
        """
        server_socket = socket.socket(self._family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        try:
            server_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            server_socket.bind(self._address)
        except OSError as error:
            server_socket.close()
            raise TightfitError(
                f"Cannot listen on {self.host}, port {self.port}: {error.strerror}. Try another --host or --port."
            ) from error
        return server_socket

    def url(self, server_socket: socket.socket) -> str:
        """Returns the server's URL. The port comes from the socket, since `--port 0` lets the system choose it."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        port = server_socket.getsockname()[1]
        return f"http://{host}:{port}"


def is_loopback(host: str) -> bool:
    """Returns whether an address or a host name always means this machine."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost" or host.endswith(".localhost")


def _normalize_origin(text: str) -> str:
    """Returns an origin as a browser sends it: in lower case, and without the scheme's default port."""
    text = text.strip().lower()
    if text == "*":
        return text
    match = _ORIGIN.fullmatch(text)
    if not match:
        raise TightfitError(f"--allow-origin takes an origin such as https://app.example.com, or *, not {text!r:.80}.")
    site, port = match.groups("")
    scheme = site.partition(":")[0]
    return site if port == _DEFAULT_PORTS.get(scheme) else site + port
