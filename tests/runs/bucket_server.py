"""A bucket on loopback for the real gcsfs. Unlike the emulator, it checks generations and can be told to fail."""

import contextlib
import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import fsspec
import gcsfs
from etils.epath import backend

NAME = "on-loopback"


class Bucket(ThreadingHTTPServer):
    """`fault(action, key)` sees each request first. It may wait, and may return a reply: a status and a body."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.generations, self.changes = {}, {}, []
        self.fault = lambda action, key: None
        self.closing, self._numbers = threading.Event(), itertools.count(1)

    def put(self, key, content):
        self.objects[key], self.generations[key] = content, str(next(self._numbers))

    def describe(self, key):
        return {"kind": "storage#object", "name": key, "size": len(self.objects[key])} | {
            "generation": self.generations[key]
        }

    def answer(self, action, key, query, body):
        if query.get("ifGenerationMatch") not in (None, self.generations.get(key, "0")):
            return error(412)
        if action == "start":
            return 200, {}
        if action == "write":
            self.put(key, body)
            self.changes.append(key)
            return 200, self.describe(key)
        if action == "settings":
            return 200, {"name": NAME}
        if action == "list":
            rests = [name.removeprefix(key) for name in list(self.objects) if name.startswith(key)]
            folders = sorted({f"{key}{rest.partition('/')[0]}/" for rest in rests if "/" in rest})
            items = [self.describe(key + rest) for rest in rests if "/" not in rest]
            return 200, {"kind": "storage#objects", "items": items, "prefixes": folders}
        if key not in self.objects:
            return error(404)
        if action == "delete":
            del self.objects[key], self.generations[key]
            self.changes.append(key)
            return 200, {}
        return 200, self.objects[key] if action == "read" else self.describe(key)


def error(status, message="Planted"):
    return status, {"error": {"code": status, "message": message}}


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        url = urlsplit(self.path)
        query, body = dict(parse_qsl(url.query)), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        bucket, objects, key = [*url.path.partition("/b/")[2].split("/", 2), "", ""][:3]
        key, location = unquote(key), ""
        if query.get("uploadType") == "resumable":
            action, key = "start", json.loads(body)["name"]
            location = f"{self.server.url}{url.path}?name={key}"
        elif self.command == "POST":
            action, key = "write", query["name"]
        elif self.command == "DELETE":
            action = "delete"
        elif key:
            action = "read" if query.get("alt") == "media" else "describe"
        else:
            action, key = "list" if objects else "settings", query.get("prefix", "")
        reply = error(404) if bucket != NAME else self.server.fault(action, key)
        status, content = reply or self.server.answer(action, key, query, body)
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        with contextlib.suppress(ConnectionError):  # the client may have given up
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.send_header("Location", location)
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_POST = do_DELETE = serve

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(monkeypatch):
    """Meanwhile every new gcsfs client of this process has the loopback address, no token, and no wait to retry."""

    def forget_clients():
        gcsfs.GCSFileSystem.clear_instance_cache()
        type(backend.fsspec_backend)._get_filesystem.cache_clear()

    with Bucket() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon", "endpoint_url": server.url})
        monkeypatch.setattr("gcsfs.retry.random", _NoWait)
        forget_clients()
        try:
            yield server
        finally:
            forget_clients()
            server.closing.set()
            server.shutdown()


class _NoWait:
    """gcsfs waits for 2^n seconds plus this."""

    random = staticmethod(lambda: -100)
