"""Loads PyTorch checkpoints into Flax modules, and saves the modules in PyTorch's format."""

import collections
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxdeform._core.checks import Checks
from jaxdeform.layers import _checkpoint, _layouts, _names, _tree
from jaxdeform.layers._entry import Entry, Part, Shape, one_form_each

# The name of a static attribute, set only on a module that was loaded from entries in an unusual
# form. It lists each such entry's shape, and its name relative to that module.
_FORMS = "_checkpoint_forms"
_NUMPY_FLOATS = (np.float16, np.float32, np.float64)

# A variable's new contents, keyed by each layer's index in the stack. `()` is the whole variable.
Slices = dict[tuple[int, ...], np.ndarray]

_check = Checks("load_state_dict")


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def load_state_dict(
    layer: nnx.Module,
    state_dict: Mapping[str, Any] | str | os.PathLike[str],
    *,
    prefix: str = "",
    rename: Mapping[Any, str] | None = None,
    ignore: Iterable[_names.Pattern] = (),
    strict: bool = True,
) -> IncompatibleKeys:
    """Fills a layer in place from arrays under PyTorch's names and layouts.

    Each of jaxdeform's layers accepts the names that its authors use. If loading raises an error,
    the layer is left unchanged.

    A checkpoint holds no options. Build norms with the epsilon that they were trained with:
    `LayerNorm`, `GroupNorm` and `InstanceNorm` default to 1e-5 in PyTorch, and to 1e-6 in Flax.

    Args:
      layer: one of jaxdeform's layers, or a model whose attributes are named as PyTorch's are. It
        may also hold Flax's `Linear`, `Conv`, `ConvTranspose`, `MultiHeadAttention`, `Embed`,
        norms, `Sequential`, lists, dicts and bare variables. Each keeps its dtype and its sharding.
        Layers stacked by `nnx.vmap` or `nnx.scan` are filled from `0.`, `1.` and so on.
      state_dict: a mapping of NumPy, JAX or torch arrays; or the path of a safetensors file, of its
        sharded index, or of a folder that `save_pretrained` wrote.
      prefix: the layer's place in the checkpoint, such as `"encoder.layers.0.self_attn."`.
      rename: regular expressions and their replacements, as `re.sub` takes them. They are applied
        in order to each name, after `prefix` is removed.
      ignore: regular expressions. An entry is dropped if one matches anywhere in its new name.
      strict: whether to raise on a missing entry, or on an unknown one under `prefix`. An entry of
        the wrong shape always raises. If nothing at all is loaded, there is a warning.

    Returns:
      The named tuple `(missing_keys, unexpected_keys)`. Both lists include the prefix, and the
      second has the keys as they are in the checkpoint, before `rename`.
    """
    _check_layer(_check, layer)
    _check.choice("strict", strict, (True, False))
    prefix = _names.read_prefix(_check, prefix)
    readers = _checkpoint.readers(_check, state_dict)
    keys = _names.select(_check, readers, prefix, rename, ignore)
    modules = dict(_tree.modules(layer))
    earlier = set() if strict else _remembered(modules)
    entries = _layouts.entries(layer, [keys, dict(earlier)])
    forms = collections.defaultdict(list)
    for entry in entries:
        forms[entry.name].append(entry)

    # Some of PyTorch's norms save this counter. Flax has no use for it, so it is always ignored.
    paths = {*modules, *(name[: name.rfind(".") + 1] for name in forms)}
    counts = {f"{path}num_batches_tracked" for path in paths}
    unknown = {name: key for name, key in keys.items() if name not in forms and name not in counts}
    keys = {name: key for name, key in keys.items() if name in forms and name not in counts}
    missing = _missing(entries, [forms[name][0] for name in keys])
    if strict and (missing or unknown):
        _refuse_names(state_dict, readers, prefix, missing, unknown)

    used, arrays = _read(keys, forms, readers)
    values = [(variable, _new_value(variable, slices)) for variable, slices in arrays]
    if missing and not values:
        warnings.warn(
            f"load_state_dict: nothing was loaded under {prefix=}: "
            f"{_names.describe_misfits(prefix, missing, unknown)}."
            f"{_hint(state_dict, readers, missing)}",
            stacklevel=2,
        )
    elif strided := [path for path, x in modules.items() if _layouts.pads_unlike_pytorch(x)]:
        warnings.warn(
            'load_state_dict: with a stride, padding="SAME" is not PyTorch\'s padding: the shapes '
            f"agree and the values do not. Build {(prefix + strided[0]).rstrip('.') or 'the layer'}"
            ", and any like it, with the checkpoint's padding as numbers.",
            stacklevel=2,
        )
    for variable, value in values:
        variable.set_value(value)
    kept = [entry for entry in entries if (entry.name, entry.shape) in earlier]
    _remember_forms(modules, _layouts.entries(layer), used, kept)
    return IncompatibleKeys([prefix + name for name in missing], list(unknown.values()))


