"""The parametric ReLU, with a slope for each channel."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxdeform._core.settings import Implementation
from jaxdeform._ops.prelu import prelu
from jaxdeform.layers._base import Layer


class PReLU(Layer):
    """`x` where `x > 0`, else `negative_slope * x`.

    Args:
      num_features: the number of channels of `x`, or 1 for a single slope.
      axis: the axis of the channels.
      negative_slope_init: the initial slope. The default is Flax's; PyTorch's is 0.25.
    """

    def __init__(
        self,
        num_features: int = 1,
        *,
        axis: int = -1,
        negative_slope_init: float = 0.01,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        implementation: Implementation = None,
        deterministic_grad: bool = False,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        del rngs  # Nothing here is random.
        super().__init__(dtype, param_dtype, implementation, deterministic_grad)
        self.num_features, self.axis = self._check.count("num_features", num_features), axis
        slope = self._check.finite("negative_slope_init", negative_slope_init)
        self.negative_slope = nnx.Param(jnp.full(num_features, slope, param_dtype))

    def __call__(self, x: ArrayLike) -> jax.Array:
        """The result has `x`'s shape, and its dtype unless the layer has one."""
        data = self._check.floats("x", x)
        data = data.astype(self.dtype or data.dtype)
        return prelu(data, self.negative_slope[...], axis=self.axis, **self._options)
