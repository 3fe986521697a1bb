"""`compat.grid_sample` without PyTorch. tests/peers compares it with PyTorch's own."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdeform as jd
from jaxdeform import compat
from tests.support import cases
from tests.support.harness import assert_close, check

METHODS = {"bilinear": "linear", "nearest": "nearest", "bicubic": "cubic"}
ROW = np.float32([10, 30, 70, 150]).reshape(1, 1, 1, 4)


def along_row(pixels, **options):
    """The row's values, and their derivatives by the pixel."""

    def read(x):
        grid = jnp.stack([(x + 0.5) / 2 - 1, 0 * x], -1)
        return compat.grid_sample(ROW, grid[None, None], **options).ravel()

    def run(x):
        return read(x), jax.grad(lambda x: read(x).sum())(x)

    return tuple(array.tolist() for array in jax.jit(run)(np.float32(pixels)))


@pytest.mark.matrix
@pytest.mark.parametrize("mode", METHODS)
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("image", [(5, 7), (3, 5, 4), (17, 13), (17, 19, 13)], ids=str)
def test_matches_oracle(image, align_corners, padding_mode, mode):
    """The larger images have more pixels than the points read, so they are not transposed."""
    padding = {"reflection": "mirror" if align_corners else "reflect"}.get(
        padding_mode, padding_mode
    )
    points, sides = (4, 3, 5)[: len(image)], np.array(image, np.float32, ndmin=len(image) + 2)
    case = cases.sample(image=image, points=points, method=METHODS[mode], padding=padding, reach=2)

    def function(x, pixels, **options):
        grid = 2 * pixels / (sides - 1) - 1 if align_corners else (2 * pixels + 1) / sides - 1
        arguments = jnp.moveaxis(x, -1, 1), grid[..., ::-1], mode, padding_mode, align_corners
        return jnp.moveaxis(compat.grid_sample(*arguments, **options), 1, -1)

    check(dataclasses.replace(case, function=function), "native")


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_few_points_cost_no_copy_of_a_large_image(dtype):
    image, grid = np.zeros((2, 3, 300, 400), dtype), np.zeros((2, 13, 13, 2), np.float32)
    gradient = jax.jit(jax.value_and_grad(lambda *x: compat.grid_sample(*x).sum(), 1))
    memory = gradient.lower(image, grid).compile().memory_analysis()
    assert memory.temp_size_in_bytes < image.nbytes / 10


def test_linear_and_bilinear_are_one_method():
    assert along_row([0.5], mode="linear") == ([20], [20])
    case = cases.sample()
    assert_close(jd.sample(*case.operands, method="bilinear"), case.expected[0])
    case = cases.attention()
    result = jd.deform_attention(
        case.operands[0], ((5, 7), (3, 2)), *case.operands[1:], method="linear"
    )
    assert_close(result, case.expected[0])


def test_a_point_is_reflected_before_it_is_rounded():
    values, _ = along_row(
        [-2.5, -1.5, 0.5, 1.5, 4.5, 5.5], mode="nearest", padding_mode="reflection"
    )
    assert values == [70, 10, 10, 70, 70, 70]


@pytest.mark.parametrize("padding_mode", ["border", "reflection"])
def test_the_outer_pixels_centres_have_no_gradient(padding_mode):
    assert along_row([0, 1, 3], padding_mode=padding_mode) == ([10, 30, 150], [0, 40, 0])


@pytest.mark.parametrize("align_corners", [False, True])
def test_infinite_coordinates_clamp_even_on_a_side_of_one(align_corners):
    grid = np.float32([[[[-np.inf, np.inf], [np.inf, -np.inf], [np.inf, np.nan]]]])
    read = functools.partial(compat.grid_sample, padding_mode="border", align_corners=align_corners)
    np.testing.assert_array_equal(jax.jit(read)(ROW, grid).ravel(), [10, 150, np.nan])


def test_a_16_bit_grid_warns_and_is_widened_before_it_is_scaled():
    ramp = np.arange(4096, dtype=np.float32).reshape(1, 1, 1, -1)
    with pytest.warns(UserWarning, match="grid in float16 .*Compute them in float32"):
        assert compat.grid_sample(ramp, np.float16([[[[0.5, 0]]]])).item() == 3071.5


def test_16_bit_coordinates_of_sample_warn():
    with pytest.warns(UserWarning, match="sample: coordinates in bfloat16 .*in float32"):
        assert jd.sample(np.float32([[10], [30]]), jnp.bfloat16([0.5])).item() == 20
