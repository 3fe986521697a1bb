"""Compares compiled functions: their results, and their speed on a machine that may be busy.

The tuner, `python -m jaxdeform --report` and the benchmarks all take their times from `rounds`.
"""

import contextlib
import contextvars
import itertools
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxdeform._plans import device_clock

Run = Callable[[], Any]

# A turn repeats its call for this long. An isolated turn must outlast the spinning of the threads
# that the run before it used, which may be another library's.
_TURN_SECONDS, _ISOLATED_TURN_SECONDS = 0.004, 0.04

# Starting the profiler takes far longer than a round, so each profile holds several.
_ROUNDS_PER_PROFILE = 5

# Updating this many floats, five times an H100's L2 cache, leaves nothing else in that cache.
_FLUSH_FLOATS = 64 << 20

# How far correct results may differ by rounding, as a fraction of their largest element.
TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 4e-3, "bfloat16": 2e-2}

_deadline = contextvars.ContextVar("deadline", default=math.inf)


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference over the largest element. Non-finite values must match exactly."""
    a, b = (x.astype(np.float32) if x.itemsize < 4 else x for x in (actual, expected))
    if not (finite := np.isfinite(a) & np.isfinite(b)).all():
        if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
            return math.inf
        a, b = a[finite], b[finite]
    difference = float(np.abs(a - b).max(initial=0))
    return difference and difference / float(max(np.abs(a).max(), np.abs(b).max()))


def agree(actual: Sequence[Any], expected: Sequence[np.ndarray], data_dtype: np.dtype) -> bool:
    if data_dtype.name not in TOLERANCES:  # Labels must be equal.
        return all(map(np.array_equal, actual, expected))
    # A convolution may round to the data's dtype on the way to a wider gradient.
    return all(
        relative_error(a, b) <= max(TOLERANCES[b.dtype.name], TOLERANCES[data_dtype.name])
        for a, b in zip(jax.device_get(actual), expected, strict=True)
    )


@contextlib.contextmanager
def until(deadline: float) -> Iterator[None]:
    """Inside, a round that would start after this `time.perf_counter()` raises a `TimeoutError`."""
    token = _deadline.set(deadline)
    try:
        yield
    finally:
        _deadline.reset(token)


def _check_deadline() -> None:
    if time.perf_counter() > _deadline.get():
        raise TimeoutError("the time for measurements is over")


def _turn(run: Run, seconds: float) -> float:
    """Calls `run` for about `seconds`, but at least once, and returns the median time of a call."""
    moments = [time.perf_counter()]
    while moments[-1] - moments[0] < seconds:
        jax.block_until_ready(run())
        moments.append(time.perf_counter())
    return float(np.median(np.diff(moments)))


def _isolated_turn(run: Run) -> float:
    _turn(run, _ISOLATED_TURN_SECONDS)
    return _turn(run, _ISOLATED_TURN_SECONDS)


def _rounds_by_kernel_time(
    runs: Sequence[Run], device: Any, isolated: bool
) -> Iterator[list[float]]:
    """Ends, with a warning, when the profiler cannot time the runs."""
    why, scratch = "it saw no kernels", np.zeros(_FLUSH_FLOATS if isolated else 1, np.float32)
    try:
        while seconds := device_clock.kernel_seconds(
            [*runs] * _ROUNDS_PER_PROFILE, jax.device_put(scratch, device)
        ):
            yield from np.reshape(seconds, (_ROUNDS_PER_PROFILE, len(runs))).tolist()
            _check_deadline()
    except RuntimeError as error:  # If a run itself failed, it does so again on the wall clock.
        why = str(error)
    warnings.warn(
        f"JAX's profiler cannot time this GPU ({why}). The wall clock takes its place, and cannot "
        "rank kernels that take less time than their dispatch.",
        RuntimeWarning,
        stacklevel=2,
    )


def rounds(runs: Sequence[Run], device: Any, isolated: bool = False) -> Iterator[list[float]]:
    """Gives each of the warm `runs` a turn in every round, and yields their seconds for a call.

    A machine's speed drifts, so compare only times of the same round. On a GPU they are the times
    of the kernels. On the wall clock the order alternates, since a run also depends on the state in
    which the one before it left the caches and the allocator.

    `isolated` removes that dependence, and takes longer. On a GPU each call then starts with a cold
    L2 cache. On the wall clock each turn follows an untimed one, which among other things takes
    back the memory that a virtual machine returned to its host while the others ran.
    """
    _check_deadline()
    if device.platform == "gpu":
        yield from _rounds_by_kernel_time(runs, device, isolated)
    for step in itertools.cycle([1, -1]):
        times = [_isolated_turn(x) if isolated else _turn(x, _TURN_SECONDS) for x in runs[::step]]
        yield times[::step]
        _check_deadline()


def race(
    runs: Sequence[Run], device: Any, *, fewest: int, seconds: float, isolated: bool = False
) -> np.ndarray:
    """Milliseconds as `[rounds, runs]`: `fewest` rounds, or up to 15 that start in `seconds`."""
    times, start = [], time.perf_counter()
    fewest = max(fewest, _ROUNDS_PER_PROFILE) if device.platform == "gpu" else fewest
    for row in itertools.islice(rounds(runs, device, isolated), 15):
        times.append(row)
        if len(times) >= fewest and time.perf_counter() - start >= seconds:
            break
    return 1e3 * np.array(times)


def speedup(challenger: Run, holder: Run, device: Any) -> float:
    """How many times as fast `challenger` is, or 1 unless it is clearly faster.

    It must win 11 of 15 rounds (a sign test, p = 0.06), with a median speed-up of at least 5%.
    Clear cases end early.
    """
    ratios = []
    for new, old in itertools.islice(rounds([challenger, holder], device), 15):
        ratios.append(old / new)
        is_lost = sum(ratio <= 1 for ratio in ratios) > 4 or max(ratios) < 0.5
        if is_lost or (len(ratios) >= 3 and max(ratios) < 1):
            return 1.0
        if len(ratios) >= 5 and min(ratios) > 1.3:
            break
    return median if (median := statistics.median(ratios)) >= 1.05 else 1.0
