"""One real run past 2^31 elements for each family of kernels. It takes about 14 GiB."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdeform as jd

# Eight examples of 2^28 + 2^20 elements, in bfloat16. The last one ends well past 2^31.
BATCH, HEIGHT, WIDTH, CHANNELS = 8, 1028, 1024, 256
KEYS = HEIGHT * WIDTH
RAMP = np.arange(1.0, CHANNELS + 1)


@pytest.fixture(autouse=True)
def native():
    with jd.use_implementation("native"):
        yield


def marked(*shape, last=RAMP):
    """Zeros, but for the last channels. Made by NumPy, since XLA would go by way of float32."""
    x = np.zeros(shape, jnp.bfloat16)
    x.reshape(-1)[-len(last) :] = last
    assert x.size > 2**31
    return jax.device_put(x)


def assert_only_at_the_end(x, last):
    bits = np.asarray(x).reshape(-1).view(np.uint16)
    np.testing.assert_array_equal(bits[-len(last) :].view(jnp.bfloat16).astype(float), last)
    assert not bits[: -len(last)].any()


def both_passes(op, *arrays):
    def run(*operands):
        result, pull_back = jax.vjp(op, *operands)
        return result, *pull_back(result)

    return jax.jit(run)(*arrays)


def test_gather_dot_and_scatter():
    corner = np.array([1 - 0.5 / WIDTH, 1 - 0.5 / HEIGHT], np.float32)
    locations = np.broadcast_to(corner, (BATCH, 1, 8, 1, 1, 2))
    result, value_gradient, weights_gradient = both_passes(
        lambda v, w: jd.deform_attention(v, [(HEIGHT, WIDTH)], locations, w),
        marked(BATCH, KEYS, 8, 32),
        np.ones(locations.shape[:-1], np.float32),
    )
    assert_only_at_the_end(result, RAMP)
    np.testing.assert_allclose(weights_gradient[-1].ravel(), (RAMP**2).reshape(8, 32).sum(1), 1e-3)
    last = np.asarray(value_gradient)[-1, -1].ravel().astype(float)
    np.testing.assert_allclose(last, RAMP, 1e-2)


def test_a_result_past_the_limit():
    score = np.zeros((BATCH * KEYS // 4, 4, 1, 1), np.float32)
    score[-1, -1] = 1
    value = RAMP.reshape(1, 1, -1).astype(jnp.bfloat16)
    result = jd.quadtree_aggregate(score, value, np.zeros((len(score), 1, 1), np.int32))
    assert result.size > 2**31
    assert_only_at_the_end(result, RAMP)


def test_convolution():
    offsets = np.broadcast_to(np.float32([HEIGHT - 1, WIDTH - 1]), (BATCH, 1, 1, 2, 1, 1, 2))
    result, x_gradient, kernel_gradient = both_passes(
        lambda x, kernel: jd.deform_conv(x, kernel, offsets, strides=2048, padding="VALID"),
        marked(BATCH, HEIGHT, WIDTH, CHANNELS),
        np.eye(CHANNELS, dtype=np.float32)[None, None],
    )
    assert_only_at_the_end(result, RAMP)
    assert_only_at_the_end(x_gradient, RAMP)
    np.testing.assert_array_equal(kernel_gradient[0, 0], np.outer(RAMP, RAMP))


@pytest.mark.parametrize("axis", [1, 3])
def test_prelu(axis):
    x = marked(BATCH, HEIGHT, WIDTH, CHANNELS, last=-RAMP)
    slope = np.full(x.shape[axis], 2, np.float32)
    assert_only_at_the_end(jd.prelu(x, slope, axis=axis), -2 * RAMP)
    backward = jax.jit(lambda x: jax.vjp(lambda *args: jd.prelu(*args, axis=axis), x, slope)[1](x))
    x_gradient, slope_gradient = backward(x)
    np.testing.assert_array_equal(np.asarray(x_gradient)[-1, -1, -1].astype(float), -2 * RAMP)
    assert slope_gradient[-1] == (RAMP**2).reshape(-1, 1 if axis == 3 else CHANNELS)[-1].sum()
