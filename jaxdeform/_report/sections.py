"""The checks and the timings that `python -m jaxdeform` prints."""

import functools
import itertools
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import jaxdeform as jd
from jaxdeform._core.backends import BACKENDS, platform_of
from jaxdeform._core.settings import GPU_SCATTERS, use_hint
from jaxdeform._core.table import markdown_table
from jaxdeform._plans import timing
from jaxdeform._report.workloads import SMALL, STANDARD, Workload

_DTYPES = ("float32", "bfloat16")
_COLUMNS = (
    *('"xla"', "default", "tuned", "speed-up", "tuned speed-up"),
    *("default kernels", "tuned plans", 'difference from "xla"'),
)


@functools.cache
def _reference(name: str) -> list[np.ndarray]:
    """The XLA form's results in float32. The CPU computes them once, for all devices."""
    workload = SMALL[name]()
    arrays = jax.device_put(workload.operands, jax.local_devices(backend="cpu")[0])
    return jax.device_get(workload.both_passes(implementation="xla")(*arrays))


def _verdict(results: Any, expected: Any, tolerance: float, words: str = "") -> tuple[bool, str]:
    error = max(map(timing.relative_error, *jax.device_get((results, expected))))
    return error <= tolerance, f"{'ok' if error <= tolerance else 'FAILED'}: {words}{error:.0e}"


def _failure(error: Exception) -> tuple[bool, str]:
    return False, f"FAILED: {' '.join(str(error).split())}"


def check(
    device: Any, names: Sequence[str], dtype: str = "float32", hint: str = "", words: str = ""
) -> tuple[bool, str]:
    """Whether these ops' results and gradients agree with the XLA form's, and a message.

    The message gives the largest relative difference, after `words`.
    """
    results = []
    for workload in (SMALL[name]() for name in names):
        arrays = jax.device_put(workload.astype(dtype), device)
        try:
            with use_hint(hint):
                results += jax.device_get(workload.both_passes(implementation="native")(*arrays))
        except (RuntimeError, ValueError) as error:
            return _failure(error)
    expected = [x for name in names for x in _reference(name)]
    return _verdict(results, expected, timing.TOLERANCES[dtype], words)


def check_every_op(device: Any) -> tuple[bool, str]:
    """Returns whether all passed, and a table."""
    variants = {dtype: (dtype, "") for dtype in _DTYPES}
    if BACKENDS[platform_of(device)].is_gpu:
        # A small call would not get all of these by default.
        variants |= {f"{x} scatter": ("float32", f"scatter={x}") for x in GPU_SCATTERS}
    outcomes = {name: [check(device, [name], *x) for x in variants.values()] for name in SMALL}
    rows = ([name, *(message for _, message in row)] for name, row in outcomes.items())
    passed = all(agrees for row in outcomes.values() for agrees, _ in row)
    return passed, markdown_table(["op", *variants], rows)


def _milliseconds(*runs: timing.Run) -> list[float]:
    """Each warm run's median over 15 rounds, or over those that start within a second."""
    rounds, start = [], time.monotonic()
    for times in timing.rounds(runs):
        rounds.append(times)
        if len(rounds) == 15 or time.monotonic() - start > 1:
            break
    return [1e3 * statistics.median(series) for series in zip(*rounds, strict=True)]


def _race(workload: Workload, dtype: str) -> tuple[bool, list[str]]:
    """Returns whether the results agree with the XLA form's, and the cells under `_COLUMNS`."""
    arrays = jax.device_put(workload.astype(dtype))

    def compiled(function: Any) -> timing.Run:
        return functools.partial(function.lower(*arrays).compile(), *arrays)

    xla_run, default_run = (compiled(workload.both_passes(implementation=x)) for x in ("xla", None))
    # A GPU's matrix products round float32 to TF32. These runs are also the warm-up.
    agrees, verdict = _verdict(default_run(), xla_run(), max(timing.TOLERANCES[dtype], 3e-3))
    (xla,) = _milliseconds(xla_run)
    # The XLA form is slow to compile and to run, so the tuner tries it only if it has a chance.
    has_chance = xla < 3 * _milliseconds(default_run)[0]
    function = workload.both_passes(implementation=None if has_chance else "native")
    with jd.autotune(function, *arrays) as tuning:
        tuned_run = compiled(function)
    jax.block_until_ready(tuned_run())
    default, tuned = _milliseconds(default_run, tuned_run)

    times = [f"{x:.0f}" if x >= 100 else f"{x:.3g}" for x in (xla, default, tuned)]
    kernels = ", ".join(plan.kernel for plan in jd.explain(function, *arrays))
    changes = [f"{x['direction']}: {x['plan']}" for x in tuning._entries.values() if x["plan"]]
    speedups = [f"{xla / x:.1f}" for x in (default, tuned)]
    return agrees, [*times, *speedups, kernels, "; ".join(changes), verdict]


def race(deadline: float) -> tuple[bool, str]:
    """Times workloads on the default device, and starts none after `deadline`."""
    rows, all_passed, total = [], True, len(_DTYPES) * len(STANDARD)
    for dtype, name in itertools.product(_DTYPES, STANDARD):
        if time.monotonic() > deadline:
            break
        print(f"Timing {name}, {dtype}", file=sys.stderr, flush=True)
        try:
            passed, cells = _race(STANDARD[name](), dtype)
        except (RuntimeError, ValueError) as error:
            passed, message = _failure(error)
            cells = [*[""] * (len(_COLUMNS) - 1), message]
        rows.append([f"{name}, {dtype}", *cells])
        all_passed &= passed
    table = markdown_table(["workload", *_COLUMNS], rows)
    if len(rows) < total:
        table += f"\n\nTime ran out after {len(rows)} of {total} workloads."
    return all_passed, table
