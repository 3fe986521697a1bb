"""Deformable attention at the sizes of Deformable DETR on an 800 x 1333 image."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import jaxdeform as jd
from benchmarks import jax_peers, measure
from benchmarks.workload import Contender, Workload, from_torch, installed, normal, off_the_kinks

Levels = Sequence[tuple[int, int]]
LEVELS = ((100, 167), (50, 84), (25, 42), (13, 21))


def _head(levels: Levels, value: jax.Array, locations: jax.Array, weights: jax.Array) -> Any:
    total: Any = 0
    start = 0
    for level, (height, width) in enumerate(levels):
        image = value[start : start + height * width].reshape(height, width, -1)
        y, x = locations[:, level, :, 1] * height - 0.5, locations[:, level, :, 0] * width - 0.5
        total += jax_peers.interpolate(image, y, x, weights[:, level]).sum(1)
        start += height * width
    return total


def _transformers(levels: Levels, workload: Workload) -> Contender | None:
    if not installed("torch", "transformers"):
        return None
    from transformers.models.deformable_detr import modeling_deformable_detr as model

    op = model.MultiScaleDeformableAttention()
    return from_torch(lambda v, xy, w: op(v, None, levels, None, xy, w, 64), workload)


def _deformops(levels: Levels, backend: str, workload: Workload) -> Contender | None:
    if not measure.on_gpu() or not installed("torch", "deformops"):
        return None
    import torch
    from deformops.registry import Backend, msda

    shapes = torch.tensor(levels, device="cuda")
    starts = shapes.prod(1).cumsum(0) - shapes.prod(1)
    options = {"method": "linear", "backend": Backend[backend]}
    return from_torch(lambda v, xy, w: msda(v, shapes, starts, xy, w, **options), workload)


def attention(
    dtype: Any,
    local: bool,
    *,
    batch: int = 2,
    queries: int | None = None,
    heads: int = 8,
    channels: int = 32,
    levels: Levels = LEVELS,
) -> Workload:
    """With no number of `queries`, each key is one. Local samples scatter about their query."""
    rng, sides = np.random.default_rng(0), np.array(levels)[:, None, ::-1]
    grids = [(np.indices(shape).reshape(2, -1).T[:, ::-1] + 0.5) / shape[::-1] for shape in levels]
    centers = np.concatenate(grids)
    keys = len(centers)
    if queries is not None:
        centers = rng.random((batch, queries, 2))
    shape = (batch, queries or keys, heads, len(levels), 4, 2)
    if local:
        pixels = centers[..., None, None, None, :] * sides - 0.5 + 2 * normal(*shape)
    else:
        pixels = rng.random(shape, np.float32) * sides - 0.5
    weights = rng.random(shape[:-1], np.float32)
    operands = (
        normal(batch, keys, heads, channels).astype(dtype),
        ((off_the_kinks(pixels) + 0.5) / sides).astype(np.float32),
        (weights / weights.sum((-2, -1), keepdims=True)).astype(dtype),
    )
    return Workload(
        lambda value, *rest, **options: jd.deform_attention(value, levels, *rest, **options),
        operands,
        4 * weights.size * channels,
        {
            **jax_peers.heads_both_ways(functools.partial(_head, levels), (1, 1, 1), 1),
            "transformers": functools.partial(_transformers, levels),
            "deformops Triton": functools.partial(_deformops, levels, "TRITON"),
            "deformops CUDA": functools.partial(_deformops, levels, "CUDA"),
        },
    )
