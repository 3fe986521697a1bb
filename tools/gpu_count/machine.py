"""Runs a launch on a model of an H100: which blocks share a multiprocessor, and how much L1."""

import ctypes
import dataclasses
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tools.gpu_count import interpreter
from tools.gpu_count.binary import Kernel
from tools.gpu_count.interpreter import Buffer

MULTIPROCESSORS = 132
_KIB = 1024
_RESERVED_SHARED = _KIB  # Of each block, for the driver.
# The parts of a multiprocessor's 256 KiB that can be shared memory. The rest is L1.
_CARVE_OUTS = [_KIB * size for size in (8, 16, 32, 64, 100, 132, 164, 196, 228)]
# Where constant bank 0 holds the stack pointer, and the parameters.
_STACK_POINTER, _PARAMETERS = 0x28, 0x210


class Counts(NamedTuple):
    instructions: float = 0
    wavefronts: float = 0
    load_sectors: float = 0
    l2_sectors: float = 0  # The load sectors that miss L1.
    store_sectors: float = 0
    atomic_sectors: float = 0
    local_accesses: float = 0


@dataclasses.dataclass(frozen=True)
class Run:
    """A launch, with `by_line` as `[lines, fields of Counts]`, scaled up to all of its blocks."""

    kernel: Kernel
    by_line: np.ndarray
    blocks: int = 0
    shared_bytes: int = 0
    resident_warps: int = 0


class KernelError(Exception):
    """The kernel did something wrong, or something that the interpreter does not know."""


def shared_bytes_of(kernel: Kernel) -> int:
    return max(kernel.shared_bytes, _RESERVED_SHARED)


def resident_blocks(threads: int, registers: int, shared_bytes: int) -> int:
    warps = math.ceil(threads / 32)
    # Each quarter of a multiprocessor has 512 registers a lane, and hands them out in eights.
    most_warps = min(64, 4 * (512 // (8 * math.ceil(registers / 8))))
    return min(32, most_warps // warps, _CARVE_OUTS[-1] // (128 * math.ceil(shared_bytes / 128)))


def _constants(
    kernel: Kernel, grid: Sequence[int], block: Sequence[int], arguments: Sequence[bytes]
) -> bytes:
    bank = bytearray(_PARAMETERS)
    struct.pack_into("<6I", bank, 0, *block, *grid)
    struct.pack_into("<I", bank, _STACK_POINTER, kernel.stack_bytes)
    for (offset, size), argument in zip(kernel.parameters, arguments, strict=True):
        assert len(argument) == size
        bank = bank.ljust(_PARAMETERS + offset, b"\0") + argument
    return bytes(bank)


def run(
    kernel: Kernel,
    grid: Sequence[int],
    block: Sequence[int],
    arguments: Sequence[bytes],
    buffers: Sequence[Buffer],
    *,
    dynamic_shared_bytes: int = 0,
    multiprocessors: int = MULTIPROCESSORS,
) -> Run:
    """Each 132 blocks go to all multiprocessors, of which so many are drawn to run."""
    blocks, threads = math.prod(grid), math.prod(block)
    shared_bytes = shared_bytes_of(kernel) + dynamic_shared_bytes
    is_possible = blocks > 0 and max(grid[1:]) < 2**16 and grid[0] < 2**31 and 0 < threads <= 1024
    if not is_possible or not (
        resident := resident_blocks(threads, kernel.registers, shared_bytes)
    ):
        raise KernelError(f"{kernel.title} cannot be launched as {grid} blocks of {block} threads")
    drawn = np.random.default_rng(0).permutation(min(blocks, MULTIPROCESSORS))[:multiprocessors]
    # Each wave starts one further on, so that blocks that alternate in kind are spread evenly.
    waves = np.arange(math.ceil(blocks / MULTIPROCESSORS))
    queues = [waves * MULTIPROCESSORS + (first + waves) % MULTIPROCESSORS for first in drawn]
    queues = [queue[queue < blocks] for queue in queues]
    order, starts = np.concatenate(queues), np.cumsum([0, *map(len, queues)])
    lines = [f"{line.encoding} {line.text}".encode() for line in kernel.lines]
    constants = _constants(kernel, grid, block, arguments)
    launch = interpreter.Launch(
        lines=(ctypes.c_char_p * len(lines))(*lines),
        line_count=len(lines),
        constants=constants,
        constant_bytes=len(constants),
        tables=kernel.tables,
        table_bytes=len(kernel.tables),
        buffers=(Buffer * len(buffers))(*buffers),
        buffer_count=len(buffers),
        grid=tuple(grid),
        block=tuple(block),
        registers=kernel.registers,
        shared_bytes=shared_bytes,
        stack_bytes=kernel.stack_bytes,
        resident_blocks=resident,
        cache_bytes=256 * _KIB - min(x for x in _CARVE_OUTS if x >= resident * shared_bytes),
    )
    counts = np.zeros((len(lines), len(Counts._fields)), np.int64)
    message = ctypes.create_string_buffer(interpreter.MESSAGE_BYTES)
    interpreter.library().gpu_count_run(
        ctypes.byref(launch),
        order.ctypes,
        starts.ctypes,
        ctypes.c_int64(len(queues)),
        counts.ctypes,
        message,
    )
    if message.value:
        raise KernelError(f"{message.value.decode()}, in {kernel.title}")
    return Run(
        kernel,
        counts * (blocks / len(order)),
        blocks,
        shared_bytes - _RESERVED_SHARED,
        resident * math.ceil(threads / 32),
    )
