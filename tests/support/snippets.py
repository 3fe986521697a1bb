"""The manual's pages, and the Python in them."""

import re

from tests.support.processes import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    """Each snippet, after as many blank lines as put it on its own lines of the page."""
    text = page.read_text()
    matches = re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in matches]


def pages_with_code(*, with_peers):
    code = {page: "".join(blocks(page)) for page in PAGES}
    peers = re.compile("import (torch|transformers|jax2onnx)")
    return [page for page, text in code.items() if text and bool(peers.search(text)) == with_peers]


def run(page):
    """A page's snippets share their names."""
    names = {"__name__": __name__}
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), names)
