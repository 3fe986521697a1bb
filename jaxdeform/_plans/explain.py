"""`explain`: the plan of each native pass in a function, found without running anything."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.interpreters import partial_eval

from jaxdeform._core.backends import BACKENDS, platform_of
from jaxdeform._core.checks import Checks
from jaxdeform._core.lowering import XLA, Lowering
from jaxdeform._core.primitive import op_p
from jaxdeform._core.table import markdown_table


@dataclasses.dataclass(frozen=True)
class Plan:
    """How one pass of an op will run.

    Attributes:
      op: the op's name.
      direction: `"forward"`, `"tangent"` or `"backward"`.
      backend: `"cpu"`, `"cuda"` or `"rocm"`.
      kernel: the kernel that will run, or `"xla"` for the XLA form.
      settings: the planner's other choices, such as its tile or its vector width.
      workspace_bytes: the scratch memory that XLA allocates for the kernel. A CPU needs none.
      note: why a faster kernel was refused, or `""`.
    """

    op: str
    direction: str
    backend: str
    kernel: str
    settings: Mapping[str, str]
    workspace_bytes: int
    note: str


class Plans(tuple[Plan, ...]):
    """A tuple of plans that prints as a table."""

    def __repr__(self) -> str:
        def cell(value: Any) -> Any:
            is_mapping = isinstance(value, Mapping)
            return " ".join(f"{key}={x}" for key, x in value.items()) if is_mapping else value

        header = [field.name for field in dataclasses.fields(Plan)]
        return markdown_table(header, (map(cell, vars(plan).values()) for plan in self))


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plans:
    """Says which kernel each native pass of `function(*args, **kwargs)` will run, and why.

    The function is traced, but nothing is compiled or run. Passes whose results are unused are left
    out, as `jit` leaves them out. A pass in a loop is listed once, and so is one in each branch.

    Args:
      function: any function that `jit` could trace.
      *args: its arguments. A `jax.ShapeDtypeStruct` can stand for any array.
      **kwargs: its keyword arguments, likewise.

    Returns:
      A sequence that prints as a table, with one record for each pass in program order. A record
      has `op`, `direction`, `backend`, `kernel`, `settings`, `workspace_bytes` and `note`.
    """
    check = Checks("explain")
    if not callable(function):
        check.fail("function", "be callable", type(function).__name__, TypeError)
    leaves, tree = jax.tree.flatten((args, kwargs))
    # Options stay static, and so do concrete integer arrays, which may be a level table.
    traced = {
        i: x
        for i, x in enumerate(leaves)
        if isinstance(x, jax.ShapeDtypeStruct) or _is_float_array(x)
    }
    for x in traced.values():
        check.static("each argument", "shape", "a plan depends on the sizes", *x.shape)

    def call(arrays: dict[int, Any]) -> list[Any]:
        args, kwargs = jax.tree.unflatten(tree, [arrays.get(i, x) for i, x in enumerate(leaves)])
        # The arguments count as results too, since an NNX step updates them in place.
        results = jax.tree.leaves((function(*args, **kwargs), args, kwargs))
        return [x for x in results if isinstance(x, jax.core.Tracer)]

    # `lojax` expands primitives that hide their bodies, as `checkpoint` does with JAX_REMAT3.
    jaxpr = jax.jit(call).trace(traced).lojax.jaxpr.jaxpr
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    platform, devices = _placement(leaves)
    lowerings = (
        Lowering(
            platform if platform in BACKENDS else None,
            count,
            tuple(x.aval for x in eqn.invars),
            **eqn.params,
        )
        for eqn, count in _passes(live, devices)
    )
    return Plans(plan for lowering in lowerings if (plan := _describe(lowering, platform)))


def _is_float_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray) and jnp.issubdtype(x.dtype, jnp.floating)


def _placement(leaves: list[Any]) -> tuple[str, int]:
    """The platform that `jit` would pick for these arguments, and its number of devices."""
    for x in leaves:
        is_placed = not isinstance(x, jax.core.Tracer) and getattr(x, "committed", True)
        sharding = getattr(x, "sharding", None) if is_placed else None
        is_abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
        if sharding is not None and not is_abstract:
            return platform_of(next(iter(sharding.device_set))), sharding.num_devices
    default = jax.default_device.value
    is_device = isinstance(default, jax.Device)
    return platform_of(default if is_device else jax.local_devices(backend=default)[0]), 1


def _passes(jaxpr: Any, devices: int) -> Iterator[tuple[Any, int]]:
    """Each equation of our primitive, with the number of devices that XLA may split it between."""
    for eqn in jaxpr.eqns:
        if eqn.primitive is op_p:
            meshes = [x.aval.sharding.mesh for x in eqn.invars if not x.aval.sharding.mesh.empty]
            if meshes:
                mesh = meshes[0]
                yield eqn, mesh.size // math.prod(mesh.shape[name] for name in mesh.manual_axes)
            else:
                yield eqn, devices
        shardings = eqn.params.get("in_shardings", ())
        inner_devices = max([devices, *(getattr(x, "num_devices", 1) for x in shardings)])
        for value in jax.tree.leaves(eqn.params):
            if isinstance(value, Jaxpr | ClosedJaxpr):
                yield from _passes(getattr(value, "jaxpr", value), inner_devices)


def _describe(lowering: Lowering, platform: str) -> Plan | None:
    """`None` if the pass needs no kernel, as when its arrays are empty."""
    op, direction = lowering.op.name, lowering.pass_.direction
    if (choice := lowering.choose()) == XLA:
        return Plan(op, direction, platform, XLA, {}, 0, lowering.backend.why_missing)
    if not (plans := lowering.plans(choice)):
        return None
    # Of several calls, the one that scatters has the most choices, and usually takes the longest.
    _, plan = max(plans, key=lambda x: ("data_grad" in x[0].results, x[0].direction == direction))
    settings = dict(plan["settings"])
    return Plan(
        op, direction, platform, plan["kernel"], settings, plan["workspace_bytes"], plan["note"]
    )
