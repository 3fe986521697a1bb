"""Races this checkout's XLA forms against another's: python -m benchmarks.plain_forms FOLDER.

A subprocess exports the other checkout's forms, so that both can take turns in this process.
"""

import argparse
import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

from benchmarks import measure, ops
from benchmarks.workload import Workload

PASSES = "forward", "both"

# Block the compiled modules: they may not match that checkout, and the XLA forms do not need them.
_EXPORT_THEIRS = """
import sys
sys.modules.update({{f"jaxdeform._{{name}}": None for name in ("cpu", "cuda", "rocm")}})
sys.path.insert(0, {checkout!r})
import jaxdeform
assert jaxdeform.__file__.startswith(sys.path.pop(0))
from benchmarks import plain_forms
plain_forms.export({name!r}, {folder!r})
"""


def _workload(name: str) -> Workload:
    return ops.WORKLOADS[name](np.float32, True)


def export(name: str, folder: str) -> None:
    workload = _workload(name)

    def forward(_: jax.Array, *operands: jax.Array) -> jax.Array:
        return workload.op(*operands, implementation="xla")

    def both(cotangent: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        result, pull_back = jax.vjp(functools.partial(forward, cotangent), *operands)
        gradients = pull_back(cotangent)
        return [result, *(gradients[i] for i in workload.floats)]

    for passes, f in zip(PASSES, (forward, both), strict=True):
        exported = jax.export.export(jax.jit(f))(workload.cotangent, *workload.operands)
        Path(folder, passes).write_bytes(exported.serialize())


def _row(name: str, checkout: Path) -> str:
    workload, cells = _workload(name), [name]
    arguments = jax.device_put([workload.cotangent, *workload.operands])
    with tempfile.TemporaryDirectory() as theirs, tempfile.TemporaryDirectory() as ours:
        code = _EXPORT_THEIRS.format(checkout=str(checkout.resolve()), name=name, folder=theirs)
        subprocess.run([sys.executable, "-c", code], check=True)
        export(name, ours)
        for passes in PASSES:
            calls = {}
            for folder in theirs, ours:
                program = jax.export.deserialize(bytearray(Path(folder, passes).read_bytes()))
                calls[folder] = functools.partial(jax.jit(program.call), *arguments)
                measure.wait(calls[folder]())
            before, after = measure.race(calls, rounds=5).values()
            cells.append(f"{ops.figure(before)} / {ops.figure(after)} = {before / after:.2f}x")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plain_forms", description=__doc__)
    parser.add_argument("checkout", type=Path, help="the folder that holds the other jaxdeform/")
    parser.add_argument("names", nargs="*", help="prefixes of workloads; by default all")
    arguments = parser.parse_args()
    print("| workload | forward ms, theirs / ours | both passes |\n|---|--:|--:|")
    for name in ops.WORKLOADS:
        if name.startswith(tuple(arguments.names) or ""):
            print(_row(name, arguments.checkout), flush=True)


if __name__ == "__main__":
    main()
