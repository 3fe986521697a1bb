"""The two gathers of QuadTree attention. Each is the other's transpose."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxdeform._core.apply import apply
from jaxdeform._core.caller import Caller, Direction
from jaxdeform._core.checks import Checks, Sizes
from jaxdeform._core.op import Buffers, Op, Types, wide_dtype
from jaxdeform._core.operands import Arguments, Operand
from jaxdeform._core.settings import Implementation, Settings
from jaxdeform._core.sharding import Split
from jaxdeform._sampling import plain
from jaxdeform._sampling.calls import Sampling, SamplingOp, call_backward

_INDEX = Operand("index", "... N K H", "coordinates", kind="integers")
_VALUE = Operand("value", "... S H D", "data", kind="data")
_SCORE = Operand("score", "... N F K H", "weights")
_OF_SCORE = (
    _VALUE._replace(name="key"),
    _INDEX,
    Operand("query", "... N F H D", "vectors", kind="data"),
)
_WITH_SHARED_INDEX = _VALUE, _INDEX, _SCORE
# With an index for each sibling, every sibling counts as a parent of one child.
_WITH_SEPARATE_INDICES = (
    _VALUE,
    _INDEX._replace(axes="... N F K H", buffer="N*F K H"),
    _SCORE._replace(buffer="N*F 1 K H"),
)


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
    arguments = Arguments(check, _OF_SCORE)
    arguments.take(query=query, key=key, index=index)
    _check_sizes(check, "key", "query", arguments.sizes)
    keys, indices, queries = arguments.arrays
    dtype = jnp.promote_types(jnp.result_type(queries), jnp.result_type(keys))
    keys, queries = (x if x.dtype == dtype else x.astype(dtype) for x in (keys, queries))
    return apply(QuadtreeScore(_OF_SCORE), settings, keys, indices, queries)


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
    is_shared = check.integers("index", index).ndim < check.floats("score", score).ndim
    arguments = Arguments(check, _WITH_SHARED_INDEX if is_shared else _WITH_SEPARATE_INDICES)
    arguments.take(value=value, score=score, index=index)
    _check_sizes(check, "value", "score", arguments.sizes)
    return apply(QuadtreeAggregate(arguments.operands), settings, *arguments.arrays)


def _check_sizes(check: Checks, by_key: str, by_sibling: str, sizes: Sizes) -> None:
    check.rows(by_key, sizes["S"])
    check.static(by_sibling, "number of siblings", "the kernels take them in fours", sizes["F"])


def _heads_first(x: jax.Array, rank: int) -> jax.Array:
    """`[..., N, *, H]`, with `rank` axes after the batch, as `[..., N, H, *]`."""
    return jnp.moveaxis(x, -1, 1 - rank)


def _matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """Multiplies `[..., N, H, *, *]`.

    Merging `N` and `H` keeps the rank below 8, where XLA may crash. That is
    https://github.com/jax-ml/jax/issues/39257, which jax 0.12.1 no longer has.
    """
    merged = (jax.lax.collapse(x, -4, -2) for x in (a.astype(b.dtype), b))
    return jnp.matmul(*merged, precision="highest").reshape(*a.shape[:-1], b.shape[-1])


@dataclasses.dataclass(frozen=True)
class QuadtreeAggregate(SamplingOp):
    name = "quadtree_aggregate"
    result_axes = "N F H D"

    def plain(self, buffers: Buffers) -> jax.Array:
        def aggregate(rows: jax.Array, index: jax.Array, score: jax.Array) -> jax.Array:
            return _matmul(score, plain.take_rows(rows, index))

        index, score = _heads_first(buffers["coordinates"], 3), _heads_first(buffers["weights"], 4)
        result = plain.map_heads(aggregate, buffers["data"], [index, score], index.shape[-1])
        return result.swapaxes(-3, -2)

    def splits(self, sizes: Sizes) -> list[Split]:
        return [Split("N"), Split("H"), Split("F"), Split("D")]

    def sampling(self, caller: Caller, buffers: Buffers) -> Sampling:
        nodes, siblings, selected, _ = buffers["weights"].shape[-4:]
        return Sampling(caller, buffers, {}, nodes * siblings, nodes * siblings * selected)


@dataclasses.dataclass(frozen=True)
class QuadtreeScore(Op):
    """The forward pass uses the dot kernel, and the backward pass the gather and the scatter."""

    name = "quadtree_score"
    result_axes = "N F K H"

    def plain(self, buffers: Buffers) -> jax.Array:
        def score(rows: jax.Array, index: jax.Array, query: jax.Array) -> jax.Array:
            scores = _matmul(query, plain.take_rows(rows, index).swapaxes(-1, -2))
            inside = (index >= 0) & (index < rows.shape[-3])
            return jnp.where(inside[..., None, :], scores, 0)

        index, query = _heads_first(buffers["coordinates"], 3), buffers["vectors"].swapaxes(-3, -2)
        scores = plain.map_heads(score, buffers["data"], [index, query], index.shape[-1])
        return jnp.moveaxis(scores, -3, -1)

    def forward(self, caller: Caller, buffers: Buffers) -> jax.Array:
        return self._scores(caller, "forward", buffers, buffers["data"].dtype)

    def tangent(self, caller: Caller, buffers: Buffers, tangents: Buffers) -> jax.Array:
        """The scores are linear in the queries, and in the keys."""
        wide = wide_dtype(buffers["data"].dtype)
        terms = [
            self._scores(caller, "tangent", {**buffers, role: x}, wide)
            for role, x in tangents.items()
        ]
        return functools.reduce(jnp.add, terms)

    def _scores(
        self, caller: Caller, direction: Direction, buffers: Buffers, dtype: DTypeLike
    ) -> jax.Array:
        query, index = buffers["vectors"], buffers["coordinates"]
        scores = caller.empty(dtype, *query.shape[-4:-2], *index.shape[-2:])
        operands = {**buffers, "vectors": _merge_siblings(query)}
        return caller.call(direction, operands, {"output": scores})["output"]

    def backward(
        self, caller: Caller, buffers: Buffers, cotangent: jax.Array, wanted: Types
    ) -> Buffers:
        """Each gradient takes a call: a scatter for the keys, and a gather for the queries."""
        operands = {**buffers, "cotangent": cotangent}
        vectors = _merge_siblings(operands.pop("vectors"))
        samples = math.prod(cotangent.shape[-4:-1])
        gradients: dict[str, jax.Array] = {}
        if "data" in wanted:
            with_vectors = {**operands, "vectors": vectors}
            gradients |= call_backward(caller, with_vectors, {"data": wanted["data"]}, {}, samples)
        if "vectors" in wanted:
            gradients |= call_backward(caller, operands, {"vectors": vectors}, {}, samples)
        return gradients


def _merge_siblings(query: jax.Array) -> jax.Array:
    """Reshapes `[..., N, F, H, D]` to `[..., N * F, H, D]`."""
    return jax.lax.collapse(query, -4, -2)
