"""Builds, tests, sanitizes and times the kernels on this machine's GPU, offline.

It needs jax for the GPU, scikit-build-core, nanobind, cmake, ninja, pytest, pytest-xdist and
hypothesis in this Python, and the vendor's toolkit. Each stage can run alone after `build`.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
SITE = ROOT / "build" / "gpu-check"
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]


def find_gpu():
    """The backend, and the architectures of the cards that are present."""
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        capabilities = subprocess.check_output(query, text=True).split()
        return "cuda", {"sm_" + own.replace(".", "") for own in capabilities}
    if shutil.which("rocm_agent_enumerator"):
        agents = subprocess.check_output(["rocm_agent_enumerator"], text=True).split()
        return "rocm", set(agents) - {"gfx000"}
    sys.exit("gpu-check needs a GPU, and found neither nvidia-smi nor rocm_agent_enumerator.")


def stages(backend):
    """Each stage's limit in seconds, and its commands. The limits add up to under ten minutes."""
    pip = [sys.executable, "-m", "pip", "install", "-q", "--upgrade", "--target", SITE]
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    tests = ["tests/ops", "tests/test_handlers.py", "tests/test_transformations.py"]
    sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no"]
    # Only our kernels are instrumented. None uses shared memory, so memcheck is the tool to run.
    sanitizer += ["--kernel-name", "kns=jaxdeform"]
    hostile = ["tests/ops/test_bad_numbers.py", "tests/ops/test_reproducible.py"]
    bench = [sys.executable, "-m", "benchmarks", "--dtype", "float32", "--locations", "local"]
    ops = ["attention", "conv", "aggregate", "prelu-n", "quadtree-score", "quadtree-agg", "geom"]
    return {
        "build": (100, [[*pip, *offline, "."], [sys.executable, "-m", "jaxdeform"]]),
        "test": (180, [[*PYTEST, "-n", "auto", "--maxprocesses", "12", *tests]]),
        "sanitize": (90, [[*sanitizer, *PYTEST, "-k", "not xla", *hostile]] * (backend == "cuda")),
        "bench": (220, [[*bench, *ops]]),
    }


def run(commands, limit, environment):
    deadline = time.monotonic() + limit
    try:
        for command in commands:
            left = deadline - time.monotonic()
            subprocess.run(command, cwd=ROOT, env=environment, timeout=left, check=True)
    except subprocess.TimeoutExpired:
        return f"FAILED: over {limit:.0f} s"
    except (subprocess.CalledProcessError, FileNotFoundError) as error:
        print(error, file=sys.stderr)
        return "FAILED"
    return "passed" if commands else "not available"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help="build, test, sanitize, bench; by default all")
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits")
    arguments = parser.parse_args()
    backend, architectures = find_gpu()
    known = stages(backend)
    if unknown := set(arguments.stages) - set(known):
        parser.error(f"no stage is called {unknown.pop()!r}")
    environment = os.environ | {
        "JAXDEFORM_GPU": backend,
        "JAXDEFORM_GPU_ARCHS": ",".join(sorted(architectures)),
        "JAX_PLATFORMS": f"{backend},cpu",  # Without its GPU plugin, JAX then fails to start.
        "PYTHONPATH": os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")])),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    rows = []
    for name in arguments.stages or known:
        limit, commands = known[name]
        start = time.monotonic()
        outcome = run(commands, limit * arguments.patience, environment)
        rows.append(f"| {name} | {outcome} | {time.monotonic() - start:.0f} |")
        if name == "build" and outcome != "passed":
            break
    print("\n| stage | outcome | seconds |", "|---|---|--:|", *rows, sep="\n")
    return any("FAILED" in row for row in rows)


if __name__ == "__main__":
    sys.exit(main())