def state_dict(layer: nnx.Module, *, prefix: str = "") -> dict[str, np.ndarray]:
    """A layer's variables, as PyTorch names and lays them out: the inverse of `load_state_dict`.

    Some entries have several forms: with or without RT-DETRv2's buffer or DCNv4's padding rows,
    packed or separate, a matrix or a 1x1 convolution. Each is saved in the form that it was last
    loaded from. A `rename` is not undone.

    Layers stacked by `nnx.vmap` or `nnx.scan` are saved one by one, under `0.`, `1.` and so on. If
    the shapes allow that index at several positions in a name, it goes where the last loaded
    checkpoint had it. Failing that, it goes after an attribute whose name ends in `layers`,
    `blocks` or `stack`, or else as early as possible.

    Args:
      layer: anything that `load_state_dict` fills.
      prefix: prepended to each name.

    Returns:
      Copies as NumPy arrays, for `torch.from_numpy` or `safetensors.numpy.save_file`. They keep
      their dtypes, except that bfloat16 and float8 become float32, since torch cannot read them
      from NumPy.
    """
    check = Checks("state_dict")
    _check_layer(check, layer)
    prefix = _names.read_prefix(check, prefix)

    def to_numpy(part: Part) -> np.ndarray:
        value = part.variable.get_value()
        if isinstance(value, jax.ShapeDtypeStruct | jax.core.Tracer):
            check.fail("layer", "hold concrete arrays", f"{value} for {part.path}", TypeError)
        array = np.asarray(np.asarray(value)[part.index])
        is_foreign = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype not in _NUMPY_FLOATS
        return array.astype(np.float32) if is_foreign else array

    forms = _remembered(dict(_tree.modules(layer)))
    entries = _layouts.entries(layer, [dict(forms)])
    entries = one_form_each(entries, [x for x in entries if (x.name, x.shape) in forms])
    if whole := [entry.parts[0] for entry in entries if entry.is_whole_stack]:
        warnings.warn(
            f"state_dict: {whole[0].path} has shape {whole[0].variable.shape}, so it is part of a "
            "stack that cannot be split into its layers. It is saved whole, which load_state_dict "
            "reads and PyTorch does not. Stack all of a layer's variables along their first axis.",
            stacklevel=2,
        )
    return {prefix + x.name: x.pack([to_numpy(part) for part in x.parts]) for x in entries}


def _check_layer(check: Checks, layer: Any) -> None:
    if not isinstance(layer, nnx.Module):
        check.fail("layer", "be a flax.nnx.Module", type(layer).__name__, TypeError)


def _missing(entries: list[Entry], present: list[Entry]) -> list[str]:
    """The names of missing entries. A shared variable needs only one of its several names."""
    filled = {part.identity for entry in present for part in entry.parts}
    missing = []
    for entry in one_form_each(entries, present):
        if variables := {part.identity for part in entry.parts} - filled:
            missing.append(entry.name)
            filled |= variables
    return missing


def _hint(source: Any, readers: _checkpoint.Readers, missing: list[str]) -> str:
    if nested := list(_names.nested_weights(source)):
        return f" The weights may be nested: pass {' or '.join(nested)}."
    return _names.likely_prefix(readers, missing)


def _refuse_names(
    source: Any,
    readers: _checkpoint.Readers,
    prefix: str,
    missing: list[str],
    unknown: dict[str, str],
) -> NoReturn:
    hint = _hint(source, readers, missing)
    if readers and not any(key.startswith(prefix) for key in readers):
        expected = f"start some of the keys {_names.listed([repr(key) for key in readers])}"
        _check.fail("prefix", expected, f"{prefix!r}.{hint}")
    hint = hint or " See the options rename, ignore and strict."
    got = f"{_names.describe_misfits(prefix, missing, unknown)}.{hint}"
    _check.fail("state_dict", f"hold just the layer's entries under {prefix=}", got)


