"""Multi-scale deformable attention."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdeform._core.apply import apply
from jaxdeform._core.caller import Attribute
from jaxdeform._core.checks import Checks
from jaxdeform._core.settings import Implementation, Settings
from jaxdeform._sampling import geometry, levels
from jaxdeform._sampling.level_table import Shapes, Starts

Method = Literal["bilinear", "linear", "discrete"]
METHODS = ("bilinear", "discrete")


def deform_attention(
    value: ArrayLike,
    spatial_shapes: Shapes,
    sampling_locations: ArrayLike,
    attention_weights: ArrayLike,
    *,
    level_start_index: Starts = None,
    points_per_level: Sequence[int] | None = None,
    query_mask: ArrayLike | None = None,
    method: Method = "bilinear",
    implementation: Implementation = None,
    deterministic_grad: bool = False,
) -> jax.Array:
    """Multi-scale deformable attention, as in Deformable DETR.

        out[q, h] = sum over l, p of
            weight[q, h, l, p] * I(level l of head h; y * height_l - 0.5, x * width_l - 0.5)

    where `I` interpolates bilinearly between pixel centres, and is zero outside the level.
    Sequences and volumes have `n` = 1 or 3 axes where images have 2, and `I` is linear along each.

    Args:
      value: `[..., S, H, D]`: keys, heads, channels. The levels are concatenated, each row-major.
      spatial_shapes: `[L, n]`, each level's (height, width) or (depth, height, width). It may be
        traced; a traced table whose levels are empty, overlap or overrun `S` gives all NaN.
      sampling_locations: `[..., Q, H, L, P, n]` as (x, y) or (x, y, z), where 0 and 1 are a
        level's outer edges.
      attention_weights: `[..., Q, H, L, P]`, used as given.
      level_start_index: `[L]`, each level's first key; by default the running sum of the areas.
        Keys that no level covers are ignored.
      points_per_level: a number of points for each level. One axis of their sum then replaces
        `L, P` in the locations and the weights.
      query_mask: `[..., Q]` booleans. A `False` query gives zeros, adds no gradient and costs no
        sampling, whatever its locations and weights hold.
      method: `"bilinear"` (or `"linear"`); or `"discrete"`, which reads the one pixel
        `clamp(trunc(x * width + 0.5))`, as RT-DETRv2 can, and gives the locations a zero gradient.
      implementation: `"native"`, `"xla"` for plain JAX, or `None` for native where it is loaded.
      deterministic_grad: whether gradients on a GPU have the same bits on every run.

    Returns:
      `[..., Q, H, D]`, in `value`'s dtype.
    """
    check = Checks("deform_attention")
    settings = Settings.resolve(check, implementation, deterministic_grad)
    method = check.method("method", method, METHODS)
    locations = check.floats("sampling_locations", sampling_locations)
    arguments, static_levels = levels.check_arguments(
        check,
        value,
        spatial_shapes,
        level_start_index,
        locations,
        attention_weights,
        query_mask,
        points_per_level,
        interpolates=method == "bilinear",
    )
    check.warn_if_coarse("sampling_locations", locations)
    op = DeformAttention(arguments.operands, static_levels, method == "discrete")
    return apply(op, settings, *arguments.arrays)


@dataclasses.dataclass(frozen=True)
class DeformAttention(levels.LevelOp):
    discrete: bool

    name = "deform_attention"

    @property
    def attributes(self) -> dict[str, Attribute]:
        return {"discrete": self.discrete}

    def corners(
        self, locations: list[jax.Array], sizes: list[jax.Array], start: jax.Array
    ) -> list[geometry.Corner]:
        scaled = [x * size.astype(x.dtype) for x, size in zip(locations, sizes, strict=True)]
        if self.discrete:
            # The clamp keeps the product and the sum from fusing, which would move the ties.
            pixels = [jnp.floor(jnp.maximum(x, 0) + 0.5) for x in scaled]
            return geometry.corners(pixels, sizes, "nearest", "border", start=start)
        return geometry.corners([x - 0.5 for x in scaled], sizes, start=start)
