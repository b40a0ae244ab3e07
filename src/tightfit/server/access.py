"""Where the server listens, and whom it answers."""

import ipaddress
import re
import socket
from collections.abc import Sequence
from contextlib import suppress

from tightfit.errors import TightfitError, check_integer

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*://(?:[\w.-]+|\[[0-9a-f:]+\]))(:\d{1,5})?/?", re.ASCII)
_USUAL_PORTS = {"http": ":80", "https": ":443"}


class Access:
    def __init__(self, host: str, port: int, keys: Sequence[str], keyless: bool, origins: Sequence[str]) -> None:
        """`keyless` allows another host than loopback without a key."""
        self.host, self.port = host.strip().strip("[]"), check_integer("--port", port, 0, 65535)
        self.keys = [key.strip() for key in keys]
        self.origins = [_origin(each) for listed in origins for each in listed.split(",")]
        if not all(re.fullmatch(r"[!-~]+", key) for key in self.keys):
            raise TightfitError("The API key must be ASCII without spaces, and not empty.")
        try:
            found = socket.getaddrinfo(self.host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise TightfitError(f"--host {host!r:.80} is not an address, or a name that has one.") from error
        chosen = min(found, key=lambda each: each[0] != socket.AF_INET)
        self._family, self._address = chosen[0], chosen[4]
        self.loopback = is_loopback(str(self._address[0]))
        if not (self.loopback or self.keys or keyless):
            raise TightfitError(
                f"On {self.host}, other machines could use this server. Give it a key with --api-key or "
                "TIGHTFIT_API_KEY, or say --no-api-key."
            )

    def bind(self) -> socket.socket:
        """It does not listen yet, so that a taken port is known before the model loads, and nobody waits for that."""
        bound = socket.socket(self._family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        try:
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(self._address)
        except OSError as error:
            bound.close()
            raise TightfitError(
                f"Cannot listen on {self.host}, port {self.port}: {error.strerror}. Try another --host or --port."
            ) from error
        return bound

    def url(self, bound: socket.socket) -> str:
        return f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{bound.getsockname()[1]}"


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost" or host.endswith(".localhost")


def _origin(text: str) -> str:
    """As a browser sends it."""
    if (text := text.strip().lower()) == "*":
        return text
    if not (match := _ORIGIN.fullmatch(text)):
        raise TightfitError(f"--allow-origin takes an origin such as https://app.example.com, or *, not {text!r:.80}.")
    site, port = match.groups("")
    return site if port == _USUAL_PORTS.get(site.partition(":")[0]) else site + port
