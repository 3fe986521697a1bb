"""Sampling a sequence, an image or a volume at any coordinates."""

import dataclasses
import functools
import math
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdeform._core.apply import apply
from jaxdeform._core.caller import Attribute, Caller
from jaxdeform._core.checks import Checks, Sizes, is_static
from jaxdeform._core.op import Buffers, Shape, wide_dtype
from jaxdeform._core.operands import Arguments, Operand, product_of, shape_of
from jaxdeform._core.settings import Implementation, Settings
from jaxdeform._core.sharding import Split
from jaxdeform._sampling import geometry, plain
from jaxdeform._sampling.calls import Sampling, SamplingOp
from jaxdeform._sampling.geometry import IMAGE_AXES, INTERPOLANTS, PADDINGS, Method, Padding


def sample(
    x: ArrayLike,
    coordinates: ArrayLike,
    *,
    method: Method | Literal["bilinear"] = "linear",
    padding: Padding = "zeros",
    implementation: Implementation = None,
    deterministic_grad: bool = False,
) -> jax.Array:
    """Interpolates all channels of `x` at each point, as `map_coordinates` does for one.

        out[p, c] = sum over pixels i of  padded x[i, c] * product over axes a of  w(p[a] - i[a])

    where `padding` extends `x` over all integers, and `method` gives `w`.

    Args:
      x: `[..., *spatial, C]`, with `n` spatial axes: 1, 2 or 3.
      coordinates: `[..., *points, n]`, in pixels and in axis order, with pixel centres at the
        integers. There may be any number of point axes, or none.
      method: `"linear"` (or `"bilinear"`); `"cubic"`, which is Keys' with A = -0.75; or
        `"nearest"`, which rounds half to even and gives the coordinates a zero gradient.
      padding: how the row `a b c d` goes on: `"zeros"`, `"border"` (`a a (a b c d) d d`),
        `"reflect"` (`b a (a b c d) d c`) or `"mirror"` (`c b (a b c d) c b`).
      implementation: `"native"`, `"xla"` for plain JAX, or `None` for native where it is loaded.
      deterministic_grad: whether gradients on a GPU have the same bits on every run.

    Returns:
      `[..., *points, C]`, in `x`'s dtype.
    """
    check = Checks("sample")
    settings = Settings.resolve(check, implementation, deterministic_grad)
    method = check.method("method", method, tuple(INTERPOLANTS))
    check.choice("padding", padding, tuple(PADDINGS))
    data, positions = check.data("x", x), check.floats("coordinates", coordinates)
    op = Sample.checked(check, data, positions, method, padding)
    check.warn_if_coarse("coordinates", positions)
    return apply(op, settings, data, positions)


@dataclasses.dataclass(frozen=True)
class Sample(SamplingOp):
    """Each point is a query with one head and one sample."""

    points: str
    image: Shape
    method: Method
    padding: Padding

    name = "sample"

    @classmethod
    def checked(
        cls,
        check: Checks,
        x: jax.Array,
        coordinates: jax.Array,
        method: Method,
        padding: Padding,
        channels: str = "C",
    ) -> "Sample":
        """The op for these operands. With `channels=""`, `x` and the result have no such axis."""
        rank = check.spatial_rank("coordinates", coordinates)
        point_axes = coordinates.ndim - 1 - (x.ndim - rank - len(channels))
        image, points = IMAGE_AXES[rank], " ".join(f"P{i}" for i in range(point_axes))
        rows = f"{product_of(image)} 1 {product_of(channels)}"
        declared = [
            Operand("x", f"... {image} {channels}", "data", rows, "data"),
            Operand(
                *("coordinates", f"... {points} {rank}"),
                *("coordinates", f"{product_of(points)} 1 1 {rank}"),
                has_gradient=method != "nearest",
            ),
        ]
        arguments = Arguments(check, declared)
        arguments.take(x=x, coordinates=coordinates)
        sides = shape_of(image, arguments.sizes)
        check.rows("x", math.prod(sides))
        if any(is_static(side) and side >= geometry.FAR for side in sides):
            check.fail("x", "have sides below 2^30", x.shape)
        return cls(arguments.operands, points, sides, method, padding)

    @property
    def result_axes(self) -> str:
        return " ".join([self.points, *self.operands[0].example_axes[len(self.image) :]])

    def plain(self, buffers: Buffers) -> jax.Array:
        def find(coordinates: jax.Array) -> list[geometry.Corner]:
            positions = jnp.unstack(coordinates.astype(wide_dtype(data.dtype)), axis=-1)
            return geometry.corners(positions, self.image, self.method, self.padding)

        data, coordinates = buffers["data"], buffers["coordinates"]
        if self._corners > 8:  # A gather for each would be slow to compile.
            return plain.map_heads(
                lambda rows, some: plain.sum_of_samples(rows, find(some), 1),
                data,
                [coordinates],
                self._corners,
            )

        @jax.checkpoint
        def interpolate(data: jax.Array, coordinates: jax.Array) -> jax.Array:
            rows = data.astype(wide_dtype(data.dtype))
            terms = (
                jnp.where(
                    row[..., None] < 0, 0, plain.take_rows(rows, jnp.maximum(row, 0), inside=True)
                )
                * weight[..., None]
                for row, weight in find(coordinates)
            )
            return functools.reduce(jnp.add, terms)

        return interpolate(data, coordinates)

    @property
    def _corners(self) -> int:
        return len(INTERPOLANTS[self.method].taps) ** len(self.image)

    def splits(self, sizes: Sizes) -> list[Split]:
        return [Split(axis) for axis in self.result_axes.split()]

    def sampling(self, caller: Caller, buffers: Buffers) -> Sampling:
        attributes: dict[str, Attribute] = {
            "image": self.image,
            "method": self.method,
            "padding": self.padding,
        }
        points = buffers["coordinates"].shape[-4]
        return Sampling(caller, buffers, attributes, points, points, self._corners)
