"""Images that are not photos, and files that are no images, against Pillow."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

import forebay as fb
from support.commands import refusal, suggested
from support.data import picture
from support.sources import read_columns, saved, tar

RANDOM = np.random.default_rng(0)
CLASSES = RANDOM.choice(np.array([0, 1, 2, 15], "uint8"), (11, 13))


def encoded(image, kind="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    return saved(image.save, kind, **options)


def with_palette(indices):
    image = Image.frombytes("P", indices.shape[::-1], indices.tobytes())
    image.putpalette(np.random.default_rng(1).integers(0, 256, 768, "uint8").tobytes())
    return image


def noise(dtype, *channels):
    high = 1000 if dtype == "float32" else np.iinfo(dtype).max
    return (RANDOM.random((11, 13, *channels)) * high).astype(dtype)


def decoded(tmp_path, content, **options):
    (tmp_path / "image").write_bytes(content)
    return fb.read_files(tmp_path / "image").decode_image("data", **options)[0]["data"]


MASK, DEPTH = encoded(with_palette(CLASSES)), encoded(noise("uint16"))
FILES = {
    **{f"palette-{kind}": encoded(with_palette(CLASSES), kind) for kind in ("PNG", "BMP", "TIFF")},
    "palette-GIF": encoded(with_palette(CLASSES), "GIF", optimize=False),
    "palette-4-bits": encoded(with_palette(CLASSES), bits=4),
    **{f"bits-{kind}": encoded(CLASSES > 1, kind) for kind in ("PNG", "BMP", "TIFF", "PPM")},
    **{f"uint16-{kind}": encoded(noise("uint16"), kind) for kind in ("PNG", "TIFF", "PPM")},
    **{f"float32-{kind}": encoded(noise("float32"), kind) for kind in ("TIFF", "PPM")},
    "int32-TIFF": encoded(-noise("int32"), "TIFF", compression="tiff_lzw"),
    **{f"gray-{kind}": encoded(noise("uint8"), kind) for kind in ("PNG", "BMP", "JPEG", "PPM")},
    **{f"rgb-{kind}": encoded(noise("uint8", 3), kind) for kind in ("PNG", "BMP", "TIFF", "PPM")},
    "gray-alpha-PNG": encoded(noise("uint8", 2)),
    "rgba-WEBP": encoded(noise("uint8", 4), "WEBP", lossless=True),
}


@pytest.mark.parametrize("name", FILES)
def test_unchanged_values_are_pillows(tmp_path, name):
    expected = np.atleast_3d(Image.open(io.BytesIO(FILES[name])))
    image = decoded(tmp_path, FILES[name], mode="unchanged")
    assert image.tolist() == expected.tolist()
    assert image.dtype == (name.split("-")[0] if name.split("-")[0][-1].isdigit() else "uint8")
    with pytest.raises(fb.DataError, match="image, record 0: decode_image"):
        decoded(tmp_path, FILES[name][: len(FILES[name]) // 2], mode="unchanged")


@pytest.mark.parametrize("orientation", [2, 3, 5, 6, 8])
def test_an_unchanged_image_is_turned_upright_on_request(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    content = encoded(noise("uint16"), exif=exif)
    expected = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    image = decoded(tmp_path, content, mode="unchanged", apply_exif_orientation=True)
    assert image[..., 0].tolist() == expected.tolist()


@pytest.mark.parametrize(
    "content",
    [
        FILES["rgb-PPM"],
        FILES["gray-PPM"],
        FILES["bits-PPM"],
        b"P1\n# a comment\n3 2\n010\n1 1 0",
        b"P2 2 2 15\n0 7 # seven\n8 15\n",
        b"P3\r\n1 2\r\n1000\r\n0 500 1000 1 2 999",
        b"P6 1 1 1023\n" + struct.pack(">3H", 10, 512, 1023),
    ],
    ids=lambda content: content[:2].decode(),
)
def test_netpbm_gives_pillows_colours(tmp_path, content):
    expected = np.array(Image.open(io.BytesIO(content)).convert("RGB"))
    assert decoded(tmp_path, content).tolist() == expected.tolist()


def pairs(path, masks):
    """A tar of photos, each with one of these files under `mask.png`."""
    members = []
    for number, mask in enumerate(masks):
        photo = picture(number, Image.open(io.BytesIO(mask)).size)
        members += [(f"{number}.jpg", photo), (f"{number}.mask.png", mask)]
    path.write_bytes(tar(members))
    return fb.read_webdataset(path)


@pytest.mark.parametrize("mask", [MASK, DEPTH], ids=["palette", "depth"])
def test_an_unchanged_mask_follows_its_photo(tmp_path, make_loader, caplog, mask):
    pipeline = (
        pairs(tmp_path / "a.tar", [mask] * 3)
        .decode_image("jpg")
        .decode_image("mask.png", mode="unchanged")
        .resize("jpg", (22, 26), masks=["mask.png"])
        .cache()
        .channels_first("jpg")
    )
    expected = np.array(Image.open(io.BytesIO(mask))).repeat(2, 0).repeat(2, 1)[..., None]
    assert pipeline.schema["mask.png"].dtype == expected.dtype
    assert "decode_image: mask.png, unchanged" in pipeline.explain()
    pipeline.batch(1).save(tmp_path / "p.toml")
    # The second rank's last batch has no records to learn its fields from.
    with make_loader(fb.load(tmp_path / "p.toml"), rank=1, world_size=2) as loader:
        first, last = loader
    assert first["jpg"].shape == (1, 3, 22, 26)
    assert first["mask.png"].tolist() == [expected.tolist()]
    assert (last.keys(), last["mask.png"].dtype) == (first.keys(), expected.dtype)
    assert "unchanged" not in caplog.text


@pytest.mark.parametrize(
    ("mask", "mode", "masks", "warnings"),
    [
        (MASK, "gray", None, 1),
        (MASK, "rgb", ["mask.png"], 1),
        (MASK, "rgb", None, 0),
        (DEPTH, "rgb", None, 1),
        (FILES["float32-TIFF"], "gray", None, 1),
        (FILES["gray-BMP"], "gray", ["mask.png"], 0),
    ],
    ids=["gray", "as-mask", "as-picture", "depth", "floats", "plain"],
)
def test_lost_values_give_one_warning(tmp_path, make_loader, caplog, mask, mode, masks, warnings):
    rows = pairs(tmp_path / "a.tar", [mask] * 4).decode_image("jpg")
    rows = rows.decode_image("mask.png", mode=mode).random_flip("jpg", masks=masks)
    with make_loader(rows.batch(2)) as loader:
        assert len(list(loader)) == 2
    assert caplog.text.count('pass mode="unchanged"') == warnings


def test_unchanged_images_of_two_dtypes_are_an_error(tmp_path):
    rows = pairs(tmp_path / "a.tar", [MASK, DEPTH]).decode_image("mask.png", mode="unchanged")
    for pipeline in (rows, rows.skip_errors()):
        with pytest.raises(fb.DataError, match=r"uint(8|16).*uint(8|16)"):
            read_columns(pipeline)
    with pytest.raises(fb.PipelineError, match="this stage needs bytes"):
        rows.decode_image("__key__", mode="unchanged").head()
    rows.save(tmp_path / "p.toml")
    assert "decode when reading" in refusal("pack", tmp_path / "p.toml", "-o", tmp_path / "out")


@pytest.mark.parametrize("name", ["mask.png", "png"])
def test_inspect_keeps_the_classes_of_masks(tmp_path, name):
    members = []
    for number, mask in enumerate([CLASSES, CLASSES[2:, 3:]]):
        photo = picture(number, mask.shape[::-1])
        members += [(f"{number}.jpg", photo), (f"{number}.{name}", encoded(mask))]
    (tmp_path / "a.tar").write_bytes(tar(members))
    [batch] = suggested(tmp_path / "a.tar")
    assert (batch["jpg"].shape, batch[name].shape) == ((2, 224, 224, 3), (2, 224, 224, 1))
    assert np.unique(batch[name]).tolist() == [0, 1, 2, 15]


def test_inspect_keeps_the_values_of_a_folder_of_depth_maps(tmp_path):
    (tmp_path / "0.png").write_bytes(DEPTH)
    [batch] = suggested(tmp_path)
    assert batch["image"][0, ..., 0].tolist() == np.array(Image.open(tmp_path / "0.png")).tolist()


def test_coalesce_joins_the_extensions_of_a_tar(tmp_path, make_loader):
    jpeg, png = picture(0, (9, 8)), picture(1, (9, 8), "PNG")
    (tmp_path / "a.tar").write_bytes(tar([("0.jpg", jpeg), ("1.png", png), ("2.jpg", jpeg)]))
    rows = fb.read_webdataset(tmp_path).coalesce(["jpg", "png"], "image")
    with make_loader(rows.batch(3)) as loader:
        assert list(loader) == [{"__key__": ["0", "1", "2"], "image": [jpeg, png, jpeg]}]
    [batch] = suggested(tmp_path)
    assert batch["image"].shape == (3, 8, 9, 3)


def test_coalesce_takes_the_first_value_that_is_present():
    rows = fb.from_arrays({"a": [1.0, np.nan, np.nan], "b": [4.0, 5.0, np.nan], "n": [1, 2, 3]})
    joined = read_columns(rows.coalesce(["a", "b"], "a").fill_null({"a": -1}))
    assert joined == {"n": [1, 2, 3], "a": [1, 5, -1]}
    with pytest.raises(fb.PipelineError, match='"n" is int64, but those before it are float64'):
        rows.coalesce(["a", "n"], "c").head()


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (encoded(noise("uint8", 3), "AVIF"), "an AVIF image"),
        (encoded(noise("uint8", 3), "JPEG2000"), "a JPEG 2000 image"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "a HEIC image"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "a Git LFS pointer"),
        (b"\n<!DOCTYPE html><title>404</title>", "an HTML page"),
        (b'<?xml version="1.0"?><Error><Code>AccessDenied</Code>', "a store's error"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_decoded_is_named(tmp_path, content, kind):
    with pytest.raises(fb.DataError, match=f"image, record 0: .* this is {kind}"):
        decoded(tmp_path, content)
