"""An op's three passes under one signature: their result types, and their plain JAX forms.

With neither `wanted` nor `moving`, the pass is the forward one.
- Backward: `wanted` holds the positions of the operands whose gradients are the results, and the
  cotangent follows the operands.
- Tangent: `moving` holds the positions of the operands that have tangents. Those follow the
  operands, each shaped as its operand.

`mapped` counts the leading batch axes that `vmap` added to the pass. A shared operand has a
gradient for each index along those, and is broadcast along them only if that gradient is wanted.

Sampled data that `vmap` left unmapped has size 1 along that batch axis, and so has an unmapped
tangent of it. Along such an axis that is not one of the `mapped`, its gradient is summed.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxdeform._core import sharding, tracing
from jaxdeform._core.op import Op

Positions = tuple[int, ...]
Wanted = Positions | None

# Elements of an operand from which one example's work outweighs a step of a loop.
LARGE_EXAMPLE = 1 << 17


def direction(wanted: Wanted, moving: Positions) -> str:
    return "backward" if wanted is not None else "tangent" if moving else "forward"


def _gradient_type(operand: Any, batched: Any, mapped: int) -> Any:
    spec = PartitionSpec(
        *batched.sharding.spec.partitions[:mapped], *operand.sharding.spec.partitions[mapped:]
    )
    return operand.update(
        shape=(*batched.shape[:mapped], *operand.shape[mapped:]),
        sharding=batched.sharding.update(spec=spec),
        weak_type=False,
    )


def result_types(*avals: Any, op: Op, wanted: Wanted, mapped: int) -> list[Any]:
    data, batched = avals[0], avals[op.batch_operand]
    if wanted is not None:
        return [_gradient_type(avals[i], batched, mapped) for i in wanted]
    shape = op.result_shape(*avals[: len(op.operands)])
    spec = sharding.batch_sharding(batched, op.batch_rank(data), len(shape))
    return [data.update(shape=shape, sharding=spec, weak_type=False)]


def replace(values: Sequence[Any], positions: Sequence[int], new: Sequence[Any]) -> list[Any]:
    changes = dict(zip(positions, new, strict=True))
    return [changes.get(i, x) for i, x in enumerate(values)]


def is_empty(arrays: Sequence[Any]) -> bool:
    return any(0 in x.shape for x in arrays)


def _map_large_examples(op: Op, operands: Sequence[Any]) -> jax.Array:
    """The plain form, an example at a time where that is faster and gathers no sharded batch."""
    rank = op.batch_rank(operands[0])
    count = math.prod(batch := operands[0].shape[:rank])
    may_loop = all(tracing.may_loop(*x.shape) for x in operands)
    size = max(math.prod(x.shape[rank:]) for x in operands) if may_loop else 0
    if op.is_elementwise or size < LARGE_EXAMPLE or count == 1 or sharding.may_be_partitioned():
        return op.plain(op.buffers(*operands))
    batched = [i for i, x in enumerate(operands) if math.prod(x.shape[:rank]) > 1]
    shared = [x if i in batched else x.reshape(x.shape[rank:]) for i, x in enumerate(operands)]
    mapped = [jnp.broadcast_to(operands[i], (*batch, *operands[i].shape[rank:])) for i in batched]
    return jax.lax.map(
        lambda example: op.plain(op.buffers(*replace(shared, batched, example))),
        [x.reshape(count, *x.shape[rank:]) for x in mapped],
    )


def _merge_batch(op: Op, operands: Sequence[Any]) -> Sequence[Any]:
    batch = op.batch(operands)
    rank, merged = len(batch), sharding.fewer_batch_axes(batch)
    if merged == batch or op.is_elementwise:
        return operands

    def merge(x: jax.Array) -> jax.Array:
        axes = x.shape[rank:]
        if x.shape[:rank] == (1,) * rank:
            return x.reshape(*[1] * len(merged), *axes)
        return jnp.broadcast_to(x, (*batch, *axes)).reshape(*merged, *axes)

    return [merge(x) for x in operands]


def _share_data(op: Op, *operands: Any) -> jax.Array:
    """The plain form, under a `vmap` that leaves the data unmapped along each axis it lacks."""
    for axis, size in enumerate(op.batch(operands)):
        if operands[0].shape[axis] != size:
            axes = [axis if x.shape[axis] == size else None for x in operands]
            arrays = [x if x.shape[axis] == size else x.squeeze(axis) for x in operands]
            return jax.vmap(functools.partial(_share_data, op), axes, axis)(*arrays)
    return _map_large_examples(op, _merge_batch(op, operands)).reshape(op.result_shape(*operands))


def plain_forward(op: Op, *operands: Any) -> jax.Array:
    (result,) = result_types(*map(jax.typeof, operands), op=op, wanted=None, mapped=0)

    def forward(*arrays: Any) -> jax.Array:
        if is_empty([*arrays, result]):
            return jnp.zeros_like(arrays[0], shape=result.shape)
        return _share_data(op, *arrays).astype(result.dtype)

    return sharding.leave_to_compiler(forward, operands, result.sharding)


def unshare(arrays: Sequence[Any], op: Op, positions: Sequence[int], mapped: int) -> list[Any]:
    """Gives each operand at these `positions` the shape of its gradient."""
    batched = jax.typeof(arrays[op.batch_operand])
    types = [_gradient_type(jax.typeof(arrays[i]), batched, mapped) for i in positions]
    copies = [sharding.broadcast(arrays[i], t) for i, t in zip(positions, types, strict=True)]
    return replace(arrays, positions, copies)


def plain(*arrays: Any, op: Op, wanted: Wanted, moving: Positions, mapped: int) -> list[jax.Array]:
    positions, count = wanted or moving, len(op.operands)
    operands, derivatives = unshare(arrays[:count], op, wanted or (), mapped), [*arrays[count:]]
    if 0 in moving:
        common = sharding.common_type(jax.typeof(operands[0]), jax.typeof(derivatives[0]))
        operands[0], derivatives[0] = (
            sharding.broadcast(x[0], common) for x in (operands, derivatives)
        )

    def forward(*chosen: Any) -> jax.Array:
        return plain_forward(op, *replace(operands, positions, chosen))

    chosen = [operands[i] for i in positions]
    if wanted is not None:
        return list(jax.vjp(forward, *chosen)[1](*derivatives))
    return [jax.jvp(forward, chosen, derivatives)[1] if moving else forward()]
