import os

import jax
import pytest

from tests.support import modules, selection

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 4)


def pytest_addoption(parser):
    parser.addoption(
        "--module",
        help="a module built for tests, without its suffix, to run in place of the CPU backend",
    )
    parser.addoption("--sample", action="store_true", help="sample every parametrised test")
    parser.addoption("--all", action="store_true", help="run every case of every test")
    parser.addoption("--instant-failures", action="store_true", help="print each as it happens")
    parser.addoption("--seed", default=selection.commit_seed(), help="by default the commit")


def pytest_configure(config):
    config.addinivalue_line("markers", "matrix: without --all, one in eight of its cases runs")
    config.addinivalue_line("markers", "slow: likewise, but it may not run at all")
    if stem := config.getoption("--module"):
        modules.install(stem)
    if config.getoption("--instant-failures") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(InstantFailures())


class InstantFailures:
    """A run that is stopped at a time limit never reaches pytest's summary."""

    def pytest_runtest_logreport(self, report):
        if report.failed:
            print(f"\nFAILED {report.nodeid}\n{report.longreprtext[-1500:]}", flush=True)


@pytest.hookimpl(trylast=True)  # After -k, so that the sample is of what was asked for.
def pytest_collection_modifyitems(config, items):
    if config.getoption("--all"):
        return
    kept = selection.select(
        items, config.getoption("--seed"), everything=config.getoption("--sample")
    )
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.write_line(
        f"To draw these cases again, pass --seed {config.getoption('--seed')}"
    )


def pytest_generate_tests(metafunc):
    if "implementation" in metafunc.fixturenames:
        only_native = metafunc.config.getoption("--module")
        metafunc.parametrize("implementation", ["native"] if only_native else ["native", "xla"])


@pytest.fixture(scope="session")
def seed(pytestconfig):
    return pytestconfig.getoption("--seed")


@pytest.fixture
def strict():
    from tests.support import harness  # Not before `--module` is installed.

    with harness.strict_promotion():
        yield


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
