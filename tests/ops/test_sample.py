"""`jd.sample`: every method and padding, in each number of axes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.ndimage import map_coordinates

import jaxdeform as jd
from tests.support import cases, harness
from tests.support.harness import assert_close, check, evaluate

each_method = pytest.mark.parametrize("method", ["nearest", "linear", "cubic"])
each_padding = pytest.mark.parametrize("padding", ["zeros", "border", "reflect", "mirror"])
each_image = pytest.mark.parametrize("image", [(6,), (5, 4), (3, 5, 4)], ids=str)
ROW = np.float32([10, 30, 70, 150])[:, None]


def along_row(positions, implementation, **options):
    """The row's values and derivatives."""
    positions = np.float32(positions)[:, None]
    read = functools.partial(jd.sample, ROW, implementation=implementation, **options)
    values, pull_back = jax.vjp(read, positions)
    return values[:, 0].tolist(), pull_back(jnp.ones_like(values))[0][:, 0].tolist()


@pytest.mark.matrix
@each_method
@each_padding
@each_image
def test_matches_oracle_several_images_away(image, method, padding, implementation):
    case = cases.sample(image=image, points=(9, 5), method=method, padding=padding, reach=25)
    near = cases.sample(image=image, points=(9, 5), reach=1).operands[1]
    case = case.put(1, np.where(np.arange(5)[:, None] < 3, near, case.operands[1]))
    check(case, implementation)
    if harness.backend().is_gpu and implementation == "native":
        check(case, "native", deterministic_grad=True)


def test_the_derivative_at_a_pixel_is_the_one_from_the_right(implementation):
    values, slopes = along_row([-1.5, -1, -0.5, 0, 1, 2.5, 3, 3.5, 4], implementation)
    assert values == [0, 0, 5, 10, 30, 110, 150, 75, 0]
    assert slopes == [0, 10, 10, 20, 40, 80, -150, -150, 0]


@each_method
def test_how_each_padding_continues_the_row(method, implementation):
    expected = {
        "zeros": [0, 0, 10, 30, 70, 150, 0, 0],
        "border": [10, 10, 10, 30, 70, 150, 150, 150],
        "reflect": [30, 10, 10, 30, 70, 150, 150, 70],
        "mirror": [70, 30, 10, 30, 70, 150, 70, 30],
    }
    for padding, row in expected.items():
        assert along_row(range(-2, 6), implementation, method=method, padding=padding)[0] == row


def test_nearest_rounds_half_to_even_before_it_pads(implementation):
    ties = [-1.5, -0.5, 0.5, 1.5, 2.5, 3.5]
    values, slopes = along_row(ties, implementation, method="nearest", padding="reflect")
    assert values == [30, 10, 10, 70, 70, 150] and not any(slopes)


@each_method
def test_far_coordinates_are_outside_or_clamp(method, implementation):
    far = [-np.inf, -1e30, -(2.0**31), -7.25, 9.75, 2.0**31, 1e30, np.inf]
    assert along_row(far, implementation, method=method) == ([0] * 8, [0] * 8)
    values, slopes = along_row(far, implementation, method=method, padding="border")
    np.testing.assert_allclose([values, slopes], [[10] * 4 + [150] * 4, [0] * 8], atol=1e-4)


@each_method
@each_padding
@each_image
def test_no_coordinate_is_unsafe_or_spoils_another_point(image, method, padding):
    """The sanitized builds see any access that strays."""
    case = cases.sample(image=image, points=(40,), channels=3, method=method, padding=padding)
    hostile = [np.nan, np.inf, -np.inf, 1e30, -1e30, 2.0**30, -(2.0**30), 2.0**31, 2.0**24 + 2]
    coordinates = case.operands[1].copy()
    for point, value in enumerate(np.repeat(hostile, 3)):
        coordinates[:, point, point % len(image)] = value
    options = {"deterministic_grad": method == "cubic"}
    for variant, result, gradients in evaluate(case.put(1, coordinates), "native", **options):
        assert np.isnan(result[:, :3]).all() and np.isfinite(result[:, 3:]).all(), variant
        assert np.isfinite(gradients[0]).all()
        assert_close(result[:, 27:], case.expected[0][:, 27:], label=variant)


@pytest.mark.matrix
@each_method
@each_padding
@pytest.mark.parametrize("image", [(1,), (1, 2), (2, 1, 1)], ids=str)
def test_sides_of_one_and_two(image, method, padding, implementation):
    case = cases.sample(image=image, method=method, padding=padding, reach=2)
    if image == (1,) and padding != "zeros":  # A constant, whose slope has no relative accuracy.
        check(case, implementation, wanted=(0,))
    else:
        check(case, implementation)


@pytest.mark.parametrize("points", [(), (1,), (2, 3, 2), (3, 0)], ids=str)
def test_any_number_of_point_axes(points, implementation):
    check(cases.sample(points=points, reach=0), implementation, launches=0 not in points)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_narrow_row_takes_in_nothing_of_its_neighbours(channels):
    """They are moved four floats at a time, up to the array's very end."""
    case = cases.sample(image=(4, 6), points=(300,), channels=channels, reach=1)
    x, coordinates = (operand.copy() for operand in case.operands)
    coordinates[..., 1] = np.minimum(coordinates[..., 1], 3.5)
    coordinates[1, :4] = [2.5, 4.5], [3.25, 4.75], [0.5, 0.5], [3.5, 5.5]
    clean = case.put(1, coordinates)
    x[0, :, 5] = np.inf
    for variant, *results in evaluate(clean.put(0, x), "native", thread_counts=(2, 5)):
        harness.assert_matches_oracle(clean, *results, variant)


def test_a_warp_of_a_wide_image_goes_in_strips():
    case = cases.sample((1,), image=(3, 700), points=(3, 700), channels=16, reach=1)
    check(case, "native", thread_counts=(3,))


@pytest.mark.parametrize(
    ("padding", "mode"),
    [("zeros", "constant"), ("border", "nearest"), ("reflect", "reflect"), ("mirror", "mirror")],
)
def test_agrees_with_map_coordinates(padding, mode, implementation):
    x, coordinates = cases.sample((), image=(3, 5, 4), channels=1, reach=2).operands
    expected = map_coordinates(x[..., 0], list(np.moveaxis(coordinates, -1, 0)), 1, mode)
    result = jd.sample(x, coordinates, padding=padding, implementation=implementation)
    assert_close(result[..., 0], expected)
