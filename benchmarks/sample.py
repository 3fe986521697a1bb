"""Warping an image or a volume: a point for each pixel, linear, with zeros outside."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates

import jaxdeform as jd
from benchmarks.workload import (
    Contender,
    Workload,
    from_jax,
    from_torch,
    installed,
    normal,
    off_the_kinks,
)


def _map_coordinates(x: jax.Array, coordinates: jax.Array) -> jax.Array:
    def channel(image: jax.Array, points: jax.Array) -> jax.Array:
        return map_coordinates(image.astype(jnp.float32), jnp.unstack(points, axis=-1), order=1)

    return jax.vmap(jax.vmap(channel, (-1, None), -1))(x, coordinates)


def _grid_sample(channels_last: bool, workload: Workload) -> Contender | None:
    """PyTorch's `grid_sample`, given a precomputed grid and an image in either memory format."""
    if not installed("torch"):
        return None
    import torch

    x, coordinates = workload.operands
    sides = np.array(x.shape[1:-1], np.float32)
    grid = ((2 * coordinates + 1) / sides - 1)[..., ::-1]
    order = (0, x.ndim - 1, *range(1, x.ndim - 1))

    def warp(image: Any, grid: Any) -> Any:
        image = image.movedim(-1, 1) if channels_last else image
        return torch.nn.functional.grid_sample(image, grid, align_corners=False)

    on_grid = Workload(lambda x, _: x, (x, grid), 0, {})
    peer = from_torch(warp, on_grid, (None if channels_last else order, None), order)

    def to_numpy(results: Any) -> list[np.ndarray]:
        result, *gradients = peer.to_numpy(results)
        return [result, *gradients[:1], *(g[..., ::-1] * 2 / sides for g in gradients[1:])]

    return Contender(peer.forward, peer.both, to_numpy)


def sample(dtype: Any, local: bool, *, shape: tuple[int, ...]) -> Workload:
    sides = shape[1:-1]
    points = (*shape[:-1], len(sides))
    if local:
        coordinates = np.moveaxis(np.indices(sides), 0, -1) + 2 * normal(*points)
    else:
        coordinates = np.random.default_rng(0).random(points) * sides - 0.5
    x = normal(*shape).astype(dtype)
    peers: dict[str, Any] = {
        "map_coordinates": functools.partial(from_jax, _map_coordinates),
        "torch grid_sample": functools.partial(_grid_sample, False),
        "torch grid_sample, channels last": functools.partial(_grid_sample, True),
    }
    return Workload(jd.sample, (x, off_the_kinks(coordinates)), 2 ** len(sides) * x.size, peers)
