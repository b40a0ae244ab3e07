"""A Hub on loopback: its API, and `/resolve/` with redirects to signed links on a second server, as to a CDN."""

import contextlib
import functools
import hashlib
import json
import math
import os
import random
import socket
import struct
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

FAULTS = ("429", "503", "reset", "stall", "short", "wrong range", "200")
TOKEN = "hf_secret"
_CHUNK = 1 << 16
_SHARDS = (".safetensors", ".gguf")


class Call(NamedTuple):
    time: float
    at_hub: bool
    path: str
    authorization: str | None


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """Clients hang up all the time."""


class Hub:
    """Serves org/tiny to all, and org/private and org/gated to `TOKEN`. Its attributes may be changed at any time."""

    def __init__(self, folder, home):
        self.commits, self.branches = {}, {}
        self.push(folder)
        self.redirects = self.ranges = True
        self.lfs = False  # whether shards are listed and tagged by their SHA-256, as the real Hub's are
        self.delay = 0.0
        self.rate = None  # bytes a second, over all connections
        self.hold_after = None  # bytes sent, after which nothing more is until this is changed
        self.senders = self.most_senders = 0
        self.faulty_hub = True  # or else only the CDN has faults
        self.link_seconds = 3600.0
        self.limit = None  # of calls to /resolve/, after which all are refused for a second
        self._calls_since_pause, self._pause_end = 0, 0.0
        self.fault_rate, self.faults, self.stall_seconds = 0.0, FAULTS, 2.0
        self.retry_after, self.stalled = 0, None  # the second is the end of a path
        self.calls, self.injected, self.sent, self.last_sent = [], [], 0, 0.0
        self.lock, self.random, self._link_free = threading.Lock(), random.Random(0), 0.0
        self._ports = [0, 0]
        self.listen()
        self.address = f"http://127.0.0.1:{self._ports[0]}"
        self.cdn = f"http://localhost:{self._ports[1]}"  # by another host name, as the real one has
        self.home = Path(home)
        self.env = {"PATH": os.environ["PATH"], "HF_ENDPOINT": self.address, "HF_HOME": str(home)}
        self.env["HF_HUB_DISABLE_TELEMETRY"] = "1"

    def is_over_limit(self):
        """Counts a call. The limit is one of calls and not of their rate, so that a slow machine reaches it too."""
        with self.lock:
            if time.monotonic() < self._pause_end:
                return True
            self._calls_since_pause += 1
            if self._calls_since_pause <= self.limit:
                return False
            self._calls_since_pause, self._pause_end = 0, time.monotonic() + 1
            return True

    def listen(self):
        """Starts the servers. After `close`, they come back at the same addresses."""
        self._servers = [Server(("127.0.0.1", port), Routes) for port in self._ports]
        self._ports = [server.server_port for server in self._servers]
        for server in self._servers:
            server.hub, server.at_hub = self, server is self._servers[0]
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, folder, branch="main"):
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        self.commits[commit] = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
        self.branches[branch] = commit
        return commit

    def close(self):
        while self._servers:
            server = self._servers.pop()
            server.shutdown()
            server.server_close()

    def resolves(self):
        """The shard of each call to /resolve/."""
        return [call.path for call in self.calls if "/resolve/" in call.path and call.path.endswith(_SHARDS)]

    @contextlib.contextmanager
    def sending(self):
        with self.lock:
            self.senders += 1
            self.most_senders = max(self.most_senders, self.senders)
        try:
            yield
        finally:
            with self.lock:
                self.senders -= 1

    def etag(self, path):
        return sha256(path) if self.lfs and path.suffix in _SHARDS else tag(path)

    def oid(self, path):
        if self.etag(path) == tag(path):
            return tag(path)
        pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha256(path)}\nsize {path.stat().st_size}\n"
        return hashlib.sha1(f"blob {len(pointer)}\0{pointer}".encode()).hexdigest()

    def pace(self, size):
        while self._servers and self.sent >= (self.hold_after or math.inf):
            time.sleep(0.01)
        with self.lock:
            now = time.monotonic()
            self._link_free = max(self._link_free, now - 0.005) + size / self.rate if self.rate else now
            self.sent, self.last_sent = self.sent + size, self._link_free
            wait = self._link_free - now
        time.sleep(max(0, wait))


