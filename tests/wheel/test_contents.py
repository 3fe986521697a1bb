"""What the files hold. `make wheel` itself has run auditwheel and abi3audit on them."""

import collections
import email
import importlib.util
import re
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.support.processes import ROOT
from tests.wheel.release import (
    AMD_ARCHS,
    ARCHS,
    HIP_COMPILER,
    IS_LINUX,
    MODULES,
    NAME,
    SDIST,
    WHEELS,
    cuda_only,
    rocm_only,
)

each_wheel = pytest.mark.parametrize("wheel", WHEELS.values(), ids=WHEELS)


def files_in(*folders):
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file()]
    return {str(path.relative_to(ROOT)) for path in paths if path.suffix != ".pyc"}


def extract_modules(wheel, folder):
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if name.endswith(".so")]
        return {Path(name).name.split(".")[0]: archive.extract(name, folder) for name in names}


def metadata_of(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return email.message_from_string(archive.read(f"{NAME}.dist-info/METADATA").decode())


@each_wheel
def test_a_wheel_holds_the_package_and_fits_on_pypi(wheel, tmp_path):
    assert wheel.stat().st_size < 80e6
    assert set(extract_modules(wheel, tmp_path)) == MODULES
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.startswith(f"{NAME}.dist-info")}
    assert {name for name in names if not name.endswith((".so", "/"))} == files_in("jaxdeform")


@each_wheel
@pytest.mark.parametrize(
    ("component", "holder", "licence"),
    [
        ("nanobind", "Wenzel Jakob", "BSD-3-Clause"),
        ("robin_map", "Thibaut Goetghebuer-Planchon", "MIT"),
        ("xla", "The OpenXLA Authors", "Apache-2.0"),
        ("cudart", "NVIDIA", "LicenseRef-NVIDIA-Proprietary"),
        ("hip", "Advanced Micro Devices", "MIT"),
        ("rocm_device_libs", "Advanced Micro Devices", "NCSA"),
    ],
)
def test_a_wheel_carries_the_notices_of_what_it_links(wheel, component, holder, licence):
    metadata, path = metadata_of(wheel), f"licenses/{component}.txt"
    assert licence in metadata["License-Expression"].split(" AND ")
    assert {"LICENSE", "NOTICE", path} <= set(metadata.get_all("License-File"))
    with zipfile.ZipFile(wheel) as archive:
        assert holder in archive.read(f"{NAME}.dist-info/licenses/{path}").decode()
        assert path in archive.read(f"{NAME}.dist-info/licenses/NOTICE").decode()


@each_wheel
def test_the_description_is_the_readme_without_relative_links(wheel):
    metadata = metadata_of(wheel)
    assert metadata["Description-Content-Type"] == "text/markdown"
    assert metadata.get_payload().startswith("# jaxdeform\n")
    assert not re.findall(r"\]\((?!https://)[^)]*\.\w+[^)]*\)", metadata.get_payload())


@pytest.mark.skipif(not IS_LINUX, reason="it reads ELF files")
@each_wheel
def test_a_module_keeps_to_itself(wheel, tmp_path):
    """A runtime that it exported or loaded would get mixed up with another package's."""
    from elftools.elf.elffile import ELFFile

    for name, path in extract_modules(wheel, tmp_path).items():
        with open(path, "rb") as file:
            elf = ELFFile(file)
            dynamic = elf.get_section_by_name(".dynamic")
            tags = {tag["d_tag"] for tag in dynamic.iter_tags()}
            assert not [x for x in dynamic.iter_tags("DT_NEEDED") if re.search("hip|cud", x.needed)]
            symbols = elf.get_section_by_name(".dynsym").iter_symbols()
            exported = {symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}
        assert not tags & {"DT_RPATH", "DT_RUNPATH"}
        assert exported == {f"PyInit_{name}"}


@cuda_only
@each_wheel
def test_every_cuda_source_has_every_architecture_and_ptx(wheel, tmp_path):
    (toolkit,) = importlib.util.find_spec("nvidia.cu13").submodule_search_locations
    module = extract_modules(wheel, tmp_path)["_cuda"]
    command = [f"{toolkit}/bin/cuobjdump", "--list-elf", "--list-ptx", module]
    found = re.findall(r"sm_\d+\.(?:cubin|ptx)", subprocess.check_output(command, text=True))
    sources = len([*ROOT.glob("kernels/gpu/*.cu"), *ROOT.glob("cpp/**/*.cu")])
    expected = [*(f"{arch}.cubin" for arch in ARCHS), f"{ARCHS[-1]}.ptx"]
    assert collections.Counter(found) == dict.fromkeys(expected, sources)


@rocm_only
def test_every_amd_architecture_has_every_kernel_and_no_fault(tmp_path):
    module = extract_modules(WHEELS["cp312-abi3"], tmp_path)["_rocm"]
    command = [sys.executable, "-m", "tools.amd_code", HIP_COMPILER, module]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    counts = {arch: count for count, arch in re.findall(r"(\d+) kernels for ([\w-]+)", printed)}
    assert sorted(counts) == sorted(AMD_ARCHS) and len(set(counts.values())) == 1


@cuda_only
def test_no_cuda_architecture_spills(tmp_path):
    module = extract_modules(WHEELS["cp312-abi3"], tmp_path)["_cuda"]
    subprocess.run([sys.executable, "tools/machine_code.py", module], cwd=ROOT, check=True)


def test_the_sdist_holds_the_sources_and_nothing_built():
    with tarfile.open(SDIST) as archive:
        names = {name.removeprefix(f"{NAME}/") for name in archive.getnames()}
    assert names >= {"CMakeLists.txt", "pyproject.toml", *files_in("cpp", "jaxdeform", "kernels")}
    assert names >= {"NOTICE", "README.md", "tools/description.py", *files_in("licenses")}
    assert not [name for name in names if name.startswith(("build/", "dist/", ".venv"))]
