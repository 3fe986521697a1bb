"""A workload, and the ways to make a contender for it from a JAX or a PyTorch function."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import measure

Arrays = Sequence[np.ndarray]


@dataclasses.dataclass(frozen=True)
class Contender:
    """Calls that return `[result]` and `[result, *gradients]`, in the contender's layouts."""

    forward: Callable[[], Any]
    both: Callable[[], Any] | None
    to_numpy: Callable[[Any], list[np.ndarray]]  # Converts those results to our layouts.
    planned_bytes: int | None = None


@dataclasses.dataclass(frozen=True)
class Workload:
    op: Callable[..., jax.Array]  # Takes the operands, and the keywords that all ops take.
    operands: Arrays  # The float ones get gradients.
    multiply_adds: int  # In the forward pass. Both passes together have three times as many.
    peers: dict[str, Callable[["Workload"], Contender | None]]
    # Contenders that compute something else. Their times are printed only for scale.
    references: dict[str, Callable[["Workload"], Contender]] = dataclasses.field(
        default_factory=dict
    )

    @property
    def floats(self) -> list[int]:
        return [i for i, x in enumerate(self.operands) if jnp.issubdtype(x.dtype, jnp.floating)]

    @functools.cached_property
    def cotangent(self) -> np.ndarray:
        result = jax.eval_shape(self.op, *self.operands)
        return normal(*result.shape).astype(result.dtype)

    def bytes_moved(self, both: bool) -> int:
        """Each pass reads its operands and writes its results once."""
        forward = sum(x.nbytes for x in self.operands) + self.cotangent.nbytes
        return 2 * forward + sum(self.operands[i].nbytes for i in self.floats) if both else forward


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def off_the_kinks(pixels: np.ndarray) -> np.ndarray:
    """Moves positions off pixel centres, where rounding decides which derivative a peer gives."""
    return (np.floor(pixels) + np.clip(pixels - np.floor(pixels), 0.01, 0.99)).astype(np.float32)


def installed(*modules: str) -> bool:
    return all(importlib.util.find_spec(module) for module in modules)


def from_jax(function: Callable[..., jax.Array], workload: Workload) -> Contender:
    floats = workload.floats
    cotangent, *operands = jax.device_put([workload.cotangent, *workload.operands])

    def both(cotangent: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        def of_floats(args: dict[int, jax.Array]) -> jax.Array:
            return function(*(args.get(i, x) for i, x in enumerate(arrays))).astype(cotangent.dtype)

        result, pull_back = jax.vjp(of_floats, {i: arrays[i] for i in floats})
        return [result, *pull_back(cotangent)[0].values()]

    forward = jax.jit(lambda *arrays: [function(*arrays).astype(cotangent.dtype)])
    compiled = jax.jit(both).lower(cotangent, *operands).compile()
    plan: Any = compiled.memory_analysis()
    return Contender(
        lambda: forward(*operands),
        lambda: compiled(cotangent, *operands),
        lambda results: [np.asarray(x) for x in results],
        plan.temp_size_in_bytes,
    )


def from_torch(
    function: Callable[..., Any],
    workload: Workload,
    orders: Sequence[Sequence[int] | None] = (),
    result_order: Sequence[int] | None = None,
    widen: bool = True,
) -> Contender:
    """Wraps a PyTorch function. `orders` transposes operands into its layouts before timing.

    With `widen`, 16-bit operands become float32 inside the timed call, so that the peer accumulates
    in float32 as we do.
    """
    import torch

    # Allow TF32, because XLA, and so every JAX contender, uses it by default on a GPU.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True

    def to_torch(x: np.ndarray, order: Sequence[int] | None) -> Any:
        x = np.ascontiguousarray(x if order is None else x.transpose(order))
        is_bfloat16 = x.dtype == jnp.bfloat16
        tensor = torch.tensor(x.astype(np.float32)).bfloat16() if is_bfloat16 else torch.tensor(x)
        return tensor.to("cuda" if measure.on_gpu() else "cpu")

    orders = list(orders) or [None] * len(workload.operands)
    operands = [to_torch(x, order) for x, order in zip(workload.operands, orders, strict=True)]
    leaves = [operands[i].requires_grad_() for i in workload.floats]
    cotangent = to_torch(workload.cotangent, result_order)

    def run() -> Any:
        arrays = [x.float() if widen and x.is_floating_point() else x for x in operands]
        return function(*arrays).reshape(cotangent.shape).to(cotangent.dtype)

    def forward() -> list[Any]:
        with torch.no_grad():
            return [run()]

    def both() -> list[Any]:
        result = run()
        return [result.detach(), *torch.autograd.grad(result, leaves, cotangent)]

    def to_numpy(results: list[Any]) -> list[np.ndarray]:
        result_orders = [result_order, *(orders[i] for i in workload.floats)]
        arrays = [x.float().cpu().numpy() for x in results]
        return [
            x if o is None else x.transpose(np.argsort(o))
            for x, o in zip(arrays, result_orders, strict=False)
        ]

    return Contender(forward, both, to_numpy)
