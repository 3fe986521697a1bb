"""Imports optional dependencies, with errors that say which extra to install."""

import contextlib
import importlib
import importlib.util
import shlex
from collections.abc import Iterator

import jax

# Flax 0.12.12 does not import under jax 0.12.2. Keep this equal to pyproject.toml's `flax` extra.
_WORKING_PAIR = ("flax>=0.12", "jax<0.12.2")


@contextlib.contextmanager
def needing(extra: str, feature: str) -> Iterator[None]:
    """Turns a missing module in the block into an error that names the extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{feature} needs {error.name}, from jaxdeform's `{extra}` extra. To install it, run "
            f'`pip install ".[{extra}]"` in jaxdeform\'s source folder.',
            name=error.name,
        ) from error


def require_flax(extra: str, feature: str) -> None:
    """Imports Flax NNX, or raises an ImportError that says what to install.

    Flax uses JAX's private modules and sets no upper bound on JAX's version, so pip can install a
    pair that fails on import, with any kind of exception.
    """
    if importlib.util.find_spec("flax") is None:
        with needing(extra, feature):
            importlib.import_module("flax")
    try:
        importlib.import_module("flax.nnx")
    except Exception as error:
        raise ImportError(
            f"{feature} needs Flax, and the installed one fails to import under jax "
            f"{jax.__version__} ({type(error).__name__}: {error}). To get a pair that works, run "
            f"`pip install --upgrade {shlex.join(_WORKING_PAIR)}`. For a GPU, write JAX's extra "
            "too, as in jax[cuda13], so that its plugin matches."
        ) from error
