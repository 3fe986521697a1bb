"""The files that a release has for this platform."""

import os
import platform
import sys
import tomllib

import pytest

from tests.support.processes import ROOT

DIST = ROOT / "dist"
NAME = "jaxdeform-" + tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
IS_LINUX = sys.platform == "linux"
PLATFORM = f"{'manylinux_2_28' if IS_LINUX else 'macosx_11_0'}_{platform.machine()}"
WHEELS = {abi: DIST / f"{NAME}-{abi}-{PLATFORM}.whl" for abi in ("cp311-cp311", "cp312-abi3")}
SDIST = DIST / f"{NAME}.tar.gz"
ARCHS = ["sm_75", "sm_80", "sm_90", "sm_100", "sm_110", "sm_120"]
AMD_ARCHS = ["gfx90a", "gfx942", "gfx950", "gfx11-generic", "gfx12-generic", "gfx1250"]
HAS_CUDA = IS_LINUX and os.environ.get("JAXDEFORM_GPU") != "none"
HAS_ROCM = HAS_CUDA and platform.machine() == "x86_64"
if platform.machine() == "x86_64":
    ARCHS.remove("sm_110")
MODULES = {"_cpu", *["_cuda"] * HAS_CUDA, *["_rocm"] * HAS_ROCM}
HIP_COMPILER = ROOT / "build/hip-clang22"

cuda_only = pytest.mark.skipif(not HAS_CUDA, reason="these wheels have no CUDA kernels")
rocm_only = pytest.mark.skipif(not HAS_ROCM, reason="these wheels have no HIP kernels")
