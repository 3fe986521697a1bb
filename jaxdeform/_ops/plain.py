"""Sampling in plain JAX: the geometry of `kernels/geometry.h`, and loops that bound its memory."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxdeform._core.op import wide_dtype

# The row that a corner reads, -1 for none, and its share of the sample.
Corner = tuple[jax.Array, Any]

# The sampled elements of one example that a step of a loop may hold, for each corner.
STEP_ELEMENTS = 1 << 20
_FAR = 1 << 30  # No map's side reaches this.


def _split(position: jax.Array, origin: Any) -> tuple[jax.Array, jax.Array]:
    bounded = jnp.where(jnp.abs(position) > _FAR, _FAR, position)
    floor = jnp.floor(bounded)
    return jnp.where(jnp.isnan(floor), _FAR, floor).astype(jnp.int32) + origin, bounded - floor


def bilinear(
    y: jax.Array, x: jax.Array, start: Any, height: Any, width: Any, origin: Sequence[Any] = (0, 0)
) -> list[Corner]:
    """The four pixels around `origin + (y, x)` on a map whose rows begin at `start`."""
    (top, down), (left, right) = _split(y, origin[0]), _split(x, origin[1])
    return [
        (
            jnp.where((i >= 0) & (i < height) & (j >= 0) & (j < width), start + i * width + j, -1),
            y_share * x_share,
        )
        for i, y_share in ((top, 1 - down), (top + 1, down))
        for j, x_share in ((left, 1 - right), (left + 1, right))
    ]


def pixel(y: jax.Array, x: jax.Array, start: Any, height: Any, width: Any) -> list[Corner]:
    """The one pixel at whole numbers (y, x), clamped to the map. NaN reads nothing, and spreads."""
    defined = ~jnp.isnan(y) & ~jnp.isnan(x) & (height > 0)
    i, j = (
        jnp.clip(jnp.clip(jnp.nan_to_num(position), 0, _FAR).astype(jnp.int32), max=size - 1)
        for position, size in ((y, height), (x, width))
    )
    return [(jnp.where(defined, start + i * width + j, -1), jnp.where(defined, 1.0, jnp.nan))]


def take_rows(data: jax.Array, row: jax.Array, inside: bool = False) -> jax.Array:
    """`data[..., S, H, D]` at `row[..., Q, H, N]`: `[..., Q, H, N, D]`, zero outside `[0, S)`.

    `inside` promises that no row is outside, which makes for a faster gather.
    """
    *batch, rows, heads, channels = data.shape
    if isinstance(rows, int) and rows * heads >= 2**31:  # The flat index below would overflow.
        by_head = jax.vmap(take_rows, (-3, -3), -4)(data[..., None, :], row[..., None, :])
        return by_head.squeeze(-3)
    flat = row * heads + jnp.arange(heads, dtype=jnp.int32)[:, None]
    flat = flat if inside else jnp.where((row >= 0) & (row < rows), flat, rows * heads)
    mode = "promise_in_bounds" if inside else "fill"

    def take(own: jax.Array, index: jax.Array) -> jax.Array:
        return own.at[index].get(mode=mode, fill_value=0, wrap_negative_indices=False)

    for _ in batch:  # Batch axes that the gather knows of can stay sharded.
        take = jax.vmap(take)
    return take(data.reshape(*batch, rows * heads, channels), flat)


def weighted_samples(data: jax.Array, corners: list[Corner], weights: Any) -> jax.Array:
    """Each sample times its weight, as `[..., Q, H, N, D]`."""
    padded = jnp.pad(data, [(0, 0)] * (data.ndim - 3) + [(1, 0), (0, 0), (0, 0)])
    terms = [
        take_rows(padded, row + 1, inside=True) * (share * weights)[..., None]
        for row, share in corners
    ]
    return functools.reduce(jnp.add, terms)


def sum_of_samples(data: jax.Array, corners: list[Corner], weights: jax.Array) -> jax.Array:
    """`weighted_samples(...).sum(-2)`, as the one gather and one product that XLA does fastest."""
    rows = jnp.concatenate([row for row, _ in corners], -1)
    coefficients = jnp.concatenate([share * weights for _, share in corners], -1)
    return jnp.einsum("...n,...nd->...d", coefficients, take_rows(data, rows), precision="highest")


def map_queries(
    f: Callable[..., jax.Array], arrays: Sequence[jax.Array], axes: Sequence[int], size: Any
) -> jax.Array:
    """`f(*arrays)`, at most `size` queries at a time, recomputed in the backward pass.

    `axes` holds each array's query axis. The result's is the first array's.
    """
    queries, axis = arrays[0].shape[axes[0]], axes[0]
    f = jax.checkpoint(f)
    if not isinstance(queries, int) or queries <= size:
        return f(*arrays)
    steps = -(-queries // size)
    size = -(-queries // steps)

    def split(x: jax.Array, own: int) -> jax.Array:
        # Padded with its first queries, since made-up ones might read a non-finite pixel.
        if missing := steps * size - queries:
            x = jnp.concatenate([x, jax.lax.slice_in_dim(x, 0, missing, axis=own)], own)
        return jnp.moveaxis(x.reshape(*x.shape[:own], steps, size, *x.shape[own + 1 :]), own, 0)

    y = jax.lax.map(lambda xs: f(*xs), [split(x, own) for x, own in zip(arrays, axes, strict=True)])
    y = jnp.moveaxis(y, 0, axis)
    y = y.reshape(*y.shape[:axis], steps * size, *y.shape[axis + 2 :])
    return jax.lax.slice_in_dim(y, 0, queries, axis=axis)


def map_heads(
    f: Callable[..., jax.Array],
    data: jax.Array,
    operands: Sequence[jax.Array],
    samples: int,
    by_query: Sequence[jax.Array] = (),
) -> jax.Array:
    """`f(data, *operands, *by_query)` in the wide dtype, a head and a chunk of queries at a time.

    Args:
      f: returns `[..., Q, H, *]`, for any subset of the heads and the queries.
      data: `[..., S, H, D]`.
      operands: each `[..., Q, H, *]`.
      samples: the rows that a query reads, for each corner.
      by_query: each `[Q, *]`.
    """
    *batch, rows, heads, channels = data.shape
    axis, queries = len(batch), operands[0].shape[len(batch)]
    axes = [axis] * len(operands) + [0] * len(by_query)

    def some_heads(own_data: jax.Array, *own: jax.Array, size: Any) -> jax.Array:
        wide = own_data.astype(wide_dtype(data.dtype))
        return map_queries(functools.partial(f, wide), [*own, *by_query], axes, size)

    total = queries * samples * heads * channels
    # Where most rows are never read, taking the heads apart would cost more than the samples.
    if not isinstance(total * rows, int) or total <= max(
        STEP_ELEMENTS, rows * heads * channels // 4
    ):
        return some_heads(data, *operands, size=math.inf)
    # Each step of the backward pass also sweeps the head's whole gradient.
    size = max(STEP_ELEMENTS // (samples * channels), -(-2 * rows // samples))

    def one_head(arrays: list[jax.Array]) -> jax.Array:
        result = some_heads(*(jnp.expand_dims(x, axis + 1) for x in arrays), size=size)
        return result.squeeze(axis + 1)

    by_head = [jnp.moveaxis(x, axis + 1, 0) for x in (data, *operands)]
    return jnp.moveaxis(jax.lax.map(one_head, by_head), 0, axis + 1)
