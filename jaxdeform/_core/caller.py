"""Custom calls into a backend, as an op's `forward` and `backward` make them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir
from jax.typing import DTypeLike

from jaxdeform._core.backends import Backend
from jaxdeform._core.checks import is_static
from jaxdeform._core.strategies import Scatter, Strategy

Attribute = bool | int | float | str | tuple[int, ...]


class Typed(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...


@dataclasses.dataclass(frozen=True)
class Caller:
    """Makes the calls of one pass of one op, while that is lowered for one backend."""

    backend: Backend
    handler: str
    version: int
    direction: str
    batch: tuple[int, ...]
    devices: int  # That XLA may split the batch between.
    deterministic: bool

    @property
    def strategy(self) -> Strategy:
        return self.backend.strategy

    @property
    def scatter(self) -> Scatter:
        return self.strategy.reproducible_scatter if self.deterministic else self.strategy.scatter

    def merge(self, x: jax.Array, *axes: int) -> jax.Array:
        """`x`, broadcast over the batch, with the rest of its axes reshaped to `axes`."""
        full = jnp.broadcast_to(x, (*self.batch, *x.shape[len(self.batch) :]))
        return full.reshape(*self.batch, *axes)

    def empty(self, dtype: DTypeLike, *axes: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*self.batch, *axes), dtype)

    def shared_axes(self, x: jax.Array) -> tuple[int, ...]:
        """The batch axes over which `x` is broadcast."""
        return tuple(i for i, size in enumerate(self.batch) if x.shape[i] != size)

    def examples(self) -> int:
        """The size of the batch, for tuning. A symbolic axis counts as 8."""
        return math.prod(size if isinstance(size, int) else 8 for size in self.batch)

    def call(
        self,
        operands: Mapping[str, jax.Array],
        results: Mapping[str, Typed],
        **attributes: Attribute,
    ) -> dict[str, jax.Array]:
        """Calls the handler. `cpp/call.h` gives the convention.

        Args:
          operands: arrays by name.
          results: anything with a shape and a dtype, by name. One that has an operand's name is
            that operand, updated in place.
          **attributes: static options.
        """
        # Symbolic sizes travel as the shape of an empty operand.
        sizes = {name: x if isinstance(x, tuple) else (x,) for name, x in attributes.items()}
        symbolic = {name: x for name, x in sizes.items() if not is_static(*x)}
        attributes = {name: x for name, x in attributes.items() if name not in symbolic}
        operands = dict(operands) | {
            f"{name}_as_shape": jnp.zeros((*self.batch, 0, *sizes), jnp.int32)
            for name, sizes in symbolic.items()
        }
        names = {"operands": " ".join(operands), "results": " ".join(results)}
        target = self.backend.target(self.handler, self.version, self.direction)
        values = _primitive(target).bind(
            *operands.values(),
            target=target,
            results=tuple((tuple(x.shape), np.dtype(x.dtype)) for x in results.values()),
            aliases=tuple(
                (list(operands).index(name), i)
                for i, name in enumerate(results)
                if name in operands
            ),
            attributes=tuple({**attributes, **names, "batch_rank": len(self.batch)}.items()),
        )
        if self.strategy.fences_results:
            values = [jax.lax.optimization_barrier(x) for x in values]
        return dict(zip(results, values, strict=True))


def _sharding_rule(ctx: Any, batch: Sequence[int]) -> Any:
    """Ties the batch axes of all buffers together, and no others."""
    sizes = list(batch)
    fresh = itertools.count(len(batch))

    def mapping(aval: Any) -> Any:
        own = aval.shape[len(batch) :]
        sizes.extend(own)
        factors = [*range(len(batch)), *(next(fresh) for _ in own)]
        return sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get([i]) for i in factors])

    operands, results = ([mapping(a) for a in avals] for avals in (ctx.avals_in, ctx.avals_out))
    # A size only matters to an axis that is made of several factors.
    sizes = [size if is_static(size) else 2**30 for size in sizes]
    return sdy.OpShardingRuleAttr.get(sizes, operands, results, is_custom=True)


def _lower_call(
    ctx: Any, *operands: ir.Value, target: str, results: Any, aliases: Any, attributes: Any
) -> Any:
    config = {k: np.array(v, np.int64) if isinstance(v, tuple) else v for k, v in attributes}
    shapes = [aval.shape for aval in (*ctx.avals_in, *ctx.avals_out)]
    # XLA can split the batch axes that all buffers have in full, up to the first that one lacks.
    by_axis = itertools.islice(zip(*shapes, strict=False), int(config["batch_rank"]))
    batch = [sizes[0] for sizes in itertools.takewhile(lambda own: len(set(own)) == 1, by_axis)]
    extra = {}
    # Without these attributes XLA gathers a sharded batch onto every device.
    if batch:
        frontend, sharding_rule = {"num_batch_dims": str(len(batch))}, _sharding_rule(ctx, batch)
        if all(is_static(*shape) for shape in shapes):
            extra["sdy.sharding_rule"] = sharding_rule
        else:
            # Until its sizes are known the call has extra operands, for which Shardy would refuse
            # the rule. As text, the form in which it travels through XLA, it is read only later.
            frontend["xla.sdy.sharding_rule"] = str(sharding_rule)
        extra["mhlo.frontend_attributes"] = mlir.ir_attribute(frontend)
    rule = jax.ffi.ffi_lowering(
        target, operand_output_aliases=dict(aliases), extra_attributes=extra
    )
    return rule(ctx, *operands, **config)


@functools.cache
def _primitive(target: str) -> Primitive:
    """One for each target, since XLA, and so a profile, names an instruction after its primitive.

    It is only ever bound while an op is being lowered, so no transformation meets it.
    """
    call_p = Primitive(target)
    call_p.multiple_results = True
    call_p.def_abstract_eval(lambda *_, results, **__: [jax.core.ShapedArray(*r) for r in results])
    mlir.register_lowering(call_p, _lower_call)
    return call_p
