"""`explain`: the plan of each native pass in a function, found without running anything."""

import collections
import dataclasses
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.interpreters import partial_eval

from jaxdeform._core.backends import BACKENDS, platform_of
from jaxdeform._core.caller import CallPlan
from jaxdeform._core.checks import Checks
from jaxdeform._core.choices import Choices, to_text
from jaxdeform._core.lowering import Lowering
from jaxdeform._core.primitive import op_p
from jaxdeform._core.table import markdown_table
from jaxdeform._core.tuning import XLA
from jaxdeform._plans.sources import Source


@dataclasses.dataclass(frozen=True)
class Plan:
    """How one pass of an op will run.

    Attributes:
      op: the op's name.
      direction: `"forward"`, `"tangent"` or `"backward"`.
      backend: `"cpu"`, `"cuda"` or `"rocm"`.
      kernel: the kernel that will run, or `"xla"` for the XLA form.
      settings: every choice that the pass has, as keywords for `use_plan`.
      workspace_bytes: the scratch memory that XLA allocates for the kernel. A CPU needs none.
      note: why a faster kernel or a fixed choice was refused, or `""`.
      operands: the dtype and shape of each of the op's operands, by name.
      source: the file and the line that called the op or its layer, as in `"model.py:12"`.
    """

    op: str
    direction: str
    backend: str
    kernel: str
    settings: Choices
    workspace_bytes: int
    note: str
    operands: Mapping[str, jax.ShapeDtypeStruct]
    source: str


class Plans(tuple[Plan, ...]):
    """A tuple of plans that prints as a table."""

    def __repr__(self) -> str:
        def row(plan: Plan) -> Iterable[object]:
            types = (f"{name}={x.dtype}{list(x.shape)}" for name, x in plan.operands.items())
            shortened = {
                "settings": to_text(plan.settings),
                "operands": " ".join(x.replace(" ", "") for x in types),
                "source": Path(plan.source).name,
            }
            return (vars(plan) | shortened).values()

        return markdown_table([field.name for field in dataclasses.fields(Plan)], map(row, self))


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
      has `op`, `direction`, `backend`, `kernel`, `settings`, `workspace_bytes`, `note`,
      `operands` and `source`.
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
    caller, plans = sys._getframe(1), []
    # If `function` is itself an op or a layer, its source is the line that called `explain`.
    outermost = Source(f"{caller.f_code.co_filename}:{caller.f_lineno}")
    for eqn, count, source in _passes(live, devices, outermost):
        types = tuple(x.aval for x in eqn.invars)
        lowering = Lowering(platform if platform in BACKENDS else None, count, types, **eqn.params)
        plans.append(_describe(lowering, platform, source.text))
    return Plans(filter(None, plans))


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


def _passes(jaxpr: Any, devices: int, outer: Source) -> Iterator[tuple[Any, int, Source]]:
    """Each equation of our primitive, the devices that XLA may split it between, and its source."""
    for eqn in jaxpr.eqns:
        if eqn.primitive is op_p:
            meshes = [x.aval.sharding.mesh for x in eqn.invars if not x.aval.sharding.mesh.empty]
            if meshes:
                manual = math.prod(meshes[0].shape[name] for name in meshes[0].manual_axes)
                yield eqn, meshes[0].size // manual, outer.of(eqn)
            else:
                yield eqn, devices, outer.of(eqn)
        shardings = eqn.params.get("in_shardings", ())
        inner_devices = max([devices, *(getattr(x, "num_devices", 1) for x in shardings)])
        for value in jax.tree.leaves(eqn.params):
            if isinstance(value, Jaxpr | ClosedJaxpr):
                yield from _passes(getattr(value, "jaxpr", value), inner_devices, outer.of(eqn))


def _describe(lowering: Lowering, platform: str, source: str) -> Plan | None:
    """`None` if the pass needs no kernel, as when its arrays are empty."""
    op, direction = lowering.op, lowering.pass_.direction
    operands = {}
    for operand, x in zip(op.operands, lowering.types, strict=False):
        # A shared operand has gained batch axes of size 1, after those that `vmap` maps.
        gained = (
            range(lowering.pass_.mapped, op.batch_rank(lowering.types[0]))
            if operand.is_shared
            else ()
        )
        shape = [size for axis, size in enumerate(x.shape) if axis not in gained]
        operands[operand.name] = jax.ShapeDtypeStruct(shape, x.dtype)
    if (choices := lowering.choose()) is None:
        plan: CallPlan | None = CallPlan(XLA, {}, [], 0, lowering.backend.why_missing)
    else:
        plan = _of_all_calls(lowering, choices)
    if plan is None:
        return None
    # If a tuned choice replaced a fixed one, plan with the fixed one too, to learn why it failed.
    wanted = {**(choices or {}), **lowering.fixed}
    if lowering.fixed and wanted != choices and lowering.backend.module and lowering.has_kernel:
        plan = plan._replace(note=(_of_all_calls(lowering, wanted) or plan).note)
    fields = plan.kernel, plan.settings, plan.workspace_bytes, plan.note
    return Plan(op.name, direction, platform, *fields, operands, source)


def _of_all_calls(lowering: Lowering, choices: Choices) -> CallPlan | None:
    if not (calls := lowering.plans(choices)):
        return None
    direction = lowering.pass_.direction
    # Of several calls, the one that scatters has the most choices, and usually takes the longest.
    _, main = max(calls, key=lambda x: ("data_grad" in x[0].results, x[0].direction == direction))
    others = [plan for _, plan in calls]
    settings = dict(collections.ChainMap(*(dict(plan.settings) for plan in (main, *others))))
    notes = [f"in its {x.kernel}, {x.note}" for x in others if x.note not in main.note]
    note = "; ".join(dict.fromkeys(filter(None, [main.note, *notes])))
    return main._replace(settings=settings, note=note)
