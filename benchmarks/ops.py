"""Each op beside its peers, with every output checked against ours."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from benchmarks import attention, conv, gathers, measure, prelu
from benchmarks.workload import Contender, Workload, from_jax

WORKLOADS: dict[str, Callable[[Any, bool], Workload]] = {
    "attention-encoder": attention.attention,
    "attention-decoder": functools.partial(attention.attention, batch=4, queries=300),
    "conv-resnet": functools.partial(conv.conv, shape=(2, 50, 84, 256), groups=1),
    "conv-align": functools.partial(conv.conv, shape=(4, 64, 64, 64), groups=8),
    "aggregate-internimage": conv.aggregate,
    "prelu-nchw": functools.partial(prelu.prelu, axis=1),
    "prelu-nhwc": functools.partial(prelu.prelu, axis=3),
    "quadtree-score": gathers.quadtree_score,
    "quadtree-aggregate": gathers.quadtree_aggregate,
    "geometric": gathers.geometric,
}


@dataclasses.dataclass(frozen=True)
class Timing:
    forward: float
    both: float  # NaN for a peer with no backward pass.
    mebibytes: float


def ours(workload: Workload, **options: Any) -> Contender:
    return from_jax(
        functools.partial(workload.op, **{"implementation": "native", **options}), workload
    )


def fingerprint(contender: Contender, results: Any) -> list[np.ndarray]:
    """Up to a million evenly spread elements of each array."""
    arrays = contender.to_numpy(measure.wait(results))
    return [x.flat[:: x.size >> 20 | 1].astype(np.float32) for x in arrays]


def check(contender: Contender, expected: list[np.ndarray], tolerance: float) -> None:
    """Also warms the contender up."""
    for call in filter(None, (contender.forward, contender.both)):
        actual = fingerprint(contender, call())
        for i, (own, theirs) in enumerate(zip(actual, expected, strict=False)):
            error = np.linalg.norm(own - theirs) / np.linalg.norm(theirs)
            if not error <= tolerance:
                raise AssertionError(f"output {i} differs from the native one by {error:.1e}")


def time_contenders(contenders: Mapping[str, Contender]) -> dict[str, Timing]:
    forward = measure.race({name: own.forward for name, own in contenders.items()})
    both = measure.race({name: own.both for name, own in contenders.items() if own.both})
    return {
        name: Timing(
            forward[name],
            both.get(name, float("nan")),
            measure.working_mebibytes(own.both or own.forward, own.planned_bytes),
        )
        for name, own in contenders.items()
    }


def race(workload: Workload, *, with_peers: bool) -> dict[str, Timing]:
    native = ours(workload)
    assert native.both is not None
    expected = fingerprint(native, native.both())
    # A GPU's matrix products round float32 to TF32.
    tolerance = 3e-2 if workload.cotangent.itemsize == 2 else 3e-3 if measure.on_gpu() else 1e-3
    builders: dict[str, Any] = {"native": lambda _: native}
    if measure.on_gpu():
        builders["native, deterministic"] = functools.partial(ours, deterministic_grad=True)
    if with_peers:
        builders['"xla"'] = functools.partial(ours, implementation="xla")
        builders |= workload.peers | workload.references
    contenders = {}
    for name, build in builders.items():
        try:
            if contender := build(workload):
                check(contender, [] if name in workload.references else expected, tolerance)
                contenders[name] = contender
        except (RuntimeError, ImportError) as error:
            if name not in workload.peers:
                raise
            print(f"{name} could not run: {str(error).splitlines()[0]}", file=sys.stderr)
    return time_contenders(contenders)


def figure(x: float) -> str:
    return "" if np.isnan(x) else f"{x:.0f}" if x >= 100 else f"{x:.3g}"


def _summary(workload: Workload, timings: dict[str, Timing]) -> list[str]:
    cells = []
    for field, passes in ("forward", 1), ("both", 3):
        times = {name: getattr(timing, field) for name, timing in timings.items()}
        peers = {name: t for name, t in times.items() if name in workload.peers and not np.isnan(t)}
        best = min(peers, key=peers.__getitem__, default=None)
        floor = measure.limits().floor(
            workload.bytes_moved(passes > 1), passes * workload.multiply_adds
        )
        cells += [
            figure(times["native"]),
            f"**{peers[best] / times['native']:.1f}x** {best}" if best else "",
            f"{times['native'] / floor:.1f}",
        ]
    return [*cells, f"{timings['native'].mebibytes:.0f}"]


def report(
    names: Sequence[str], dtypes: Sequence[str], locations: Sequence[str], with_peers: bool
) -> Iterator[str]:
    """Two Markdown tables, the first a row at a time as it is measured."""
    columns = "ms | against the fastest peer | over floor"
    yield f"| workload | forward {columns} | both passes {columns} | MiB |"
    yield "|---|--:|---|--:|--:|---|--:|--:|"
    details = ["", "| workload | forward ms / both passes ms / MiB |", "|---|---|"]
    for name, dtype, spread in ((n, d, s) for n in names for d in dtypes for s in locations):
        if name.startswith("prelu") and spread != locations[0]:
            continue
        workload = WORKLOADS[name](jax.numpy.dtype(dtype), spread == "local")
        timings = race(workload, with_peers=with_peers)
        label = ", ".join(
            [name, *(own for own in (dtype, spread) if own not in ("float32", "local"))]
        )
        yield f"| {' | '.join([label, *_summary(workload, timings)])} |"
        figures = [
            f"{who} {figure(t.forward)} / {figure(t.both) or '-'} / {t.mebibytes:.0f}"
            for who, t in timings.items()
            if who != "native"
        ]
        details += [f"| {label} | {'; '.join(figures)} |"] if figures else []
    yield from details if len(details) > 3 else []
