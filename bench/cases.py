"""Cases beside the main workloads: `cases.py --data DIR [CASE...]`, with DIR from make_data.py.

CPU covers every process, as in loaders.py. Extra data is written to DIR/cases once.
"""

import argparse
import io
import itertools
import os
import queue
import socket
import sys
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from loaders import CORES, cpu_s, forebay_pipeline, labelled_files, measure, shards
from PIL import Image

import forebay as fb

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support.cluster import Cluster, free_port
from support.data import write_images
from support.operations import certificate

SECONDS = 3.0


def show(name: str, batches: Iterable[Any]) -> None:
    figures = measure(batches, SECONDS, warmup=1.2)
    cpu, rate = figures["cpu_s_per_1k"] * 1000, figures["records_per_s"]
    sizes = f"{figures['gb_per_s']:6.2f} GB/s {figures['peak_mem_mb']:5} MB"
    print(f"{name:40} {cpu:10.3f} µs CPU {rate:12,.0f} records/s {sizes}", flush=True)


def show_loader(name: str, pipeline: fb.Pipeline, **options: Any) -> None:
    with fb.Loader(pipeline, **options) as loader:
        show(name, loader)


def once(path: Path, write: Callable[[Path], Any]) -> Path:
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        write(partial := path.with_suffix(".partial"))
        partial.rename(path)
    return path


@contextmanager
def servers(data: Path) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory() as logs, Cluster(Path(logs), data) as cluster:
        yield cluster


def augmented(records: fb.Pipeline, field: str) -> fb.Pipeline:
    images = records.shuffle().repeat().select(field).decode_image(field)
    return images.random_resized_crop(field, 224).random_flip(field).batch(64)


def parquet(data: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def write(path: Path) -> None:
        rows = fb.read_tfrecord(shards(data / "tabular")).parse_example().batch(500_000)
        pq.write_table(pa.table(next(iter(fb.Loader(rows)))), path, row_group_size=62_500)

    def arrow() -> Iterator[Any]:
        while True:
            for batch in pq.ParquetFile(path).iter_batches(4096):
                yield [column.to_numpy() for column in batch.columns]

    path = once(data / "cases/tabular.parquet", write)
    show_loader("Parquet in order", fb.read_parquet(path).repeat().batch(4096))
    show_loader("Parquet shuffled", fb.read_parquet(path).shuffle().repeat().batch(4096))
    show("  pyarrow's batch reader, in order", arrow())


def folders(data: Path) -> None:
    import torch
    from torchvision.transforms import v2

    def write(path: Path) -> None:
        with tarfile.open(path, "w") as archive:
            for file, label in labelled_files(data):
                archive.add(file, f"{label}.jpg")

    augment = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])

    class Photos(torch.utils.data.IterableDataset):
        def __init__(self, encoded: Callable[[], Iterator[bytes]]) -> None:
            self.encoded = encoded

        def __iter__(self) -> Iterator[Any]:
            while True:
                for jpeg in self.encoded():
                    yield np.array(augment(Image.open(io.BytesIO(jpeg)).convert("RGB")))

    def from_tar() -> Iterator[bytes]:
        with tarfile.open(tar, "r|") as archive:
            yield from (archive.extractfile(member).read() for member in archive)

    def from_files() -> Iterator[bytes]:
        return (Path(file).read_bytes() for file, _ in labelled_files(data))

    tar = once(data / "cases/photos.tar", write)
    for name, pipeline, encoded in [
        ("image folder", augmented(fb.read_image_folder(data / "files"), "image"), from_files),
        ("WebDataset", augmented(fb.read_webdataset(tar), "jpg"), from_tar),
    ]:
        show_loader(name, pipeline)
        batches = torch.utils.data.DataLoader(Photos(encoded), 64, num_workers=CORES)
        show("  PyTorch's DataLoader on Pillow", (batch.numpy() for batch in batches))


