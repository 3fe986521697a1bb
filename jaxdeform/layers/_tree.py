"""Walks a model, and finds the stacks of layers that `nnx.vmap` or `nnx.scan` left in it.

Flax does not mark a stack. The only sign is that each variable has more leading axes than its
module's options imply.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from flax import nnx

from jaxdeform.layers._conv import DeformConv
from jaxdeform.layers._entry import Shape
from jaxdeform.layers._prelu import PReLU

_CONTAINERS = (Mapping, list, tuple, nnx.List)
_STACK_NAMES = ("layers.", "blocks.", "stack.")


def children(node: Any) -> Iterator[tuple[str, Any]]:
    """The children of `node`, under the names that PyTorch would give them."""
    found: Any = ()
    if isinstance(node, nnx.Sequential):
        found = enumerate(node.layers)
    elif isinstance(node, Mapping):
        found = node.items()
    elif isinstance(node, list | tuple | nnx.List):
        found = enumerate(node)
    elif isinstance(node, nnx.Module):
        found = vars(node).items()
    return ((str(key), child) for key, child in found)


def modules(node: Any, path: str = "") -> Iterator[tuple[str, nnx.Module]]:
    """Yields `node` and each module below it, once per path to it. Paths end in a dot."""
    if isinstance(node, nnx.Module):
        yield path, node
    for key, child in children(node):
        yield from modules(child, f"{path}{key}.")


def is_saved(node: Any) -> bool:
    """Whether `node` is a variable that a checkpoint could hold."""
    is_variable = isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState)
    return is_variable and hasattr(node.get_value(), "shape")


def unstacked_shape(module: Any, attribute: str) -> Shape | None:
    """A variable's shape in a single layer, or None if its module's options do not imply one."""
    match module, attribute:
        case nnx.Linear(), "kernel":
            return module.in_features, module.out_features
        case nnx.Conv() | nnx.ConvTranspose() | nnx.Einsum(), "kernel":
            return tuple(module.kernel_shape)
        case nnx.LinearGeneral(), "kernel":
            return *module.batch_axis.values(), *module.in_features, *module.out_features
        case DeformConv(), "kernel":
            inputs = module.in_features // module.feature_group_count
            return *module.kernel_size, inputs, module.out_features
        case nnx.Linear() | nnx.Conv() | nnx.ConvTranspose() | DeformConv(), "bias":
            return (module.out_features,)
        case nnx.Embed(), "embedding":
            return module.num_embeddings, module.features
        case nnx.GroupNorm(), "scale" | "bias":
            return (module.num_groups * module.group_size,)
        case (
            nnx.BatchNorm() | nnx.InstanceNorm() | nnx.LayerNorm() | nnx.RMSNorm() | PReLU(),
            "scale" | "bias" | "mean" | "var" | "negative_slope",
        ):
            return (module.num_features,)
    return None


def _shapes(node: Any) -> Iterator[tuple[Shape, Shape | None]]:
    """The shape of each variable below `node`, and its `unstacked_shape`."""
    for key, child in children(node):
        if is_saved(child):
            yield child.shape, unstacked_shape(node, key)
        else:
            yield from _shapes(child)


def stack_size(node: Any, axis: int) -> int:
    """The size of the stack axis `axis` that all variables below `node` share, or 0 if none."""
    sizes, has_extra_axes = set(), False
    for shape, single in _shapes(node):
        if single is not None:
            if shape[-len(single) :] != single:
                return 0
            shape, has_extra_axes = shape[: -len(single)], True
        sizes.add(shape[axis] if axis < len(shape) else 0)
    return sizes.pop() if has_extra_axes and len(sizes) == 1 else 0


def only_holds_stacks(node: Any) -> bool:
    """Guesses whether `node` contains stacks or is itself one. The shapes cannot tell.

    Lists and dicts are assumed to contain stacks. So is a module, such as an encoder, that has a
    single module somewhere below it under a name like `layers`.
    """
    return isinstance(node, _CONTAINERS) or any(
        path.endswith(_STACK_NAMES) and not isinstance(module, (nnx.Sequential, *_CONTAINERS))
        for path, module in modules(node)
    )
