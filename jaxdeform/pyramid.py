"""Framework-independent helpers that every DETR needs around `deform_attention`.

Levels have `n` spatial axes: 1 for sequences, 2 for images and 3 for volumes. Their sides are given
in axis order, and normalised coordinates in the reverse order, (x, y, z).
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdeform._core.checks import Checks, is_static
from jaxdeform._core.op import Shape, wide_dtype
from jaxdeform._sampling.geometry import IMAGE_AXES, divide, with_rank
from jaxdeform._sampling.level_table import Shapes, Starts, is_traced, read_shapes, read_table
from jaxdeform._sampling.references import check_references

__all__ = ["flatten", "reference_points", "sampling_locations", "unflatten", "valid_ratios"]


def _read_levels(
    check: Checks, name: str, levels: Any, spatial_axes: int, feature_axes: int
) -> list[Any]:
    if not isinstance(levels, Sequence) or not levels:
        check.fail(name, "be a non-empty list of levels", type(levels).__name__)
    image = IMAGE_AXES[check.spatial_axes(spatial_axes)]
    layout = " ".join(["...", image, *(f"C{i or ''}" for i in range(feature_axes))])
    sizes: dict[str, Any] = {}
    arrays = [check.array(f"{name}[{i}]", x, [np.generic], "a dtype") for i, x in enumerate(levels)]
    for i, x in enumerate(arrays):
        check.shape(f"{name}[{i}]", x, layout, sizes)
        for axis in image.split():
            del sizes[axis]
    return arrays


def _as_lists(table: object) -> list[Any]:
    """Converts an untraced table to nested lists of Python integers or symbolic sizes."""
    return np.array(jax.device_get(table), object).tolist()


def flatten(
    levels: Sequence[ArrayLike], *, feature_axes: int = 1, spatial_axes: int = 2
) -> tuple[jax.Array, tuple[Shape, ...]]:
    """Concatenates a pyramid's levels, each row-major.

    Args:
      levels: one `[..., Y_l, X_l, C]` for each level.
      feature_axes: how many axes follow `Y, X`: 0 for masks, 2 for heads and channels.
      spatial_axes: `n`, the number of spatial axes in place of `Y, X`.

    Returns:
      `[..., S, C]`, and the static `spatial_shapes`.
    """
    check = Checks("pyramid.flatten")
    feature_axes = check.count("feature_axes", feature_axes, 0)
    arrays = _read_levels(check, "levels", levels, spatial_axes, feature_axes)
    end = arrays[0].ndim - feature_axes
    first = end - spatial_axes
    dtype = jnp.result_type(*arrays)
    flat = [jax.lax.collapse(x.astype(dtype), first, end) for x in arrays]
    # With symbolic lengths, the `jnp.concatenate` of jax2onnx 0.17.1 mistakes the first level's
    # length for the total. That of 0.20 does not.
    return jax.lax.concatenate(flat, first), tuple(x.shape[first:end] for x in arrays)


def unflatten(
    x: ArrayLike, spatial_shapes: Shapes, *, level_start_index: Starts = None, feature_axes: int = 1
) -> list[jax.Array]:
    """The inverse of `flatten`: `[..., S, C]` as one `[..., Y_l, X_l, C]` for each level.

    The tables determine the results' shapes, so they cannot be traced.
    """
    check = Checks("pyramid.unflatten")
    flat = jnp.asarray(check.array("x", x, [np.generic], "a dtype"))
    axis = flat.ndim - check.count("feature_axes", feature_axes, 0) - 1
    if axis < 0:
        check.fail("x", f"have an axis of keys and {feature_axes} more", flat.shape)
    read_table(check, spatial_shapes, level_start_index, {"S": flat.shape[axis]})
    if is_traced((spatial_shapes, level_start_index)):
        check.fail("spatial_shapes", "be static, as must level_start_index", "a traced table")
    shapes = _as_lists(spatial_shapes)
    starts = (
        itertools.accumulate(map(math.prod, shapes), initial=0)
        if level_start_index is None
        else _as_lists(level_start_index)
    )
    return [
        jax.lax.slice_in_dim(flat, start, start + math.prod(sides), axis=axis).reshape(
            *flat.shape[:axis], *sides, *flat.shape[axis + 1 :]
        )
        for sides, start in zip(shapes, starts, strict=False)
    ]


def valid_ratios(masks: Sequence[ArrayLike], *, spatial_axes: int = 2) -> jax.Array:
    """The fraction of each level that the image fills, when padded at the right and the bottom.

    Args:
      masks: one boolean `[..., Y_l, X_l]` for each level, `True` on the image. Mask2Former's,
        mmdetection's and the original Deformable DETR's masks are `True` on the padding.
      spatial_axes: `n`, the number of spatial axes in place of `Y, X`.

    Returns:
      float32 `[..., L, n]` as (x, y).
    """
    check = Checks("pyramid.valid_ratios")
    ratios = []
    for i, level in enumerate(_read_levels(check, "masks", masks, spatial_axes, 0)):
        mask = jnp.asarray(check.booleans(f"masks[{i}]", level))
        axes = range(-1, -spatial_axes - 1, -1)
        filled = [mask.any([other for other in axes if other != axis]) for axis in axes]
        ratios.append(jnp.stack([along.mean(-1, np.float32) for along in filled], -1))
    return jnp.stack(ratios, -2)


def reference_points(
    spatial_shapes: Shapes,
    valid_ratios: ArrayLike | None = None,
    *,
    level_start_index: Starts = None,
    num_keys: int | None = None,
) -> jax.Array:
    """An encoder's reference points: each key's centre, as seen on every level.

        reference[s, l] = centre of s / valid_ratios[level of s] * valid_ratios[l]

    Args:
      spatial_shapes: `[L, n]`, each level's sides. It may be traced.
      valid_ratios: `[..., L, n]` as (x, y), for a padded batch.
      level_start_index: `[L]`, each level's first key; by default the running sum of the areas.
      num_keys: `S`, by default the sum of the areas. A traced table needs it.

    Returns:
      `[..., S, L, n]` as (x, y), in float32 or wider. Keys that no level covers get zeros.
    """
    check = Checks("pyramid.reference_points")
    sizes: dict[str, Any] = {}
    shapes = read_shapes(check, spatial_shapes, sizes)
    if num_keys is None:
        if is_traced(spatial_shapes):
            check.fail("num_keys", "be given with traced spatial_shapes", None)
        num_keys = sum(map(math.prod, _as_lists(spatial_shapes)))
    sizes["S"] = check.count("num_keys", num_keys, 0) if is_static(num_keys) else num_keys
    table, valid = read_table(check, shapes, level_start_index, sizes)
    if valid_ratios is None:
        valid_ratios = jnp.ones((sizes["L"], sizes["n"]), np.float32)
    ratios = check.floats("valid_ratios", valid_ratios)
    check.shape("valid_ratios", ratios, "... L n", sizes)
    check.warn_if_coarse("valid_ratios", ratios)
    dtype = jax.dtypes.canonicalize_dtype(wide_dtype(ratios.dtype))
    scales = jnp.asarray(ratios, dtype)[..., None, :, :]
    divisors = jnp.where(scales == 0, 1, scales)  # A padding example may be fully masked.

    # Compute each key's pixel on every level, [S, L]. `on_level` picks the level that contains it.
    sides, start = jnp.asarray(table[:, :-1])[:, ::-1], table[None, :, -1]
    # Use iota, because the `arange` of jax2onnx 0.20 does not accept a symbolic size.
    key = jax.lax.iota(np.int32, sizes["S"])[:, None]
    rest, pixel = jnp.maximum(key - start, 0), []
    for side in sides.T:
        rest, along = divide(rest, side[None])
        pixel.append(along)
    on_level = (key >= start) & (rest == 0)
    centers = (jnp.stack(pixel, -1).astype(dtype) + 0.5) / sides[None].astype(dtype)
    centers, on_level = (with_rank(x, scales.ndim) for x in (centers, on_level[..., None]))
    centers = jnp.where(on_level, centers / divisors, 0).sum(-2, keepdims=True)
    return jnp.where(valid, centers * scales, jnp.nan)


def sampling_locations(
    reference_points: ArrayLike,
    offsets: ArrayLike,
    spatial_shapes: Shapes,
    *,
    points_per_level: Sequence[int] | None = None,
) -> jax.Array:
    """The locations for `deform_attention`, from offsets around points or inside boxes.

        point:  reference + offset / (width_l, height_l, ...)
        box:    centre + offset * size / (2 * P_l)

    Args:
      reference_points: normalised points `[..., Q, L or 1, n]` as (x, y), or boxes
        `[..., Q, L or 1, 2 n]` as (cx, cy, w, h). If all examples share them, the batch axes may be
        left out or have size 1.
      offsets: `[..., Q, H, L, P, n]` as (x, y).
      spatial_shapes: `[L, n]`, each level's sides. It may be traced.
      points_per_level: the number of points on each level. The axes `L, P` of the offsets and the
        result are then replaced by one axis, whose size is the total.

    Returns:
      An array of the offsets' shape, in float32 or wider.
    """
    check = Checks("pyramid.sampling_locations")
    sizes: dict[str, Any] = {}
    shapes = read_shapes(check, spatial_shapes, sizes)
    rank = sizes["n"]
    steps = jnp.asarray(check.floats("offsets", offsets))
    if points_per_level is None:
        check.shape("offsets", steps, "... Q H L P n", sizes)
        counts = np.full(sizes["L"], sizes["P"])
    else:
        counts = np.array(check.counts("points_per_level", points_per_level, sizes["L"], 0))
        sizes["sum(points_per_level)"] = int(counts.sum())
        check.shape("offsets", steps, "... Q H sum(points_per_level) n", sizes)
    references = check_references(check, reference_points, sizes)

    def by_sample(x: Any) -> Any:
        """Expands `[..., L or 1, n]` so that it broadcasts against the offsets."""
        if points_per_level is None:
            x = x[..., None, :]
        elif x.shape[-2] > 1:
            x = jnp.concatenate(
                [x[..., i : i + 1, :].repeat(n, -2) for i, n in enumerate(counts)], -2
            )
        return with_rank(x, steps.ndim)

    dtype = wide_dtype(jnp.promote_types(references.dtype, steps.dtype))
    references, steps = by_sample(references.astype(dtype)[..., None, :, :]), steps.astype(dtype)
    if references.shape[-1] == rank:
        return references + steps / by_sample(shapes[:, ::-1].astype(dtype))
    spans = references[..., rank:] / by_sample(2 * counts[:, None].astype(dtype))
    return references[..., :rank] + steps * spans
