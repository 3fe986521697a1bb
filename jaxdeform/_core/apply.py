"""Applies an op to checked operands: `custom_vjp` over the primitive, or the plain form."""

import dataclasses
import functools
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jaxdeform._core import passes, sharding
from jaxdeform._core.op import Op
from jaxdeform._core.primitive import deterministic_one_p, op_p
from jaxdeform._core.settings import Settings


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Wanted:
    positions: tuple[int, ...]


def _bind(op: Op, settings: Settings, *operands: Any) -> jax.Array:
    return op_p.bind(*operands, op=op, wanted=None, settings=settings)[0]


def _forward(op: Op, settings: Settings, *primals: Any) -> tuple[jax.Array, Any]:
    operands = [primal.value for primal in primals]
    wanted = tuple(i for i, x in enumerate(primals) if x.perturbed and i in op.differentiable)
    return _bind(op, settings, *operands), (operands, _Wanted(wanted))


def _backward(op: Op, settings: Settings, residuals: Any, cotangent: Any) -> tuple[Any, ...]:
    operands, wanted = residuals[0], residuals[1].positions
    zeros = (None,) * len(operands)
    if not wanted or isinstance(cotangent, SymbolicZero):
        return zeros
    gradients = op_p.bind(*operands, cotangent, op=op, wanted=wanted, settings=settings)
    return tuple(passes.replace(zeros, wanted, gradients))


_native = jax.custom_vjp(_bind, nondiff_argnums=(0, 1))
_native.defvjp(_forward, _backward, symbolic_zeros=True)


@functools.partial(jax.jit, static_argnums=(0, 1))
def apply(op: Op, settings: Settings, *operands: Any) -> jax.Array:
    """Runs `op`. Shared operands come without batch axes, and absent ones as `None`."""
    batch_rank = op.batch_rank(operands[0])
    arrays = [
        jax.lax.expand_dims(x, range(batch_rank)) if i in op.shared else x
        for i, x in enumerate(operands)
        if x is not None
    ]
    arrays = sharding.align(arrays, batch_rank)
    if settings.implementation != "xla":
        return _native(op, settings, *arrays)
    result = passes.plain(*arrays, op=op, wanted=None)[0]
    if settings.deterministic_grad:
        result *= deterministic_one_p.bind(name=op.name).astype(result.dtype)
    return result
