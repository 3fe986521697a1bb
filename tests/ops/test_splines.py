"""`jd.spline_coefficients`, and `jd.sample` against SciPy."""

import jax
import numpy as np
import pytest
from scipy import ndimage

import jaxdeform as jd
from tests.support import cases, harness
from tests.support.harness import assert_close


@pytest.mark.parametrize("padding", ["zeros", "border", "reflect", "mirror", "wrap"])
@pytest.mark.parametrize("image", [(70,), (1, 2, 5)], ids=str)
def test_the_spline_passes_through_the_pixels(image, padding, x64):
    x = np.random.default_rng(0).normal(size=(*image, 2))
    with harness.strict_promotion():
        coefficients = jd.spline_coefficients(x, len(image), padding=padding)
    pixels = np.moveaxis(np.indices(image), 0, -1)
    assert_close(jd.sample(coefficients, pixels, method="bspline", padding=padding), x)


def test_each_axis_has_its_padding_in_float32():
    x, padding = cases.Draw(0, (2,)).normal(40, 6, 3), ("zeros", "wrap")
    coefficients = jd.spline_coefficients(x, 2, padding=padding)
    pixels = np.stack([np.moveaxis(np.indices((40, 6)), 0, -1)] * 2)
    assert_close(jd.sample(coefficients, pixels, method="bspline", padding=padding), x, 2e-6)


def test_coefficients_export_with_symbolic_sides():
    x = cases.Draw(0, ()).normal(5, 7, 2)
    solve = jax.jit(lambda x: jd.spline_coefficients(x, 2, padding=("zeros", "mirror")))
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("y, x, 2"), x.dtype)
    assert_close(jax.export.export(solve)(symbolic).call(x), solve(x))


@pytest.mark.parametrize(
    ("order", "padding", "mode"),
    [
        (3, "mirror", "mirror"),
        (3, "reflect", "reflect"),
        (3, "wrap", "grid-wrap"),
        (1, "wrap", "grid-wrap"),
        (1, "zeros", "grid-constant"),
    ],
)
def test_agrees_with_scipy(order, padding, mode, implementation):
    x, points = cases.sample((), image=(19, 23), points=(200,), channels=1, reach=30).operands
    fill = -7.0 if padding == "zeros" else 0.0
    expected = ndimage.map_coordinates(x[..., 0], points.T, np.float64, order, mode, fill)
    if order == 3:
        x = jd.spline_coefficients(x, 2, padding=padding)
    options = {"padding": padding, "fill_value": fill, "implementation": implementation}
    result = jd.sample(x, points, method="bspline" if order == 3 else "linear", **options)
    assert_close(result[:, 0], expected)
