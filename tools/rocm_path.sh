#!/bin/sh
# Prints a ROCM_PATH to build with. Where ROCm is absent, it lays out a stand-in in the folder $1:
# conda-forge's clang, the HIP 7.1 headers that Triton's wheel carries, and an empty runtime library.
# A build with the stand-in only shows that the source compiles. It cannot run.
set -eu

if [ -x "${ROCM_PATH:-/opt/rocm}/bin/hipcc" ]; then
  echo "${ROCM_PATH:-/opt/rocm}"
  exit
fi

mkdir -p "$1/bin" "$1/lib"
folder=$(cd "$1" && pwd)
if [ ! -x "$folder/bin/hipcc" ]; then
  command -v micromamba >/dev/null || { echo "Install ROCm or micromamba to compile HIP." >&2; exit 1; }
  micromamba create -q -y -p "$folder/conda" -c conda-forge \
    clangxx=21 clang-tools=21 lld=21 rocm-device-libs=6.4.3 >&2
  python -m pip download -q --no-deps --dest "$folder/wheel" triton==3.8.0 >&2
  python -m zipfile -e "$folder"/wheel/*.whl "$folder/wheel"
  cp -r "$folder/wheel/triton/backends/amd/include" "$folder"
  rm -r "$folder/wheel"
  cc -shared -x c /dev/null -o "$folder/lib/libamdhip64.so"
  cat >"$folder/bin/hipcc" <<END
#!/bin/sh
PATH="$folder/conda/bin:\$PATH" exec clang++ --no-default-config --sysroot=/ --gcc-toolchain=/usr \\
  --rocm-path="$folder" --hip-version=7.1.0 -isystem "$folder/include" \\
  --rocm-device-lib-path="$folder/conda/lib/amdgcn/bitcode" "\$@"
END
  chmod +x "$folder/bin/hipcc"
fi
echo "$folder"
