import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdeform as jd
from tests.support import cases
from tests.support.harness import assert_close, check, evaluate, is_simulated

LAYOUTS = {
    "channels_last": {"axes": (300, 64), "axis": -1},
    "odd_channels_last": {"axes": (37, 71), "axis": -1},
    "few_channels_last": {"axes": (24, 3), "axis": -1},
    "short_runs": {"axes": (5, 3, 2), "axis": -2},
    "odd_runs": {"axes": (19, 6, 49), "axis": -2},
    "long_runs": {"axes": (3, 8200), "axis": -2},
    "long_odd_runs": {"axes": (2, 4101), "axis": -2},
    "scalar_slope": {"axes": (9, 1000), "slope": ()},
    "one_slope": {"axes": (5, 3), "slope": (1,)},
}


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, dtype, implementation):
    check(cases.prelu((3,), **LAYOUTS[layout]).astype(dtype), implementation)


@pytest.mark.parametrize(
    ("axes", "slope"), [((6, 20), None), ((7,), None), ((7,), ()), ((), ())], ids=str
)
def test_channels_on_the_first_axis(axes, slope, implementation):
    check(cases.prelu((), axes=axes, axis=-max(len(axes), 1), slope=slope), implementation)


@pytest.mark.parametrize("copies", [1, 16])
def test_zero_nan_and_infinity(copies, implementation):
    x = np.tile(np.float32([0, np.nan, np.inf, -np.inf, 2, -2]), (copies, 1)).T.copy()
    case = cases.prelu((), axes=x.shape, axis=-2).put(0, x).put(1, np.full(6, 0.25, np.float32))
    for _, result, gradients in evaluate(case, implementation, cotangent=np.ones_like(x)):
        np.testing.assert_array_equal(result[:, -1], [0, np.nan, np.inf, -np.inf, 2, -0.5])
        np.testing.assert_array_equal(gradients[0][:, -1], [0.25, 0.25, 1, 0.25, 1, 0.25])
        np.testing.assert_array_equal(gradients[1] / copies, [0, np.nan, 0, -np.inf, 0, -2])


def test_a_python_slope_keeps_the_dtype(implementation):
    result = jd.prelu(jnp.array([-2, 3], jnp.bfloat16), 0.5, implementation=implementation)
    assert result.dtype == jnp.bfloat16
    assert result.tolist() == [-1, 3]


@pytest.mark.parametrize(("shape", "axis"), [((4, 2, 1 << 22), 1), ((1 << 24, 2), 1)], ids=str)
def test_slope_gradient_stays_accurate_in_long_sums(shape, axis):
    if is_simulated():
        shape = tuple(min(size, 1 << 17) for size in shape)
    x = jnp.full(shape, -0.1, jnp.float32)
    gradient = jax.grad(lambda s: jd.prelu(x, s, axis=axis, implementation="native").sum())(
        jnp.ones(2)
    )
    assert_close(gradient, np.full(2, float(np.float32(-0.1)) * x.size / 2), 1e-5)
