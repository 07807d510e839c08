"""An HTTP/2 proxy that has lost its backend, and answers every request with an error page."""

import contextlib
import socketserver
import threading

import h2.config
import h2.connection
import h2.events
import h2.exceptions


class Handler(socketserver.BaseRequestHandler):
    def handle(self):
        link = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        link.initiate_connection()
        headers = [(":status", str(self.server.status)), ("content-type", "text/html")]
        with contextlib.suppress(OSError, h2.exceptions.H2Error):
            while data := self.request.recv(65536):
                for event in link.receive_data(data):
                    if isinstance(event, h2.events.RequestReceived):
                        link.send_headers(event.stream_id, headers)
                        link.send_data(event.stream_id, b"<html>no route</html>", end_stream=True)
                self.request.sendall(link.data_to_send())


class FailingProxy(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, status):
        super().__init__(("127.0.0.1", 0), Handler)
        self.status, self.address = status, f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