class Routes(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        hub, (path, _, query) = self.server.hub, self.path.partition("?")
        with hub.lock:
            hub.calls.append(Call(time.monotonic(), self.server.at_hub, path, self.headers["Authorization"]))
            fault = hub.random.choice(hub.faults) if hub.random.random() < hub.fault_rate else None
            fault = fault if hub.faulty_hub or not self.server.at_hub else None
            hub.injected += [fault] * bool(fault)
        time.sleep(hub.delay)
        if self.server not in hub._servers:  # a connection that outlived its server
            return self.hang_up()
        if fault in ("429", "503"):
            return self.reply(int(fault), {"Retry-After": hub.retry_after})
        if fault in ("reset", "stall"):
            time.sleep(hub.stall_seconds * (fault == "stall"))
            return self.hang_up()
        if hub.stalled and path.endswith(hub.stalled):
            time.sleep(100)
        if fault == "portal":
            return self.reply(200, body=b"<html>Log in</html>")
        if self.server.at_hub:
            return self.at_hub(hub, path.strip("/").split("/"), fault)
        if time.monotonic() > float(query):
            return self.reply(403)
        commit, name = path.strip("/").split("/", 1)
        self.send_file(hub, hub.commits[commit][unquote(name)], {}, fault)

    do_HEAD = do_GET

    def at_hub(self, hub, parts, fault):
        api = parts[0] == "api"
        _, repo, route, revision, *name = [*parts[2 * api :], *["revision", "main"] * (api and len(parts) == 4)]
        known = self.headers["Authorization"] == f"Bearer {TOKEN}"
        if repo not in ("tiny", "gated") and not (repo == "private" and known):
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        commit = hub.branches.get(unquote(revision), revision)
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        files, name = hub.commits[commit], unquote("/".join(name))
        if route == "tree":
            sizes = {name: path.stat().st_size for name, path in files.items()}
            listing = [{"type": "file", "path": n, "size": size, "oid": hub.oid(files[n])} for n, size in sizes.items()]
            return self.reply(200, body=json.dumps(listing).encode())
        if api:
            return self.reply(200, body=json.dumps({"id": f"org/{repo}", "sha": commit}).encode())
        if repo == "gated" and not known:
            return self.reply(403, {"X-Error-Code": "GatedRepo"})
        if hub.limit and hub.is_over_limit():
            hub.injected.append("limit")
            return self.reply(429, {"Retry-After": 1})
        headers = {"ETag": hub.etag(files[name]), "X-Repo-Commit": commit}
        if not (hub.redirects and name.endswith(_SHARDS)):
            return self.send_file(hub, files[name], headers, fault if name.endswith(_SHARDS) else None)
        if "xet-fileinfo" in self.headers.get("Accept", ""):  # a description of the file, and no link
            return self.reply(200, {**headers, "X-Linked-Size": files[name].stat().st_size})
        link = f"{hub.cdn}/{commit}/{name}?{time.monotonic() + hub.link_seconds}"
        linked = {"X-Linked-Etag": headers["ETag"], "X-Linked-Size": files[name].stat().st_size}
        self.reply(302, {**headers, **linked, "Location": link})

    def send_file(self, hub, path, headers, fault):
        size = path.stat().st_size
        status, start, stop = 200, 0, size
        if self.headers["Range"] and hub.ranges and fault != "200":
            first, last = self.headers["Range"].removeprefix("bytes=").split("-")
            status, start, stop = 206, int(first), min(int(last or size) + 1, size)
            if fault == "wrong range":
                start, stop = (0, stop - start) if start else (1, stop)
            headers = {**headers, "Content-Range": f"bytes {start}-{stop - 1}/{size}"}
        self.reply(status, {**headers, "Content-Length": stop - start})
        stop = (start + stop) // 2 if fault == "short" else stop
        with path.open("rb") as file, hub.sending():
            for offset in range(start, stop if self.command == "GET" else 0, _CHUNK):
                hub.pace(count := min(_CHUNK, stop - offset))
                self.connection.sendfile(file, offset, count)
        self.close_connection = fault == "short"

    def reply(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def hang_up(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True

    def log_message(self, *_):
        pass


def tag(path):
    return hashlib.sha1(bytes(path.resolve())).hexdigest()


@functools.cache
def sha256(path):
    """Of the file as it first was, so that a test can damage what is served."""
    return hashlib.sha256(path.read_bytes()).hexdigest()


def disk_usage(folder):
    """By the larger of each file's length and its blocks. What has gone by the end of the count is left out."""
    sizes = {}
    for root, folders, files in os.walk(folder):
        for path in (os.path.join(root, name) for name in folders + files):
            with contextlib.suppress(FileNotFoundError):
                found = os.lstat(path)
                sizes[path] = max(found.st_size, 512 * found.st_blocks)
    return sum(size for path, size in sizes.items() if os.path.lexists(path))


@contextlib.contextmanager
def watching(folder, period=0.005):
    """Gives a list that fills with the folder's sizes."""
    sizes, done = [], threading.Event()

    def watch():
        while not done.wait(period):
            sizes.append(disk_usage(folder))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield sizes
    finally:
        done.set()
        thread.join()
        sizes.append(disk_usage(folder))
