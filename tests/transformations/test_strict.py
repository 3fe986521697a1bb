"""JAX's strict settings. Those of promotion also hold wherever `harness` runs a case."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdeform as jd
from tests.ops.test_quadtree import pyramids
from tests.support import cases
from tests.support.cases import OPS
from tests.support.harness import assert_close, assert_matches_oracle, both_passes

pytestmark = pytest.mark.usefixtures("strict")

MANY_LEVELS = ((2, 1),) * 17  # Too many to be an attribute of the call.


def test_promotion_is_strict_in_the_tests():
    with pytest.raises(ValueError, match="jax_numpy_rank_promotion"):
        jnp.ones((2, 2)) + jnp.ones(2)
    with pytest.raises(ValueError, match="dtype promotion"):
        jnp.ones(2, jnp.bfloat16) + jnp.ones(2, jnp.float32)


@pytest.mark.matrix
@pytest.mark.parametrize("name", OPS)
def test_an_eager_op_makes_no_hidden_transfer(name, implementation):
    case = OPS[name]().astype(jnp.bfloat16)
    arguments = jax.device_put((case.cotangent, *case.operands))
    with jax.transfer_guard("disallow"):
        results = both_passes(case, implementation=implementation)(*arguments)
    assert_matches_oracle(case, *results)


@pytest.mark.parametrize("shapes", [((5, 7), (3, 2)), MANY_LEVELS])
@pytest.mark.parametrize("form", [tuple, np.array, jnp.array])
def test_nor_does_its_level_table(shapes, form):
    case = cases.attention(shapes=shapes)
    value, locations, weights = jax.device_put(case.operands)
    areas = np.prod(shapes, 1)
    table, starts = form(shapes), form((np.cumsum(areas) - areas).tolist())
    with jax.transfer_guard("disallow"):
        result = jd.deform_attention(value, table, locations, weights, level_start_index=starts)
    assert_close(result, case.expected[0])


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: jd.prelu(x, 0.25), np.float32([-4, 2])),
        (lambda x: jd.sample(x, x, fill_value=2), np.float32([[0.5], [1.5]])),
        (lambda x: jd.sample(x, x, method="nearest", padding="wrap"), np.int32([[3], [4]])),
        (lambda x: jd.compat.affine_grid(x, (1, 1, 2, 3)), np.ones((1, 2, 3), np.float32)),
        (lambda x: jd.kernel_window(x, ((5, 7),), 3), np.float32([[[0.2, 0.7]]])),
        (lambda x: jd.quadtree_attention(*x, 3), pyramids()),
        (lambda x: jd.quadtree_attention(*x, 3, level_weights=[0.5] * len(x[0])), pyramids()),
    ],
)
def test_nor_do_its_options(function, x):
    x = jax.device_put(x)
    with jax.transfer_guard("disallow"):
        result = function(x)
    np.testing.assert_array_equal(result, function(x))


HELPERS = {
    "reference_points": lambda x: jd.pyramid.reference_points(((2, 3), (1, 2)), x[:, 0, :2, :2]),
    "points": lambda x: jd.pyramid.sampling_locations(
        x[0, :, :1, :2], x[:, :, None, None, :, :2], [(2, 3)]
    ),
    "boxes": lambda x: jd.pyramid.sampling_locations(
        x[:, :, :2], x[:, :, None, :, :2], [(2, 3), (1, 2)], points_per_level=(1, 3)
    ),
    "deform_conv2d": lambda x: jd.compat.deform_conv2d(x, x[:, :2], x[:, :, :1, :1], x[:, 0, 0, 0]),
    "grid_sample": lambda x: jd.compat.grid_sample(x, x[..., :2], padding_mode="reflection"),
    "dcnv4": lambda x: jd.compat.dcnv4(x, x, kernel_size=1, groups=1),
    "quadtree_attention": lambda x: jd.quadtree_attention(*[[x[::2, ::2], x]] * 3, 1, variant="A"),
}


@pytest.mark.parametrize("name", HELPERS)
def test_the_functions_around_the_ops_promote_nothing(name):
    def traced():
        return jax.eval_shape(lambda x: HELPERS[name](x), np.ones((2, 4, 4, 4), np.float32))

    strictly = traced()
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        assert strictly == traced()
