"""Deformable DETR's decoder layer and box head, under transformers' names."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from examples.encoder import FeedForward
from jaxdeform.layers import DeformAttention

Shapes = tuple[tuple[int, ...], ...]


class DecoderLayer(nnx.Module):
    def __init__(
        self,
        features: int,
        hidden: int,
        *,
        num_heads: int,
        num_levels: int,
        num_points: int,
        rngs: nnx.Rngs,
    ) -> None:
        self.self_attn = nnx.MultiHeadAttention(num_heads, features, decode=False, rngs=rngs)
        self.encoder_attn = DeformAttention(
            features, num_heads=num_heads, num_levels=num_levels, num_points=num_points, rngs=rngs
        )
        self.mlp = FeedForward(features, hidden, rngs)
        # 1e-5 is PyTorch's default epsilon. Flax's is 1e-6.
        self.self_attn_layer_norm = nnx.LayerNorm(features, epsilon=1e-5, rngs=rngs)
        self.encoder_attn_layer_norm = nnx.LayerNorm(features, epsilon=1e-5, rngs=rngs)
        self.final_layer_norm = nnx.LayerNorm(features, epsilon=1e-5, rngs=rngs)

    def __call__(
        self,
        x: jax.Array,
        positions: jax.Array,
        references: jax.Array,
        memory: jax.Array,
        shapes: Shapes,
        mask: jax.Array,
    ) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        """Returns the new queries and where they sampled. `jit` drops the latter if unused."""
        x = self.self_attn_layer_norm(x + self.self_attn(x + positions, x + positions, x))
        sampling = self.encoder_attn.sampling(x + positions, references, shapes)
        read = self.encoder_attn(x + positions, memory, references, shapes, memory_mask=mask)
        x = self.encoder_attn_layer_norm(x + read)
        return self.final_layer_norm(x + self.mlp(x)), sampling


class BoxHead(nnx.Module):
    """Refines a reference point or box. Untrained, it gives small boxes on the references."""

    def __init__(self, features: int, *, size_logit: float, rngs: nnx.Rngs) -> None:
        start = nnx.initializers.constant(np.array([0.0, 0.0, size_logit, size_logit]))
        last = nnx.Linear(
            features, 4, kernel_init=nnx.initializers.zeros, bias_init=start, rngs=rngs
        )
        hidden = [nnx.Linear(features, features, rngs=rngs) for _ in range(2)]
        self.layers = nnx.List([*hidden, last])

    def __call__(self, x: jax.Array, references: jax.Array) -> jax.Array:
        """`references` are `[B, Q, 2 or 4]`, and the result is (x, y, width, height)."""
        for layer in self.layers[:-1]:
            x = nnx.relu(layer(x))
        logits = jnp.log(jnp.maximum(references, 1e-5) / jnp.maximum(1 - references, 1e-5))
        return nnx.sigmoid(self.layers[-1](x).at[..., : references.shape[-1]].add(logits))
