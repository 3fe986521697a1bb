"""Gives scikit-build-core the README as the package's description.

A package index cannot resolve the README's relative links. If JAXDEFORM_SOURCE_URL gives the
address of the source tree on GitHub, `<repository>/blob/<commit>`, they point there. Otherwise
each link becomes its text, and the pictures are left out.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# Code is matched first, and kept as it is, since `f[i](x)` looks like a link.
_CODE_OR_RELATIVE_LINK = re.compile(
    r"```.*?```|`[^`]*`|(?P<picture>!?)\[(?P<text>[^][]*)\]\((?!\w+:|#)(?P<path>[^)]+)\)",
    re.DOTALL,
)


def without_relative_links(markdown: str, source_url: str) -> str:
    def replace(match: re.Match[str]) -> str:
        if match["path"] is None:
            return match[0]
        if not source_url:
            return "" if match["picture"] else match["text"]
        url = f"{source_url.rstrip('/')}/{match['path']}"
        # Without the query, GitHub serves a web page around the picture.
        query = "?raw=true" if match["picture"] else ""
        return f"{match['picture']}[{match['text']}]({url}{query})"

    return _CODE_OR_RELATIVE_LINK.sub(replace, markdown)


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    readme = Path("README.md").read_text(encoding="utf-8")
    text = without_relative_links(readme, os.environ.get("JAXDEFORM_SOURCE_URL", ""))
    return {"readme": {"content-type": "text/markdown", "text": text}}


def dynamic_wheel(settings: Mapping[str, Any]) -> dict[str, bool]:
    """A wheel that is built from the sdist may be given another address, or none."""
    return {"readme": True}