def _read(
    keys: dict[str, str], forms: dict[str, list[Entry]], readers: _checkpoint.Readers
) -> tuple[list[Entry], list[tuple[nnx.Variable[Any], Slices]]]:
    """Returns the entry that each key matches, and the new contents of each variable."""
    used = []
    first_keys: dict[object, str] = {}
    filled: dict[int, tuple[nnx.Variable[Any], Slices]] = {}
    for name, key in keys.items():
        label = f"state_dict[{key!r}]"
        entry, array = _match(label, forms[name], readers[key]())
        used.append(entry)
        for part, value in zip(entry.parts, entry.unpack(array), strict=True):
            _, slices = filled.setdefault(id(part.variable), (part.variable, {}))
            first = first_keys.setdefault(part.identity, key)
            other = slices.setdefault(part.index, value)
            if first != key and not np.array_equal(value, other, equal_nan=True):
                expected = f"equal {first!r}, since both fill one variable of the layer"
                _check.fail(label, expected, "other values")
    return used, list(filled.values())


def _match(label: str, forms: list[Entry], given: Any) -> tuple[Entry, np.ndarray]:
    if all(jnp.issubdtype(part.variable.dtype, jnp.floating) for part in forms[0].parts):
        array = np.asarray(_check.floats(label, given))
    else:
        kinds = [jnp.integer, jnp.bool_]
        array = np.asarray(_check.array(label, given, kinds, "an integer or boolean dtype"))
    entry = next((form for form in forms if form.shape == array.shape), None)
    if entry is None:
        usual = next((form for form in forms if form.is_usual), forms[0])
        if usual.is_whole_stack:
            expected = "be saved for each layer of the stack, under '0.', '1.' and so on"
            _check.fail(label, expected, f"one array of shape {array.shape}")
        _check.fail(label, usual.meaning or f"have shape {usual.shape}", _shown(usual, array))
    # The relative tolerance is bfloat16's epsilon, since the buffer may have been saved in it.
    if entry.constant is not None and not np.allclose(array.astype(float), entry.constant, 2**-7):
        _check.fail(label, entry.meaning, _shown(entry, array))
    return entry, array


def _shown(entry: Entry, array: np.ndarray) -> object:
    return array.astype(float).round(3).tolist() if entry.meaning else array.shape


def _new_value(variable: nnx.Variable[Any], slices: Slices) -> jax.Array:
    old = variable.get_value()
    # Copy the data, since the caller may modify the source arrays later.
    new = np.empty(old.shape, old.dtype)
    if sum(x.size for x in slices.values()) < new.size:
        if isinstance(old, jax.ShapeDtypeStruct):
            got = f"only the layers {sorted(slices)} of {old}"
            _check.fail("state_dict", "fill every layer of an abstract stack, or none", got)
        new[...] = old
    for index, x in slices.items():
        new[index] = x
    sharding = getattr(old, "sharding", None)
    is_placed = getattr(old, "committed", sharding is not None)
    # Transfer each shard straight from the host to its device.
    return jax.device_put(new, sharding if is_placed else None)


def _remembered(modules: dict[str, nnx.Module]) -> set[tuple[str, Shape]]:
    return {
        (path + name, shape)
        for path, module in modules.items()
        for name, shape in getattr(module, _FORMS, ())
    }


def _remember_forms(
    modules: dict[str, nnx.Module], defaults: list[Entry], used: list[Entry], earlier: list[Entry]
) -> None:
    """Records each entry loaded in an unusual form, on the innermost module that contains it."""
    if any(entry.is_whole_stack for entry in used):  # Don't preserve a form PyTorch can't read.
        used = []
    filled = {part.path for entry in used for part in entry.parts}
    kept = [entry for entry in earlier if not any(part.path in filled for part in entry.parts)]
    usual = {(entry.name, entry.shape) for entry in one_form_each(defaults)}
    forms = collections.defaultdict(set)
    # Skip lists and dicts, where the attribute would be mistaken for an item.
    owners = {path: x for path, x in modules.items() if not isinstance(x, nnx.Dict | nnx.List)}
    for name, shape in {(entry.name, entry.shape) for entry in used + kept} - usual:
        if paths := [path for path in owners if name.startswith(path)]:
            path = max(paths, key=len)
            forms[id(owners[path])].add((name.removeprefix(path), shape))
    for module in owners.values():
        if id(module) in forms:
            setattr(module, _FORMS, nnx.static(tuple(sorted(forms[id(module)]))))
        elif hasattr(module, _FORMS):
            delattr(module, _FORMS)
