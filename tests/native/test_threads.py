"""The CPU kernels share XLA's pool: they must neither deadlock it nor depend on its size."""

import concurrent.futures
import functools
import hashlib
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.support import cases, processes
from tests.support.harness import both_passes, native_calls

# Large enough to wake seven threads. One head of one example splits its queries between them.
THREADED = {
    "attention": functools.partial(cases.attention, queries=900, heads=3, channels=24, masked=True),
    "fused": functools.partial(cases.fused, queries=900, heads=3, channels=24, masked=True),
    "one head": functools.partial(cases.attention, (1,), queries=5000, heads=1, channels=32),
    "strips": functools.partial(
        cases.attention, (1,), shapes=((20, 100),), queries=2000, heads=1, channels=32, points=8
    ),
    "sparse": functools.partial(cases.attention, shapes=((200, 190),), queries=600, channels=21),
    "narrow groups": functools.partial(cases.conv, (1,), image=(40, 50), heads=5, channels=3),
    "aggregate": functools.partial(cases.aggregate, image=(24, 30), channels=16),
    "conv": functools.partial(cases.conv, image=(24, 30), channels=24, features=20),
    "geometric": functools.partial(cases.geometric, queries=3000, channels=16),
    "score": functools.partial(cases.score, queries=500, samples=16, keys=300, heads=3),
    "gather": functools.partial(cases.gather, queries=500, samples=16, keys=300, heads=3),
    "warp": functools.partial(cases.sample, (1,), image=(40, 50), points=(99, 77), channels=3),
    "volume": functools.partial(cases.sample, image=(9, 8, 7), points=(2000,), method="cubic"),
    "prelu": functools.partial(cases.prelu, axes=(3, 8, 9000)),
    "prelu, channels last": functools.partial(cases.prelu, axes=(9000, 24), axis=-1),
}


def print_digests():
    for name, build in THREADED.items():
        case = build()
        run = jax.jit(both_passes(case, implementation="native"))
        arrays = jax.tree.leaves(run(case.cotangent, *case.operands))
        print(name, *(hashlib.sha1(np.asarray(x).tobytes()).hexdigest()[:8] for x in arrays))
    print(sum("XLAEigen" in path.read_text() for path in Path("/proc/self/task").glob("*/comm")))


@pytest.mark.slow
def test_the_same_bits_at_1_2_and_7_threads():
    outputs = {n: processes.run(print_digests, PJRT_NPROC=str(n)).splitlines() for n in (1, 2, 7)}
    assert [int(lines.pop()) for lines in outputs.values()] == [1, 2, 7]
    assert len(outputs[1]) == len(THREADED)
    assert outputs[1] == outputs[2] == outputs[7]


def crowd_the_pool():
    case = THREADED["attention"]()
    value, *rest = case.operands
    values = [value + i for i in range(12)]
    run = jax.jit(lambda inputs: [case.function(x, *rest, implementation="native") for x in inputs])
    assert len(native_calls(run.lower(values).compile().as_text())) == 12
    expected = [case.function(x, *rest) for x in values]
    with concurrent.futures.ThreadPoolExecutor(6) as callers:
        for results in callers.map(lambda _: jax.device_get(run(values)), range(30)):
            np.testing.assert_array_equal(results, expected)


def test_twelve_calls_in_one_jit_from_six_python_threads_finish():
    processes.output(processes.start(crowd_the_pool, PJRT_NPROC="2"), timeout=120)
