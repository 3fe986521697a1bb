import re

import pytest

from tests.models import tiny
from tests.support import snippets


@pytest.mark.parametrize("page", snippets.pages_with_code(with_peers=False), ids=lambda p: p.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.stand_in_for_the_manuals_files(page, tmp_path)
    snippets.run(page)


def test_links_lead_somewhere():
    for page in snippets.PAGES:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in headings]
                assert anchor in slugs, (page.name, anchor)
