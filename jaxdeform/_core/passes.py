"""An op's two passes under one signature, in plain JAX and by native calls.

`wanted` is `None` for the forward pass. For the backward pass it holds the positions of the
operands whose gradients are the results, and the cotangent follows the operands.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxdeform._core import sharding
from jaxdeform._core.native import Native
from jaxdeform._core.op import Op

Wanted = tuple[int, ...] | None


def result_types(*avals: Any, op: Op, wanted: Wanted) -> list[Any]:
    if wanted is not None:
        return [avals[i].update(weak_type=False) for i in wanted]
    data, shape = avals[0], op.result_shape(*avals)
    spec = sharding.batch_sharding(data, op.batch_rank(data), len(shape))
    return [data.update(shape=shape, sharding=spec, weak_type=False)]


def replace(values: Sequence[Any], positions: Sequence[int], new: Sequence[Any]) -> list[Any]:
    changes = dict(zip(positions, new, strict=True))
    return [changes.get(i, x) for i, x in enumerate(values)]


def _is_empty(arrays: Sequence[Any]) -> bool:
    return any(0 in x.shape for x in arrays)


def _plain_forward(op: Op, *operands: Any) -> jax.Array:
    data, shape = operands[0], op.result_shape(*operands)

    def forward(*arrays: Any) -> jax.Array:
        if _is_empty(arrays) or 0 in shape:
            return jnp.zeros_like(arrays[0], shape=shape)
        return op.plain(*arrays).astype(data.dtype)

    return sharding.leave_to_compiler(forward, operands, op.batch_rank(data), len(shape))


def plain(*arrays: Any, op: Op, wanted: Wanted) -> list[jax.Array]:
    if wanted is None:
        return [_plain_forward(op, *arrays)]
    *operands, cotangent = arrays
    _, pull_back = jax.vjp(
        lambda *own: _plain_forward(op, *replace(operands, wanted, own)),
        *(operands[i] for i in wanted),
    )
    return list(pull_back(cotangent))


def by_native_calls(*arrays: Any, native: Native, op: Op, wanted: Wanted) -> list[jax.Array]:
    types = result_types(*map(jax.typeof, arrays), op=op, wanted=wanted)
    if _is_empty([*arrays, *types]):
        return [jnp.zeros(t.shape, t.dtype) for t in types]
    if wanted is None:
        results = [op.forward(native, *arrays)]
    else:
        results = op.backward(native, wanted, arrays[-1], *arrays[:-1])
    return [x.reshape(t.shape).astype(t.dtype) for x, t in zip(results, types, strict=True)]
