"""QuadTree attention's two ops, and geometric kernel attention."""

import functools
from typing import Any

import jax
import numpy as np

import jaxdeform as jd
from benchmarks import jax_peers
from benchmarks.workload import Contender, Workload, from_torch, installed, normal

_NODES, _KEYS, _SELECTED, _HEADS, _CHANNELS = (30, 40), (60, 80), 16, 8, 32


def _candidates(local: bool) -> np.ndarray:
    """The children of 16 parents for each node and head: near the node, or anywhere."""
    rng, shape = np.random.default_rng(0), (2, np.prod(_NODES), _SELECTED, 1, _HEADS)
    centers = np.indices(_NODES).reshape(2, -1, 1, 1, 1)
    y, x = (
        np.rint(center + rng.normal(0, 2, shape)).clip(0, side - 1)
        if local
        else rng.integers(0, side, shape)
        for center, side in zip(centers, _NODES, strict=True)
    )
    children = 2 * y * _KEYS[1] + 2 * x + np.array([0, 1, _KEYS[1], _KEYS[1] + 1])[:, None]
    return children.reshape(2, -1, 4 * _SELECTED, _HEADS).astype(np.int32)


def _embedding_bag(
    rows: np.ndarray, positions: tuple[int, int], orders: Any, result_order: Any, workload: Workload
) -> Contender | None:
    """PyTorch's `embedding_bag`, given a head-major table and flat indices `[B, H, bags, K]`."""
    if not installed("torch"):
        return None
    import torch

    batch, keys, heads, channels = workload.operands[positions[0]].shape
    flat = rows.reshape(batch * heads, -1) + keys * np.arange(batch * heads)[:, None]
    indices = torch.tensor(flat.reshape(-1, rows.shape[-1]))
    indices = indices.cuda() if jax.default_backend() == "gpu" else indices

    def gather(*operands: Any) -> Any:
        table, weights = (operands[i] for i in positions)
        return torch.nn.functional.embedding_bag(
            indices,
            table.view(-1, channels),
            mode="sum",
            per_sample_weights=weights.view(indices.shape),
        )

    return from_torch(gather, workload, orders, result_order)


def _torch_score(workload: Workload) -> Contender | None:
    if not installed("torch"):
        return None
    import torch

    def score(query: Any, key: Any, index: Any) -> Any:
        first = key.shape[2] * torch.arange(len(key) * _HEADS, device=key.device)
        rows = index + first.view(-1, _HEADS, 1, 1)
        return query @ torch.nn.functional.embedding(rows, key.view(-1, _CHANNELS)).mT

    orders = ((0, 3, 1, 2, 4), (0, 2, 1, 3), (0, 3, 1, 2))
    return from_torch(score, workload, orders, (0, 4, 1, 2, 3))


def quadtree_score(dtype: Any, local: bool) -> Workload:
    index = _candidates(local)
    query = normal(2, index.shape[1], 4, _HEADS, _CHANNELS).astype(dtype)
    key = normal(2, _KEYS[0] * _KEYS[1], _HEADS, _CHANNELS).astype(dtype)
    peers = jax_peers.heads_both_ways(lambda q, k, i: q @ k[i].mT, (2, 1, 2), 3)
    peers["torch"] = _torch_score
    return Workload(jd.quadtree_score, (query, key, index), 4 * index.size * _CHANNELS, peers)


def quadtree_aggregate(dtype: Any, local: bool) -> Workload:
    index = _candidates(local)
    score = normal(2, index.shape[1], 4, *index.shape[2:]).astype(dtype)
    value = normal(2, _KEYS[0] * _KEYS[1], _HEADS, _CHANNELS).astype(dtype)
    rows = np.moveaxis(np.broadcast_to(index[:, :, None], score.shape), -1, 1)
    orders = ((0, 4, 1, 2, 3), (0, 2, 1, 3), None)
    peers = jax_peers.heads_both_ways(lambda s, v, i: s @ v[i], (3, 1, 2), 2)
    peers["torch embedding_bag"] = functools.partial(
        _embedding_bag, rows, (1, 0), orders, (0, 3, 1, 2, 4)
    )
    return Workload(jd.quadtree_aggregate, (score, value, index), score.size * _CHANNELS, peers)


def geometric(dtype: Any, local: bool) -> Workload:
    """MapTR's six cameras. Local references sweep the map in order; uniform ones are random."""
    (height, width), shape = (15, 25), (6, 7150, 4)
    references = np.random.default_rng(0).random((*shape, 2), np.float32)
    if local:
        sweep = np.indices((65, 110)).reshape(2, -1).T[:, None, ::-1] / (110, 65)
        references = (sweep + 2 * normal(*shape, 2) / (width, height)).astype(np.float32)
    locations = np.asarray(jd.kernel_window(references, [(height, width)], (3, 5)))
    value, weights = normal(6, height * width, 4, 64), normal(*locations.shape[:-1])

    def rows_of(xy: Any) -> Any:
        return xy[..., 0, :, 1].clip(0, height - 1) * width + xy[..., 0, :, 0].clip(0, width - 1)

    peers = jax_peers.heads_both_ways(lambda v, xy, w: (w @ v[rows_of(xy)])[:, 0], (1, 1, 1), 1)
    orders = ((0, 2, 1, 3), None, (0, 2, 1, 3, 4))
    rows = rows_of(locations).swapaxes(1, 2)
    peers["torch embedding_bag"] = functools.partial(
        _embedding_bag, rows, (0, 2), orders, orders[0]
    )
    return Workload(
        lambda v, *rest, **options: jd.geometric_kernel_attention(
            v, [(height, width)], *rest, **options
        ),
        (value.astype(dtype), locations, weights.astype(dtype)),
        weights.size * 64,
        peers,
    )
