"""The kernels against `"xla"` on random shapes, to find where a user would lose by them."""

import contextlib
import dataclasses
import math
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxdeform as jd
from benchmarks import contenders
from jaxdeform._core.table import markdown_table
from jaxdeform._plans import timing
from jaxdeform._report import workloads

# A shorter call is mostly JAX's dispatch.
SHORTEST_MS = 0.2
# What locating a sample costs, in multiply-adds.
GEOMETRY = 16


class Draw:
    """Draws a call's sizes. The map's come last, and make the kernels take about 0.2 to 10 ms."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.dtype = self.one_of("float32", "float32", "bfloat16", "float16", "float64")
        self.rank, self.heads = self.one_of(1, 2, 2, 2, 3), self.size(1, 16)
        self.channels = self.one_of(self.size(1, 8), self.size(1, 160), 2 ** self.size(3, 7))
        self.common = {"batch": self.one_of(1, self.size(1, 16)), "local": self.one_of(True, False)}
        self.multiply_adds = self.size(2_000_000, 30_000_000) / self.common["batch"]

    def one_of(self, *options: Any) -> Any:
        return options[self.rng.integers(len(options))]

    def size(self, low: int, high: int) -> int:
        """Draws a log-uniform integer from `low` to `high`."""
        return int(math.exp(self.rng.uniform(math.log(low), math.log(high + 1))))

    def count(self, rows: float) -> int:
        """How many items make up the work, if each reads this many rows of channels."""
        return math.ceil(self.multiply_adds / rows / (self.channels + GEOMETRY))

    def sides(self, rows: float, rank: int = 0) -> tuple[int, ...]:
        side = self.count(rows) ** (1 / (rank or self.rank))
        return tuple(math.ceil(side * x) for x in self.rng.uniform(0.6, 1.5, rank or self.rank))

    def attention(self, build: Any, **options: Any) -> Any:
        depth, points = self.size(1, 4), self.size(1, 16)
        rows = self.heads * depth * points * 2**self.rank
        queries = self.one_of(0, self.count(rows))
        first = self.sides(self.heads * self.size(4, 400) if queries else rows)
        levels = [tuple(-(-side // 2**i) for side in first) for i in range(depth)]
        return partial(build, levels, queries, self.heads, self.channels, points, **options)

    def geometric(self) -> Any:
        window, levels = (self.size(1, 5), self.size(1, 5)), [self.sides(self.size(64, 4000), 2)]
        queries = self.sides(self.heads * math.prod(window), 2)
        return partial(workloads.geometric, levels, queries, self.heads, self.channels, window)

    def sample(self, build: Any) -> Any:
        method = self.one_of("nearest", "linear", "linear", "cubic")
        padding = self.one_of("zeros", "border", "reflect", "mirror", "wrap")
        rows = {"nearest": 1, "linear": 2, "cubic": 4}[method] ** self.rank
        if build is workloads.local_correlation:
            last = self.size(1, 4 if self.rank < 3 else 1)  # The radius.
            sides = self.sides(rows * (2 * last + 1) ** self.rank)
        else:
            last = self.one_of(0, self.count(rows))  # The number of points.
            sides = self.sides(self.size(4, 400) if last else rows)
        return partial(build, sides, self.channels, last, method=method, padding=padding)

    def roi_align(self) -> Any:
        bins, ratio = self.size(1, 14), self.size(1, 4)
        sides = tuple(side + 4 for side in self.sides(self.size(4, 400), 2))
        boxes = self.count((2 * bins * ratio) ** 2)
        return partial(workloads.roi_align, sides, self.channels, boxes, bins, ratio)

    def window(self, build: Any) -> Any:
        taps, groups = self.one_of(1, 2, 3, 3, 3, 5), self.one_of(1, self.heads, self.size(1, 64))
        channels, options = groups * self.channels, {"strides": self.one_of(1, 1, 1, 2, 3)}
        rows = groups * (2 * taps / options["strides"]) ** self.rank
        if build is workloads.conv:
            blocks = options["feature_group_count"] = self.one_of(1, 1, 1, groups, channels)
            features = self.one_of(channels // blocks, self.size(1, max(256 // blocks, 1)))
            options["features"] = blocks * min(features, 256)
            rows *= 1 + min(features, 256) / 4 / 2**self.rank
        return partial(build, self.sides(rows), channels, groups, taps, **options)

    def quadtree(self, score: bool) -> Any:
        selected = self.size(1, 32)
        parents = self.sides(16 * selected * self.heads, 2)
        return partial(
            workloads.quadtree, parents, selected, self.heads, self.channels, score=score
        )

    def prelu(self) -> Any:
        sides, axis = self.sides(8), self.one_of(1, -1)
        shape = (self.channels, *sides) if axis == 1 else (*sides, self.channels)
        return partial(workloads.prelu, shape, axis)


# Seeds cycle through these.
OPS: list[Callable[[Draw], Any]] = [
    *(partial(Draw.attention, build=x) for x in (workloads.attention, workloads.fused)),
    partial(Draw.attention, build=workloads.attention, method="discrete"),
    *(partial(Draw.sample, build=x) for x in (workloads.sample, workloads.splat)),
    partial(Draw.sample, build=workloads.local_correlation),
    *(partial(Draw.window, build=x) for x in (workloads.conv, workloads.conv, workloads.aggregate)),
    *(partial(Draw.quadtree, score=x) for x in (True, False)),
    *(Draw.geometric, Draw.roi_align, Draw.prelu),
]


def call(seed: int) -> tuple[str, workloads.Workload]:
    """A random workload, and the call of its builder as text."""
    draw = Draw(seed)
    build = partial(OPS[seed % len(OPS)](draw), **draw.common)
    arguments = [*map(str, build.args), *(f"{x}={value}" for x, value in build.keywords.items())]
    label = f"`{build.func.__name__}({', '.join(arguments)})`, {draw.dtype}"
    workload = build()
    return label, dataclasses.replace(workload, operands=workload.astype(draw.dtype))


def _ratios(workload: workloads.Workload, tuned: bool) -> dict[str, float]:
    """Our time over that of `"xla"`, in each pass that is long enough."""
    with (
        jd.autotune(workload.both_passes(), *workload.operands)
        if tuned
        else contextlib.nullcontext()
    ):
        ours = contenders.from_jax(workload, implementation=None if tuned else "native")
    theirs, ratios = contenders.from_jax(workload, implementation="xla"), {}
    for name in contenders.PASSES:
        runs = ours.calls[name], theirs.calls[name]
        expected, actual = (contenders.fingerprint(jax.device_get(run())) for run in runs)
        contenders.check(actual, expected, contenders.tolerance_of(workload.operands[0].dtype))
        for rounds in 1, 15:
            times = np.median(timing.race(runs, jax.devices()[0], fewest=rounds, seconds=0), 0)
            if times[0] < 0.6 * times[1]:  # Too far apart for noise to matter.
                break
        if times.max() > SHORTEST_MS:
            ratios[name] = times[0] / times[1]
    return ratios


def report(seeds: Sequence[int], tuned: bool = False) -> str:
    """With `tuned`, the plans are those of `jd.autotune`, which may pick the XLA form."""
    results = []
    for seed in seeds:
        label, workload = call(seed)
        print(seed, label, file=sys.stderr, flush=True)
        with jax.enable_x64(workload.operands[0].dtype == np.float64):
            results.append((seed, label, _ratios(workload, tuned)))
        jax.clear_caches()
    results.sort(key=lambda result: -max(result[2].values(), default=0))
    ratios = [ratio for *_, by_pass in results for ratio in by_pass.values()]
    rows = (
        [seed, label, *(f"{by_pass[x]:.2f}" if x in by_pass else "" for x in contenders.PASSES)]
        for seed, label, by_pass in results[:5]
    )
    return (
        f"{len(seeds)} {'tuned ' * tuned}calls from seed {seeds[0]}. Of {len(ratios)} times over "
        f'those of `"xla"`, the median is {statistics.median(ratios):.2f}, and '
        f"the count above 1.2 is {sum(ratio > 1.2 for ratio in ratios)}. These are the highest:\n\n"
    ) + markdown_table(["seed", "call", "forward", "both passes"], rows)
