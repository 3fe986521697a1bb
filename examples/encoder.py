"""Deformable DETR's encoder in Flax NNX, named so that transformers' checkpoints load into it."""

from typing import Any

import jax
from flax import nnx

import jaxdeform as jd
from jaxdeform.layers import DeformAttention


class FeedForward(nnx.Module):
    def __init__(self, features: int, hidden: int, rngs: nnx.Rngs) -> None:
        self.fc1 = nnx.Linear(features, hidden, rngs=rngs)
        self.fc2 = nnx.Linear(hidden, features, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.fc2(nnx.relu(self.fc1(x)))


class EncoderLayer(nnx.Module):
    def __init__(self, features: int, hidden: int, rngs: nnx.Rngs, **options: Any) -> None:
        self.self_attn = DeformAttention(features, rngs=rngs, **options)
        self.mlp = FeedForward(features, hidden, rngs)
        # 1e-5 is PyTorch's default epsilon. Flax's is 1e-6.
        self.self_attn_layer_norm = nnx.LayerNorm(features, epsilon=1e-5, rngs=rngs)
        self.final_layer_norm = nnx.LayerNorm(features, epsilon=1e-5, rngs=rngs)

    def __call__(self, x: jax.Array, positions: jax.Array, *where: Any, mask: Any) -> jax.Array:
        x = self.self_attn_layer_norm(
            x + self.self_attn(x + positions, x, *where, memory_mask=mask)
        )
        return self.final_layer_norm(x + self.mlp(x))


class Encoder(nnx.Module):
    """`options` go to each layer's `DeformAttention`."""

    def __init__(
        self, features: int, hidden: int, depth: int, *, rngs: nnx.Rngs, **options: Any
    ) -> None:
        self.layers = nnx.List(
            [EncoderLayer(features, hidden, rngs, **options) for _ in range(depth)]
        )

    def __call__(
        self, x: Any, positions: Any, mask: Any, spatial_shapes: Any, valid_ratios: Any
    ) -> jax.Array:
        """`x` and `positions` are `[B, S, features]`. A traced table may leave keys unused."""
        references = jd.pyramid.reference_points(spatial_shapes, valid_ratios, num_keys=x.shape[1])
        for layer in self.layers:
            x = layer(x, positions, references, spatial_shapes, mask=mask)
        return x
