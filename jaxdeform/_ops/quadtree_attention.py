"""QuadTree attention: a composite of `quadtree_score` and `quadtree_aggregate`."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdeform._core import sharding, tracing
from jaxdeform._core.checks import Checks
from jaxdeform._core.naming import name_result
from jaxdeform._core.op import wide_dtype
from jaxdeform._core.settings import Implementation, Settings
from jaxdeform._ops.quadtree import quadtree_aggregate, quadtree_score
from jaxdeform._sampling.geometry import divide, with_rank

Variant = Literal["A", "B"]

_LAYOUTS = {"queries": "... Yq Xq H D", "keys": "... Y X H D", "values": "... Y X H Dv"}


def quadtree_attention(
    queries: Sequence[ArrayLike],
    keys: Sequence[ArrayLike],
    values: Sequence[ArrayLike],
    top_k: int | Sequence[int],
    *,
    variant: Variant = "B",
    level_weights: ArrayLike | Sequence[float] | None = None,
    implementation: Implementation = None,
    deterministic_grad: bool = False,
) -> jax.Array:
    """QuadTree attention: coarse to fine, each level attending within the previous one's top keys.

    With `z(q, t) = dot(Q_l[q], K_l[t]) / sqrt(D)`, and the heads independent:

    1. At level 0 every key is a candidate, and `p_0` is the softmax of `z` over them.
    2. At each level but the last, a query selects its `top_k` candidates of largest `p_l`.
    3. A query's candidates at the next level are the four children of each key that its parent
       selected. In `"B"`, `p_l` is the softmax of `z` over all of them. In `"A"`, it is the softmax
       over each key's four children, times the `p` that the query's parent gave that key.
    4. A level's message is the sum of `p_l * V_l` over the candidates. `"A"` leaves out the
       selected ones, which the next level refines.
    5. The result for a query at the finest level is the sum of its message and its ancestors'
       messages. `"B"` weights each by `level_weights`.

    Args:
      queries: one `[..., Y_l, X_l, H, D]` for each level, coarsest first. Each level is twice as
        high and as wide as the one before.
      keys: a list of the same form. A level's size may differ from that of the queries.
      values: shaped like the keys, but with any number of channels.
      top_k: one integer, or one for each level but the last. An entry for the last level too, as
        the authors' configurations have, is ignored. If a count exceeds the number of candidates,
        all are selected. Ties go to the earlier candidate.
      variant: `"A"` or `"B"`.
      level_weights: `[L]`, used as given; by default `1 / L` each. Only for `"B"`.
      implementation: `"native"`, `"xla"` for the XLA form, or `None` for native where it is loaded.
      deterministic_grad: whether gradients on a GPU are bitwise identical from run to run.

    Returns:
      `[..., Y, X, H, D]` at the finest level of queries, with the values' channels and dtype.
    """
    check = Checks("quadtree_attention")
    settings = Settings.resolve(check, implementation, deterministic_grad)
    pyramids = check_pyramids(check, queries=queries, keys=keys, values=values)
    count = len(pyramids[0])
    check.choice("variant", variant, ("A", "B"))
    if level_weights is None:
        level_weights = jax.device_put(np.full(count, 1 / count if variant == "B" else 1.0))
    elif variant == "A":
        check.fail("level_weights", 'be None with variant "A"', level_weights)
    elif isinstance(level_weights, Sequence):
        level_weights = jnp.asarray([jax.device_put(weight) for weight in level_weights], float)
    level_weights = check.floats("level_weights", level_weights)
    check.shape("level_weights", level_weights, "L", {"L": count})
    tree = Quadtree(check_top_k(check, top_k, count), variant, settings)
    channels = pyramids[0][0].shape[-1]
    check.static("queries[0]", "number of channels", "it scales the scores", channels)
    if tree.top_k:
        selected = jax.core.min_dim(tree.top_k[0], math.prod(pyramids[1][0].shape[-4:-2]))
        why = "it sizes the next level. Constrain the symbols so that Y * X >= top_k"
        check.static("keys[0]", "min(top_k, Y * X)", why, selected)
    return tracing.jit(_attend, "quadtree_attention", statics=1)(tree, level_weights, *pyramids)


def check_top_k(check: Checks, top_k: Any, levels: int) -> tuple[int, ...]:
    """One count for each level but the finest, which selects nothing."""
    if isinstance(top_k, Sequence | np.ndarray) and np.shape(top_k) == (levels,):
        top_k = top_k[:-1]
    return check.counts("top_k", top_k, levels - 1)


def check_pyramids(check: Checks, **pyramids: Any) -> list[list[Any]]:
    """Checks the `queries`, the `keys` and, if given, the `values`."""
    for name, pyramid in pyramids.items():
        if not isinstance(pyramid, Sequence) or not pyramid:
            check.fail(name, "be a non-empty list of levels", type(pyramid).__name__)
        if len(pyramid) != (count := len(pyramids["queries"])):
            check.fail(name, f"have as many levels as queries, {count}", len(pyramid))
    checked: dict[str, list[Any]] = {name: [] for name in pyramids}
    sizes: dict[str, Any] = {}
    for level in range(len(pyramids["queries"])):
        for name, pyramid in pyramids.items():
            checked[name].append(check.data(f"{name}[{level}]", pyramid[level]))
            check.shape(f"{name}[{level}]", checked[name][-1], _LAYOUTS[name], sizes)
        sizes.update({axis: 2 * sizes[axis] for axis in ("Yq", "Xq", "Y", "X")})
    return list(checked.values())


def _tokens(x: jax.Array) -> jax.Array:
    """Flattens a map `[..., Y, X, H, D]` to `[..., Y * X, H, D]`."""
    return jax.lax.collapse(x, -4, -2)


def _to_siblings(x: jax.Array) -> jax.Array:
    """Groups a map `[..., Y, X, H, D]` into 2 x 2 blocks: `[..., parents, 4, H, D]`."""
    *batch, height, width, heads, channels = x.shape
    x = x.reshape(*batch, height // 2, 2, width // 2, 2, heads, channels).swapaxes(-5, -4)
    return x.reshape(*batch, height * width // 4, 4, heads, channels)


def _to_map(x: jax.Array, height: int, width: int) -> jax.Array:
    """The inverse of `_to_siblings`: `[..., parents, 4, A, B]` to `[..., height, width, A, B]`."""
    *batch, _, _, a, b = x.shape
    x = x.reshape(*batch, height // 2, width // 2, 2, 2, a, b).swapaxes(-5, -4)
    return x.reshape(*batch, height, width, a, b)


def _children(selected: jax.Array, width: int) -> jax.Array:
    """The indices `[..., N, 4 K, H]` of the children of keys `[..., N, K, H]` on a `width` map."""
    y, x = divide(selected, width)
    first = y * 4 * width + x * 2
    steps = jnp.array([0, 1, 2 * width, 2 * width + 1], np.int32)
    return jax.lax.collapse(first[..., None, :] + with_rank(steps[:, None], first.ndim + 1), -3, -1)


def _top_slots(p: jax.Array, count: int) -> jax.Array:
    """The indices along `K` of the `count` largest `p[..., K, H]`. Ties go to the lower index."""
    p = p.swapaxes(-1, -2)
    # top_k is much faster than argsort, but jax 0.12.1 all-gathers a sharded batch to run it.
    if sharding.may_be_partitioned() and not tracing.portable.value:
        slots = jnp.argsort(p, descending=True)[..., :count].astype(jnp.int32)
    else:
        slots = jax.lax.top_k(p, count)[1]
    return slots.swapaxes(-1, -2)


@dataclasses.dataclass(frozen=True)
class Level:
    """One level's attention. Queries are grouped as `[..., N, F]`: `N` parents of `F` siblings.

    At level 0, all queries count as the children of a single parent.
    """

    candidates: jax.Array | None  # [..., N, K, H]: key indices, or None for all keys.
    weights: jax.Array  # [..., N, F, K, H]: each candidate's weight in the message.
    selected: jax.Array | None  # [..., Y, X, top_k, H]: key indices, or None at the last level.


@dataclasses.dataclass(frozen=True)
class Quadtree:
    top_k: tuple[int, ...]
    variant: Variant
    settings: Settings

    def descend(self, queries: Sequence[jax.Array], keys: Sequence[jax.Array]) -> Iterator[Level]:
        query, key = queries[0], keys[0]
        scale = 1 / math.sqrt(max(query.shape[-1], 1))
        z = jnp.einsum("...qhd,...khd->...qkh", _tokens(query), _tokens(key), precision="highest")
        p, candidates = jax.nn.softmax(z[..., None, :, :, :] * scale, axis=-2), None

        for level, count in enumerate(self.top_k):
            slots = _top_slots(jax.lax.stop_gradient(p), min(count, p.shape[-2]))
            best = jnp.take_along_axis(p, slots, axis=-2)
            if candidates is None:
                shape = (*query.shape[:-2], *slots.shape[-2:])
                selected, parents_p = slots.reshape(shape), best.reshape(shape)
            else:
                selected = jnp.take_along_axis(candidates[..., None, :, :], slots, axis=-2)
                selected, parents_p = (_to_map(x, *query.shape[-4:-2]) for x in (selected, best))
            if self.variant == "A":
                # Zero the selected candidates: all that rank at or above the last selected one.
                slot = with_rank(jax.lax.iota(slots.dtype, p.shape[-2])[:, None], p.ndim)
                worst, worst_slot = best[..., -1:, :], slots[..., -1:, :]
                p = jnp.where((p > worst) | ((p == worst) & (slot <= worst_slot)), 0, p)
            yield Level(candidates, p, selected)

            candidates = _children(_tokens(selected), key.shape[-3])
            query, key = queries[level + 1], keys[level + 1]
            siblings = _to_siblings(query * scale)
            z = quadtree_score(siblings, _tokens(key), candidates, **self.settings.as_keywords())
            if self.variant == "A":
                by_parent = z.reshape(*z.shape[:-2], z.shape[-2] // 4, 4, z.shape[-1])
                p = jax.nn.softmax(by_parent, axis=-2) * _tokens(parents_p)[..., None, :, None, :]
                p = p.reshape(z.shape)
            else:
                p = jax.nn.softmax(z, axis=-2)
        yield Level(candidates, p, None)

    def attend(self, weights: jax.Array, *pyramids: Sequence[jax.Array]) -> jax.Array:
        dtype = jnp.result_type(*pyramids[2])
        # Compute in at least float32. Scores rounded to 16 bits would tie and select other keys.
        wide = wide_dtype(jnp.result_type(*jax.tree.leaves(pyramids)))
        queries, keys, values = jax.tree.map(lambda x: x.astype(wide), pyramids)
        shape = (*queries[-1].shape[:-1], values[-1].shape[-1])
        if 0 in shape or 0 in keys[0].shape[:-1]:
            return jnp.zeros_like(values[0], dtype, shape)
        weights = weights.astype(wide)
        for i, level in enumerate(self.descend(queries, keys)):
            value, map_shape = _tokens(values[i]), queries[i].shape[:-1]
            if level.candidates is None:
                message = jnp.einsum(
                    "...nqkh,...khd->...qhd", level.weights, value, precision="highest"
                )
                total = weights[i] * message.reshape(*map_shape, shape[-1])
            else:
                options = self.settings.as_keywords()
                message = quadtree_aggregate(level.weights, value, level.candidates, **options)
                total = _tokens(total)[..., None, :, :] + weights[i] * message
                total = _to_map(total, *map_shape[-3:-1])
        return total.astype(dtype)


def _attend(tree: Quadtree, weights: jax.Array, *pyramids: list[jax.Array]) -> jax.Array:
    arrays, structure = jax.tree.flatten(pyramids)
    rank = arrays[0].ndim

    def attend(*leaves: jax.Array) -> jax.Array:
        batch = leaves[0].shape[:-4]
        maps = [x.reshape(*sharding.fewer_batch_axes(batch), *x.shape[-4:]) for x in leaves[:-1]]
        result = tree.attend(leaves[-1], *jax.tree.unflatten(structure, maps))
        return result.reshape(*batch, *result.shape[-4:])

    def on_one_shard(_: sharding.Shard, *leaves: jax.Array) -> jax.Array:
        spec = sharding.batch_sharding(jax.typeof(leaves[0]), rank - 4, rank)
        return sharding.leave_to_compiler(attend, leaves, spec)

    result = sharding.map_shards(
        on_one_shard,
        [*arrays, weights],
        [*(layout for layout in _LAYOUTS.values() for _ in pyramids[0]), "L"],
        "... Yq Xq H Dv",
        jnp.result_type(*pyramids[2]),
        # A block of coarsest queries and its descendants are independent of all other queries.
        [sharding.Split(axis) for axis in ("Yq", "Xq", "H")],
    )
    return name_result(result, "quadtree_attention")
