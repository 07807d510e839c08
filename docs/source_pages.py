"""A MkDocs hook: a link to a file outside docs/, such as an example, gets a page that shows it.

So the same links work on the site and among the plain files.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
UPWARD_LINK = re.compile(r"(?<=\]\()\.\./[^)#]+")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for page in files.documentation_pages():
        folder = (DOCS / page.src_uri).parent
        for link in set(UPWARD_LINK.findall(page.content_string)):
            target = Path(os.path.normpath(folder / link))
            if target.is_relative_to(DOCS) or not target.is_file():
                continue  # MkDocs checks these
            name = target.relative_to(ROOT)
            uri = f"source/{name}.md"
            if uri not in files.src_uris:
                files.append(File.generated(config, uri, content=listing(name)))
            inward = os.path.relpath(DOCS / uri, folder)
            page.content_string = page.content_string.replace(f"]({link})", f"]({inward})")
    return files


def listing(name: Path) -> str:
    unsearched = "---\nsearch: { exclude: true }\n---\n"
    return f"{unsearched}# {name}\n\n````{name.suffix[1:]}\n{(ROOT / name).read_text()}````\n"
