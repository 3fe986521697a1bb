"""Fills Flax modules from PyTorch's checkpoints."""

import dataclasses
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxdeform._core.checks import Checks
from jaxdeform._core.extras import needing
from jaxdeform.layers._conv import DeformConv
from jaxdeform.layers._prelu import PReLU

_check = Checks("load_state_dict")

_NORMS = (nnx.BatchNorm, nnx.GroupNorm, nnx.InstanceNorm, nnx.LayerNorm, nnx.RMSNorm)
_MATRICES = (nnx.Linear, nnx.Conv, DeformConv)
# PyTorch's names for the variables of each kind of module. All others keep their own.
_NAMES: dict[Any, dict[str, str]] = {
    _MATRICES: {"kernel": "weight"},
    _NORMS: {"scale": "weight", "mean": "running_mean", "var": "running_var"},
    nnx.Embed: {"embedding": "weight"},
    PReLU: {"negative_slope": "weight"},
}


@dataclasses.dataclass(frozen=True)
class _Slot:
    variable: nnx.Variable[Any]
    order: tuple[int, ...]  # The variable's axes, in PyTorch's order.

    def convert(self, key: str, entry: Any) -> jax.Array:
        if hasattr(entry, "detach"):  # A torch.Tensor. NumPy cannot take its bfloat16.
            entry = entry.detach().cpu()
            entry = np.asarray(entry.float() if "bfloat16" in str(entry.dtype) else entry)
        name, old = f"state_dict[{key!r}]", self.variable.get_value()
        array = _check.floats(name, entry)
        shape = tuple(old.shape[axis] for axis in self.order)
        if array.shape != shape:
            _check.fail(name, f"have shape {shape}", array.shape)
        new = jnp.array(array.transpose(np.argsort(self.order)), old.dtype)
        is_placed = getattr(old, "committed", old.sharding is not None)
        return jax.device_put(new, old.sharding) if is_placed else new


def _modules(name: str, node: Any) -> Iterator[tuple[str, nnx.Module]]:
    """Each module below `node`, under every name that PyTorch would give it."""
    children: Any = ()
    if isinstance(node, nnx.Sequential):
        children = enumerate(node.layers)
    elif isinstance(node, Mapping):
        children = node.items()
    elif isinstance(node, list | tuple | nnx.List):
        children = enumerate(node)
    elif isinstance(node, nnx.Module):
        yield name, node
        children = vars(node).items()
    for key, child in children:
        yield from _modules(f"{name}{key}.", child)


def _slots(name: str, module: nnx.Module) -> Iterator[tuple[str, _Slot]]:
    names = next((own for kind, own in _NAMES.items() if isinstance(module, kind)), {})
    for attribute, variable in vars(module).items():
        if isinstance(variable, nnx.Param | nnx.BatchStat) and variable.get_value() is not None:
            order = tuple(range(variable.ndim))
            if attribute == "kernel" and isinstance(module, _MATRICES):
                order = (order[-1], order[-2], *order[:-2])
            yield name + names.get(attribute, attribute), _Slot(variable, order)


def _pads_unlike_pytorch(module: nnx.Module) -> bool:
    if not isinstance(module, nnx.Conv | DeformConv) or module.padding != "SAME":
        return False
    strides = np.broadcast_to(module.strides or 1, len(module.kernel_size))
    return any(s > 1 and k > 1 for s, k in zip(strides, module.kernel_size, strict=True))


def _read_safetensors(path: str | os.PathLike[str], prefix: str) -> dict[str, Any]:
    with needing("flax", "Reading a safetensors file"):
        import safetensors

    expected = "be a safetensors file, or a mapping such as torch.load(path)"
    if os.path.isdir(path):
        _check.fail("state_dict", expected, f"the folder {path}")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            keys = file.keys()
            return {key: file.get_tensor(key) if key.startswith(prefix) else None for key in keys}
    except safetensors.SafetensorError as error:
        _check.fail("state_dict", expected, f"{path} ({error})")


def _listed(keys: list[str]) -> str:
    return ", ".join(map(repr, keys[:6])) + (f" and {len(keys) - 6} more" if keys[6:] else "")


def load_state_dict(
    layer: nnx.Module, state_dict: Mapping[str, Any] | str | os.PathLike[str], *, prefix: str = ""
) -> None:
    """Fills a layer in place from arrays under PyTorch's names and layouts.

    A missing or misshapen entry, or an unknown one under `prefix`, raises and changes nothing.

    Args:
      layer: one of jaxdeform's layers, or a model whose attributes are named as PyTorch's are. It
        may also hold Flax's `Linear`, `Conv`, `Embed`, norms, `Sequential`, lists and bare
        parameters. Each parameter keeps its dtype and its sharding.
      state_dict: a mapping of NumPy, JAX or torch arrays, or the path of a safetensors file.
      prefix: the layer's place in the checkpoint, such as `"encoder.layers.0.self_attn."`.
    """
    if not isinstance(layer, nnx.Module):
        _check.fail("layer", "be a flax.nnx.Module", type(layer).__name__, TypeError)
    if not isinstance(prefix, str):
        _check.fail("prefix", "be a string", type(prefix).__name__, TypeError)
    if prefix[-1:].isalnum():
        prefix += "."
    if isinstance(state_dict, str | os.PathLike):
        state_dict = _read_safetensors(state_dict, prefix)
    if not isinstance(state_dict, Mapping):
        _check.fail("state_dict", "be a mapping or a path", type(state_dict).__name__, TypeError)

    modules = dict(_modules(prefix, layer))
    slots = {key: slot for name, module in modules.items() for key, slot in _slots(name, module)}
    present = {key for key in state_dict if key.startswith(prefix)}
    if slots and not present:
        _check.fail("prefix", f"start some of the keys {_listed(list(state_dict))}", repr(prefix))
    # PyTorch saves a shared variable under each of its names, of which one is enough.
    firsts = {id(slot.variable): key for key, slot in reversed(slots.items())}
    known = slots.keys() | {f"{name}num_batches_tracked" for name in modules}
    slots = {key: slots[key] for key in firsts.values()}
    faults = {"missing": sorted(slots.keys() - present), "unknown": sorted(present - known)}
    if found := [f"{fault} {_listed(keys)}" for fault, keys in faults.items() if keys]:
        _check.fail(
            "state_dict", f"hold just the layer's entries under {prefix=}", "; ".join(found)
        )
    arrays = {key: slot.convert(key, state_dict[key]) for key, slot in slots.items()}

    if strided := [name for name, module in modules.items() if _pads_unlike_pytorch(module)]:
        warnings.warn(
            'load_state_dict: with a stride, padding="SAME" is not PyTorch\'s padding: the shapes '
            f"agree and the values do not. Build {strided[0].rstrip('.') or 'the layer'}, and any "
            "like it, with the checkpoint's padding as an integer.",
            stacklevel=2,
        )
    for key, array in arrays.items():
        slots[key].variable.set_value(array)
