"""As much of the Hugging Face hub as jinfer uses, on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "Owner/Model"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.requests = []  # the path of every request
        self.transfers = []  # the name and first byte of every download
        self.token = None  # with a token, the repository is gated
        self.cuts = []  # the coming transfers break after so many bytes
        self.honours_range = True
        self.damages = False
        self.answer = None  # a status and body for every request
        self.busy = set()  # the numbers of the requests, from 1, that get a 503
        self.halfway = threading.Event()
        self.go_on = threading.Event()
        self.go_on.set()

    @property
    def commit(self):
        return hashlib.sha1(repr(self.files).encode()).hexdigest()

    def publish(self, folder):
        self.files |= {path.name: path.read_bytes() for path in folder.iterdir()}

    def handle_error(self, request, address):
        """Clients are interrupted on purpose."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        prefix = f"/{REPO}/resolve/{hub.commit}/"
        if len(hub.requests) in hub.busy:
            self.reply(503)
        elif hub.answer:
            self.reply(*hub.answer)
        elif path.lower() == f"/api/models/{REPO}".lower():
            siblings = [{"rfilename": name} for name in hub.files]
            self.reply(200, json.dumps({"id": REPO, "sha": hub.commit, "siblings": siblings}).encode())
        elif path.startswith("/storage/"):
            self.transfer(path.removeprefix("/storage/"))
        elif not path.startswith(prefix):
            self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(403, headers={"X-Error-Code": "GatedRepo"})
        else:
            self.describe(path.removeprefix(prefix))

    do_HEAD = do_GET

    def describe(self, name):
        """As on the hub, large files redirect to storage and carry a SHA-256, and the others have Git's hash."""
        data = self.server.files[name]
        if name.endswith((".gguf", ".safetensors")):
            linked = {"X-Linked-Etag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Linked-Size": len(data)}
            self.reply(302, headers=linked | {"Location": f"/storage/{name}"})
        elif self.command == "HEAD":
            self.reply(200, data, {"ETag": f'"{hashlib.sha1(data).hexdigest()}"'})
        else:
            self.transfer(name)

    def transfer(self, name):
        hub = self.server
        start = 0
        headers = {}
        data = hub.files[name][::-1] if hub.damages else hub.files[name]
        if self.headers["Range"] and hub.honours_range:
            start = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
            headers = {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"}
        hub.transfers.append((name, start))
        self.reply(206 if start else 200, headers=headers | {"Content-Length": len(data) - start})
        body = data[start:][: hub.cuts.pop(0) if hub.cuts else None]
        self.wfile.write(body[: len(body) // 2])
        hub.halfway.set()
        hub.go_on.wait()
        self.wfile.write(body[len(body) // 2 :])

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        """Tests check that stderr stays quiet."""
