"""Each layer with a call of it. `LAYERS` is the table behind the shared tests."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
from flax import nnx

from jaxdeform import layers
from tests.support.cases import Draw

SHAPES = ((4, 6), (2, 3))
FEATURES = 16


def perturb(module, seed=0, scale=0.2):
    """New layers have zero offsets and logits, which would hide a wrong order."""
    draw = Draw(seed, ())
    state = nnx.state(module, nnx.Param)
    nnx.update(
        module, jax.tree.map(lambda x: x + (scale * draw.normal(*x.shape)).astype(x.dtype), state)
    )
    return module


def random_layer(kind, *arguments, **options):
    """Costs no compilation, unlike the initialisers."""
    draw = Draw(0, ())
    layer = nnx.eval_shape(lambda: kind(*arguments, rngs=nnx.Rngs(0), **options))
    return jax.tree.map(lambda x: jax.device_put(0.3 * draw.normal(*x.shape)), layer)


@dataclasses.dataclass(frozen=True)
class Example:
    op: str
    construct: Callable
    call: Callable = lambda layer, x: layer(x)
    x: np.ndarray = dataclasses.field(default_factory=lambda: Draw(1, (4,)).normal(4, 8, FEATURES))

    def build(self, seed=0, **options):
        return perturb(self.construct(rngs=nnx.Rngs(seed), **options), seed)

    def abstract(self, **options):
        return nnx.eval_shape(lambda: self.construct(rngs=nnx.Rngs(0), **options))


def _attend(layer, x):
    points = np.random.default_rng(0).random((x.shape[-2], 1, 2), np.float32)
    return layer(x, x, points, SHAPES, query_mask=x[..., 0] > -1, memory_mask=x[..., 1] > -1)


_TOKENS = Draw(1, (4,)).normal(30, FEATURES)
LAYERS = {
    "DeformAttention": Example(
        "fused_deform_attention",
        functools.partial(
            layers.DeformAttention, FEATURES, num_heads=2, num_levels=2, num_points=(3, 2)
        ),
        _attend,
        _TOKENS,
    ),
    "GeometricKernelAttention": Example(
        "geometric_kernel_attention",
        functools.partial(
            layers.GeometricKernelAttention, FEATURES, num_levels=2, kernel_size=(3, 2)
        ),
        _attend,
        _TOKENS,
    ),
    "DeformConv": Example(
        "deform_conv",
        functools.partial(layers.DeformConv, FEATURES, FEATURES, (3, 2), offset_groups=2),
    ),
    "DCNv3": Example(
        "deform_aggregate",
        functools.partial(layers.DCNv3, FEATURES, groups=2, center_feature_scale=True),
    ),
    "DCNv4": Example(
        "deform_aggregate",
        functools.partial(layers.DCNv4, FEATURES, groups=2, depthwise_kernel_size=3),
    ),
    "PReLU": Example("prelu", functools.partial(layers.PReLU, FEATURES)),
    "QuadTreeAttention": Example(
        "quadtree_score",
        functools.partial(layers.QuadTreeAttention, FEATURES, num_heads=2, num_levels=2, top_k=8),
    ),
}
