"""Loads the compiled modules, and registers their handlers with XLA."""

import dataclasses
import importlib
import os
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

# XLA silently accepts a handler for a platform that it does not know, so these spellings matter.
_XLA_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA", "rocm": "ROCM"}

# Equal to kRevision in cpp/module.h.
_REVISION = 9


@dataclasses.dataclass(frozen=True)
class Backend:
    """A platform's native kernels, or the reason why it has none."""

    module: ModuleType | None
    is_gpu: bool = False
    why_missing: str = ""

    def target(self, op: str, direction: str) -> str:
        """Exported programs hold these names, so they must not change."""
        return f"jaxdeform_{'gpu' if self.is_gpu else 'cpu'}_{op}_{direction}_v3"

    def targets(self) -> dict[str, Any]:
        """The FFI handlers by target name."""
        handlers = self.module.handlers() if self.module else {}
        return {self.target(*key): capsule for key, capsule in handlers.items()}


def _how_to_build(platform: str) -> str:
    setting = "" if platform == "cpu" else f"JAXDEFORM_GPU={platform} "
    return f"To build it, run `{setting}pip install .` in jaxdeform's source folder"


def _require_current(module: ModuleType, platform: str) -> None:
    if module.revision != _REVISION:
        raise ImportError(
            f"jaxdeform's {platform} backend is stale: {module.__file__} is of revision "
            f"{module.revision}, and the Python code in {Path(__file__).parents[1]} needs "
            f"{_REVISION}. {_how_to_build(platform)}."
        )


def register(module: ModuleType, platform: str, *, is_gpu: bool) -> Backend:
    backend = Backend(module, is_gpu)
    for name, capsule in backend.targets().items():
        jax.ffi.register_ffi_target(name, capsule, platform=_XLA_PLATFORMS[platform])
        jax.ffi.register_ffi_target_as_batch_partitionable(name)
    return backend


def _load(platform: str) -> Backend:
    try:
        module = importlib.import_module(f"jaxdeform._{platform}")
    except ImportError as error:
        absent = isinstance(error, ModuleNotFoundError)
        cause = "was not built" if absent else f"failed to load ({error})"
        why = f"jaxdeform's {platform} backend {cause}. {_how_to_build(platform)}"
        return Backend(None, why_missing=why)
    _require_current(module, platform)
    if platform == "cpu" and (name := os.environ.get("JAXDEFORM_CPU_ISA")):
        if name not in (supported := module.instruction_sets()):
            raise ValueError(f"JAXDEFORM_CPU_ISA must be one of {supported} here, got {name!r}")
        module.use_instruction_set(name)
    return register(module, platform, is_gpu=platform != "cpu")


BACKENDS = {platform: _load(platform) for platform in _XLA_PLATFORMS}


def platform_of(device: Any) -> str:
    """A device's key in BACKENDS, if it has one. JAX calls both vendors' devices "gpu"."""
    if device.platform != "gpu":
        return device.platform
    return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"


def export_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """The `disabled_checks` with which `jax.export.export` accepts the native kernels.

    The exported program then runs wherever jaxdeform is imported, in this release or a later one.
    """
    names = {name for backend in BACKENDS.values() for name in backend.targets()}
    return tuple(jax.export.DisabledSafetyCheck.custom_call(name) for name in sorted(names))
