"""`Tuning`: the plans that `autotune` chose, as a context and as a file."""

import contextlib
import json
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

import jax

from jaxdeform._core.backends import BACKENDS
from jaxdeform._core.caller import Direction
from jaxdeform._core.contexts import JoiningContext
from jaxdeform._core.files import replace_files
from jaxdeform._core.table import markdown_table

# Later releases must keep reading this format. tests/released has a sample of it.
_FORMAT = 1

# These fields of an entry say which pass it is for. `Lowering.signature` fills them in.
_SIGNATURE = {
    "op": str,
    "direction": str,
    "operands": dict,
    "derivatives": dict,
    "options": dict,
    "deterministic_grad": bool,
    "implementation": str | None,
}
# An entry's "plan" is this word for the XLA form, or else its choices as text, which may be empty.
XLA = "xla"
_FIELDS: dict[str, Any] = {"device": str, **_SIGNATURE, "plan": str, "speedup": float | int}

Entry = Mapping[str, Any]

# The innermost `with tuning`. It is part of the cache key of every `jit`.
current_tuning = jax.make_user_context(default_value=None)


def _key(entry: Entry) -> str:
    return json.dumps([entry[field] for field in _SIGNATURE], sort_keys=True)


def warn_of_skipped(what: str, why: str) -> None:
    warnings.warn(f"jaxdeform skips {what}, because {why}.", RuntimeWarning, stacklevel=3)


class Tuning(JoiningContext):
    """Plans for particular passes on particular devices, as `autotune` returns them.

    Whatever is compiled inside `with tuning:` follows these plans, and jitted functions retrace
    under it. Other passes keep their default plans. `a | b` has the plans of both, and `b`'s where
    they differ; nested contexts are joined in the same way. It prints as a table.
    """

    def __init__(self, entries: Iterable[Entry] = (), /) -> None:
        if isinstance(entries, str | os.PathLike):
            raise TypeError(f"Tuning: to read a file, call Tuning.load({entries!r})")
        self._entries = {(entry["device"], _key(entry)): entry for entry in entries}
        self._plans = frozenset((*key, entry["plan"]) for key, entry in self._entries.items())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plans as JSON, which this release and all later ones can load."""
        lines = ",\n".join(f"  {json.dumps(entry)}" for entry in self._entries.values())
        text = f'{{"format": {_FORMAT}, "plans": [\n{lines}\n]}}\n'
        replace_files({Path(path).expanduser(): text.encode()})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Tuning":
        """Reads what `save` wrote. Plans unknown to this release are skipped with a warning."""
        try:
            stored = json.loads(Path(path).expanduser().read_bytes())
            entries = stored["plans"] if stored["format"] == _FORMAT else None
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"Tuning.load: path must be a file that Tuning.save wrote, got {path} ({error!r})"
            ) from None
        if not isinstance(entries, list):
            why = f"this release reads only a list of plans in format {_FORMAT}"
            warn_of_skipped(f"all plans in {path}, of format {stored['format']!r}", why)
            return cls()
        known = [entry for entry in entries if _is_known(entry)]
        if skipped := len(entries) - len(known):
            warn_of_skipped(f"{skipped} of the plans in {path}", "they are unknown to this release")
        return cls(known)

    def _plans_by_device(self, signature: Entry) -> dict[str, str]:
        wanted = _key(signature)
        return {device: plan for device, key, plan in self._plans if key == wanted}

    def _joined(self) -> contextlib.AbstractContextManager[Any]:
        outer = current_tuning.value
        return current_tuning(self if outer is None else outer | self)

    def __or__(self, other: "Tuning") -> "Tuning":
        if not isinstance(other, Tuning):
            return NotImplemented
        return Tuning([*self._entries.values(), *other._entries.values()])

    def __len__(self) -> int:
        return len(self._entries)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tuning) and self._plans == other._plans

    def __hash__(self) -> int:
        return hash(self._plans)

    def __repr__(self) -> str:
        def row(entry: Entry) -> list[str]:
            pass_ = [entry[field] for field in ("device", "op", "direction")]
            data = entry["operands"].get("data") or entry["operands"].get("x")
            return [*pass_, data, entry["plan"] or "default", f"{entry['speedup']:.2f}"]

        header = ["device", "op", "direction", "data", "plan", "speedup"]
        return markdown_table(header, map(row, self._entries.values()))


def _is_known(entry: Any) -> bool:
    if not isinstance(entry, dict) or entry.keys() != _FIELDS.keys():
        return False
    modules = [backend.module for backend in BACKENDS.values() if backend.module]
    ops = {op for module in modules for op, _ in module.handlers()}
    has_types = all(isinstance(entry[field], kind) for field, kind in _FIELDS.items())
    return has_types and entry["op"] in ops and entry["direction"] in get_args(Direction)
