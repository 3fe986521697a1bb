"""The README's relative links would be dead on a package index."""

import re

import pytest

from tests.support.processes import ROOT
from tools import description

SOURCE = "https://example.org/jaxdeform/blob/abc"


def link_targets(markdown):
    return re.findall(r"\]\(([^)]*)\)", re.sub(r"```.*?```", "", markdown, flags=re.DOTALL))


@pytest.mark.parametrize(
    ("markdown", "with_source", "without"),
    [
        ("[a `b`\nc](docs/a.md#b)", f"[a `b`\nc]({SOURCE}/docs/a.md#b)", "a `b`\nc"),
        ("![A chart](docs/a.svg)", f"![A chart]({SOURCE}/docs/a.svg?raw=true)", ""),
    ],
)
def test_a_relative_link_points_at_the_source_or_is_removed(markdown, with_source, without):
    assert description.without_relative_links(markdown, SOURCE + "/") == with_source
    assert description.without_relative_links(markdown, "") == without


@pytest.mark.parametrize("markdown", ["[a](https://example.org)", "`f[0](x)`", "```\nf[0](x)\n```"])
def test_code_and_absolute_links_are_kept(markdown):
    assert description.without_relative_links(markdown, SOURCE) == markdown


@pytest.mark.parametrize("source", [SOURCE, ""])
def test_the_description_has_no_relative_link(source, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("JAXDEFORM_SOURCE_URL", source)
    targets = link_targets(description.dynamic_metadata({}, {})["readme"]["text"])
    assert all(target.startswith("https://") for target in targets)
    if source:
        assert len(targets) == len(link_targets((ROOT / "README.md").read_text()))
