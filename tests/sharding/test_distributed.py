"""Two processes on loopback, each with half of the batch, against one that holds it all."""

import socket

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.support import processes
from tests.support.cases import OPS
from tests.support.harness import assert_close, both_passes, native_calls


def join(port, rank):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)


def spread(x, mesh, spec):
    return jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), lambda at: x[at])


def assert_shards_match(together, alone, label, tolerance=None):
    for actual, expected in zip(jax.tree.leaves(together), jax.tree.leaves(alone), strict=True):
        (shard,) = actual.addressable_shards
        assert_close(
            np.asarray(shard.data), np.asarray(expected)[shard.index], tolerance, label=label
        )
    print("matched", label)


def take_step(port, rank):
    join(port, rank)
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Auto,))
    assert len(mesh.local_devices) == 1

    for name, build in OPS.items():
        case = build((4,))
        run = jax.jit(both_passes(case, implementation="native"))
        arguments = (case.cotangent, *case.operands)
        specs = [P() if i - 1 in case.shared else P("batch") for i in range(len(arguments))]
        sharded = [spread(x, mesh, spec) for x, spec in zip(arguments, specs, strict=True)]
        compiled = run.lower(*sharded).compile()
        assert native_calls(compiled.as_text()) and " all-gather" not in compiled.as_text()
        assert_shards_match(compiled(*sharded), run(*arguments), name)


def run_two_processes(work, checks):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    workers = [processes.start(work, port, rank, no_proxy="127.0.0.1") for rank in (0, 1)]
    try:
        for worker in workers:
            assert processes.output(worker, timeout=180).count("matched") == checks
    finally:
        with workers[1]:
            workers[1].kill()


@pytest.mark.slow
def test_a_sharded_step_gives_one_processs_gradients():
    run_two_processes(take_step, checks=len(OPS))
