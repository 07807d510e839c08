"""`load_file`."""

import http.server
import json
import os
import threading

import pytest

import forebay as fb
from support import data
from support import functions as fn
from support.data import digests, ids


@pytest.fixture
def root(tmp_path):
    """Ten files, each of which holds its number. One has a name that looks like a pattern."""
    (tmp_path / "files [1]").mkdir()
    for number in range(10):
        (tmp_path / "files [1]" / name(number)).write_text(str(number))
    return tmp_path / "files [1]"


def name(number):
    return "{a,b} *é#?.txt" if number == 3 else f"{number}.txt"


def table(folder, paths):
    rows = (json.dumps({"id": number, "path": path}) for number, path in enumerate(paths))
    (folder / "table.jsonl").write_text("\n".join(rows))
    return fb.read_jsonl(folder / "table.jsonl")


def contents(batches, field="path"):
    return [value for batch in batches for value in batch[field]]


def test_a_table_of_paths_gives_the_batches_of_an_image_folder(tmp_path, make_loader):
    lines = ["file,label"]
    for number, photo in enumerate(data.photos(6)):
        path = tmp_path / "photos" / "ab"[number // 3] / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(photo)
        lines.append(f"{path.relative_to(tmp_path / 'photos')},{number // 3}")
    (tmp_path / "labels.csv").write_text("\n".join(lines))

    def recipe(images):
        crops = images.decode_image("image").random_resized_crop("image", 32)
        return crops.normalize("image", 0.5, 0.2).select("image", "label").batch(4)

    listed = fb.read_csv(tmp_path / "labels.csv")
    loaded = recipe(listed.load_file("file", root=tmp_path / "photos", into="image"))
    expected = digests(recipe(fb.read_image_folder(tmp_path / "photos")))
    assert digests(make_loader(loaded)) == expected
    assert "on the trainer, normalize" in loaded.explain()


def test_paths_are_relative_absolute_or_urls(root, tmp_path, make_loader, monkeypatch):
    paths = [name(3), str(root / "1.txt"), (root / name(3)).as_uri(), "../files [1]/./2.txt"]
    listed = table(tmp_path, paths)
    expected = [b"3", b"1", b"3", b"2"]
    assert contents(make_loader(listed.load_file("path", root=root).batch(3))) == expected
    monkeypatch.chdir(root)
    batches = list(make_loader(listed.batch(3).load_file("path", into="bytes")))
    assert (contents(batches, "bytes"), contents(batches)) == (expected, paths)


def test_a_missing_file_is_a_bad_record(root, tmp_path, make_loader):
    os.mkfifo(root / "pipe")
    with open(root / "huge", "wb") as huge:
        huge.truncate(2 << 30)
    bad = ["gone.txt", None, "", ".", "pipe", "huge", "1.txt/x", "a\0b", "x" * 5000]
    loaded = table(tmp_path, ["0.txt", *bad, "1.txt"]).load_file("path", root=root)
    with pytest.raises(fb.DataError, match=r"load_file .*gone\.txt: there is no such") as caught:
        list(make_loader(loaded.batch(4)))
    assert (caught.value.path, caught.value.record) == (str(tmp_path / "table.jsonl"), 1)

    loader = make_loader(loaded.skip_errors().batch(4))
    assert contents(loader) == [b"0", b"1"]
    assert [error.record for error in loader.errors] == list(range(1, 10))
    assert "over the limit of 1" in str(loader.errors[5])


@pytest.mark.parametrize("has_mount_point", [False, True])
def test_a_missing_root_is_never_skipped(tmp_path, has_mount_point):
    if has_mount_point:
        (tmp_path / "unmounted").mkdir()
    loaded = table(tmp_path, ["0.txt"]).load_file("path", root=tmp_path / "unmounted")
    with pytest.raises(fb.UnavailableError, match=r"has no folder .*unmounted"):
        list(loaded.skip_errors().batch(4))


def test_files_that_nothing_uses_are_not_read(tmp_path, make_loader):
    loaded = table(tmp_path, ["gone", "table.jsonl"]).load_file("path", root=tmp_path, into="all")
    assert ids(make_loader(loaded.select("id").batch(2))) == [0, 1]
    assert "load_file: not run" in loaded.select("id").explain()
    assert ids(make_loader(loaded.filter("id = 1").batch(2))) == [1]


def test_it_fits_in_with_views_caches_and_python(root, tmp_path, cluster):
    cluster.start(2, *fn.FLAGS, env=fn.ENV)
    (root / "7.txt").write_text("long")
    loaded = table(tmp_path, map(name, range(10))).map(fn.same).load_file("path", root=root)
    for service in ("", cluster.address):
        long = loaded.filter("length(path) > 1").batch(4)
        assert ids(fb.Loader(long, service=service)) == [7]
        cached = loaded.map(fn.same).cache().shuffle().batch(4)
        assert digests(fb.Loader(cached, service=service)) == digests(loaded.shuffle().batch(4))
    (root / "2.txt").write_text("long")
    assert ids(long) == [2, 7]


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda p: p.load_file("nope"), 'no field "nope"'),
        (lambda p: p.load_file("id"), "needs one path or URL"),
        (lambda p: p.map(fn.same).load_file("id"), "needs one path or URL"),
        (lambda p: p.load_file("path").cache("kept"), "reads files whose changes.*version="),
        (lambda p: p.batch(1).map(fn.same).load_file("path"), "move it before batch"),
    ],
)
def test_mistakes_are_explained(tmp_path, build, words):
    with pytest.raises(fb.PipelineError, match=words):
        list(build(table(tmp_path, ["a"]).skip_errors()))


