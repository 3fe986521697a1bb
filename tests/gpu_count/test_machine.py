"""Warps, blocks and memory: values, the faults that are caught, and counts known by hand."""

import functools
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.gpu_count.probes import edited, launch
from tools.gpu_count import budgets, machine, probes
from tools.gpu_count.machine import KernelError


@functools.cache
def kernel(name):
    return probes.compiled(Path(__file__).with_name("probes.cu").read_text()).kernel(name)


def integers(low, high, count=256):
    return np.random.default_rng(0).integers(low, high, count, np.int32)


def zeros(*shape):
    return np.zeros(shape or 256, np.int32)


def test_shuffles_votes_and_reductions():
    x, out, lane = integers(-10, 10).reshape(8, 32), zeros(11, 8, 32), np.arange(32)
    launch(kernel("across_lanes"), out, x)
    expected = [
        x[:, lane // 8 * 8 + 3],
        x[:, lane ^ 5],
        x[:, np.where(lane % 16 >= 3, lane - 3, lane)],
        x[:, np.where(lane % 16 < 13, lane + 3, lane)],
        ((x > 0) << lane).sum(1, keepdims=True),
        ((x[..., None] == x[:, None]) << lane).sum(2),
        x.sum(1, keepdims=True),
        x.min(1, keepdims=True),
        (x > 0).sum(),
        (x == 9).any(),
        (x != 9).all(),
    ]
    assert_array_equal(out, np.stack(np.broadcast_arrays(*expected)).astype(np.int32))


def test_lanes_meet_again_after_a_loop():
    def steps(x):
        return 0 if x in (1, 40) else 1 + steps(3 * x + 1 if x % 2 else x // 2)

    x, out = integers(1, 100), zeros()
    launch(kernel("collatz"), out, x)
    assert_array_equal(out, [steps(x[i ^ 1]) for i in range(256)])


def test_atomics():
    x, out = integers(0, 16), np.zeros((16, 4), np.float32)
    counts = launch(kernel("histogram"), out, x)
    bins = [np.flatnonzero(x == i) for i in range(16)]
    assert_array_equal(out / 2, [[len(x), x.max(), x.sum(), 1] for x in bins])
    assert counts.atomic_sectors == out.nbytes / 32


def test_a_stack():
    x, out = integers(0, 64), zeros()
    counts = launch(kernel("on_stack"), out, x)
    assert_array_equal(out, x[x] + np.arange(256))
    assert kernel("on_stack").stack_bytes == 256
    assert counts.local_accesses > 0


def test_without_its_barrier_a_block_reads_poison():
    x, out = integers(0, 100), zeros()
    launch(kernel("reverse"), out, x, 255)
    assert_array_equal(out, x[::-1])
    launch(edited(kernel("reverse"), "BAR.SYNC.DEFER_BLOCKING 0x0", "NOP"), out, x, 255)
    assert np.isnan(out.view(np.float32)).any()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("STG", "STX", "unknown instruction.*STX"),
        ("STG", "@!PT STX", "unknown instruction"),
        ("LDG.E", "LDG.E.NEW", "unknown modifier NEW"),
        ("EXIT", "EXIT R0", "unknown operand R0"),
        ("SR_TID.X", "SR_CLOCKLO", "unknown operand SR_CLOCKLO"),
    ],
)
def test_what_is_unknown_is_an_error(old, new, message):
    with pytest.raises(KernelError, match=message):
        launch(edited(kernel("copy"), old, new), zeros(), zeros(), 0, 0)


@pytest.mark.parametrize(
    ("name", "numbers", "message"),
    [
        ("copy", (1, 0), "thread 255 makes a read outside"),
        ("copy", (-1, 0), "thread 0 makes a read outside"),
        ("copy", (0, 1), "thread 255 makes a write outside"),
        ("overwrite", (), "a write outside the results"),
        ("wide", (4,), "misaligned"),
        ("reverse", (256,), "thread 0 makes an access outside shared memory"),
        ("reverse", (254,), "thread 255 makes an access outside shared memory"),
    ],
)
def test_a_bad_access_is_an_error(name, numbers, message):
    with pytest.raises(KernelError, match=message):
        launch(kernel(name), zeros(), zeros(), *numbers)


@pytest.mark.parametrize("multiprocessors", [3, 132])
def test_a_copy_costs_what_it_moves(multiprocessors):
    blocks, copy = 200, kernel("copy")
    warps, arrays = 8 * blocks, (zeros(blocks, 256), zeros(blocks, 256))
    counts = launch(copy, *arrays, 0, 0, blocks=blocks, multiprocessors=multiprocessors)
    length = [line.text for line in copy.lines].index("EXIT") + 1
    assert counts == pytest.approx(warps * np.array([length, 2, 4, 4, 4, 0, 0]))


@pytest.mark.parametrize(("stride", "wavefronts"), [(0, 1), (1, 1), (2, 2), (3, 1), (32, 32)])
def test_bank_conflicts(stride, wavefronts):
    counts = launch(kernel("strided_shared"), zeros(), stride, threads=32)
    assert counts.wavefronts == wavefronts + 1  # And the store.


@pytest.mark.parametrize(
    ("lines", "blocks", "shared_kib", "fetches"),
    [
        (8 * 224, 1, 0, 1),  # 32 blocks would fit, and each reserves 1 KiB.
        (8 * 224 + 1, 1, 0, 2),  # Each line is evicted just before it is read again.
        (8 * 28, 1, 200, 1),
        (8 * 28 + 1, 1, 200, 2),
        (10, 132, 0, 132),  # Neighbouring blocks share nothing.
        (10, 264, 0, 132),
    ],
)
def test_l1(lines, blocks, shared_kib, fetches):
    options = {"blocks": blocks, "threads": 32, "dynamic_shared_bytes": 1024 * shared_kib}
    counts = launch(kernel("sweep"), zeros(blocks, 32), zeros(lines, 32), lines, **options)
    assert counts.load_sectors == 2 * 4 * lines * blocks
    assert counts.l2_sectors == 4 * lines * fetches


@pytest.mark.parametrize(
    ("registers", "shared_kib", "blocks"), [(32, 1, 8), (64, 1, 4), (65, 1, 3), (32, 46, 4)]
)
def test_occupancy(registers, shared_kib, blocks):
    assert machine.resident_blocks(256, registers, 1024 * shared_kib) == blocks


def test_a_count_over_its_budget_is_reported():
    key, limits = next(iter(budgets.BUDGETS.items()))
    assert not list(budgets.overruns({key: limits}))
    for figure, limit in limits.items():
        (message,) = budgets.overruns({key: {**limits, figure: limit + 1}})
        assert figure in message


@pytest.mark.parametrize(("instructions", "faults"), [(119, 0), (121, 1)])
def test_a_row_is_held_to_its_baseline(instructions, faults):
    row, baseline = "sample-image float32", "sample-image float32, yardstick"
    counts = {row: instructions, baseline: 100}
    figures = {(x, "forward"): {"instructions": n, "atomic_sectors": 0} for x, n in counts.items()}
    assert len(list(budgets.overruns(figures))) == faults
