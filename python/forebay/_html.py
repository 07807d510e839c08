"""Pieces of HTML for notebooks. Whatever comes from a user or from data goes through `text`."""

import html
from collections.abc import Iterable

MAX_ROWS = 100
MAX_CHARACTERS = 200
CELL_STYLE = "text-align: left; vertical-align: top; max-width: 30em; overflow-wrap: anywhere"


def text(value: str, limit: int = MAX_CHARACTERS) -> str:
    """Escaped and cut, with invisible characters spelled out."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in value[:limit])
    return html.escape(shown) + ("…" if len(value) > limit else "")


def table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """Both the headings and the cells are HTML."""

    def row(tag: str, cells: Iterable[str]) -> str:
        joined = "".join(f'<{tag} style="{CELL_STYLE}">{cell}</{tag}>' for cell in cells)
        return f"<tr>{joined}</tr>"

    body = "".join(row("td", cells) for cells in rows)
    return f"<table><thead>{row('th', headings)}</thead><tbody>{body}</tbody></table>"


def left_out(count: int, things: str) -> str:
    return f"<p>and {count} more {things}</p>" if count else ""


def block(*pieces: str) -> str:
    # Without these classes, Jupyter would typeset the text between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(pieces)}</div>'
