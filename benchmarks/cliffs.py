"""How the native kernels' time changes with the dtype, the head size and the work."""

from collections.abc import Iterator, Mapping

import jax.numpy as jnp
import numpy as np

from benchmarks import attention, ops
from benchmarks.workload import Workload

_FLOAT32 = np.dtype("float32")


def _time(workloads: Mapping[str, Workload]) -> dict[str, ops.Timing]:
    contenders = {name: ops.ours(workload) for name, workload in workloads.items()}
    for contender in contenders.values():
        ops.check(contender, [], 0)
    return ops.time_contenders(contenders)


def _row(label: str, new: ops.Timing, base: ops.Timing, per: float = 1) -> str:
    return (
        f"| {label} | {new.forward / base.forward / per:.2f} | {new.both / base.both / per:.2f} |"
    )


def report() -> Iterator[str]:
    yield "| ratio of times | forward | both passes |"
    yield "|---|--:|--:|"
    for name, build in ops.WORKLOADS.items():
        times = _time({d: build(jnp.dtype(d), True) for d in ("bfloat16", "float32")})
        yield _row(f"{name}: bfloat16 over float32", times["bfloat16"], times["float32"])

    for label, name, dtype, per in [
        ("a traced level table over a static one", "attention-traced", "float32", 1),
        (
            "bfloat16 heads of 20 over 32, for each channel",
            "attention-odd-heads",
            "bfloat16",
            20 / 32,
        ),
    ]:
        names = name, "attention-encoder"
        times = _time({x: ops.WORKLOADS[x](jnp.dtype(dtype), True) for x in names})
        yield _row(label, times[name], times["attention-encoder"], per)

    sizes = (8, 16, 24, 32, 48, 64)
    times = _time({str(n): attention.attention(_FLOAT32, True, channels=n) for n in sizes})
    for n in sizes:
        if n != 32:
            yield _row(
                f"heads of {n} over 32, for each channel", times[str(n)], times["32"], n / 32
            )

    def one_image(y_scale: float, x_scale: float) -> Workload:
        levels = [(round(y_scale * y), round(x_scale * x)) for y, x in attention.LEVELS]
        return attention.attention(_FLOAT32, True, batch=1, levels=levels)

    times = _time(
        {
            "base": one_image(1, 1),
            "the batch": attention.attention(_FLOAT32, True, batch=10),
            "the image's area": one_image(10**0.5, 10**0.5),
            "the image's width": one_image(1, 10),
        }
    )
    base = times.pop("base")
    for name, timing in times.items():
        label = f"ten times {name} ({timing.mebibytes:.0f} MiB against {base.mebibytes:.0f})"
        yield _row(label, timing, base)
