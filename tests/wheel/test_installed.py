"""The wheels in new environments outside the checkout, with no compiler on the path."""

import contextlib
import os
import shutil
import subprocess

import pytest

from tests.support import snippets
from tests.support.processes import ROOT
from tests.wheel.release import (
    AMD_ARCHS,
    ARCHS,
    DIST,
    HAS_CUDA,
    HAS_ROCM,
    HIP_COMPILER,
    WHEELS,
    cuda_only,
    rocm_only,
)

LAYER = """
import jax.numpy as jnp
from flax import nnx
from jaxdeform import layers
assert layers.DeformConv(2, 4, 3, rngs=nnx.Rngs(0))(jnp.ones((5, 6, 2))).shape == (5, 6, 4)
"""
# The files that the README's detector reads. A folder takes precedence over a Hugging Face id.
DETECTORS_FILES = """
from flax import nnx
from jaxdeform import models
from PIL import Image
backbone = {"hidden_size": 24, "num_hidden_layers": 1, "image_size": 56}
config = {"backbone_config": backbone, "num_queries": 4, "group_detr": 1, "decoder_layers": 1}
model = models.RFDetr(config, rngs=nnx.Rngs(0))
model.id2label = {0: "cat", 1: "dog"}
model.class_embed.bias[0] = 9.0
model.save_pretrained("Roboflow/rf-detr-base")
Image.new("RGB", (60, 40)).save("cat.jpg")
"""


def run(python, *arguments, **environment):
    """All that it prints. It runs beside its environment, which is the whole of its path."""
    inherited = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        [python, *arguments],
        cwd=python.parents[2],
        env={**inherited, "PATH": str(python.parent), **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


@contextlib.contextmanager
def environment_with(version, folder, *requirements):
    create = ["micromamba", "create", "-qy", "-p", folder / "base", "-c", "conda-forge"]
    try:
        subprocess.run([*create, f"python={version}"], check=True)
        subprocess.run([folder / "base/bin/python", "-m", "venv", folder / "venv"], check=True)
        python = folder / "venv/bin/python"
        run(python, "-m", "pip", "install", "--only-binary=:all:", "--no-compile", *requirements)
        yield python
    finally:
        shutil.rmtree(folder)  # Gigabytes, which pytest would keep.


def assert_works(python, **environment):
    assert run(python, "-W", "error", "-c", "import jaxdeform") == ""
    report = run(python, "-m", "jaxdeform", **environment)
    assert "cpu: loaded" in report and "(cpu): ok" in report
    assert (f"cuda: loaded, built for {'/'.join(ARCHS)}\n" in report) == HAS_CUDA
    assert (f"rocm: loaded, built for {'/'.join(AMD_ARCHS)}\n" in report) == HAS_ROCM


@pytest.mark.parametrize(
    ("version", "abi", "jax"),
    [("3.11", "cp311-cp311", "jax==0.10.2"), ("3.14", "cp312-abi3", "jax")],
    ids=["oldest", "newest"],
)
def test_a_plain_install(version, abi, jax, tmp_path):
    with environment_with(version, tmp_path, WHEELS[abi], jax) as python:
        assert_works(python)
        choose = "-m", "pip", "download", "--no-deps", "--no-index", "-f", DIST, "jaxdeform"
        assert WHEELS[abi].name in run(python, *choose)
        run(python, "-m", "pip", "install", "--only-binary=:all:", f"{WHEELS[abi]}[flax]")
        run(python, "-c", LAYER)
        run(python, "-m", "pip", "install", "--only-binary=:all:", f"{WHEELS[abi]}[models]")
        run(python, "-c", DETECTORS_FILES)
        (lines,) = [x for x in snippets.blocks(ROOT / "README.md") if "from_pretrained" in x]
        assert "'cat'" in run(python, "-c", lines)


@pytest.mark.parametrize(
    "plugin",
    [
        pytest.param([f"{WHEELS['cp312-abi3']}[cuda]"], marks=cuda_only, id="cuda"),
        pytest.param(["jax[rocm7-local]", "pyelftools"], marks=rocm_only, id="rocm"),
    ],
)
def test_an_install_for_a_gpu(plugin, tmp_path):
    wheel = f"{WHEELS['cp312-abi3']}[models]"
    tools = "flatbuffers", "hypothesis", "optax", "pytest"
    with environment_with("3.12", tmp_path, wheel, *plugin, *tools) as python:
        assert_works(python, JAX_PLATFORMS="cpu")
        # Without the checkout's jaxdeform/, so that they can only import the wheel's.
        for folder in "examples", "tests":
            shutil.copytree(ROOT / folder, tmp_path / folder)
        shutil.copy(ROOT / "pyproject.toml", tmp_path)
        # The stand-ins for ROCm's libraries take a C compiler.
        path = os.pathsep.join([str(python.parent), os.defpath])
        environment = {"JAX_PLATFORMS": "cpu", "ROCM_PATH": str(HIP_COMPILER), "PATH": path}
        # The handlers' refusals are exceptions, thrown by the module's own C++ runtime.
        for tests in "tests/gpu_compile", "tests/native/test_handlers.py":
            print(run(python, "-m", "pytest", "-q", "--sample", tests, **environment))
