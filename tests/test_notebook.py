"""What a notebook shows of a pipeline and of its head."""

import base64
import io
import pickle
import threading
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import forebay as fb
from support.data import picture

MARKUP = "<script>alert(\"x\")<b onclick='y'>&amp;"
OWN_TAGS = {"div", "pre", "p", "code", "table", "thead", "tbody", "tr", "th", "td", "img", "br"}


class Shown(HTMLParser):
    def __init__(self, value):
        super().__init__()
        self.text, self.images = "", []
        self.feed(value._repr_html_())

    def handle_starttag(self, tag, attributes):
        assert tag in OWN_TAGS
        if tag == "img":
            data = dict(attributes)["src"].removeprefix("data:image/png;base64,")
            self.images.append(Image.open(io.BytesIO(base64.b64decode(data))))

    def handle_data(self, data):
        self.text += data + "\n"


def test_a_pipeline_shows_its_stages_and_fields(tmp_path):
    (tmp_path / "<i>.csv").write_text("a,b\n1,x\n")
    rows = fb.read_csv(tmp_path / "<i>.csv").rename({"a": MARKUP}).batch(2)
    text = Shown(rows).text
    assert "<i>.csv" in text
    assert ".batch(size=2)" in text
    assert f"{MARKUP}\nint64\nb\nstr\n" in text


def test_data_out_of_reach_is_a_line_of_text(tmp_path):
    text = Shown(fb.read_csv(tmp_path / "<i>.csv").shuffle()).text
    assert ".shuffle()" in text
    assert "<i>.csv" in text.partition("not shown")[2]


def test_no_long_scan_is_started(tmp_path):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "{"x" * 100_000}"}}\n' * 90)
    rows = fb.read_jsonl(tmp_path / "a.jsonl")
    assert "no index yet" in Shown(rows).text
    assert len(rows) == 90
    assert "text\nstr\n" in Shown(rows).text


def test_a_slow_function_is_not_waited_for():
    release = threading.Event()
    rows = fb.from_arrays({"x": [1]}).map(lambda row: {"x": release.wait()}, seed_globals=False)
    try:
        assert "takes over 2s" in Shown(rows).text
    finally:
        release.set()


@pytest.mark.parametrize("batched", [False, True])
def test_values_are_escaped_and_cut(batched):
    columns = {
        MARKUP: [MARKUP, "long" * 10**5, "a\u202eb"],
        "bytes": [b"<i>", b"\xff\xd8\xff" + b"<u>" * 10**5, b""],
        "numbers": np.arange(3000).reshape(3, -1),
        "lists": fb.Ragged(["<i>", "b"], np.array([0, 2, 2, 2])),
    }
    rows = fb.from_arrays(columns)
    shown = Shown((rows.batch(3) if batched else rows).head())
    assert shown.text.count(MARKUP) == 2
    assert "a\\u202eb" in shown.text
    assert "[1000, 1001, " in shown.text
    assert "[<i>, b]" in shown.text
    assert len(shown.text) < 2000
    assert shown.images == []


def test_thumbnails_show_the_images():
    files = [picture(0, (300, 200)), picture(1, (300, 200), "PNG")]
    encoded = fb.from_arrays({"image": files})
    decoded = encoded.decode_image("image")
    for pipeline in (encoded, decoded, decoded.channels_first("image"), decoded.batch(2)):
        for image, file in zip(Shown(pipeline.head()).images, files, strict=True):
            expected = Image.open(io.BytesIO(file)).resize((96, 64), Image.BILINEAR)
            assert np.abs(np.asarray(image, int) - expected).mean() < 1
    for mode, expected in (("gray", "L"), ("rgba", "RGBA")):
        assert Shown(encoded.decode_image("image", mode=mode).head(1)).images[0].mode == expected


def test_a_large_head_is_a_whole_list_and_a_bounded_table():
    head = fb.from_arrays({f"f{n}": np.zeros((120, 8, 8), np.uint8) for n in range(60)}).head(120)
    shown = Shown(pickle.loads(pickle.dumps(head)))
    assert isinstance(head, list)
    assert len(head) == 120
    assert len(shown.images) == 200
    assert "20 more records" in shown.text
    assert "10 more fields" in shown.text
