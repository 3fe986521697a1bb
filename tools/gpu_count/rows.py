"""The workloads that are counted, each with a smaller case like it whose values are checked."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from benchmarks import attention, sample
from benchmarks.ops import WORKLOADS
from benchmarks.workload import Workload
from tests.support import cases

# No side is a multiple of a tile's.
SMALL_LEVELS = ((13, 19), (7, 10), (4, 5), (2, 3))


@dataclasses.dataclass(frozen=True)
class Row:
    workload: Callable[[], Workload]
    case: Callable[[], cases.Case]
    coordinates: int  # The operand whose leading axes are the (query, head) pairs.
    axes_of_a_pair: int

    def pairs(self, workload: Workload) -> int:
        return math.prod(workload.operands[self.coordinates].shape[: -self.axes_of_a_pair])


def _attention(name: str, dtype: Any, local: bool, channels: int = 32) -> Row:
    def case() -> cases.Case:
        queries = 75 if name == "attention-decoder" else None
        sizes = {"batch": 2, "heads": 8, "channels": channels, "queries": queries}
        operands = attention.attention(dtype, local, levels=SMALL_LEVELS, **sizes).operands
        return dataclasses.replace(
            cases.attention(shapes=SMALL_LEVELS, points=4), operands=operands
        )

    return Row(functools.partial(WORKLOADS[name], dtype, local, channels=channels), case, 1, 3)


def _aggregate(name: str, dtype: Any, local: bool) -> Row:
    def case() -> cases.Case:
        drawn = cases.aggregate(image=(13, 19), window=(3, 3), heads=4, channels=16)
        return drawn.astype(dtype, dtype)

    return Row(functools.partial(WORKLOADS[name], dtype, local), case, 1, 3)


def _conv(name: str, dtype: Any, local: bool) -> Row:
    def case() -> cases.Case:
        return cases.conv(image=(13, 19), window=(3, 3), heads=8, channels=8).astype(dtype, dtype)

    return Row(functools.partial(WORKLOADS[name], dtype, local), case, 2, 3)


def _geometric(name: str, dtype: Any, local: bool) -> Row:
    def case() -> cases.Case:
        sizes = {"shapes": ((15, 25),), "queries": 300, "heads": 4, "channels": 64, "points": 15}
        return cases.geometric(integers=True, **sizes).astype(dtype, dtype)

    return Row(functools.partial(WORKLOADS[name], dtype, local), case, 1, 3)


def _sample(name: str, dtype: Any, local: bool) -> Row:
    def case() -> cases.Case:
        operands = sample.sample(dtype, local, shape=(2, 13, 19, 64)).operands
        return dataclasses.replace(cases.sample(), operands=operands)

    return Row(functools.partial(WORKLOADS[name], dtype, local), case, 1, 1)


_FAMILIES = {
    "attention-encoder": _attention,
    "attention-decoder": _attention,
    "aggregate-internimage": _aggregate,
    "conv-align": _conv,
    "geometric": _geometric,
    "sample-features": _sample,
}


def _rows() -> dict[str, Row]:
    rows = {}
    for name, family in _FAMILIES.items():
        for dtype in map(jnp.dtype, ("float32", "bfloat16")):
            rows[f"{name} {dtype}"] = family(name, dtype, True)
            if name == "attention-encoder":
                rows[f"{name} {dtype} uniform"] = family(name, dtype, False)
                for channels in 16, 64:
                    rows[f"{name} {dtype} D={channels}"] = _attention(name, dtype, True, channels)
    return rows


ROWS = _rows()
