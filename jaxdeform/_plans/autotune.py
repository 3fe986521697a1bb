"""`autotune`: races the candidate plans of each native pass on that pass's real operands."""

import contextlib
import dataclasses
import functools
import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxdeform._core import settings, sharding
from jaxdeform._core.checks import Checks
from jaxdeform._core.choices import Choices, to_text
from jaxdeform._core.lowering import Lowering
from jaxdeform._core.tuning import XLA, Entry, Tuning
from jaxdeform._plans import timing


def autotune(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tuning:
    """Finds the fastest plan, on this device, for each native pass of `function(*args, **kwargs)`.

    The function runs once, and each distinct pass's operands are copied to the host. Then each
    pass's candidates are timed on those operands, the XLA form among them. A candidate replaces the
    default only if it is clearly faster and its results agree up to rounding. The XLA form is no
    candidate under `deterministic_grad=True` or `implementation="native"`. Choices that
    `use_plan` fixes stay as they are, and become part of the tuning.

    Args:
      function: any function, jitted or not, but not one that was compiled ahead of time.
      *args: its arguments, with realistic values: where the samples fall decides what is fastest.
      **kwargs: its keyword arguments.

    Returns:
      A `Tuning`. Used as a context manager, it sets the plans of what is compiled inside.
    """
    check = Checks("autotune")
    if not callable(function):
        check.fail("function", "be callable", type(function).__name__, TypeError)
    for x in jax.tree.leaves((args, kwargs)):
        if isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer):
            check.fail("each argument", "hold real values", type(x).__name__, TypeError)
    recorder = _Recorder()
    with settings.use_recorder(recorder):
        jax.block_until_ready(function(*args, **kwargs))
    # The function may have stored its results instead of returning them, as an NNX step does.
    for array in jax.live_arrays():
        with contextlib.suppress(RuntimeError):  # It may be left from an unrelated failure.
            array.block_until_ready()
    entries = []
    for lowering, arrays in recorder.close():
        with jax.disable_jit(False), jax.set_mesh(None), lowering.tracing():
            entries.append(_tune(lowering, arrays))
    if not entries:
        warnings.warn(
            "autotune: the function ran no native pass, so the tuning is empty. It sees no op "
            'with implementation="xla", and none that was compiled ahead of time.',
            RuntimeWarning,
            stacklevel=2,
        )
    return Tuning(entries)


class _Recorder:
    """Adds a callback to each pass that is lowered, and keeps the first operands that it gets."""

    def __init__(self) -> None:
        self._passes: dict[str, tuple[Lowering, Sequence[jax.Array]]] | None = {}

    def __call__(self, lowering: Lowering, *arrays: jax.Array) -> list[Any]:
        key = json.dumps([lowering.platform, lowering.signature()])

        def keep(*values: jax.Array) -> None:
            # Don't read the arrays here. Reading waits for XLA's thread pool, and would deadlock if
            # this callback occupies its only thread.
            if self._passes is not None:
                self._passes.setdefault(key, (lowering, values))

        sharding.visit_shards(functools.partial(jax.debug.callback, keep), arrays)
        return []

    def close(self) -> Iterator[tuple[Lowering, list[np.ndarray]]]:
        """Hands over the operands, so that `jit`'s caches, which hold the recorder, do not."""
        passes, self._passes = self._passes or {}, None
        for lowering, values in passes.values():
            # Outside the user's `enable_x64` context, a callback gets float64 as float32.
            pairs = zip(jax.device_get(values), lowering.types, strict=True)
            yield lowering, [np.asarray(x, aval.dtype) for x, aval in pairs]


def _tune(lowering: Lowering, arrays: list[np.ndarray]) -> Entry:
    """Coordinate descent: each candidate changes one choice of the best plan so far."""
    race = _Race(lowering, arrays)
    best, settled = lowering.fixed, set(lowering.fixed)
    # A choice may bring others with it, as a scatter does, so the list is made anew for each.
    while candidates := [x for x in race.candidates(best) if not settled & x.keys()]:
        (name,) = candidates[0]
        settled.add(name)
        for change in candidates:
            if name in change and race.is_won_by({**best, **change}):
                best = {**best, **change}
    is_xla = lowering.allows_xla and race.is_won_by(None)
    plan = XLA if is_xla else to_text(lowering.followed(best))
    device, speedup = lowering.device.device_kind, round(race.speedup, 2)
    return {"device": device, **lowering.signature(), "plan": plan, "speedup": speedup}


class _Race:
    """Runs one pass alone on one device, on one shard of its operands."""

    def __init__(self, lowering: Lowering, arrays: list[np.ndarray]) -> None:
        types = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in arrays)
        self._lowering = dataclasses.replace(lowering, devices=1, types=types)
        self._arrays = jax.device_put(arrays, lowering.device)
        self._fastest = self._compile(lowering.fixed)
        self._expected = jax.device_get(self._fastest())
        self._tried = [self._describe(lowering.fixed)]
        self.speedup = 1.0

    def candidates(self, choices: Choices) -> list[Choices]:
        return [x for _, plan in self._lowering.plans(choices) for x in plan.candidates]

    def is_won_by(self, choices: Choices | None) -> bool:
        """Whether these choices, or for `None` the XLA form, beat all that came before."""
        if not self._lowering.keeps_fixed(choices):
            return False
        if choices is not None:
            if (description := self._describe(choices)) in self._tried:
                return False
            self._tried.append(description)
        run = self.checked(choices)
        if run and (gain := timing.speedup(run, self._fastest, self._lowering.device)) > 1:
            self._fastest, self.speedup = run, self.speedup * gain
            return True
        return False

    def _describe(self, choices: Choices) -> object:
        """What would really run. Different choices often lead to the same plan."""
        return [(plan.kernel, plan.settings) for _, plan in self._lowering.plans(choices)]

    def checked(self, choices: Choices | None) -> timing.Run | None:
        """The compiled and warmed-up candidate, or `None` if it fails or its results differ."""
        try:
            run = self._compile(choices)
            agrees = timing.agree(run(), self._expected, self._arrays[0].dtype)
        except jax.errors.JaxRuntimeError as failure:
            if "RESOURCE_EXHAUSTED" in str(failure):
                return None
            raise
        # The XLA form may rightly differ, as when rounding picks the side of a pixel's centre.
        if not agrees and choices is not None:
            name, direction = self._lowering.op.name, self._lowering.pass_.direction
            warnings.warn(
                f"autotune: the plan {to_text(choices)!r} changes the results of {name}'s "
                f"{direction} pass by more than rounding usually does, so it is not used.",
                RuntimeWarning,
                stacklevel=2,
            )
        return run if agrees else None

    def _compile(self, choices: Choices | None) -> timing.Run:
        lowered = jax.jit(functools.partial(self._lowering.run, choices)).lower(*self._arrays)
        return functools.partial(lowered.compile(), *self._arrays)
