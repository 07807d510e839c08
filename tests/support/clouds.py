"""Mocks of buckets, web servers and the servers that give credentials, all on loopback."""

import datetime
import hashlib
import http.server
import json
import threading
import time
from contextlib import ExitStack, suppress
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import forebay as fb
from support import data

DATE = "Wed, 21 Oct 2015 07:28:00 GMT"


def lines(count, first=0, width=0):
    rows = ({"id": id, "text": "x" * width} for id in range(first, first + count))
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def read_ids(url):
    with fb.Loader(fb.read_jsonl(url).batch(64), threads=1) as loader:
        return data.ids(loader)


def tag(content):
    return hashlib.sha1(content).hexdigest()


def in_seconds(seconds):
    """The time that far from now, as credential servers write it."""
    moment = datetime.datetime.fromtimestamp(time.time() + seconds, datetime.UTC)
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")


def refusal(status, code):
    return status, f"<Error><Code>{code}</Code></Error>".encode()


class Request:
    def __init__(self, handler):
        url = urlsplit(handler.path)
        self.method, self.path = handler.command, unquote(url.path)
        self.query = dict(parse_qsl(url.query, keep_blank_values=True))
        self.headers = {name.lower(): value for name, value in handler.headers.items()}
        self.body = handler.rfile.read(int(self.headers.get("content-length", 0))).decode()
        self.host, self.authorization = self.headers["host"], self.headers.get("authorization", "")
        self.form = dict(parse_qsl(self.body))

    def serve(self, content, headers=()):
        """The answer with `content`, or with the range of it that was asked for."""
        headers = {"ETag": f'"{tag(content)}"', "Last-Modified": DATE} | dict(headers)
        if "range" not in self.headers:
            return 200, content, headers
        first, last = map(int, self.headers["range"].removeprefix("bytes=").split("-"))
        headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
        return 206, content[first : last + 1], headers


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections += 1
        with ExitStack() as self.tunnel, suppress(OSError):
            super().handle()

    def do_GET(self):
        request = Request(self)
        self.server.requests.append(request)
        status, body, *headers = self.server.answer(request)
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        self.send_response_only(status)
        for name, value in dict(*headers, **{"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_POST = do_PUT = do_GET

    def do_CONNECT(self):
        """As a proxy, it passes nothing on, and answers for every host itself."""
        self.send_response_only(200)
        self.end_headers()
        secure = self.server.tls.wrap_socket(self.connection.dup(), server_side=True)
        self.tunnel.enter_context(secure)
        self.rfile = self.tunnel.enter_context(secure.makefile("rb"))
        self.wfile = self.tunnel.enter_context(secure.makefile("wb"))
        self.close_connection = False


class Mock(http.server.ThreadingHTTPServer):
    """Answers each request with the status, body and perhaps headers that `answer` returns."""

    request_queue_size = 256

    def __init__(self, answer, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer, self.tls, self.requests, self.connections = answer, tls, [], 0
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


def bucket(files, request, has_name_in_path=True):
    """What a bucket that holds `files` answers, in the manner of S3, GCS or Azure."""
    is_azure = request.query.get("comp") == "list"
    if not is_azure and "list-type" not in request.query:
        key = request.path.split("/", 1 + has_name_in_path)[-1]
        return request.serve(files[key]) if key in files else refusal(404, "NoSuchKey")
    prefix, objects, folders = request.query.get("prefix", ""), "", set()
    for key, content in sorted(files.items()):
        if not key.startswith(prefix):
            continue
        name, slash, _ = key.removeprefix(prefix).partition("/")
        if slash and "delimiter" in request.query:
            folders.add(escape(f"{prefix}{name}/"))
        elif is_azure:
            objects += f"<Blob><Name>{escape(key)}</Name><Properties><Etag>{tag(content)}</Etag>"
            objects += f"<Last-Modified>{DATE}</Last-Modified>"
            objects += f"<Content-Length>{len(content)}</Content-Length></Properties></Blob>"
        else:
            objects += f"<Contents><Key>{escape(key)}</Key><Size>{len(content)}</Size>"
            objects += f'<ETag>"{tag(content)}"</ETag>'
            objects += "<LastModified>2015-10-21T07:28:00.000Z</LastModified></Contents>"
    if is_azure:
        objects += "".join(f"<BlobPrefix><Name>{own}</Name></BlobPrefix>" for own in folders)
        return 200, f"<Results><Blobs>{objects}</Blobs><NextMarker/></Results>".encode()
    objects += "".join(f"<CommonPrefixes><Prefix>{f}</Prefix></CommonPrefixes>" for f in folders)
    return 200, f"<ListBucketResult>{objects}</ListBucketResult>".encode()
