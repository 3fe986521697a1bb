"""QuadTree attention between two feature maps."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxdeform._core.settings import Implementation
from jaxdeform._ops.quadtree_attention import Variant, quadtree_attention
from jaxdeform._sampling.calls import merge_axes
from jaxdeform.layers._base import XAVIER_UNIFORM, ZEROS, Layer, split_last, widen


class QuadTreeAttention(Layer):
    """Projects queries, keys and values, pools each into a pyramid, and attends coarse to fine.

    Args:
      features: the number of channels of the query, the memory and the result.
      num_heads: a divisor of `features`.
      num_levels: the number of pyramid levels. Each level is the 2 x 2 average of the next.
      top_k: one integer, or one for each level but the finest, coarsest first. An extra entry for
        the finest level, as the authors' configurations have, is ignored.
      variant: `"A"`, or `"B"`, which weighs the levels by the softmax of `level_logits`.
      use_bias: whether the query's, the key's and the value's projections have biases.
    """

    def __init__(
        self,
        features: int,
        *,
        num_heads: int = 8,
        num_levels: int = 3,
        top_k: int | Sequence[int] = 8,
        variant: Variant = "B",
        use_bias: bool = False,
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
        self._check.choice("variant", variant, ("A", "B"))
        self.features = self._check.count("features", features)
        self.num_heads = self._divisor("num_heads", num_heads, features)
        self.num_levels = self._check.count("num_levels", num_levels)
        if isinstance(top_k, Sequence | np.ndarray) and np.shape(top_k) == (num_levels,):
            top_k = top_k[:-1]
        self.top_k, self.variant = self._check.counts("top_k", top_k, num_levels - 1), variant

        linear = self._linear_factory(kernel_init, bias_init, rngs)
        self.query_proj = linear(features, features, use_bias=use_bias)
        self.key_proj = linear(features, features, use_bias=use_bias)
        self.value_proj = linear(features, features, use_bias=use_bias)
        self.output_proj = linear(features, features)
        self.level_logits = (
            nnx.Param(jnp.zeros(num_levels, param_dtype)) if variant == "B" else None
        )

    def __call__(self, query: ArrayLike, memory: ArrayLike | None = None) -> jax.Array:
        """Attends from `query [..., Y, X, features]` to `memory`, a map of any size, or to itself.

        Every side must be a multiple of `2 ** (num_levels - 1)`. The result has `query`'s shape.
        """
        sizes = {"features": self.features}
        source = target = self._map("query", query, "... Yq Xq features", sizes)
        if memory is not None:
            target = self._map("memory", memory, "... Y X features", sizes)
        logits = self.level_logits
        heads = quadtree_attention(
            self._pyramid(self.query_proj(source)),
            self._pyramid(self.key_proj(target)),
            self._pyramid(self.value_proj(target)),
            self.top_k,
            variant=self.variant,
            level_weights=None if logits is None else jax.nn.softmax(widen(logits[...])),
            **self._options,
        )
        return self.output_proj(merge_axes(heads, heads.ndim - 2, heads.ndim))

    def _map(self, name: str, x: Any, layout: str, sizes: dict[str, Any]) -> jax.Array:
        x, step = self._input(name, x, layout, sizes), 2 ** (self.num_levels - 1)
        if any(side % step for side in x.shape[-3:-1]):
            self._check.fail(name, f"have a height and a width that {step} divides", x.shape)
        return x

    def _pyramid(self, x: jax.Array) -> list[jax.Array]:
        levels = [split_last(x, self.num_heads, self.features // self.num_heads)]
        while len(levels) < self.num_levels:
            *batch, height, width, heads, channels = levels[0].shape
            # Reshape one axis at a time: on an Explicit mesh, a reshape can split only one axis.
            rows = levels[0].reshape(*batch, height // 2, 2, width, heads, channels)
            cells = rows.reshape(*batch, height // 2, 2, width // 2, 2, heads, channels)
            levels.insert(0, cells.mean((-5, -3)))
        return levels
