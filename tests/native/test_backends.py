"""Which code runs where, and what users are told when the kernels are missing."""

import shlex
import sys
import tomllib
import types
import warnings

import jax
import pytest

from jaxdeform._core import backends, lowering, settings
from tests.support import calls, processes
from tests.support.cases import OPS
from tests.support.harness import assert_matches_oracle, both_passes, native_calls

CASE = OPS["deform_attention"]()


@pytest.fixture
def install(monkeypatch):
    """Stands a backend in for the one that a platform has."""

    def set_backend(platform, backend):
        monkeypatch.setitem(backends.BACKENDS, platform, backend)
        lowering._warn_of_fallback.cache_clear()
        jax.clear_caches()

    yield set_backend
    jax.clear_caches()


def lower_for(platform, case=CASE, **options):
    traced = jax.jit(both_passes(case, **options)).trace(case.cotangent, *case.operands)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def test_falling_back_warns_once_and_is_right(install):
    install(backends.platform_of(jax.devices()[0]), backends._load("absent"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for case in CASE, OPS["prelu"]():
            assert_matches_oracle(case, *jax.jit(both_passes(case))(case.cotangent, *case.operands))
    (warning,) = caught
    assert "was not built" in str(warning.message) and "pip install ." in str(warning.message)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "rocm", "tpu"])
def test_asking_for_missing_kernels_says_why(install, platform):
    if platform != "tpu":
        install(platform, backends.Backend(None, why_missing="the reason"))
    reason = "has no kernels" if platform == "tpu" else "the reason"
    with pytest.raises(RuntimeError, match=f'deform_attention: implementation="native".*{reason}'):
        lower_for(platform, implementation="native")


def test_a_tpu_gets_plain_jax_without_a_warning():
    assert not native_calls(lower_for("tpu"))


@pytest.mark.matrix
@pytest.mark.parametrize("platform", ["cuda", "rocm"])
@pytest.mark.parametrize("name", OPS)
def test_each_gpu_lowers_to_its_targets(install, platform, name):
    install(platform, calls.GPU_STAND_IN)
    text = lower_for(platform, OPS[name]())
    assert f"jaxdeform_gpu_{name}_forward_v" in text
    assert f"jaxdeform_gpu_{name}_backward_v" in text


def test_plain_jax_on_a_gpu_is_deterministic_only_by_xlas_flag(monkeypatch):
    options = {"implementation": "xla", "deterministic_grad": True}
    assert not native_calls(lower_for("cpu", **options))
    with pytest.raises(ValueError, match=r"deterministic_grad.*xla_gpu_deterministic_ops"):
        lower_for("cuda", **options)
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    assert not native_calls(lower_for("cuda", **options))


# Whether XLA takes each to ask for determinism.
SPELLINGS = {
    "--xla_gpu_deterministic_ops": True,
    '--xla_gpu_deterministic_ops="true"': True,
    "--xla_dump_hlo_pass_re='a b' --xla_gpu_deterministic_ops='1'": True,
    " \n--xla_gpu_exclude_nondeterministic_ops=TRUE\n": True,
    "--xla_gpu_deterministic_ops --xla_gpu_deterministic_ops='false'": False,
    '--xla_dump_hlo_pass_re="\\" --xla_gpu_deterministic_ops"': False,
    "--xla_dump_hlo_as_text stops --xla_gpu_deterministic_ops": False,
}


@pytest.mark.parametrize("flags", SPELLINGS)
def test_xlas_flag_is_seen_in_the_variable_and_in_a_file(flags, monkeypatch, tmp_path):
    (tmp_path / "flags").write_text(flags)
    for value in flags, str(tmp_path / "flags"):
        monkeypatch.setenv("XLA_FLAGS", value)
        assert settings.xla_is_deterministic() == SPELLINGS[flags]


@pytest.mark.slow
@pytest.mark.parametrize("flags", SPELLINGS)
def test_xla_reads_those_spellings_likewise(flags):
    code = """
import jax.extend.backend
options = jax.extend.backend.get_compile_options(1, 1).SerializeAsString()
print(b"\\xa0\\x09\\x01" in options or b"\\xc8\\x12\\x01" in options)  # Fields 148 and 297, true.
"""
    printed = processes.output(processes.python("-c", code, XLA_FLAGS=flags))
    assert printed.strip() == str(SPELLINGS[flags])


@pytest.mark.parametrize("step", [-1, 1], ids=["old", "new"])
def test_a_binary_of_another_revision_is_refused(step, monkeypatch):
    stale = types.SimpleNamespace(__file__="_cuda.so", revision=backends._REVISION + step)
    monkeypatch.setitem(sys.modules, "jaxdeform._cuda", stale)
    with pytest.raises(ImportError, match=r"cuda backend is stale: _cuda\.so.*pip install"):
        backends._load("cuda")


def test_an_unknown_instruction_set_is_refused():
    process = processes.python("-c", "import jaxdeform", JAXDEFORM_CPU_ISA="mmx")
    assert "JAXDEFORM_CPU_ISA must be one of" in processes.output(process, status=1)


def test_extras_are_imported_only_when_used_and_named_when_missing():
    code = """
import sys, pytest, jaxdeform
for module, package, extra in [("layers", "flax", "flax"), ("plot", "matplotlib", "plot")]:
    assert package not in sys.modules
    sys.modules[package] = None
    with pytest.raises(ImportError, match=f"`{extra}` extra"):
        getattr(jaxdeform, module)
with pytest.raises(ImportError, match="needs flax, from jaxdeform's `models` extra"):
    from jaxdeform import models
"""
    processes.output(processes.python("-c", code))


# How a Flax fails under a JAX that has dropped something that it uses.
@pytest.mark.slow
@pytest.mark.parametrize(
    "source", ["from jax.tree_util import _gone", "import jax._gone", "import jax; jax._gone"]
)
def test_a_flax_that_cannot_import_names_the_versions_that_can(source, tmp_path):
    (tmp_path / "flax").mkdir()
    (tmp_path / "flax" / "__init__.py").write_text(source)
    process = processes.python("-c", "from jaxdeform import layers", PYTHONPATH=str(tmp_path))
    error = processes.output(process, status=1).splitlines()[-1]
    assert error.startswith("ImportError: jaxdeform.layers") and "_gone" in error
    assert f"under jax {jax.__version__}" in error
    project = tomllib.loads((processes.ROOT / "pyproject.toml").read_text())["project"]
    pair = [x for x in project["optional-dependencies"]["flax"] if x.startswith(("flax", "jax"))]
    assert f"pip install --upgrade {shlex.join(pair)}" in error
