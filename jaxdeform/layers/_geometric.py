"""Geometric kernel attention, with its projections."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxdeform._core.checks import Sizes
from jaxdeform._core.settings import Implementation
from jaxdeform._ops.geometric_kernel_attention import geometric_kernel_attention, kernel_window
from jaxdeform._sampling.level_table import Shapes, Starts
from jaxdeform.layers._base import XAVIER_UNIFORM, ZEROS, split_last
from jaxdeform.layers._pyramid_attention import PyramidAttention


class GeometricKernelAttention(PyramidAttention):
    """MapTR's attention over a fixed window of pixels around each reference point.

    Args:
      features: the number of channels of the query, the memory and the result.
      num_heads: a divisor of `features`.
      num_levels: the number of levels in the memory's pyramid.
      kernel_size: the window, as `(kh, kw)` or one integer for both.
      dilation: the distance between the window's taps, in the same form.
      use_output_proj: whether to apply the output projection. MapTR applies it later, in the module
        that sums over cameras.
    """

    def __init__(
        self,
        features: int,
        *,
        num_heads: int = 4,
        num_levels: int = 1,
        kernel_size: int | Sequence[int] = 3,
        dilation: int | Sequence[int] = 1,
        use_output_proj: bool = True,
        precision: jax.lax.PrecisionLike = None,
        kernel_init: nnx.Initializer = XAVIER_UNIFORM,
        bias_init: nnx.Initializer = ZEROS,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        implementation: Implementation = None,
        deterministic_grad: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(dtype, param_dtype, implementation, deterministic_grad, precision)
        self.features = self.memory_features = self._check.count("features", features)
        self.num_heads = self._divisor("num_heads", num_heads, features)
        self.num_levels = self._check.count("num_levels", num_levels)
        height, width = self.kernel_size = self._check.pair("kernel_size", kernel_size)
        self.dilation = self._check.pair("dilation", dilation)

        linear = self._linear_factory(kernel_init, bias_init, rngs)
        self.value_proj = linear(features, features)
        self.attention_weights = linear(
            features, num_heads * num_levels * height * width, kernel_init=ZEROS, bias_init=ZEROS
        )
        self.output_proj = linear(features, features) if use_output_proj else None

    def __call__(
        self,
        query: ArrayLike,
        memory: ArrayLike,
        reference_points: ArrayLike,
        spatial_shapes: Shapes,
        *,
        level_start_index: Starts = None,
        memory_mask: ArrayLike | None = None,
        query_mask: ArrayLike | None = None,
    ) -> jax.Array:
        """As in `DeformAttention`, but `reference_points [..., Q, H or 1, 2]` are per head."""
        sizes: Sizes = {"H": self.num_heads}
        weights = self._weights(self._query(query, query_mask, sizes))
        value = self._value(memory, memory_mask, sizes)
        shapes = self._shapes(spatial_shapes)
        points = self._check.floats("reference_points", reference_points)
        layout = "Q 1 2" if points.shape[-2:] == (1, 2) else "Q H 2"
        self._check.shape("reference_points", points, "... " * (points.ndim > 3) + layout, sizes)
        window = kernel_window(points, shapes, self.kernel_size, dilation=self.dilation)
        weights = split_last(weights, *window.shape[-3:-1])
        heads = geometric_kernel_attention(
            value,
            spatial_shapes,
            jnp.broadcast_to(window, (*weights.shape, 2)),
            weights,
            level_start_index=level_start_index,
            query_mask=query_mask,
            **self._options,
        )
        return self._output(heads, query_mask)
