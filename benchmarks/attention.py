"""Deformable attention at the sizes of Deformable DETR on an 800 x 1333 image."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import jaxdeform as jd
from benchmarks import jax_peers, measure
from benchmarks.workload import (
    Contender,
    Workload,
    from_jax,
    from_torch,
    installed,
    normal,
    off_the_kinks,
)

Levels = Sequence[tuple[int, ...]]
LEVELS = ((100, 167), (50, 84), (25, 42), (13, 21))
RT_DETR_LEVELS = ((80, 80), (40, 40), (20, 20))  # On a 640 x 640 image.
SEQUENCES = ((8192,), (4096,), (2048,), (1024,))
VOLUMES = ((16, 32, 40), (8, 16, 20), (4, 8, 10))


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


def _table(levels: Levels) -> tuple[Any, Any]:
    import torch

    shapes = torch.tensor(levels, device="cuda" if measure.on_gpu() else "cpu")
    return shapes, shapes.prod(1).cumsum(0) - shapes.prod(1)


def _torch_ms_deform_attn(levels: Levels, workload: Workload) -> Contender | None:
    if not installed("torch", "torch_ms_deform_attn"):
        return None
    from torch_ms_deform_attn import ms_deform_attn

    table = _table(levels)
    return from_torch(lambda v, xy, w: ms_deform_attn(v, *table, xy, w), workload)


def _deformops(
    levels: Levels, backend: str, workload: Workload, **options: Any
) -> Contender | None:
    """It takes 16-bit operands as they are. `fp32acc=False` also sums their gradient in 16 bits."""
    if not measure.on_gpu() or not installed("torch", "deformops"):
        return None
    from deformops.registry import Backend, msda

    table, options = _table(levels), {**options, "method": "linear", "backend": Backend[backend]}
    return from_torch(lambda v, xy, w: msda(v, *table, xy, w, **options), workload, widen=False)


def _peers(levels: Levels) -> jax_peers.Peers:
    return {
        **jax_peers.heads_both_ways(functools.partial(_head, levels), (1, 1, 1), 1),
        "transformers": functools.partial(_transformers, levels),
        "torch-ms-deform-attn": functools.partial(_torch_ms_deform_attn, levels),
        "deformops Triton": functools.partial(_deformops, levels, "TRITON", fp32acc=True),
        "deformops Triton, fp32acc=False": functools.partial(
            _deformops, levels, "TRITON", fp32acc=False
        ),
        "deformops CUDA": functools.partial(_deformops, levels, "CUDA"),
    }


def _grid_sample(levels: Levels, workload: Workload) -> Contender | None:
    """transformers' method, for volumes."""
    if not installed("torch"):
        return None
    import torch

    def attend(value: Any, locations: Any, weights: Any) -> Any:
        volumes = value.flatten(0, 1).split([math.prod(sides) for sides in levels], -1)
        total = 0
        for level, (volume, sides) in enumerate(zip(volumes, levels, strict=True)):
            grid = 2 * locations[:, :, level].flatten(0, 1)[:, None] - 1
            samples = torch.nn.functional.grid_sample(
                volume.unflatten(-1, sides), grid, align_corners=False
            )
            total += (samples[:, :, 0] * weights[:, :, level].flatten(0, 1)[:, None]).sum(-1)
        return total

    orders = (0, 2, 3, 1), (0, 2, 3, 1, 4, 5), (0, 2, 3, 1, 4)
    return from_torch(attend, workload, orders, orders[0])


def attention(
    dtype: Any,
    local: bool,
    *,
    batch: int = 2,
    queries: int | None = None,
    heads: int = 8,
    channels: int = 32,
    levels: Levels = LEVELS,
    traced: bool = False,
) -> Workload:
    """With no number of `queries`, each key is one. Local samples scatter about their query.

    With `traced`, the levels' shapes are an array on the device, as ported code passes them.
    """
    rng, sides = np.random.default_rng(0), np.array(levels)[:, None, ::-1]
    rank = len(levels[0])
    grids = [
        (np.indices(shape).reshape(rank, -1).T[:, ::-1] + 0.5) / shape[::-1] for shape in levels
    ]
    centers = np.concatenate(grids)
    keys = len(centers)
    if queries is not None:
        centers = rng.random((batch, queries, rank))
    shape = (batch, queries or keys, heads, len(levels), 4, rank)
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

    def op(value: jax.Array, *rest: jax.Array, **options: Any) -> jax.Array:
        shapes = jax.lax.optimization_barrier(np.array(levels, np.int32)) if traced else levels
        return jd.deform_attention(value, shapes, *rest, **options)

    peers = _peers(levels) if rank == 2 else {}
    if rank == 3:
        peers = {"torch grid_sample": functools.partial(_grid_sample, levels)}
    return Workload(op, operands, 2**rank * weights.size * channels, peers)


def fused(
    dtype: Any, local: bool, *, batch: int = 2, queries: int | None = None, levels: Levels = LEVELS
) -> Workload:
    """The samples of `attention`, as offsets from each query's reference point on every level."""
    value, locations, weights = attention(
        dtype, local, batch=batch, queries=queries, levels=levels
    ).operands
    sides = np.array(levels, np.float32)[:, None, ::-1]
    # Pixel centres, and offsets that no dtype rounds onto a kink.
    references = (np.round(locations.mean((2, 4)) * sides[:, 0]) + 0.5) / sides[:, 0]
    offsets = np.floor(8 * (locations - references[:, :, None, :, None]) * sides) / 8 + 1 / 16

    def unfused(value: Any, references: Any, offsets: Any, logits: Any) -> jax.Array:
        by_head = logits.reshape(*logits.shape[:-2], -1).astype(np.float32)
        weights = jax.nn.softmax(by_head).reshape(logits.shape)
        locations = jd.pyramid.sampling_locations(references, offsets, levels)
        return jd.deform_attention(value, levels, locations, weights, implementation="native")

    return Workload(
        lambda value, *rest, **options: jd.fused_deform_attention(value, levels, *rest, **options),
        (value, references, offsets.astype(dtype), normal(*weights.shape).astype(dtype)),
        4 * weights.size * value.shape[-1],
        {"unfused": functools.partial(from_jax, unfused)},
    )
