"""Which compiler and which architectures an install chooses, on made-up machines."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has GPU backends")

TOOLS = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
CUDA_12, CUDA_13 = (52, 70, 75, 80, 86, 90), (75, 80, 86, 90, 100, 120)


class Machine:
    """A folder that stands for the root of a machine. Its compilers compile nothing."""

    def __init__(self, root):
        self.root = root
        self.environment = {"PATH": f"{root}/usr/bin{os.pathsep}{os.defpath}", "HOME": str(root)}
        # An environment with the build's requirements, and no other packages.
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", root / "venv"], check=True)
        (self.packages,) = root.glob("venv/lib/python*/site-packages")
        for name in "jaxlib", "nanobind":
            (self.packages / name).symlink_to(Path(__import__(name).__file__).parent)

    def write(self, path, text=""):
        path = self.root / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
        return str(path)

    def add_nvidia_cards(self, *capabilities, driver="580.65.06"):
        self.write("dev/nvidiactl")
        rows = "".join(f"echo {x}, {driver}\n" for x in capabilities)
        self.write("usr/bin/nvidia-smi", f"#!/bin/sh\n{rows}")

    def add_nvcc(self, folder, archs):
        self.write(f"{folder}/lib/libcudart_static.a")
        listing = " ".join(f"sm_{x}" for x in archs)
        script = f"echo release {12 if archs == CUDA_12 else 13}.0, {listing}\n"
        script += f"echo '#$ TOP={self.root / folder}' >&2\n"
        return self.write(f"{folder}/bin/nvcc", f"#!/bin/sh\n{script}")

    def add_nvcc_from_pypi(self):
        return self.add_nvcc(self.packages / "nvidia/cu13", CUDA_13)

    def add_amd_cards(self, *versions):
        for i, version in enumerate([0, *versions]):  # The first node is the processor.
            properties = f"simd_count 4\ngfx_target_version {version}\nvendor_id 4098\n"
            self.write(f"sys/class/kfd/kfd/topology/nodes/{i}/properties", properties)

    def add_hip_compiler(self, path, unknown="nothing"):
        refuse = f"*{unknown}*) echo error: unsupported {unknown} >&2; exit 1;;"
        return self.write(path, f'#!/bin/sh\ncase "$*" in {refuse} *" -E "*) ;; *) exit 1;; esac\n')

    def cmake(self, *arguments):
        done = subprocess.run(
            [shutil.which("cmake", path=TOOLS), *arguments],
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return done.returncode, " ".join(done.stdout.split())

    def configure(self, gpu="auto", archs="", *more):
        options = {"CPU": "OFF", "GPU": gpu, "GPU_ARCHS": archs, "SYSTEM_ROOT": self.root}
        return self.cmake(
            *("-S", ROOT, "-B", self.root / "build", "-G", "Ninja", *more),
            f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja', path=TOOLS)}",
            f"-DPython_EXECUTABLE={self.root}/venv/bin/python",
            "-DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF",
            *(f"-DJAXDEFORM_{name}={value}" for name, value in options.items()),
        )

    def choices(self, *arguments):
        """The architectures and the compiler of each backend."""
        status, log = self.configure(*arguments)
        assert status == 0, log
        return re.findall(r"building _\w+ for (\S+) with (\S+)", log)


@pytest.fixture
def machine(tmp_path):
    if any(shutil.which(x, path=os.defpath) for x in ("nvcc", "hipcc", "amdclang++", "nvidia-smi")):
        pytest.skip("this machine's own GPU tools would be found")
    return Machine(tmp_path)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("cards", "driver", "archs", "chosen"),
    [
        (["7.0"], "580.65.06", "sm_70", "path"),
        (["8.6", "9.0", "8.6"], "580.65.06", "sm_86/sm_90", "pypi"),
        (["8.0"], "550.54.15", "sm_80", "path"),  # That driver cannot run CUDA 13.
        (["10.3"], "580.65.06", "sm_100", "pypi"),
        ([], "", "sm_80/sm_90/sm_100", "pypi"),
    ],
)
def test_nvidia_cards_get_code_and_nothing_else_does(cards, driver, archs, chosen, machine):
    machine.add_nvidia_cards(*cards, driver=driver)
    nvccs = {"path": machine.add_nvcc("usr", CUDA_12), "pypi": machine.add_nvcc_from_pypi()}
    assert machine.choices("cuda") == [(archs, nvccs[chosen])]


@pytest.mark.parametrize(
    ("cards", "driver", "why"),
    [
        (["7.0", "8.0"], "580.65.06", "does not compile for sm_70"),
        (["8.0"], "550.54.15", "is too new for driver 550"),
    ],
)
def test_a_card_that_no_nvcc_serves_stops_only_a_build_that_asked(cards, driver, why, machine):
    machine.add_nvidia_cards(*cards, driver=driver)
    machine.add_nvcc_from_pypi()
    for gpu, expected_status in ("cuda", 1), ("auto", 0):
        status, log = machine.configure(gpu)
        assert status == expected_status and "building _cuda" not in log
        assert why in log and "need CUDA 12" in log


def test_nvcc_may_be_a_wrapper_script(machine):
    machine.add_nvidia_cards("9.0")
    nvcc = machine.add_nvcc("opt/toolkit", CUDA_13)
    wrapper = machine.write("usr/bin/nvcc", f'#!/bin/sh\nexec {nvcc} "$@"\n')
    assert machine.choices() == [("sm_90", wrapper)]


@pytest.mark.matrix
@pytest.mark.parametrize(
    "path", ["opt/rocm/bin/hipcc", "opt/rocm/lib/llvm/bin/amdclang++", "usr/bin/amdclang++"]
)
def test_amd_cards_get_code_and_nothing_else_does(path, machine):
    machine.add_amd_cards(90010, 120001, 90010)
    compiler = machine.add_hip_compiler(path)
    machine.environment["HSA_OVERRIDE_GFX_VERSION"] = ""
    assert machine.choices() == [("gfx90a/gfx1201", compiler)]
    machine.environment["HSA_OVERRIDE_GFX_VERSION"] = "11.0.0"
    assert machine.choices() == [("gfx1100", compiler)]


def test_a_rocm_from_pip_is_found_in_an_isolated_build(machine):
    machine.add_amd_cards(90402)
    machine.add_hip_compiler("opt/rocm/bin/hipcc")
    compiler = machine.add_hip_compiler(machine.packages / "_rocm_sdk_core/lib/llvm/bin/amdclang++")
    # As pip does it: the build's requirements are on the path, and the environment's packages not.
    hide = f"import sys; sys.path.remove({str(machine.packages)!r})"
    isolated = Path(machine.write("isolated/sitecustomize.py", hide)).parent
    for name in "jaxlib", "nanobind":
        (isolated / name).symlink_to(machine.packages / name)
    machine.environment["PYTHONPATH"] = str(isolated)
    assert machine.choices() == [("gfx942", compiler)]


def test_a_hip_compiler_that_is_too_old_for_the_card_is_passed_over(machine):
    machine.add_amd_cards(90500)
    machine.add_hip_compiler("opt/rocm/bin/hipcc", unknown="gfx950")
    status, log = machine.configure("rocm")
    assert status and "no HIP compiler here compiles for gfx950" in log
    assert machine.choices("auto") == []
    compiler = machine.add_hip_compiler("usr/bin/hipcc")
    assert machine.choices("rocm") == [("gfx950", compiler)]


def test_both_backends_share_one_list_of_architectures(machine):
    nvcc, hipcc = machine.add_nvcc("usr", CUDA_13), machine.add_hip_compiler("usr/bin/hipcc")
    choices = machine.choices("cuda,rocm", "sm_90,gfx942,sm_80")
    assert choices == [("sm_80/sm_90", nvcc), ("gfx942", hipcc)]


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "installs"), [("auto", True), ("rocm", False)])
def test_a_failed_compilation_stops_only_an_install_that_asked_for_it(gpu, installs, machine):
    machine.add_amd_cards(90402)
    machine.add_hip_compiler("usr/bin/hipcc")
    assert machine.choices(gpu, "", "-DSKBUILD=2", "-DCMAKE_CXX_FLAGS_RELEASE=-O0")
    assert (machine.cmake("--build", machine.root / "build")[0] == 0) == installs
    if installs:
        status, log = machine.cmake("--install", machine.root / "build", "--prefix", machine.root)
        assert status == 0 and "without its rocm backend" in log
