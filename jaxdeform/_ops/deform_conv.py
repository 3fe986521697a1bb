"""Deformable convolution, v1 and v2."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdeform._core.apply import apply
from jaxdeform._core.checks import Checks
from jaxdeform._core.native import Native
from jaxdeform._core.op import Op, Shape, wide_dtype
from jaxdeform._core.settings import Implementation, Settings
from jaxdeform._ops import plain
from jaxdeform._ops.columns import ColumnChunks, Product
from jaxdeform._ops.grid import Grid, Padding, check_offsets
from jaxdeform._ops.sampling import merge_axes

# What the native calls name the operands.
_ROLES = ("data", "kernel", "coordinates", "weights")


def deform_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    offsets: ArrayLike,
    modulation: ArrayLike | None = None,
    *,
    strides: int | Sequence[int] = 1,
    padding: Padding = "SAME",
    dilation: int | Sequence[int] = 1,
    feature_group_count: int = 1,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = None,
    deterministic_grad: bool = False,
) -> jax.Array:
    """Deformable convolution: DCNv1, or with `modulation` DCNv2.

        out[u, v, f] = sum over i, j, c of
            kernel[i, j, c, f] * modulation[u, v, g, i, j] * I(x[c]; y, x)
        y = u * stride_y - top + i * dilation_y + dy[u, v, g, i, j]                  (x likewise)

    where `g` is the offset group of channel `c`, and `I` interpolates bilinearly between pixel
    centres, with zeros outside the image. Zero offsets give `lax.conv_general_dilated`.

    Args:
      x: `[..., Y, X, C]`.
      kernel: `[kh, kw, C / feature_group_count, F]`.
      offsets: `[..., Yo, Xo, G, kh, kw, 2]` as (dy, dx) in pixels. The `G` groups are consecutive
        runs of channels, and `Yo, Xo` are what `lax.conv_general_dilated` would give.
      modulation: `[..., Yo, Xo, G, kh, kw]`, used as given.
      strides: (y, x), or one integer for both.
      padding: `"SAME"`, `"VALID"`, an integer, (y, x), or `((top, bottom), (left, right))`.
      dilation: (y, x), or one integer for both.
      feature_group_count: as in `lax.conv_general_dilated`, and independent of `G`.
      precision: of the matrix products, as in `lax.dot_general`. The native CPU kernel always has
        the highest.
      implementation: `"native"`, `"xla"` for plain JAX, or `None` for native where it is loaded.
      deterministic_grad: whether gradients on a GPU have the same bits on every run. The matrix
        products there are XLA's, which may pick other kernels each time it compiles, unless
        `XLA_FLAGS` has `--xla_gpu_deterministic_ops=true`.

    Returns:
      `[..., Yo, Xo, F]`, in `x`'s dtype.
    """
    check = Checks("deform_conv")
    settings = Settings.resolve(check, implementation, deterministic_grad)
    x, kernel = check.data("x", x), check.floats("kernel", kernel)
    offsets = check.floats("offsets", offsets)
    groups = check.count("feature_group_count", feature_group_count)
    sizes: dict[str, Any] = {}
    check.shape("x", x, "... Y X C", sizes)
    if sizes["C"] % groups:
        check.fail("feature_group_count", f"divide x's {sizes['C']} channels", groups)
    sizes["C/feature_group_count"] = sizes["C"] // groups
    check.shape("kernel", kernel, "kh kw C/feature_group_count F", sizes)
    if sizes["F"] % groups:
        check.fail("feature_group_count", f"divide kernel's {sizes['F']} features", groups)
    grid = check_offsets(check, offsets, sizes, strides, padding, dilation)
    if modulation is not None:
        modulation = check.floats("modulation", modulation)
        check.shape("modulation", modulation, "... Yo Xo G kh kw", sizes)
    op = DeformConv(grid, Product.resolve(check, groups, precision))
    return apply(op, settings, x, kernel, offsets, modulation)


@dataclasses.dataclass(frozen=True)
class DeformConv(Op):
    grid: Grid
    product: Product

    name = "deform_conv"
    ranks = (3, 4, 6, 5)
    shared = (1,)

    def result_axes(self, *shapes: Shape) -> Shape:
        return *self.grid.output, shapes[1][-1]

    def _flatten(self, x: Any, kernel: Any, offsets: Any, modulation: Any = None) -> list[Any]:
        x, offsets, modulation = self.grid.flatten(x, offsets, modulation)
        return [x, merge_axes(kernel, kernel.ndim - 4, kernel.ndim - 2), offsets, modulation]

    def plain(self, *operands: Any) -> jax.Array:
        x, kernel, offsets, modulation = self._flatten(*operands)
        x, kernel = (array.astype(wide_dtype(x.dtype)) for array in (x, kernel))
        *batch, rows, groups, channels = x.shape

        def convolve(own_offsets: Any, pixel: Any, own_modulation: Any = None) -> jax.Array:
            corners = self.grid.locate(own_offsets.astype(x.dtype), pixel)
            weights = 1 if own_modulation is None else own_modulation.astype(x.dtype)
            samples = plain.weighted_samples(x, corners, weights).swapaxes(-3, -2)
            return self.product.features(
                merge_axes(samples, samples.ndim - 2, samples.ndim), kernel
            )

        arrays = [offsets, jnp.arange(self.grid.queries, dtype=jnp.int32), modulation]
        count = 2 if modulation is None else 3
        # Each step of the backward pass also sweeps the image's whole gradient.
        taps = self.grid.taps
        size = max(plain.STEP_ELEMENTS // (taps * groups * channels), -(-rows // taps))
        axes = [len(batch), 0, len(batch)]
        result = plain.map_queries(convolve, arrays[:count], axes[:count], size)
        return result.reshape(self.result_shape(*operands))

    def forward(self, native: Native, *operands: Any) -> jax.Array:
        flat = self._flatten(*operands)
        if native.backend.is_gpu:
            return ColumnChunks(native, self.grid, self.product, *flat).forward()
        output = native.empty(flat[0].dtype, self.grid.queries, flat[1].shape[-1])
        buffers, attributes = self._fused_call(native, *flat)
        return native.call(buffers, {"output": output}, **attributes)["output"]

    def backward(
        self, native: Native, wanted: tuple[int, ...], cotangent: jax.Array, *operands: Any
    ) -> list[jax.Array]:
        flat, roles = self._flatten(*operands), [_ROLES[i] for i in wanted]
        cotangent = native.merge(cotangent, self.grid.queries, cotangent.shape[-1])
        if native.backend.is_gpu:
            gradients = ColumnChunks(native, self.grid, self.product, *flat).backward(
                cotangent, roles
            )
            return [gradients[role] for role in roles]
        buffers, attributes = self._fused_call(native, *flat)
        results = {f"{role}_grad": buffers[role] for role in roles}
        values = native.call({**buffers, "cotangent": cotangent}, results, **attributes)
        if "kernel" in roles:
            values["kernel_grad"] = values["kernel_grad"].sum(native.shared_axes(flat[1]))
        return list(values.values())

    def _fused_call(
        self, native: Native, x: Any, kernel: Any, offsets: Any, modulation: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The operands and attributes of the CPU kernel, which does the matrix products itself."""
        kernel = kernel.astype(wide_dtype(x.dtype))
        # It lets a run of examples share a kernel, but XLA can only split operands that all have
        # the whole batch.
        shared = native.shared_axes(kernel)
        in_runs = not shared or all(size == 1 for size in kernel.shape[shared[0] : -3])
        if native.devices > 1 or not in_runs:
            kernel = native.merge(kernel, *kernel.shape[-3:])
        sampling = self.grid.sampling(native, x, offsets, modulation, columns=True, kernel=kernel)
        return dict(sampling.operands), {
            **sampling.attributes,
            "feature_groups": self.product.groups,
        }
