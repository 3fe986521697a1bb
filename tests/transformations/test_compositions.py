"""Every order of two transformations, on the native path, against the oracle.

Each op becomes a scalar function of one vector: the steps that its operands take along fixed
tangents. Every derivative of it is then a few numbers that the oracle's gradients give.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.cases import OPS
from tests.support.harness import assert_close, native_calls
from tests.transformations.test_trace_order import TRANSFORMS

pytestmark = pytest.mark.usefixtures("strict")


def linearized(f):
    def jacobian(steps):
        return jax.vmap(jax.linearize(f, steps)[1], out_axes=-1)(jnp.eye(len(steps)))

    return jacobian


def by_columns(f):
    def jacobian(steps):
        return jnp.stack([jax.jvp(f, [steps], [unit])[1] for unit in jnp.eye(len(steps))], -1)

    return jacobian


DERIVATIVES = {
    "jvp": by_columns,
    "jacfwd": jax.jacfwd,
    "linearize": linearized,
    "jacrev": jax.jacrev,
}
BOTH = DERIVATIVES | TRANSFORMS


@functools.cache
def problem(name):
    """The function, and the oracle's gradient and Hessian of it at zero."""
    case = OPS[name]().astype(np.float64, np.float64, np.float64)

    def f(steps):
        floats = {
            i: case.operands[i] + steps[n] * case.tangents[i] for n, i in enumerate(case.floats)
        }
        result = case.function(*(floats.get(i, x) for i, x in enumerate(case.operands)))
        return (result * case.cotangent).sum()

    def gradient(moved):
        return np.array([np.vdot(moved.expected[1][i], case.tangents[i]) for i in case.floats])

    hessian = [
        (gradient(case.moved({i: t}, 1e-5)) - gradient(case.moved({i: t}, -1e-5))) / 2e-5
        for i, t in case.tangents.items()
    ]
    return f, gradient(case), np.array(hessian)


def pairs(ops):
    """With the ops taking turns, since what a pair meets is the one primitive's rules."""
    both = [pair for pair in itertools.product(BOTH, BOTH) if set(pair) & set(DERIVATIVES)]
    return [(*pair, name) for pair, name in zip(both, itertools.cycle(ops))]


# A convolution alone has an operand that the examples share and a kernel that is not a gather.
@pytest.mark.matrix
@pytest.mark.parametrize(
    ("outer", "inner", "name"),
    pairs([name for name in OPS if name != "deform_conv"]) + pairs(["deform_conv"]),
)
def test_two_transformations(outer, inner, name, x64):
    f, gradient, hessian = problem(name)
    steps = np.zeros(len(gradient))
    lowered = jax.jit(BOTH[outer](BOTH[inner](f))).lower(steps)
    if outer in DERIVATIVES and inner in DERIVATIVES:
        np.testing.assert_allclose(lowered.compile()(steps), hessian, rtol=1e-6, atol=1e-5)
    else:
        assert_close(lowered.compile()(steps), gradient)
        direction = "backward" if "jacrev" in (outer, inner) else "tangent"
        assert f"{name}_{direction}" in native_calls(lowered.as_text())


def test_forward_mode_through_a_scan_that_reverse_mode_left_alone(x64):
    """The inner derivative is of the carry alone, and hoists the op out of the loop."""
    f, gradient, _ = problem("deform_attention")

    def loss(scale, steps):
        return jax.lax.fori_loop(0, 2, lambda _, total: total + scale * f(steps), 0.0)

    mixed = jax.jit(jax.jacfwd(jax.grad(loss), 1))(1.0, np.zeros(len(gradient)))
    assert_close(mixed, 2 * gradient)
