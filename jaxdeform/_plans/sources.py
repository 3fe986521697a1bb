"""Finds the line of the caller's code that an equation of a jaxpr comes from."""

import contextlib
import sys
from pathlib import Path
from typing import Any, NamedTuple

_PACKAGE = Path(__file__).parents[1]


class Source(NamedTuple):
    """A file and a line, as in "model.py:12".

    Attributes:
      is_final: whether the equation is one of our functions. Those are jitted, so the equations
        inside remember only the first call that was traced.
    """

    text: str = ""
    is_final: bool = False

    def of(self, eqn: Any) -> "Source":
        """The source of `eqn`, which lies inside the equation that has this source."""
        if self.is_final or eqn.source_info.traceback is None:
            return self
        frames = [x for x in eqn.source_info.traceback.frames if not _only_traces(x.file_name)]
        callers = (f"{x.file_name}:{x.line_num}" for x in frames if not _is_ours(x.file_name))
        return Source(next(callers, self.text), bool(frames) and _is_ours(frames[0].file_name))


def _only_traces(file: str) -> bool:
    libraries = [Path(sys.modules[x].__path__[0]) for x in ("jax", "flax") if x in sys.modules]
    folders = [*libraries, Path(__file__).parent]
    return file == contextlib.__file__ or any(map(Path(file).is_relative_to, folders))


def _is_ours(file: str) -> bool:
    """`models/` counts as the user's code, so that a detector's passes get different sources."""
    path = Path(file)
    return path.is_relative_to(_PACKAGE) and not path.is_relative_to(_PACKAGE / "models")
