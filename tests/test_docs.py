"""Runs the examples of the README and the docs, and checks their links and generated parts."""

import importlib.util
import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from support import data
from support.cluster import COMMAND, ROOT
from support.words import documents, text_of, write_tokenizer

GENERATOR = runpy.run_path(ROOT / "docs/generate.py")
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="(.*)")?\n((?:.*\n)*?)```$', re.MULTILINE)
# The commands that end by themselves, and quickly.
LOCAL_COMMAND = re.compile(r"^forebay ((?:inspect|index|pack|preview) [^#\n]*)", re.MULTILINE)


def name(page):
    return str(page.relative_to(ROOT))


def has_examples(page):
    return "```python" in page.read_text() or LOCAL_COMMAND.search(page.read_text())


def script_of(page, folder):
    """A page's blocks in order. One titled "sketch" is only parsed, and other titles name files."""
    script = ""
    for language, title, block in BLOCK.findall(page.read_text()):
        if language == "python":
            compile(block, page.name, "exec")
        if title.endswith((".py", ".toml")):
            (folder / title).write_text(block)
        elif language == "python" and title != "sketch":
            script += block
        elif language == "sh":
            for line in LOCAL_COMMAND.findall(block):
                if "--service" not in line:
                    script += f"__import__('subprocess').check_call({[*COMMAND, *line.split()]})\n"
    return script


def write_photos(folder):
    photos = [data.picture(i, (260, 240)) for i in range(12)]
    data.write_images(folder / "data", photos, shards=3)
    objects = []
    for number, photo in enumerate(photos):
        file = Path(["cat", "dog"][number % 2], f"{number}.jpg")
        for kind in ("photos", "masks"):
            (folder / kind / file.parent).mkdir(parents=True, exist_ok=True)
        (folder / "photos" / file).write_bytes(photo)
        Image.new("P", (260, 240)).save(folder / "masks" / file.with_suffix(".png"))
        objects.append({"file": str(file), "boxes": [[10, 20, 110, 90]], "labels": [3]})
    (folder / "objects.jsonl").write_text("\n".join(map(json.dumps, objects)))


def write_texts(folder):
    (folder / "corpus").mkdir()
    texts = [text_of(ids) for ids in documents(200)]
    for file in ["corpus/web.jsonl", "corpus/code.jsonl"]:
        (folder / file).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    chat = [{"role": "user", "content": "w5 w6"}, {"role": "assistant", "content": "w7"}]
    (folder / "chats.jsonl").write_text(json.dumps({"messages": chat}) + "\n")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The files that the examples take for granted."""
    folder = tmp_path_factory.mktemp("inputs")
    write_photos(folder)
    write_texts(folder)
    write_tokenizer(folder / "tokenizer")
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if has_examples(page)], ids=name)
def test_examples_run(page, inputs, tmp_path, request):
    script = script_of(page, tmp_path)
    if "import torch" in script and not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch, which `tests/run --all` installs")
    shutil.copytree(inputs, tmp_path, dirs_exist_ok=True)
    if "hf://" in script:
        hub = request.getfixturevalue("hub")
        files = {
            file.name: file.read_bytes().replace(b"<end>", b"<|endoftext|>")
            for file in (inputs / "tokenizer").iterdir()
        }
        for model in set(re.findall(r"hf://([\w.-]+/[\w.-]+)", script)):
            hub.create(f"models/{model}", files)
    if (tmp_path / "recipes.py").exists():
        cluster = request.getfixturevalue("cluster")
        address = cluster.start(1, "--allow-python", "recipes", cwd=tmp_path).address
        script = script.replace("127.0.0.1:5050", address)
    elif "127.0.0.1:5050" in script:
        script = script.replace("127.0.0.1:5050", request.getfixturevalue("service"))
    (tmp_path / "page.py").write_text(script)
    command = [sys.executable, "page.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    return {GENERATOR["anchor"](heading) for heading in re.findall(r"(?m)^#+ (.*)", prose(page))}


def test_links_lead_somewhere():
    """As plain files. `mkdocs build` checks the site."""
    broken = []
    for page in PAGES:
        text = re.sub(r"`[^`]*`", "", prose(page))
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{name(page)}: {path}#{anchor}")
    assert broken == []


def test_the_pages_that_code_and_messages_name_exist():
    patterns = ["crates/**/*.rs", "python/**/*.py", "proto/**/*.proto", "deploy/**/*.yaml"]
    files = [file for pattern in patterns for file in ROOT.glob(pattern)]
    named = {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert "docs/alerts.md" in named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_the_index_lists_every_page():
    index = (ROOT / "docs/index.md").read_text()
    pages = {str(page.relative_to(ROOT / "docs")) for page in ROOT.glob("docs/**/*.md")}
    assert [page for page in pages - {"index.md"} if f"]({page})" not in index] == []


def test_the_generated_reference_is_up_to_date():
    for page, text in GENERATOR["pages"]().items():
        assert page.read_text() == text, "run `python docs/generate.py`"
