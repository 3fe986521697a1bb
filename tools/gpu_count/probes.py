"""Compiles small kernels with nvcc, and runs them on the interpreter."""

import functools
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from tools.gpu_count import binary, machine
from tools.gpu_count.interpreter import Buffer

PRELUDE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cstdint>
#define t int(blockIdx.x * blockDim.x + threadIdx.x)
#define KERNEL extern "C" __global__ void
"""


@functools.cache
def compiled(source: str) -> binary.Cubin:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.cu").write_text(PRELUDE + source)
        command = [binary.cuda_tool("nvcc"), "-arch=sm_90", "-cubin", "probe.cu"]
        subprocess.run(command, cwd=folder, check=True)
        return binary.Cubin(Path(folder, "probe.cubin").read_bytes())


def run(
    kernel: binary.Kernel,
    result: np.ndarray,
    *operands: np.ndarray | int,
    blocks: int = 1,
    threads: int = 256,
    **options: Any,
) -> machine.Run:
    """`operands` are arrays, which it may only read, and integers."""
    given = (result, *operands)
    arguments = [
        struct.pack("<i", x) if isinstance(x, int) else struct.pack("<Q", x.ctypes.data)
        for x in given
    ]
    buffers = [
        Buffer(x.ctypes.data, x.nbytes, x is result) for x in given if not isinstance(x, int)
    ]
    return machine.run(kernel, (blocks, 1, 1), (threads, 1, 1), arguments, buffers, **options)
