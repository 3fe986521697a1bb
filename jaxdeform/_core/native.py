"""Runs a pass by native calls: reshapes its arrays to the kernels' buffers, and back."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxdeform._core import passes
from jaxdeform._core.caller import Caller
from jaxdeform._core.checks import is_static
from jaxdeform._core.op import Buffers, Op, Shape, wide_dtype
from jaxdeform._core.operands import Operand
from jaxdeform._core.passes import Pass
from jaxdeform._core.runs import Runs


def run_pass(*arrays: Any, caller: Caller, parts: Shape, op: Op, pass_: Pass) -> list[jax.Array]:
    """`parts` gives, for each batch axis, the most shards that XLA may split it into."""
    types = passes.result_types(*map(jax.typeof, arrays), op=op, pass_=pass_)
    if passes.is_empty([*arrays, *types]):
        return [jnp.zeros(t.shape, t.dtype) for t in types]
    count, positions = len(op.operands), pass_.positions
    operands = passes.unshare(arrays[:count], op, [i for i in pass_.gradients if i], pass_.mapped)
    derivatives = types if pass_.gradients else arrays[count:]
    of_data = [derivatives[0]] if 0 in positions else []
    fold = _Fold.plan(op, caller.batch, parts, [*of_data, *(operands[i] for i in (0, *op.shared))])
    buffers, roles = fold.buffers(operands), [op.operands[i].role for i in positions]
    names = [f"{role}_grad" for role in roles] if pass_.gradients else ["output"]
    final_shapes = {name: t.shape for name, t in zip(names, types, strict=True)}
    caller = dataclasses.replace(caller, batch=fold.runs.blocks, final_shapes=final_shapes)

    if pass_.direction == "backward":
        shapes: dict[str, Any] = {role: buffers[role] for role in roles}
        if "data" in roles:
            shapes["data"] = fold.data_gradient(caller, types[0].shape, buffers["data"])
        gradients = op.backward(caller, buffers, fold.queries(arrays[count]), shapes)
        results = [
            fold.unfold_gradient(op.operands[i], gradients[role], t.shape)
            for i, role, t in zip(positions, roles, types, strict=True)
        ]
    elif pass_.direction == "tangent":
        tangents = fold.buffers(passes.replace(operands, positions, derivatives))
        tangent = op.tangent(caller, buffers, {role: tangents[role] for role in roles})
        results = [fold.runs.join(tangent, types[0].shape)]
    else:
        results = [fold.runs.join(op.forward(caller, buffers), types[0].shape)]
    return [x.astype(t.dtype) for x, t in zip(results, types, strict=True)]


@dataclasses.dataclass(frozen=True)
class _Fold:
    """Turns examples that share the data into one example with all of their queries.

    This is possible only if they also share the data's derivative and the shared operands. Along
    any other batch axis that the data lacks, the kernels broadcast the data themselves.
    """

    op: Op
    runs: Runs
    is_sharded: bool

    @classmethod
    def plan(cls, op: Op, batch: Shape, parts: Shape, not_by_query: list[Any]) -> "_Fold":
        def blocks(axis: int, size: int) -> int:
            if any(x.shape[axis] != 1 for x in not_by_query):
                return size
            if is_static(size):
                return math.gcd(size, parts[axis])
            return size if parts[axis] > 1 else 1

        runs = Runs(batch, tuple(blocks(axis, size) for axis, size in enumerate(batch)))
        return cls(op, runs, is_sharded=math.prod(parts) > 1)

    def queries(self, x: jax.Array) -> jax.Array:
        """Reshapes `[*batch, Q, ...]` to `[*blocks, length of a run * Q, ...]`."""
        if self.runs.blocks == self.runs.batch:
            return x
        queries, *rest = x.shape[len(self.runs.batch) :]
        queries *= math.prod(self.runs.lengths)
        return self.runs.split(x).reshape(*self.runs.blocks, queries, *rest)

    def buffers(self, operands: list[jax.Array]) -> Buffers:
        (role, data), *others = self.op.buffers(*operands).items()
        if self.is_sharded:  # XLA splits only the axes that all buffers have in full.
            data = jnp.broadcast_to(data, (*self.runs.blocks, *data.shape[len(self.runs.blocks) :]))
        return {role: data} | {
            role: x if i in self.op.shared else self.queries(x)
            for i, (role, x) in enumerate(others, 1)
        }

    def data_gradient(self, caller: Caller, shape: Shape, data: jax.Array) -> jax.ShapeDtypeStruct:
        """The type of the kernels' data gradient, which is afterwards summed to `shape`."""
        batch, axes = shape[: len(caller.batch)], data.shape[len(caller.batch) :]
        # Examples cannot add to one gradient from several devices, or in a fixed order on a GPU.
        if batch != caller.batch and (self.is_sharded or caller.deterministic):
            return caller.empty(wide_dtype(data.dtype), *axes)
        # A GPU's workspace is sized for each example, so a symbolic batch cannot share sums in it.
        is_wide = batch != caller.batch and caller.backend.is_gpu and not is_static(*caller.batch)
        dtype = wide_dtype(data.dtype) if is_wide else data.dtype
        return jax.ShapeDtypeStruct((*batch, *axes), dtype)

    def unfold_gradient(self, operand: Operand, x: jax.Array, shape: Shape) -> jax.Array:
        if operand.role == "data":
            axes = [axis for axis in range(len(self.runs.batch)) if x.shape[axis] != shape[axis]]
            return jax.lax.reduce_sum(x, axes).reshape(shape)
        return x.reshape(shape) if operand.is_shared else self.runs.join(x, shape)
