"""Makes a CUDA build jaxdeform's CPU backend, with the interpreter as its GPU.

The build's own object files are linked again, against runtime.cc in place of the CUDA runtime.
"""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np

from tools.gpu_count import binary, interpreter, machine
from tools.gpu_count.interpreter import Buffer

_Pointer, _Size, _Sizes = ctypes.c_void_p, ctypes.c_size_t, ctypes.POINTER(ctypes.c_uint)


def _callback(function: Callable[..., None], *types: Any) -> Any:
    """`function` gets the call's buffers after its own arguments. What it raises fails the call."""

    def call(*arguments: Any) -> None:
        *arguments, buffers, count, message = arguments
        try:
            function(*arguments, buffers[:count])
        except BaseException as error:
            text = repr(error).encode()[: interpreter.MESSAGE_BYTES - 1] + b"\0"
            ctypes.memmove(message, text, len(text))

    return ctypes.CFUNCTYPE(None, *types, ctypes.POINTER(Buffer), _Size, _Pointer)(call)


class Device:
    def __init__(self, objects: list[Path]) -> None:
        cubins = binary.cubins_in(objects)
        self._kernel = functools.cache(
            lambda name: next(x for x in cubins if name in x).kernel(name)
        )
        self._runs: list[machine.Run] | None = None
        self._multiprocessors = machine.MULTIPROCESSORS
        self._callbacks = (
            _callback(
                self._launch, ctypes.c_char_p, _Sizes, _Sizes, _Size, ctypes.POINTER(_Pointer)
            ),
            _callback(self._transfer, _Pointer, _Pointer, ctypes.c_int, _Size),
            ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_int)(self._occupancy),
        )
        interpreter.library().gpu_count_connect(*self._callbacks, machine.MULTIPROCESSORS)

    @contextlib.contextmanager
    def recording(
        self, multiprocessors: int = machine.MULTIPROCESSORS
    ) -> Iterator[list[machine.Run]]:
        """Gives the launches made within. Fewer `multiprocessors` leave partial results."""
        self._runs, self._multiprocessors = [], multiprocessors
        try:
            yield self._runs
        finally:
            self._runs, self._multiprocessors = None, machine.MULTIPROCESSORS

    def _record(self, run: machine.Run) -> None:
        if self._runs is not None:
            self._runs.append(run)

    def _occupancy(self, name: bytes, threads: int) -> int:
        kernel = self._kernel(name.decode())
        return machine.resident_blocks(threads, kernel.registers, machine.shared_bytes_of(kernel))

    def _launch(
        self, name: bytes, grid: Any, block: Any, shared: int, arguments: Any, buffers: list[Buffer]
    ) -> None:
        kernel = self._kernel(name.decode())
        run = machine.run(
            kernel,
            grid[:3],
            block[:3],
            [ctypes.string_at(arguments[i], size) for i, (_, size) in enumerate(kernel.parameters)],
            buffers,
            dynamic_shared_bytes=shared,
            multiprocessors=self._multiprocessors,
        )
        self._record(run)

    def _transfer(
        self, to: int, source: int | None, fill: int, size: int, buffers: list[Buffer]
    ) -> None:
        if not size:
            return
        if not any(x.is_writable and 0 <= to - x.address <= x.bytes - size for x in buffers):
            raise machine.KernelError("a memset or memcpy writes outside the results")
        if source:
            ctypes.memmove(to, source, size)
        else:
            ctypes.memset(to, fill, size)
        loads = size / 32 if source else 0
        counts = machine.Counts(load_sectors=loads, l2_sectors=loads, store_sectors=size / 32)
        kernel = binary.Kernel("memcpy" if source else "memset", [], [], 0, 0, 0)
        self._record(machine.Run(kernel, np.array([counts])))


def _linked(inputs: list[Path]) -> ModuleType:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "_cuda.so")
        compiler = os.environ.get("CXX", "c++")
        binary.output_of([compiler, "-shared", "-s", "-o", path, *inputs, interpreter.LIBRARY])
        spec = importlib.util.spec_from_file_location("_cuda", path)
        assert spec
        return importlib.util.module_from_spec(spec)


def _wrapped(capsule: Any) -> Any:
    pointer_of = ctypes.PYFUNCTYPE(_Pointer, ctypes.py_object, _Pointer)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    wrap = ctypes.CFUNCTYPE(_Pointer, _Pointer)(("gpu_count_wrap", interpreter.library()))
    return jax.ffi.pycapsule(wrap(pointer_of(capsule, None)))


@functools.cache
def install(build: Path) -> Device:
    """Call this before importing jaxdeform, which it takes from the checkout that `build` is of."""
    rule = re.search(
        r"^build _cuda\S+: \S+ (.*?) \| (\S+)", (build / "build.ninja").read_text(), re.M
    )
    checkout = re.search(r"CMAKE_HOME_DIRECTORY:\w+=(.*)", (build / "CMakeCache.txt").read_text())
    if not rule or not checkout:
        raise ValueError(f"{build} is not a CUDA build of jaxdeform")
    inputs = [build / name for name in (*rule[1].split(), rule[2])]
    device = Device([path for path in inputs if path.name.endswith("_cuda.o")])
    module: Any = _linked(inputs)
    module.__spec__.loader.exec_module(module)
    handlers = {key: _wrapped(capsule) for key, capsule in module.handlers().items()}
    module.handlers = lambda: handlers

    # Installed modules may be of another revision than that checkout.
    sys.modules.update(dict.fromkeys(["jaxdeform._cpu", "jaxdeform._cuda", "jaxdeform._rocm"]))
    sys.path.insert(0, checkout[1])
    backends = importlib.import_module("jaxdeform._core.backends")
    sys.path.remove(checkout[1])
    backends.BACKENDS["cpu"] = backends.register(module, "cpu", is_gpu=True)
    return device
