"""Planted bottlenecks. Workers import `slow` with `--allow-python support.bottlenecks`."""

import contextlib
import http.server
import select
import socket
import socketserver
import threading
import time


def slow(record):
    time.sleep(0.004)
    return record


@contextlib.contextmanager
def serving(server):
    """Run a loopback server, and yield its address."""
    with server:
        server.daemon_threads = True
        server.socket.listen(256)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def slow_store(data):
    """A web server that has `data` at every path, and answers 50 reads a second."""
    one_at_a_time = threading.Lock()

    class Store(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            start, end = self.headers.get("Range", "bytes=0-")[6:].split("-")
            start, end = int(start), min(int(end or len(data)) + 1, len(data))
            self.send_response(206 if "Range" in self.headers else 200)
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{len(data)}")
            self.send_header("Content-Length", end - start)
            self.send_header("ETag", '"1"')
            self.end_headers()
            return data[start:end]

        def do_GET(self):
            with one_at_a_time:
                time.sleep(0.02)
            with contextlib.suppress(ConnectionError):  # reads are cancelled
                self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    return serving(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Store))


def slow_link(port, bytes_per_second=3e6):
    """A slow relay to a loopback port."""

    class Link(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as far:
                other = {far: self.request, self.request: far}
                while data := (end := select.select(list(other), [], [])[0][-1]).recv(16_384):
                    time.sleep(len(data) / bytes_per_second)
                    other[end].sendall(data)

    return serving(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Link))
