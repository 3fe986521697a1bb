"""The XLA forms' scatter-adds as ONNX's `ScatterElements`.

jax2onnx would make them `ScatterND`, in which onnxruntime's threads race on repeated indices and
lose sums (https://github.com/microsoft/onnxruntime/issues/18048).
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive

from jaxdeform._onnx.forms import node

# It has the operands and the parameters of `lax.scatter_add_p`, and is only ever converted.
scatter_add_p = Primitive("jaxdeform_onnx_scatter_add")
scatter_add_p.def_abstract_eval(lambda operand, *_, **__: operand)


def with_own_scatters(x: Any) -> Any:
    """Puts `scatter_add_p` in the place of JAX's throughout a jaxpr. Anything else is unchanged."""
    if isinstance(x, Jaxpr):
        eqns = [
            eqn.replace(
                primitive=scatter_add_p if eqn.primitive.name == "scatter-add" else eqn.primitive,
                params={name: with_own_scatters(value) for name, value in eqn.params.items()},
            )
            for eqn in x.eqns
        ]
        return x.replace(eqns=eqns)
    return x.replace(jaxpr=with_own_scatters(x.jaxpr)) if isinstance(x, ClosedJaxpr) else x


def scatter_add(
    operand: jax.Array, indices: jax.Array, updates: jax.Array, axes: Any
) -> list[jax.Array]:
    """A scatter-add that transposes a gather, whose indices must all be in bounds.

    That gather, applied to the numbers of the operand's elements, says where each update goes.
    """
    windows = iter(updates.shape[axis] for axis in axes.update_window_dims)
    single = (*axes.inserted_window_dims, *axes.operand_batching_dims)
    slice_sizes = [1 if axis in single else next(windows) for axis in range(operand.ndim)]
    gather_axes = jax.lax.GatherDimensionNumbers(
        axes.update_window_dims,
        axes.inserted_window_dims,
        axes.scatter_dims_to_operand_dims,
        axes.operand_batching_dims,
        axes.scatter_indices_batching_dims,
    )
    size = math.prod(operand.shape)
    numbers = jax.lax.iota(jnp.int32, size).reshape(operand.shape)
    targets = jax.lax.gather(numbers, indices, gather_axes, slice_sizes, mode="promise_in_bounds")
    flat = (x.reshape(math.prod(x.shape)) for x in (operand, targets, updates))
    return [node("ScatterElements", (size,), *flat, reduction="add").reshape(operand.shape)]
