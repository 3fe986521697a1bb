"""Builds, tests, sanitizes and times the kernels on this machine's GPU, offline.

Time on a GPU is scarce, so the most valuable steps run first, each has a time limit, and their
output is saved as it is printed. See docs/development.md.
"""

import argparse
import dataclasses
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
BUILD = ROOT / "build" / "gpu-check"
SITE = BUILD / "site"
SIMULATOR = BUILD / "simulator" / "plain" / "_simulator"
DEFAULT_STAGES = ["build", "test", "bench", "sanitize", "racecheck"]


@dataclasses.dataclass(frozen=True)
class Step:
    name: str
    seconds: float
    command: list
    environment: dict = dataclasses.field(default_factory=dict)


def find_gpu():
    """The backend. The build itself finds the architectures of the cards."""
    if shutil.which("nvidia-smi"):
        return "cuda"
    if Path("/dev/kfd").exists():
        return "rocm"
    sys.exit("gpu-check found neither nvidia-smi nor /dev/kfd. Try --rehearse.")


def build_steps(rehearse):
    pip = [sys.executable, "-m", "pip", "install", "-q", "--upgrade", "--target", SITE]
    offline = ["--no-index", "--no-deps", "--no-build-isolation", f"-Cbuild-dir={BUILD}/cmake"]
    yield Step("install", 200, [*pip, *offline, "."])
    if rehearse:
        folder, options = SIMULATOR.parents[1], ["GPU=none", "CPU=OFF", "TESTS=ON"]
        configure = ["cmake", "-B", folder, "-G", "Ninja", f"-DPython_EXECUTABLE={sys.executable}"]
        yield Step("configure", 30, [*configure, *(f"-DJAXDEFORM_{x}" for x in options)])
        yield Step("simulator", 100, ["cmake", "--build", folder, "--target", "simulator_plain"])
    yield Step("quick check", 90, [sys.executable, "-m", "jaxdeform"])


