"""The CPU kernels outside Python: NEON under qemu-user, and the threads under TSan."""

import functools
import platform
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdeform._core.backends import BACKENDS
from tests.native.test_threads import THREADED
from tests.support import calls
from tests.support.cases import OPS, SAMPLERS
from tests.support.harness import assert_matches_oracle
from tests.support.processes import ROOT

# In the order of the C++ enums.
DTYPES = ["float32", "bfloat16", "float16", "float64", "int32", "uint16", "uint8", "bool"]
DIRECTIONS = ["forward", "tangent", "backward"]


def build(name, *options):
    folder = ROOT / "build" / f"driver-{name}"
    configure = ["cmake", "-S", ROOT / "tests/driver", "-B", folder, "-G", "Ninja"]
    subprocess.run([*configure, *options], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)
    return folder / "driver"


@pytest.fixture(scope="module")
def on_arm():
    missing = [tool for tool in ("qemu-aarch64", "aarch64-linux-gnu-g++") if not shutil.which(tool)]
    assert not missing, "install Debian's qemu-user and g++-aarch64-linux-gnu"
    options = {
        "SYSTEM_NAME": "Linux",
        "SYSTEM_PROCESSOR": "aarch64",
        "CXX_COMPILER": "aarch64-linux-gnu-g++",
        "BUILD_TYPE": "Release",
        "EXE_LINKER_FLAGS": "-static",
    }
    return ["qemu-aarch64", build("neon", *(f"-DCMAKE_{k}={x}" for k, x in options.items()))]


@pytest.fixture(scope="module")
def under_tsan():
    driver = build("tsan", "-DCMAKE_CXX_FLAGS=-fsanitize=thread -O1 -g1")
    return ["setarch", platform.machine(), "-R", driver]  # TSan needs addresses that it expects.


def listed(numbers):
    return " ".join(map(str, [len(numbers), *numbers]))


def buffer(kind, x):
    header = f"{kind} {DTYPES.index(x.dtype.name)} {listed(x.shape)}\n".encode()
    return header + (b"" if kind == "result" else np.asarray(x).tobytes())


def attribute(name, x):
    if np.ndim(x):
        return f"list {name} {listed(x)}\n".encode()
    kind = {"U": "string", "b": "bool", "i": "int", "f": "float"}[np.asarray(x).dtype.kind]
    return f"{kind} {name} {int(x) if kind == 'bool' else x}\n".encode()


def run_in(command, threads, reports, call):
    items = [buffer("operand", x) for x in call.operands.values()]
    items += [buffer("result", x) for x in call.results.values()]
    items += [attribute(*pair) for pair in call.config().items()]
    *op, direction, _ = call.target.split("_")[2:]
    arguments = ["_".join(op), str(DIRECTIONS.index(direction)), str(threads)]
    done = subprocess.run([*command, *arguments], input=b"".join(items), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    reports.append(done.stderr.decode().split())
    results, offset = [], 0
    for x in call.results.values():
        results.append(np.frombuffer(done.stdout, x.dtype, x.size, offset).reshape(x.shape))
        offset += results[-1].nbytes
    return results


def check(case, command, threads):
    """Returns each pass's instruction set, and how many helper threads it started."""
    reports = []
    run = functools.partial(run_in, command, threads, reports)
    assert_matches_oracle(case, *jax.device_get(calls.intercept(case, run, BACKENDS["cpu"])))
    assert len(reports) >= 2
    return reports


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64])
@pytest.mark.parametrize("name", OPS | SAMPLERS)
def test_neon(on_arm, name, dtype):
    with jax.enable_x64(dtype == jnp.float64):
        for sizes in [{}] if name == "prelu" else [{"channels": n} for n in (3, 7, 76)]:
            case = (OPS | SAMPLERS)[name](**sizes).astype(dtype, dtype)
            assert {isa for isa, _ in check(case, on_arm, 2)} == {"neon"}


@pytest.mark.parametrize("name", THREADED)
def test_no_data_race(under_tsan, name):
    assert all(int(helpers) > 0 for _, helpers in check(THREADED[name](), under_tsan, 7))
