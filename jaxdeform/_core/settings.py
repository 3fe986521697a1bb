"""What decides how an op runs: its two common keywords, and the contexts around the call."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jax

from jaxdeform._core.checks import Checks
from jaxdeform._core.tuning import Tuning, current_tuning

Implementation = Literal["native", "xla"] | None

_IMPLEMENTATIONS = (None, "native", "xla")
_default = jax.make_user_context(default_value=None)

# For tests and reports: within `use_hint("tile=4")`, every native call gets that hint.
use_hint = jax.make_user_context(default_value="")

# `autotune` sets this to a function, which each pass calls with its arrays while it is lowered.
use_recorder = jax.make_user_context(default_value=None)

_SCATTER_VARIABLE = "JAXDEFORM_GPU_SCATTER"
GPU_SCATTERS = ("atomic", "merged", "banded", "sorted")
_OLDER_SCATTER_NAMES = {"plain": "atomic", "sparse": "banded"}


def use_implementation(implementation: Implementation) -> contextlib.AbstractContextManager[Any]:
    """A context that sets what `implementation=None` means. Jitted functions retrace under it.

    Args:
      implementation: `"native"`, `"xla"`, or `None` for the native kernels where they are loaded.
    """
    Checks("use_implementation").choice("implementation", implementation, _IMPLEMENTATIONS)
    return _default(implementation)


@dataclasses.dataclass(frozen=True)
class Settings:
    """These are read when an op is traced, and travel with all of its passes."""

    implementation: Implementation
    deterministic_grad: bool
    hint: str = ""
    gpu_scatter: str = ""
    tuning: Tuning | None = None
    recorder: Callable[..., list[Any]] | None = None

    @classmethod
    def resolve(
        cls, check: Checks, implementation: Implementation, deterministic_grad: bool
    ) -> "Settings":
        check.choice("implementation", implementation, _IMPLEMENTATIONS)
        check.choice("deterministic_grad", deterministic_grad, (False, True))
        return cls(
            implementation or _default.value,
            bool(deterministic_grad),
            use_hint.value,
            os.environ.get(_SCATTER_VARIABLE, ""),
            current_tuning.value,
            use_recorder.value,
        )

    def scatter_hint(self) -> str:
        """The hint for a GPU's backward pass that the environment asks for, if any."""
        scatter = _OLDER_SCATTER_NAMES.get(self.gpu_scatter, self.gpu_scatter)
        if scatter and scatter not in GPU_SCATTERS:
            raise ValueError(f"{_SCATTER_VARIABLE} must be one of {GPU_SCATTERS}, got {scatter!r}")
        return scatter and f"scatter={scatter}"

    def as_keywords(self) -> dict[str, Any]:
        return {
            "implementation": self.implementation,
            "deterministic_grad": self.deterministic_grad,
        }


# A flag as XLA reads one: a name, then perhaps a value, which may be in either kind of quotes.
_FLAG = re.compile(r"""\s*(-[\w-]*)(?:=(?:"((?:\\.|[^"\\])*)"?|'([^']*)'?|(\S*)))?""")


def _xla_flags() -> dict[str, str]:
    """XLA_FLAGS holds flags, or the name of a file of them. A repeated flag's last value wins."""
    text = os.environ.get("XLA_FLAGS", "")
    if text.strip() and not text.lstrip().startswith("-"):
        text = Path(text).read_text()
    flags, position = {}, 0
    while match := _FLAG.match(text, position):  # XLA too stops at the first word that is no flag.
        name, *values = match.groups()
        flags[name] = next((value for value in values if value is not None), "true")
        position = match.end()
    return flags


def xla_is_deterministic() -> bool:
    """Whether XLA_FLAGS asks for deterministic GPU results."""
    names = "--xla_gpu_deterministic_ops", "--xla_gpu_exclude_nondeterministic_ops"
    flags = _xla_flags()
    return any(flags.get(name, "").lower() in ("true", "1") for name in names)
