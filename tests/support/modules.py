"""Puts a module that was built for tests in place of an installed backend."""

import importlib.util
import sys
from pathlib import Path


def install(stem):
    """`stem` is the module's path without its suffix. Call this before importing jaxdeform."""
    if Path(stem).name == "_interpreted":  # The machine code of the CUDA build in that folder.
        from tools.gpu_count import device

        device.install(Path(stem).parent)
        return
    (path,) = Path(stem).parent.glob(Path(stem).name + ".*so")
    spec = importlib.util.spec_from_file_location(Path(stem).name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if module.__name__ == "_simulator":
        from jaxdeform._core import backends

        backends.BACKENDS["cpu"] = backends.register(module, "cpu", is_gpu=True)
    else:
        sys.modules[f"jaxdeform.{module.__name__}"] = module
