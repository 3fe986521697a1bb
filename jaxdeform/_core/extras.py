"""Imports of what only an extra installs."""

import contextlib
from collections.abc import Iterator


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
