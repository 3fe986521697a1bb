"""The layers with one spatial axis and with three, against the float64 oracle."""

import math

import jax
import numpy as np
import pytest
from flax import nnx

from jaxdeform import layers
from tests.layers.examples import perturb
from tests.support import oracle
from tests.support.cases import Draw
from tests.support.harness import assert_close, native_calls


def run(layer, *arrays, **options):
    with jax.default_matmul_precision("highest"):
        lowered = jax.jit(lambda *arguments: layer(*arguments, **options)).lower(*arrays)
    assert native_calls(lowered.as_text())
    return lowered.compile()(*arrays)


def linear(module, x):
    return x @ np.float64(module.kernel[...]) + np.float64(module.bias[...])


@pytest.mark.matrix
@pytest.mark.parametrize("boxes", [False, True])
@pytest.mark.parametrize("shapes", [((9,), (4,)), ((3, 4, 5), (2, 1, 3))], ids=str)
def test_deform_attention(shapes, boxes):
    rank, areas, points = len(shapes[0]), list(map(math.prod, shapes)), (3, 2)
    options = {"num_heads": 2, "num_levels": 2, "num_points": points, "spatial_axes": rank}
    layer = perturb(layers.DeformAttention(8, rngs=nnx.Rngs(0), **options))
    query, memory = Draw(0, ()).normal(7, 8), Draw(1, ()).normal(sum(areas), 8)
    references = np.random.default_rng(0).random((7, 2, rank * (1 + boxes)), np.float32)

    level = np.repeat([0, 1], points)
    per_sample, counts = np.float64(references[:, None, level]), np.array(points)[level, None]
    unit = per_sample[..., rank:] / (2 * counts) if boxes else 1 / np.array(shapes)[level, ::-1]
    offsets = linear(layer.sampling_offsets, query).reshape(7, 2, 5, rank)
    weights = np.exp(linear(layer.attention_weights, query).reshape(7, 2, 5))
    heads, _ = oracle.attention(
        linear(layer.value_proj, memory).reshape(-1, 2, 4),
        per_sample[..., :rank] + offsets * unit,
        weights / weights.sum(-1, keepdims=True),
        shapes=shapes, starts=(0, areas[0]), points=points, rule="bilinear",
    )  # fmt: skip
    assert np.abs(heads).max() > 0.1
    actual = run(layer, query, memory, references, spatial_shapes=shapes)
    assert_close(actual, linear(layer.output_proj, heads.reshape(7, 8)))


@pytest.mark.parametrize("rank", [1, 3])
def test_each_head_starts_on_a_different_ray(rank):
    layer = layers.DeformAttention(8, num_levels=1, spatial_axes=rank, rngs=nnx.Rngs(0))
    rays = np.asarray(layer.sampling_offsets.bias[...]).reshape(8, 4, rank)
    assert_close(rays, rays[:, :1] * np.arange(1, 5)[:, None])
    assert len(np.unique(rays[:, 0].round(2), axis=0)) == 8
    assert (rays[:, 0].min(0) <= -0.9).all() and (rays[:, 0].max(0) >= 0.9).all()


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("image", "window", "strides", "dilation", "padding", "modulated"),
    [
        ((13,), (4,), (2,), (3,), (2,), False),
        ((5, 6, 7), (2, 3, 1), (1, 2, 3), (3, 1, 2), (2, 0, 1), True),
    ],
    ids=["sequence", "volume"],
)
def test_deform_conv(image, window, strides, dilation, padding, modulated):
    geometry, rank = {"strides": strides, "dilation": dilation}, len(image)
    options = {"offset_groups": 2, "feature_group_count": 3, "modulated": modulated, **geometry}
    layer = perturb(layers.DeformConv(6, 9, window, padding=padding, rngs=nnx.Rngs(0), **options))
    x = Draw(0, ()).normal(*image, 6)

    with jax.default_matmul_precision("highest"):
        predicted = np.float64(layer.conv_offset(x))
    taps = (*predicted.shape[:-1], 2, *window)
    offsets, logits = np.split(predicted, [2 * math.prod(window) * rank], -1)
    modulation = 1 / (1 + np.exp(-logits.reshape(taps))) if modulated else None
    arrays = np.float64(x), np.float64(layer.kernel[...]), offsets.reshape(*taps, rank), modulation
    expected, _ = oracle.deform_conv(*arrays, groups=3, before=padding, **geometry)
    assert_close(run(layer, x), expected + layer.bias[...])


def test_a_volume_kernel_loads_from_pytorchs_layout():
    layer, draw = layers.DeformConv(4, 5, (2, 3, 1), rngs=nnx.Rngs(0)), Draw(0, ())
    entries = {
        "weight": draw.normal(5, 4, 2, 3, 1),
        "bias": draw.normal(5),
        "conv_offset.weight": draw.normal(24, 4, 2, 3, 1),
        "conv_offset.bias": draw.normal(24),
    }
    layers.load_state_dict(layer, entries)
    np.testing.assert_array_equal(layer.kernel[...], entries["weight"].transpose(2, 3, 4, 1, 0))
