import pytest

from tests import snippets


@pytest.mark.parametrize("page", snippets.pages_with_code(with_torch=True), ids=lambda p: p.name)
def test_snippets_run(page):
    snippets.run(page)
