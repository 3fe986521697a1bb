"""The native kernels against `"xla"` on random shapes, to find where a user would lose by them."""

import contextlib
import dataclasses
import statistics
import sys
from collections.abc import Iterator, Sequence

import jax

import jaxdeform as jd
from benchmarks import measure, ops, shapes
from benchmarks.workload import Workload

# A shorter call is mostly JAX's dispatch.
SHORTEST_MS = 0.2
# The tiles of the kernels' threads, which do not shrink with the operands.
FIXED_BYTES = 1 << 19


@dataclasses.dataclass(frozen=True)
class Result:
    seed: int
    label: str
    ratios: dict[str, float]  # Of each pass that is long enough: native time over "xla" time.
    scratch: float  # Over the bytes of the operands and results, in the pass where that is most.

    @property
    def worst(self) -> float:
        return max(self.ratios.values(), default=0)

    def row(self) -> str:
        ratios = (f"{self.ratios[x]:.2f}" if x in self.ratios else "" for x in ("forward", "both"))
        return f"| {self.seed} | {self.label} | {' | '.join(ratios)} | {self.scratch:.2f} |"


def _tuning(workload: Workload) -> jd.Tuning:
    return jd.autotune(lambda: jax.vjp(workload.op, *workload.operands)[1](workload.cotangent))


def run(seed: int, tuned: bool = False) -> Result:
    """With `tuned`, the plans are those of `jd.autotune`, which may pick the XLA form."""
    call = shapes.call(seed)
    with jax.enable_x64("float64" in call.label), contextlib.ExitStack() as contexts:
        workload = call.build()
        if tuned:
            contexts.enter_context(_tuning(workload))
        native = ops.ours(workload, implementation=None if tuned else "native")
        plain = ops.ours(workload, implementation="xla")
        assert native.both is not None and plain.both is not None
        tolerance = 3e-2 if workload.cotangent.itemsize == 2 else 1e-3
        ops.check(plain, ops.fingerprint(native, native.both()), tolerance)

        ratios, scratch = {}, 0.0
        pairs = {"forward": (native.forward, plain.forward), "both": (native.both, plain.both)}
        for name, (ours, theirs) in pairs.items():
            size = workload.bytes_moved(both=False)
            size += (name == "both") * sum(workload.operands[i].nbytes for i in workload.floats)
            scratch = max(scratch, (measure.kernel_scratch_bytes(ours) - FIXED_BYTES) / size)
            times = measure.alternate(ours, theirs, turns=1)
            if times[0] > 0.6 * times[1]:  # Close enough for noise to matter.
                times = measure.alternate(ours, theirs, turns=15)
            if max(times) > SHORTEST_MS:
                ratios[name] = times[0] / times[1]
    jax.clear_caches()
    return Result(seed, call.label, ratios, scratch)


def report(seeds: Sequence[int], tuned: bool = False) -> Iterator[str]:
    results = []
    for seed in seeds:
        results.append(run(seed, tuned))
        print(results[-1].row(), file=sys.stderr, flush=True)
    ratios = [ratio for result in results for ratio in result.ratios.values()]
    yield (
        f"{len(results)} {'tuned ' * tuned}shapes from seed {seeds[0]}. Of {len(ratios)} times "
        f'over those of `"xla"`, the median is {statistics.median(ratios):.2f}, and '
        f"{sum(ratio > 1.2 for ratio in ratios)} are above 1.2. Scratch is at most "
        f"{max(result.scratch for result in results):.2f} times the operands and results."
    )
    yield ""
    yield "| seed | call | forward | both passes | scratch |"
    yield "|--:|---|--:|--:|--:|"
    yield from map(Result.row, sorted(results, key=lambda result: -result.worst)[:8])
