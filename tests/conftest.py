import functools
import gc
import os

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from tests.support import modules, selection

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 4)
# JAX's caches hold millions of objects, and a full garbage collection takes a second to visit them.
gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption(
        "--module",
        help="a module built for tests, without its suffix, to run in place of the CPU backend",
    )
    parser.addoption("--sample", action="store_true", help="sample every parametrised test")
    parser.addoption("--all", action="store_true", help="run every case of every test")
    parser.addoption("--no-twins", action="store_true", help='leave out implementation="xla"')
    parser.addoption("--instant-failures", action="store_true", help="print each as it happens")
    parser.addoption("--seed", help="by default the commit, JAX's version and the module")
    parser.addoption("--compilation-cache", help="a folder for JAX's persistent cache")
    parser.addoption("--as-on-a-card", action="store_true", help="select a real GPU's tests")


def pytest_configure(config):
    for name, meaning in selection.MARKS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    config.option.seed = config.option.seed or selection.default_seed(config.option.module)
    if folder := config.option.compilation_cache:
        jax.config.update("jax_compilation_cache_dir", os.path.abspath(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if config.option.module:
        modules.install(config.option.module)
    if config.option.instant_failures and not hasattr(config, "workerinput"):
        config.pluginmanager.register(InstantFailures())


class InstantFailures:
    """A run that is stopped at a time limit never reaches pytest's summary."""

    def pytest_runtest_logreport(self, report):
        if report.failed:
            print(f"\nFAILED {report.nodeid}\n{report.longreprtext[-1500:]}", flush=True)


def backend_marks(config):
    """Those of `selection.BACKEND_MARKS` whose tests can run."""
    from tests.support import harness  # Not before `--module` is installed.

    if config.option.as_on_a_card or jax.default_backend() == "gpu":
        return {"gpu", "card"}
    if not harness.backend().is_gpu:
        return {"cpu"}
    return {"gpu", "simulator"} if harness.is_simulated() else {"gpu"}


@pytest.hookimpl(trylast=True)  # After -k, so that the sample is of what was asked for.
def pytest_collection_modifyitems(config, items):
    marks = functools.partial(backend_marks, config)
    chosen = [item for item in items if selection.applies(item, marks)]
    if config.option.no_twins or config.option.module:  # A plain form calls no kernel.
        chosen = [item for item in chosen if not selection.is_twin(item)]
    if not config.option.all:
        chosen = selection.select(chosen, config.option.seed, everything=config.option.sample)
    kept = set(chosen)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.write_line(f"To draw these cases again, pass --seed {config.option.seed}")


def pytest_generate_tests(metafunc):
    """A test that takes `implementation` runs with both, unless it lists its own."""
    listed = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "implementation" in metafunc.fixturenames and "implementation" not in listed:
        metafunc.parametrize("implementation", ["native", "xla"])


@pytest.fixture(scope="session")
def seed(pytestconfig):
    return pytestconfig.option.seed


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


@pytest.fixture
def really_compile():
    """A program from the persistent cache makes no dump, and has the names it was stored with."""
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    yield
    jax.config.update("jax_enable_compilation_cache", True)
    compilation_cache.reset_cache()
