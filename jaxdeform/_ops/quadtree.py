"""The two gathers of QuadTree attention. Each is the other's transpose."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdeform._core.apply import apply
from jaxdeform._core.checks import Checks
from jaxdeform._core.native import Native
from jaxdeform._core.op import Op, Shape
from jaxdeform._core.settings import Implementation, Settings
from jaxdeform._ops import plain
from jaxdeform._ops.sampling import Sampling, SamplingOp, merge_axes


def quadtree_score(
    query: ArrayLike,
    key: ArrayLike,
    index: ArrayLike,
    *,
    implementation: Implementation = None,
    deterministic_grad: bool = False,
) -> jax.Array:
    """The scores of sibling queries against the keys that their parent selected.

        score[n, f, k, h] = dot(query[n, f, h], key[index[n, k, h], h])

    Args:
      query: `[..., N, F, H, D]`: parents, siblings (4 in a quadtree), heads, channels.
      key: `[..., S, H, D]`.
      index: `[..., N, K, H]` integers. One outside `[0, S)` scores zero, so -1 pads.
      implementation: `"native"`, `"xla"` for plain JAX, or `None` for native where it is loaded.
      deterministic_grad: whether gradients on a GPU have the same bits on every run.

    Returns:
      `[..., N, F, K, H]`, unscaled, in the dtype that `query` and `key` promote to.
    """
    check = Checks("quadtree_score")
    settings = Settings.resolve(check, implementation, deterministic_grad)
    queries, keys = check.data("query", query), check.data("key", key)
    index = check.integers("index", index)
    sizes: dict[str, Any] = {}
    check.shape("query", queries, "... N F H D", sizes)
    check.shape("key", keys, "... S H D", sizes)
    check.shape("index", index, "... N K H", sizes)
    check.rows("key", sizes["S"])
    dtype = jnp.promote_types(queries.dtype, keys.dtype)
    keys, queries = (x if x.dtype == dtype else x.astype(dtype) for x in (keys, queries))
    return apply(QuadtreeScore(), settings, keys, index, queries)


def quadtree_aggregate(
    score: ArrayLike,
    value: ArrayLike,
    index: ArrayLike,
    *,
    implementation: Implementation = None,
    deterministic_grad: bool = False,
) -> jax.Array:
    """The sum of the selected values, weighted by their scores.

        out[n, f, h] = sum over k of  score[n, f, k, h] * value[index[n, f, k, h], h]

    Args:
      score: `[..., N, F, K, H]`: parents, siblings (4 in a quadtree), selected keys, heads.
      value: `[..., S, H, D]`.
      index: integers, `[..., N, F, K, H]`, or the cheaper `[..., N, K, H]` that siblings share.
        One outside `[0, S)` adds nothing, so -1 pads.
      implementation: `"native"`, `"xla"` for plain JAX, or `None` for native where it is loaded.
      deterministic_grad: whether gradients on a GPU have the same bits on every run.

    Returns:
      `[..., N, F, H, D]`, in `value`'s dtype.
    """
    check = Checks("quadtree_aggregate")
    settings = Settings.resolve(check, implementation, deterministic_grad)
    scores, values = check.floats("score", score), check.data("value", value)
    indices = check.integers("index", index)
    sizes: dict[str, Any] = {}
    check.shape("value", values, "... S H D", sizes)
    check.shape("score", scores, "... N F K H", sizes)
    is_shared = indices.ndim < scores.ndim
    check.shape("index", indices, "... N K H" if is_shared else "... N F K H", sizes)
    check.rows("value", sizes["S"])
    return apply(QuadtreeAggregate(is_shared), settings, values, indices, scores)


def _sampling(native: Native, rows: Any, index: Any, siblings: int, scores: Any) -> Sampling:
    """The kernels take four siblings as one query where they can, to read each row only once."""
    nodes, samples, _ = index.shape[-3:]
    sharing = 4 if siblings % 4 == 0 else 1
    operands = {"data": rows, "coordinates": index, "weights": scores}
    return Sampling(native, operands, {}, nodes * siblings // sharing, samples, siblings=sharing)


def _heads_first(x: jax.Array, rank: int) -> jax.Array:
    """`[..., N, *, H]`, with `rank` axes after the batch, as `[..., N, H, *]`."""
    return jnp.moveaxis(x, -1, 1 - rank)


@dataclasses.dataclass(frozen=True)
class QuadtreeAggregate(SamplingOp):
    """Operands: value, index, score."""

    is_shared: bool

    name = "quadtree_aggregate"
    differentiable = (0, 2)

    @property
    def ranks(self) -> tuple[int, ...]:
        return 3, 3 if self.is_shared else 4, 4

    def result_axes(self, *shapes: Shape) -> Shape:
        return *shapes[2][-4:-2], *shapes[0][-2:]

    def _share(self, index: Any, score: Any) -> tuple[Any, Any]:
        """A sibling with an index of its own is an only child."""
        if self.is_shared:
            return index, score
        index, score = (merge_axes(x, x.ndim - 4, x.ndim - 2) for x in (index, score))
        return index, score[..., None, :, :]

    def plain(self, *operands: Any) -> jax.Array:
        index, score = self._share(*operands[1:])

        def aggregate(rows: jax.Array, own_index: jax.Array, own_score: jax.Array) -> jax.Array:
            selected = plain.take_rows(rows, own_index)
            return jnp.matmul(own_score.astype(rows.dtype), selected, precision="highest")

        arrays = [_heads_first(index, 3), _heads_first(score, 4)]
        result = plain.map_heads(aggregate, operands[0], arrays, index.shape[-2])
        return result.swapaxes(-3, -2).reshape(self.result_shape(*operands))

    def sampling(self, native: Native, *operands: Any) -> Sampling:
        index, score = self._share(*operands[1:])
        return _sampling(native, operands[0], index, score.shape[-3], score)


@dataclasses.dataclass(frozen=True)
class QuadtreeScore(Op):
    """Operands: key, index, query."""

    name = "quadtree_score"
    ranks = (3, 3, 4)
    differentiable = (0, 2)

    def result_axes(self, *shapes: Shape) -> Shape:
        return *shapes[2][-4:-2], *shapes[1][-2:]

    def plain(self, *operands: Any) -> jax.Array:
        key, index, query = operands

        def score(rows: jax.Array, own_index: jax.Array, own_query: jax.Array) -> jax.Array:
            selected = plain.take_rows(rows, own_index).swapaxes(-1, -2)
            scores = jnp.matmul(own_query.astype(rows.dtype), selected, precision="highest")
            inside = (own_index >= 0) & (own_index < key.shape[-3])
            return jnp.where(inside[..., None, :], scores, 0)

        arrays = [_heads_first(index, 3), query.swapaxes(-3, -2)]
        return jnp.moveaxis(plain.map_heads(score, key, arrays, index.shape[-2]), -3, -1)

    def forward(self, native: Native, *operands: Any) -> jax.Array:
        key, index, query = operands
        scores = jax.ShapeDtypeStruct(self.result_shape(*operands), key.dtype)
        return _sampling(native, key, index, query.shape[-3], None).dot(query, scores)

    def backward(
        self, native: Native, wanted: tuple[int, ...], cotangent: jax.Array, *operands: Any
    ) -> list[jax.Array]:
        key, index, query = operands
        sampling = _sampling(native, key, index, query.shape[-3], cotangent)
        return [
            sampling.gather() if i else sampling.gradients(query, ["data"])["data"] for i in wanted
        ]
