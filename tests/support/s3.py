"""A real MinIO on loopback, and a proxy in front of it that injects faults."""

import http.client
import http.server
import json
import os
import shutil
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass

import boto3

from support.cluster import Emulator, free_port

KEYS = {"AWS_ACCESS_KEY_ID": "testkey", "AWS_SECRET_ACCESS_KEY": "testsecret123"}


class Minio(Emulator):
    def __init__(self, folder, tls=None):
        """With `tls`, which is an authority's certificate and its own with the key, it is HTTPS."""
        self.port, (user, secret) = free_port(), KEYS.values()
        settings = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": secret}
        settings |= {f"MINIO_{name}": "off" for name in ("UPDATE", "BROWSER", "CALLHOME_ENABLE")}
        # MinIO otherwise turns requests away, by a limit that depends on the free memory.
        settings |= {"MINIO_API_REQUESTS_MAX": "4096", "PATH": os.environ["PATH"]}
        address = f"127.0.0.1:{self.port}"
        self.url, self.authority = f"{'https' if tls else 'http'}://{address}", tls and str(tls[0])
        if tls:
            (certificates := folder / ".minio/certs").mkdir(parents=True)
            shutil.copy(tls[1], certificates / "public.crt")
            shutil.copy(tls[2], certificates / "private.key")
        self.client = boto3.client(
            "s3",
            endpoint_url=self.url,
            verify=self.authority,
            region_name="us-east-1",
            aws_access_key_id=user,
            aws_secret_access_key=secret,
        )
        with open(folder / "minio.log", "wb") as log:
            command = ["minio", "server", "--address", address, folder / "data"]
            env = settings | {"HOME": str(folder)}
            self.process = subprocess.Popen(command, env=env, stdout=log, stderr=log)

    def is_ready(self):
        link = http.client.HTTPConnection("127.0.0.1", self.port)
        if self.authority:
            context = ssl.create_default_context(cafile=self.authority)
            link = http.client.HTTPSConnection("127.0.0.1", self.port, context=context)
        with suppress(OSError), closing(link):
            link.request("GET", "/minio/health/cluster")
            return link.getresponse().status == 200

    def upload(self, bucket, folder, prefix=""):
        """Copies the files under `folder`, and returns their total size."""
        files = [path for path in folder.rglob("*") if path.is_file()]

        def put(path):
            key = prefix + path.relative_to(folder).as_posix()
            self.client.put_object(Bucket=bucket, Key=key, Body=path.read_bytes())

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(put, files))
        return sum(path.stat().st_size for path in files)

    def publish(self, bucket, *actions):
        """Lets anyone list and read a bucket, and do these other `actions`."""
        statement = {
            "Effect": "Allow",
            "Principal": {"AWS": ["*"]},
            "Action": ["s3:GetObject", "s3:ListBucket", *actions],
            "Resource": [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"],
        }
        policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
        self.client.put_bucket_policy(Bucket=bucket, Policy=policy)


@dataclass
class Request:
    """A request that the proxy has seen. A rule changes its fate by setting the last four."""

    method: str
    path: str
    signed: bool
    range: tuple[int, int] | None
    in_flight: int
    sent: int = 0
    delay: float = 0
    status: int | None = None
    cut_after: int | None = None
    query: str = ""


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as link:
            self.link = link
            with suppress(OSError, http.client.HTTPException):
                super().handle()

    def do_GET(self):
        proxy, span = self.server, self.headers.get("Range")
        span = span and tuple(map(int, span.removeprefix("bytes=").split("-")))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with proxy.lock:
            signed = "Authorization" in self.headers
            request = Request(self.command, self.path, signed, span, proxy.in_flight + 1)
            proxy.rule(request)
            proxy.requests.append(request)
            proxy.in_flight += (counted := not request.status)
        try:
            proxy.closing.wait(request.delay)
            status, headers, content = self.answer(request, body)
        finally:
            with proxy.lock:
                proxy.in_flight -= counted
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        request.sent = len(content[: request.cut_after])
        self.close_connection = request.sent < len(content)
        self.wfile.write(content[: request.sent])

    do_HEAD = do_PUT = do_GET

    def answer(self, request, body):
        if request.status:
            return request.status, [("Content-Length", "0")], b""
        self.link.request(self.command, self.path + request.query, body, dict(self.headers))
        with self.link.getresponse() as answer:
            content, headers = answer.read(), dict(answer.getheaders())
        if headers.pop("Transfer-Encoding", None):
            headers["Content-Length"] = str(len(content))
        return answer.status, headers.items(), content


class Proxy(http.server.ThreadingHTTPServer):
    """Shows each request to `rule`, one at a time, before it passes the request on."""

    request_queue_size = 1024

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Handler)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_port}"
        self.lock, self.closing = threading.Lock(), threading.Event()
        self.requests, self.in_flight = [], 0
        self.rule = lambda request: None
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def take_reads(self):
        """The requests for data since the last call."""
        with self.lock:
            requests, self.requests = self.requests, []
        return [request for request in requests if request.range]
