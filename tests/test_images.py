"""Decoding, resizing and cropping, against Pillow."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

import forebay as fb
from support.data import picture, sample_data

MODES = {"rgb": "RGB", "gray": "L", "rgba": "RGBA"}
ORIENTATION = 0x0112

pytestmark = pytest.mark.filterwarnings("ignore:Palette images with Transparency")


def all_ours(paths, stages=lambda rows: rows, **options):
    rows = stages(fb.read_files(paths).decode_image("data", **options))
    return [batch["data"][0] for batch in fb.Loader(rows.batch(1))]


def ours(path, *stages, **options):
    return all_ours(path, *stages, **options)[0]


def assert_as_in_pillow(paths, mode="rgb"):
    for path, actual in zip(paths, all_ours(paths, mode=mode), strict=True):
        expected = pillows(path, mode)
        if (path.name, mode) == ("tbbn0g04.png", "rgba"):
            # Pillow overlooks the transparent level of 4-bit grey.
            actual, expected = actual[..., :3], expected[..., :3]
        assert_same(actual, expected, f"{path.name} as {mode}")


def pixels(image):
    return np.atleast_3d(np.asarray(image))


def pillows(path, mode="rgb"):
    image = Image.open(path)
    if image.mode.startswith("I;16"):
        # Pillow clips these to 255, which makes nearly all of them white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return pixels(image.convert(MODES[mode]))


def saved(image, kind, **options):
    image.save(out := io.BytesIO(), kind, **options)
    return out.getvalue()


def photo(mode="RGB", size=(83, 61), seed=0):
    image = Image.open(io.BytesIO(picture(seed, size, "PNG")))
    if mode in ("RGBA", "LA"):
        image.putalpha(Image.linear_gradient("L").resize(size))
    if mode == "I;16":
        return Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257)
    return image.convert(mode)


def assert_same(actual, expected, what=""):
    assert actual.shape == expected.shape, what
    error = np.abs(actual.astype(int) - expected)
    assert error.max() == 0, f"{what}: off by {error.mean():.3f} on average, {error.max()} at most"


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp"])
@pytest.mark.parametrize("mode", MODES)
def test_real_files(tmp_path, kind, mode):
    (made := tmp_path / "made").write_bytes(saved(photo(), kind))
    samples = sorted((sample_data() / "formats" / kind).iterdir()) if sample_data() else []
    assert_as_in_pillow([made, *samples], mode)


VARIANTS = [
    *[("JPEG", "RGB", {"subsampling": sampling}) for sampling in ("4:4:4", "4:2:2", "4:2:0")],
    *[("JPEG", mode, {"progressive": True}) for mode in ("RGB", "L", "CMYK")],
    *[("JPEG", mode, {}) for mode in ("L", "CMYK")],
    ("JPEG", "RGB", {"quality": 100, "optimize": True}),
    ("JPEG", "RGB", {"quality": 3}),
    ("JPEG", "RGB", {"keep_rgb": True}),
    ("JPEG", "RGB", {"restart_marker_blocks": 3}),
    ("MPO", "RGB", {"save_all": True}),
    *[("PNG", mode, {}) for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")],
    ("PNG", "P", {"transparency": 0}),
    ("PNG", "L", {"transparency": 100}),
    ("PNG", "RGB", {"save_all": True}),
    *[("WEBP", mode, {"lossless": exact}) for mode in ("RGB", "RGBA") for exact in (False, True)],
    *[("GIF", mode, {}) for mode in ("1", "L", "P", "RGB")],
    ("GIF", "P", {"transparency": 0, "interlace": False}),
    ("GIF", "RGB", {"save_all": True}),
    *[("BMP", mode, {}) for mode in ("1", "L", "P", "RGB", "RGBA")],
    *[("TIFF", mode, {}) for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16")],
    *[("TIFF", "RGB", {"compression": how}) for how in ("tiff_lzw", "tiff_adobe_deflate")],
    *[("TIFF", "RGB", {"compression": how}) for how in ("packbits", "jpeg")],
    ("TIFF", "1", {"compression": "group4"}),
    ("TIFF", "RGB", {"big_tiff": True}),
    ("TIFF", "RGB", {"save_all": True}),
]


@pytest.mark.parametrize(("kind", "stored", "options"), VARIANTS)
def test_variants_whatever_their_names(tmp_path, kind, stored, options):
    paths = []
    for size in (83, 61), (1, 1), (2, 17), (4, 3), (16, 32):
        frames = {"append_images": [photo(size=size, seed=1)]} if "save_all" in options else {}
        paths.append(tmp_path / f"{size}.txt")
        paths[-1].write_bytes(saved(photo(stored, size), kind, **options, **frames))
    for mode in MODES:
        assert_as_in_pillow(paths, mode)


def bmp(bits, data=None, compression=0, masks=(), header_len=40, height=3, offset=None):
    """A BMP of noise that is 5 pixels wide, of a kind that Pillow reads but cannot write."""
    noise = np.random.default_rng(bits).bytes
    data = data or noise((5 * bits + 31) // 32 * 4 * abs(height))
    if header_len == 12:
        header = struct.pack("<I4H", 12, 5, height, 1, bits)
    else:
        header = struct.pack("<I2i2H2I16x", header_len, 5, height, 1, bits, compression, len(data))
        header = (header + struct.pack(f"<{len(masks)}I", *masks)).ljust(header_len, b"\0")
    palette = noise((3 if header_len == 12 else 4) << bits) if bits <= 8 else b""
    start = 14 + len(header) + len(palette)
    file_header = struct.pack("<2sI4xI", b"BM", start + len(data), offset or start)
    return file_header + header + palette + data


FULL_ROW = bytes([2, 7, 0, 3, 1, 2, 3, 0, 0, 0])
BMPS = {
    **{f"{bits} bits": bmp(bits) for bits in (1, 4, 8, 16, 24, 32)},
    **{f"{bits} bits, top down": bmp(bits, height=-3) for bits in (4, 24)},
    **{f"header of {n} bytes": bmp(8, header_len=n) for n in (12, 52, 56, 64, 108, 124)},
    "5-6-5 masks": bmp(16, compression=3, masks=[0xF800, 0x7E0, 0x1F]),
    "24-bit masks": bmp(24, compression=3, masks=[0xFF0000, 0xFF00, 0xFF]),
    "alpha mask": bmp(
        32, compression=3, masks=[255, 255 << 8, 255 << 16, 255 << 24], header_len=108
    ),
    "masks of zero": bmp(32, compression=3, masks=[0] * 4, header_len=124),
    "offset forgets the palette": bmp(8, offset=54),
    "last row not padded": bmp(24)[:-1],
    "runs": bmp(8, FULL_ROW * 3 + b"\0\1", compression=1),
    "runs, top down": bmp(8, FULL_ROW * 2 + b"\5\7\0\1", compression=1, height=-3),
    "runs with no end mark": bmp(8, (FULL_ROW * 3)[:-2], compression=1),
    "runs with a short row": bmp(8, b"\2\7\0\0" + FULL_ROW * 2, compression=1),
    "4-bit runs past the row": bmp(4, b"\6\x12\0\0" * 3 + b"\0\1", compression=2),
}


@pytest.mark.parametrize("variant", BMPS)
def test_bmps_of_other_writers(tmp_path, variant):
    (path := tmp_path / "image.bmp").write_bytes(BMPS[variant])
    assert_as_in_pillow([path], "rgba")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_orientation_applies_on_request(tmp_path, kind):
    for orientation in range(10):
        exif, path = Image.Exif(), tmp_path / str(orientation)
        exif[ORIENTATION] = orientation
        path.write_bytes(saved(photo(), kind, exif=exif))
        assert_same(ours(path), pillows(path))
        upright = ImageOps.exif_transpose(Image.open(path))
        assert_same(ours(path, apply_exif_orientation=True), pixels(upright), orientation)
        small = ours(path, lambda rows: rows.resize("data", (20, 30)), apply_exif_orientation=True)
        assert_same(small, pixels(upright.resize((30, 20), Image.BILINEAR)), orientation)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("JPEG", {"progressive": True}),
        *[(kind, {}) for kind in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")],
    ],
)
def test_a_truncated_image_is_an_error_even_outside_the_crop(tmp_path, kind, options):
    file = saved(photo(), kind, **options)
    for share in 0, 0.01, 0.3, 0.6, 0.95:
        (path := tmp_path / f"cut-{share}").write_bytes(file[: int(len(file) * share)])
        with pytest.raises(fb.DataError) as caught:
            ours(path, lambda rows: rows.center_crop("data", 4))
        assert caught.value.path == str(path)


@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}, {"restart_marker_blocks": 5}])
def test_a_jpeg_needs_all_its_data_but_not_its_end_marker(tmp_path, options):
    files = [saved(photo(seed=seed), "JPEG", **options) for seed in range(24)]

    def decode(cut, tail=b""):
        rows = fb.from_arrays({"data": [file[:-cut] + tail for file in files]})
        rows = rows.with_index().decode_image("data").skip_errors()
        (batch,) = fb.Loader(rows.batch(len(files)))
        for index, actual in zip(batch["index"], batch["data"], strict=True):
            assert_same(actual, pillows(io.BytesIO(files[index])), f"{index} less {cut} bytes")
        return len(batch["index"])

    for tail in b"", b"\xff", bytes(64), b"\xff\xd9 and more":
        assert decode(2, tail) == len(files)
    # A byte or two may hold nothing that shows, and then the pixels are right.
    assert min(decode(cut) for cut in (3, 4, 6, 9)) == 0
    assert [decode(cut) for cut in (20, 100, 250, 600)] == [0] * 4


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("mode", ["rgb", "gray"])
def test_resizing_and_cropping(tmp_path, kind, mode):
    (path := tmp_path / "image").write_bytes(saved(photo(size=(301, 200)), kind))
    image = Image.open(path).convert(MODES[mode])
    for height, width in (224, 224), (7, 300), (1, 1), (200, 301), (450, 33):
        resized = ours(
            path, lambda rows, size=(height, width): rows.resize("data", size), mode=mode
        )
        assert_same(resized, pixels(image.resize((width, height), Image.BILINEAR)))

    def crop_then_resize(rows):
        return rows.center_crop("data", (100, 51)).resize("data", 102).random_flip("data", 1)

    expected = ImageOps.mirror(image.crop((125, 50, 176, 150)).resize((102, 200), Image.BILINEAR))
    assert_same(ours(path, crop_then_resize, mode=mode), pixels(expected))
    padded = ours(path, lambda rows: rows.center_crop("data", (220, 101)), mode=mode)
    assert_same(padded, pixels(image.crop((100, -10, 201, 210))))


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}, {"quality": 100}])
def test_crops_of_a_progressive_jpeg(tmp_path, subsampling, options):
    file = saved(
        photo(size=(203, 150)), "JPEG", progressive=True, subsampling=subsampling, **options
    )
    (path := tmp_path / "image").write_bytes(file)
    assert_same(ours(path), pillows(path))
    cropped = ours(path, lambda rows: rows.center_crop("data", (50, 61)))
    assert_same(cropped, pillows(path)[50:100, 71:132])


@pytest.mark.parametrize("progressive", [False, True])
def test_a_draft_changes_pixels_slightly_and_no_draw_or_mask(make_loader, progressive):
    large = photo().resize((1001, 750), Image.BICUBIC)
    file = saved(large, "JPEG", quality=90, progressive=progressive)
    mask = saved(large.convert("L"), "PNG")

    def augmented(**options):
        rows = fb.from_arrays({"image": [file] * 12, "mask": [mask] * 12})
        rows = rows.decode_image("image", **options).decode_image("mask", mode="gray")
        rows = rows.random_resized_crop("image", 96, masks=["mask"])
        with make_loader(rows.random_flip("image", masks=["mask"]).batch(12), seed=3) as loader:
            (batch,) = loader
        return batch

    full, draft = augmented(), augmented(draft=True)
    assert_same(augmented(draft=False)["image"], full["image"])
    assert_same(augmented(draft=True)["image"], draft["image"])
    assert_same(draft["mask"], full["mask"])
    errors = np.abs(draft["image"].astype(int) - full["image"]).mean(axis=(1, 2, 3))
    assert errors.min() > 0
    assert errors.max() < 4


def test_a_draft_with_no_resize_is_the_full_image(tmp_path):
    (path := tmp_path / "image").write_bytes(saved(photo(size=(400, 300)), "JPEG"))
    assert_same(ours(path, draft=True), pillows(path))
