"""Runs an op on each device's share of an Explicit mesh, and keeps types in step in `shard_map`."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

MeshAxes = tuple[str, ...]


class Split(NamedTuple):
    """Axes along which an op can be cut into independent parts, all into the same number.

    The parts' results are joined if the result has one of the axes, and summed if not.

    Attributes:
      axes: their names, separated by spaces.
      groups: a count that the number of parts must divide, as it must each axis.
    """

    axes: str
    groups: int = 0


@dataclasses.dataclass(frozen=True)
class Shard:
    """The share of the device that runs the code: the mesh axes that cut each named axis."""

    mesh_axes: Mapping[str, MeshAxes]

    def count(self, axis: str) -> int:
        return math.prod(map(jax.lax.axis_size, self.mesh_axes.get(axis, ())))

    def index(self, axis: str) -> jax.Array:
        return jax.lax.axis_index(self.mesh_axes[axis])


def _explicit_mesh(operands: Sequence[Any]) -> Any:
    meshes = (jax.typeof(x).sharding.mesh for x in operands)
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def _within(mesh: Any) -> contextlib.AbstractContextManager[Any]:
    # Arrays can carry an Explicit mesh that nobody has set.
    unset = jax.sharding.get_abstract_mesh().empty
    return jax.sharding.use_abstract_mesh(mesh) if unset else contextlib.nullcontext()


def may_be_partitioned() -> bool:
    """Whether XLA might split what is being traced. `in_shardings` alone leaves no sign of it."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.device_count() > 1 if mesh.empty else not mesh.are_all_axes_manual


def fewer_batch_axes(batch: tuple[int, ...]) -> tuple[int, ...]:
    """A batch with its axes merged, for plain JAX: XLA's CPU products and sums crash at rank 8.

    Merging a sharded axis into the one before it moves data. So where XLA may split the
    computation, the second axis stays apart.
    """
    kept = 1 if may_be_partitioned() else 0
    return (*batch[:kept], math.prod(batch[kept:])) if len(batch) > kept + 1 else batch


def batch_sharding(x: Any, batch_rank: int, rank: int) -> NamedSharding:
    """The sharding of an array of `rank` axes whose batch is sharded as that of the type `x`."""
    spec = PartitionSpec(*x.sharding.spec.partitions[:batch_rank], *[None] * (rank - batch_rank))
    return NamedSharding(x.sharding.mesh, spec)


def vary_alike(operands: Sequence[Any]) -> list[Any]:
    """Inside `shard_map`, makes all operands vary over the same axes.

    This happens outside the primitive, so JAX derives the collectives that the gradients need.
    """
    manual = [jax.typeof(x).manual_axis_type for x in operands]
    if partial := frozenset().union(*(kind.unreduced for kind in manual)):
        raise ValueError(
            f"jaxdeform: an operand is unreduced over the manual axes {sorted(partial)}, and the "
            "ops are not linear. Sum it with jax.lax.psum first."
        )
    union = frozenset().union(*(kind.varying | kind.reduced for kind in manual))

    def vary(x: Any, kind: Any) -> Any:
        for axes in kind.reduced, union - kind.varying - kind.reduced:
            x = jax.lax.pcast(x, tuple(sorted(axes)), to="varying") if axes else x
        return x

    return [vary(x, kind) for x, kind in zip(operands, manual, strict=True)]


def broadcast(x: jax.Array, like: Any) -> jax.Array:
    """`x` with the shape and the sharding of the type `like`."""
    if x.shape == like.shape:
        return x
    if not like.sharding.mesh.explicit_axes:
        return jnp.broadcast_to(x, like.shape)
    with _within(like.sharding.mesh):
        return jnp.broadcast_to(x, like.shape, out_sharding=like.sharding)


def common_type(x: Any, y: Any) -> Any:
    """The type to which two types of one rank broadcast."""
    larger = [(y if size == 1 else x) for size in x.shape]
    spec = PartitionSpec(*(t.sharding.spec.partitions[axis] for axis, t in enumerate(larger)))
    mesh = x.sharding.mesh if y.sharding.mesh.empty else y.sharding.mesh
    shape = tuple(t.shape[axis] for axis, t in enumerate(larger))
    return x.update(shape=shape, sharding=NamedSharding(mesh, spec))


def leave_to_compiler(
    f: Callable[..., jax.Array], operands: Sequence[Any], result: NamedSharding
) -> jax.Array:
    """Calls `f` on a shard's operands with Explicit axes made Auto: gathers have no typing rule."""
    if (mesh := _explicit_mesh(operands)) is None:
        return f(*operands)
    automatic = functools.partial(
        jax.sharding.auto_axes, axes=mesh.explicit_axes, out_sharding=result
    )
    # Constants and residuals that left `f` would come back through `shard_map` with Explicit types.
    f = jax.checkpoint(automatic(jax.jit(f))) if mesh.manual_axes else automatic(f)
    with _within(mesh):
        return f(*operands)


