#!/bin/sh
# Prints the path of a HIP compiler that knows gfx942 and gfx1100, and installs one in the folder $1
# if ROCm is absent: conda-forge's clang over Debian's HIP headers and runtime. That one is only a
# compile check, since JAX's plugin needs ROCm 7.
set -eu

if [ -x "${ROCM_PATH:-/opt/rocm}/bin/hipcc" ]; then
  echo "${ROCM_PATH:-/opt/rocm}/bin/hipcc"
  exit
fi

mkdir -p "$1"
folder=$(cd "$1" && pwd)
if [ ! -e /usr/include/hip/hip_runtime.h ]; then
  [ "$(id -u)" = 0 ] && sudo= || sudo=sudo
  { $sudo apt-get update -qq && $sudo apt-get install -y -qq libamdhip64-dev; } >&2
fi
if [ ! -x "$folder/hipcc" ]; then
  command -v micromamba >/dev/null || { echo "Install ROCm or micromamba to compile HIP." >&2; exit 1; }
  micromamba create -q -y -p "$folder/conda" -c conda-forge \
    clangxx=19 clang-tools=19 lld=19 rocm-device-libs=6.4.3 >&2
  # Debian's headers use a fence that only the device libraries of their own age define.
  cat >"$folder/fence.h" <<'END'
#include <hip/hip_runtime.h>
extern "C" __device__ __attribute__((weak)) void __atomic_work_item_fence(
    __cl_mem_fence_flags, __memory_order, __memory_scope) {
  __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "");
}
END
  cat >"$folder/hipcc" <<END
#!/bin/sh
PATH="$folder/conda/bin:\$PATH" exec clang++ --no-default-config --sysroot=/ --gcc-toolchain=/usr \\
  --rocm-path=/usr --hip-version=5.2.0 --rocm-device-lib-path="$folder/conda/lib/amdgcn/bitcode" \\
  -include "$folder/fence.h" "\$@"
END
  chmod +x "$folder/hipcc"
fi
echo "$folder/hipcc"
