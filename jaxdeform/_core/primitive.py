"""The one primitive behind every op, with its rules for batching, dead code and lowering.

`jax.interpreters` is outside JAX's compatibility policy. Only this module, `derivatives`, `naming`,
`caller` and `explain` use it.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import lower_with_sharding_in_types
from jax.interpreters import batching, mlir, partial_eval

from jaxdeform._core import passes, sharding
from jaxdeform._core.backends import BACKENDS
from jaxdeform._core.lowering import Lowering, require_deterministic_xla
from jaxdeform._core.op import Op
from jaxdeform._core.passes import Pass
from jaxdeform._core.settings import Settings


def _compile_eagerly(primitive: Primitive, *param_names: str) -> None:
    jitted = jax.jit(primitive.bind, static_argnames=param_names)

    def run(*arrays: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return jitted(*arrays, **params)

    primitive.def_impl(run)


op_p = Primitive("jaxdeform")
op_p.multiple_results = True
op_p.def_abstract_eval(lambda *avals, settings, **params: passes.result_types(*avals, **params))
_compile_eagerly(op_p, "op", "pass_", "settings")


def _batch(
    axis: Any, arrays: Any, dims: Any, *, op: Op, pass_: Pass, settings: Settings
) -> tuple[Any, Any]:
    """The mapped axis becomes a batch axis. Unmapped data and shared operands get size 1 there."""
    if all(dim is None for dim in dims):
        results = op_p.bind(*arrays, op=op, pass_=pass_, settings=settings)
        return results, [None] * len(results)
    # For each array, the position of the operand that it is, or whose tangent it is.
    owners = [*range(len(op.operands)), *(pass_.tangents or [None])]
    # A shared operand must have the same shape as its tangent, so it keeps size 1 only if neither
    # is mapped. Sampled data and its tangent may differ.
    shared = set(op.shared) - {i for i, dim in zip(owners, dims, strict=False) if dim is not None}
    arrays = [
        x[None]
        if owner in shared or (dim is None and owner in op.broadcast)
        else batching.bdim_at_front(x, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)
        for owner, x, dim in zip(owners, arrays, dims, strict=False)
    ]
    pass_ = dataclasses.replace(pass_, mapped=pass_.mapped + 1)
    results = op_p.bind(*sharding.vary_alike(arrays), op=op, pass_=pass_, settings=settings)
    return results, [0] * len(results)


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Dead code elimination: a backward pass computes only the gradients that are used."""
    eqn = rest[-1]  # jax 0.12 passes `live_ins` before it, and jax 0.10.2 does not.
    if not any(used):
        return [False] * len(eqn.invars), None
    if not all(used):
        kept = [i for i, is_used in enumerate(used) if is_used]
        pass_ = eqn.params["pass_"]
        params = {**eqn.params, "pass_": pass_.at(pass_.positions[i] for i in kept)}
        eqn = eqn.replace(params=params, outvars=[eqn.outvars[i] for i in kept])
    return [True] * len(eqn.invars), eqn


def _devices(context: Any) -> int:
    """How many devices XLA may split the computation between."""
    if isinstance(context, mlir.SPMDAxisContext):
        return math.prod(
            n for name, n in context.mesh.shape.items() if name not in context.manual_axes
        )
    return context.num_devices


def _lower(
    platform: str | None, ctx: Any, *arrays: Any, op: Op, pass_: Pass, settings: Settings
) -> Any:
    devices = _devices(ctx.module_context.axis_context)
    lowering = Lowering(platform, devices, tuple(ctx.avals_in), op, pass_, settings)
    run = functools.partial(lowering.run, lowering.choose())
    if settings.recorder and lowering.has_kernel and lowering.backend.module and lowering.device:
        record = functools.partial(settings.recorder, lowering)
        mlir.lower_fun(record)(ctx.replace(avals_out=[]), *arrays)
    bare_in, bare_out = (
        [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]
        for avals in (ctx.avals_in, ctx.avals_out)
    )
    with lowering.tracing():
        results = mlir.lower_fun(run)(ctx.replace(avals_in=bare_in, avals_out=bare_out), *arrays)
    return [
        lower_with_sharding_in_types(ctx, x, aval)
        for x, aval in zip(results, ctx.avals_out, strict=True)
    ]


batching.fancy_primitive_batchers[op_p] = _batch
partial_eval.dce_rules[op_p] = _drop_unused


# The constant 1.0. Its GPU lowering raises unless XLA's deterministic-ops flag is set. It is a
# primitive because the platform is not known before lowering.
deterministic_one_p = Primitive("jaxdeform_deterministic_one")
deterministic_one_p.def_abstract_eval(lambda *, name: jax.core.ShapedArray((), np.float32))
_compile_eagerly(deterministic_one_p, "name")


def _lower_one(platform: str | None, ctx: Any, *, name: str) -> Any:
    require_deterministic_xla(name, platform)
    return mlir.lower_fun(lambda: [jnp.float32(1)])(ctx)


for _platform in (None, *BACKENDS):
    mlir.register_lowering(op_p, functools.partial(_lower, _platform), _platform)
    mlir.register_lowering(deterministic_one_p, functools.partial(_lower_one, _platform), _platform)
