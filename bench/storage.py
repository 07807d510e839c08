"""Measure reading from a slow store, and opening many files. Linux only.

`storage.py latency --data DIR` runs the imagenet workload, as shards and as small files: from disk,
from a store on loopback, and from that store with 50 ms added to every request. As a remote store
takes none of the loader's CPU, it gets the last core and the loader the others, in all three cases.
The default store only sends files and costs little. `--store minio` needs `minio` and boto3.

`storage.py open --scratch DIR` opens an image folder of a million files, which it leaves in DIR.
"""

import argparse
import asyncio
import multiprocessing
import os
import resource
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

from loaders import SIZE

import forebay as fb

BUCKET, FOLDERS = "bench", {"shards": "imagenet", "files": "files"}
KEYS = {"AWS_ACCESS_KEY_ID": "testkey", "AWS_SECRET_ACCESS_KEY": "testsecret123"}
Reader, Writer = asyncio.StreamReader, asyncio.StreamWriter


# Servers. Each runs in a process of its own, and answers one request at a time on a connection.


async def send_files(data: Path, delay: float, reader: Reader, writer: Writer) -> None:
    """As much of S3 as an epoch needs: listings by prefix, and ranges."""
    while True:
        method, target, *words = (await reader.readuntil(b"\r\n\r\n")).decode().split()
        await asyncio.sleep(delay)
        url = urlsplit(target)
        if url.query:
            folder, _, stem = parse_qs(url.query)["prefix"][0].rpartition("/")
            files = filter(Path.is_file, sorted((data / folder).rglob(f"{stem}*")))
            entries = "".join(
                f"<Contents><Key>{escape(str(file.relative_to(data)))}</Key><ETag>1</ETag>"
                f"<LastModified>2020-01-01T00:00:00Z</LastModified>"
                f"<Size>{file.stat().st_size}</Size></Contents>"
                for file in files
            )
            body = f"<ListBucketResult>{entries}</ListBucketResult>".encode()
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
            continue
        assert method == "GET"
        first, last = map(int, next(w[6:] for w in words if w.startswith("bytes=")).split("-"))
        with (data / unquote(url.path).removeprefix(f"/{BUCKET}/")).open("rb", 0) as file:
            count, size = last + 1 - first, os.fstat(file.fileno()).st_size
            writer.write(
                f"HTTP/1.1 206 Partial Content\r\nContent-Length: {count}\r\nETag: 1\r\n"
                f"Last-Modified: Wed, 01 Jan 2020 00:00:00 GMT\r\n"
                f"Content-Range: bytes {first}-{last}/{size}\r\n\r\n".encode()
            )
            await asyncio.get_running_loop().sendfile(writer.transport, file, first, count)


async def relay(port: int, delay: float, reader: Reader, writer: Writer) -> None:
    answers, requests = await asyncio.open_connection("127.0.0.1", port, limit=1 << 20)

    async def answer() -> None:
        while chunk := await answers.read(1 << 20):
            writer.write(chunk)
        writer.close()

    task = asyncio.create_task(answer())
    try:
        while True:
            request = await reader.readuntil(b"\r\n\r\n")
            await asyncio.sleep(delay)
            requests.write(request)
    finally:
        task.cancel()
        requests.close()


@contextmanager
def serving(handler: partial) -> Iterator[str]:
    async def connected(reader: Reader, writer: Writer) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(EOFError, OSError, RuntimeError):  # the loader has hung up
            await handler(reader, writer)
        writer.close()

    async def serve() -> None:
        await (await asyncio.start_server(connected, sock=listener, backlog=1024)).serve_forever()

    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        process = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(serve()))
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
            process.join()


def start_minio(stack: ExitStack, data: Path, scratch: Path) -> int:
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
    from support.s3 import Minio

    minio = stack.enter_context(Minio(scratch))
    minio.client.create_bucket(Bucket=BUCKET)
    for folder in FOLDERS.values():
        minio.upload(BUCKET, data / folder, f"{folder}/")
    return minio.port


# Measuring


