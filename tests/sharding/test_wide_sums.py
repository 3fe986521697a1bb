"""Sums across devices are in float32, as on one device. In bfloat16, 256 + 1 - 256 would be 0."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdeform as jd
from tests.sharding.test_data_parallel import make_mesh

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")

TERMS = np.array([256, 1, -256, 0, 0, 0, 0, 0], jnp.bfloat16)


def ones(*shape):
    return np.ones(shape, jnp.bfloat16)


def zeros(*shape):
    return np.zeros(shape, np.float32)


def gradient(function, x, cotangent):
    return jax.vjp(function, x)[1](cotangent)[0]


def splat(terms, **options):
    return jd.splat(terms[:, None], zeros(8, 1), (1,), **options)


def correlation(terms, **options):
    return jd.local_correlation(terms[None], ones(1, 8), zeros(1, 1, 1), **options)


def conv(terms, **options):
    x = terms[None, None, None]
    return jd.deform_conv(x, ones(1, 1, 8, 1), zeros(1, 1, 1, 1, 1, 1, 2), **options)


def data_gradient(terms, **options):
    points = jnp.zeros_like(terms[:, None], np.float32)
    return gradient(lambda x: jd.sample(x, points, **options), ones(1, 1), terms[:, None])


def key_gradient(terms, **options):
    query, index = terms[:, None, None, None], np.zeros((8, 1, 1), np.int32)
    return jax.grad(lambda x: jd.quadtree_score(query, x, index, **options).sum())(ones(1, 1, 1))


def value_gradient(terms, **options):
    cotangent, key = terms[:, None, None, None], ones(1, 1, 1, 1)

    def attend(value):
        return jd.quadtree_attention([0 * cotangent], [key], [value], 1, **options)

    return gradient(attend, key, cotangent)


def slope_gradient(terms, **options):
    x = -jnp.ones_like(terms[None, :, None])
    return gradient(lambda slope: jd.prelu(x, slope, **options), ones(1), -terms[None, :, None])


def slope_gradient_over_the_batch(terms, **options):
    x = -jnp.ones_like(terms[:, None])
    return gradient(lambda slope: jd.prelu(x, slope, **options), ones(1), -terms[:, None])


def kernel_gradient_over_the_batch(terms, **options):
    x, offsets = terms[:, None, None, None], zeros(8, 1, 1, 1, 1, 1, 2)
    return jax.grad(lambda k: jd.deform_conv(x, k, offsets, **options).sum())(ones(1, 1, 1, 1))


@pytest.mark.parametrize(
    "function",
    [
        *(splat, correlation, conv, data_gradient, key_gradient, value_gradient, slope_gradient),
        *(slope_gradient_over_the_batch, kernel_gradient_over_the_batch),
    ],
)
def test_no_device_rounds_its_part(function, implementation):
    with jax.set_mesh(mesh := make_mesh("Explicit")):
        terms = jax.device_put(TERMS, NamedSharding(mesh, P("x")))
        total = jax.jit(lambda x: function(x, implementation=implementation))(terms)
    assert total.dtype == jnp.bfloat16 and total.item() == 1
