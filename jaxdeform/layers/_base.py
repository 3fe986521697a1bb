"""What the layers have in common."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxdeform._core.checks import Checks
from jaxdeform._core.settings import Implementation, Settings


def widen(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def split_last(x: jax.Array, *axes: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], *axes)


class Layer(nnx.Module):
    """Holds the keywords that every layer takes."""

    def __init__(
        self, dtype: Any, param_dtype: Any, implementation: Implementation, deterministic_grad: bool
    ) -> None:
        Settings.resolve(self._check, implementation, deterministic_grad)
        self.dtype, self.param_dtype = dtype, param_dtype
        self.implementation, self.deterministic_grad = implementation, deterministic_grad

    @property
    def _check(self) -> Checks:
        return Checks(type(self).__name__)

    @property
    def _options(self) -> dict[str, Any]:
        return Settings(self.implementation, self.deterministic_grad).as_keywords()

    def _divisor(self, name: str, value: Any, features: int) -> int:
        if features % self._check.count(name, value):
            self._check.fail(name, f"divide the {features} features", value)
        return int(value)

    def _input(self, name: str, x: Any, layout: str, sizes: dict[str, Any]) -> jax.Array:
        x = self._check.floats(name, x)
        self._check.shape(name, x, layout, sizes)
        return jnp.asarray(x)

    def _linear(self, inputs: int, outputs: int, rngs: nnx.Rngs, **options: Any) -> nnx.Linear:
        defaults = {"dtype": self.dtype, "kernel_init": nnx.initializers.xavier_uniform()}
        options = defaults | options
        return nnx.Linear(inputs, outputs, param_dtype=self.param_dtype, rngs=rngs, **options)
