"""A bad argument raises at trace time, naming the function and the argument."""

import functools

import jax
import numpy as np
import pytest

import jaxdeform as jd
from jaxdeform import compat, pyramid


def floats(*shape):
    return np.zeros(shape, np.float32)


def integers(*shape):
    return np.zeros(shape, np.int32)


def maps(*sides, heads=2):
    return [floats(side, side, heads, 4) for side in sides]


LEVELS = {
    "value": floats(2, 26, 2, 4),
    "spatial_shapes": ((4, 5), (3, 2)),
    "sampling_locations": floats(2, 7, 2, 2, 3, 2),
    "attention_weights": floats(2, 7, 2, 2, 3),
}
FUSED = {
    "value": LEVELS["value"],
    "spatial_shapes": LEVELS["spatial_shapes"],
    "reference_points": floats(2, 7, 2, 4),
    "offsets": LEVELS["sampling_locations"],
    "logits": LEVELS["attention_weights"],
}
GRID = {"x": floats(2, 6, 8, 6), "offsets": floats(2, 6, 8, 3, 3, 2, 2)}
TAPS = floats(2, 6, 8, 3, 3, 2)
DCN = {"input": floats(1, 5, 6, 4), "kernel_size": 3, "groups": 2, "padding": 1}
WINDOW = {"reference_points": floats(7, 2, 2), "spatial_shapes": [(4, 5)], "kernel_size": 3}
SCORE = {"query": floats(3, 4, 2, 8), "key": floats(9, 2, 8), "index": integers(3, 5, 2)}
AGGREGATE = {"score": floats(3, 4, 5, 2), "value": floats(9, 2, 8), "index": integers(3, 5, 2)}
TREE = {"queries": maps(2, 4), "keys": maps(3, 6), "values": maps(3, 6), "top_k": 2}
CONV2D = {"input": floats(1, 4, 5, 6), "offset": floats(1, 18, 3, 4), "weight": floats(2, 4, 3, 3)}
AROUND = {
    "reference_points": floats(7, 1, 4),
    "offsets": floats(7, 2, 1, 3, 2),
    "spatial_shapes": [(4, 5)],
}

BAD_LEVELS = [
    ("value", floats(26, 8), ValueError),
    ("value", floats(2, 26, 8), ValueError),
    ("value", floats(2, 2, 26, 4), ValueError),
    ("value", integers(2, 26, 2, 4), TypeError),
    ("value", [[0.0]], TypeError),
    ("spatial_shapes", ((4, 5), (3, 3)), ValueError),
    ("spatial_shapes", ((4, 5), (1, 2)), ValueError),
    ("spatial_shapes", ((26, 1), (0, 2)), ValueError),
    ("spatial_shapes", ((4, 5), (3,)), ValueError),
    ("spatial_shapes", ((4.0, 5.0), (3.0, 2.0)), TypeError),
    ("spatial_shapes", np.array([[2**32 + 4, 5], [3, 2]]), ValueError),
    ("spatial_shapes", ((1, 1, 4, 5), (1, 1, 3, 2)), ValueError),
    ("spatial_shapes", ((2**22, 2**21, 2**21), (1, 13, 2)), ValueError),
    ("sampling_locations", floats(2, 7, 2, 2, 3, 3), ValueError),
    ("level_start_index", (0, 19), ValueError),
    ("level_start_index", (0, 21), ValueError),
    ("level_start_index", (-1, 20), ValueError),
    ("level_start_index", (0,), ValueError),
    ("sampling_locations", floats(2, 7, 2, 3, 2, 2), ValueError),
    ("sampling_locations", floats(1, 7, 2, 2, 3, 2), ValueError),
    ("attention_weights", floats(2, 7, 2, 3, 2), ValueError),
    ("attention_weights", integers(2, 7, 2, 2, 3), TypeError),
    ("query_mask", np.ones(7, bool), ValueError),
    ("query_mask", integers(2, 7), TypeError),
    ("implementation", "cuda", ValueError),
    ("deterministic_grad", "yes", ValueError),
]
BAD_GRIDS = [
    ("x", floats(6, 8), ValueError),
    ("offsets", floats(2, 6, 8, 4, 3, 2, 2), ValueError),
    ("offsets", floats(2, 8, 6, 3, 3, 2, 2), ValueError),
    ("offsets", integers(2, 6, 8, 3, 3, 2, 2), TypeError),
    ("offsets", floats(2, 6, 8, 3, 3, 2, 4), ValueError),
    ("offsets", floats(2, 12, 6, 8), ValueError),
    ("offsets", floats(2, 12, 6, 3), ValueError),
    ("strides", 0, ValueError),
    ("strides", (1, 1, 1), ValueError),
    ("strides", 1.0, ValueError),
    ("dilation", (1, -1), ValueError),
    ("padding", "REFLECT", ValueError),
    ("padding", (1, 1, 1), ValueError),
    ("padding", 2**30, ValueError),
]

