"""The ops on levels and windows, with one axis and with three."""

import jax
import numpy as np
import pytest

import jaxdeform as jd
from tests.support import cases
from tests.support.harness import assert_close, check

PYRAMIDS = {"sequences": ((9,), (4,), (1,)), "volumes": ((3, 4, 5), (2, 1, 3))}
WINDOWS = {
    "sequence": {"image": (13,), "window": (4,), "strides": (2,), "dilation": (3,)},
    "volume": {
        "image": (5, 6, 7),
        "window": (2, 3, 1),
        "strides": (1, 2, 3),
        "dilation": (3, 1, 2),
    },
}


@pytest.mark.matrix
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("rule", ["bilinear", "discrete", "geometric", "integers"])
@pytest.mark.parametrize("kind", PYRAMIDS)
def test_pyramids(kind, rule, traced, implementation):
    options = {"rule": "geometric", "integers": True} if rule == "integers" else {"rule": rule}
    case = cases.attention(shapes=PYRAMIDS[kind], traced=traced, gap=1, masked=True, **options)
    check(case, implementation)


def test_a_traced_table_of_volumes_that_overflows_gives_nan(implementation):
    value, *rest = cases.attention(shapes=((4, 4, 4),)).operands
    run = jax.jit(
        lambda table: jd.deform_attention(value, table, *rest, implementation=implementation)
    )
    assert np.isfinite(run(np.int32([[2, 8, 4]]))).all()
    for broken in [4, 4, 5], [4, 0, 4], [2**16, 2**16, 4], [-4, -4, 4]:
        assert np.isnan(run(np.int32([broken]))).all(), broken


@pytest.mark.parametrize("build", [cases.conv, cases.aggregate])
@pytest.mark.parametrize("kind", WINDOWS)
def test_strided_dilated_and_unevenly_padded(kind, build, implementation):
    padding = ((2, 0), (0, 1), (1, 3))[: len(WINDOWS[kind]["image"])]
    extra = {"groups": 2, "features": 6} if build is cases.conv else {"scale": 0.5}
    check(build(**WINDOWS[kind], padding=padding, **extra), implementation)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("kind", WINDOWS)
def test_zero_offsets_give_an_ordinary_convolution(kind, padding, implementation):
    options = WINDOWS[kind]
    case = cases.conv(**options, padding=padding, groups=2, features=6, modulated=False)
    x, kernel, offsets = case.operands
    axes = "DHW"[: x.ndim - 2]
    expected = jax.lax.conv_general_dilated(
        x, kernel, options["strides"], padding, rhs_dilation=options["dilation"],
        feature_group_count=2, dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        precision="highest",
    )  # fmt: skip
    assert_close(case.function(x, kernel, 0 * offsets, implementation=implementation), expected)
