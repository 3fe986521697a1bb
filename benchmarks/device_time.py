"""Times calls with the device's clock, since on a GPU dispatch takes longer than many kernels.

JAX's profiler sees every kernel of the process, PyTorch's too, so all contenders share one clock.
"""

import functools
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

_RUNS = 9


@functools.partial(jax.jit, donate_argnums=0)
def _flush_l2(scratch: jax.Array) -> jax.Array:
    return scratch + 1


def kernels(profile: Any) -> Iterator[Any]:
    """The profile's events on GPU streams or, when rehearsing on a CPU, XLA's operations."""
    for plane in profile.planes:
        for line in plane.lines:
            if jax.default_backend() == "cpu":
                yield from (event for event in line.events if "hlo_op" in dict(event.stats))
            elif plane.name.startswith("/device:") and line.name.startswith("Stream"):
                yield from line.events


def milliseconds(run_and_wait: Callable[[], Any]) -> float | None:
    """The total kernel time of one call, as the median of several runs from a cold L2 cache.

    Returns `None` if the profiler did not see every run.
    """
    scratch = _flush_l2(jnp.zeros(64 << 20, jnp.float32))  # Five times an H100's L2.
    run_and_wait()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(_RUNS):
                scratch = _flush_l2(scratch).block_until_ready()
                run_and_wait()
        (path,) = Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))

    totals = [0.0]
    for kernel in sorted(kernels(profile), key=lambda event: event.start_ns):
        if "_flush_l2" in str(dict(kernel.stats).get("hlo_module")):
            totals.append(0.0)
        else:
            totals[-1] += kernel.duration_ns
    runs = [total for total in totals if total > 0]
    return statistics.median(runs) / 1e6 if len(runs) == _RUNS else None
