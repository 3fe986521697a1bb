"""QuadTree attention between two feature maps."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxdeform._core.settings import Implementation
from jaxdeform._ops.quadtree_attention import Variant, check_top_k, quadtree_attention
from jaxdeform.layers._base import (
    XAVIER_UNIFORM,
    ZEROS,
    Layer,
    common_dtype,
    promote,
    split_last,
    widen,
)
from jaxdeform.layers._sharding import depthwise_conv


def _exact_gelu(x: jax.Array) -> jax.Array:
    return jax.nn.gelu(x, approximate=False)


def _average(x: jax.Array) -> jax.Array:
    """Halves a map `[..., Y, X, C]`."""
    *batch, height, width, channels = x.shape
    # Reshape one axis at a time: on an Explicit mesh, jax 0.12.1 can split only one per reshape.
    rows = x.reshape(*batch, height // 2, 2, width, channels)
    return rows.reshape(*batch, height // 2, 2, width // 2, 2, channels).mean((-4, -2))


def _repeat(x: jax.Array) -> jax.Array:
    """Doubles a map `[..., Y, X, C]`, by giving each pixel to its four children."""
    for axis in x.ndim - 3, x.ndim - 2:
        x = jax.lax.collapse(jnp.stack([x, x], axis + 1), axis, axis + 2)
    return x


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
      use_lepe: the authors' `lepe`, for variant `"B"`. Each level's message gains a depthwise 3 x 3
        convolution of that level's values, so the memory must be as large as the query.
      use_value_branches: whether a small network makes each coarser level of the values, in place
        of the average. The authors' backbones of variant `"B"` have this and `use_lepe`.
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
        use_lepe: bool = False,
        use_value_branches: bool = False,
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
        if use_lepe and variant != "B":
            self._check.fail("use_lepe", 'be False with variant "A"', use_lepe)
        self.features = self._check.count("features", features)
        self.num_heads = self._divisor("num_heads", num_heads, features)
        self.num_levels = self._check.count("num_levels", num_levels)
        self.top_k, self.variant = check_top_k(self._check, top_k, self.num_levels), variant

        linear = self._linear_factory(kernel_init, bias_init, rngs)
        self.query_proj = linear(features, features, use_bias=use_bias)
        self.key_proj = linear(features, features, use_bias=use_bias)
        self.value_proj = linear(features, features, use_bias=use_bias)
        self.output_proj = linear(features, features)
        self.level_logits = (
            nnx.Param(jnp.zeros(num_levels, param_dtype)) if variant == "B" else None
        )
        conv = functools.partial(
            nnx.Conv, features, features, dtype=dtype, rngs=rngs, **self._flax_options
        )
        depthwise = functools.partial(
            conv, feature_group_count=features, conv_general_dilated=depthwise_conv
        )
        # As in the authors' checkpoints, `lepe` starts at the coarsest level and the branches at
        # the finest.
        self.lepe = nnx.List(depthwise((3, 3)) for _ in range(num_levels)) if use_lepe else None
        self.value_branches = (
            nnx.List(self._value_branch(conv, rngs) for _ in range(num_levels - 1))
            if use_value_branches
            else None
        )

    def _value_branch(self, conv: Callable[..., nnx.Conv], rngs: nnx.Rngs) -> nnx.Sequential:
        """Halves a map. Its norms are PyTorch's `GroupNorm` with one group."""
        norm = functools.partial(
            nnx.LayerNorm,
            self.features,
            epsilon=1e-5,
            reduction_axes=(-3, -2, -1),
            use_fast_variance=False,
            dtype=common_dtype(self.param_dtype, jnp.float32),
            param_dtype=self.param_dtype,
            promote_dtype=promote,
            rngs=rngs,
        )
        halve = conv((2, 2), 2, padding="VALID")
        return nnx.Sequential(norm(), _exact_gelu, halve, norm(), _exact_gelu, conv((1, 1)))

    def __call__(self, query: ArrayLike, memory: ArrayLike | None = None) -> jax.Array:
        """Attends from `query [..., Y, X, features]` to `memory`, a map of any size, or to itself.

        Every side must be a multiple of `2 ** (num_levels - 1)`. The result has `query`'s shape.
        """
        sizes = {"features": self.features}
        source = target = self._map("query", query, "... Yq Xq features", sizes)
        if memory is not None:
            layout = "... Y X features" if self.lepe is None else "... Yq Xq features"
            target = self._map("memory", memory, layout, sizes)
        logits = self.level_logits
        weights = None if logits is None else jax.nn.softmax(widen(logits[...]))
        queries, keys = self._pyramid(self.query_proj(source)), self._pyramid(self.key_proj(target))
        values = self._pyramid(self.value_proj(target), self.value_branches)
        head = self.num_heads, self.features // self.num_heads
        heads = quadtree_attention(
            [split_last(x, *head) for x in queries],
            [split_last(x, *head) for x in keys],
            [split_last(x, *head) for x in values],
            self.top_k,
            variant=self.variant,
            level_weights=weights,
            **self._options,
        )
        result = jax.lax.collapse(heads, -2)
        if self.lepe is not None and weights is not None:
            terms = (
                weights[i] * conv(x).astype(weights.dtype)
                for i, (conv, x) in enumerate(zip(self.lepe, values, strict=True))
            )
            encoding = functools.reduce(lambda coarse, fine: _repeat(coarse) + fine, terms)
            result += encoding.astype(result.dtype)
        return self.output_proj(result)

    def _map(self, name: str, x: Any, layout: str, sizes: dict[str, Any]) -> jax.Array:
        x, step = self._input(name, x, layout, sizes), 2 ** (self.num_levels - 1)
        if any(side % step for side in x.shape[-3:-1]):
            self._check.fail(name, f"have a height and a width that {step} divides", x.shape)
        return x

    def _pyramid(self, x: jax.Array, branches: nnx.List[Any] | None = None) -> list[jax.Array]:
        """The levels, coarsest first."""
        levels = [x]
        for halve in [_average] * (self.num_levels - 1) if branches is None else branches:
            levels.insert(0, halve(levels[0]).astype(x.dtype))
        return levels
