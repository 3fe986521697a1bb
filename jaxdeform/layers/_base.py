"""The layers' base class, and their dtype helpers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxdeform._core.checks import Checks, Sizes
from jaxdeform._core.settings import Implementation, Settings
from jaxdeform.layers._sharding import dot_general

XAVIER_UNIFORM = nnx.initializers.xavier_uniform()
ZEROS = nnx.initializers.zeros


def common_dtype(*dtypes: DTypeLike) -> np.dtype:
    """The promoted dtype. Layers mix dtypes on purpose, so this ignores JAX's strict promotion."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes)


def promote(arrays: Any, /, *, dtype: DTypeLike | None = None, **_: Any) -> Any:
    """The `promote_dtype` hook for the Flax modules inside a layer."""
    dtype = dtype or common_dtype(*(x.dtype for x in arrays if x is not None))
    return tuple(None if x is None else jnp.asarray(x, dtype) for x in arrays)


def widen(x: jax.Array) -> jax.Array:
    return x.astype(common_dtype(x.dtype, jnp.float32))


def split_last(x: jax.Array, *axes: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], *axes)


class Layer(nnx.Module):
    """Stores and checks the keyword arguments that all layers take."""

    def __init__(
        self,
        dtype: DTypeLike | None,
        param_dtype: DTypeLike,
        implementation: Implementation,
        deterministic_grad: bool,
        precision: jax.lax.PrecisionLike = None,
    ) -> None:
        Settings.resolve(self._check, implementation, deterministic_grad)
        self.dtype, self.param_dtype, self.precision = dtype, param_dtype, precision
        self.implementation, self.deterministic_grad = implementation, deterministic_grad

    @property
    def _check(self) -> Checks:
        return Checks(type(self).__name__)

    @property
    def _settings(self) -> Settings:
        return Settings.resolve(self._check, self.implementation, self.deterministic_grad)

    @property
    def _options(self) -> dict[str, Any]:
        return Settings(self.implementation, self.deterministic_grad).as_keywords()

    @property
    def _flax_options(self) -> dict[str, Any]:
        return {
            "param_dtype": self.param_dtype,
            "precision": self.precision,
            "promote_dtype": promote,
        }

    def _divisor(self, name: str, value: Any, features: int) -> int:
        if features % self._check.count(name, value):
            self._check.fail(name, f"divide the {features} features", value)
        return int(value)

    def _input(self, name: str, x: Any, layout: str, sizes: Sizes) -> jax.Array:
        x = self._check.floats(name, x)
        self._check.shape(name, x, layout, sizes)
        return jnp.asarray(x)

    def _linear_factory(
        self, kernel_init: nnx.Initializer, bias_init: nnx.Initializer, rngs: nnx.Rngs
    ) -> Callable[..., nnx.Linear]:
        """`nnx.Linear`, with this layer's options as its defaults."""
        options = {"kernel_init": kernel_init, "bias_init": bias_init, **self._flax_options}
        return functools.partial(
            nnx.Linear, dtype=self.dtype, dot_general=dot_general, rngs=rngs, **options
        )
