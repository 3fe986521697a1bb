"""Builds and loads the C++ part, and mirrors the structures of launch.h."""

import ctypes
import fcntl
import functools
from pathlib import Path

import jax

from tools.gpu_count.binary import CACHE, output_of

LIBRARY = CACHE / "libinterpreter.so"
MESSAGE_BYTES = 1024


class Buffer(ctypes.Structure):
    _fields_ = (
        ("address", ctypes.c_uint64),
        ("bytes", ctypes.c_int64),
        ("is_writable", ctypes.c_bool),
    )


class Launch(ctypes.Structure):
    _fields_ = (
        ("lines", ctypes.POINTER(ctypes.c_char_p)),
        ("line_count", ctypes.c_int64),
        ("constants", ctypes.c_char_p),
        ("constant_bytes", ctypes.c_int64),
        ("tables", ctypes.c_char_p),
        ("table_bytes", ctypes.c_int64),
        ("buffers", ctypes.POINTER(Buffer)),
        ("buffer_count", ctypes.c_int64),
        ("grid", ctypes.c_int32 * 3),
        ("block", ctypes.c_int32 * 3),
        ("registers", ctypes.c_int64),
        ("shared_bytes", ctypes.c_int64),
        ("stack_bytes", ctypes.c_int64),
        ("resident_blocks", ctypes.c_int64),
        ("cache_bytes", ctypes.c_int64),
    )


@functools.cache
def library() -> ctypes.CDLL:
    CACHE.mkdir(parents=True, exist_ok=True)
    configure = ["cmake", "-G", "Ninja", "-S", Path(__file__).parent, "-B", CACHE]
    with open(CACHE / "lock", "w") as lock:  # pytest's workers all come here at once.
        fcntl.flock(lock, fcntl.LOCK_EX)
        output_of([*configure, f"-DXLA_HEADERS={jax.ffi.include_dir()}"])
        output_of(["cmake", "--build", CACHE])
    return ctypes.CDLL(str(LIBRARY))
