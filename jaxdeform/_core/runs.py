"""Regroups a batch so that the examples which share an array lie together."""

import dataclasses
import math
from collections.abc import Sequence

import jax

from jaxdeform._core.op import Shape


@dataclasses.dataclass(frozen=True)
class Runs:
    """Cuts each batch axis into `blocks`, each of which is a run of consecutive examples.

    XLA splits a custom call only along axes that all of its buffers have in full. So an array that
    examples share gets one copy for each block, and there is one block for each device that may
    hold a part of the axis. A device then holds a single copy, and nothing is gathered.
    """

    batch: Shape
    blocks: Shape

    @property
    def lengths(self) -> Shape:
        return tuple(
            1 if count == size else size // count
            for size, count in zip(self.batch, self.blocks, strict=True)
        )

    def split(self, x: jax.Array) -> jax.Array:
        """`[*batch, ...]` as `[*blocks, *lengths, ...]`. An axis of size 1 stays broadcast."""
        rank = len(self.batch)
        blocks, lengths = self._sizes(x.shape)
        sizes = [n for pair in zip(blocks, lengths, strict=True) for n in pair]
        order = [*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)]
        return _permute(x, sizes, order).reshape((*blocks, *lengths, *x.shape[rank:]))

    def join(self, x: jax.Array, shape: Shape) -> jax.Array:
        """Undoes `split` and any reshape that came after it. The result has `shape`."""
        rank = len(self.batch)
        order = [i for axis in range(rank) for i in (axis, rank + axis)]
        return _permute(x, sum(self._sizes(shape), ()), order).reshape(shape)

    def _sizes(self, shape: Shape) -> tuple[Shape, ...]:
        """The blocks and the lengths of an array of `shape`."""
        return tuple(
            tuple(1 if size == 1 else n for size, n in zip(shape, counts, strict=False))
            for counts in (self.blocks, self.lengths)
        )


def _permute(x: jax.Array, sizes: Sequence[int], order: Sequence[int]) -> jax.Array:
    """Transposes leading axes of these `sizes`. To keep the rank low, it drops those of 1."""
    kept = [axis for axis, size in enumerate(sizes) if size != 1]
    permutation = [kept.index(axis) for axis in order if axis in kept]
    if permutation == sorted(permutation):
        return x
    x = x.reshape(*(sizes[axis] for axis in kept), x.size // math.prod(sizes))
    return x.transpose(*permutation, len(kept))
