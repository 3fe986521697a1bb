"""Optical flow: RAFT's correlation lookup, and forward warping."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates

import jaxdeform as jd
from benchmarks import sample
from benchmarks.workload import (
    Contender,
    Workload,
    from_jax,
    from_torch,
    installed,
    normal,
    off_the_kinks,
)


def _all_pairs(query: jax.Array, x: jax.Array, coordinates: jax.Array) -> jax.Array:
    """RAFT's way: correlate each query with every pixel, and then sample that volume."""
    volume = jnp.einsum("bijc,byxc->bijyx", query, x, preferred_element_type=jnp.float32)
    look_up = jax.vmap(lambda image, points: map_coordinates(image, list(points.T), order=1))
    images, points = (
        volume.reshape(-1, *x.shape[1:3]),
        coordinates.reshape(-1, *coordinates.shape[3:]),
    )
    return look_up(images, points).reshape(coordinates.shape[:-1])


def _torch_all_pairs(workload: Workload) -> Contender | None:
    if not installed("torch"):
        return None
    import torch

    def correlate(query: Any, x: Any, coordinates: Any) -> Any:
        volume = (query.flatten(1, 2) @ x.flatten(1, 2).mT).reshape(-1, 1, *x.shape[1:3])
        grid = ((2 * coordinates + 1) / coordinates.new_tensor(x.shape[1:3]) - 1).flip(-1)
        grid = grid.reshape(len(volume), 1, -1, 2)
        return torch.nn.functional.grid_sample(volume, grid, align_corners=False)

    return from_torch(correlate, workload)


def local_correlation(
    dtype: Any, local: bool, *, shape: tuple[int, ...] = (1, 68, 120, 256), radius: int = 4
) -> Workload:
    """A square window round each pixel's match. `local` matches follow a smooth flow."""
    sides = shape[1:-1]
    centers = np.moveaxis(np.indices(sides), 0, -1) + np.zeros((*shape[:-1], 2))
    if local:
        centers += 5 * np.sin(2 * np.pi * centers[..., ::-1] / sides[::-1])
    else:
        centers = np.random.default_rng(0).random(centers.shape) * sides - 0.5
    window = np.indices((2 * radius + 1,) * 2, np.float32).reshape(2, -1).T - radius
    coordinates = off_the_kinks(centers)[..., None, :] + window
    query, x = normal(2, *shape).astype(dtype)
    peers: dict[str, Any] = {
        "all pairs in JAX": functools.partial(from_jax, _all_pairs),
        "all pairs in torch": _torch_all_pairs,
    }
    return Workload(jd.local_correlation, (query, x, coordinates), 4 * len(window) * x.size, peers)


def splat(dtype: Any, local: bool, *, shape: tuple[int, ...]) -> Workload:
    warp = sample.sample(dtype, local, shape=shape)
    op = functools.partial(jd.splat, shape=shape[:-1])
    return Workload(op, warp.operands, 2 ** len(shape[1:-1]) * math.prod(shape), {})
