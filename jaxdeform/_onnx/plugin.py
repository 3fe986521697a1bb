"""Registers our primitives with jax2onnx. `hook` imports this module."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax2onnx.plugins.jax.core.jit import JitPlugin
from jax2onnx.plugins.plugin_system import PrimitiveLeafPlugin, register_primitive

from jaxdeform._core import passes, tracing
from jaxdeform._core.primitive import op_p
from jaxdeform._onnx import forms, scatters


def _convert_as(f: Callable[..., list[jax.Array]], ctx: Any, eqn: Any) -> None:
    """Converts the equation to ONNX as if it were a call of `f` on the same operands."""
    types = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in eqn.invars]
    with tracing.portable(True):
        jaxpr = scatters.with_own_scatters(jax.make_jaxpr(f)(*types))
    JitPlugin().lower(ctx, eqn.replace(params={"jaxpr": jaxpr}))


@register_primitive(jaxpr_primitive=op_p.name)
class OpPlugin(PrimitiveLeafPlugin):
    @classmethod
    def plugin_binding(cls) -> contextlib.AbstractContextManager[Any]:
        """jax2onnx enters this context whenever it traces.

        jax2onnx 0.20 ignores a gather's fill mode, and needs `tracing.announce_sizes`. 0.17.1 also
        gives a `scan` the wrong type, which 0.20 no longer does. In this context the XLA forms work
        around all three.

        The context also separates jax2onnx's traces from the others in `jit`'s cache: they contain
        its replacements for `jax.numpy` functions, which XLA cannot compile.
        """
        return tracing.portable(True)

    def lower(self, ctx: Any, eqn: Any) -> None:
        op, pass_ = eqn.params["op"], eqn.params["pass_"]
        if pass_.direction == "forward" and eqn.params["settings"].implementation != "xla":
            _convert_as(lambda *arrays: [forms.forward(op, ctx.opset, *arrays)], ctx, eqn)
        else:
            _convert_as(functools.partial(passes.plain, op=op, pass_=pass_), ctx, eqn)


@register_primitive(jaxpr_primitive=scatters.scatter_add_p.name)
class ScatterPlugin(PrimitiveLeafPlugin):
    def lower(self, ctx: Any, eqn: Any) -> None:
        axes = eqn.params["dimension_numbers"]
        _convert_as(functools.partial(scatters.scatter_add, axes=axes), ctx, eqn)


@register_primitive(jaxpr_primitive=forms.node_p.name)
class NodePlugin(PrimitiveLeafPlugin):
    def lower(self, ctx: Any, eqn: Any) -> None:
        operator, (output,) = eqn.params["operator"], eqn.outvars
        declared = ctx.get_value_for_var(output)
        result = getattr(ctx.builder, operator)(
            *map(ctx.get_value_for_var, eqn.invars),
            _outputs=[ctx.fresh_name(operator)],
            **dict(eqn.params["attributes"]),
        )
        result.type, result.shape = declared.type, declared.shape
        ctx.bind_value_for_var(output, result)