def large_photos(data: Path) -> None:
    def write(folder: Path) -> None:
        folder.mkdir()
        photos = [Image.open(file).convert("RGB") for file, _ in labelled_files(data)[:64]]
        for number in range(4):  # mosaics, so that they have a photo's detail at full size
            mosaic = Image.new("RGB", (4000, 3000))
            for place, photo in enumerate(np.random.default_rng(number).permutation(64)):
                mosaic.paste(photos[photo].resize((500, 375)), (place % 8 * 500, place // 8 * 375))
            mosaic.save(folder / f"{number}.jpg", quality=90)

    photos = fb.read_image_folder(once(data / "cases/large", write))
    show_loader("12-megapixel photos", augmented(photos, "image"))


def batch_size_1(data: Path) -> None:
    rows = fb.read_tfrecord(shards(data / "tabular")).shuffle().repeat().parse_example().batch(1)
    show_loader("tabular, batch size 1, embedded", rows)
    with servers(data) as cluster:
        cluster.start(threads=CORES)
        show_loader("tabular, batch size 1, service", rows, service=cluster.address)


def tls(data: Path) -> None:
    with servers(data) as cluster:
        authority = certificate(cluster.folder, "authority")
        cert, key = certificate(cluster.folder, "server", authority)
        flags = ["--tls-cert", cert, "--tls-key", key, "--tls-ca", authority[0]]
        cluster.start_dispatcher(*flags)
        cluster.start_worker(*flags, threads=CORES)
        for workload in ("transport", "imagenet"):
            pipeline, options = forebay_pipeline(workload, data), {"tls_ca": authority[0]}
            show_loader(f"{workload} over TLS", pipeline, service=cluster.address, **options)


def relay(port: int, delay: float) -> str:
    """The address of a relay to `port` that holds everything for `delay` each way."""

    def pump(source: socket.socket, sink: socket.socket) -> None:
        held: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

        def release() -> None:
            with suppress(OSError):
                while (item := held.get())[1]:
                    time.sleep(max(0, item[0] - time.monotonic()))
                    sink.sendall(item[1])

        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=release, daemon=True).start()
        with suppress(OSError):
            while chunk := source.recv(4 << 20):
                held.put((time.monotonic() + delay, chunk))
        held.put((0, b""))

    def accept() -> None:
        while True:
            ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for pair in (ends, ends[::-1]):
                threading.Thread(target=pump, args=pair, daemon=True).start()

    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=accept, daemon=True).start()
    return f"127.0.0.1:{listener.getsockname()[1]}"


def delay(data: Path) -> None:
    for seconds in (0, 0.002):
        with servers(data) as cluster:
            port = free_port()
            flags = ["--listen", f"127.0.0.1:{port}", "--advertise", relay(port, seconds)]
            service = cluster.start(1, *flags, threads=CORES).address
            name = f"transport, relayed with {seconds * 1000:.0f} ms each way"
            show_loader(name, forebay_pipeline("transport", data), service=service)


def trainer(data: Path) -> None:
    with servers(data) as cluster:
        cluster.start(threads=CORES)
        for workload in ("imagenet", "imagenet-f32", "tabular"):
            with fb.Loader(forebay_pipeline(workload, data), service=cluster.address) as loader:
                batches = itertools.islice(loader, 20, 120)
                next(batches)
                start = time.process_time()
                count = sum(1 for _ in batches)
                cost = (time.process_time() - start) / count * 1000
            print(f"{workload + ', the trainer alone':40} {cost:10.3f} ms CPU a batch")


def ten_times(data: Path) -> None:
    def write(folder: Path) -> None:
        photos = [Path(file).read_bytes() for file, _ in labelled_files(data)]
        write_images(folder, photos * 10, shards=40)

    for name, folder in [("1", data / "imagenet"), ("10", once(data / "cases/ten", write))]:
        with tempfile.TemporaryDirectory() as index:
            records = fb.read_tfrecord(shards(folder)).parse_example()
            with fb.Loader(augmented(records, "image"), index=index) as loader:
                start, batches = time.perf_counter(), iter(loader)
                next(batches)
                first = time.perf_counter() - start
                show(f"imagenet x{name}, first batch in {first:.2f} s", batches)


def limits(data: Path) -> None:
    """What the machine charges for a gigabyte, with no loader."""
    source, target = np.ones((2, 10 << 20), np.uint8)
    start = time.process_time()
    for _ in range(200):
        np.copyto(target, source)
    gigabytes = 200 * source.nbytes / 1e9
    print(f"{'memory copy':40} {(time.process_time() - start) / gigabytes:10.3f} s CPU a GB")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        start = cpu_s()
        if (child := os.fork()) == 0:
            sender = socket.create_connection(listener.getsockname())
            for _ in range(200):
                sender.sendall(source.data)
            os._exit(0)
        with listener.accept()[0] as receiver:
            while receiver.recv_into(target.data, flags=socket.MSG_WAITALL):
                pass
        psutil.Process(child).wait()
    print(f"{'plain TCP, both ends':40} {(cpu_s() - start) / gigabytes:10.3f} s CPU a GB")


def main() -> None:
    # The cases that import a framework come last, so that it is in no other case's memory.
    order = [limits, ten_times, large_photos, batch_size_1, trainer, tls, delay, parquet, folders]
    cases = {case.__name__: case for case in order}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--data", type=Path, required=True, help="output of make_data.py")
    args = parser.parse_args()
    for name in args.cases or cases:
        cases[name](args.data.resolve())


if __name__ == "__main__":
    main()
