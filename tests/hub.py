"""A Hugging Face Hub on loopback, with commits, private repositories and busy spells."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

ABOUT = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)(?:/(.+))?)?")
FILE = re.compile(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


class Hub(ThreadingHTTPServer):
    """With a `token`, every repository is private. `is_busy(path)` says what gets a 429."""

    def __init__(self, token):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.token = token
        self.heads = {}
        self.commits = {}
        self.downloads = []  # The name of each file that was sent.
        self.is_busy = lambda path: False

    def push(self, name, folder):
        files = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
        commit = hashlib.sha1(f"{name} {len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = files
        self.heads[name] = commit
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._send_headers()

    def do_GET(self):
        self.wfile.write(self._send_headers())

    def log_message(self, *_):
        pass

    def _send_headers(self):
        status, headers, body = self._answer(unquote(urlsplit(self.path).path))
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def _answer(self, path):
        hub = self.server
        if hub.is_busy(path):
            return 429, {"Retry-After": 0}, b""
        match = ABOUT.fullmatch(path) or FILE.fullmatch(path)
        is_admitted = not hub.token or self.headers["Authorization"] == f"Bearer {hub.token}"
        if not (match and is_admitted and match[1] in hub.heads):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        name, kind, revision, file = match.groups()
        commit = hub.heads[name] if revision in (None, "main") else revision
        if commit not in hub.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = hub.commits[commit]
        if file and file not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        if kind == "resolve":
            body = files[file]
            if self.command == "GET":
                hub.downloads.append(file)
        elif kind == "tree":
            tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": n} for n in files]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode()
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}, body


@contextmanager
def local_hub(token=None):
    with Hub(token) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
