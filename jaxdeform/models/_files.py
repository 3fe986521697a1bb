"""Translates between the names in a checkpoint file and those of a model's attributes."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

Arrays = dict[str, np.ndarray]
# Pairs of a part of a name in the file and in the model. "#" stands for a layer's index, and "^"
# for the start of the name. Loading applies them in order, and saving in the reverse order.
Names = Sequence[tuple[str, str]]


def rules(names: Names) -> dict[str, str]:
    """The pairs as regular expressions and replacements, as `load_state_dict` takes them."""
    return {
        old.replace(".", r"\.").replace("#", r"(\d+)"): new.lstrip("^").replace("#", r"\1")
        for old, new in names
    }


def from_file(arrays: Mapping[str, np.ndarray], names: Names) -> Arrays:
    for pattern, replacement in rules(names).items():
        arrays = {re.sub(pattern, replacement, name): x for name, x in arrays.items()}
    return dict(arrays)


def to_file(arrays: Mapping[str, np.ndarray], names: Names) -> Arrays:
    return from_file(arrays, [(new, old) for old, new in reversed(names)])
