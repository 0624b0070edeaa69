"""The two routes of the Hugging Face hub that kvrelay uses, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

_INFO = re.compile(r"/api/models/(?P<repo>[^/]+/[^/?]+)(?:/revision/(?P<revision>[^?]+))?(?:\?.*)?")
_FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # repo -> revision -> (commit, files)
        self.gated = set()
        self.failure_status = None
        self.requests = []
        self.downloads = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, repo, files):
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.repos.setdefault(repo, {}).update(dict.fromkeys(("main", commit), (commit, files)))
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        route = _INFO.fullmatch(self.path) or _FILE.fullmatch(self.path)
        if hub.failure_status or not route:
            return self.reply(hub.failure_status or 404)
        if route["repo"] not in hub.repos:
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        found = hub.repos[route["repo"]].get(route["revision"] or "main")
        if not found:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit, files = found
        if route.re is _INFO:
            info = {"id": route["repo"], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, json.dumps(info).encode())
        # As on the real hub, anyone may list a gated repository.
        if route["repo"] in hub.gated:
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        name = unquote(route["name"])
        if self.command == "GET":
            hub.downloads.append(name)
        etag = hashlib.sha256(files[name]).hexdigest()
        return self.reply(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{etag}"'})

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
