"""The ops as a user would write them in JAX. They share no code with jaxdeform's XLA forms.

Each is written for one head of one example. *Plain JAX* puts that under `vmap`; *lean JAX* under
`lax.map` and `jax.checkpoint`, which is usually much faster and smaller.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.workload import Contender, Workload, from_jax

Function = Callable[..., jax.Array]
Peers = dict[str, Callable[[Workload], Contender | None]]


def interpolate(image: jax.Array, y: jax.Array, x: jax.Array, weight: Any = 1.0) -> jax.Array:
    """`weight * image[Y, X, D]` at pixel positions, with zeros outside."""
    height, width, _ = image.shape
    y0, x0 = jnp.floor(y), jnp.floor(x)
    total = jnp.zeros(())
    for row, row_weight in (y0, y0 + 1 - y), (y0 + 1, y - y0):
        for column, column_weight in (x0, x0 + 1 - x), (x0 + 1, x - x0):
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            index = row.clip(0, height - 1).astype(int) * width + column.clip(0, width - 1).astype(
                int
            )
            factor = inside * row_weight * column_weight * weight
            total += image.reshape(height * width, -1)[index] * factor[..., None]
    return total


def over_heads(head: Function, axes: Sequence[int], result_axis: int, lean: bool) -> Function:
    """Maps `head` over the batch and the heads. `axes` are the head axes in one example."""

    def widened(*arrays: jax.Array) -> jax.Array:
        return head(*(x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x for x in arrays))

    def mapped(*arrays: jax.Array) -> jax.Array:
        by_head = [jnp.moveaxis(x, axis + 1, 1) for x, axis in zip(arrays, axes, strict=True)]
        flat = [x.reshape(-1, *x.shape[2:]) for x in by_head]
        result = jax.lax.map(lambda args: jax.checkpoint(widened)(*args), flat)
        return jnp.moveaxis(
            result.reshape(*by_head[0].shape[:2], *result.shape[1:]), 1, result_axis + 1
        )

    return mapped if lean else jax.vmap(jax.vmap(widened, tuple(axes), result_axis))


def plain_and_lean(build: Callable[[bool], Function]) -> Peers:
    return {
        "plain JAX": functools.partial(from_jax, build(False)),
        "lean JAX": functools.partial(from_jax, build(True)),
    }


def heads_both_ways(head: Function, axes: Sequence[int], result_axis: int) -> Peers:
    return plain_and_lean(lambda lean: over_heads(head, axes, result_axis, lean))
