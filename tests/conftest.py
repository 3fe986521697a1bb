import importlib.util
import os
import sys
from pathlib import Path

import jax
import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 4)


def pytest_addoption(parser):
    parser.addoption(
        "--module",
        help="a module built for tests, without its suffix, to run in place of the CPU backend",
    )
    parser.addoption("--sample", action="store_true", help="treat every test as a slow matrix")
    parser.addoption("--all", action="store_true", help="run the slow matrices whole")


def load_module(stem):
    (path,) = Path(stem).parent.glob(Path(stem).name + ".*so")
    spec = importlib.util.spec_from_file_location(Path(stem).name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def pytest_configure(config):
    config.addinivalue_line("markers", "matrix: one in three of its cases runs, or all with --all")
    if stem := config.getoption("--module"):
        module = load_module(stem)
        if module.__name__ == "_cpu":
            sys.modules["jaxdeform._cpu"] = module
        else:
            from jaxdeform._core import backends

            backends.BACKENDS["cpu"] = backends.register(module, "cpu", is_gpu=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--all"):
        return
    counts, kept, dropped = {}, [], []
    for item in items:
        is_sampled = item.get_closest_marker("matrix") or config.getoption("--sample")
        if is_sampled and hasattr(item, "callspec"):
            group = item.path, item.originalname, item.callspec.params.get("implementation")
            n = counts[group] = counts.get(group, -1) + 1
            # Shifted every few cases, or a matrix three wide would lose whole columns.
            (dropped if (n + n // 9) % 3 else kept).append(item)
        else:
            kept.append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


def pytest_generate_tests(metafunc):
    if "implementation" in metafunc.fixturenames:
        only_native = metafunc.config.getoption("--module")
        metafunc.parametrize("implementation", ["native"] if only_native else ["native", "xla"])


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def patch(monkeypatch):
    """`monkeypatch.setattr` for something that tracing or lowering reads."""

    def setattr_(*args):
        monkeypatch.setattr(*args)
        jax.clear_caches()

    yield setattr_
    jax.clear_caches()
