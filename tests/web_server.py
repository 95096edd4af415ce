"""A web server on loopback, which can also answer as the Hugging Face Hub does."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_notARealToken0123456789"
REPOSITORY = "org/set"


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Site(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.log = {}, []
        self.gives_ranges = self.gives_tags = True
        self.status = None
        self.commits, self.refs = {}, {}

    def commit(self, files, ref="main"):
        self.refs[ref] = name = digest(repr(sorted(files.items())).encode())
        self.commits[name] = files
        return name

    def take_downloads(self):
        log, self.log = self.log, []
        return sorted(
            {path.split("/", 6)[6] for method, path, _ in log if method == "GET" and "/resolve/" in path}
        )


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, site = unquote(urlsplit(self.path).path), self.server
        if site.status:
            self._send(site.status)
        elif path.startswith(("/api/", "/datasets/")):
            self._as_the_hub(path)
        else:
            self._send_file(site.files.get(path[1:]))

    do_HEAD = do_GET

    def _as_the_hub(self, path):
        site, given = self.server, self.headers["Authorization"]
        found = re.fullmatch(rf"(?:/api)?/datasets/{REPOSITORY}(?:/(revision|tree|resolve)/(.+))?", path)
        if not found or given != f"Bearer {TOKEN}":
            return self._send(
                401, json.dumps({"error": f"refused {given}"}).encode(), {"X-Error-Code": "RepoNotFound"}
            )
        revision, _, name = found[2].partition("/") if found[1] == "resolve" else (found[2] or "main", "", "")
        if (commit := site.refs.get(revision, revision)) not in site.commits:
            return self._send(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = site.commits[commit]
        if found[1] == "resolve":
            return self._send_file(files.get(name), {"X-Repo-Commit": commit})
        tree = [
            {"type": "file", "path": one, "size": len(data), "oid": digest(data)}
            for one, data in files.items()
        ]
        return self._send(
            200, json.dumps(tree if found[1] == "tree" else {"id": REPOSITORY, "sha": commit}).encode()
        )

    def _send_file(self, data, headers=()):
        if data is None:
            return self._send(404)
        headers = dict(headers) | ({"ETag": f'"{digest(data)}"'} if self.server.gives_tags else {})
        if self.server.gives_ranges and (
            span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        ):
            return self._send(206, data[int(span[1]) : int(span[2]) + 1], headers)
        return self._send(200, data, headers)

    def _send(self, status, body=b"", headers=()):
        self.server.log.append((self.command, unquote(self.path), len(body) * (self.command == "GET")))
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving_files():
    with Site() as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        yield site
        site.shutdown()
