"""The checks and the timings that `python -m jaxdeform` prints."""

import functools
import statistics
import sys
import time
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

import jaxdeform as jd
from jaxdeform._core.backends import BACKENDS, platform_of
from jaxdeform._core.table import markdown_table
from jaxdeform._plans import timing
from jaxdeform._report.workloads import SMALL, STANDARD, Workload

_DTYPES = ("float32", "bfloat16")


@functools.cache
def _reference(name: str) -> list[np.ndarray]:
    """The XLA form's results in float32. The CPU computes them once, for all devices."""
    workload = SMALL[name]()
    arrays = jax.device_put(workload.operands, jax.local_devices(backend="cpu")[0])
    return jax.device_get(workload.both_passes(implementation="xla")(*arrays))


def check(
    device: Any, names: Iterable[str], dtype: str = "float32", deterministic: bool = False
) -> tuple[bool, str]:
    """Whether these ops' results and gradients agree with the XLA form's, and by how much."""
    errors: list[float] = []
    for name in names:
        workload = SMALL[name]()
        run = workload.both_passes(implementation="native", deterministic_grad=deterministic)
        try:
            results = jax.device_get(run(*jax.device_put(workload.astype(dtype), device)))
        except RuntimeError as failure:
            return False, f"FAILED: {' '.join(str(failure).split())}"
        errors += map(timing.relative_error, results, _reference(name))
    agrees = max(errors) <= timing.TOLERANCES[dtype]
    return agrees, f'{"ok" if agrees else "FAILED"}: native differs from "xla" by {max(errors):.0e}'


def check_every_op(device: Any) -> tuple[bool, str]:
    """Returns whether all passed, and a table."""
    variants = {dtype: (dtype, False) for dtype in _DTYPES}
    if BACKENDS[platform_of(device)].is_gpu:
        variants["deterministic"] = ("float32", True)
    outcomes = {name: [check(device, [name], *x) for x in variants.values()] for name in SMALL}
    rows = (
        [name, *(message.replace(' native differs from "xla" by', "") for _, message in row)]
        for name, row in outcomes.items()
    )
    passed = all(agrees for row in outcomes.values() for agrees, _ in row)
    return passed, markdown_table(["op", *variants], rows)


def _milliseconds(*runs: timing.Run) -> list[float]:
    """The median of 15 rounds, or of those that start within a second."""
    jax.block_until_ready([run() for run in runs])
    rounds, start = [], time.monotonic()
    for times in timing.rounds(runs):
        rounds.append(times)
        if len(rounds) == 15 or time.monotonic() - start > 1:
            break
    return [1e3 * statistics.median(series) for series in zip(*rounds, strict=True)]


def _race(workload: Workload, dtype: str) -> list[str]:
    """The times of both passes as the XLA form, by default and tuned, and then the plans."""
    arrays = jax.device_put(workload.astype(dtype))

    def compiled(function: Any) -> timing.Run:
        return functools.partial(function.lower(*arrays).compile(), *arrays)

    (xla,) = _milliseconds(compiled(workload.both_passes(implementation="xla")))
    default_run = compiled(workload.both_passes())
    # The XLA form is slow to compile and to run, so the tuner tries it only if it has a chance.
    has_chance = xla < 3 * _milliseconds(default_run)[0]
    function = workload.both_passes(implementation=None if has_chance else "native")
    with jd.autotune(function, *arrays) as tuning:
        default, tuned = _milliseconds(default_run, compiled(function))
    kernels = ", ".join(plan.kernel for plan in jd.explain(function, *arrays))
    changes = [f"{x['direction']}: {x['plan']}" for x in tuning._entries.values() if x["plan"]]
    times = [
        np.format_float_positional(x, 3, fractional=False, trim="-") for x in (xla, default, tuned)
    ]
    return [*times, f"{xla / default:.1f}", f"{xla / tuned:.1f}", kernels, "; ".join(changes)]


def race(deadline: float) -> tuple[bool, str]:
    """Times workloads on the default device, and starts none after `deadline`."""
    rows, skipped, passed = [], [], True
    for label, build, dtype in (
        (f"{name}, {d}", STANDARD[name], d) for d in _DTYPES for name in STANDARD
    ):
        if time.monotonic() > deadline:
            skipped.append(label)
            continue
        print(f"Timing {label}", file=sys.stderr, flush=True)
        try:
            rows.append([label, *_race(build(), dtype)])
        except RuntimeError as failure:
            passed = False
            rows.append([label, *[""] * 6, f"FAILED: {' '.join(str(failure).split())[:200]}"])
    header = ["workload", '"xla"', "default", "tuned", "speed-up", "tuned speed-up"]
    table = markdown_table([*header, "default kernels", "tuned plans"], rows)
    total = len(rows) + len(skipped)
    return passed, table + f"\n\nTime ran out after {len(rows)} of {total} workloads." * bool(
        skipped
    )
