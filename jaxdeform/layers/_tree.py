"""Walks a model, and finds the stacks of layers that `nnx.vmap` or `nnx.scan` left in it.

Flax does not mark a stack. It shows only in that each variable has more leading axes than its
module's options call for.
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
    """What `node` holds, under the names that PyTorch would give it."""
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
    """Each module from `node` down, once for each path to it. A path ends in a dot."""
    if isinstance(node, nnx.Module):
        yield path, node
    for key, child in children(node):
        yield from modules(child, f"{path}{key}.")


def is_saved(node: Any) -> bool:
    """Whether `node` is a variable that a checkpoint could hold."""
    is_variable = isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState)
    return is_variable and hasattr(node.get_value(), "shape")


def unstacked_shape(module: Any, attribute: str) -> Shape | None:
    """A variable's shape in a single layer, if its module's options tell."""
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
    """The number of layers along `axis` of all the variables below `node`, or 0 if no stack."""
    sizes, has_extra_axes = set(), False
    for shape, single in _shapes(node):
        if single is not None:
            if shape[-len(single) :] != single:
                return 0
            shape, has_extra_axes = shape[: -len(single)], True
        sizes.add(shape[axis] if axis < len(shape) else 0)
    return sizes.pop() if has_extra_axes and len(sizes) == 1 else 0


def only_holds_stacks(node: Any) -> bool:
    """Guesses whether `node` holds stacks rather than being one, since the shapes are the same.

    Lists and dicts are taken to hold stacks. So is a module with a single module somewhere below
    it under a name such as `layers`, as an encoder has.
    """
    return isinstance(node, _CONTAINERS) or any(
        path.endswith(_STACK_NAMES) and not isinstance(module, (nnx.Sequential, *_CONTAINERS))
        for path, module in modules(node)
    )
