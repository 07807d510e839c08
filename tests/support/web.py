"""A web server on loopback that serves ranges of files, and counts and holds back reads."""

import http.server
import re
import threading
import time
from collections import Counter


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_head(200, len(self.server.files[self.path]))

    def do_GET(self):
        body = self.server.files.get(self.path)
        if body is None or "Range" not in self.headers:
            self.send_head(404 if body is None else 200, len(body or b""))
            self.wfile.write(body or b"")
            return
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        last = min(last, len(body) - 1)
        is_listing = last == 0  # which asks for one byte
        if not is_listing:
            time.sleep(self.server.delay)
            self.server.reads.append((self.path, last + 1 - first))
            if first >= self.server.gates.get(self.path, len(body)):
                self.server.held.add(self.path)
                self.server.opened.wait()
        self.send_head(206, last + 1 - first, f"bytes {first}-{last}/{len(body)}")
        self.wfile.write(body[first : last + 1])

    def send_head(self, status, length, content_range=None):
        self.send_response(status)
        self.send_header("ETag", '"1"')
        self.send_header("Content-Length", str(length))
        if content_range:
            self.send_header("Content-Range", content_range)
        self.end_headers()

    def log_message(self, *arguments):
        pass


class Store(http.server.ThreadingHTTPServer):
    """A web server that holds back each file from its gate on, until `opened` is set."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.gates, self.held, self.opened = {}, {}, set(), threading.Event()
        self.reads, self.delay = [], 0
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *exception):
        self.opened.set()
        self.shutdown()
        self.server_close()

    def add(self, name, body, gate=None):
        self.files[f"/{name}"] = body
        if gate is not None:
            self.gates[f"/{name}"] = gate
        return f"{self.url}/{name}"

    def take_bytes(self):
        """The bytes that have been read of each file since the last call."""
        reads, self.reads, totals = self.reads, [], Counter()
        for path, size in reads:
            totals[path.removeprefix("/")] += size
        return totals

    def handle_error(self, *arguments):
        """A scan that is given up hangs up on its requests."""
