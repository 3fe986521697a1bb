"""Runs a test module's function in a Python of its own, for what a process can only set once."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def start(function, *arguments, **environment):
    module = inspect.getmodule(function).__name__
    code = f"from {module} import {function.__name__} as run; run(*{arguments!r})"
    return python("-c", code, **environment)


def python(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env={**os.environ, "JAX_PLATFORMS": "cpu", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output(process, status=0, timeout=600):
    with process:
        try:
            printed, errors = process.communicate(timeout=timeout)
        finally:
            process.kill()
    assert process.returncode == status, printed + errors
    return printed + errors if status else printed


def run(function, *arguments, **environment):
    """What `function` prints."""
    return output(start(function, *arguments, **environment))
