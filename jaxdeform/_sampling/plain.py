"""Sampling in plain JAX: gathers, and loops that bound their memory."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdeform._core import tracing
from jaxdeform._core.op import wide_dtype
from jaxdeform._sampling.geometry import Corner, with_rank

# The sampled elements of one example that a step of a loop may hold, for each corner.
STEP_ELEMENTS = 1 << 20


def take_rows(data: jax.Array, row: jax.Array, inside: bool = False) -> jax.Array:
    """`data[..., S, H, D]` at `row[..., Q, H, N]`: `[..., Q, H, N, D]`, zero outside `[0, S)`.

    `inside` promises that no row is outside, which makes for a faster gather.
    """
    *batch, rows, heads, channels = data.shape
    if isinstance(rows, int) and rows * heads >= 2**31:  # The flat index below would overflow.
        by_head = jax.vmap(take_rows, (-3, -3), -4)(data[..., None, :], row[..., None, :])
        return by_head.squeeze(-3)
    # ONNX's gathers have no fill mode. XLA's backward pass is much the faster with one.
    if not inside and tracing.portable.value:
        is_inside = (row >= 0) & (row < rows)
        taken = take_rows(data, jnp.where(is_inside, row, 0), inside=True)
        return jnp.where(is_inside[..., None], taken, 0)
    flat = row * heads + with_rank(jnp.arange(heads, dtype=jnp.int32)[:, None], row.ndim)
    flat = flat if inside else jnp.where((row >= 0) & (row < rows), flat, rows * heads)
    mode = "promise_in_bounds" if inside else "fill"

    def take(example: jax.Array, index: jax.Array) -> jax.Array:
        # With several axes of indices sharded, the gradient's scatter aborts jax 0.10.2's compiler.
        taken = example.at[index.ravel()].get(mode=mode, fill_value=0, wrap_negative_indices=False)
        return taken.reshape(*index.shape, channels)

    for _ in batch:  # Batch axes that the gather knows of can stay sharded.
        take = jax.vmap(take)
    return take(data.reshape(*batch, rows * heads, channels), flat)


def weighted_samples(data: jax.Array, corners: list[Corner], weights: ArrayLike) -> jax.Array:
    """Each sample times its weight, as `[..., Q, H, N, D]`."""
    padded = jnp.pad(data, [(0, 0)] * (data.ndim - 3) + [(1, 0), (0, 0), (0, 0)])
    terms = [
        take_rows(padded, row + 1, inside=True) * (share * weights)[..., None]
        for row, share in corners
    ]
    return functools.reduce(jnp.add, terms)


def sum_of_samples(data: jax.Array, corners: list[Corner], weights: ArrayLike) -> jax.Array:
    """`weighted_samples(...).sum(-2)`, as the one gather and one product that XLA does fastest."""
    rows = jnp.concatenate([row for row, _ in corners], -1)
    coefficients = jnp.concatenate([share * weights for _, share in corners], -1)
    return jnp.einsum("...n,...nd->...d", coefficients, take_rows(data, rows), precision="highest")


def map_queries(
    f: Callable[..., jax.Array], arrays: Sequence[jax.Array], axes: Sequence[int], size: float
) -> jax.Array:
    """`f(*arrays)`, at most `size` queries at a time, recomputed in the backward pass.

    `axes` holds each array's query axis. The result's is the first array's.
    """
    queries, axis = arrays[0].shape[axes[0]], axes[0]
    f = jax.checkpoint(f)
    if not tracing.may_loop(queries) or queries <= size:
        return f(*arrays)
    steps = -(-queries // int(size))
    length = -(-queries // steps)

    def split(x: jax.Array, at: int) -> jax.Array:
        # Padded with its first queries, since made-up ones might read a non-finite pixel.
        if missing := steps * length - queries:
            x = jnp.concatenate([x, jax.lax.slice_in_dim(x, 0, missing, axis=at)], at)
        return jnp.moveaxis(x.reshape(*x.shape[:at], steps, length, *x.shape[at + 1 :]), at, 0)

    y = jax.lax.map(lambda xs: f(*xs), [split(x, at) for x, at in zip(arrays, axes, strict=True)])
    y = jnp.moveaxis(y, 0, axis)
    y = y.reshape(*y.shape[:axis], steps * length, *y.shape[axis + 2 :])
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

    def some_heads(heads_data: jax.Array, *arrays: jax.Array, size: float) -> jax.Array:
        wide = heads_data.astype(wide_dtype(data.dtype))
        return map_queries(functools.partial(f, wide), [*arrays, *by_query], axes, size)

    total = queries * samples * heads * channels
    # Where most rows are never read, taking the heads apart would cost more than the samples.
    if not tracing.may_loop(total, rows) or total <= max(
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
