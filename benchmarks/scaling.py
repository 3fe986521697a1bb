"""How the CPU kernels divide a batch of one between many threads."""

import concurrent.futures
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np

from benchmarks import measure, ops
from benchmarks.workload import Workload
from jaxdeform._core.backends import BACKENDS

THREADS = 64


def batch_of_one(name: str) -> Workload:
    workload = ops.WORKLOADS[name](np.dtype("float32"), True)
    shared = 1 if name.startswith(("conv", "volume-conv", "prelu")) else None
    operands = [x if i == shared else x[:1] for i, x in enumerate(workload.operands)]
    return Workload(workload.op, operands, 0, {})


def _passes(workload: Workload) -> list[Callable[[], Any]]:
    """The forward pass, and the backward pass alone."""
    cotangent, *operands = jax.device_put([workload.cotangent, *workload.operands])

    def backward(cotangent: jax.Array, *arrays: jax.Array) -> Any:
        def of_floats(floats: dict[int, jax.Array]) -> jax.Array:
            return workload.op(*(floats.get(i, x) for i, x in enumerate(arrays)))

        return jax.vjp(of_floats, {i: arrays[i] for i in workload.floats})[1](cotangent)

    forward, compiled = jax.jit(workload.op), jax.jit(backward)
    return [lambda: forward(*operands), lambda: compiled(cotangent, *operands)]


def _model(call: Callable[[], Any]) -> list[str]:
    """Runs the tasks that THREADS threads would get, one by one, and keeps each one's best time."""
    module: Any = BACKENDS["cpu"].module
    module.model_threads(THREADS)
    try:
        runs = []
        for _ in range(5):
            scratch = measure.kernel_scratch_bytes(call)
            runs.append(module.take_loops())
    finally:
        module.model_threads(0)
    # The loop that pre-faults a result may have one task more or less, depending on its alignment.
    loops = [np.min([*zip(*reps, strict=False)], 1) for reps in zip(*runs, strict=True) if reps[0]]
    total = sum(loop.sum() for loop in loops)
    span = sum(max(loop.max(), loop.sum() / THREADS) for loop in loops)
    return [
        f"{len(max(loops, key=np.sum))}",
        f"{max(loop.max() for loop in loops) / total:.1%}",
        f"{total / span:.0f}",
        f"{scratch / measure.MIB:.0f}",
    ]


def model() -> Iterator[str]:
    columns = "tasks | longest | bound on speed-up | MiB"
    yield f"| batch 1, {THREADS} threads | forward: {columns} | backward: {columns} |"
    yield "|---" + "|--:" * 8 + "|"
    for name in ops.WORKLOADS:
        cells = [cell for call in _passes(batch_of_one(name)) for cell in _model(call)]
        yield f"| {' | '.join([name, *cells])} |"


def _best_times() -> dict[str, list[float]]:
    def best(call: Callable[[], Any]) -> float:
        measure.wait(call())
        times: list[float] = []
        start = time.perf_counter()
        while len(times) < 3 or time.perf_counter() - start < 0.4:
            times.append(measure.seconds(call))
        return min(times)

    return {name: [*map(best, _passes(batch_of_one(name)))] for name in ops.WORKLOADS}


def _best_times_on(threads: int) -> dict[str, list[float]]:
    """Times the workloads in a new process, because XLA sizes its thread pool only once."""
    context = multiprocessing.get_context("spawn")
    with (
        mock.patch.dict(os.environ, PJRT_NPROC=str(threads), JAX_PLATFORMS="cpu"),
        concurrent.futures.ProcessPoolExecutor(1, context) as pool,
    ):
        return pool.submit(_best_times).result()


def speed_ups() -> Iterator[str]:
    cores = os.cpu_count() or 1
    counts = sorted({2, *(n for n in (4, 16) if n < cores), cores})
    one, *others = (_best_times_on(threads) for threads in (1, *counts))
    yield f"| batch 1, forward / backward | {' | '.join(f'{n} threads' for n in counts)} |"
    yield "|---" + "|--:" * len(counts) + "|"
    for name, base in one.items():
        cells = [" / ".join(f"{x:.1f}" for x in np.divide(base, times[name])) for times in others]
        yield f"| {' | '.join([name, *cells])} |"
