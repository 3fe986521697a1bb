"""Reads a pyramid's `spatial_shapes` and `level_start_index`, concrete or traced."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdeform._core import tracing
from jaxdeform._core.checks import Checks, Sizes, is_static, to_int32
from jaxdeform._sampling.geometry import FAR

Shapes = ArrayLike | Sequence[Sequence[int]]
Starts = ArrayLike | Sequence[int] | None
Table = np.ndarray | jax.Array  # The latter if it is traced.


def is_traced(table: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(table))


def read_integers(check: Checks, name: str, table: object, layout: str, sizes: Sizes) -> Table:
    """A table of integers, as int32. Symbolic sizes in it make it a traced one."""
    traced = is_traced(table) or not is_static(*jax.tree.leaves(table))
    try:
        array = jnp.asarray(table) if traced else np.asarray(jax.device_get(table))
    except (TypeError, ValueError):
        check.fail(name, f"be an array of shape [{', '.join(layout.split())}]", repr(table))
    check.shape(name, array, layout, sizes)
    check.static(name, "number of levels", "each is laid out while tracing", *array.shape)
    return check.integers(name, array if array.size else array.astype(np.int32))


def read_shapes(check: Checks, spatial_shapes: object, sizes: Sizes) -> Table:
    """`[L, n]`, with one to three axes. `sizes` gains `L` and `n`."""
    shapes = read_integers(check, "spatial_shapes", spatial_shapes, "L n", sizes)
    check.spatial_rank("spatial_shapes", shapes)
    return shapes


def _concrete_starts(
    check: Checks, shapes: np.ndarray, starts: np.ndarray | None, keys: int
) -> np.ndarray:
    # Three sides can overflow int64, and no level that large fits.
    areas = np.array([min(math.prod(sides), 2**40) for sides in shapes.tolist()], np.int64)
    if starts is None:
        if areas.sum() != keys:
            check.fail(
                "spatial_shapes",
                f"add up to the {keys} keys (pass level_start_index to allow padding)",
                f"{shapes.tolist()}, which have {areas.sum()}",
            )
        return np.cumsum(areas) - areas
    order = np.argsort(starts)
    begins, ends = starts[order], (starts + areas)[order]
    if (begins < 0).any() or (ends > keys).any() or (ends[:-1] > begins[1:]).any():
        check.fail(
            "level_start_index",
            f"place spatial_shapes {shapes.tolist()} inside the {keys} keys without overlap",
            starts.tolist(),
        )
    return starts


def _traced_table(
    keys: int, shapes: jax.Array, starts: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The table and whether it is sound. A broken one is all zeros, on which samples are NaN."""
    # Each test is safe from overflow wherever those before it hold.
    sound, areas = ((shapes > 0) & (shapes < FAR)).all(), jnp.ones(len(shapes), jnp.int32)
    for side in shapes.T:
        sound &= (areas <= keys // side).all()
        areas *= side
    if starts is None:
        starts = jnp.cumsum(areas, dtype=jnp.int32) - areas
    sound &= ((starts >= 0) & (starts <= keys - areas)).all()
    overlaps = (starts[:, None] <= starts[None]) & (starts[None] < (starts + areas)[:, None])
    sound &= overlaps.sum() == len(starts)  # Each level overlaps itself.
    return jnp.where(sound, jnp.column_stack([shapes, starts]), 0), sound


def read_table(
    check: Checks, spatial_shapes: object, level_start_index: object, sizes: Sizes
) -> tuple[Table, np.bool_ | jax.Array]:
    """Each level's sides and then its start, `[L, n + 1]`, and whether they fit `sizes["S"]` keys.

    A concrete table that does not fit raises. `sizes` gains `L` and `n`.
    """
    shapes, starts = read_shapes(check, spatial_shapes, sizes), None
    if level_start_index is not None:
        starts = read_integers(check, "level_start_index", level_start_index, "L", sizes)
    if isinstance(shapes, np.ndarray) and ((shapes < 1) | (shapes >= FAR)).any():
        check.fail("spatial_shapes", "have sides from 1 to 2^30 - 1", shapes.tolist())
    is_concrete = isinstance(shapes, np.ndarray) and isinstance(starts, np.ndarray | None)
    if not is_concrete or not is_static(sizes["S"]):
        traced_table = tracing.jit(_traced_table, "level_table", statics=1)
        # jax2onnx converts a `device_put` of one array only.
        return traced_table(sizes["S"], *jax.tree.map(jax.device_put, (shapes, starts)))
    assert isinstance(shapes, np.ndarray) and isinstance(starts, np.ndarray | None)
    starts = _concrete_starts(check, shapes, starts, sizes["S"])
    return to_int32(np.column_stack([shapes, starts])), np.True_
