import functools

import numpy as np
import pytest
import torch
import torchvision
from transformers.models.deformable_detr import modeling_deformable_detr as detr
from transformers.models.rt_detr_v2 import modeling_rt_detr_v2 as rt_detr

import jaxdeform as jd
from jaxdeform import compat
from tests.peers.compare import assert_agree
from tests.support import cases

SHAPES = ((9, 13), (5, 7), (3, 2))


def test_deformable_detr(implementation):
    op = detr.MultiScaleDeformableAttention()
    assert_agree(
        lambda v, *rest, **options: compat.ms_deform_attn(v, SHAPES, None, *rest, **options),
        lambda v, *rest: op(v, None, SHAPES, None, *rest, 64),
        cases.attention(shapes=SHAPES, queries=40, heads=3, channels=32).operands,
        implementation,
    )


@pytest.mark.parametrize("method", ["bilinear", "discrete"])
def test_rt_detr_v2(method, implementation):
    points = (3, 6, 3)

    def ours(value, *rest, **options):
        options |= {"points_per_level": points, "method": method}
        return jd.deform_attention(value, SHAPES, *rest, **options).reshape(2, 40, -1)

    def theirs(value, *rest):
        name = {"bilinear": "default"}.get(method, method)
        return rt_detr.multi_scale_deformable_attention_v2(value, SHAPES, *rest, points, name)

    case = cases.attention(shapes=SHAPES, queries=40, points=points)
    assert_agree(ours, theirs, case.operands, implementation)


@pytest.mark.parametrize("whole_offsets", [False, True])
@pytest.mark.parametrize(
    ("groups", "offset_groups", "stride", "padding", "dilation", "modulated"),
    [
        (1, 1, (1, 1), (1, 1), (1, 1), True),
        (2, 3, (2, 1), (1, 0), (2, 1), True),
        (3, 2, (1, 2), (0, 2), (1, 3), False),
        (6, 6, (1, 1), (0, 0), (1, 1), True),
    ],
)
def test_torchvision(
    groups, offset_groups, stride, padding, dilation, modulated, whole_offsets, implementation
):
    geometry = {"stride": stride, "padding": padding, "dilation": dilation}
    draw = cases.Draw(0, (2,))
    x, weight = draw.normal(6, 7, 9), draw.normal(6, 6 // groups, 3, 2, shared=True)
    output = torch.conv2d(torch.tensor(x), torch.tensor(weight), groups=groups, **geometry).shape[
        2:
    ]
    offset = draw.between_pixels(-3, 3, 12 * offset_groups, *output)
    arrays = [x, offset.round() if whole_offsets else offset, weight, draw.normal(6, shared=True)]
    arrays += [draw.normal(6 * offset_groups, *output)] * modulated

    def call(function, x, offset, weight, bias, mask=None, **options):
        return function(x, offset, weight, bias, mask=mask, **geometry, **options)

    functions = compat.deform_conv2d, torchvision.ops.deform_conv2d
    assert_agree(*(functools.partial(call, f) for f in functions), arrays, implementation)


@pytest.mark.parametrize("slopes", [1, 5])
def test_prelu(slopes, implementation):
    draw = cases.Draw(0, ())
    x = draw.normal(3, 5, 7, 9).round(1)  # With zeros, where libraries differ.
    assert (x == 0).any()
    assert_agree(compat.prelu, torch.prelu, [x, draw.normal(slopes)], implementation)


def bags(value, weights, rows):
    """`embedding_bag` of `value[S, H, D]` at `rows[..., H, K]`."""
    _, heads, channels = value.shape
    index = torch.tensor(rows * heads + np.arange(heads)[:, None]).flatten(0, -2)
    options = {"mode": "sum", "per_sample_weights": weights.reshape(index.shape)}
    result = torch.nn.functional.embedding_bag(index, value.flatten(0, 1), **options)
    return result.reshape(*rows.shape[:-1], channels)


def test_geometric_kernel_attention_is_an_embedding_bag(implementation):
    value, xy, weights = cases.geometric((), shapes=[(5, 7)], integers=True, points=9).operands
    rows = (xy[..., 1].clip(0, 4) * 7 + xy[..., 0].clip(0, 6))[:, :, 0]
    assert_agree(
        lambda v, w, **options: jd.geometric_kernel_attention(v, [(5, 7)], xy, w, **options),
        lambda v, w: bags(v, w, rows),
        [value, weights],
        implementation,
    )


@pytest.mark.parametrize("shared", [True, False])
def test_quadtree_aggregate_is_an_embedding_bag(shared, implementation):
    score, value, index = cases.gather((), shared=shared).operands
    index = index % len(value)
    rows = np.broadcast_to(index[:, None] if shared else index, score.shape).swapaxes(-1, -2)
    assert_agree(
        functools.partial(jd.quadtree_aggregate, index=index),
        lambda s, v: bags(v, s.mT, rows),
        [score, value],
        implementation,
    )


def test_quadtree_score(implementation):
    query, key, index = cases.score(()).operands
    index = index % len(key)
    assert_agree(
        functools.partial(jd.quadtree_score, index=index),
        lambda q, k: torch.einsum("nfhd,nkhd->nfkh", q, k[torch.tensor(index), torch.arange(2)]),
        [query, key],
        implementation,
    )