# Each function, a call that works, and bad values for its arguments.
TABLE = [
    (jd.deform_attention, LEVELS, [
        *BAD_LEVELS,
        ("sampling_locations", integers(2, 7, 2, 2, 3, 2), TypeError),
        ("method", "nearest", ValueError),
        ("points_per_level", (1, 2, 3), ValueError),
    ]),
    (jd.fused_deform_attention, FUSED, [
        *(fault for fault in BAD_LEVELS if fault[0] in FUSED or fault[0] not in LEVELS),
        ("reference_points", floats(2, 7, 3, 2), ValueError),
        ("reference_points", floats(2, 7, 2, 3), ValueError),
        ("reference_points", floats(2, 6, 2, 2), ValueError),
        ("reference_points", floats(3, 7, 2, 2), ValueError),
        ("reference_points", floats(2), ValueError),
        ("reference_points", integers(2, 7, 2, 2), TypeError),
        ("offsets", floats(2, 7, 2, 2, 3, 3), ValueError),
        ("offsets", floats(2, 7, 2, 3, 2, 2), ValueError),
        ("offsets", integers(2, 7, 2, 2, 3, 2), TypeError),
        ("logits", floats(2, 7, 2, 6), ValueError),
        ("logits", integers(2, 7, 2, 2, 3), TypeError),
        ("offset_scale", float("inf"), ValueError),
        ("method", "nearest", ValueError),
    ]),
    (jd.geometric_kernel_attention, LEVELS, [
        *BAD_LEVELS, ("sampling_locations", floats(2, 7, 2, 2, 3, 2) > 0, TypeError),
    ]),
    (jd.deform_conv, {**GRID, "kernel": floats(3, 2, 6, 4), "modulation": TAPS}, [
        *BAD_GRIDS,
        ("kernel", floats(3, 2, 3, 4), ValueError),
        ("modulation", floats(2, 6, 8, 3, 2, 3), ValueError),
        ("feature_group_count", 4, ValueError),
        ("precision", "best", ValueError),
    ]),
    (jd.deform_aggregate, {**GRID, "weights": TAPS}, [
        *BAD_GRIDS,
        ("weights", floats(2, 6, 8, 3, 6), ValueError),
        ("offset_scale", float("nan"), ValueError),
    ]),
    (jd.sample, {"x": floats(2, 5, 6, 3), "coordinates": floats(2, 7, 2)}, [
        ("x", floats(5, 3), ValueError),
        ("x", integers(2, 5, 6, 3), TypeError),
        ("coordinates", floats(2, 7, 4), ValueError),
        ("coordinates", floats(2, 7, 0), ValueError),
        ("coordinates", floats(), ValueError),
        ("coordinates", floats(2), ValueError),
        ("coordinates", floats(3, 7, 2), ValueError),
        ("coordinates", np.ones((2, 7, 2), bool), TypeError),
        ("method", "bicubic", ValueError),
        ("padding", "constant", ValueError),
    ]),
    (jd.spline_coefficients, {"x": floats(5, 6, 3), "spatial_axes": 2}, [
        ("x", floats(5, 3), ValueError),
        ("x", integers(5, 6, 3), TypeError),
        ("spatial_axes", 4, ValueError),
        ("padding", ("wrap",), ValueError),
    ]),
    (compat.affine_grid, {"theta": floats(2, 2, 3), "size": (2, 1, 4, 5)}, [
        ("theta", floats(1, 2, 3), ValueError),
        ("theta", floats(2, 3, 4), ValueError),
        ("size", (4, 5), ValueError),
    ]),
    (compat.roi_align, {
        "input": floats(2, 3, 5, 6), "boxes": floats(4, 5), "output_size": 2, "sampling_ratio": 2,
    }, [
        ("input", floats(3, 5, 6), ValueError),
        ("boxes", floats(4, 4), ValueError),
        ("boxes", [floats(4, 4)], ValueError),
        ("aligned", "yes", ValueError),
    ]),
    (compat.grid_sample, {"input": floats(2, 3, 5, 6), "grid": floats(2, 4, 7, 2)}, [
        ("input", floats(3, 5, 6), ValueError),
        ("grid", floats(2, 4, 7, 3), ValueError),
        ("grid", floats(1, 4, 7, 2), ValueError),
        ("mode", "cubic", ValueError),
        ("padding_mode", "reflect", ValueError),
        ("align_corners", "yes", ValueError),
    ]),
    (compat.interpolate, {"input": floats(2, 3, 5, 6), "size": 4}, [
        ("input", floats(5, 6), ValueError),
        ("size", (4, 4, 4), ValueError),
        ("size", None, ValueError),
        ("size", 2.5, ValueError),
        ("mode", "trilinear", ValueError),
        ("mode", "area", ValueError),
        ("align_corners", True, ValueError),
    ]),
    (compat.interpolate, {"input": floats(2, 3, 5), "scale_factor": 2, "mode": "linear"}, [
        ("input", integers(2, 3, 5), TypeError),
        ("scale_factor", 0.1, ValueError),
        ("scale_factor", float("nan"), ValueError),
    ]),
    (jd.prelu, {"x": floats(2, 3, 4), "slope": floats(4)}, [
        ("x", integers(2, 3, 4), TypeError),
        ("slope", floats(3), ValueError),
        ("slope", floats(1, 4), ValueError),
        ("axis", 3, ValueError),
    ]),
    (jd.kernel_window, WINDOW, [
        ("reference_points", floats(7, 2), ValueError),
        ("kernel_size", 0, ValueError),
    ]),
    (jd.quadtree_score, SCORE, [
        ("key", floats(9, 2, 4), ValueError),
        ("index", integers(3, 2, 5), ValueError),
        ("index", floats(3, 5, 2), TypeError),
    ]),
    (jd.quadtree_aggregate, AGGREGATE, [
        ("score", floats(3, 4, 2, 5), ValueError),
        ("index", integers(3, 2, 5, 2), ValueError),
    ]),
    (jd.quadtree_attention, TREE, [
        ("queries", maps(4, 2), ValueError),
        ("queries", floats(2, 2, 2, 4), ValueError),
        ("keys", maps(3), ValueError),
        ("values", maps(3, 6, heads=1), ValueError),
        ("top_k", 0, ValueError),
        ("top_k", (2, 2, 2), ValueError),
        ("variant", "C", ValueError),
        ("level_weights", floats(3), ValueError),
    ]),
    (compat.deform_conv2d, CONV2D, [
        ("offset", floats(1, 17, 3, 4), ValueError),
        ("offset", floats(1, 18, 4, 3), ValueError),
        ("weight", floats(2, 3, 3, 3), ValueError),
        ("mask", floats(1, 18, 3, 4), ValueError),
        ("bias", floats(3), ValueError),
        ("stride", 0, ValueError),
    ]),
    (compat.dcnv3, {**DCN, "offset": floats(1, 5, 6, 36), "mask": floats(1, 5, 6, 18)}, [
        ("offset", floats(1, 5, 6, 18), ValueError),
        ("mask", floats(1, 6, 5, 18), ValueError),
        ("groups", 3, ValueError),
    ]),
    (compat.dcnv4, {**DCN, "offset_mask": floats(1, 5, 6, 56)}, [
        ("offset_mask", floats(1, 5, 6, 53), ValueError),
    ]),
    (compat.prelu, {"input": floats(2, 3, 4), "weight": floats(3)}, [
        ("weight", floats(4), ValueError),
    ]),
    (pyramid.flatten, {"levels": [floats(2, 4, 5, 3), floats(2, 2, 3, 3)]}, [
        ("levels", [floats(2, 4, 5, 3), floats(2, 2, 3, 4)], ValueError),
        ("levels", floats(2, 4, 5, 3), ValueError),
    ]),
    (pyramid.unflatten, {"x": floats(26, 3), "spatial_shapes": ((4, 5), (3, 2))}, [
        ("spatial_shapes", ((4, 5),), ValueError),
    ]),
    (pyramid.valid_ratios, {"masks": [floats(2, 4, 5) == 0]}, [
        ("masks", [floats(2, 4, 5)], TypeError),
    ]),
    (pyramid.reference_points, {"spatial_shapes": ((4, 5), (3, 2))}, [
        ("valid_ratios", floats(2, 3, 2), ValueError),
    ]),
    (pyramid.sampling_locations, AROUND, [
        ("reference_points", floats(7, 1, 3), ValueError),
        ("reference_points", floats(6, 1, 2), ValueError),
        ("offsets", floats(7, 2, 3, 1, 2), ValueError),
    ]),
]  # fmt: skip


