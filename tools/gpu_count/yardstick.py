"""Counts the straightforward kernels that the kernels for narrow rows are measured against."""

import math
from pathlib import Path

import jax
import numpy as np

from benchmarks.workload import Workload
from tools.gpu_count import probes
from tools.gpu_count.machine import Run


def count(name: str, workload: Workload) -> Run:
    """Runs the forward or backward kernel on a workload of `sample`, and checks its values."""
    images, points = (np.ascontiguousarray(x) for x in workload.operands)
    result, pull_back = jax.vjp(lambda *x: workload.op(*x, implementation="xla"), images, points)
    expected, operands = np.ravel(result), [images, points]
    if name == "backward":
        expected = np.concatenate([np.ravel(x) for x in pull_back(workload.cotangent)[::-1]])
        operands.insert(0, workload.cotangent)
    kernel = probes.compiled(Path(__file__).with_suffix(".cu").read_text()).kernel(name)
    total, actual = math.prod(points.shape[:-1]), np.zeros_like(expected)
    sizes = total, total // len(images), *images.shape[1:]
    run = probes.run(kernel, actual, *operands, *sizes, blocks=math.ceil(total / 256))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    return run
