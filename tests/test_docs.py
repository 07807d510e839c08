"""Runs the Python examples of the README and the docs, and checks their links."""

import re
import subprocess
import sys

import pytest

from support import data
from support.cluster import ROOT
from support.words import write_tokenizer

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# A block fenced as ```python title="sketch" needs something that is not here, and is only parsed.
BLOCK = re.compile(r"^```python(.*)\n((?:.*\n)*?)```$", re.MULTILINE)


def name(page):
    return page.name


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=name
)
def test_examples_run(page, tmp_path, service):
    photos = [data.picture(i, (260, 240)) for i in range(24)]
    data.write_images(tmp_path / "data", photos, shards=3)
    for number, photo in enumerate(photos):
        folder = tmp_path / "photos" / ["cat", "dog"][number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.jpg").write_bytes(photo)
    write_tokenizer(tmp_path / "tokenizer")
    code = "import forebay as fb, numpy as np\n"
    for title, block in BLOCK.findall(page.read_text()):
        compile(block, page.name, "exec")
        code += "" if "sketch" in title else block.replace("127.0.0.1:5050", service)
    (tmp_path / "page.py").write_text(code)
    command = [sys.executable, "page.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text())
    links = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
