import pytest

from tests.models import tiny
from tests.support import snippets


@pytest.mark.parametrize("page", snippets.pages_with_code(with_peers=True), ids=lambda p: p.name)
# Both come from jax2onnx.
@pytest.mark.filterwarnings("ignore:Explicitly requested dtype", "ignore:'.value' access")
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.stand_in_for_the_manuals_files(page, tmp_path)
    snippets.run(page)