def _parts(mesh: Any, mesh_axes: MeshAxes) -> int:
    return math.prod(mesh.shape[name] for name in mesh_axes)


def _mesh_axes(x: Any) -> list[MeshAxes]:
    """The Explicit mesh axes that cut each axis of the type `x`."""
    spec = x.sharding.spec.partitions
    return [part if isinstance(part, tuple) else (part,) if part else () for part in spec]


def parts_by_axis(x: Any, devices: int) -> tuple[int, ...]:
    """The most parts into which XLA may cut each axis of the type `x`, on so many devices."""
    mesh = x.sharding.mesh
    automatic = max(devices // _parts(mesh, mesh.explicit_axes), 1)
    return tuple(_parts(mesh, names) * automatic for names in _mesh_axes(x))


def _choose_cuts(
    mesh: Any, operands: Sequence[Any], names: Sequence[Sequence[str]], splits: Sequence[Split]
) -> dict[str, MeshAxes]:
    """Gives each split the mesh axes of the first operand that is sharded along it."""
    cuts: dict[str, MeshAxes] = {}
    taken: set[str] = set()
    for split in splits:
        found = [
            (size, mesh_axes)
            for x, axes in zip(map(jax.typeof, operands), names, strict=True)
            for name, size, mesh_axes in zip(axes, x.shape, _mesh_axes(x), strict=True)
            if name in split.axes.split()
        ]
        sizes = [split.groups, *(size for size, _ in found)]
        for _, mesh_axes in found:
            count = _parts(mesh, mesh_axes)
            if mesh_axes and taken.isdisjoint(mesh_axes) and all(n % count == 0 for n in sizes):
                cuts |= dict.fromkeys(split.axes.split(), mesh_axes)
                taken.update(mesh_axes)
                break
    return cuts


def map_shards(
    f: Callable[..., jax.Array],
    operands: Sequence[Any],
    layouts: Sequence[str],
    result_layout: str,
    splits: Sequence[Split],
) -> jax.Array:
    """`f(shard, *operands)`, on each device's own share where the mesh has Explicit axes.

    The batch and the `splits` stay as the operands' types have them sharded. Any other axis is made
    whole, and so is any partial sum: the kernels know nothing of `reduced` and `unreduced`.

    Args:
      f: gets a `Shard`, and operands that vary alike.
      operands: of which the first has the batch.
      layouts: each operand's axes, such as `"... S H D"`.
      result_layout: the result's.
      splits: those that come first get a mesh axis that several ask for.
    """
    if (mesh := _explicit_mesh(operands)) is None:
        return f(Shard({}), *vary_alike(operands))
    batch = [f"batch{i}" for i in range(operands[0].ndim + 1 - len(layouts[0].split()))]
    *names, result_names = (
        layout.replace("...", " ".join(batch)).split() for layout in (*layouts, result_layout)
    )
    # JAX cannot lower the gradient of one `shard_map` inside another.
    splits = [*map(Split, batch), *(() if mesh.manual_axes else splits)]
    chosen = _choose_cuts(mesh, operands, names, splits)
    # A cut into one part only shows in the type, and jax 0.10.2 cannot compile its `shard_map`.
    cuts = {axis: own for axis, own in chosen.items() if axis in batch or _parts(mesh, own) > 1}
    *specs, result_spec = (PartitionSpec(*map(cuts.get, own)) for own in (*names, result_names))
    summed = sum(sorted(set(cuts.values()) - set(map(cuts.get, result_names))), ())

    def run(*shares: jax.Array) -> jax.Array:
        return jax.lax.psum(f(Shard(cuts), *vary_alike(shares)), summed)

    with _within(mesh):
        placed = [
            jax.sharding.reshard(x, NamedSharding(mesh, spec))
            for x, spec in zip(operands, specs, strict=True)
        ]
        if cuts.keys() <= set(batch):  # XLA splits that itself, as it does on an Auto mesh.
            result = f(Shard({}), *vary_alike(placed))
        else:
            # The other mesh axes stay as they are: `vmap` may have one for its own axis.
            manual = set().union(*cuts.values())
            result = jax.shard_map(
                run, in_specs=tuple(specs), out_specs=result_spec, axis_names=manual
            )(*placed)
        if cuts == chosen:
            return result
        typed = PartitionSpec(*map(chosen.get, result_names))
        return jax.sharding.reshard(result, NamedSharding(mesh, typed))
