"""A TCP relay on loopback, which stands for a network that can be cut."""

import socket
import threading
from contextlib import contextmanager, suppress


class Relay:
    def __init__(self, port):
        self._target, self._links, self._is_cut = ("127.0.0.1", port), [], False
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._lock = threading.Lock()
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    @contextmanager
    def cut(self):
        """Breaks every connection, and each new one until the block ends."""
        with self._lock:
            self._is_cut = True
            _hang_up(*self._links)
        yield
        self._is_cut = False

    def close(self):
        with self._lock:
            self._is_cut = True
            for link in (self._listener, *self._links):
                _hang_up(link)
                link.close()

    def _accept(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                with self._lock:
                    if self._is_cut:
                        client.close()
                        continue
                    server = socket.create_connection(self._target)
                    self._links += [client, server]
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=_copy, args=ends, daemon=True).start()


def _copy(source, destination):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            destination.sendall(data)
    _hang_up(source, destination)


def _hang_up(*links):
    for link in links:
        with suppress(OSError):
            link.shutdown(socket.SHUT_RDWR)
