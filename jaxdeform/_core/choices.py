"""The choices that make up a plan, and `use_plan`, which fixes some of them.

The planners in C++ make every choice that is not fixed. A custom call and a saved tuning hold the
fixed ones as text, such as "scatter=merged tile=4", which `kernels/choices.h` reads.
"""

import contextlib
import dataclasses
import difflib
from collections.abc import Mapping
from typing import Any

import jax

from jaxdeform._core.checks import Checks, is_integer
from jaxdeform._core.contexts import JoiningContext

Value = str | int | bool
Choices = Mapping[str, Value]

CPU_SCATTERS = ("owned", "binned", "parts")
GPU_SCATTERS = ("atomic", "merged", "banded", "sorted")

# Each choice of any backend, with its words or its type. docs/plans.md says what they mean.
VALUES: dict[str, tuple[str, ...] | type[int] | type[bool]] = {
    "scatter": (*CPU_SCATTERS, *GPU_SCATTERS),
    "tile": int,
    "part_rows": int,
    "part_length": int,
    # The CPU's.
    "isa": ("sse2", "avx2", "avx512", "neon", "generic"),
    "threads": int,
    "fold": bool,
    "lanes": ("channels", "samples"),
    "packing": ("none", "task", "shared"),
    "parts": int,
    "bins": ("ranges", "waves"),
    # The GPUs'.
    "points": bool,
    "vector": int,
    "splits": int,
    "bundle": int,
    "bands": int,
    "chunk": int,
    "columns": int,
}

# The items of the innermost `use_plan`. They are part of the cache key of every `jit`.
fixed_choices = jax.make_user_context(default_value=())


def use_plan(**choices: Value | None) -> contextlib.AbstractContextManager[Any]:
    """A context that fixes some choices, for every pass that has them.

    It outranks a tuning, choice by choice, and jitted functions retrace under it. A pass that
    cannot follow a choice keeps its own, and its `note` in `explain` says why.

    Args:
      **choices: by the names in a plan's `settings`, such as `scatter="atomic"` or `tile=4`. They
        add to those of an outer `use_plan`, and `None` undoes one of those.
    """
    return _FixedChoices({name: _checked(name, value) for name, value in choices.items()})


@dataclasses.dataclass(frozen=True)
class _FixedChoices(JoiningContext):
    choices: Mapping[str, Value | None]

    def _joined(self) -> contextlib.AbstractContextManager[Any]:
        joined = {**dict(fixed_choices.value), **self.choices}
        return fixed_choices(tuple(sorted(x for x in joined.items() if x[1] is not None)))


def _checked(name: str, value: Any) -> Value | None:
    check, values = Checks("use_plan"), VALUES.get(name)
    if values is None:
        nearest = difflib.get_close_matches(name, VALUES, n=1)
        got = f"{name}. Did you mean {nearest[0]}?" if nearest else name
        check.fail("each keyword", f"be one of {', '.join(VALUES)}", got)
    if value is None:
        return None
    if values is int:
        if not is_integer(value) or not 0 < value < 2**31:
            check.fail(name, "be a positive integer below 2^31", repr(value))
        if name == "vector" and value not in (1, 4, 8):
            check.fail(name, "be 1, 4 or 8", repr(value))
        return int(value)
    if isinstance(values, tuple):
        check.choice(name, value, values)
        return str(value)
    if not (is_integer(value) and value in (0, 1)):
        check.choice(name, value, (False, True))
    return bool(value)


def to_text(choices: Choices) -> str:
    return " ".join(f"{name}={x if isinstance(x, str) else int(x)}" for name, x in choices.items())


def from_text(text: str) -> dict[str, Any]:
    """Undoes `to_text`. Raises a `ValueError` for a name or a value that is unknown."""
    pairs = (word.partition("=")[::2] for word in text.split())
    return {name: _checked(name, int(x) if x.isdecimal() else x) for name, x in pairs}