def stages(backend, rehearse):
    def pytest(name, seconds, *arguments, before=(), workers="auto", **environment):
        command = [*before, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
        command += ["-n", workers, "--maxprocesses", "12", "--tb=short", "--instant-failures"]
        command += ["--module", SIMULATOR] * rehearse
        # Choosing the fastest matrix product takes longer than all the rest of a test.
        flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0".strip()
        return Step(name, seconds, [*command, *arguments], {"XLA_FLAGS": flags, **environment})

    def bench(seconds, name, *options):
        """Each benchmark gets a process, since a peer that faults destroys the GPU context."""
        module = ["tools.simulated", SIMULATOR] * rehearse + ["benchmarks"]
        command = [sys.executable, "-m", *module, name, "--locations", "local", *options]
        return Step(name, seconds, command)

    def sanitize(tool, seconds, *tests):
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        sanitizer += ["--report-api-errors", "no", "--kernel-name", "kns=jaxdeform"]
        # Disable XLA's memory pool. In it, an overrun lands in another buffer and goes undetected.
        return pytest(
            *(tool, seconds, "--no-twins", "-m", "not slow", "--sample", *tests),
            before=[] if rehearse else sanitizer,
            workers="0",
            XLA_PYTHON_CLIENT_ALLOCATOR="platform",
        )

    kernels = ["tests/ops", "tests/native/test_handlers.py", "tests/released/test_programs.py"]
    hostile = ["tests/ops/test_bad_numbers.py", "tests/ops/test_reproducible.py"]
    attention = ["attention-encoder", "attention-decoder"]
    others = ["conv-align", "conv-resnet", "aggregate", "geometric", "quadtree", "sample"]
    others += ["volume", "sequence", "prelu-nhwc", "attention-traced", "attention-odd-heads"]
    others += ["fused-encoder", "fused-decoder", "splat", "local-correlation", "roi-align"]
    if rehearse:  # The simulator takes minutes on all but the smallest workload.
        attention, others = ["attention-decoder"], ["attention-decoder"]
    report = [sys.executable, "-m", "jaxdeform", "--report"]
    fast_peers = ["--peers", "deformops|torch"]
    return {
        "build": list(build_steps(rehearse)),
        "test": [
            pytest("kernels", 130, "--no-twins", "-m", "not slow", *kernels),
            pytest("captured graphs", 60, "--all", "tests/native/test_capture.py"),
            # The selection of test cases usually drops slow tests, such as the one that fills a
            # GPU.
            pytest("large problems", 60, "--no-twins", "-m", "slow", "--all", *kernels),
        ],
        "bench": [bench(80, name, *fast_peers) for name in attention],
        "sanitize": [sanitize("memcheck", 100, *hostile)] if backend == "cuda" else [],
        "racecheck": [
            sanitize(tool, 100, "tests/ops/test_scatters.py")
            for tool in ("racecheck", "synccheck")
            if backend == "cuda"
        ],
        "report": [] if rehearse else [Step("report", 400, [*report, "--seconds", "330"])],
        "bench-scatters": [] if rehearse else [bench(300, "scatters")],
        "bench-others": [bench(60, name, "--dtype", "float32", *fast_peers) for name in others],
        "test-more": [
            pytest(
                "transformations",
                200,
                "tests/transformations/test_transformations.py",
                "tests/transformations/test_forward_mode.py",
                "tests/plans",
            )
        ],
        "bench-jax": [
            bench(120, name, "--dtype", "float32", "--peers", "xla|JAX")
            for name in dict.fromkeys(attention + others)
        ],
        # GPU machines tend to have many CPU cores, so measure thread scaling there too.
        "cpu-scaling": [
            Step(
                "scaling",
                240,
                [sys.executable, "-m", "benchmarks", "scaling"],
                {"JAX_PLATFORMS": "cpu"},
            )
        ],
    }


def run(step, limit, environment, say):
    with subprocess.Popen(
        step.command,
        cwd=ROOT,
        env=environment | step.environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,  # So that its workers can be stopped with it.
    ) as process:
        timer = threading.Timer(limit, os.killpg, (process.pid, signal.SIGKILL))
        timer.start()
        for line in process.stdout:
            say(line.rstrip())
        timer.cancel()
    if process.returncode == -signal.SIGKILL:
        return f"FAILED: stopped after {limit:.0f} s"
    return "FAILED" if process.returncode else "passed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"by default {', '.join(DEFAULT_STAGES)}")
    parser.add_argument("--budget", type=float, default=570, help="seconds for all of them")
    parser.add_argument("--patience", type=float, default=1, help="multiplies every time limit")
    parser.add_argument("--log", type=Path, default=BUILD / "log.md", help="a file to append to")
    parser.add_argument("--rehearse", action="store_true", help="use the simulator, not a GPU")
    arguments = parser.parse_args()
    backend = "cuda" if arguments.rehearse else find_gpu()
    known = stages(backend, arguments.rehearse)
    if unknown := set(arguments.stages) - set(known):
        parser.error(f"no stage is called {unknown.pop()!r}; there are {', '.join(known)}")
    environment = os.environ | {
        "JAXDEFORM_GPU": backend,
        **({"JAXDEFORM_GPU_ARCHS": "sm_90"} if arguments.rehearse else {}),
        # Without its GPU plugin, JAX then fails to start.
        "JAX_PLATFORMS": "cpu" if arguments.rehearse else f"{backend},cpu",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    arguments.log.parent.mkdir(parents=True, exist_ok=True)

    def say(line):
        print(line, flush=True)
        with arguments.log.open("a") as log:
            print(line, file=log)

    outcomes, deadline = [], time.monotonic() + arguments.budget * arguments.patience
    chosen = arguments.stages or DEFAULT_STAGES
    for stage, step in ((name, step) for name in chosen for step in known[name]):
        start = time.monotonic()
        say(f"\n## {stage}: {step.name}{' (simulated)' * arguments.rehearse}\n")
        limit = min(step.seconds * arguments.patience, deadline - start)
        try:
            outcome = run(step, limit, environment, say) if limit > 10 else "FAILED: no time left"
        except FileNotFoundError as error:
            outcome = f"FAILED: {error}"
        outcomes.append(f"- {stage}: {step.name}: {outcome} ({time.monotonic() - start:.0f} s)")
        say(outcomes[-1])
        if step.name == "install" and outcome != "passed":
            break
    say("\n".join(["", "## Outcomes", "", *outcomes]))
    return any("FAILED" in line for line in outcomes)


if __name__ == "__main__":
    sys.exit(main())
