"""Counts a pass of a workload, or checks the values of a case, on the interpreter."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import jax

from benchmarks.workload import Workload
from tests.support import cases, harness
from tools.gpu_count.device import Device
from tools.gpu_count.machine import Run


def _compute(
    name: str, op: Callable[..., Any], problem: Workload | cases.Case, floats: Sequence[int]
) -> Any:
    """The forward pass's result, or a backward pass's gradients and nothing else."""
    op = functools.partial(op, implementation="native", deterministic_grad=name == "reproducible")

    def backward(cotangent: jax.Array, *operands: jax.Array) -> Any:
        def of_floats(given: dict[int, jax.Array]) -> Any:
            return op(*(given.get(i, x) for i, x in enumerate(operands)))

        return jax.vjp(of_floats, {i: operands[i] for i in floats})[1](cotangent)[0]

    if name == "forward":
        return jax.device_get(jax.jit(op)(*problem.operands))
    scatter = "" if name in ("backward", "reproducible") else name
    with mock.patch.dict(os.environ, JAXDEFORM_GPU_SCATTER=scatter):
        return jax.device_get(jax.jit(backward)(problem.cotangent, *problem.operands))


def count(device: Device, name: str, workload: Workload, multiprocessors: int) -> list[Run]:
    with device.recording(multiprocessors) as runs:
        _compute(name, workload.op, workload, workload.floats)
    return runs


def check(device: Device, name: str, case: cases.Case) -> list[Run]:
    """Raises AssertionError unless the pass agrees with the float64 oracle."""
    with device.recording() as runs:
        values = _compute(name, case.function, case, case.floats)
    if name == "forward":
        harness.assert_matches_oracle(case, values, {}, name)
    else:
        result = case.expected[0].astype(case.operands[case.data].dtype)
        harness.assert_matches_oracle(case, result, values, name)
    return runs
