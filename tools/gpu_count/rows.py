"""The workloads that are counted, each with a smaller case like it whose values are checked."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from benchmarks import attention, sample
from benchmarks.ops import WORKLOADS
from benchmarks.workload import Workload
from tests.support import cases

# No side is a multiple of a tile's.
SMALL_LEVELS = ((13, 19), (7, 10), (4, 5), (2, 3))


@dataclasses.dataclass(frozen=True)
class Row:
    workload: Callable[..., Workload]
    case: Callable[[], cases.Case]
    coordinates: int  # The operand whose leading axes are the (query, head) pairs.
    axes_of_a_pair: int
    has_yardstick: bool = False

    def pairs(self, workload: Workload) -> int:
        return math.prod(workload.operands[self.coordinates].shape[: -self.axes_of_a_pair])


def _attention(name: str, dtype: Any, local: bool, **changes: Any) -> Row:
    workload = functools.partial(WORKLOADS[name], dtype, local, **changes)

    def case() -> cases.Case:
        options = getattr(WORKLOADS[name], "keywords", {}) | changes
        levels = ((150,), (70,)) if name == "sequence-attention" else SMALL_LEVELS
        options |= {"batch": 2, "levels": levels, "queries": 75 if "queries" in options else None}
        drawn = cases.attention(shapes=levels, points=4, traced="traced" in options)
        return dataclasses.replace(
            drawn, operands=attention.attention(dtype, local, **options).operands
        )

    return Row(workload, case, 1, 3)


def _sharded(row: Row) -> Row:
    """The same encoder with its queries on two devices."""

    def workload() -> Workload:
        # One more column makes the number of queries even.
        whole = row.workload(levels=(*attention.LEVELS[:-1], (13, 22)))
        mesh = jax.make_mesh((2,), ("queries",), (jax.sharding.AxisType.Auto,))
        split = PartitionSpec(None, "queries")

        def op(*operands: jax.Array, **options: Any) -> jax.Array:
            specs = {"in_specs": (PartitionSpec(), split, split), "out_specs": split}
            return jax.shard_map(functools.partial(whole.op, **options), mesh=mesh, **specs)(
                *operands
            )

        return dataclasses.replace(whole, op=op)

    return dataclasses.replace(row, workload=workload)


def _fused(name: str, dtype: Any, local: bool) -> Row:
    def case() -> cases.Case:
        sizes = {"shapes": SMALL_LEVELS, "queries": 343, "channels": 32, "points": 4}
        return cases.fused((1,), references="points", **sizes).astype(dtype)

    return Row(functools.partial(WORKLOADS[name], dtype, local), case, 2, 3)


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


def _sample(name: str, dtype: Any, local: bool, channels: int | None = None) -> Row:
    *sides, usual = WORKLOADS[name].keywords["shape"]
    channels = channels or usual

    def case() -> cases.Case:
        operands = sample.sample(dtype, local, shape=(2, 13, 19, channels)).operands
        return dataclasses.replace(cases.sample(), operands=operands)

    workload = functools.partial(sample.sample, dtype, local, shape=(*sides, channels))
    return Row(workload, case, 1, 1, has_yardstick=channels <= 4 and dtype == jnp.float32)


def _splat(name: str, dtype: Any, local: bool) -> Row:
    def case() -> cases.Case:
        channels = WORKLOADS[name].keywords["shape"][-1]
        return cases.splat(image=(13, 19), points=(13, 19), channels=channels).astype(dtype)

    return Row(functools.partial(WORKLOADS[name], dtype, local), case, 1, 1)


def _correlation(name: str, dtype: Any, local: bool) -> Row:
    def case() -> cases.Case:
        sizes = {"image": (5, 7), "points": (5, 7), "samples": 81, "channels": 256}
        return cases.correlation((1,), **sizes).astype(dtype)

    return Row(functools.partial(WORKLOADS[name], dtype, local), case, 2, 2)


def _roi_align(name: str, dtype: Any, local: bool) -> Row:
    """Its counts are for each box."""

    def case() -> cases.Case:
        return cases.roi_align(queries=9, channels=256).astype(dtype)

    return Row(functools.partial(WORKLOADS[name], dtype, local), case, 1, 1)


_FAMILIES = {
    "attention-encoder": _attention,
    "attention-traced": _attention,
    "attention-odd-heads": _attention,
    "attention-decoder": _attention,
    "attention-rt-detr": _attention,
    "attention-dino": _attention,
    "sequence-attention": _attention,
    "fused-encoder": _fused,
    "fused-decoder": _fused,
    "aggregate-internimage": _aggregate,
    "conv-align": _conv,
    "geometric": _geometric,
    "sample-features": _sample,
    "sample-image": _sample,
    "splat-features": _splat,
    "splat-image": _splat,
    "local-correlation": _correlation,
    "roi-align": _roi_align,
}


def _rows() -> dict[str, Row]:
    rows = {}
    for name, family in _FAMILIES.items():
        for dtype in map(jnp.dtype, ("float32", "bfloat16")):
            rows[f"{name} {dtype}"] = family(name, dtype, True)
            if name == "attention-encoder":
                rows[f"{name} {dtype} uniform"] = family(name, dtype, False)
                rows[f"{name} {dtype} sharded"] = _sharded(rows[f"{name} {dtype}"])
            for channels in {"attention-encoder": (16, 64), "sample-image": (1, 4)}.get(name, ()):
                rows[f"{name} {dtype} D={channels}"] = family(name, dtype, True, channels=channels)
    return rows


ROWS = _rows()
