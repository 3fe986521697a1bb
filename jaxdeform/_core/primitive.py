"""The one primitive behind every op, with its rules for batching, dead code and lowering.

`jax.interpreters` is outside JAX's compatibility policy. Only this module, `derivatives`, `naming`
and `caller` use it.
"""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import lower_with_sharding_in_types
from jax.interpreters import batching, mlir, partial_eval

from jaxdeform._core import native, passes, sharding
from jaxdeform._core.backends import BACKENDS, Backend
from jaxdeform._core.caller import Caller
from jaxdeform._core.op import Op
from jaxdeform._core.passes import Positions, Wanted
from jaxdeform._core.settings import Settings, xla_is_deterministic


def _compile_eagerly(primitive: Primitive, *param_names: str) -> None:
    jitted = jax.jit(primitive.bind, static_argnames=param_names)

    def run(*arrays: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return jitted(*arrays, **params)

    primitive.def_impl(run)


op_p = Primitive("jaxdeform")
op_p.multiple_results = True
op_p.def_abstract_eval(
    lambda *avals, settings, moving, **params: passes.result_types(*avals, **params)
)
_compile_eagerly(op_p, "op", "wanted", "moving", "mapped", "settings")


def _batch(
    axis: Any, arrays: Any, dims: Any, *, op: Op, mapped: int, **params: Any
) -> tuple[Any, Any]:
    """The mapped axis becomes one more batch axis, of size 1 in what would be costly to copy."""
    if all(dim is None for dim in dims):
        results = op_p.bind(*arrays, op=op, mapped=mapped, **params)
        return results, [None] * len(results)
    # The operand that each array is, or is the tangent of.
    owners = [*range(len(op.operands)), *(params["moving"] or [None])]
    # A shared operand and its tangent keep one shape. Sampled data and its tangent need not.
    shared = set(op.shared) - {i for i, dim in zip(owners, dims, strict=False) if dim is not None}
    arrays = [
        x[None]
        if owner in shared or (dim is None and owner == 0 != op.batch_operand)
        else batching.bdim_at_front(x, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)
        for owner, x, dim in zip(owners, arrays, dims, strict=False)
    ]
    results = op_p.bind(*sharding.vary_alike(arrays), op=op, mapped=mapped + 1, **params)
    return results, [0] * len(results)


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """A gradient that `vjp` gives and nobody takes is not computed."""
    eqn = rest[-1]  # Newer JAX passes more before it.
    if not any(used):
        return [False] * len(eqn.invars), None
    if not all(used):
        kept = [i for i, is_used in enumerate(used) if is_used]
        params = {**eqn.params, "wanted": tuple(eqn.params["wanted"][i] for i in kept)}
        eqn = eqn.replace(params=params, outvars=[eqn.outvars[i] for i in kept])
    return [True] * len(eqn.invars), eqn


def _devices(context: Any) -> int:
    """How many devices XLA may split the computation between."""
    if isinstance(context, mlir.SPMDAxisContext):
        return math.prod(
            n for name, n in context.mesh.shape.items() if name not in context.manual_axes
        )
    return context.num_devices


def _require_deterministic_xla(name: str) -> None:
    if not xla_is_deterministic():
        raise ValueError(
            f"{name}: deterministic_grad=True needs the native kernels on a GPU. In plain JAX, "
            "only XLA_FLAGS=--xla_gpu_deterministic_ops=true makes gradients repeat."
        )


@functools.cache
def _warn_of_fallback(why: str) -> None:
    warnings.warn(
        f"Falling back on plain JAX, which is many times slower: {why}. "
        'Pass implementation="xla" to choose that without a warning.',
        RuntimeWarning,
        stacklevel=2,
    )


def _lower(
    platform: str | None,
    ctx: Any,
    *arrays: Any,
    op: Op,
    wanted: Wanted,
    moving: Positions,
    mapped: int,
    settings: Settings,
) -> Any:
    unsupported = Backend(
        None, why_missing='this platform has no kernels. Use implementation="xla"'
    )
    backend = BACKENDS[platform] if platform else unsupported
    run: Callable[..., list[jax.Array]]
    if backend.module is not None:
        batch, devices = op.batch(ctx.avals_in), _devices(ctx.module_context.axis_context)
        caller = Caller(
            backend,
            op.name,
            op.version,
            passes.direction(wanted, moving),
            batch,
            devices,
            settings.deterministic_grad or xla_is_deterministic(),
        )
        parts = sharding.parts_by_axis(ctx.avals_in[op.batch_operand], devices)[: len(batch)]
        run = functools.partial(native.run_pass, caller=caller, parts=parts)
    elif settings.implementation == "native":
        raise RuntimeError(f'{op.name}: implementation="native" is missing: {backend.why_missing}.')
    else:
        if settings.deterministic_grad and platform in ("cuda", "rocm"):
            _require_deterministic_xla(op.name)
        if platform:
            _warn_of_fallback(backend.why_missing)
        run = passes.plain
    run = functools.partial(run, op=op, wanted=wanted, moving=moving, mapped=mapped)

    # The types are settled, so the passes are traced without them, and never meet a mesh.
    bare_in, bare_out = (
        [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]
        for avals in (ctx.avals_in, ctx.avals_out)
    )
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        results = mlir.lower_fun(run)(ctx.replace(avals_in=bare_in, avals_out=bare_out), *arrays)
    return [
        lower_with_sharding_in_types(ctx, x, aval)
        for x, aval in zip(results, ctx.avals_out, strict=True)
    ]


batching.fancy_primitive_batchers[op_p] = _batch
partial_eval.dce_rules[op_p] = _drop_unused


# A float32 one that refuses to be lowered for a GPU on which XLA's own scatter does not repeat.
# Only lowering knows the platform.
deterministic_one_p = Primitive("jaxdeform_deterministic_one")
deterministic_one_p.def_abstract_eval(lambda *, name: jax.core.ShapedArray((), np.float32))
_compile_eagerly(deterministic_one_p, "name")


def _lower_one(platform: str | None, ctx: Any, *, name: str) -> Any:
    if platform in ("cuda", "rocm"):
        _require_deterministic_xla(name)
    return mlir.lower_fun(lambda: [jnp.float32(1)])(ctx)


for _platform in (None, *BACKENDS):
    mlir.register_lowering(op_p, functools.partial(_lower, _platform), _platform)
    mlir.register_lowering(deterministic_one_p, functools.partial(_lower_one, _platform), _platform)
