"""One array of a PyTorch checkpoint, and how it maps to Flax's variables."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from flax import nnx

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """A variable, or one layer's slice of a stacked variable, as PyTorch lays it out."""

    path: str  # Of attributes and stack indices from the root. A shared variable has several.
    variable: nnx.Variable[Any]
    index: tuple[int, ...]  # Along the leading axes of a stack, and otherwise empty.
    order: tuple[int, ...]  # The remaining axes, in PyTorch's order.
    flipped: tuple[int, ...] = ()

    @property
    def shape(self) -> Shape:
        return tuple(self.variable.shape[len(self.index) + axis] for axis in self.order)

    @property
    def identity(self) -> tuple[int, tuple[int, ...]]:
        """The same under each path to a shared variable."""
        return id(self.variable), self.index

    def to_torch(self, array: np.ndarray) -> np.ndarray:
        return np.flip(array, self.flipped).transpose(self.order)

    def to_flax(self, array: np.ndarray) -> np.ndarray:
        return np.flip(array.reshape(self.shape).transpose(np.argsort(self.order)), self.flipped)


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """An array that a checkpoint may hold: its parts end to end, less any padding after them."""

    name: str
    shape: Shape
    parts: tuple[Part, ...]
    is_usual: bool = True  # Rather than another form of the same variables, or an optional one.
    # An entry with no parts is a buffer whose value follows from the layer's options.
    constant: np.ndarray | None = None
    meaning: str = ""  # Of a constant that the checkpoint's must equal.
    # A stacked variable in one piece, which is no layout of PyTorch's. The first release saved
    # every stack so; now only a stack that cannot be split into its layers is.
    is_whole_stack: bool = False

    def variant(self, is_usual: bool = False, **changes: Any) -> "Entry":
        return dataclasses.replace(self, is_usual=is_usual, **changes)

    def pack(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        if self.constant is not None:
            return self.constant.copy()
        rows = [part.to_torch(x).ravel() for part, x in zip(self.parts, arrays, strict=True)]
        return np.concatenate(rows)[: math.prod(self.shape)].reshape(self.shape)

    def unpack(self, array: np.ndarray) -> list[np.ndarray]:
        if not self.parts:
            return []
        ends = np.cumsum([math.prod(part.shape) for part in self.parts])
        flat = array.ravel()
        if padding := ends[-1] - flat.size:
            flat = np.concatenate([flat, np.zeros(padding, flat.dtype)])
        rows = np.split(flat, ends[:-1])
        return [part.to_flax(x) for part, x in zip(self.parts, rows, strict=True)]


def one_form_each(entries: Iterable[Entry], preferred: Iterable[Entry] = ()) -> list[Entry]:
    """Entries that hold each variable once: the preferred, then the usual, then any that fit."""
    entries, preferred = list(entries), set(preferred)
    required = {part.path for entry in entries if entry.is_usual for part in entry.parts}
    chosen: set[Entry] = set()
    covered: set[str] = set()
    for entry in sorted(entries, key=lambda entry: (entry not in preferred, not entry.is_usual)):
        paths = {part.path for part in entry.parts}
        if not paths & covered and (entry in preferred or entry.is_usual or paths & required):
            chosen.add(entry)
            covered |= paths
    return [entry for entry in entries if entry in chosen]
