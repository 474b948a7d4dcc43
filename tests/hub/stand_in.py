"""A stand-in for the hub, on a loopback port: as much of its HTTP interface as listing and downloading take."""

import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_LISTING = re.compile(r"/api/models/(?P<repository>[^/]+/[^/]+)/revision/(?P<revision>[^/]+)")
_FILE = re.compile(r"/(?P<repository>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")


@dataclass
class Repository:
    commits: dict = field(default_factory=dict)
    """Each commit's files, from path to bytes."""
    refs: dict = field(default_factory=dict)
    token: str | None = None
    is_gated: bool = False
    """A gated repository lists its files without the token, and a private one does not."""


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def reset(self):
        self.repositories = {}
        self.requests = []
        self.downloads = []
        """The file and the first byte of each transfer."""
        self.outage = None
        """How every request fails: "hang up", "silence" or a status."""
        self.cuts = {}
        """From a file to the number of bytes after which its next transfer breaks."""
        self.after_download = lambda file: None

    def commit(self, name, files, ref="main"):
        """Makes `files` all that the ref has, and returns the commit's hash."""
        repository = self.repositories.setdefault(name, Repository())
        commit = hashlib.sha1(f"{name} {len(repository.commits)}".encode()).hexdigest()
        repository.commits[commit], repository.refs[ref] = files, commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        if hub.outage == "silence":
            self.rfile.read()  # until the client gives up
        elif isinstance(hub.outage, int):
            self._start(hub.outage)
        elif not hub.outage:
            found = _LISTING.fullmatch(path) or _FILE.fullmatch(path)
            self._answer(**{key: unquote(part) for key, part in (found.groupdict() if found else {}).items()})

    def _answer(self, repository=None, revision=None, file=None):
        found = self.server.repositories.get(repository)
        is_allowed = found and (not found.token or self.headers["Authorization"] == f"Bearer {found.token}")
        if not is_allowed and not (found and found.is_gated):
            self._start(HTTPStatus.UNAUTHORIZED, {"X-Error-Code": "RepoNotFound"})
        elif (commit := found.refs.get(revision, revision)) not in found.commits:
            self._start(HTTPStatus.NOT_FOUND, {"X-Error-Code": "RevisionNotFound"})
        elif file is None:
            siblings = [{"rfilename": path} for path in found.commits[commit]]
            body = json.dumps({"id": repository, "sha": commit, "siblings": siblings}).encode()
            self._start(HTTPStatus.OK, {"Content-Length": len(body)})
            self.wfile.write(body)
        elif not is_allowed:
            self._start(HTTPStatus.UNAUTHORIZED, {"X-Error-Code": "GatedRepo"})
        elif file not in found.commits[commit]:
            self._start(HTTPStatus.NOT_FOUND, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        else:
            self._send_file(file, found.commits[commit][file], commit)

    def _send_file(self, file, content, commit):
        start = int(self.headers.get("Range", "0").removeprefix("bytes=").removesuffix("-"))
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        headers["Content-Length"] = len(content) - start
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        self._start(HTTPStatus.PARTIAL_CONTENT if start else HTTPStatus.OK, headers)
        if self.command == "GET":
            self.server.downloads.append((file, start))
            self.server.after_download(file)
            self.wfile.write(content[start : self.server.cuts.pop(file, None)])

    def _start(self, status, headers=None):
        self.send_response(status)
        for key, value in (headers or {}).items():
            self.send_header(key, str(value))
        self.end_headers()
