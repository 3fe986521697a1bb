"""The ops in float64 NumPy, for one example, with their gradients worked out by hand.

Nothing here gathers: a sample is a dense product with a tent or a one-hot vector along each axis.
Each oracle returns the result, and a function from its cotangent to the operands' gradients.
A gradient that may be anything, because a coordinate is NaN, is NaN.
"""

import itertools

import numpy as np


def tent(position, size):
    """The weight of each pixel at each position, and its derivative from the right."""
    distance = np.nan_to_num(position, nan=-9.0, posinf=1e30, neginf=-1e30)[..., None] - np.arange(
        size
    )
    slope = ((distance >= -1) & (distance < 0)) * 1.0 - ((distance >= 0) & (distance < 1))
    return np.maximum(1 - np.abs(distance), 0), slope


def one_hot(position, size):
    clamped = np.clip(position, 0, size - 1)[..., None]
    return (clamped == np.arange(size)) * 1.0, np.zeros((*position.shape, size))


def sample(image, y, x, profile=tent):
    """`image[Y, X, H, D]` at positions `[Q, H, P]`, as `[Q, H, P, D]`."""
    (wy, dy), (wx, dx) = profile(y, image.shape[0]), profile(x, image.shape[1])
    poison = np.where(np.isnan(y) | np.isnan(x), np.nan, 0)

    def read(along_y, along_x):
        return np.einsum("qhpy,qhpx,yxhd->qhpd", along_y, along_x, image, optimize=True)

    def pull_back(g):
        return (
            np.einsum("qhpy,qhpx,qhpd->yxhd", wy, wx, g, optimize=True),
            (read(dy, wx) * g).sum(-1) + poison,
            (read(wy, dx) * g).sum(-1) + poison,
        )

    return read(wy, wx) + poison[..., None], pull_back


def attention(value, locations, weights, mask=None, *, shapes, starts, points, rule):
    """`rule` is "bilinear", "discrete" or "geometric"."""
    queries, (_, heads, channels) = len(locations), value.shape
    live = np.ones(queries, bool) if mask is None else mask
    xy = np.where(live[:, None, None, None], locations.reshape(queries, heads, sum(points), 2), 0)
    w = np.where(live[:, None, None], weights.reshape(xy.shape[:-1]), 0)
    result, levels = np.zeros((queries, heads, channels)), []
    for (height, width), start, end, count in zip(
        shapes, starts, np.cumsum(points), points, strict=True
    ):
        own, keys = slice(end - count, end), slice(start, start + height * width)
        y, x = xy[:, :, own, 1], xy[:, :, own, 0]
        y, x = {
            "bilinear": (y * height - 0.5, x * width - 0.5),
            "discrete": (np.trunc(y * height + 0.5), np.trunc(x * width + 0.5)),
            "geometric": (np.rint(y), np.rint(x)),
        }[rule]
        image = value[keys].reshape(height, width, heads, channels)
        samples, pull = sample(image, y, x, tent if rule == "bilinear" else one_hot)
        result += (samples * w[:, :, own, None]).sum(2)
        levels.append((own, keys, height, width, samples, pull))

    def pull_back(g):
        g = g * live[:, None, None]
        d_value, d_xy, d_w = np.zeros(value.shape), np.zeros(xy.shape), np.zeros(w.shape)
        for own, keys, height, width, samples, pull in levels:
            d_image, d_y, d_x = pull(g[:, :, None] * w[:, :, own, None])
            d_value[keys] = d_image.reshape(height * width, heads, channels)
            d_xy[:, :, own] = np.stack([d_x * width, d_y * height], -1)
            d_w[:, :, own] = (samples * g[:, :, None]).sum(-1)
        return d_value, d_xy.reshape(locations.shape), d_w.reshape(weights.shape), None

    return result * live[:, None, None], pull_back


def _columns(x, offsets, weights, strides, before, dilation, scale):
    """The weighted samples, as `[Yo, Xo, kh, kw, C]`."""
    rows, columns, groups, kh, kw, _ = offsets.shape
    u, v, _, i, j = np.indices(offsets.shape[:-1])
    position = []
    for axis, (pixel, tap, size) in enumerate(((u, i, kh), (v, j, kw))):
        middle = dilation[axis] * (size - 1) // 2
        moved = middle + scale * (tap * dilation[axis] - middle + offsets[..., axis])
        position.append(
            (pixel * strides[axis] - before[axis] + moved).reshape(rows * columns, groups, kh * kw)
        )
    channels = x.shape[-1] // groups
    samples, pull = sample(x.reshape(*x.shape[:2], groups, channels), *position)
    samples = samples.reshape(*weights.shape, channels)

    def pull_back(g):
        g = np.moveaxis(g.reshape(rows, columns, kh, kw, groups, channels), 4, 2)
        d_x, *d_yx = pull((g * weights[..., None]).reshape(*position[0].shape, channels))
        d_offsets = scale * np.stack(d_yx, -1).reshape(offsets.shape)
        return d_x.reshape(x.shape), d_offsets, (g * samples).sum(-1)

    weighted = np.moveaxis(samples * weights[..., None], 2, 4)
    return weighted.reshape(rows, columns, kh, kw, x.shape[-1]), pull_back


