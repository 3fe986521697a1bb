"""Sampling a sequence, an image or a volume at any coordinates."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdeform._core import sharding, tracing
from jaxdeform._core.apply import apply
from jaxdeform._core.caller import Caller
from jaxdeform._core.checks import Checks, is_static
from jaxdeform._core.op import Buffers, are_short, wide_dtype
from jaxdeform._core.operands import Arguments, Operand, product_of, shape_of
from jaxdeform._core.settings import Implementation, Settings
from jaxdeform._sampling import geometry, pixels, plain
from jaxdeform._sampling.calls import SamplingOp
from jaxdeform._sampling.geometry import IMAGE_AXES, Method, Padding, Paddings


def sample(
    x: ArrayLike,
    coordinates: ArrayLike,
    *,
    method: Method | Literal["bilinear"] = "linear",
    padding: Padding | Sequence[Padding] = "zeros",
    fill_value: float = 0,
    implementation: Implementation = None,
    deterministic_grad: bool = False,
) -> jax.Array:
    """Interpolates all channels of `x` at each point, as `map_coordinates` does for one.

        out[p, c] = sum over pixels i of  padded x[i, c] * product over axes a of  w(p[a] - i[a])

    where `padding` extends `x` over all integers, and `method` gives `w`.

    Args:
      x: `[..., *spatial, C]`, with `n` spatial axes: 1, 2 or 3. Under `"nearest"` it may be an
        integer or boolean label map, whose values come back exactly.
      coordinates: `[..., *points, n]`, floats or integers, in pixels and in axis order, with pixel
        centres at the integers. There may be any number of point axes, or none.
      method: `"linear"` (or `"bilinear"`); `"cubic"`, which is Keys' with A = -0.75; `"bspline"`,
        the cubic B-spline with coefficients `x` (see `spline_coefficients`); or `"nearest"`, which
        rounds half to even and gives the coordinates a zero gradient.
      padding: how the row `a b c d` goes on: `"zeros"`, `"border"` (`a a (a b c d) d d`),
        `"reflect"` (`b a (a b c d) d c`), `"mirror"` (`c b (a b c d) c b`) or `"wrap"`
        (`c d (a b c d) a b`). A tuple gives a rule for each axis.
      fill_value: a static number, possibly NaN, that takes the place of 0 in `"zeros"`.
      implementation: `"native"`, `"xla"` for plain JAX, or `None` for native where it is loaded.
      deterministic_grad: whether gradients on a GPU have the same bits on every run.

    Returns:
      `[..., *points, C]`, in `x`'s dtype.
    """
    check = Checks("sample")
    settings = Settings.resolve(check, implementation, deterministic_grad)
    positions, method, rules = pixels.check_options(check, coordinates, method, padding)
    data = check.numbers("x", x)
    has_labels = not jnp.issubdtype(data.dtype, jnp.floating)
    data = _check_labels(check, data, method) if has_labels else check.data("x", data)
    op = Sample.checked(check, data, positions, method, rules)
    positions = op.float_coordinates(check, positions, data)
    fill = _check_fill(check, fill_value, op, jnp.result_type(data))
    if has_labels:
        settings = dataclasses.replace(settings, deterministic_grad=False)  # There is no gradient.
        labels = apply(Labels(**vars(op), fill=int(fill)), settings, data, positions)
        return jnp.full_like(labels, fill) if 0 in op.image else labels
    if fill != 0:
        return tracing.jit(_sample_with_fill, "sample", 3)(op, settings, fill, data, positions)
    return apply(op, settings, data, positions)


def _check_labels(check: Checks, x: Any, method: Method) -> Any:
    if method != "nearest":
        expected = 'have dtype float32, bfloat16, float16 or float64 unless method is "nearest"'
        check.fail("x", expected, jnp.result_type(x), TypeError)
    return check.labels("x", x)


def _check_fill(check: Checks, value: Any, op: "Sample", dtype: np.dtype) -> float:
    if not issubclass(type(value), numbers.Real | np.bool_):
        check.fail("fill_value", "be a static number", repr(value))
    if value != 0 and "zeros" not in op.paddings:
        check.fail("fill_value", 'be 0 unless some axis has the padding "zeros"', repr(value))
    if jnp.issubdtype(dtype, jnp.floating):
        if float(jnp.finfo(wide_dtype(dtype)).max) < abs(float(value)) < math.inf:
            check.fail("fill_value", f"be in the range of {wide_dtype(dtype)}", repr(value))
        # `jit` finds a NaN among its static arguments only if it is the very same object.
        return math.nan if math.isnan(value) else float(value)
    low, high = (0, 1) if dtype == np.bool_ else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    if not math.isfinite(value) or int(value) != value or not low <= int(value) <= high:
        check.fail("fill_value", f"be a value of x's dtype, {dtype}", repr(value))
    return int(value)


def _weight_outside(op: "Sample", coordinates: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The total weight of each point's outside corners, and whether any of them has a weight."""
    total = jnp.zeros_like(coordinates[..., :1])
    is_touched = is_beyond = total != 0
    for axis, (size, rule) in enumerate(zip(op.image, op.paddings, strict=True)):
        if rule == "zeros":
            outside, are_all_outside = jnp.zeros_like(total), jnp.ones_like(is_touched)
            for pixel, weight in geometry.taps(coordinates[..., axis : axis + 1], op.method):
                is_outside = (pixel < 0) | (pixel >= jnp.asarray(size, pixel.dtype))
                outside += jnp.where(is_outside, weight, 0)
                is_touched |= is_outside & (weight != 0)
                are_all_outside &= is_outside
            total += (1 - total) * outside
            is_beyond |= are_all_outside
    # The weights add up to 1 only roughly, and a point that reads no pixel must equal the fill.
    return jnp.where(is_beyond, 1, total), is_touched


