"""The parametric ReLU."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdeform._core.apply import apply
from jaxdeform._core.checks import Checks, is_integer
from jaxdeform._core.native import Native
from jaxdeform._core.op import Op, Shape, wide_dtype
from jaxdeform._core.settings import Implementation, Settings


def prelu(
    x: ArrayLike,
    slope: ArrayLike,
    *,
    axis: int = -1,
    implementation: Implementation = None,
    deterministic_grad: bool = False,
) -> jax.Array:
    """The parametric ReLU: `x` where `x > 0`, else `slope * x`.

    At 0 and at NaN the gradient of `x` is the slope, as in PyTorch.

    Args:
      x: an array of any shape. For sharding its batch is axis 0, unless that holds the channels.
      slope: a scalar, `[1]`, or one for each channel.
      axis: the axis of the channels.
      implementation: `"native"`, `"xla"` for plain JAX, or `None` for native where it is loaded.
        XLA can fuse `"xla"` with the operations around it, which it cannot do with a kernel.
      deterministic_grad: whether gradients on a GPU have the same bits on every run. The native
        kernels' always do.

    Returns:
      An array of `x`'s shape and dtype.
    """
    check = Checks("prelu")
    settings = Settings.resolve(check, implementation, deterministic_grad)
    data = check.data("x", x)
    if isinstance(slope, float) or is_integer(slope):
        slope = jnp.asarray(slope, wide_dtype(jax.dtypes.canonicalize_dtype(data.dtype)))
    slopes = check.floats("slope", slope)
    rank = max(data.ndim, 1)
    if not is_integer(axis) or not -rank <= axis < rank:
        check.fail("axis", f"be an integer from {-rank} to {rank - 1}", repr(axis))
    channels = data.shape[axis] if data.ndim else 1
    if slopes.shape not in ((), (1,), (channels,)):
        check.fail("slope", f"have shape [], [1] or [x.shape[axis]] = [{channels}]", slopes.shape)

    if slopes.shape in ((), (1,)):
        op = Prelu(max(data.ndim - 1, 0), slopes.ndim, channel_axis=None)
    else:
        op = Prelu(data.ndim - (axis % rank != 0), 1, channel_axis=int(axis % rank - rank))
    return apply(op, settings, data, slopes)


@dataclasses.dataclass(frozen=True)
class Prelu(Op):
    rank: int
    slope_rank: int
    channel_axis: int | None  # Negative; None if there is one slope.

    name = "prelu"
    shared = (1,)
    is_elementwise = True

    @property
    def ranks(self) -> tuple[int, ...]:
        return self.rank, self.slope_rank

    def result_axes(self, *shapes: Shape) -> Shape:
        return shapes[0][len(shapes[0]) - self.rank :]

    def plain(self, *operands: Any) -> jax.Array:
        x, slope = (array.astype(wide_dtype(operands[0].dtype)) for array in operands)
        axes = [slope.shape[-1] if i == self.channel_axis else 1 for i in range(-self.rank, 0)]
        slope = slope.reshape((*slope.shape[: self.batch_rank(x)], *axes))
        # Selecting the factor keeps an infinite x out of the slope's gradient.
        return x * jnp.where(x > 0, 1, slope)

    def forward(self, native: Native, *operands: Any) -> jax.Array:
        layout = _Layout.of(native, self, *operands)
        return layout.call({}, {"output": layout.x})["output"]

    def backward(
        self, native: Native, wanted: tuple[int, ...], cotangent: jax.Array, *operands: Any
    ) -> list[jax.Array]:
        layout = _Layout.of(native, self, *operands)
        results = dict([("x_grad", layout.x), ("slope_sums", layout.sums())][i] for i in wanted)
        values = layout.call({"cotangent": cotangent.reshape(layout.x.shape)}, results)
        if 1 in wanted:
            sums = values["slope_sums"].sum((-3, -1))
            sums = sums.reshape(*sums.shape[:-1], *layout.slope_axes).sum((-3, -1))
            values["slope_sums"] = sums.sum(layout.native.shared_axes(operands[1]))
        return list(values.values())


@dataclasses.dataclass(frozen=True)
class _Layout:
    """The operands as the kernels of `kernels/prelu.h` take them."""

    native: Native
    x: jax.Array  # [..., outer, C * inner]
    slope: jax.Array  # [..., C]
    slope_axes: Shape  # C as (copies, the user's channels, copies).
    part_rows: int
    part_length: int = 4096

    @classmethod
    def of(cls, native: Native, op: Prelu, x: jax.Array, slope: jax.Array) -> "_Layout":
        channels = 1 if op.channel_axis is None else slope.shape[-1]
        slope = slope.reshape(*slope.shape[: len(native.batch)], channels)
        if native.devices == 1 and slope.size == channels:
            # One long example, or small ones would have as many slope sums as elements.
            native, slope = dataclasses.replace(native, batch=()), slope.reshape(channels)
        own = x.shape[len(native.batch) :]
        if op.channel_axis is None:
            outer, inner = 1, math.prod(own)
        else:
            outer, inner = math.prod(own[: op.channel_axis]), math.prod(own[op.channel_axis :][1:])

        # Runs too short to fill vectors become longer rows of channels, with the slopes repeated.
        copies = repeats = 1
        if isinstance(inner, int) and inner < 16:
            repeats, inner = inner, 1
            if channels * repeats < 64 and isinstance(outer, int):
                copies = math.gcd(outer, 64)
        slope_axes = (copies, channels, repeats)
        width = math.prod(slope_axes)
        slope = slope.astype(wide_dtype(x.dtype))[..., None, :, None]
        slope = native.merge(jnp.broadcast_to(slope, (*slope.shape[:-3], *slope_axes)), width)

        # A slope sum takes enough elements that writing it costs next to nothing.
        if inner == 1:
            rows = 32 if native.backend.is_gpu else 256
        else:
            rows = min(max(512 // inner, 1), 16) if isinstance(inner, int) else 1
        x = x.reshape(*native.batch, outer // copies, width * inner)
        return cls(native, x, slope, slope_axes, rows)

    def sums(self) -> jax.ShapeDtypeStruct:
        outer, width = self.x.shape[-2], self.slope.shape[-1]
        inner = self.x.shape[-1] // width
        parts = (outer + self.part_rows - 1) // self.part_rows
        pieces = (inner + self.part_length - 1) // self.part_length
        return self.native.empty(self.slope.dtype, parts, width, pieces)

    def call(self, operands: dict[str, Any], results: dict[str, Any]) -> dict[str, jax.Array]:
        return self.native.call(
            {"x": self.x, "slope": self.slope, **operands},
            results,
            part_rows=self.part_rows,
            part_length=self.part_length,
        )
