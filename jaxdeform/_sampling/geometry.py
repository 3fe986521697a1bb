"""The separable sampler of `kernels/sampler.h`, in plain JAX."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdeform._core.checks import is_static

Method = Literal["nearest", "linear", "cubic"]
Padding = Literal["zeros", "border", "reflect", "mirror"]

FAR = 2**30  # Coordinates are clamped to this many pixels, so a side must be shorter.

# The names of an image's axes, by their number.
IMAGE_AXES = {1: "X", 2: "Y X", 3: "Z Y X"}


class Corner(NamedTuple):
    row: jax.Array  # -1 if the corner is out of bounds.
    weight: jax.Array  # The interpolation weight.


class Interpolant(NamedTuple):
    """An interpolation kernel along one axis.

    A position reads the pixels `anchor(position) + taps`, and `weights(position - anchor)` gives
    their interpolation weights.
    """

    anchor: Callable[[jax.Array], jax.Array]
    taps: range
    weights: Callable[[jax.Array], list[jax.Array]]


def with_rank(x: ArrayLike, rank: int) -> jax.Array:
    """Prepends axes of size 1 up to `rank`, since the user may have disabled rank promotion."""
    return jax.lax.expand_dims(x, range(rank - jnp.ndim(x)))


def divide(x: jax.Array, divisor: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """`divmod` for non-negative int32. It avoids `rem`, which jax2onnx lacks on symbolic shapes."""
    divisor = jnp.asarray(divisor, jnp.int32)
    quotient = jax.lax.div(x, divisor)
    return quotient, x - quotient * divisor


def _keys_cubic(t: jax.Array, a: float = -0.75) -> list[jax.Array]:
    outer, middle = (lambda u: a * u * (1 - u) ** 2), (lambda u: ((a + 2) * u - (a + 3)) * u**2 + 1)
    return [outer(t), middle(t), middle(1 - t), outer(1 - t)]


def _one_unless_nan(t: jax.Array) -> list[jax.Array]:
    return [jnp.where(jnp.isnan(t), jnp.nan, jnp.ones_like(t))]


INTERPOLANTS: dict[Method, Interpolant] = {
    "nearest": Interpolant(jnp.round, range(1), _one_unless_nan),
    "linear": Interpolant(jnp.floor, range(2), lambda t: [1 - t, t]),
    "cubic": Interpolant(jnp.floor, range(-1, 3), _keys_cubic),
}


def _reflect(pixel: jax.Array, size: ArrayLike, edge_repeats: int) -> jax.Array:
    period = jnp.maximum(2 * (size - 1 + edge_repeats), 1)
    _, pixel = divide(jnp.where(pixel < 0, -pixel - edge_repeats, pixel), period)
    return jnp.where(pixel < size, pixel, period - pixel - edge_repeats)


# Each padding maps a pixel index to the index that is read. One still out of bounds reads zero.
PADDINGS: dict[Padding, Callable[[jax.Array, ArrayLike], jax.Array]] = {
    "zeros": lambda pixel, size: pixel,
    "border": lambda pixel, size: jnp.clip(pixel, 0, size - 1),
    "reflect": lambda pixel, size: _reflect(pixel, size, 1),
    "mirror": lambda pixel, size: _reflect(pixel, size, 0),
}


def corners(
    positions: Sequence[jax.Array],
    sizes: Sequence[ArrayLike],
    method: Method = "linear",
    padding: Padding = "zeros",
    *,
    start: ArrayLike = 0,
    origins: Sequence[ArrayLike] = (0, 0, 0),
) -> list[Corner]:
    """The rows and interpolation weights of the pixels around `origins + positions`.

    The image is row-major, and its first pixel is row `start`. Each sequence is in axis order. The
    origins are integers and are added after the fraction is taken, so they cost no precision.
    """
    interpolant = INTERPOLANTS[method]
    sizes = [size if is_static(size) else jnp.asarray(size, jnp.int32) for size in sizes]
    product: list[tuple[ArrayLike, ArrayLike, ArrayLike]] = [(0, True, 1)]
    for position, size, origin in zip(positions, sizes, origins, strict=False):
        if jnp.issubdtype(position.dtype, jnp.integer):
            anchor, weights, is_number = position, [jnp.asarray(1.0)], jnp.array(True)
        else:
            bounded = jnp.where(jnp.abs(position) > FAR, jnp.sign(position) * FAR, position)
            whole, is_number = interpolant.anchor(bounded), ~jnp.isnan(position)
            anchor = jnp.where(is_number, whole, 0).astype(jnp.int32) + origin
            weights = interpolant.weights(bounded - whole)
        pixels = [PADDINGS[padding](anchor + tap, size) for tap in interpolant.taps]
        product = [
            (row * size + pixel, inside & is_number & (pixel >= 0) & (pixel < size), total * weight)
            for row, inside, total in product
            for pixel, weight in zip(pixels, weights, strict=True)
        ]
    return [
        Corner(jnp.where(inside, start + row, -1), jnp.asarray(weight))
        for row, inside, weight in product
    ]