def _sharded_like(samples: jax.Array, coordinates: jax.Array) -> jax.Array:
    """The coordinates with their points sharded as the samples' are, and their last axis whole."""
    return sharding.shard_alike([samples, coordinates], samples.ndim - 1)[1]


def _sample_with_fill(
    op: "Sample", settings: Settings, fill: float, x: jax.Array, coordinates: jax.Array
) -> jax.Array:
    """Adds the fill's term to the zero-padded samples, and rounds only the sum."""
    wide = wide_dtype(x.dtype)

    @jax.checkpoint
    def term(coordinates: jax.Array) -> jax.Array:
        positions = coordinates.astype(wide_dtype(x.dtype, coordinates.dtype))
        weight, is_touched = _weight_outside(op, positions)
        if math.isfinite(fill):
            return fill * weight.astype(wide)
        # An infinite or NaN fill must not be multiplied by a zero weight, or enter the gradients.
        return jnp.where(is_touched, fill * jax.lax.stop_gradient(weight.astype(wide)), 0)

    if op.method == "nearest" or not math.isfinite(fill):  # The result is one term or the other.
        samples = apply(op, settings, x, coordinates).astype(wide)
    else:
        samples = _unrounded_samples(op, settings, x, coordinates)
    return (samples + term(_sharded_like(samples, coordinates))).astype(x.dtype)


def _unrounded_samples(
    op: "Sample", settings: Settings, x: jax.Array, coordinates: jax.Array
) -> jax.Array:
    """The samples in the wide dtype, although the kernels write their result in the data's.

    Either all of a 16-bit `x` is widened, or the pixels that the points read, if those are fewer.
    """
    wide, batch_rank = wide_dtype(x.dtype), op.batch_rank(x)
    reads = math.prod(coordinates.shape[batch_rank:-1]) * op.corners
    is_sparse = are_short(*op.image, rounded=True) and is_static(reads)
    if x.dtype == wide or not (is_sparse and reads < math.prod(op.image)):
        return apply(op, settings, x.astype(wide), coordinates)
    rounded = apply(op, settings, x, coordinates).astype(wide)
    x, coordinates = jax.lax.stop_gradient((x, _sharded_like(rounded, coordinates)))
    positions = coordinates[..., None, :].astype(wide_dtype(coordinates.dtype))
    corners, weights = geometry.corners_as_samples(positions, op.method)
    nearest = Sample.checked(Checks("sample"), x, corners, "nearest", op.padding)
    terms = apply(nearest, settings, x, corners).astype(wide) * weights[..., None].astype(wide)
    return _with_derivatives_of(terms.sum(-2), rounded)


@jax.custom_jvp
def _with_derivatives_of(value: jax.Array, estimate: jax.Array) -> jax.Array:
    """Returns `value`, but differentiates `estimate`.

    Differentiating `value` would round each corner's term to 16 bits.
    """
    return value


_with_derivatives_of.defjvp(lambda x, tangents: (_with_derivatives_of(*x), tangents[1]))


@dataclasses.dataclass(frozen=True)
class Sample(pixels.PixelOp, SamplingOp):
    name = "sample"

    @classmethod
    def checked(
        cls,
        check: Checks,
        x: jax.Array,
        coordinates: jax.Array,
        method: Method,
        padding: Paddings,
        channels: str = "C",
    ) -> "Sample":
        """The op for these operands. With `channels=""`, `x` and the result have no such axis."""
        rank = coordinates.shape[-1]
        image = IMAGE_AXES[rank]
        points = pixels.point_axes(coordinates.ndim - 1 - (x.ndim - rank - len(channels)))
        rows = f"{product_of(image)} 1 {product_of(channels)}"
        declared = [
            Operand("x", f"... {image} {channels}", "data", rows, "numbers"),
            pixels.coordinates_operand(points, rank, method),
        ]
        arguments = Arguments(check, declared)
        arguments.take(x=x, coordinates=coordinates)
        sides = shape_of(image, arguments.sizes)
        pixels.check_image(check, "x", sides)
        return cls(arguments.operands, points, sides, method, padding)

    @property
    def result_axes(self) -> str:
        return " ".join([self.points, *self.operands[0].example_axes[len(self.image) :]])

    def plain(self, buffers: Buffers) -> jax.Array:
        return self.interpolate(buffers["data"], buffers["coordinates"])


@dataclasses.dataclass(frozen=True)
class Labels(Sample):
    """`"nearest"` on integers or booleans, which are read in place."""

    fill: int

    is_left_whole = True

    def has_kernel(self, on_cpu: bool, dtype: np.dtype) -> bool:
        """Only the CPU has one. The XLA form is a single gather, which stores nothing else."""
        return on_cpu and dtype.name in ("bool", "int8", "uint8", "int16", "uint16", "int32")

    def forward(self, caller: Caller, buffers: Buffers) -> jax.Array:
        sampling = self.sampling(caller, buffers)
        attributes = {**sampling.attributes, "fill": self.fill}
        return dataclasses.replace(sampling, attributes=attributes).gather()

    def plain(self, buffers: Buffers) -> jax.Array:
        data, coordinates = buffers["data"], buffers["coordinates"]
        # Labels have no NaN, so a NaN coordinate counts as outside.
        ((row, _),) = self.locate(coordinates, coordinates.dtype)
        labels = plain.take_rows(data, jnp.maximum(row, 0), inside=True)
        # onnxruntime 1.32 cannot select among booleans or 16-bit integers:
        # https://github.com/microsoft/onnxruntime/issues/9539.
        dtype = data.dtype if data.dtype.itemsize > 2 else jnp.int32
        return jnp.where(row[..., None] < 0, np.array(self.fill, dtype), labels.astype(dtype))
