"""Forward mode: a `jvp` in all float operands, with its primal, against the forward pass."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from benchmarks import measure, ops
from benchmarks.workload import Workload, normal

NAMES = "attention-encoder", "aggregate-internimage", "conv-align", "sample-features"


def _row(workload: Workload) -> str:
    operands = jax.device_put(list(workload.operands))
    tangents = {i: jax.device_put(normal(1, *operands[i].shape)[0]) for i in workload.floats}

    def jvp(implementation: str, tangents: dict[int, jax.Array], *arrays: jax.Array) -> Any:
        def of_floats(floats: dict[int, jax.Array]) -> jax.Array:
            chosen = (floats.get(i, x) for i, x in enumerate(arrays))
            return workload.op(*chosen, implementation=implementation)

        return jax.jvp(of_floats, [{i: arrays[i] for i in tangents}], [tangents])

    programs = {
        name: jax.jit(functools.partial(jvp, name)).lower(tangents, *operands).compile()
        for name in ("native", "xla")
    }
    calls = {name: functools.partial(run, tangents, *operands) for name, run in programs.items()}
    ours, theirs = (np.asarray(call()[1]) for call in calls.values())
    if not (error := np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)) <= 3e-3:
        raise AssertionError(f'the tangent differs from that of "xla" by {error:.1e}')
    forward = ops.ours(workload).forward
    measure.wait(forward())
    times = measure.race({"forward": forward, **calls}, rounds=8)
    plan: Any = programs["native"].memory_analysis()
    mebibytes = measure.working_mebibytes(calls["native"], plan.temp_size_in_bytes)
    cells = [ops.figure(times[name]) for name in ("forward", "native")]
    cells += [f"{times['native'] / times['forward']:.2f}x", f"{mebibytes:.0f}"]
    return " | ".join([*cells, ops.figure(times["xla"])])


def report() -> Iterator[str]:
    yield '| workload | forward ms | jvp ms | ratio | MiB of temporaries | jvp of "xla", ms |'
    yield "|---|--:|--:|--:|--:|--:|"
    for name in NAMES:
        yield f"| {name} | {_row(ops.WORKLOADS[name](np.float32, True))} |"
