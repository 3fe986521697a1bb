#!/usr/bin/env bash
# Builds this platform's wheels and the sdist into dist/, with tools that it keeps in build/wheel.
# Build isolation is off: an isolated build has new paths each time, so it would miss in ccache.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$PWD/build/wheel
tools=$work/python3.12/bin
machine=$(uname -m)

command -v micromamba >/dev/null || { echo "Install micromamba to build the wheels." >&2; exit 1; }

# Creates the conda environment $1 with the packages that follow, unless it already has that list.
environment() {
  local folder=$work/$1
  shift
  [ "$(cat "$folder/.packages" 2>/dev/null)" != "$*" ] || return 0
  rm -rf "$folder"
  micromamba create -q -y -p "$folder" -c conda-forge "$@"
  echo "$*" >"$folder/.packages"
}

set_up_python() {
  environment "python$1" "python=$1" "pip>=25.1"
  local python=$work/python$1/bin/python
  "$python" -c 'import sys, tomllib
print(*tomllib.load(sys.stdin.buffer)["build-system"]["requires"], sep="\n")' \
    <pyproject.toml >"$work/requires.txt"
  "$python" -m pip install -q --root-user-action ignore --no-warn-script-location \
    -r "$work/requires.txt" "${@:2}"
}

set_up_linux() {
  local platform=linux-${machine/x86_64/64} bin=$work/compiler/bin
  environment compiler ccache "gxx_impl_$platform=12" "sysroot_$platform=2.28"
  # nvcc looks for these names.
  ln -sf "$machine-conda-linux-gnu-gcc" "$bin/gcc"
  ln -sf "$machine-conda-linux-gnu-g++" "$bin/g++"
  # Stop conda's GCC from adding its library folder to each module's RPATH.
  sed -i 's/-rpath [^ }]*//' "$("$bin/gcc" -print-file-name=specs)"
  # manylinux_2_28's libstdc++ is older than this compiler's, so link it statically and hide it.
  echo '{ global: PyInit_*; local: *; };' >"$work/exports.map"
  export CXX=$bin/g++ LDFLAGS="-static-libstdc++ -Wl,--version-script=$work/exports.map"
  repair=(auditwheel repair --only-plat --plat "manylinux_2_28_$machine")

  [ "${JAXDEFORM_GPU:-}" != none ] || return 0
  set_up_python 3.12 --group cuda
  export CUDA_HOME=$work/python3.12/lib/python3.12/site-packages/nvidia/cu13
  # A cubin also runs on later GPUs of the same major version. sm_110 exists only on Arm machines.
  local backends=cuda archs=sm_75,sm_80,sm_90,sm_100,sm_110,sm_120
  if [ "$machine" = x86_64 ]; then  # JAX's ROCm plugins exist only there.
    backends=cuda,rocm
    archs=sm_75,sm_80,sm_90,sm_100,sm_120,gfx90a,gfx942,gfx950,gfx11-generic,gfx12-generic,gfx1250
    ROCM_PATH=$(PATH=$tools:$PATH tools/rocm_path.sh build/hip-clang22 22)
    export ROCM_PATH
  fi
  export JAXDEFORM_GPU=${JAXDEFORM_GPU:-$backends} JAXDEFORM_GPU_ARCHS=${JAXDEFORM_GPU_ARCHS:-$archs}
}

set_up_macos() {
  environment compiler ccache
  export MACOSX_DEPLOYMENT_TARGET=11.0 JAXDEFORM_GPU=none
  repair=(delocate-wheel --require-archs "$machine")
}

set_up_python 3.12 --group wheel
if [ "$(uname -s)" = Darwin ]; then set_up_macos; else set_up_linux; fi
set_up_python 3.11 --group build

export PATH=$work/compiler/bin:$tools:$PATH CMAKE_CXX_COMPILER_LAUNCHER=ccache
export CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1 CCACHE_COMPILERCHECK="%compiler% --version"
# Use ccache's depend mode, since nvcc's preprocessed text shows only one architecture's branches.
export CCACHE_DEPEND=1

rm -rf "$work/unrepaired" dist/jaxdeform-*
for version in 3.12 3.11; do
  rm -rf "$work/objects"
  "$work/python$version/bin/python" -m build --wheel --no-isolation --outdir "$work/unrepaired" \
    -Cbuild-dir="$work/objects"
done
for wheel in "$work"/unrepaired/*.whl; do
  "${repair[@]}" --wheel-dir dist "$wheel"
done
abi3audit --strict --summary dist/jaxdeform-*-abi3-*.whl
python -m build --sdist --no-isolation --outdir dist
ls -l dist
