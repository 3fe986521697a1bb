"""RoIAlign and deformable RoI pooling: each bin is a query, which averages a grid of samples."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdeform._core import sharding, tracing
from jaxdeform._core.apply import apply
from jaxdeform._core.checks import Checks, Pair, Sizes
from jaxdeform._core.naming import name_result
from jaxdeform._core.op import Buffers, Shape, wide_dtype
from jaxdeform._core.operands import Operand
from jaxdeform._core.settings import Implementation, Settings
from jaxdeform._core.sharding import Split
from jaxdeform._sampling import pixels, plain
from jaxdeform._sampling.calls import SamplingOp
from jaxdeform._sampling.geometry import Method, with_rank

_BINS = "R rows columns"
_OUTSIDE = -2  # A linear sample at this coordinate reads nothing.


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
      max_sampling_ratio: caps `sampling_ratio=0`, which needs it because shapes are static.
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
    bins = Bins.checked(check, output_size, spatial_scale, ratio, aligned, max_sampling_ratio)
    bins = bins._replace(gamma=check.finite("gamma", gamma))
    data, corners = check.data("x", x), check.floats("boxes", boxes)
    sizes: Sizes = {"rows": bins.shape[0], "columns": bins.shape[1]}
    check.shape("x", data, "... Y X C", sizes)
    check.shape("boxes", corners, "... R 4", sizes)
    if offsets is not None:
        offsets = check.floats("offsets", offsets)
        check.shape("offsets", offsets, f"... {_BINS} 2", sizes)
    pixels.check_image(check, "x", data.shape[-3:-1])
    check.warn_if_coarse("boxes", corners)
    return tracing.jit(_roi_align, "roi_align", statics=2)(settings, bins, data, corners, offsets)


def _roi_align(
    settings: Settings, bins: "Bins", x: jax.Array, boxes: jax.Array, offsets: jax.Array | None
) -> jax.Array:
    # The backward pass places the samples again, and `jit` keeps the constants inside. So only the
    # inputs are saved.
    @jax.checkpoint
    @jax.jit
    def pool(x: jax.Array, boxes: jax.Array, offsets: jax.Array | None) -> jax.Array:
        image, given = x.shape[-3:-1], [boxes] if offsets is None else [boxes, offsets]
        boxes, *moves = sharding.shard_alike(given, boxes.ndim - 1)
        samples = bins.samples(image, boxes.astype(wide_dtype(x.dtype)), *moves)
        return apply(RoiAlign.of(image, "linear"), settings, x, *samples)

    return name_result(pool(x, boxes, offsets), RoiAlign.name)


class Bins(NamedTuple):
    """How boxes are cut into bins. An adaptive bin uses only some of its `ratio` samples a side."""

    shape: Pair
    scale: float
    ratio: int
    is_adaptive: bool
    aligned: bool
    gamma: float = 0.0

    @classmethod
    def checked(
        cls, check: Checks, shape: Any, scale: Any, ratio: int, aligned: Any, cap: Any
    ) -> "Bins":
        check.choice("aligned", aligned, (False, True))
        if cap is not None:
            cap = check.count("max_sampling_ratio", cap)
        elif ratio == 0:
            expected = "be given unless sampling_ratio is positive, since shapes are static"
            check.fail("max_sampling_ratio", expected, None)
        shape, scale = check.pair("output_size", shape), check.finite("spatial_scale", scale)
        return cls(shape, scale, ratio or cap, ratio == 0, bool(aligned))

    def samples(
        self, image: Shape, boxes: jax.Array, offsets: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """The coordinates `[..., R, rows, columns, K, 2]` for zero padding, and their weights."""

        def constant(values: Any) -> jax.Array:
            return with_rank(jnp.asarray(values, boxes.dtype), boxes.ndim + 3)

        corners = boxes[..., None, None, None, :] * self.scale - (0.5 if self.aligned else 0.0)
        start, end = corners[..., :2][..., ::-1], corners[..., 2:][..., ::-1]
        ones = constant([1, 1])  # jax2onnx makes a double of a bare 1 in `maximum`.
        size = end - start if self.aligned else jnp.maximum(end - start, ones)
        if offsets is not None:
            start += self.gamma * offsets[..., None, :].astype(boxes.dtype) * size
        count = constant([self.ratio] * 2)
        if self.is_adaptive:
            count = jnp.minimum(_ceil_ratio(size, constant(self.shape)), count)
        bin_size, divisor = size / constant(self.shape), jnp.maximum(count, ones)
        which_bin = constant(np.moveaxis(np.indices(self.shape), 0, -1)[:, :, None])
        step = constant(np.indices((self.ratio, self.ratio)).reshape(2, -1).T)
        points = start + which_bin * bin_size + (step + 0.5) * bin_size / divisor

        sides = constant(image)
        is_dropped = (points < -1) | (points > sides) | (step >= count)
        points = jnp.where(points <= 0, 0, jnp.where(points >= sides - 1, sides - 1, points))
        points = jnp.where(is_dropped, _OUTSIDE, points)
        return points, jnp.ones_like(points[..., 0]) / (divisor[..., 0] * divisor[..., 1])


def _ceil_ratio(size: jax.Array, bins: jax.Array) -> jax.Array:
    """`ceil(size / bins)`. XLA multiplies by the reciprocal, so 21 / 7 can come out above 3."""
    nearest = jnp.round(size / bins)
    return jax.lax.stop_gradient(jnp.where(nearest * bins < size, nearest + 1, nearest))


@dataclasses.dataclass(frozen=True)
class RoiAlign(pixels.PixelOp, SamplingOp):
    """A weighted sum of `K` samples for each bin."""

    name = "roi_align"
    result_axes = f"{_BINS} C"

    @classmethod
    def of(cls, image: Shape, method: Method) -> "RoiAlign":
        operands = (
            Operand("x", "... Y X C", "data", "Y*X 1 C", "data"),
            pixels.coordinates_operand(_BINS, 2, method, "K"),
            Operand("weights", f"... {_BINS} K", "weights", "R*rows*columns 1 K"),
        )
        return cls(operands, _BINS, image, method, "zeros")

    def plain(self, buffers: Buffers) -> jax.Array:
        def pool(rows: jax.Array, coordinates: jax.Array, weights: jax.Array) -> jax.Array:
            return plain.sum_of_samples(rows, self.locate(coordinates, rows.dtype), weights)

        operands = buffers["coordinates"], buffers["weights"]
        samples = operands[1].shape[-1] * self.corners
        return plain.map_heads(pool, buffers["data"], operands, samples)

    def splits(self, sizes: Sizes) -> list[Split]:
        return [Split(axis) for axis in self.result_axes.split()]