@pytest.mark.parametrize(("function", "good", "faults"), TABLE, ids=[r[0].__name__ for r in TABLE])
def test_each_bad_argument_is_named(function, good, faults):
    jax.eval_shape(functools.partial(function, **good))
    for name, value, error in faults:
        with pytest.raises(error, match=rf"{function.__name__}: {name}\S* must .*, got "):
            jax.eval_shape(functools.partial(function, **{**good, name: value}))


def test_an_error_gives_the_layout_and_both_shapes():
    with pytest.raises(ValueError) as caught:
        jd.deform_conv(**GRID, kernel=floats(3, 2, 6, 4), strides=2)
    assert str(caught.value) == (
        "deform_conv: offsets must have shape [..., Yo, Xo, G, kh, kw, 2] = "
        "[2, 3, 4, G, 3, 2, 2], got (2, 6, 8, 3, 3, 2, 2)"
    )


def test_pytorchs_offsets_are_told_the_expected_shape():
    with pytest.raises(ValueError, match=r"= \[2, 6, 8, G, 3, 3, 2\], got \(2, 18, 6, 8\)"):
        jd.deform_conv(GRID["x"], floats(3, 3, 6, 4), floats(2, 18, 6, 8))


def test_pytorchs_names_point_to_compat():
    with pytest.raises(AttributeError, match=r"jaxdeform\.compat\.grid_sample"):
        _ = jd.grid_sample


def test_a_table_short_of_the_keys_suggests_the_starts():
    short = {**LEVELS, "spatial_shapes": jax.numpy.array([[4, 5], [1, 2]])}
    with pytest.raises(ValueError, match="pass level_start_index to allow padding"):
        jd.deform_attention(**short)
    assert jd.deform_attention(**short, level_start_index=(0, 20)).shape == (2, 7, 2, 4)


def test_a_traced_option_is_refused():
    with pytest.raises(ValueError, match="strides must be a static integer"):
        jax.jit(lambda n: jd.deform_aggregate(**GRID, weights=TAPS, strides=n))(1)


def test_level_weights_are_only_for_variant_b():
    with pytest.raises(ValueError, match='level_weights must be None with variant "A"'):
        jd.quadtree_attention(*[maps(2, 4)] * 3, 2, variant="A", level_weights=[0.5, 0.5])


def test_a_table_of_volumes_beside_locations_on_images_is_refused():
    with pytest.raises(ValueError, match="a coordinate for each of spatial_shapes' 3 columns"):
        jd.deform_attention(**{**LEVELS, "spatial_shapes": ((1, 4, 5), (1, 3, 2))})
