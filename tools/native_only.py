"""A pytest plugin that leaves out the cases with `implementation="xla"`.

`-k "not xla"` would also leave out every test that has "xla" in its name.
"""

import pytest


def _uses_xla(item: pytest.Item) -> bool:
    return hasattr(item, "callspec") and item.callspec.params.get("implementation") == "xla"


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    config.hook.pytest_deselected(items=[item for item in items if _uses_xla(item)])
    items[:] = [item for item in items if not _uses_xla(item)]
