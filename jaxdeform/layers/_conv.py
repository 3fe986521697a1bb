"""The deformable convolution, with the convolution that predicts its offsets."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxdeform._core.settings import Implementation
from jaxdeform._ops.deform_conv import deform_conv
from jaxdeform._sampling.geometry import IMAGE_AXES
from jaxdeform._sampling.windows import Padding, read_padding
from jaxdeform.layers._base import ZEROS, Layer, common_dtype, split_last, widen

LECUN_NORMAL = nnx.initializers.lecun_normal()


class DeformConv(Layer):
    """mmcv's `ModulatedDeformConv2dPack`, or `DeformConv2dPack` if not `modulated`.

    `conv_offset` is a zero-initialised convolution with the same geometry as the main one. It
    predicts `2 G kh kw` offsets, ordered `(G, kh, kw, 2)` as (dy, dx), and then the modulation's
    logits. Since sigmoid(0) = 0.5, a new modulated layer outputs half of what an ordinary
    convolution would, as in mmcv.

    Args:
      in_features: the number of channels of `x`, and of any `offset_features`.
      out_features: the number of channels of the result.
      kernel_size: `(kh, kw)`, or one integer for both. A tuple of one or three sizes makes a layer
        for sequences or volumes, with as many entries in each offset and in the options below.
      strides: (y, x), or one integer for both.
      padding: as `jaxdeform.deform_conv` takes it. With a stride, `"SAME"` pads different sides
        from PyTorch's `padding=1`, so the shapes agree but the values do not.
      dilation: (y, x), or one integer for both.
      feature_group_count: a divisor of both `in_features` and `out_features`.
      offset_groups: `G`, a divisor of `in_features`.
      modulated: whether a sigmoid scales each sample, as in DCNv2.
      use_bias: whether the result has a bias.
      use_conv_offset: whether the layer predicts its offsets. If not, it is torchvision's
        `DeformConv2d`: the caller passes `offsets` and any `modulation`, and `offset_groups` and
        `modulated` have no effect.
      kernel_init: by default Flax's. To initialise like mmcv's modulated layer, pass
        `nnx.initializers.variance_scaling(1 / (3 * feature_group_count), "fan_in", "uniform")`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        *,
        strides: int | Sequence[int] = 1,
        padding: Padding = "SAME",
        dilation: int | Sequence[int] = 1,
        feature_group_count: int = 1,
        offset_groups: int = 1,
        modulated: bool = True,
        use_bias: bool = True,
        use_conv_offset: bool = True,
        precision: jax.lax.PrecisionLike = None,
        kernel_init: nnx.Initializer = LECUN_NORMAL,
        bias_init: nnx.Initializer = ZEROS,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        implementation: Implementation = None,
        deterministic_grad: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(dtype, param_dtype, implementation, deterministic_grad, precision)
        check = self._check
        self.in_features = check.count("in_features", in_features)
        self.out_features = check.count("out_features", out_features)
        rank = len(kernel_size) if isinstance(kernel_size, Sequence | np.ndarray) else 2
        if rank not in IMAGE_AXES:
            check.fail("kernel_size", "be an integer, or have 1, 2 or 3 sizes", kernel_size)
        self.kernel_size = check.counts("kernel_size", kernel_size, rank)
        self.strides = check.counts("strides", strides, rank)
        self.dilation = check.counts("dilation", dilation, rank)
        self.padding = read_padding(check, padding, rank)
        for features in in_features, out_features:
            groups = self._divisor("feature_group_count", feature_group_count, features)
        self.feature_group_count = groups
        self.offset_groups = self._divisor("offset_groups", offset_groups, in_features)
        self.modulated, self.use_conv_offset = modulated, use_conv_offset

        shape = (*self.kernel_size, in_features // groups, out_features)
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, param_dtype))
        self.bias = (
            nnx.Param(bias_init(rngs.params(), shape[-1:], param_dtype)) if use_bias else None
        )
        # `nnx.data` lets a subclass replace even a None with another network, as BasicVSR++ does.
        self.conv_offset = nnx.data(self._offset_convolution(rngs) if use_conv_offset else None)

    def _offset_convolution(self, rngs: nnx.Rngs) -> nnx.Conv:
        taps = self.offset_groups * math.prod(self.kernel_size)
        return nnx.Conv(
            self.in_features,
            (len(self.kernel_size) + bool(self.modulated)) * taps,
            self.kernel_size,
            self.strides,
            padding=self.padding,
            kernel_dilation=self.dilation,
            kernel_init=ZEROS,
            rngs=rngs,
            **self._flax_options,
        )

    def __call__(
        self,
        x: ArrayLike,
        *,
        offset_features: ArrayLike | None = None,
        offsets: ArrayLike | None = None,
        modulation: ArrayLike | None = None,
    ) -> jax.Array:
        """Applies the convolution.

        Args:
          x: `[..., Y, X, in_features]`.
          offset_features: an array of `x`'s shape, from which to predict the offsets instead.
          offsets: `[..., Yo, Xo, G, kh, kw, 2]` as (dy, dx), with `use_conv_offset=False`.
          modulation: `[..., Yo, Xo, G, kh, kw]`, used as given, with `use_conv_offset=False`.

        Returns:
          `[..., Yo, Xo, out_features]`.
        """
        check, rank = self._check, len(self.kernel_size)
        layout, sizes = f"... {IMAGE_AXES[rank]} in_features", {"in_features": self.in_features}
        image = guide = self._input("x", x, layout, sizes)
        if not self.use_conv_offset or self.conv_offset is None:
            if offset_features is not None:
                check.fail("offset_features", "be None with use_conv_offset=False", "an array")
            if offsets is None:
                check.fail("offsets", "be given with use_conv_offset=False", None)
            # The op takes the rank from the offsets, so its own error would blame the kernel.
            if np.ndim(offsets) > image.ndim and np.shape(offsets)[-1] != rank:
                check.fail("offsets", f"end in [G, *kernel_size, {rank}]", np.shape(offsets))
        else:
            for name, array in ("offsets", offsets), ("modulation", modulation):
                if array is not None:
                    check.fail(name, "be None unless use_conv_offset=False", "an array")
            if offset_features is not None:
                guide = self._input("offset_features", offset_features, layout, sizes)
            offsets, modulation = self._split_prediction(self.conv_offset(widen(guide)))

        dtype = self.dtype or common_dtype(image.dtype, self.kernel.dtype)
        result = deform_conv(
            image.astype(dtype),
            self.kernel[...],
            offsets,
            modulation,
            strides=self.strides,
            padding=self.padding,
            dilation=self.dilation,
            feature_group_count=self.feature_group_count,
            precision=self.precision,
            **self._options,
        )
        if self.bias is None:
            return result
        return result + jnp.expand_dims(self.bias[...].astype(dtype), range(result.ndim - 1))

    def _split_prediction(self, predicted: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        rank, taps = len(self.kernel_size), (self.offset_groups, *self.kernel_size)
        offsets, logits = jnp.split(predicted, [rank * math.prod(taps)], axis=-1)
        modulation = jax.nn.sigmoid(split_last(logits, *taps)) if self.modulated else None
        return split_last(offsets, *taps, rank), modulation