def imagenet(layout: str, root: str) -> fb.Pipeline:
    if layout == "files":
        rows = fb.read_image_folder(f"{root}/files/").select("image", "label")
    else:
        features = {"image": fb.FixedLen([], "bytes"), "label": fb.FixedLen([], "int64")}
        rows = fb.read_tfrecord(f"{root}/imagenet/*.tfrecord").parse_example(features)
    rows = rows.shuffle().repeat().decode_image("image")
    return rows.random_resized_crop("image", SIZE).random_flip("image").batch(64)


def speed(pipeline: fb.Pipeline, seconds: float) -> tuple[float, float]:
    """Records a second, and the loader's own CPU seconds for a thousand, after a warm-up."""
    with fb.Loader(pipeline, service="") as loader:
        batches = iter(loader)
        next(batches)
        for duration in (min(seconds, 2), seconds):
            start, cpu, records = time.perf_counter(), time.process_time(), 0
            while (wall := time.perf_counter() - start) < duration:
                records += len(next(batches)["label"])
        return records / wall, (time.process_time() - cpu) / records * 1000


def latency(args: argparse.Namespace) -> None:
    data, delays = args.data.resolve(), {"0 ms": 0, f"{args.ms} ms": args.ms / 1000}
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name in [name for name in os.environ if name.startswith(("AWS_", "FOREBAY_"))]:
            del os.environ[name]
        os.environ |= KEYS | {"HOME": str(scratch), "FOREBAY_CACHE": str(scratch / "cache")}
        *own_cores, store_core = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {store_core})
        handler = partial(send_files, data)
        if args.store == "minio":
            handler = partial(relay, start_minio(stack, data, scratch))
        endpoints = {
            n: stack.enter_context(serving(partial(handler, d))) for n, d in delays.items()
        }
        os.sched_setaffinity(0, own_cores)

        def run(layout: str, place: str) -> tuple[float, float]:
            os.environ["AWS_ENDPOINT_URL"] = endpoints.get(place, endpoints["0 ms"])
            root = f"s3://{BUCKET}" if place in endpoints else str(data)
            return speed(imagenet(layout, root), args.seconds)

        print(f"{'':16} records_per_s  cpu_s_per_1k  of_local   of_0_ms")
        for layout in FOLDERS:
            places = ["local", *endpoints]
            rounds = [{place: run(layout, place) for place in places} for _ in range(args.rounds)]
            rates, costs = (
                {place: statistics.median(r[place][figure] for r in rounds) for place in places}
                for figure in range(2)
            )
            for place, rate in rates.items():
                shares = f"{rate / rates['local']:9.0%} {rate / rates['0 ms']:9.0%}"
                print(f"{layout:8}{place:8} {rate:13.0f} {costs[place]:13.3f} {shares}", flush=True)


def open_files(args: argparse.Namespace) -> None:
    root = args.scratch / f"files-{args.files}"
    if not root.exists():
        # Links to one file in each folder need no inodes or blocks of their own.
        draft = Path(tempfile.mkdtemp(dir=args.scratch))
        for number in range(args.files):
            path = f"{draft}/n{number // 1000:08}/image_{number:08}.JPEG"
            if number % 1000 == 0:
                (original := Path(path)).parent.mkdir()
                original.write_bytes(bytes(1000))
            else:
                os.link(original, path)
        draft.rename(root)
    start, cpu = time.perf_counter(), time.process_time()
    with fb.Loader(fb.read_image_folder(root).shuffle().batch(100), service="") as loader:
        steps, opened = len(loader), time.perf_counter()
        next(iter(loader))
        print(
            f"{args.files} files in {steps} batches: open_s {opened - start:.2f}, "
            f"first_batch_s {time.perf_counter() - start:.2f}, "
            f"cpu_s {time.process_time() - cpu:.2f}, "
            f"peak_mem_mb {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000}"
        )


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    commands = parser.add_subparsers(required=True)
    (command := commands.add_parser("latency")).set_defaults(run=latency)
    command.add_argument("--data", type=Path, required=True, help="output of make_data.py")
    command.add_argument("--store", choices=["light", "minio"], default="light")
    command.add_argument("--ms", type=int, default=50)
    command.add_argument("--seconds", type=float, default=5.0)
    command.add_argument("--rounds", type=int, default=3)
    (command := commands.add_parser("open")).set_defaults(run=open_files)
    command.add_argument("--scratch", type=Path, required=True)
    command.add_argument("--files", type=int, default=1_000_000)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
