"""A Hugging Face Hub and its CDN on loopback, after the hub's documented HTTP API."""

import hashlib
import http.server
import json
import math
import re
import secrets
import threading
import time
from dataclasses import dataclass, field
from urllib.parse import parse_qs, quote, unquote, urlencode, urlsplit

API = re.compile(r"/api/(models|datasets)/([^/]+/[^/]+)/(revision|tree)/([^/]+)(?:/(.+))?")
RESOLVE = re.compile(r"/(?:(datasets)/)?([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")
CACHE = re.compile(r"/api/(resolve-cache)/(models|datasets)/([^/]+/[^/]+)/([^/]+)/(.+)")


def git_hash(body):
    return hashlib.sha1(b"blob %d\0" % len(body) + body).hexdigest()


@dataclass
class Repository:
    # "cdn" as for large files, "relative" as for small ones, or "direct" as some mirrors do.
    serving: str = "cdn"
    # "public", "gated" or "private".
    access: str = "public"
    commits: dict = field(default_factory=dict)
    refs: dict = field(default_factory=dict)

    def commit(self, files, ref="main"):
        """Adds or replaces files on a branch, and returns the new commit."""
        commit = secrets.token_hex(20)
        self.commits[commit] = self.commits.get(self.refs.get(ref), {}) | files
        self.refs[ref] = commit
        return commit


@dataclass
class Request:
    # "revision", "tree", "resolve", "resolve-cache" or "cdn".
    kind: str
    path: str
    authorization: str | None
    status: int = 0


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url = urlsplit(self.path)
        self.query = {name: values[0] for name, values in parse_qs(url.query).items()}
        self.noted = Request("unknown", url.path, self.headers["Authorization"])
        self.server.requests.append(self.noted)
        self.extra_headers = {}
        if event := self.server.events.pop(len(self.server.requests), None):
            event()
        self.server.answer(self, url.path)

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body=b"", headers=None):
        self.noted.status = status
        self.send_response(status)
        for name, value in (self.extra_headers | (headers or {})).items():
            self.send_header(name, value)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def reply_json(self, value, headers=None, status=200):
        headers = {"Content-Type": "application/json"} | (headers or {})
        self.reply(status, json.dumps(value).encode(), headers)

    def refuse(self, status, code, message):
        headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
        self.reply_json({"error": message}, headers, status)

    def reply_range(self, body, headers=None):
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            return self.reply(200, body, headers)
        first, last = int(asked[1]), min(int(asked[2] or len(body)), len(body) - 1)
        span = {"Content-Range": f"bytes {first}-{last}/{len(body)}"}
        return self.reply(206, body[first : last + 1], span | (headers or {}))

    def log_message(self, *arguments):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        # By the number of a request, from 1: what happens just before it is answered.
        self.events = {}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, *arguments):
        """A loader that is closed hangs up on its requests."""


class Cdn(Server):
    def __init__(self):
        super().__init__()
        self.signed, self.is_blocked = {}, False

    def sign(self, body):
        signature = f"signed{secrets.token_hex(8)}"
        self.signed[signature] = body
        query = urlencode({"Expires": int(time.time()) + 3600, "Signature": signature})
        return f"{self.url}/{git_hash(body)}?{query}"

    def expire(self):
        self.signed = {}

    def answer(self, handler, path):
        handler.noted.kind = "cdn"
        body = self.signed.get(handler.query.get("Signature"))
        if body is None or self.is_blocked:
            return handler.reply(403, b"<Error><Code>AccessDenied</Code></Error>")
        return handler.reply_range(body)


