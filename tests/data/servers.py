"""Servers on loopback: plain files, and the parts of the hub's API that datasets need."""

import hashlib
import json
import re
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

PAGE = 1000
OLD, NEW = "a" * 40, "b" * 40


class FileHandler(BaseHTTPRequestHandler):
    """server.fault(path) may give a status to answer with, "drop" or "cut"."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.server.requests.append((self.command, self.path, dict(self.headers)))
        self.fault = self.server.fault(self.path)
        self.close_connection = self.fault in ("drop", "cut")
        with suppress(ConnectionError):
            if isinstance(self.fault, int):
                self.answer(self.fault, b"no", self.server.fault_headers)
            elif self.fault != "drop":
                self.route(unquote(urlsplit(self.path).path))

    do_HEAD = do_GET

    def route(self, path):
        file = self.server.root / path.lstrip("/")
        if file.is_dir():
            links = "".join(f'<a href="{entry.name}">x</a>' for entry in sorted(file.iterdir()))
            return self.answer(200, links.encode(), {"Content-Type": "text/html"})
        self.send_file(file)

    def send_file(self, file, headers=None):
        if not file.is_file():
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound", **(headers or {})})
        size, asked = file.stat().st_size, self.headers.get("Range")
        if not asked or not self.server.has_ranges:
            return self.answer(200, file.read_bytes(), headers)
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", asked).groups()
        first, last = int(first), min(int(last or size), size - 1)
        last = min(last, first + self.server.longest_range - 1)
        if first >= size:
            return self.answer(416, b"", {"Content-Range": f"bytes */{size}"})
        with file.open("rb") as opened:
            opened.seek(first)
            content = opened.read(last + 1 - first)
        self.answer(206, content, {"Content-Range": f"bytes {first}-{last}/{size}"})

    def answer(self, status, content, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            content = content[: len(content) // 2] if self.fault == "cut" else content
            self.server.bytes_sent += len(content)
            self.wfile.write(content)


class Quotas:
    """The hub's for a free account, in fixed windows. A test may shorten the five minutes."""

    def __init__(self):
        self.limits, self.seconds = {"api": 1000, "resolvers": 5000}, 300
        self.used, self.calls, self.refusals = Counter(), Counter(), 0
        self._began, self._guard = time.monotonic(), threading.Lock()
        self._used_up_for = None

    def use_up(self, seconds):
        """As other jobs of the same account would, for this long from the next call."""
        self._used_up_for = seconds

    def charge(self, kind):
        """Whether the call is allowed, and the headers of its answer."""
        with self._guard:
            if self._used_up_for:
                self._began = time.monotonic() + self._used_up_for - self.seconds
                self.used, self._used_up_for = Counter(self.limits), None
            if time.monotonic() >= self._began + self.seconds:
                self.used, self._began = Counter(), time.monotonic()
            is_allowed = self.used[kind] < self.limits[kind]
            self.used[kind] += is_allowed
            self.calls[kind] += is_allowed
            self.refusals += not is_allowed
            left = self.limits[kind] - self.used[kind]
            reset = int(self._began + self.seconds - time.monotonic())
        return is_allowed, {
            "RateLimit": f'"{kind}";r={left};t={reset}',
            "RateLimit-Policy": f'"fixed window";"{kind}";q={self.limits[kind]};w={self.seconds}',
        }


class HubHandler(FileHandler):
    """Serves root/OWNER/NAME/COMMIT/...; server.main names the newest commit.

    Only `server.signature` opens the file host, and if `server.token` is set, only it the hub.
    """

    def route(self, path):
        server = self.server
        if path.startswith("/blobs/"):
            if parse_qs(urlsplit(self.path).query).get("Signature") != [server.signature]:
                fault = "<Code>AccessDenied</Code><Message>Request has expired</Message>"
                return self.answer(403, f"<Error>{fault}</Error>".encode())
            return self.send_file(server.root / path.removeprefix("/blobs/"))
        is_allowed, headers = server.quotas.charge(
            "api" if path.startswith("/api/") else "resolvers"
        )
        if not is_allowed:
            return self.answer(429, b"", headers)
        shape = r"(?:/api)?(?:/datasets|/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?"
        repo, action, revision, inside = re.fullmatch(shape, path).groups()
        commit = server.main if revision in (None, "main") else revision
        folder = server.root / repo / commit
        if not folder.parent.is_dir():
            return self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        if not folder.is_dir():
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        is_gated = server.token and action == "resolve" and inside != "README.md"
        if is_gated and self.headers.get("Authorization") != f"Bearer {server.token}":
            reason = f"Access to {repo} is restricted and you are not in the authorized list."
            return self.answer(403, b"", {"X-Error-Code": "GatedRepo", "X-Error-Message": reason})
        if action == "resolve":
            return self.resolve(folder / inside, commit)
        if action == "tree":
            return self.tree(folder, inside)
        self.answer(200, json.dumps({"id": repo, "sha": commit}).encode())

    def resolve(self, file, commit):
        digest = hashlib.sha256(str(file).encode()).hexdigest()
        headers = {"X-Repo-Commit": commit, "ETag": f'"{digest}"'}
        if file.suffix == ".md" or not file.is_file():
            return self.send_file(file, headers)
        # Large files are on another host, as on the real hub.
        blob = f"{quote(str(file.relative_to(self.server.root)))}?Signature={self.server.signature}"
        headers["Location"] = f"http://localhost:{self.server.server_port}/blobs/{blob}"
        self.answer(302, b"", {**headers, "X-Linked-Size": file.stat().st_size})

    def tree(self, folder, inside):
        query = parse_qs(urlsplit(self.path).query)
        if not (folder / inside).is_dir():
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        is_recursive = query.get("recursive", ["false"])[0].lower() == "true"
        paths = sorted((folder / inside).glob("**/*" if is_recursive else "*"))
        start, headers = int(query.get("cursor", [0])[0]), {}
        if start + PAGE < len(paths):
            rest = f"{urlsplit(self.path).path}?recursive={is_recursive}&cursor={start + PAGE}"
            headers["Link"] = f'<{self.server.url}{rest}>; rel="next"'
        entries = [
            {
                "type": "file" if path.is_file() else "directory",
                "path": str(path.relative_to(folder)),
                "size": path.stat().st_size if path.is_file() else 0,
                "oid": "0" * 40,
            }
            for path in paths[start : start + PAGE]
        ]
        self.answer(200, json.dumps(entries).encode(), headers)


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    block_on_close = False
    longest_range = 1 << 40

    def handle_error(self, request, client_address):
        pass  # A client that hangs up is part of several tests.


@contextmanager
def serve(root, handler=FileHandler):
    server = Server(("127.0.0.1", 0), handler)
    server.root, server.url = root, f"http://127.0.0.1:{server.server_port}"
    server.requests, server.bytes_sent, server.has_ranges = [], 0, True
    server.fault, server.fault_headers = (lambda path: None), {}
    server.quotas, server.signature, server.token = Quotas(), "first", None
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
