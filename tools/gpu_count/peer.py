"""Counts the Triton kernels of deformops as ours are counted, and checks their values.

Its own launch functions run, on CPU tensors. Triton compiles each kernel for sm_90, and the
interpreter takes the launch.
"""

import argparse
import dataclasses
import functools
import re
import struct
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
import triton
from deformops.backends.triton import _launch as forward
from deformops.backends.triton._kernels import msda_query_tiled as backward
from triton.backends.compiler import GPUTarget

from benchmarks.attention import LEVELS
from tests.support import harness
from tools.gpu_count import binary, machine, report, rows
from tools.gpu_count.interpreter import Buffer

# Queries and warps of a block: its default, and the others that its autotuned variant tries.
FORWARD_TILES = (32, 4), (16, 4), (64, 8), (128, 8)


@dataclasses.dataclass
class Launcher:
    """Stands in for `wrap_triton`, which is called as `wrap_triton(kernel)[grid](...)`."""

    multiprocessors: int
    runs: list[machine.Run] = dataclasses.field(default_factory=list)
    function: Any = None

    def __call__(self, function: Any) -> "Launcher":
        return dataclasses.replace(self, function=function)

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        return functools.partial(self._launch, grid)

    def _launch(self, grid: Sequence[int], *given: Any, **options: Any) -> None:
        compiled = self.function.warmup(*given, grid=grid, **options)
        kernel = binary.Cubin(compiled.asm["cubin"]).kernel(compiled.name)
        arguments = [
            struct.pack("<Q", x.data_ptr()) if kind.startswith("*") else struct.pack("<i", x)
            for x, kind in zip(given, compiled.src.signature.values(), strict=False)
            if kind != "constexpr"
        ]
        run = machine.run(
            kernel,
            grid,
            (32 * compiled.metadata.num_warps, 1, 1),
            [*arguments, bytes(8), bytes(8)],  # Triton's two scratch areas, which are not used.
            [Buffer(x.data_ptr(), x.nbytes, True) for x in given if torch.is_tensor(x)],
            dynamic_shared_bytes=compiled.metadata.shared,
            multiprocessors=self.multiprocessors,
        )
        self.runs.append(run)


def _configurations(dtype: np.dtype) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Each takes the cotangent, and then what deformops' op takes."""
    for queries, warps in FORWARD_TILES:
        launch = functools.partial(
            forward.query_tiled_forward_launch, aggregate=0, tiles=forward.TileShape(queries, warps)
        )
        yield f"forward, {queries} queries on {warps} warps", lambda _, *x, f=launch: [f(*x)]
    yield "backward", backward.atomic_backward_launch
    if dtype != np.float32:
        yield "backward, fp32acc", backward.float32_backward_launch


def _run(
    launch: Callable[..., Any], problem: Any, levels: Sequence[Sequence[int]], multiprocessors: int
) -> tuple[list[np.ndarray], list[machine.Run]]:
    forward.wrap_triton = backward.wrap_triton = launcher = Launcher(multiprocessors)
    cotangent, value, locations, weights = (
        torch.from_numpy(x.astype(np.float32)).to(getattr(torch, x.dtype.name))
        for x in (problem.cotangent, *problem.operands)
    )
    shapes = torch.tensor(levels, dtype=torch.int32)
    starts = (shapes.prod(1).cumsum(0) - shapes.prod(1)).int()
    results = launch(cotangent, value, shapes, starts, locations, weights)
    return [x.float().numpy() for x in results], launcher.runs


def _check(name: str, launch: Callable[..., Any], case: Any) -> None:
    values, _ = _run(launch, case, rows.SMALL_LEVELS, machine.MULTIPROCESSORS)
    result, gradients = case.expected
    # It rounds on the way in 16 bits, and without fp32acc after each of hundreds of additions.
    tolerance = 1e-1 if case.cotangent.dtype == jnp.bfloat16 else harness.TOLERANCES["float32"]
    expected = [result] if name.startswith("forward") else gradients.values()
    for actual, wanted in zip(values, expected, strict=True):
        harness.assert_close(actual, wanted, tolerance, label=name)


def main() -> None:
    parser = argparse.ArgumentParser(prog="gpu-count-peer", description=__doc__)
    parser.add_argument("--rows", default="", help="a pattern for the attention workloads")
    parser.add_argument("--sms", type=int, default=6, help="as for gpu-count")
    options = parser.parse_args()
    triton.runtime.driver.set_active(
        types.SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
    )
    print(report.HEADER)
    for label, row in rows.ROWS.items():
        if label.startswith("attention") and re.search(options.rows, label):
            case, workload = row.case(), row.workload()
            for name, launch in _configurations(workload.cotangent.dtype):
                _check(name, launch, case)
                _, runs = _run(launch, workload, LEVELS, options.sms)
                print(report.Tally(runs, row.pairs(workload)).row(label, name), flush=True)


if __name__ == "__main__":
    main()
