"""XLA's CPU products and sums may crash the process from rank 7, which a few batch axes reach."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdeform as jd
from tests.support import processes
from tests.support.cases import OPS, SAMPLERS
from tests.support.harness import assert_close, check


def check_batch_axes(name):
    for rank in 3, 4:
        check(OPS[name]((2,) * rank), "xla")


def check_box_gradients(name):
    """The fault is in YNNPACK, to which XLA hands only large sums, so this needs many boxes."""
    check(SAMPLERS[name]((2, 3, 2), queries=96, bins=(1, 4), channels=4), "native")


def check_hessians(name):
    case = OPS[name]((2, 2))

    def loss(scales, implementation):
        operands = list(case.operands)
        for i, scale in zip(case.floats, scales, strict=False):
            operands[i] = operands[i] * (1 if i == case.coordinates else scale)
        return (case.function(*operands, implementation=implementation) ** 2).sum()

    hessians = jax.jit(jax.vmap(jax.hessian(loss), (0, None)), static_argnums=1)
    scales = jnp.linspace(1, 2, 8).reshape(2, 4)
    assert_close(hessians(scales, "native"), np.asarray(hessians(scales, "xla")))


def check_quadtree_attention(variant):
    rng = np.random.default_rng(0)
    maps = [[rng.normal(size=(8, s, s, 2, 4)).astype(np.float32) for s in (8, 16)] for _ in "qkv"]

    def loss(maps, batch):
        maps = jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), maps)
        return (jd.quadtree_attention(*maps, 3, variant=variant) ** 2).sum()

    gradient = jax.jit(jax.grad(loss), static_argnums=1)
    jax.tree.map(assert_close, gradient(maps, (2, 2, 2)), gradient(maps, (8,)))


def check_each(function, arguments, devices):
    jax.config.update("jax_num_cpu_devices", devices)
    for argument in arguments:
        print(argument, flush=True)  # So that the output tells which one crashed.
        globals()[function](argument)


# Starting a process takes as long as checking an op, so a few ops share each.
GROUPS = [list(OPS)[first::3] for first in range(3)]


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        *itertools.product([check_batch_axes, check_hessians], GROUPS),
        (check_box_gradients, ["roi_align"]),
        (check_box_gradients, ["deformable_roi_align"]),
        (check_quadtree_attention, ["A", "B"]),
    ],
)
def test_many_batch_axes(function, arguments, devices):
    processes.run(check_each, function.__name__, arguments, devices, XLA_FLAGS="")
