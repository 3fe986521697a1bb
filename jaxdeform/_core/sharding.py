"""Runs an op on each shard of an Explicit mesh, and matches operand types in `shard_map`."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxdeform._core import tracing

MeshAxes = tuple[str, ...]


class Split(NamedTuple):
    """Array axes that can be sharded together so that each device runs the op independently.

    All of the axes get the same number of shards. The shards' results are concatenated if the
    result has one of these axes, and summed otherwise.

    Attributes:
      axes: the axes' names, separated by spaces.
      groups: a group count. The number of shards must divide it, as well as each axis's size.
    """

    axes: str
    groups: int = 0


@dataclasses.dataclass(frozen=True)
class Shard:
    """The current device's shard.

    Attributes:
      mesh_axes: for each array axis that `map_shards` cut, its mesh axes.
      outer_cuts: the mesh axes over which the user's `shard_map` may have cut some array axis, the
        likeliest first. The types do not say which array axis that was.
    """

    mesh_axes: Mapping[str, MeshAxes]
    outer_cuts: Sequence[MeshAxes] = ()

    def count(self, axis: str) -> int:
        return math.prod(map(jax.lax.axis_size, self.mesh_axes.get(axis, ())))

    def index(self, axis: str) -> jax.Array:
        return jax.lax.axis_index(self.mesh_axes[axis])

    def guess_start(self, axis: str, size: int, whole: int) -> jax.Array | None:
        """Where this shard starts, if its `size` along `axis` seems to be a part of `whole`."""
        for cut in filter(None, [self.mesh_axes.get(axis), *self.outer_cuts]):
            if size != whole and size * math.prod(map(jax.lax.axis_size, cut)) == whole:
                return jax.lax.axis_index(cut) * size
        return None


def _outer_cuts(operands: Sequence[Any]) -> list[MeshAxes]:
    """First the manual axes that the data does not vary over, and then each of the others."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    mesh = jax.sharding.get_abstract_mesh()
    axes = [name for name in mesh.axis_names if any(name in names for names in varying)]
    return [tuple(name for name in axes if name not in varying[0]), *((x,) for x in axes[::-1])]


def _explicit_mesh(operands: Sequence[Any]) -> Any:
    meshes = (jax.typeof(x).sharding.mesh for x in operands)
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def _within(mesh: Any) -> contextlib.AbstractContextManager[Any]:
    # An array can carry an Explicit mesh even though the user never called `jax.set_mesh`.
    unset = jax.sharding.get_abstract_mesh().empty
    return jax.sharding.use_abstract_mesh(mesh) if unset else contextlib.nullcontext()


def may_be_partitioned() -> bool:
    """Whether XLA might partition the code being traced.

    With no mesh set, any second device counts, because `in_shardings` is invisible while tracing.
    """
    mesh = jax.sharding.get_abstract_mesh()
    return jax.device_count() > 1 if mesh.empty else not mesh.are_all_axes_manual


def fewer_batch_axes(batch: tuple[int, ...]) -> tuple[int, ...]:
    """Merges batch axes for the XLA forms, since XLA's CPU dots and sums may crash from rank 7.

    Merging a sharded axis into the one before it moves data between devices. So if XLA may
    partition the computation, the first axis is kept and only the others are merged.

    The crash is https://github.com/jax-ml/jax/issues/39257, which jax 0.12.1 no longer has.
    """
    kept = 1 if may_be_partitioned() else 0
    return (*batch[:kept], math.prod(batch[kept:])) if len(batch) > kept + 1 else batch


def batch_sharding(x: Any, batch_rank: int, rank: int) -> NamedSharding:
    """A sharding for `rank` axes: the batch axes as in the type `x`, and the rest replicated."""
    spec = PartitionSpec(*x.sharding.spec.partitions[:batch_rank], *[None] * (rank - batch_rank))
    return NamedSharding(x.sharding.mesh, spec)


def shard_alike(operands: Sequence[Any], leading: int) -> list[Any]:
    """On an Explicit mesh, shards `leading` axes as in the first operand, and gathers the rest."""
    if (mesh := _explicit_mesh(operands)) is None:
        return list(operands)
    spec = PartitionSpec(*jax.typeof(operands[0]).sharding.spec.partitions[:leading])
    with _within(mesh):
        return [jax.sharding.reshard(x, NamedSharding(mesh, spec)) for x in operands]


