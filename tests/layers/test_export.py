"""One exported layer serves any image."""

import functools

import jax
import numpy as np
import pytest

import jaxdeform as jd
from tests.layers.examples import LAYERS
from tests.support import cases
from tests.support.harness import assert_close
from tests.transformations.test_export import IMAGE, export

pytestmark = pytest.mark.usefixtures("strict")


@pytest.mark.slow
def test_one_encoder_serves_any_pyramid(implementation):
    layer = LAYERS["DeformAttention"].build(implementation=implementation)

    def encode(fine, coarse):
        memory, shapes = jd.pyramid.flatten([fine, coarse])
        ratios = jd.pyramid.valid_ratios([x[..., 0] < 9 for x in (fine, coarse)])
        points = jd.pyramid.reference_points(shapes, ratios)
        return jd.pyramid.unflatten(layer(memory, memory, points, shapes), shapes)

    def levels(batch, y, x):
        draw = cases.Draw(0, (batch,))
        return draw.normal(2 * y, 2 * x, 16), draw.normal(y, x, 16)

    call = export(encode, levels(1, 2, 3), ["b, 2*y, 2*x, _", IMAGE], implementation)
    for inputs in levels(1, 2, 3), levels(2, 5, 4):
        jax.tree.map(assert_close, call(*inputs), jax.jit(encode)(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, {}) for name in ("DeformConv", "DCNv4", "PReLU", "QuadTreeAttention")],
        *[(name, {"strides": 2}) for name in ("DeformConv", "DCNv3")],
    ],
    ids=str,
)
def test_one_layer_serves_any_image(name, options, implementation):
    example = LAYERS[name]
    layer = jax.jit(
        functools.partial(example.call, example.build(implementation=implementation, **options))
    )
    shape, inputs = IMAGE, [example.x, example.x[:1, :3, :5]]
    if name == "QuadTreeAttention":
        shape, inputs = "b, 2*y + 2, 2*x + 6, _", [example.x, np.tile(example.x, (1, 2, 1, 1))]
    call = export(layer, [example.x], [shape], implementation)
    for x in inputs:
        assert_close(call(x), layer(x))