def deform_aggregate(x, offsets, weights, *, strides, before, dilation, scale):
    columns, pull = _columns(x, offsets, weights, strides, before, dilation, scale)
    return columns.sum((2, 3)), lambda g: pull(np.broadcast_to(g[:, :, None, None], columns.shape))


def deform_conv(x, kernel, offsets, modulation=None, *, strides, before, dilation, groups):
    weights = np.ones(offsets.shape[:-1]) if modulation is None else modulation
    columns, pull = _columns(x, offsets, weights, strides, before, dilation, 1)
    pairs = list(zip(np.split(columns, groups, -1), np.split(kernel, groups, -1), strict=True))

    def pull_back(g):
        parts = list(zip(pairs, np.split(g, groups, -1), strict=True))
        d_columns = np.concatenate([np.tensordot(own, k, (2, 3)) for (_, k), own in parts], -1)
        d_kernel = np.concatenate(
            [np.tensordot(c, own, ((0, 1), (0, 1))) for (c, _), own in parts], -1
        )
        d_x, d_offsets, d_modulation = pull(d_columns)
        return d_x, d_kernel, d_offsets, d_modulation

    return np.concatenate([np.tensordot(c, k, 3) for c, k in pairs], -1), pull_back


def prelu(x, slope, *, axis):
    """`axis` counts from the end."""
    spread = slope.reshape(slope.size, *[1] * (-axis - 1)) if slope.size != 1 else slope.reshape(())

    def pull_back(g):
        terms = np.where(x > 0, 0, x) * g
        others = tuple(i for i in range(x.ndim) if slope.size == 1 or i != x.ndim + axis)
        return np.where(x > 0, g, spread * g), terms.sum(others).reshape(slope.shape)

    return np.where(x > 0, x, spread * x), pull_back


def quadtree_score(query, key, index):
    hot = (index[..., None] == np.arange(len(key))) * 1.0
    selected = np.einsum("nkhs,shd->nkhd", hot, key)
    return np.einsum("nfhd,nkhd->nfkh", query, selected), lambda g: (
        np.einsum("nfkh,nkhd->nfhd", g, selected),
        np.einsum("nfkh,nfhd,nkhs->shd", g, query, hot, optimize=True),
        None,
    )


def quadtree_aggregate(score, value, index):
    index = np.broadcast_to(index if index.ndim == 4 else index[:, None], score.shape)
    hot = (index[..., None] == np.arange(len(value))) * 1.0
    matrix = np.einsum("nfkh,nfkhs->nfhs", score, hot)
    return np.einsum("nfhs,shd->nfhd", matrix, value), lambda g: (
        np.einsum("nfhd,nfkhs,shd->nfkh", g, hot, value, optimize=True),
        np.einsum("nfhs,nfhd->shd", matrix, g),
        None,
    )


def quadtree_attention(queries, keys, values, top_k, variant, level_weights):
    """A pixel at a time, following its ancestors down the tree. No gradient."""

    def softmax(z):
        return np.exp(z - z.max()) / np.exp(z - z.max()).sum()

    depth = len(queries) - 1
    result = np.zeros((*queries[-1].shape[:-1], values[-1].shape[-1]))
    for y, x, head in np.ndindex(result.shape[:-1]):
        candidates, parents_p = list(np.ndindex(keys[0].shape[:2])), None
        for level in range(depth + 1):
            query = queries[level][y >> depth - level, x >> depth - level, head]
            z = np.array([query @ keys[level][(*t, head)] for t in candidates]) / len(query) ** 0.5
            if variant == "A" and level:
                p = np.concatenate(
                    [own * softmax(z[4 * i : 4 * i + 4]) for i, own in enumerate(parents_p)]
                )
            else:
                p = softmax(z)
            selected = list(np.argsort(-p, kind="stable")[: top_k[level]]) if level < depth else []
            for slot, t in enumerate(candidates):
                if variant == "B" or slot not in selected:
                    weight = level_weights[level] if variant == "B" else 1
                    result[y, x, head] += weight * p[slot] * values[level][(*t, head)]
            parents_p = p[selected]
            candidates = [
                (2 * candidates[slot][0] + i, 2 * candidates[slot][1] + j)
                for slot, i, j in itertools.product(selected, (0, 1), (0, 1))
            ]
    return result
