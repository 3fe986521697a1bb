"""Regroups a batch so that examples which share an array are contiguous."""

import dataclasses
import math
from collections.abc import Sequence

import jax

from jaxdeform._core.op import Shape


@dataclasses.dataclass(frozen=True)
class Runs:
    """Divides each batch axis into `blocks`, each a run of consecutive examples.

    XLA partitions a custom call only along axes that none of its buffers broadcasts. An array that
    the examples share therefore gets one copy per block, with one block per device that may hold a
    shard of the axis. Each device then holds a single copy, and no all-gather is needed.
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
        """Regroups `[*batch, ...]` to `[*blocks, *lengths, ...]`. Size-1 axes stay broadcast."""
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
        """`blocks` and `lengths` for an array of `shape`, with 1 along the axes it broadcasts."""
        return tuple(
            tuple(1 if size == 1 else n for size, n in zip(shape, counts, strict=False))
            for counts in (self.blocks, self.lengths)
        )


def _permute(x: jax.Array, sizes: Sequence[int], order: Sequence[int]) -> jax.Array:
    """Transposes leading axes of the given `sizes`, dropping size-1 axes to keep the rank low."""
    kept = [axis for axis, size in enumerate(sizes) if size != 1]
    permutation = [kept.index(axis) for axis in order if axis in kept]
    if permutation == sorted(permutation):
        return x
    x = x.reshape(*(sizes[axis] for axis in kept), x.size // math.prod(sizes))
    return x.transpose(*permutation, len(kept))