class Files(http.server.BaseHTTPRequestHandler):
    """Gives each file its own path. Those under /together wait until eight are asked for."""

    def do_GET(self):
        self.server.asked.append(self.path)
        _, _, target = self.path.partition("/to")
        if "/together/" in self.path:
            target = ""
            self.server.barrier.wait()
        self.send_response(302 if target else 404 if "gone" in self.path else 200)
        self.send_header("Location", target)
        self.send_header("Content-Length", str(len(self.path)))
        self.end_headers()
        self.wfile.write(self.path.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def web():
    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Files) as server:
        server.asked, server.barrier = [], threading.Barrier(8, timeout=20)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.barrier.abort()
        server.shutdown()


def test_urls_are_loaded_together(web, tmp_path):
    listed = table(tmp_path, [f"{number}" for number in range(8)])
    with fb.Loader(listed.load_file("path", root=f"{web.url}/together").batch(8), threads=1) as own:
        assert contents(own) == [f"/together/{number}".encode() for number in range(8)]


def test_a_missing_url_is_a_bad_record_that_keeps_its_signature_to_itself(web, tmp_path):
    urls = [f"{web.url}/gone?signature=secret", "ftp://host/a", f"{web.url}/to/a b"]
    with fb.Loader(table(tmp_path, urls).load_file("path").skip_errors().batch(3)) as loader:
        assert contents(loader) == [b"/a%20b"]
        missing, unknown = map(str, loader.errors)
    assert "/gone: there is no such file" in missing
    assert "secret" not in missing
    assert "unknown kind of URL" in unknown


def test_a_service_loads_nothing_outside_allow(root, tmp_path, cluster, web):
    (tmp_path / "secret").write_text("secret")
    (root / "link").symlink_to(tmp_path / "secret")
    (root / "up").symlink_to(tmp_path)
    (root / "inside").symlink_to(root / "1.txt")
    cluster.allow = str(root)
    cluster.start_dispatcher(f"{web.url}/open")
    cluster.start_worker()

    def read(path, then=lambda loaded: loaded):
        loaded = table(root, ["0.txt", path]).load_file("path", root=root).skip_errors()
        with fb.Loader(then(loaded).batch(2), service=cluster.address, timeout=20) as loader:
            return contents(loader)

    assert read("inside") == [b"0", b"1"]
    assert read(f"{web.url}/open/to/open/a") == [b"0", b"/open/a"]
    local = ["link", "up/secret", "../secret", "../gone", str(tmp_path / "secret")]
    urls = [
        f"{web.url}/{path}" for path in ("shut", "open/../shut", "open/%2e%2e/shut", "open/to/shut")
    ]
    for path in [*local, (tmp_path / "secret").as_uri(), *urls]:
        with pytest.raises(fb.AccessError, match=r"for record 1 of .*table\.jsonl.*--allow"):
            read(path)
    with pytest.raises(fb.AccessError, match="--allow"):
        read("link", lambda loaded: loaded.filter("length(path) = 6"))
    assert "/shut" not in web.asked
