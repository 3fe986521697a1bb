"""Warps, blocks and memory: values, the faults that are caught, and counts known by hand."""

import functools
import io
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.gpu_count.probes import compiled, edited, launch
from tools.gpu_count import machine
from tools.gpu_count.__main__ import overruns
from tools.gpu_count.machine import KernelError

SOURCE = Path(__file__).with_name("probes.cu").read_text()


@functools.cache
def kernel(name):
    return compiled(SOURCE).kernel(name)


def integers(low, high, count=256):
    return np.random.default_rng(0).integers(low, high, count, np.int32)


def zeros(*shape):
    return np.zeros(shape or 256, np.int32)


def test_the_devices_of_a_sharded_call_read_kernels_at_once(monkeypatch):
    class Interrupted(io.BytesIO):
        def read(self, *size):
            time.sleep(1e-6)  # Another thread runs between each seek and its read.
            return super().read(*size)

    names = ["copy", "across_lanes"] * 2
    expected = list(map(kernel, names))
    monkeypatch.setattr(io, "BytesIO", Interrupted)
    cubin = compiled.__wrapped__(SOURCE)
    with ThreadPoolExecutor(len(names)) as threads:
        assert list(threads.map(cubin.kernel, names)) == expected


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
    assert counts["atomic sectors"] == out.nbytes / 32


def test_a_stack():
    x, out = integers(0, 64), zeros()
    launch(kernel("on_stack"), out, x)
    assert_array_equal(out, x[x] + np.arange(256))
    assert kernel("on_stack").stack_bytes == 256


def test_warps_take_turns_so_that_a_race_loses_sums():
    out = zeros(32)
    launch(kernel("racy_sum"), out)
    assert (out < 8).all()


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


@pytest.mark.parametrize(("block_step", "written"), [(1, 200), (47, 4), (1000, 1)])
def test_a_copy_costs_what_it_moves_however_few_blocks_run(block_step, written):
    blocks, copy, out = 200, kernel("copy"), zeros(200, 256)
    counts = launch(copy, out, out + 1, 0, 0, blocks=blocks, block_step=block_step)
    length = [line.split()[1] for line in copy.lines].index("EXIT") + 1
    assert list(counts.values()) == pytest.approx(8 * blocks * np.array([length, 8, 0]))
    assert out.all(1).sum() == written


@pytest.mark.parametrize(
    ("registers", "shared_kib", "blocks"), [(32, 1, 8), (64, 1, 4), (65, 1, 3), (32, 46, 4)]
)
def test_occupancy(registers, shared_kib, blocks):
    assert machine.resident_blocks(256, registers, 1024 * shared_kib) == blocks


@pytest.mark.parametrize(
    ("row", "faults"),
    [
        (["gather", "102", "50", "0", "64"], []),
        (["gather", "104", "80", "0", "64"], ["104 instructions, over its budget of 100"]),
        (["gather", "100", "80", "0.5", "72"], ["0.5 atomic sectors", "72 registers"]),
        (["dot", "1", "1", "0", "1"], ["has no budget for dot", "no longer runs gather"]),
    ],
)
def test_a_count_over_its_budget_is_reported(row, faults):
    found = overruns([["encoder", *row]], [["encoder", "gather", "100", "80", "0", "64"]])
    assert all(fault in message for fault, message in zip(faults, found, strict=True))
