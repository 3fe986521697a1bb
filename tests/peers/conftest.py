import jax
import pytest


def pytest_collection_modifyitems(items):
    # The peers' own deprecations are not ours to fix.
    for item in items:
        if "peers" in item.path.parts:
            item.add_marker(pytest.mark.filterwarnings("ignore:::(torch|transformers|onnx)"))


@pytest.fixture
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield
