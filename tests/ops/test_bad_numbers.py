"""NaN, infinite and huge numbers, and sums that 16 bits cannot hold."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxdeform as jd
from tests.support import cases
from tests.support.harness import assert_close, check, evaluate

WITH_FLOAT_COORDINATES = {
    "bilinear": cases.attention,
    "discrete": cases.discrete,
    "rounded": cases.geometric,
    "fused": cases.fused,
    "aggregate": cases.aggregate,
    "conv": lambda: cases.conv(features=4, groups=2),
}


@pytest.mark.parametrize("name", WITH_FLOAT_COORDINATES)
def test_nan_coordinate_spoils_only_the_output_that_reads_it(name, implementation):
    case = WITH_FLOAT_COORDINATES[name]()
    coordinates = case.operands[case.coordinates].copy()
    samples = coordinates.reshape(-1, 2)
    samples[5], samples[-40] = (np.nan, 0.3), (0.3, np.nan)
    case = case.put(case.coordinates, coordinates)
    result, gradients = case.expected
    assert 0 < np.isnan(result).mean() < 0.2
    assert np.isfinite(gradients[0]).all()
    check(case, implementation)


@pytest.mark.parametrize("name", WITH_FLOAT_COORDINATES)
def test_huge_coordinates_are_outside_or_clamp(name, implementation):
    case = WITH_FLOAT_COORDINATES[name]()
    coordinates = case.operands[case.coordinates].copy()
    huge = np.array([np.inf, 1e30, 2.0**31, 2.0**32, 3e38], np.float32)
    coordinates.reshape(-1)[:70:7] = np.concatenate([huge, -huge])
    case = case.put(case.coordinates, coordinates)
    assert all(np.isfinite(x).all() for x in (case.expected[0], *case.expected[1].values()))
    check(case, implementation)


@pytest.mark.parametrize("channels", [3, 16])
@pytest.mark.parametrize("name", ["bilinear", "aggregate", "conv", "score", "gather"])
def test_a_pixel_that_nobody_samples_cannot_leak(name, channels, implementation):
    case = getattr(cases, "attention" if name == "bilinear" else name)(channels=channels)
    data, coordinates = case.operands[case.data].copy(), case.operands[case.coordinates].copy()
    if name in ("score", "gather"):
        coordinates[coordinates == 0] = -1
    elif name == "bilinear":  # Half outside, and half around the last pixel.
        coordinates[:] = np.where(coordinates[..., :1] < 0.5, -3, 0.97)
    else:
        coordinates[:] = np.where(coordinates[..., :1] < 0, -30, 2.25)
    case = case.put(case.coordinates, coordinates)
    data.reshape(2, -1, 2 * channels)[:, 0] = np.inf
    for _, result, gradients in evaluate(case.put(case.data, data), implementation):
        np.testing.assert_allclose(result, case.expected[0], atol=1e-4)
        for i, gradient in gradients.items():
            np.testing.assert_allclose(gradient, case.expected[1][i], atol=1e-3)


@pytest.mark.parametrize("name", ["bilinear", "discrete", "rounded"])
def test_a_masked_query_may_hold_anything(name, implementation):
    case = WITH_FLOAT_COORDINATES[name](masked=True, queries=40)
    locations, weights, mask = (x.copy() for x in case.operands[1:])
    mask[1, :35] = False
    locations[~mask], weights[~mask] = np.nan, np.inf
    cotangent = np.where(mask[..., None, None], case.cotangent, np.nan)
    case = case.put(1, locations).put(2, weights).put(3, mask)
    for _, result, gradients in evaluate(case, implementation, cotangent=cotangent):
        assert not result[~mask].any()
        assert not gradients[1][~mask].any()
        assert not gradients[2][~mask].any()
        np.testing.assert_allclose(gradients[0], case.expected[1][0], atol=1e-4)


def _onto_one_pixel(name):
    """4096 samples of weight one, all on the only pixel."""
    if name == "deform_conv":
        case = cases.conv(
            (), image=(1, 1), window=(1, 1), heads=1, features=1, padding=((0, 63),) * 2
        )
        offsets = -np.moveaxis(np.indices((64, 64), np.float32), 0, -1).reshape(64, 64, 1, 1, 1, 2)
        return case.put(2, offsets), (1, 3)
    if name == "quadtree_aggregate":
        case = cases.gather((), queries=128, samples=8, keys=1, heads=1)
        return case.put(2, np.zeros_like(case.operands[2])), (0,)
    case = cases.attention((), rule=name, shapes=((1, 1),), queries=512, heads=1, points=8)
    return case.put(1, np.full_like(case.operands[1], 0.5)), (2,)


@pytest.mark.parametrize("name", ["bilinear", "geometric", "deform_conv", "quadtree_aggregate"])
def test_sums_are_not_kept_in_16_bits(name, implementation):
    case, weights = _onto_one_pixel(name)
    for i in weights:
        case = case.put(i, np.ones_like(case.operands[i]))
    case = case.astype(jnp.bfloat16, jnp.bfloat16)
    for _, _, gradients in evaluate(case, implementation, cotangent=np.ones_like(case.cotangent)):
        assert (gradients[case.data] == 4096).all()


def test_coordinates_are_not_kept_in_16_bits(implementation):
    x = (np.arange(4096) % 2).astype(np.float16).reshape(1, 4096, 1)
    offsets = np.broadcast_to(np.array([0, 0.25], np.float16), (1, 4096, 1, 1, 1, 2))
    result = jd.deform_conv(
        x, np.ones((1, 1, 1, 1), np.float16), offsets, implementation=implementation
    )
    np.testing.assert_array_equal(result[0, -2:, 0], [0.25, 0.75])


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_every_16_bit_number_converts_exactly(dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    case = cases.prelu((), axes=(len(x),), axis=-1, slope=()).put(0, x).put(1, np.float32(0.3))
    with np.errstate(invalid="ignore"):
        wide = x.astype(np.float32)
        expected = np.where(wide > 0, wide, wide * np.float32(0.3)).astype(dtype).astype(np.float32)
        normal = ~(np.abs(wide) < 1e-37)  # XLA flushes float32's subnormals.
        for _, result, _ in evaluate(case, "native"):
            np.testing.assert_array_equal(result.astype(np.float32)[normal], expected[normal])


@pytest.mark.parametrize("channels", [3, 5, 17])
def test_an_infinite_modulation_has_a_finite_gradient_at_any_width(channels, implementation):
    case = cases.conv((1,), channels=channels)
    modulation = case.operands[3].copy()
    modulation[0, 2, 2, 0, 0, 0] = np.inf
    case = case.put(2, np.full_like(case.operands[2], 0.25))
    expected = case.expected[1][3]  # The result is linear in the modulation.
    run = evaluate(case.put(3, modulation), implementation, wanted=(1, 3))
    for variant, _, gradients in run:
        assert_close(gradients[3], expected, label=variant)