class Hub(Server):
    TOKEN = "hf_member0123456789"
    # A valid token, which has been granted nothing.
    STRANGER = "hf_stranger0123456789"

    def __init__(self):
        super().__init__()
        self.cdn = Cdn()
        self.repositories, self.renamed = {}, {}
        self.page_size = 1000
        # What the links to further pages begin with.
        self.pages_at = self.url
        self.limits = {}

    def __exit__(self, *exception):
        self.cdn.__exit__()
        super().__exit__()

    def create(self, name, files, **options):
        """Makes `datasets/OWNER/NAME` or `models/OWNER/NAME`, with one commit on main."""
        repository = self.repositories[name] = Repository(**options)
        repository.commit(files)
        return repository

    def limit(self, quota, seconds, header="RateLimit"):
        """Refuses the next request for "api" or "resolvers", and all for `seconds` after it."""
        self.limits[quota] = {"seconds": seconds, "header": header}

    def seen(self, kind):
        return [request for request in self.requests + self.cdn.requests if request.kind == kind]

    def answer(self, handler, url_path):
        if match := CACHE.fullmatch(url_path):
            action, kind, name, revision, path = match.groups()
        elif match := API.fullmatch(url_path) or RESOLVE.fullmatch(url_path):
            kind, name, action, revision, path = match.groups()
        else:
            return handler.refuse(404, None, "Sorry, we can't find the page you are looking for.")
        handler.noted.kind = action
        kind, revision, path = kind or "models", unquote(revision), unquote(path or "")
        is_download = action.startswith("resolve")
        if headers := self.exceeded("resolvers" if is_download else "api"):
            return handler.reply(429, headers=headers)
        if name in self.renamed:
            location = handler.path.replace(name, self.renamed[name])
            return handler.reply(307, headers={"Location": location})
        repository = self.repositories.get(f"{kind}/{name}")
        if refusal := self.refusal(repository, handler.noted.authorization, is_download):
            return handler.refuse(*refusal)
        commit = repository.refs.get(revision, revision)
        if commit not in repository.commits:
            return handler.refuse(404, "RevisionNotFound", f"Invalid rev id: {revision}")
        handler.extra_headers = {"X-Repo-Commit": commit}
        files = repository.commits[commit]
        if action == "revision":
            return handler.reply_json({"id": name, "sha": commit})
        if action == "tree":
            return self.list_tree(handler, url_path, repository, files, path)
        if path not in files:
            return handler.refuse(404, "EntryNotFound", "Entry not found")
        body = files[path]
        if repository.serving == "cdn":
            linked = {"X-Linked-Etag": f'"{hashlib.sha256(body).hexdigest()}"'}
            linked |= {"X-Linked-Size": len(body), "Location": self.cdn.sign(body)}
            return handler.reply(302, headers=linked)
        if repository.serving == "relative" and action == "resolve":
            location = f"/api/resolve-cache/{kind}/{name}/{commit}/{quote(path, safe='')}"
            return handler.reply(307, headers={"Location": location})
        return handler.reply_range(body, {"ETag": f'"{git_hash(body)}"'})

    def exceeded(self, quota):
        """The headers of a 429, while the quota is used up."""
        if not (limit := self.limits.get(quota)):
            return None
        now = time.monotonic()
        left = math.ceil(limit.setdefault("until", now + limit["seconds"]) - now)
        if left <= 0:
            return None
        if limit["header"] == "Retry-After":
            return {"Retry-After": left}
        policy = f'"fixed window";"{quota}";q=3000;w=300'
        return {"RateLimit": f'"{quota}";r=0;t={left}', "RateLimit-Policy": policy}

    def refusal(self, repository, authorization, is_download):
        if authorization not in (None, f"Bearer {self.TOKEN}", f"Bearer {self.STRANGER}"):
            return 401, None, "Invalid credentials in Authorization header"
        is_member = authorization == f"Bearer {self.TOKEN}"
        if repository is None or (repository.access == "private" and not is_member):
            if authorization:
                return 404, "RepoNotFound", "Repository not found"
            return 401, None, "Invalid username or password."
        if repository.access == "gated" and is_download and not is_member:
            return 403 if authorization else 401, "GatedRepo", "Access is restricted."
        return None

    def list_tree(self, handler, url_path, repository, files, folder):
        prefix = f"{folder}/" if folder else ""
        is_recursive = handler.query.get("recursive", "").lower() == "true"
        entries = {}
        for path in sorted(path for path in files if path.startswith(prefix)):
            names = path.removeprefix(prefix).split("/")
            for depth in range(1, len(names) + 1 if is_recursive else 2):
                own = prefix + "/".join(names[:depth])
                entries[own] = describe(own, files.get(own), repository.serving == "cdn")
        if folder and not entries:
            return handler.refuse(404, "EntryNotFound", "The folder does not exist")
        start = int(handler.query.get("cursor", 0))
        end, headers = start + self.page_size, {}
        if end < len(entries):
            query = urlencode(handler.query | {"cursor": end})
            headers["Link"] = f'<{self.pages_at}{url_path}?{query}>; rel="next"'
        return handler.reply_json(list(entries.values())[start:end], headers)


def describe(path, body, is_large):
    if body is None:
        return {"type": "directory", "oid": git_hash(path.encode()), "size": 0, "path": path}
    entry = {"type": "file", "oid": git_hash(body), "size": len(body), "path": path}
    if is_large:
        content = hashlib.sha256(body).hexdigest()
        entry["oid"] = git_hash(content.encode())
        entry["lfs"] = {"oid": content, "size": len(body), "pointerSize": 134}
    return entry
