"""A Hugging Face Hub on a local port, whose repositories are folders. The real clients talk to it."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

from huggingface_hub import HfApi, constants

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = unquote(urlparse(self.path).path).strip("/").split("/")
        is_api = parts[0] == "api"
        if is_api:
            parts = parts[2:]
        folder = self.server.root / parts[1]
        inner = folder.joinpath(*parts[4:])
        if not inner.exists():
            self.reply(404, b"", "EntryNotFound" if folder.exists() else "RepoNotFound")
        elif not is_api:
            if self.command == "GET":
                self.server.downloads.append("/".join(parts[4:]))
            self.reply(200, inner.read_bytes())
        else:
            names = [str(path.relative_to(folder)) for path in inner.rglob("*") if path.is_file()]
            body = {"id": "/".join(parts[:2]), "sha": COMMIT, "siblings": [{"rfilename": name} for name in names]}
            if parts[2:3] == ["tree"]:
                body = [{"type": "file", "path": x, "size": (folder / x).stat().st_size, "oid": x} for x in names]
            self.reply(200, json.dumps(body).encode())

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body, error=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextmanager
def mock_hub(root, cache, monkeypatch):
    """Serves each folder in `root` as "owner/FOLDER". The server's `downloads` lists the files that were fetched."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root = root
        server.downloads = []
        url = f"http://127.0.0.1:{server.server_port}"
        # A client has its own copy of the address. One that is made meanwhile needs the real one afterwards.
        real_url = constants.ENDPOINT
        endpoint = property(lambda client: url, lambda client, _: vars(client).update(endpoint=real_url))
        monkeypatch.setattr(HfApi, "endpoint", endpoint, raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
