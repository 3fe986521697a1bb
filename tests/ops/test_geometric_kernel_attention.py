import jax
import numpy as np
import pytest

import jaxdeform as jd
from tests.support import cases
from tests.support.harness import check, evaluate


def along_a_row(x):
    """Queries that each read the pixel at one `x` of the row 0, 1, ... 5."""
    case = cases.geometric((), shapes=((1, 6),), queries=len(x), heads=1, channels=1, points=1)
    case = case.put(0, np.arange(6, dtype=np.float32).reshape(6, 1, 1))
    case = case.put(1, np.stack([x, np.zeros_like(x)], -1).reshape(-1, 1, 1, 1, 2))
    return case.put(2, np.ones((len(x), 1, 1, 1), np.float32))


def test_both_passes_round_half_to_even(implementation):
    case = along_a_row(np.float32([2.7, 0.5, 1.5, 2.5, 3.5, -0.5, 4.49, 5.5]))
    for _, result, gradients in evaluate(
        case, implementation, cotangent=np.ones_like(case.cotangent)
    ):
        assert result.ravel().tolist() == [3, 0, 2, 2, 4, 0, 4, 5]
        assert gradients[0].ravel().tolist() == [2, 0, 2, 1, 2, 1]
        assert not gradients[1].any()


def test_float64_locations_are_rounded_before_they_are_narrowed(implementation):
    case = along_a_row(np.float64([2.5 + 1e-12, 3.5 - 1e-12]))
    assert case.function(*case.operands, implementation=implementation).ravel().tolist() == [3, 3]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64])
def test_integers_of_any_type_clamp(dtype, implementation):
    limits = np.iinfo(dtype)
    case = along_a_row(np.array([limits.min, 3, limits.max, limits.max // 2 + 1], dtype))
    assert case.function(*case.operands, implementation=implementation).ravel().tolist() == [
        0,
        3,
        5,
        5,
    ]


def test_masked_integer_locations(implementation):
    check(cases.geometric(integers=True, masked=True, queries=30, points=15), implementation)


@pytest.mark.parametrize("traced", [False, True])
def test_kernel_window(traced):
    points = np.random.default_rng(0).uniform(-0.2, 1.2, (2, 5, 3, 2)).astype(np.float32)
    points[0, 0, 0] = 0.25, 0.375  # Ties, which the tap's parity decides.
    shapes, kh, kw = np.array([(4, 10), (7, 3)]), 3, 4

    def window(table):
        return jd.kernel_window(points, table, (kh, kw), dilation=3)

    result = jax.jit(window)(shapes) if traced else window(shapes)
    assert result.dtype == np.int32
    assert result.shape == (2, 5, 3, 2, kh * kw, 2)
    for level, i, j in np.ndindex(2, kh, kw):
        tap = (j - kw // 2) * 3, (i - kh // 2) * 3
        expected = np.rint(points.astype(np.float64) * shapes[level, ::-1] + tap)
        np.testing.assert_array_equal(result[..., level, j * kh + i, :], expected)
