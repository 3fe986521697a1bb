"""RoIAlign's geometry in plain JAX. `kernels/cpu/boxes.h` is the native counterpart.

A box's *extent* is (top, left, height, width), in pixels whose centres are at the integers.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdeform._core.checks import Checks, Pair
from jaxdeform._core.op import Shape
from jaxdeform._sampling.geometry import with_rank

_OUTSIDE = -2  # A linear sample at this coordinate reads nothing.


def extents_of(boxes: jax.Array, scale: float, aligned: bool) -> jax.Array:
    """The extents of boxes `[..., 4]` that are given as (x1, y1, x2, y2)."""
    scaled = boxes * scale
    # The selection changes no value, but keeps the product from being fused into a subtraction.
    # With one rounding fewer, a bin of 3 pixels could get 4 samples where torchvision has 3.
    corners = jnp.where(scaled == scaled, scaled, boxes) - (0.5 if aligned else 0.0)
    start, end = corners[..., :2][..., ::-1], corners[..., 2:][..., ::-1]
    size = end - start if aligned else _at_least_one(end - start)
    return jnp.concatenate([start, size], -1)


def _at_least_one(x: jax.Array) -> jax.Array:
    # jax2onnx 0.17.1 makes a double of a bare 1. This can go with 0.20, which does not.
    return jnp.maximum(x, jnp.ones_like(x))


def _constant(values: Any, like: jax.Array) -> jax.Array:
    return with_rank(jnp.asarray(values, like.dtype), like.ndim)


def times(factors: jax.Array, sizes: jax.Array) -> jax.Array:
    """`factors * sizes`, for sizes that are broadcast over the bins or the samples.

    The gradient of the sizes is a sum of products. From rank 7 on, XLA's CPU backend may crash or
    read stray memory if it fuses the products into the sum. `reduce_precision` to the dtype's own
    precision changes no value, but in the backward pass it stands between them and stops that.
    The fault is https://github.com/jax-ml/jax/issues/39257, which jax 0.12.1 no longer has.
    """
    factors, sizes = jnp.broadcast_arrays(factors, sizes)
    bits = jnp.finfo(sizes.dtype)
    return factors * jax.lax.reduce_precision(sizes, bits.nexp, bits.nmant)


def _ceil_ratio(size: jax.Array, bins: jax.Array) -> jax.Array:
    """`ceil(size / bins)`. XLA multiplies by the reciprocal, so 21 / 7 can come out above 3."""
    nearest = jnp.round(size / bins)
    return jax.lax.stop_gradient(jnp.where(nearest * bins < size, nearest + 1, nearest))


class Spacing(NamedTuple):
    """A bin's evenly spaced samples along an axis whose length is `side`. The arrays broadcast."""

    origin: jax.Array
    size: jax.Array
    samples: jax.Array  # Their number, which is zero or less in an empty or inside-out bin.
    side: jax.Array

    @property
    def weight(self) -> jax.Array:
        return 1 / _at_least_one(self.samples)

    def position(self, number: jax.Array) -> jax.Array:
        """Where a sample reads the zero-padded image. Up to a pixel outside, that is the border."""
        points = self.origin + times(number + 0.5, self.size) / _at_least_one(self.samples)
        is_dropped = (points < -1) | (points > self.side) | (number >= self.samples)
        last = self.side - 1
        points = jnp.where(points <= 0, 0, jnp.where(points >= last, last, points))
        return jnp.where(is_dropped, _OUTSIDE, points)

    def before(self, position: jax.Array | float) -> jax.Array:
        """The number of an adaptive bin's last sample before `position`, or 0 if it has none."""
        number = jnp.floor((position - self.origin) / (self.size * self.weight) - 0.5)
        return jax.lax.stop_gradient(jnp.where((self.samples > 1) & (number > 0), number, 0))

    def visible(self) -> tuple[jax.Array, jax.Array]:
        """The first of an adaptive bin's samples that may read the image, and how many may."""
        first = self.before(-1.0)
        count = jnp.minimum(self.before(self.side) + 2, self.samples) - first
        # The samples are over half a pixel apart. That bounds a count that rounding has inflated.
        return first, jnp.where(count > 0, jnp.minimum(count, 2 * self.side + 5), 0)


class Bins(NamedTuple):
    """How a box is cut into bins, and those into samples.

    Attributes:
      shape: the rows and the columns of bins.
      ratio: the samples along each side of a bin. With 0 it is *adaptive*: `ceil(bin size)`.
      max_ratio: caps an adaptive ratio.
    """

    shape: Pair
    ratio: int
    max_ratio: int | None

    @classmethod
    def checked(cls, check: Checks, shape: Any, ratio: int, cap: Any) -> "Bins":
        cap = cap if cap is None else check.count("max_sampling_ratio", cap)
        return cls(check.pair("output_size", shape), ratio, None if ratio else cap)

    def spacing(self, image: Shape, extents: jax.Array) -> Spacing:
        """Takes extents `[..., rows or 1, columns or 1, 4]` to `[..., rows, columns, 2]`."""
        start, size = extents[..., :2], extents[..., 2:]
        bins = _constant(self.shape, size)
        count = _constant([self.ratio] * 2, size) if self.ratio else _ceil_ratio(size, bins)
        if self.max_ratio:
            count = jnp.minimum(count, _constant(self.max_ratio, size))
        which_bin = _constant(np.moveaxis(np.indices(self.shape), 0, -1), size)
        return Spacing(
            start + times(which_bin, size / bins), size / bins, count, _constant(image, size)
        )

    def as_boxes(self, extents: jax.Array) -> jax.Array:
        """Each bin's extent, from `[..., rows, columns, 4]`. As a box, it has as many samples."""
        origin, size, *_ = self.spacing((1, 1), extents)
        # Undo a rounding of the size to just above a whole number.
        excess = size - _ceil_ratio(extents[..., 2:], _constant(self.shape, size))
        size -= jax.lax.stop_gradient(jnp.where(excess > 0, excess, 0))
        return jnp.concatenate([origin, size], -1)


def grid_of_samples(
    spacing: Spacing, side: int, first: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """`side` by `side` samples of each bin, from the numbers `first` on, or else from the start.

    Returns their coordinates `[..., rows, columns, side * side, 2]` and their weights.
    """
    spacing = Spacing(*(x[..., None, :] for x in spacing))
    numbers = _constant(np.indices((side, side)).reshape(2, -1).T, spacing.origin)
    points = spacing.position(numbers if first is None else numbers + first[..., None, :])
    weight = spacing.weight
    return points, jnp.ones_like(points[..., 0]) * weight[..., 0] * weight[..., 1]


def pixel_weights(spacing: Spacing, axis: int, side: int) -> jax.Array:
    """The weight of each pixel along an axis in each adaptive bin: `[..., rows or columns, side]`.

    The samples are over half a pixel apart, so six in a row include all that read a given pixel.
    """
    along = Spacing(*(x[..., :, :1, 0] if axis == 0 else x[..., 0, :, 1:] for x in spacing))
    pixel = with_rank(jax.lax.iota(jnp.int32, side), along.origin.ndim).astype(along.origin.dtype)
    first, total = along.before(pixel - 1), jnp.zeros_like(pixel)
    for step in range(6):
        distance = along.position(first + step) - pixel
        tent = jnp.where(distance < 0, 1 + distance, 1 - distance)
        total += jnp.where((distance >= -1) & (distance < 1), tent, 0)
    return total * along.weight
