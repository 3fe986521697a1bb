"""The sampling grid that deformable convolution and aggregation share."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdeform._core.checks import Checks, Pair, is_integer
from jaxdeform._core.native import Native
from jaxdeform._ops import plain
from jaxdeform._ops.sampling import Sampling, merge_axes

Padding = str | int | Sequence[int] | Sequence[Sequence[int]]

_FAR = 2**30  # The kernels clamp offsets to this, which must land outside the image.


def read_padding(check: Checks, padding: Any) -> str | tuple[Pair, Pair]:
    """ "SAME", "VALID", or ((top, bottom), (left, right))."""
    if isinstance(padding, str) and padding.upper() in ("SAME", "VALID"):
        return padding.upper()
    sides = [padding] * 2 if is_integer(padding) else padding
    if isinstance(sides, str) or not isinstance(sides, Sequence | np.ndarray) or len(sides) != 2:
        expected = 'be "SAME", "VALID", an integer, a pair, or ((top, bottom), (left, right))'
        check.fail("padding", expected, repr(padding))
    return check.pair("padding", sides[0], -_FAR), check.pair("padding", sides[1], -_FAR)


@dataclasses.dataclass(frozen=True)
class Grid:
    """Where the taps of each output pixel's window fall. Every pair is (y, x)."""

    image: Pair
    window: Pair
    strides: Pair
    dilation: Pair
    padding: Pair  # Before the image; what comes after it only shows in `output`.
    output: Pair
    center: Pair = (0, 0)  # The point of the window that `scale` leaves in place.
    scale: float = 1.0

    @classmethod
    def resolve(
        cls, check: Checks, image: Pair, window: Pair, strides: Any, padding: Any, dilation: Any
    ) -> "Grid":
        strides, dilation = check.pair("strides", strides), check.pair("dilation", dilation)
        spans = [d * (k - 1) + 1 for k, d in zip(window, dilation, strict=True)]
        pads: Any = read_padding(check, padding)
        if isinstance(pads, str):
            pads = jax.lax.padtype_to_pads(image, spans, strides, pads)
        if any(
            n + abs(low) + abs(high) >= _FAR for n, (low, high) in zip(image, pads, strict=True)
        ):
            check.fail("padding", "leave each side of the padded image below 2^30", pads)
        rows, columns = (
            int(max((n + low + high - span) // stride + 1, 0))
            for n, (low, high), span, stride in zip(image, pads, spans, strides, strict=True)
        )
        before = int(pads[0][0]), int(pads[1][0])
        return cls(image, window, strides, dilation, before, (rows, columns))

    @property
    def queries(self) -> int:
        return math.prod(self.output)

    @property
    def taps(self) -> int:
        return math.prod(self.window)

    def flatten(self, x: Any, offsets: Any, weights: Any) -> tuple[Any, Any, Any]:
        """The operands as `[..., S, G, D]`, `[..., Q, G, K, 2]` and `[..., Q, G, K]` or `None`."""
        batch, groups = x.shape[:-3], offsets.shape[-4]
        samples = (*batch, self.queries, groups, self.taps)
        x = merge_axes(x, len(batch), len(batch) + 2)
        return (
            x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups),
            offsets.reshape(*samples, 2),
            None if weights is None else weights.reshape(samples),
        )

    def locate(self, offsets: jax.Array, pixel: jax.Array) -> list[plain.Corner]:
        """The plain form's geometry, for wide offsets `[..., Q, G, K, 2]` of the pixels `[Q]`."""
        indices = (
            np.unravel_index(np.arange(self.taps), self.window),
            jnp.divmod(pixel, self.output[1]),
        )
        position, origin = [], []
        for axis, (tap, own) in enumerate(zip(*indices, strict=True)):
            from_center = (tap * self.dilation[axis] - self.center[axis]).astype(offsets.dtype)
            position.append(self.scale * (from_center + offsets[..., axis]))
            start = own * self.strides[axis] - self.padding[axis] + self.center[axis]
            origin.append(start[:, None, None])
        return plain.bilinear(position[0], position[1], 0, *self.image, origin)

    def sampling(
        self, native: Native, x: Any, offsets: Any, weights: Any, *, columns: bool, **more: Any
    ) -> Sampling:
        """The native sampling of flattened operands, with any `more` of them."""
        attributes = dataclasses.asdict(self)
        attributes["output_width"] = attributes.pop("output")[1]
        attributes["window_width"] = attributes.pop("window")[1]
        operands = {"data": x, "coordinates": offsets, "weights": weights, **more}
        queries = offsets.shape[-4]
        return Sampling(native, operands, attributes, queries, self.taps, 4, columns=columns)


def check_offsets(
    check: Checks, offsets: Any, sizes: dict[str, Any], strides: Any, padding: Any, dilation: Any
) -> Grid:
    """The grid of an image `... Y X C`, a window `kh kw` and its offsets; `sizes` gains theirs."""
    if min(sizes["kh"], sizes["kw"]) < 1:
        check.fail("offsets", "have a window of at least 1 x 1", offsets.shape)
    check.rows("x", sizes["Y"] * sizes["X"])
    image, window = (sizes["Y"], sizes["X"]), (sizes["kh"], sizes["kw"])
    grid = Grid.resolve(check, image, window, strides, padding, dilation)
    sizes["Yo"], sizes["Xo"] = grid.output
    check.shape("offsets", offsets, "... Yo Xo G kh kw 2", sizes)
    if sizes["C"] and (sizes["G"] == 0 or sizes["C"] % sizes["G"]):
        expected = f"have a number of groups G that divides x's {sizes['C']} channels"
        check.fail("offsets", expected, f"{sizes['G']}, in shape {offsets.shape}")
    return grid