def vary_alike(operands: Sequence[Any]) -> list[Any]:
    """Inside `shard_map`, casts all operands to vary over the same manual axes.

    The casts happen outside our primitive, so JAX derives the collectives that the gradients need.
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
    """Broadcasts `x` to the shape and the sharding of the type `like`."""
    if x.shape == like.shape:
        return x
    if not like.sharding.mesh.explicit_axes:
        return jnp.broadcast_to(x, like.shape)
    with _within(like.sharding.mesh):
        return jnp.broadcast_to(x, like.shape, out_sharding=like.sharding)


def add_batch(x: jax.Array, like: jax.Array, batch_rank: int) -> jax.Array:
    """Broadcasts `x`, which has no batch axes, over those of `like` and with their sharding."""
    batched, given = jax.typeof(like), jax.typeof(x).sharding
    mesh = given.mesh if batched.sharding.mesh.empty else batched.sharding.mesh
    spec = PartitionSpec(*batched.sharding.spec.partitions[:batch_rank], *given.spec.partitions)
    shape = (*batched.shape[:batch_rank], *x.shape)
    return broadcast(x, batched.update(shape=shape, sharding=NamedSharding(mesh, spec)))


def common_type(x: Any, y: Any) -> Any:
    """The type, with its sharding, that results from broadcasting two types of the same rank."""
    larger = [(y if size == 1 else x) for size in x.shape]
    spec = PartitionSpec(*(t.sharding.spec.partitions[axis] for axis, t in enumerate(larger)))
    mesh = x.sharding.mesh if y.sharding.mesh.empty else y.sharding.mesh
    shape = tuple(t.shape[axis] for axis, t in enumerate(larger))
    return x.update(shape=shape, sharding=NamedSharding(mesh, spec))


def leave_to_compiler(
    f: Callable[..., jax.Array], operands: Sequence[Any], result: NamedSharding
) -> jax.Array:
    """Calls `f` with Explicit mesh axes turned to Auto: jax 0.12.1 cannot type every gather."""
    if (mesh := _explicit_mesh(operands)) is None:
        return f(*operands)
    result = result.update(mesh=mesh)  # It may come from an operand that is on no mesh.
    automatic = functools.partial(
        jax.sharding.auto_axes, axes=mesh.explicit_axes, out_sharding=result
    )
    # Inside `shard_map`, constants and residuals that escaped `f` would come back with Explicit
    # types, which it refuses (https://github.com/jax-ml/jax/issues/29162). `jit` keeps the
    # constants inside, and `checkpoint` the residuals.
    f = jax.checkpoint(automatic(jax.jit(f))) if mesh.manual_axes else automatic(f)
    # jax 0.12.1 cannot lower a `scan` with some axes manual and the Explicit ones turned to Auto.
    with _within(mesh), tracing.loop_free(bool(mesh.manual_axes)):
        return f(*operands)


def visit_shards(f: Callable[..., None], arrays: Sequence[Any]) -> None:
    """Calls `f`, for its effects, on each device's shards. Auto mesh axes are gathered first."""
    types = [jax.typeof(x) for x in arrays]
    mesh = next((x.sharding.mesh for x in types if not x.sharding.mesh.empty), None)
    if mesh is None or mesh.are_all_axes_manual:
        return f(*arrays)
    specs, axes = tuple(x.sharding.spec for x in types), {*mesh.explicit_axes, *mesh.auto_axes}
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(f, in_specs=specs, out_specs=None, axis_names=axes)(*arrays)


def _parts(mesh: Any, mesh_axes: MeshAxes) -> int:
    return math.prod(mesh.shape[name] for name in mesh_axes)


def _mesh_axes(x: Any) -> list[MeshAxes]:
    """For each axis of the type `x`, the Explicit mesh axes that it is sharded over."""
    spec = x.sharding.spec.partitions
    return [part if isinstance(part, tuple) else (part,) if part else () for part in spec]


