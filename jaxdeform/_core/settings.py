"""The two keywords that every op takes: `implementation` and `deterministic_grad`."""

import contextlib
import dataclasses
import os
import re
from typing import Any, Literal

import jax

from jaxdeform._core.checks import Checks

Implementation = Literal["native", "xla"] | None

_IMPLEMENTATIONS = (None, "native", "xla")
_default = jax.make_user_context(default_value=None)


def use_implementation(implementation: Implementation) -> contextlib.AbstractContextManager[Any]:
    """A context that sets what `implementation=None` means. Jitted functions retrace under it.

    Args:
      implementation: `"native"`, `"xla"`, or `None` for the native kernels where they are loaded.
    """
    Checks("use_implementation").choice("implementation", implementation, _IMPLEMENTATIONS)
    return _default(implementation)


@dataclasses.dataclass(frozen=True)
class Settings:
    implementation: Implementation
    deterministic_grad: bool

    @classmethod
    def resolve(
        cls, check: Checks, implementation: Implementation, deterministic_grad: bool
    ) -> "Settings":
        check.choice("implementation", implementation, _IMPLEMENTATIONS)
        check.choice("deterministic_grad", deterministic_grad, (False, True))
        return cls(implementation or _default.value, bool(deterministic_grad))

    def as_keywords(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def xla_is_deterministic() -> bool:
    """Whether XLA_FLAGS asks for GPU results that repeat. Of a repeated flag, the last counts."""
    flags = os.environ.get("XLA_FLAGS", "")
    values = dict(
        re.findall(r"--xla_gpu_(deterministic|exclude_nondeterministic)_ops(=\S+)?", flags)
    )
    return any(value.lower() in ("", "=true", "=1") for value in values.values())
