"""Each layer against its formula, written out over the float64 oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdeform as jd
from jaxdeform import layers
from tests.layers.examples import LAYERS, SHAPES, perturb
from tests.support import oracle
from tests.support.cases import Draw
from tests.support.harness import assert_close

DRAW = Draw(0, ())
QUERY, MEMORY, IMAGE = DRAW.normal(7, 8), DRAW.normal(30, 8), DRAW.normal(4, 8, 8)
QUERY_MASK, MEMORY_MASK = np.arange(7) % 3 > 0, np.arange(30) % 4 > 0
MASKS = {"query_mask": QUERY_MASK, "memory_mask": MEMORY_MASK}


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


def build(kind, *arguments, **options):
    return perturb(kind(*arguments, rngs=nnx.Rngs(0), **options))


def linear(module, x):
    return x @ np.float64(module.kernel[...]) + (module.bias[...] if module.use_bias else 0)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def attend(layer, locations, points, rule):
    value = (linear(layer.value_proj, MEMORY) * MEMORY_MASK[:, None]).reshape(30, 2, 4)
    weights = softmax(linear(layer.attention_weights, QUERY).reshape(7, 2, -1))
    arrays = (np.asarray(x, np.float64) for x in (value, locations, weights))
    heads, _ = oracle.attention(*arrays, shapes=SHAPES, starts=(0, 24), points=points, rule=rule)
    return linear(layer.output_proj, heads.reshape(7, 8)) * QUERY_MASK[:, None]


@pytest.mark.parametrize(("axes", "method"), [(2, "bilinear"), (4, "bilinear"), (4, "discrete")])
def test_deform_attention(axes, method):
    options = {"num_heads": 2, "num_levels": 2, "num_points": (3, 2), "method": method}
    layer = build(layers.DeformAttention, 8, **options)
    references = np.random.default_rng(0).random((7, 2, axes), np.float32)
    per_sample = references[:, None, [0, 0, 0, 1, 1]]
    sides, counts = np.repeat([[6, 4], [3, 2]], (3, 2), 0), np.array([[3], [3], [3], [2], [2]])
    unit = 1 / sides if axes == 2 else per_sample[..., 2:] / (2 * counts)
    locations = (
        per_sample[..., :2] + linear(layer.sampling_offsets, QUERY).reshape(7, 2, 5, 2) * unit
    )
    actual = layer(QUERY, MEMORY, references, SHAPES, **MASKS)
    assert_close(actual, attend(layer, locations, (3, 2), method))


def test_deform_attention_starts_as_deformable_detr_does():
    layer = layers.DeformAttention(64, num_levels=2, num_points=(1, 3), rngs=nnx.Rngs(0))
    compass = [(1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1)]
    expected = np.array(compass)[:, None] * np.array([1, 1, 2, 3])[:, None]
    assert_close(layer.sampling_offsets.bias[...], expected.ravel())
    zeros = (
        layer.sampling_offsets.kernel,
        layer.attention_weights.kernel,
        layer.attention_weights.bias,
    )
    assert not any(x[...].any() for x in zeros)
    for projection in layer.value_proj, layer.output_proj:
        assert 0.99 < abs(projection.kernel[...]).max() / (6 / 128) ** 0.5 <= 1


@pytest.mark.slow
@pytest.mark.parametrize("axes", [2, 4])
def test_a_masked_query_cannot_spoil_the_gradients(axes):
    layer = build(layers.DeformAttention, 8, num_heads=2, num_levels=2)
    query, points = (np.where(QUERY_MASK[:, None], x, np.nan) for x in (QUERY, QUERY[:, :axes]))
    loss = nnx.grad(lambda layer: layer(query, MEMORY, points[:, None], SHAPES, **MASKS).sum())
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(loss(layer)))


def test_geometric_kernel_attention():
    options = {"num_heads": 2, "num_levels": 2, "kernel_size": (3, 2), "dilation": 2}
    layer = build(layers.GeometricKernelAttention, 8, **options)
    points = np.random.default_rng(0).random((7, 2, 2), np.float32)
    taps = [(x, y) for x in (-2, 0) for y in (-2, 0, 2)]
    locations = np.concatenate([points[:, :, None] * shape[::-1] + taps for shape in SHAPES], 2)
    actual = layer(QUERY, MEMORY, points, SHAPES, **MASKS)
    assert_close(actual, attend(layer, locations, (6, 6), "geometric"))


@pytest.mark.parametrize("modulated", [True, False])
def test_deform_conv(modulated):
    geometry = {"strides": (2, 1), "dilation": (1, 2)}
    options = {"padding": (1, 0), "offset_groups": 2, "feature_group_count": 4, **geometry}
    layer = build(layers.DeformConv, 8, 4, (3, 2), modulated=modulated, **options)
    guide = DRAW.normal(*IMAGE.shape)
    predicted = np.float64(layer.conv_offset(guide))
    arrays = [IMAGE, layer.kernel[...], predicted[..., :24].reshape(2, 6, 2, 3, 2, 2)]
    if modulated:
        arrays.append(1 / (1 + np.exp(-predicted[..., 24:].reshape(2, 6, 2, 3, 2))))
    expected, _ = oracle.deform_conv(*map(np.float64, arrays), groups=4, before=(1, 0), **geometry)
    assert_close(layer(IMAGE, offset_features=guide), expected + layer.bias[...])


def test_a_new_deform_conv_is_half_an_ordinary_one():
    layer = layers.DeformConv(8, 4, 3, strides=2, rngs=nnx.Rngs(0))
    ordinary = nnx.Conv(8, 4, (3, 3), 2, rngs=nnx.Rngs(0))
    assert_close(2 * layer(IMAGE), ordinary(IMAGE))


def test_offsets_stay_in_float32_under_bfloat16():
    layer = layers.DeformConv(1, 1, 1, modulated=False, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    layer.kernel[...] = jnp.ones((1, 1, 1, 1))
    layer.conv_offset.bias[...] = jnp.array([0, 300.25])  # 300 in bfloat16.
    assert layer(np.eye(302, dtype=np.float32)[-1].reshape(1, -1, 1))[0, 0, 0] == 0.25


def test_dcnv4():
    layer = build(layers.DCNv4, 8, groups=2, dilation=2, offset_scale=0.5, depthwise_kernel_size=3)
    packed = linear(layer.offset_mask, np.float64(layer.offset_mask_dw(IMAGE)))
    packed = np.float64(packed[..., :54]).reshape(4, 8, 2, 27)
    offsets = packed[..., :18].reshape(4, 8, 2, 3, 3, 2).swapaxes(3, 4)[..., ::-1]
    weights = packed[..., 18:].reshape(4, 8, 2, 3, 3).swapaxes(3, 4)
    geometry = {"strides": (1, 1), "dilation": (2, 2), "before": (2, 2), "scale": 0.5}
    value = np.float64(linear(layer.value_proj, IMAGE))
    expected, _ = oracle.deform_aggregate(value, offsets, weights, **geometry)
    assert_close(layer(IMAGE), linear(layer.output_proj, expected))


def test_prelu():
    layer = build(layers.PReLU, 4, axis=0)
    expected = np.where(IMAGE > 0, IMAGE, IMAGE * layer.negative_slope[...][:, None, None])
    assert_close(layer(IMAGE), expected)


def test_quadtree_attention():
    layer = build(layers.QuadTreeAttention, 8, num_heads=2, num_levels=2, top_k=2)
    memory = DRAW.normal(6, 4, 8)

    def pooled(projection, x):
        fine = np.float32(linear(projection, x)).reshape(*x.shape[:2], 2, 4)
        return [sum(fine[i::2, j::2] for i in (0, 1) for j in (0, 1)) / 4, fine]

    sources = (layer.query_proj, IMAGE), (layer.key_proj, memory), (layer.value_proj, memory)
    weights = softmax(layer.level_logits[...])
    heads = jd.quadtree_attention(
        *(pooled(*source) for source in sources), 2, level_weights=weights
    )
    assert_close(layer(IMAGE, memory), linear(layer.output_proj, heads.reshape(IMAGE.shape)))


def test_parameter_names_and_shapes_are_as_released():
    """Checkpoints hold these."""

    def linears(**widths):
        kernels = {f"{name}.kernel": (16, n) for name, n in widths.items()}
        return kernels | {f"{name}.bias": (n,) for name, n in widths.items()}

    block = functools.partial(linears, value_proj=16, output_proj=16)
    expected = {
        "DeformAttention": block(attention_weights=10, sampling_offsets=20),
        "GeometricKernelAttention": block(attention_weights=48),
        "DeformConv": {"kernel": (3, 2, 16, 16), "bias": (16,)}
        | {"conv_offset.kernel": (3, 2, 16, 36), "conv_offset.bias": (36,)},
        "DCNv3": linears(input_proj=16, output_proj=16, offset=36, mask=18)
        | linears(center_feature_scale_proj=2)
        | {"dw_conv.kernel": (3, 3, 1, 16), "dw_conv.bias": (16,)}
        | {"dw_norm.scale": (16,), "dw_norm.bias": (16,)},
        "DCNv4": block(offset_mask=56)
        | {"offset_mask_dw.kernel": (3, 3, 1, 16), "offset_mask_dw.bias": (16,)},
        "PReLU": {"negative_slope": (16,)},
        "QuadTreeAttention": {f"{name}_proj.kernel": (16, 16) for name in ("query", "key", "value")}
        | linears(output_proj=16)
        | {"level_logits": (2,)},
    }
    for name, example in LAYERS.items():
        state = nnx.to_flat_state(nnx.state(example.abstract()))
        assert {".".join(path): x.shape for path, x in state} == expected[name]


@pytest.mark.parametrize(
    ("name", "attempt"),
    [
        ("num_heads", lambda: build(layers.DeformAttention, 10)),
        ("num_points", lambda: build(layers.DeformAttention, 8, num_points=(3, 3))),
        ("implementation", lambda: build(layers.PReLU, implementation="fast")),
        ("offset_groups", lambda: build(layers.DeformConv, 8, 8, 3, offset_groups=3)),
        ("kernel_size", lambda: build(layers.DCNv4, 8, 2)),
        ("x", lambda: build(layers.DeformConv, 4, 8, 3)(IMAGE)),
        ("query", lambda: build(layers.QuadTreeAttention, 8, num_levels=4)(IMAGE)),
        ("spatial_shapes", lambda: build(layers.DeformAttention, 8)(QUERY, MEMORY, QUERY, SHAPES)),
    ],
)
def test_bad_arguments_are_named(name, attempt):
    with pytest.raises(ValueError, match=f": {name} must"):
        attempt()
