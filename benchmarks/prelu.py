"""PReLU on a ResNet stem's activations."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import jaxdeform as jd
from benchmarks.workload import Contender, Workload, from_jax, from_torch, installed, normal


def _torch(axis: int, workload: Workload) -> Contender | None:
    if not installed("torch"):
        return None
    import torch

    def rectify(x: Any, slope: Any) -> Any:
        # Views: channels-last data stays channels-last.
        return torch.prelu(x.movedim(axis, 1), slope.to(x.dtype)).movedim(1, axis)

    return from_torch(rectify, workload, widen=False)


def plain(x: jax.Array, slope: jax.Array, *, axis: int) -> jax.Array:
    return jnp.where(x > 0, x, slope.reshape(-1, *[1] * (x.ndim - 1 - axis)) * x)


def prelu(dtype: Any, local: bool, *, axis: int) -> Workload:
    x = normal(*((128, 64, 112, 112) if axis == 1 else (128, 112, 112, 64))).astype(dtype)
    peers: dict[str, Any] = {
        "plain JAX": functools.partial(from_jax, functools.partial(plain, axis=axis)),
        "torch": functools.partial(_torch, axis),
    }
    return Workload(functools.partial(jd.prelu, axis=axis), (x, normal(64) / 4), x.size, peers)