def parts_by_axis(x: Any, devices: int) -> tuple[int, ...]:
    """For each axis of the type `x`, the most shards that it can have on `devices` devices."""
    mesh = x.sharding.mesh
    automatic = max(devices // _parts(mesh, mesh.explicit_axes), 1)
    return tuple(_parts(mesh, names) * automatic for names in _mesh_axes(x))


def _choose_cuts(
    mesh: Any, operands: Sequence[Any], names: Sequence[Sequence[str]], splits: Sequence[Split]
) -> dict[str, MeshAxes]:
    """Assigns to each split the mesh axes of the first operand that is sharded along it."""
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


def _widen(x: jax.Array) -> jax.Array:
    is_narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    return x.astype(jnp.float32) if is_narrow else x


def map_shards(
    f: Callable[..., jax.Array],
    operands: Sequence[Any],
    layouts: Sequence[str],
    result_layout: str,
    dtype: DTypeLike,
    splits: Sequence[Split],
) -> jax.Array:
    """Calls `f(shard, *operands)`, on each device's shard if the mesh has Explicit axes.

    The batch axes and the `splits` keep the sharding that the operands' types give them. Any other
    axis is all-gathered and any partial sum is all-reduced, because the kernels cannot handle
    `reduced` or `unreduced` operands.

    A result that lacks a sharded axis is all-reduced, and so is the gradient of an operand that
    lacks one. Those sums must not be in 16 bits, so `f` gets such an operand in float32. If the
    result or the first operand lacks such an axis, `f` gets every operand in float32.

    Args:
      f: takes a `Shard`, and operands that all vary over the same manual axes.
      operands: the op's arrays. The first one determines the batch axes.
      layouts: the names of each operand's axes, such as `"... S H D"`.
      result_layout: the names of the result's axes.
      dtype: the result's dtype.
      splits: in order of priority. If several want the same mesh axis, the first one gets it.
    """
    if (mesh := _explicit_mesh(operands)) is None:
        return f(Shard({}, _outer_cuts(operands)), *vary_alike(operands))
    batch = [f"batch{i}" for i in range(operands[0].ndim + 1 - len(layouts[0].split()))]
    *names, result_names = (
        layout.replace("...", " ".join(batch)).split() for layout in (*layouts, result_layout)
    )
    # Inside a `shard_map`, split only the batch: jax 0.12.1 cannot lower a nested one's gradient.
    splits = [*map(Split, batch), *(() if mesh.manual_axes else splits)]
    chosen = _choose_cuts(mesh, operands, names, splits)
    # Don't shard_map over mesh axes of size 1: jax 0.10.2 cannot compile that. They affect only the
    # result's type, which is restored at the end.
    cuts = {axis: over for axis, over in chosen.items() if axis in batch or _parts(mesh, over) > 1}
    *specs, result_spec = (PartitionSpec(*map(cuts.get, axes)) for axes in (*names, result_names))

    def lacks(axes: Sequence[str]) -> MeshAxes:
        return sum(sorted(set(cuts.values()) - set(map(cuts.get, axes))), ())

    def run(*shards: jax.Array) -> jax.Array:
        summed = lacks(result_names)
        arrays = [
            _widen(x) if summed or lacks(names[0]) or lacks(axes) else x
            for x, axes in zip(shards, names, strict=True)
        ]
        return jax.lax.psum(f(Shard(cuts), *vary_alike(arrays)), summed).astype(dtype)

    with _within(mesh):
        placed = [
            jax.sharding.reshard(x, NamedSharding(mesh, spec))
            for x, spec in zip(operands, specs, strict=True)
        ]
        # XLA partitions the batch by itself, as it does on an Auto mesh.
        if cuts.keys() <= set(batch):
            result = f(Shard({}, _outer_cuts(operands)), *vary_alike(placed))
        else:
            # Leave the other mesh axes Explicit, since an enclosing `vmap` may be sharded over one.
            manual = set().union(*cuts.values())
            result = jax.shard_map(
                run, in_specs=tuple(specs), out_specs=result_spec, axis_names=manual
            )(*placed)
        if cuts == chosen:
            return result
        typed = PartitionSpec(*map(chosen.get, result_names))
        return jax.sharding.reshard(result, NamedSharding(mesh, typed))
