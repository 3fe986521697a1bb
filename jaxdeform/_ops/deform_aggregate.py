"""Deformable aggregation: the core of DCNv3 and DCNv4."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdeform._core.apply import apply
from jaxdeform._core.checks import Checks
from jaxdeform._core.native import Native
from jaxdeform._core.op import Shape
from jaxdeform._core.settings import Implementation, Settings
from jaxdeform._ops import plain
from jaxdeform._ops.grid import Grid, Padding, check_offsets
from jaxdeform._ops.sampling import Sampling, SamplingOp


def deform_aggregate(
    x: ArrayLike,
    offsets: ArrayLike,
    weights: ArrayLike,
    *,
    strides: int | Sequence[int] = 1,
    padding: Padding = "SAME",
    dilation: int | Sequence[int] = 1,
    offset_scale: float = 1.0,
    implementation: Implementation = None,
    deterministic_grad: bool = False,
) -> jax.Array:
    """Deformable aggregation, as in DCNv3 and DCNv4: a deformable convolution with no kernel.

        out[u, v, c] = sum over i, j of  weights[u, v, g, i, j] * I(x[c]; y, x)
        y = u * stride_y - top + m + offset_scale * (i * dilation_y - m + dy)        (x likewise)

    where `g` is the group of channel `c`, `m = dilation_y * (kh - 1) // 2` is the window's centre,
    and `I` interpolates bilinearly between pixel centres, with zeros outside the image.

    Args:
      x: `[..., Y, X, C]`.
      offsets: `[..., Yo, Xo, G, kh, kw, 2]` as (dy, dx) in pixels. The `G` groups are consecutive
        runs of channels, and `Yo, Xo` are what `lax.conv_general_dilated` would give.
      weights: `[..., Yo, Xo, G, kh, kw]`, used as given.
      strides: (y, x), or one integer for both.
      padding: `"SAME"`, `"VALID"`, an integer, (y, x), or `((top, bottom), (left, right))`.
      dilation: (y, x), or one integer for both.
      offset_scale: scales the whole window about its centre, taps and offsets alike.
      implementation: `"native"`, `"xla"` for plain JAX, or `None` for native where it is loaded.
      deterministic_grad: whether gradients on a GPU have the same bits on every run.

    Returns:
      `[..., Yo, Xo, C]`, in `x`'s dtype.
    """
    check = Checks("deform_aggregate")
    settings = Settings.resolve(check, implementation, deterministic_grad)
    x, offsets = check.data("x", x), check.floats("offsets", offsets)
    weights = check.floats("weights", weights)
    sizes: dict[str, Any] = {}
    check.shape("x", x, "... Y X C", sizes)
    check.shape("offsets", offsets, "... Yo Xo G kh kw 2", sizes)
    grid = check_offsets(check, offsets, sizes, strides, padding, dilation)
    check.shape("weights", weights, "... Yo Xo G kh kw", sizes)
    y, x_center = (d * (k - 1) // 2 for k, d in zip(grid.window, grid.dilation, strict=True))
    scale = check.finite("offset_scale", offset_scale)
    grid = dataclasses.replace(grid, center=(y, x_center), scale=scale)
    return apply(DeformAggregate(grid), settings, x, offsets, weights)


@dataclasses.dataclass(frozen=True)
class DeformAggregate(SamplingOp):
    grid: Grid

    name = "deform_aggregate"
    ranks = (3, 6, 5)

    def result_axes(self, *shapes: Shape) -> Shape:
        return *self.grid.output, shapes[0][-1]

    def plain(self, *operands: Any) -> jax.Array:
        x, *per_tap = self.grid.flatten(*operands)
        pixels = jnp.arange(self.grid.queries, dtype=jnp.int32)

        def aggregate(rows: jax.Array, offsets: Any, weights: Any, pixel: Any) -> jax.Array:
            corners = self.grid.locate(offsets.astype(rows.dtype), pixel)
            return plain.sum_of_samples(rows, corners, weights.astype(rows.dtype))

        result = plain.map_heads(aggregate, x, per_tap, self.grid.taps, [pixels])
        return result.reshape(self.result_shape(*operands))

    def sampling(self, native: Native, *operands: Any) -> Sampling:
        return self.grid.sampling(native, *self.grid.flatten(*operands), columns=False)
