"""Compares compiled functions: their results, and their speed on a machine that may be busy."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

Run = Callable[[], Any]

# A burst queues calls for about this long, so that the wait at its end is a small part of it.
_BURST_SECONDS = 0.004

# How far correct results may differ by rounding, as a fraction of their largest element.
_TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 4e-3, "bfloat16": 2e-2}


def error_over_tolerance(actual: Sequence[Any], expected: Sequence[Any], data_dtype: Any) -> float:
    """The largest difference between results, in units of what rounding can explain.

    It is infinite if they differ in a value that is not finite.
    """
    worst = 0.0
    for a, b in zip(*jax.device_get((actual, expected)), strict=True):
        # A convolution may round to the data's dtype on the way to a wider gradient.
        tolerance = max(_TOLERANCES[np.dtype(dtype).name] for dtype in (b.dtype, data_dtype))
        a, b = (x.astype(np.float32) if x.itemsize < 4 else x for x in (a, b))
        if not (finite := np.isfinite(a) & np.isfinite(b)).all():
            if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
                return math.inf
            a, b = a[finite], b[finite]
        if difference := float(np.abs(a - b).max(initial=0)):
            largest = float(max(np.abs(a).max(), np.abs(b).max()))
            worst = max(worst, difference / largest / tolerance)
    return worst


def _seconds(run: Run, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        results = run()
    jax.block_until_ready(results)
    return (time.perf_counter() - start) / calls


def bursts(runs: Sequence[Run]) -> Callable[[], list[float]]:
    """Returns a function that gives each of the warm `runs` one turn, and their seconds a call.

    A machine's speed drifts, so only times from the same round should be compared.
    """
    counts = [math.ceil(_BURST_SECONDS / _seconds(run, 1)) for run in runs]
    return lambda: [_seconds(run, count) for run, count in zip(runs, counts, strict=True)]


def speedup(challenger: Run, holder: Run) -> float:
    """How many times as fast `challenger` is, or 1 unless it is clearly faster.

    That means by 5% in the median of 15 rounds, and at all in 11 of them. One that is no faster
    wins so many rounds only 6% of the time. Clear cases end early.
    """
    play_round, ratios = bursts([challenger, holder]), []
    while len(ratios) < 15:
        new, old = play_round()
        ratios.append(old / new)
        is_lost = sum(ratio <= 1 for ratio in ratios) > 4 or max(ratios) < 0.5
        if is_lost or (len(ratios) >= 3 and max(ratios) < 1):
            return 1.0
        if len(ratios) >= 5 and min(ratios) > 1.3:
            break
    return median if (median := statistics.median(ratios)) >= 1.05 else 1.0
