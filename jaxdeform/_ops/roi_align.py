"""RoIAlign and deformable RoI pooling: each bin is a query, which averages a grid of samples."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdeform._core import sharding, tracing
from jaxdeform._core.apply import apply
from jaxdeform._core.checks import Checks, Pair, Sizes
from jaxdeform._core.naming import name_result
from jaxdeform._core.op import wide_dtype
from jaxdeform._core.settings import Implementation, Settings
from jaxdeform._ops.box_pool import BoxPool
from jaxdeform._sampling import pixels
from jaxdeform._sampling.bin_samples import BINS, SamplePool
from jaxdeform._sampling.boxes import Bins, extents_of, grid_of_samples, times


def roi_align(
    x: ArrayLike,
    boxes: ArrayLike,
    output_size: int | Pair,
    *,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 2,
    aligned: bool = True,
    max_sampling_ratio: int | None = None,
    offsets: ArrayLike | None = None,
    gamma: float = 0.1,
    implementation: Implementation = None,
    deterministic_grad: bool = False,
) -> jax.Array:
    """Cuts each box into bins, and averages a grid of bilinear samples in each, like torchvision.

    A sample up to one pixel outside the outer pixels' centres reads the border, and any other
    outside sample is zero. Boxes and offsets have gradients too.

    Args:
      x: `[..., Y, X, C]`.
      boxes: `[..., R, 4]` as (x1, y1, x2, y2). Multiplying by `spatial_scale` gives `x`'s pixels.
      output_size: the bins of a box: one number, or (rows, columns).
      spatial_scale: 1/16 for a map at stride 16.
      sampling_ratio: the samples along each side of a bin. With 0, it is `ceil(bin size)`.
      aligned: whether pixel `i` spans `[i, i + 1]`. If not, it is centred on `i`, and a box is at
        least one pixel wide and high.
      max_sampling_ratio: an optional cap for `sampling_ratio=0`.
      offsets: `[..., R, rows, columns, 2]` as (dy, dx), for mmcv's deformable RoI pooling: each bin
        moves by `gamma * offset * box size`.
      gamma: scales the offsets.
      implementation: `"native"`, `"xla"` for plain JAX, or `None` for native where it is loaded.
      deterministic_grad: whether gradients on a GPU have the same bits on every run.

    Returns:
      `[..., R, rows, columns, C]`, in `x`'s dtype.
    """
    check = Checks("roi_align")
    settings = Settings.resolve(check, implementation, deterministic_grad)
    ratio = check.count("sampling_ratio", sampling_ratio, 0)
    bins = Bins.checked(check, output_size, ratio, max_sampling_ratio)
    check.choice("aligned", aligned, (False, True))
    scale, gamma = check.finite("spatial_scale", spatial_scale), check.finite("gamma", gamma)
    data, corners = check.data("x", x), check.floats("boxes", boxes)
    sizes: Sizes = {"rows": bins.shape[0], "columns": bins.shape[1]}
    check.shape("x", data, "... Y X C", sizes)
    check.shape("boxes", corners, "... R 4", sizes)
    if offsets is not None:
        offsets = check.floats("offsets", offsets)
        check.shape("offsets", offsets, f"... {BINS} 2", sizes)
    pixels.check_image(check, "x", data.shape[-3:-1])
    check.warn_if_coarse("boxes", corners)
    run = tracing.jit(_roi_align, "roi_align", statics=5)
    return run(settings, bins, scale, bool(aligned), gamma, data, corners, offsets)


def _roi_align(
    settings: Settings,
    bins: Bins,
    scale: float,
    aligned: bool,
    gamma: float,
    *arrays: jax.Array | None,
) -> jax.Array:
    # The backward pass places the samples again, and `jit` keeps the constants inside. So only the
    # inputs are saved.
    @jax.checkpoint
    @jax.jit
    def pool(x: jax.Array, boxes: jax.Array, offsets: jax.Array | None) -> jax.Array:
        image, given = x.shape[-3:-1], [boxes] if offsets is None else [boxes, offsets]
        dtype = wide_dtype(x.dtype, *(y.dtype for y in given))
        boxes, *moves = (y.astype(dtype) for y in sharding.shard_alike(given, boxes.ndim - 1))
        extents = extents_of(boxes, scale, aligned)
        if not bins.ratio and not moves:
            return apply(BoxPool.channels_last(bins, by_bin=False), settings, x, extents)
        extents = extents[..., None, None, :]
        if moves:
            shifts = times(gamma * moves[0], extents[..., 2:])
            extents += jnp.concatenate([shifts, jnp.zeros_like(shifts)], -1)
        if not bins.ratio:
            op = BoxPool.channels_last(bins, by_bin=True)
            return apply(op, settings, x, bins.as_boxes(extents))
        samples = grid_of_samples(bins.spacing(image, extents), bins.ratio)
        return apply(SamplePool.of(image, "linear"), settings, x, *samples)

    return name_result(pool(*arrays), SamplePool.name)
