"""A Hugging Face hub on the loopback interface, with one model. Large files redirect to a second origin."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

MODEL = "owner/model"
PAGE_FILES = 4


def is_large(path):
    return path.endswith(".safetensors")


def checksum(path, contents):
    if is_large(path):
        return hashlib.sha256(contents).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(contents) + contents).hexdigest()


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions, self.commits = {}, {}
        self.downloads = []  # (path, first byte)
        self.storage_tokens = []
        self.required_token = self.status = None
        self.honours_ranges = True
        self.edit_entry = lambda entry: entry
        self.edit_large_body = lambda body: body  # a shorter body is a dropped connection
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, files, revision="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        self.revisions.update({revision: commit, commit: commit})
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": length or len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        hub, address = self.server, urlsplit(self.path)
        token = self.headers["Authorization"]
        match address.path.split("/")[1:]:
            case _ if hub.status:
                self.reply(hub.status, b"trouble")
            case ["storage", commit, *path]:
                hub.storage_tokens.append(token)
                self.send_file(commit, unquote("/".join(path)))
            case _ if hub.required_token and token != f"Bearer {hub.required_token}":
                self.reply(401)
            case ["api", "models", "owner", "model", "revision", name] if unquote(name) in hub.revisions:
                self.reply(200, json.dumps({"sha": hub.revisions[unquote(name)]}).encode())
            case ["api", "models", "owner", "model", "tree", commit]:
                self.send_page(commit, int(parse_qs(address.query).get("cursor", [0])[0]))
            case ["owner", "model", "resolve", commit, *path] if is_large(path[-1]):
                self.reply(
                    302, b"moved", Location=f"http://localhost:{hub.server_port}/storage/{commit}/{'/'.join(path)}"
                )
            case ["owner", "model", "resolve", commit, *path]:
                self.send_file(commit, unquote("/".join(path)))
            case _:
                self.reply(404)

    def send_page(self, commit, start):
        files, entries = self.server.commits[commit], []
        for path, contents in list(files.items())[start : start + PAGE_FILES]:
            stored = {"oid": checksum(path, contents), "size": len(contents)}
            stored = {"oid": "0" * 40, "size": len(contents), "lfs": stored} if is_large(path) else stored
            entries.append(self.server.edit_entry({"type": "file", "path": path, **stored}))
        link = f'<{self.server.url}{urlsplit(self.path).path}?recursive=true&cursor={start + PAGE_FILES}>; rel="next"'
        self.reply(200, json.dumps(entries).encode(), **({"Link": link} if start + PAGE_FILES < len(files) else {}))

    def send_file(self, commit, path):
        hub = self.server
        contents = hub.commits[commit][path]
        start = int(self.headers["Range"][6:-1]) if self.headers["Range"] and hub.honours_ranges else 0
        hub.downloads.append((path, start))
        body = hub.edit_large_body(contents[start:]) if is_large(path) else contents[start:]
        headers = {"Content_Range": f"bytes {start}-{len(contents) - 1}/{len(contents)}"} if start else {}
        self.reply(206 if start else 200, body, max(len(body), len(contents) - start), **headers)
