"""The `jit` that the package's functions go under, and what a trace may contain."""

import functools
from collections.abc import Callable
from typing import Any

import jax

# A converter to another format sets this while it traces. The plain forms then avoid loops and
# out-of-bounds gathers, which such formats may lack. It is part of the cache key of every `jit`.
portable = jax.make_user_context(default_value=False)


@functools.cache
def jit(f: Callable[..., Any], name: str, statics: int = 0) -> Callable[..., Any]:
    """`jax.jit` of `f`, with its first `statics` arguments static, as `name` in profiles."""

    def named(*arguments: Any) -> Any:
        return f(*arguments)

    named.__name__ = named.__qualname__ = name
    return jax.jit(named, static_argnums=range(statics))


def may_loop(*sizes: object) -> bool:
    """Whether a plain form can go in steps over these sizes, to bound its memory."""
    return all(isinstance(size, int) for size in sizes) and not portable.value
